"""Keeps a reply within a JSON schema or a GBNF grammar, through llguidance."""

import json
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from edgespec.cancellation import check_cancelled
from edgespec.errors import SettingsError, SetupError
from edgespec.sampling.json_schema.compiled import Compiled, SchemaCache
from edgespec.sampling.json_schema.shapes import parse_exactly
from edgespec.sampling.json_schema.writer import json_rule
from edgespec.sampling.lark import Lark
from edgespec.sampling.sampler import NoChoiceError
from edgespec.settings import Sampling

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLParserLimits

MAX_SOURCE = 1 << 18  # characters
MAX_PARTS = 1000  # rules and groups in GBNF. Each may hold the next, and llguidance overflows its stack near 2,000
# llguidance takes time and memory by the cube of a run of optional items, and cannot be stopped while it compiles.
MAX_ITEMS = 1000  # optional ones in a row
MAX_STEPS = 20_000_000  # of llguidance's parser, for one mask
SCHEMAS = SchemaCache()


class GrammarError(NoChoiceError):
    """The fault lies with the schema or the grammar, even if it shows only in the middle of a reply."""


class InvalidReplyError(GrammarError):
    """A finished reply breaks a keyword that its grammar could not enforce."""


def matchers() -> "type[LLMatcher]":
    try:
        from llguidance import LLMatcher
    except ImportError as error:
        raise SetupError("Tools, schemas and grammars need llguidance. Install it: pip install llguidance") from error
    return LLMatcher


def parser_limits(is_gbnf: bool = False) -> "LLParserLimits":
    """llguidance's own are too low for a grammar that is read by characters, or an object with 1,000 properties."""
    from llguidance import LLParserLimits

    if is_gbnf:
        return LLParserLimits(step_max_items=MAX_STEPS)
    return LLParserLimits(
        max_items_in_row=100_000,
        step_max_items=MAX_STEPS,
        initial_lexer_fuel=20_000_000,
        step_lexer_fuel=10_000_000,
        max_grammar_size=2_000_000,
    )


def enforceable(
    schema: Mapping[str, object], what: str, is_strict: bool = False, is_for_a_call: bool = False
) -> Compiled:
    """`what` names it in an error. A call's schema may have parts that make no sense, unless it is strict."""
    try:
        check_length(source := json.dumps(schema, ensure_ascii=False))
        compiled = SCHEMAS.compiled(source, is_object=is_for_a_call, is_lenient=is_for_a_call and not is_strict)
    except ImportError:
        matchers()  # says what to install
        raise
    except (ValueError, TypeError, RecursionError) as error:
        raise refusal(what, str(error)) from error
    if is_strict and compiled.unenforced:
        raise refusal(f"strict {what}", f"edgespec cannot enforce this: {compiled.unenforced[0]}")
    return compiled


def reply_schema(sampling: Sampling) -> Compiled:
    schema: Any = sampling.json_schema or {}
    if not isinstance(schema, dict):
        try:
            schema = schema.model_json_schema()
        except Exception as error:  # Pydantic has several kinds, and the class may have code of its own
            reason = str(error).partition("\n")[0].rstrip(".")
            raise SettingsError(f"`json_schema` is a class that has no JSON schema: {reason}. Change it.") from error
    return enforceable(schema, "JSON schema")


def parsed_answer(answer: str, sampling: Sampling) -> Any:  # noqa: ANN401 - whatever the schema describes
    """A finished answer as an object of the schema's class, or else as JSON's value. Raises as `check_answer` does."""
    check_answer(answer, reply_schema(sampling))
    kind: Any = sampling.json_schema
    try:
        return json.loads(answer) if isinstance(kind, dict) else kind.model_validate_json(answer)
    except RecursionError:
        return None
    except ValueError as error:
        reason = " ".join(line.strip() for line in str(error).splitlines()[:3])[:300]
        raise InvalidReplyError(
            f"The reply does not pass its class's own checks: {reason}. State the rule in the prompt, or try another "
            "seed."
        ) from error


def check_answer(answer: str, schema: Compiled) -> None:
    """Raises an error unless the finished answer follows the whole schema."""
    from edgespec.sampling.json_schema.validation import first_failure  # jsonschema is slow to import

    try:
        failure = first_failure(parse_exactly(answer), schema.cleaned, schema.unenforced)
    except (TimeoutError, RecursionError) as error:
        if not schema.unenforced:
            return  # the grammar has held it to all of the schema
        reason = f"its {', '.join(schema.unenforced)} could not be checked in time"
        raise InvalidReplyError(f"The reply may break its schema: {reason}. Simplify the schema.") from error
    except ValueError as error:
        raise InvalidReplyError(f"The reply's answer is not the JSON that its schema asks for: {error}.") from error
    if failure:
        raise InvalidReplyError(
            f"The reply breaks `{failure[0]}` in its schema, at {failure[1][:200]}. No grammar can hold a model to "
            "that. State the rule in the prompt, try another seed, or leave the keyword out."
        )


def grammar_of(sampling: Sampling, token_of: Callable[[str], int] = lambda _: 0) -> str | None:
    """In llguidance's own form. Without `token_of`, it is only checked as far as can be done without a vocabulary."""
    if sampling.json_schema is not None:
        lark = Lark({})
        return lark_grammar(lark.text(json_rule(lark, reply_schema(sampling).root, is_free=False)), "JSON schema")
    if sampling.grammar is None:
        return None
    matcher = matchers()
    from edgespec.sampling.gbnf import to_lark

    try:
        check_length(sampling.grammar)
        if sampling.grammar.count("::=") + sampling.grammar.count("(") > MAX_PARTS:
            raise ValueError(f"it has more than the limit of {MAX_PARTS:,} rules and groups")
        validate(grammar := matcher.grammar_from_lark(to_lark(sampling.grammar, MAX_ITEMS, token_of)), is_gbnf=True)
    except Exception as error:  # the parser of GBNF raises plain ones
        raise refusal("grammar", str(error) or type(error).__name__) from error
    return grammar


def lark_grammar(text: str, what: str) -> str:
    try:
        validate(grammar := matchers().grammar_from_lark(text))
    except ValueError as error:
        raise refusal(what, str(error)) from error
    return grammar


def validate(grammar: str, is_gbnf: bool = False) -> None:
    """Raises ValueError."""
    check_cancelled()
    failed, messages = matchers().validate_grammar_with_warnings(grammar, limits=parser_limits(is_gbnf))
    if failed:
        raise ValueError(messages[0])


def check_length(source: str) -> None:
    if len(source) > MAX_SOURCE:
        raise ValueError(f"it is longer than the limit of {MAX_SOURCE:,} characters")


def refusal(what: str, reason: str) -> GrammarError:
    first, *rest = reason.strip().splitlines()
    causes = [line.removeprefix("error:") for line in rest if line.startswith("error:")]  # of a regular expression
    return GrammarError(
        f"The {what} cannot be used: {''.join([first, *causes[:1]])[:300]}. Correct it, or simplify it."
    )
