"""Streams the same replies from `edgespec serve`, from `edgespec serve MODEL` and from Ollama, in turns.

Each reply has a new server, which has loaded its model with one other request. All are asked through OpenAI's API.
"""

import argparse
import os
import statistics
import subprocess
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path

from edgespec.chat.messages import as_json
from edgespec.cli import bench_runs
from edgespec.machine import cpu
from edgespec.progress import no_progress
from edgespec.store import names
from scripts.llama_server import free_port, post, running, serving_edgespec
from scripts.measure.images import ROUTE, timed

CONTEXT = 4096


@contextmanager
def serving_ollama(program: str, home: str, flash: bool) -> Iterator[str]:
    host = f"127.0.0.1:{free_port()}"
    settings = {"OLLAMA_HOST": host, "OLLAMA_MODELS": f"{home}/models", "OLLAMA_FLASH_ATTENTION": str(int(flash))}
    with running([program, "serve"], f"http://{host}/api/version", env=os.environ | settings | {"HOME": home}):
        yield f"http://{host}"


def give_to_ollama(program: str, home: str, name: str, model: Path) -> None:
    """With the file's own template, as far as Ollama knows it, and the same threads."""
    settings = {"num_thread": cpu.usable_cores(), "num_ctx": CONTEXT, "repeat_penalty": 1}
    lines = [f'FROM "{model}"', *(f"PARAMETER {key} {value}" for key, value in settings.items())]
    (modelfile := Path(home, "Modelfile")).write_text("\n".join(lines))
    with serving_ollama(program, home, flash=False) as url:
        environment = os.environ | {"OLLAMA_HOST": url, "HOME": home}
        subprocess.run([program, "create", name, "-f", modelfile], env=environment, check=True, capture_output=True)


def measure(servers: dict[str, Callable[[], AbstractContextManager[str]]], args: argparse.Namespace) -> None:
    found, ways = defaultdict(list), list(servers)
    for turn, prompt in enumerate(bench_runs.read_prompts(None)[: args.first] * args.rounds):
        body = {"model": args.model, "temperature": 0, "messages": list(map(as_json, prompt.messages))}
        for name in ways[turn % len(ways) :] + ways[: turn % len(ways)]:
            with servers[name]() as url:
                post(url + ROUTE, body | {"messages": [{"role": "system", "content": "Hi"}], "max_tokens": 2})
                found[name].append(timed(url + ROUTE, body | {"max_tokens": args.max_tokens}))
        print(f"  {prompt.id}: " + ", ".join(f"{name} {found[name][-1][1]:.1f}" for name in ways), flush=True)
    means = {name: [statistics.geometric_mean(one) for one in zip(*found[name], strict=True)] for name in ways}
    for name, (seconds, speed) in means.items():
        factor = means["router"][1] / speed
        print(f"{name}: the first token after {seconds:.2f} s, {speed:.1f} tokens/s. The router has {factor:.3f}x that")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m scripts.measure.router", description=__doc__)
    parser.add_argument("model", help="a name that `edgespec list` shows")
    parser.add_argument("--ollama", help="its program. Without it, only edgespec's two servers are compared")
    parser.add_argument("--first", type=int, default=14, help="how many of the benchmark's prompts")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--max-tokens", type=int, default=128)
    args = parser.parse_args()
    (model,), flags = names.fetch([args.model], no_progress), ("--ctx-size", str(CONTEXT))
    servers = {"router": partial(serving_edgespec, *flags), "one model": partial(serving_edgespec, args.model, *flags)}
    with tempfile.TemporaryDirectory() as home:
        if args.ollama:
            give_to_ollama(args.ollama, home, args.model, model)
            servers["Ollama"] = partial(serving_ollama, args.ollama, home, False)
            servers["Ollama, flash attention"] = partial(serving_ollama, args.ollama, home, True)
        measure(servers, args)


if __name__ == "__main__":
    main()
