"""Lists the public surface as lines of text, one for each thing that a program may rely on.

`python tests/released/surface.py > tests/released/surface.txt` records it at a release.
"""

import dataclasses
import inspect
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import click

import edgespec
from edgespec.cli.main import cli

CHAT = {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 3, "logprobs": True, "top_logprobs": 1}
COMPLETION = {"prompt": "hi", "max_tokens": 3, "logprobs": 1}
NO_END = {"logit_bias": dict.fromkeys("01234", -100)}
STREAMED = {"stream": True, "stream_options": {"include_usage": True}}
# A value for each field that both routes take.
FIELDS = {
    "model": "any", "temperature": 0.5, "top_p": 0.9, "top_k": 5, "min_p": 0.1, "seed": 1, "stop": ["x"],
    "presence_penalty": 1, "frequency_penalty": 1, "repeat_penalty": 1.1, "grammar": 'root ::= "a"',
    "response_format": {"type": "json_object"}, "prediction": {"type": "content", "content": "a"},
    "max_completion_tokens": 2, "n": 1, "best_of": 1, "echo": False, "suffix": "", "modalities": ["text"],
    "tools": [], "functions": [], "tool_choice": "none", "function_call": "none", "parallel_tool_calls": True,
    "user": "u", "metadata": {}, "store": False, "service_tier": "auto", "safety_identifier": "s",
    "prompt_cache_key": "k", "prompt_cache_options": {}, "prompt_cache_retention": "24h",
}  # fmt: skip


def parameters(name, function):
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        position = "keyword" if parameter.kind == parameter.KEYWORD_ONLY else f"position {place}"
        default = parameter.default
        shown = f"{type(default).__name__}()" if dataclasses.is_dataclass(default) else repr(default)
        yield f"{name}({parameter.name}): {position}" + ("" if default is parameter.empty else f", default {shown}")


def library(model):
    for name in edgespec.__all__:
        exported = getattr(edgespec, name)
        yield f"edgespec.{name}"
        if inspect.isfunction(exported) or dataclasses.is_dataclass(exported):
            yield from parameters(name, exported)
        if inspect.isclass(exported):
            yield from (f"{name} is a {base.__name__}" for base in exported.__mro__ if issubclass(base, Exception))
    with edgespec.load(model) as engine:
        stream = engine.stream("hi", edgespec.Sampling(max_tokens=2, logprobs=0, logit_bias={9: 100}))
        chunk = next(stream)
        for value in (engine, stream, stream.reply, stream.reply.stats, chunk, chunk.logprob):
            for member in dir(value):
                if not member.startswith("_") or member in ("__enter__", "__iter__", "__next__"):
                    yield (name := f"{type(value).__name__}.{member}")
                    if inspect.ismethod(method := getattr(value, member)):
                        yield from parameters(name, method)


def command_line():
    for name, command in cli.commands.items():
        yield f"edgespec {name}"
        for parameter in command.params:
            plain = parameter.default if isinstance(parameter.default, str | int | float) else None
            for flag in parameter.opts:
                yield f"edgespec {name} {flag}: default {plain!r}"
                if isinstance(parameter.type, click.Choice):
                    yield from (f"edgespec {name} {flag} {choice}" for choice in parameter.type.choices)


def keys(name, value):
    """The path to each field. The keys under `top_logprobs` of a text completion are tokens, not fields."""
    if isinstance(value, list):
        for item in value:
            yield from keys(f"{name}[]", item)
    elif isinstance(value, dict) and not name.endswith("logprobs.top_logprobs[]"):
        for key, item in value.items():
            yield f"{name}.{key}"
            yield from keys(f"{name}.{key}", item)


def printed_json(model):
    commands = {
        "run": [model, "-p", "hi", "-n", "3"],
        "bench": [model, "-n", "3", "--kernels", "auto", "--spec", "lookup"],
        "simulate": ["--rounds", "100"],
        "list": ["--catalog"],
    }
    for name, arguments in commands.items():
        output = subprocess.check_output([sys.executable, "-m", "edgespec", name, *arguments, "--json"])
        yield from keys(f"{name} --json ", json.loads(output))


def routes(model):
    from servers import serving

    with serving(model) as server:
        for route in ("/health", "/v1/models", f"/v1/models/{model.name}", "/absent"):
            yield from keys(f"GET {route} ", server.http.get(route).json())
        for route, body in (("/v1/chat/completions", CHAT), ("/v1/completions", COMPLETION)):
            yield from keys(f"POST {route} ", server.http.post(route, json=body | NO_END).json())
            for line in server.http.post(route, json=body | NO_END | STREAMED).text.split("\n\n")[:-2]:
                yield from keys(f"POST {route} event ", json.loads(line.removeprefix("data: ")))
            for field, value in FIELDS.items():
                if server.http.post(route, json=body | {field: value}).is_success:
                    yield f"POST {route} takes {field}"


def surface(model):
    return {*library(model), *command_line(), *printed_json(model), *routes(model)}


if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).parent.parent))
    import warm_python
    from tiny_models import write_model

    with tempfile.TemporaryDirectory() as folder, warm_python.serving():
        print(*sorted(surface(write_model(Path(folder, "tiny.gguf")))), sep="\n")
