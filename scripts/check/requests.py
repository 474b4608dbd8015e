"""Sends edgespec the requests in llama-server's own tests, and lists those that it answers otherwise.

The tests are read, never run: a request counts if its body is made of literals and of the test's parameters.
Each reply is held to a few tokens. A model with tokens for /infill, such as Granite, covers every route.
"""

import argparse
import ast
import itertools
import json
import re
import urllib.error
import urllib.request
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from scripts.llama_server import LOOPBACK, serving_edgespec
from scripts.llama_source import source_folder

TOPICS = (
    *("basic", "chat_completion", "compat_anthropic", "compat_oai_responses", "completion", "ctx_shift", "ignore_eos"),
    *("infill", "speculative", "template", "tokenize", "tool_call"),
)
SENDERS = ("make_request", "make_stream_request", "make_any_request")
LIMITS = ("max_tokens", "n_predict", "max_output_tokens", "max_completion_tokens")
Names = dict[str, Any]


class Request(NamedTuple):
    method: str
    path: str
    body: str
    must_fail: bool  # its test expects an error


def value_of(node: ast.expr, names: Names) -> Any:  # noqa: ANN401 - any literal
    """Raises ValueError for anything but a literal, once the names are filled in."""

    class Filling(ast.NodeTransformer):
        def visit_Name(self, name: ast.Name) -> ast.expr:
            return ast.parse(repr(names[name.id]), mode="eval").body if name.id in names else name

    return ast.literal_eval(Filling().visit(ast.parse(ast.unparse(node), mode="eval")))


def with_assigned(statements: list[ast.stmt], names: Names) -> Names:
    names = names.copy()
    for statement in statements:
        if isinstance(statement, ast.Assign) and isinstance(target := statement.targets[0], ast.Name):
            with suppress(ValueError):
                names[target.id] = value_of(statement.value, names)
    return names


def cases_of(test: ast.FunctionDef, names: Names) -> Iterator[Names]:
    axes = []
    for mark in test.decorator_list:
        if isinstance(mark, ast.Call) and "parametrize" in ast.unparse(mark.func):
            with suppress(ValueError, TypeError):
                keys, rows = value_of(mark.args[0], names).replace(" ", "").split(","), value_of(mark.args[1], names)
                axes.append([dict(zip(keys, row if keys[1:] else [row], strict=True)) for row in rows])
    for parts in itertools.product(*axes):
        yield with_assigned(test.body, names | {key: value for part in parts for key, value in part.items()})


def requests_in(source: str) -> Iterator[Request]:
    module = ast.parse(source)
    for test in (node for node in module.body if isinstance(node, ast.FunctionDef)):
        must_fail = bool(re.search(r"status_code (!= 200|[=>]= [45]|in )|'error' in", ast.unparse(test)))
        calls = [n for n in ast.walk(test) if isinstance(n, ast.Call) and getattr(n.func, "attr", "") in SENDERS]
        for names, call in itertools.product(cases_of(test, with_assigned(module.body, {})), calls):
            given = [*call.args, *(keyword.value for keyword in call.keywords if keyword.arg == "data")]
            with suppress(ValueError):
                method, path, *body = (value_of(node, names) for node in given[:3])
                yield Request(method, path, json.dumps(body[0] if body else None), must_fail)


def answer_to(request: Request, url: str) -> str | None:
    """The reason, if it is refused."""
    body = json.loads(request.body)
    if isinstance(body, dict):
        body |= {name: 2 for name in LIMITS if body.get(name)}
    data = None if body is None else json.dumps(body).encode()
    try:
        with LOOPBACK.open(urllib.request.Request(url + request.path, data, method=request.method)) as response:
            response.read()
    except urllib.error.HTTPError as error:
        reason = json.load(error)["error"]["message"]
        return f"{error.code} {request.path}: {reason.partition('. The routes')[0]}"
    return None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    files = (source_folder() / "tools" / "server" / "tests" / "unit" / f"test_{topic}.py" for topic in TOPICS)
    requests = list(dict.fromkeys(request for file in files for request in requests_in(file.read_text("utf-8"))))
    with serving_edgespec(parser.parse_args().model, "--draft", "none", "--max-tokens", "2") as url:
        answers = {request: answer_to(request, url) for request in requests}
    good = [request for request in requests if not request.must_fail]
    refused = Counter(answers[request] for request in good if answers[request])
    print(f"{len(good) - refused.total()} of {len(good)} requests that llama-server takes are taken. Refused:")
    for reason, count in refused.most_common():
        print(f"{count:4} {reason}")
    print(f"Of {len(requests) - len(good)} requests from tests that expect an error, these are taken:")
    for request in (request for request in requests if request.must_fail and not answers[request]):
        print(f"     {request.path} {request.body[:150]}")


if __name__ == "__main__":
    main()
