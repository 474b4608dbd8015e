"""Checks a finished reply against the whole of its schema, with the keywords that no grammar can enforce."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from jsonschema import Draft202012Validator, ValidationError, validators

from edgespec.sampling.json_schema.cleaning import Cleaned, Part
from edgespec.sampling.json_schema.reader import INEXACT_PATTERN
from edgespec.sampling.json_schema.shapes import Judge, is_number, key_of

MAX_SECONDS = 1.0  # other replies may be waiting for this thread
Errors = Iterator[ValidationError]
# ruff: noqa: ANN401 - jsonschema's validators have no type of their own, and an instance is any JSON


def first_failure(value: object, cleaned: Cleaned, suspects: Iterable[str]) -> tuple[str, str] | None:
    """A keyword that it breaks, and the place. Raises TimeoutError or RecursionError if that cannot be told."""
    own = Keywords(cleaned).by_name()
    types = Draft202012Validator.TYPE_CHECKER.redefine("integer", lambda _, n: is_number(n) and not n % 1)
    validator = validators.extend(Draft202012Validator, own, type_checker=types)(cleaned.document())  # type: ignore[no-untyped-call]
    if (error := next(validator.iter_errors(value), None)) is None:
        return None
    # Of a choice, the branch that the grammar followed fails by a keyword that the grammar left out.
    errors, suspected = [error], {"pattern" if suspect == INEXACT_PATTERN else suspect for suspect in suspects}
    suspected |= {"minContains", "maxContains"}
    for each in errors:
        errors += each.context
    error = next((each for each in reversed(errors) if each.validator in suspected), error)
    return str(error.validator), error.json_path


def holds(validator: Any, instance: Any, part: Part) -> bool:
    return next(validator.descend(instance, part), None) is None


def as_a_whole(keyword: str, *arguments: Any) -> Errors:
    """jsonschema passes on the errors inside these keywords, and none would name the keyword itself."""
    if next(Draft202012Validator.VALIDATORS[keyword](*arguments), None):
        yield ValidationError("")


class Keywords:
    """Stands in for those of jsonschema's that may fetch a document, or take a time without bound."""

    def __init__(self, cleaned: Cleaned) -> None:
        self._cleaned, self._judge = cleaned, Judge(MAX_SECONDS)
        self._entered: set[tuple[str, int]] = set()

    def by_name(self) -> dict[str, Callable[..., Any]]:
        keywords: dict[str, Callable[..., Any]] = dict(Draft202012Validator.VALIDATORS) | {
            "$ref": self._reference,
            "if": functools.partial(as_a_whole, "if"),
            "dependentSchemas": functools.partial(as_a_whole, "dependentSchemas"),
            "pattern": self._pattern,
            "patternProperties": self._pattern_properties,
            "additionalProperties": self._additional_properties,
            "unevaluatedProperties": self._unevaluated_properties,
            "uniqueItems": self._unique_items,
            "multipleOf": self._multiple_of,
        }
        return {name: functools.partial(self._timed, keyword) for name, keyword in keywords.items()}

    def _timed(self, keyword: Callable[..., Any], *arguments: object) -> Any:
        self._judge.check_time()
        return keyword(*arguments)

    def _finds(self, source: str, text: str) -> bool:
        return self._judge.finds(self._cleaned.patterns[source], text)

    def _reference(self, validator: Any, reference: str, instance: Any, _: Part) -> list[ValidationError]:
        """A schema that comes back to itself for the same value has found no reason to take it."""
        if (visit := (reference, id(instance))) in self._entered:
            return [ValidationError("")]
        self._entered.add(visit)
        error = next(validator.descend(instance, self._cleaned.definitions[reference]), None)
        self._entered.remove(visit)
        return [error] if error else []

    def _pattern(self, _: Any, source: str, instance: Any, __: Part) -> Errors:
        if isinstance(instance, str) and not self._finds(source, instance):
            yield ValidationError("")

    def _pattern_properties(self, validator: Any, by_pattern: Part, instance: Any, _: Part) -> Errors:
        for key in instance if isinstance(instance, dict) else ():
            for inner in (inner for source, inner in by_pattern.items() if self._finds(source, key)):
                yield from validator.descend(instance[key], inner, path=key)

    def _additional_properties(self, validator: Any, inner: Part, instance: Any, part: Part) -> Errors:
        for key in instance if isinstance(instance, dict) else ():
            is_matched = any(self._finds(source, key) for source in part.get("patternProperties", ()))
            if not is_matched and key not in part.get("properties", ()):
                yield from validator.descend(instance[key], inner, path=key)

    def _unevaluated_properties(self, validator: Any, inner: Part, instance: Any, part: Part) -> Errors:
        if not isinstance(instance, dict):
            return
        left, parts = set(instance), [part]
        for each in parts:  # it, and those parts for the same value that hold
            if "additionalProperties" in each or ("unevaluatedProperties" in each and each is not part):
                return
            sources = each.get("patternProperties", ())
            left = {
                key for key in left - each.get("properties", {}).keys() if not any(self._finds(s, key) for s in sources)
            }
            applied = [*each.get("allOf", ()), *each.get("anyOf", ()), *each.get("oneOf", ())]
            applied += [self._cleaned.definitions[each["$ref"]]] if "$ref" in each else []
            applied += [dependent for key, dependent in each.get("dependentSchemas", {}).items() if key in instance]
            if "if" in each:
                applied += [each["if"], each.get("then" if holds(validator, instance, each["if"]) else "else", {})]
            parts += [
                new for new in applied if all(new is not old for old in parts) and holds(validator, instance, new)
            ]
        if not all(holds(validator, instance[key], inner) for key in left):
            yield ValidationError("")

    def _unique_items(self, _: Any, __: bool, instance: Any, ___: Part) -> Errors:
        if isinstance(instance, list) and len(set(map(key_of, instance))) < len(instance):
            yield ValidationError("")

    def _multiple_of(self, _: Any, step: Any, instance: Any, __: Part) -> Errors:
        if is_number(instance) and instance % step:
            yield ValidationError("")
