"""Keeps a reply within a JSON schema or a GBNF grammar, through llguidance."""

import functools
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from edgespec.errors import SetupError
from edgespec.sampling import schemas
from edgespec.sampling.lark import Lark
from edgespec.sampling.sampler import NoChoiceError
from edgespec.settings import Sampling

if TYPE_CHECKING:
    from llguidance import LLMatcher

MAX_SOURCE = 1 << 18  # characters
MAX_PARTS = 1000  # objects, or rules and groups. Each may hold the next, and llguidance overflows its stack near 2,000
# llguidance takes time and memory by the cube of a run of optional items, and cannot be stopped while it compiles.
MAX_ITEMS = 1000  # optional ones in a row, repeats in one pattern, or properties of one object
PROPERTY_LISTS = ("properties", "required")
LENIENT = {"lenient": True, "coerce_one_of": True}


class GrammarError(NoChoiceError):
    """The fault lies with the schema or the grammar, even if it shows only in the middle of a reply."""


def matchers() -> "type[LLMatcher]":
    try:
        from llguidance import LLMatcher
    except ImportError as error:
        raise SetupError("Tools, schemas and grammars need llguidance. Install it: pip install llguidance") from error
    return LLMatcher


@dataclass(frozen=True)
class Enforced:
    schema: schemas.Schema
    left_out: tuple[str, ...]  # what its grammar does not enforce


def enforceable(schema: Mapping[str, object], what: str, is_strict: bool = False) -> Enforced:
    """`what` names it in an error."""
    try:
        result = _enforceable(json.dumps(schema))
    except (ValueError, TypeError, RecursionError) as error:
        raise refusal(what, str(error)) from error
    # JSON Schema itself treats a format as a remark.
    if is_strict and (binding := [part for part in result.left_out if not part.startswith("Unknown format")]):
        raise refusal(f"strict {what}", f"edgespec cannot enforce this: {binding[0]}")
    return result


@functools.lru_cache(maxsize=512)  # an agent sends the same tools with every request
def _enforceable(source: str) -> Enforced:
    check_json_schema(source)
    left_out = schemas.drop_unusable(schema := json.loads(source))
    schemas.close_objects(schema)
    warnings = validate(f"start: %json {json.dumps(schema | {'x-guidance': LENIENT}, allow_nan=False)}")
    return Enforced(schema, tuple(dict.fromkeys([*left_out, *warnings])))


def reply_schema(sampling: Sampling) -> Enforced:
    return enforceable(sampling.json_schema or {}, "JSON schema")


def answer_rule(lark: Lark, sampling: Sampling) -> str:
    """An expression for an answer that follows `sampling.json_schema`."""
    options = json_layout(", ", ": ") | LENIENT
    return lark.rule(f"%json {json.dumps(reply_schema(sampling).schema | {'x-guidance': options})}")


def grammar_of(sampling: Sampling, token_of: Callable[[str], int] = lambda _: 0) -> str | None:
    """In llguidance's own form. Without `token_of`, it is only checked as far as can be done without a vocabulary."""
    if sampling.json_schema is not None:
        options = json_layout(", ", ": ") | LENIENT
        return matchers().grammar_from_json_schema(json.dumps(reply_schema(sampling).schema), options)  # type: ignore[arg-type]
    if sampling.grammar is None:
        return None
    matcher = matchers()
    from edgespec.sampling.gbnf import to_lark

    try:
        check_size(sampling.grammar, ["::=", "("], "rules and groups")
        validate(grammar := matcher.grammar_from_lark(to_lark(sampling.grammar, MAX_ITEMS, token_of)))
    except Exception as error:  # the parser of GBNF raises plain ones
        raise refusal("grammar", str(error) or type(error).__name__) from error
    return grammar


def lark_grammar(text: str, what: str) -> str:
    try:
        validate(grammar := matchers().grammar_from_lark(text))
    except ValueError as error:
        raise refusal(what, str(error)) from error
    return grammar


def validate(grammar: str) -> list[str]:
    """Returns llguidance's warnings, or raises ValueError."""
    failed, messages = matchers().validate_grammar_with_warnings(grammar)
    if failed:
        raise ValueError(messages[0])
    return messages


def json_layout(comma: str, colon: str) -> dict[str, object]:
    """With free white space a small model may write nothing else, and fewer tokens would be forced."""
    return {"whitespace_flexible": False, "item_separator": comma, "key_separator": colon}


def regex_for_lark(pattern: str) -> str:
    """A schema's pattern may match anywhere in a string, unless it is anchored."""
    from llguidance import regex_to_lark

    is_anchored = pattern.endswith("$") and not pattern.endswith("\\$")
    before, after = "" if pattern.startswith("^") else "(?s:.*)", "" if is_anchored else "(?s:.*)"
    return regex_to_lark(f"{before}(?:{pattern[: -1 if is_anchored else None].removeprefix('^')}){after}", "dw")


def check_size(source: str, signs: list[str], parts: str) -> None:
    if len(source) > MAX_SOURCE:
        raise ValueError(f"it is longer than the limit of {MAX_SOURCE:,} characters")
    if sum(map(source.count, signs)) > MAX_PARTS:
        raise ValueError(f"it has more than the limit of {MAX_PARTS:,} {parts}")


def check_json_schema(source: str) -> None:
    check_size(source, ["{"], "objects")
    parts = [json.loads(source)]
    for part in parts:
        parts += part.values() if isinstance(part, dict) else part if isinstance(part, list) else []
        if not isinstance(part, dict):
            continue
        if any(isinstance(names := part.get(key), dict | list) and len(names) > MAX_ITEMS for key in PROPERTY_LISTS):
            raise ValueError(f"an object has more than the limit of {MAX_ITEMS:,} properties")
        patterns = [part.get("pattern"), *(names if isinstance(names := part.get("patternProperties"), dict) else ())]
        if any(isinstance(pattern, str) and sum(map(pattern.count, "?*(")) > MAX_ITEMS for pattern in patterns):
            raise ValueError(f"a pattern has more than the limit of {MAX_ITEMS:,} groups and repeats")


def refusal(what: str, reason: str) -> GrammarError:
    first, *rest = reason.strip().splitlines()
    first = first.rpartition("failed to compile JSON schema: ")[2]  # after a place in the grammar around the schema
    causes = [line.removeprefix("error:") for line in rest if line.startswith("error:")]  # of a regular expression
    return GrammarError(
        f"The {what} cannot be used: {''.join([first, *causes[:1]])[:300]}. Correct it, or simplify it."
    )
