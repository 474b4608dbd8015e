"""Runs llama-server, or edgespec's server, on loopback, and talks to it."""

import json
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from scripts.llama_source import build_server

LOOPBACK = urllib.request.build_opener(urllib.request.ProxyHandler({}))
DRAFT = ["--spec-type", "draft-simple"]
EAGLE = ["--spec-type", "draft-eagle3"]
LOOKUP = ["--spec-type", "ngram-simple"]
SPECULATION = {
    "plain": [],
    "draft": DRAFT,
    "draft-if-sure": [*DRAFT, "--spec-draft-n-max", "8", "--spec-draft-p-min", "0.75"],
    "eagle-1": [*EAGLE, "--spec-draft-n-max", "1"],
    "eagle-3": [*EAGLE, "--spec-draft-n-max", "3"],
    "eagle-if-sure": [*EAGLE, "--spec-draft-p-min", "0.75"],
    "lookup": LOOKUP,
    "lookup-short": [*LOOKUP, "--spec-ngram-simple-size-n", "3", "--spec-ngram-simple-size-m", "3"],
}
# Flash attention is llama-server's default, but on some CPUs a short context is faster without.
SERVER_SETTINGS = {
    name + suffix: ["--flash-attn", flash, *flags]
    for name, flags in SPECULATION.items()
    for suffix, flash in (("", "off"), ("-flash", "on"))
}


def command_for(model: Path, threads: int, context: int, slots: int = 1) -> list[str]:
    """With the weights in memory, and no prompts kept beside the KV cache."""
    command = [str(build_server()), "--model", str(model), "--threads", str(threads), "--parallel", str(slots)]
    return [*command, "--ctx-size", str(context), "--cache-ram", "0", "--load-mode", "none"]


def send(url: str, body: dict[str, Any]) -> IO[bytes]:
    request = urllib.request.Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
    return LOOPBACK.open(request, timeout=1800)


def post(url: str, body: dict[str, Any]) -> dict[str, Any]:
    with send(url, body) as response:
        return json.load(response)


def events(url: str, body: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Of a stream, as they arrive."""
    with send(url, body) as response:
        yield from (json.loads(line.removeprefix(b"data: ")) for line in response if line.startswith(b"data: {"))


def wait_until_ready(url: str, server: subprocess.Popen[bytes]) -> bool:
    deadline = time.monotonic() + 600
    while server.poll() is None and time.monotonic() < deadline:
        with suppress(OSError), LOOPBACK.open(url, timeout=5):
            return True
        time.sleep(0.2)
    return False


def free_port() -> int:
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        return free.getsockname()[1]


@contextmanager
def running(
    command: list[str], ready_url: str, cwd: Path | None = None, env: Mapping[str, str] | None = None
) -> Iterator[None]:
    with tempfile.TemporaryFile() as log:
        server = subprocess.Popen(command, stdout=log, stderr=log, cwd=cwd, env=env)
        try:
            if not wait_until_ready(ready_url, server):
                log.seek(0)
                raise SystemExit(f"The server did not start:\n{log.read().decode(errors='replace')[-2000:]}")
            yield
        finally:
            server.terminate()
            server.wait()


@contextmanager
def serving(command: list[str], cwd: Path | None = None, env: Mapping[str, str] | None = None) -> Iterator[str]:
    """Gives its URL."""
    url = f"http://127.0.0.1:{(port := free_port())}"
    with running([*command, "--host", "127.0.0.1", "--port", str(port)], f"{url}/health", cwd, env):
        yield url


def serving_edgespec(*arguments: str) -> AbstractContextManager[str]:
    return serving([sys.executable, "-m", "edgespec", "serve", *arguments])
