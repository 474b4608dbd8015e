"""Sends requests to a real Ollama, and records the fields and types of its replies. A test compares ours with that.

python -m scripts.check.ollama_replies     `ollama` must be on the path

It writes tests/server/ollama_replies.json. Ollama pulls from a stand-in for its registry, on loopback.
"""

import argparse
import json
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from typing import Any

import httpx

from edgespec.cli import files
from scripts.check.ollama_server import Ollama, serving_ollama

RECORD = Path(__file__).parents[2] / "tests/server/ollama_replies.json"
# It shows Ollama a model with tools, thinking and a suffix. Each reply thinks if it may, and a call is bare JSON.
TEMPLATE = (
    "{{ if .Suffix }}{{ .Prompt }}{{ .Suffix }}{{ else }}{{ if .Tools }}{{ .Tools }}{{ end }}"
    "{{ range .Messages }}<|im_start|>{{ .Role }}\n{{ if .Thinking }}<think>{{ .Thinking }}</think>{{ end }}"
    "{{ .Content }}{{ if .ToolCalls }}{{ range .ToolCalls }}"
    '{"name": "{{ .Function.Name }}", "arguments": {{ .Function.Arguments }}}'
    "{{ end }}{{ end }}<|im_end|>\n{{ end }}<|im_start|>assistant\n{{ if .Think }}<think>{{ end }}{{ end }}"
)
CITY = {"type": "object", "properties": {"city": {"const": "Oslo"}}, "required": ["city"]}
TOOL = {"type": "function", "function": {"name": "weather", "description": "A forecast", "parameters": CITY}}
CALL = {"type": "object", "properties": {"name": {"const": "weather"}, "arguments": CITY}}
CALL |= {"required": ["name", "arguments"]}  # as a format, it makes a small model call the tool

SHORT = {"model": "chat", "think": False, "options": {"temperature": 0, "num_predict": 8}}
CHAT, GENERATE = SHORT | {"messages": [{"role": "user", "content": "Weather?"}]}, SHORT | {"prompt": "Weather?"}
LOGPROBS = {"logprobs": True, "top_logprobs": 2}
GENERATING = {
    "chat": ("/api/chat", CHAT),
    "chat with thinking": ("/api/chat", CHAT | {"think": True}),
    "chat with a call": ("/api/chat", CHAT | {"tools": [TOOL], "format": CALL, "options": {"temperature": 0}}),
    "chat with logprobs": ("/api/chat", CHAT | LOGPROBS),
    "generate": ("/api/generate", GENERATE),
    "generate with thinking": ("/api/generate", GENERATE | {"think": True}),
    "generate with logprobs": ("/api/generate", GENERATE | LOGPROBS),
    "generate raw": ("/api/generate", GENERATE | {"raw": True, "prompt": "The weather is"}),
    "generate with a suffix": ("/api/generate", GENERATE | {"suffix": "Rain."}),
}
# Each has a route, and a body unless it is a GET. They are sent in this order.
REQUESTS: dict[str, tuple[str, dict[str, Any] | None]] = {
    "version": ("/api/version", None),
    "tags": ("/api/tags", None),
    "show": ("/api/show", {"model": "chat"}),
    "show by name": ("/api/show", {"name": "embed"}),
    "load by generate": ("/api/generate", {"model": "chat"}),
    "load by chat": ("/api/chat", {"model": "chat", "messages": []}),
    "ps": ("/api/ps", None),
    **{f"{name}, streamed": request for name, request in GENERATING.items()},
    **{name: (route, body | {"stream": False}) for name, (route, body) in GENERATING.items()},
    "bad option": ("/api/chat", CHAT | LOGPROBS | {"top_logprobs": 21}),
    "raw with a system prompt": ("/api/generate", GENERATE | {"raw": True, "system": "Be brief."}),
    "unload by chat": ("/api/chat", {"model": "chat", "keep_alive": 0}),
    "unload by generate": ("/api/generate", {"model": "chat", "keep_alive": "0s"}),
    "embed": ("/api/embed", {"model": "embed", "input": ["Rain", "Sun"]}),
    "embed a long text": ("/api/embed", {"model": "embed", "input": "a " * 5000}),
    "embed a long text uncut": ("/api/embed", {"model": "embed", "input": "a " * 5000, "truncate": False}),
    "load by embed": ("/api/embed", {"model": "embed"}),
    "embeddings": ("/api/embeddings", {"model": "embed", "prompt": "Rain"}),
    "load by embeddings": ("/api/embeddings", {"model": "embed"}),
    "chat with an embedding model": ("/api/chat", CHAT | {"model": "embed"}),
    "chat with an unknown model": ("/api/chat", CHAT | {"model": "unknown"}),
    "embed with an unknown model": ("/api/embed", {"model": "unknown", "input": "Rain"}),
    "show an unknown model": ("/api/show", {"model": "unknown"}),
    "show no model": ("/api/show", {}),
}
TYPES = {str: "text", bool: "boolean", int: "integer", float: "number", type(None): "null"}
TIME = re.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(\.\d+)?(Z|[+-]\d\d:\d\d)")
WORDS = ("done_reason", "role", "format")  # whose values clients compare


def fields_of(value: object, path: str = "") -> Iterator[str]:
    """A line for each value, with its path and its type."""
    if isinstance(value, dict) and value:
        for key, inner in value.items():
            yield from fields_of(inner, f"{path}/{key}")
    elif isinstance(value, list) and value:
        for inner in value:
            yield from fields_of(inner, f"{path}[]")
    elif isinstance(value, dict | list) or path.rpartition("/")[2] in (*WORDS, "done"):
        yield f"{path} {json.dumps(value)}"
    elif isinstance(value, str) and (TIME.fullmatch(value) or re.fullmatch("(sha256:)?[0-9a-f]{64}", value)):
        yield f"{path} {'time' if TIME.fullmatch(value) else re.sub('[0-9a-f]{64}', 'digest', value)}"
    else:
        yield f"{path} {TYPES[type(value)]}"


def form_of(response: httpx.Response) -> dict[str, Any]:
    """The last line of a stream is kept apart from those before it."""
    *pieces, last = map(json.loads, response.text.splitlines())
    return {
        "status": response.status_code,
        "type": response.headers["content-type"].partition(";")[0],
        "pieces": sorted({line for piece in pieces for line in fields_of(piece)}),
        "last": sorted(set(fields_of(last))),
    }


def send(client: httpx.Client, route: str, body: dict[str, Any] | None) -> httpx.Response:
    return client.get(route) if body is None else client.post(route, json=body)


@contextmanager
def registry_of(ollama: Ollama) -> Iterator[str]:
    """Gives a name to pull. Its manifest is that of a model whose files Ollama has."""
    manifest = next(ollama.store.glob("manifests/*/library/embed/latest")).read_bytes()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            self.send_response(200)
            self.end_headers()
            self.wfile.write(manifest)

        def log_message(self, *_: object) -> None:
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/library/pulled"
        server.shutdown()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--chat", default="smollm2:135m", help="a small model with ChatML's tokens")
    parser.add_argument("--embed", default="all-minilm:l6")
    args = parser.parse_args()
    chat, embed = (f'FROM "{files.find_models(name)[0]}"\n' for name in (args.chat, args.embed))
    chat += f'TEMPLATE """{TEMPLATE}"""\nSYSTEM Be brief.\nPARAMETER temperature 0.5\n'
    with (
        serving_ollama({"chat": chat, "embed": embed}) as ollama,
        httpx.Client(base_url=ollama.url, timeout=600, trust_env=False) as client,
    ):
        forms = {name: form_of(send(client, *request)) for name, request in REQUESTS.items()}
        with registry_of(ollama) as name:
            for label, is_streamed in (("pull, streamed", True), ("pull", False)):
                forms[label] = form_of(
                    send(client, "/api/pull", {"model": name, "insecure": True, "stream": is_streamed})
                )
        version = client.get("/api/version").json()["version"]
    RECORD.write_text(json.dumps({"ollama": version, "replies": forms}, indent=1) + "\n", "utf-8")
    print(f"Recorded {len(forms)} replies of Ollama {version} in {RECORD}.")


if __name__ == "__main__":
    main()
