"""Runs the grammars and schemas in llama.cpp's tests, from its source, and lists those that edgespec treats otherwise.

A schema's texts are compared as JSON values, because edgespec writes JSON in one layout. These differ on purpose: a
token that matches both a rule for tokens and some text counts only for the rule, an integer may have over 16 digits,
and a schema without a `type` allows any type, as JSON Schema says.
"""

import argparse
import ast
import functools
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from llguidance import LLTokenizer

from edgespec import EdgespecError, Sampling
from edgespec.sampling.grammar import GrammarError, grammar_of, reply_schema
from edgespec.sampling.matcher import GrammarConstraint
from scripts.llama_source import source_folder

# Of C++: a raw string, an ordinary one, a comment, a name, or a sign.
LEXEME = re.compile(
    r'R"(?P<fence>"*)\((?P<raw>.*?)\)(?P=fence)"|(?P<text>"(?:\\.|[^\\"])*")|//[^\n]*|/\*.*?\*/|(?P<other>\w+|\S)', re.S
)
BYTES = LLTokenizer("byte")


class Case(NamedTuple):
    name: str
    source: str
    good: list[str]
    bad: list[str]


def arguments_of(name: str, file: str) -> Iterator[list[Any]]:
    """Of each call. A brace gives a list, and whatever is more than strings gives None."""
    lexemes = LEXEME.finditer((source_folder() / "tests" / file).read_text("utf-8"))

    def read_list() -> list[Any]:
        items, parts = [], []
        for found in lexemes:
            if found["other"] in (",", ")", "}"):
                is_text = all(isinstance(part, str) for part in parts)
                items += ["".join(parts) if is_text else parts[0] if len(parts) == 1 else None] if parts else []
                if found["other"] != ",":
                    break
                parts = []
            elif found["other"]:
                parts.append(read_list() if found["other"] in "({" else (found["other"],))
            elif found["text"] or found["raw"] is not None:
                parts.append(ast.literal_eval(found["text"]) if found["text"] else found["raw"])
        return items

    for found in lexemes:
        if found["other"] == name and next(lexemes)["other"] == "(":
            yield read_list()


def cases(kind: str) -> list[Case]:
    """`kind` is grammar or schema."""
    calls = arguments_of(f"test_{kind}", "test-grammar-integration.cpp")
    return [
        Case(name, source, *([text for text in texts if isinstance(text, str)] for texts in lists))
        for name, source, *lists in calls
        if isinstance(source, str)
    ]


@functools.lru_cache(maxsize=1)  # one grammar is tried on many texts
def constraint_for(gbnf: str | None, schema: str) -> GrammarConstraint:
    grammar = grammar_of(Sampling(grammar=gbnf, json_schema=json.loads(schema)))
    return GrammarConstraint(grammar, BYTES, [BYTES.eos_token], is_gbnf=gbnf is not None)


def takes(sampling: Sampling, text: str) -> bool:
    constraint = constraint_for(sampling.grammar, json.dumps(sampling.json_schema))
    tokens = [*text.encode(), BYTES.eos_token]
    try:
        return all(constraint.allowed(tokens[:at])[token] for at, token in enumerate(tokens))
    except GrammarError:
        return False


def difference(case: Case, is_schema: bool) -> str | None:
    def laid_out(text: str) -> str:
        with suppress(ValueError):
            return json.dumps(json.loads(text), ensure_ascii=False) if is_schema and "{" in text else text
        return text

    try:
        sampling = Sampling(json_schema=json.loads(case.source)) if is_schema else Sampling(grammar=case.source)
        grammar_of(sampling)
        wrong = [f"refuses {text[:40]!r}" for text in case.good if not takes(sampling, laid_out(text))]
        wrong += [f"takes {text[:40]!r}" for text in case.bad if takes(sampling, text)]
    except EdgespecError as error:
        return str(error)
    return "; ".join(wrong) or None


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    for kind in ("grammar", "schema"):
        found = [(case.name, difference(case, kind == "schema")) for case in cases(kind)]
        print(f"{sum(not problem for _, problem in found)} of {len(found)} {kind}s take and refuse the same texts.")
        print("".join(f"  {name}: {problem}\n" for name, problem in found if problem), end="")
    calls = [call[0] for call in arguments_of("test", "test-json-schema-to-grammar.cpp") if isinstance(call[0], list)]
    valid, refused = [call[1:3] for call in calls if call[0] == ("SUCCESS",)], 0
    for name, source in valid:
        try:
            if left_out := reply_schema(Sampling(json_schema=json.loads(source))).left_out:
                print(f"  {name}: taken, without {left_out[0]}")
        except EdgespecError as error:
            refused += 1
            print(f"  {name}: {error}")
    print(f"{len(valid) - refused} of {len(valid)} schemas that llama.cpp converts are taken.")


if __name__ == "__main__":
    main()
