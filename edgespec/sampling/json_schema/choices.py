"""Multiplies a schema's $ref, allOf, anyOf and oneOf out, into cases: lists of plain parts that must all hold."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from edgespec.sampling.json_schema.cleaning import NO_VALUE, Part

COMBINING = ("$ref", "allOf", "anyOf", "oneOf")


class Case(NamedTuple):
    parts: tuple[Part, ...]  # in the order in which the schema gives their properties
    branches: frozenset[tuple[int, int]]  # that it takes of each oneOf: the list's identity, and a place in it


class Choices:
    def __init__(self, definitions: dict[str, Part], spend: Callable[[int], None]) -> None:
        """`spend` is told of all work, and may raise an error to end it."""
        self._definitions, self._spend = definitions, spend
        self._pieces: dict[int, tuple[Part, list[Part]]] = {}

    def cases(self, parts: Sequence[Part]) -> Iterator[Case]:
        """No state is visited twice. That ends a schema which is one of its own choices, and keeps the work linear."""
        seen: set[object] = set()
        stack: list[tuple[Case, tuple[Part, ...]]] = [(Case((), frozenset()), distinct(parts))]
        while stack:
            case, pending = stack.pop()
            self._spend(1 + (len(case.parts) + len(pending) + len(case.branches)) // 8)
            if (state := (tuple(map(id, case.parts)), case.branches, tuple(map(id, pending)))) in seen:
                continue
            seen.add(state)
            if not pending:
                yield case
            elif pending[0] is not NO_VALUE:
                stack += reversed(list(self._steps(case, pending[0], pending[1:])))

    def _steps(self, case: Case, part: Part, rest: tuple[Part, ...]) -> Iterator[tuple[Case, tuple[Part, ...]]]:
        if not any(keyword in part for keyword in COMBINING):
            yield Case(distinct((*case.parts, part)), case.branches), rest
        elif len(part) > 1:
            yield case, distinct((*self._pieces_of(part), *rest))
        elif "$ref" in part or "allOf" in part:
            yield case, distinct((*(part.get("allOf") or [self._definitions[part["$ref"]]]), *rest))
        else:
            for at, branch in enumerate(branches := part.get("anyOf") or part["oneOf"]):
                self._spend(1 + len(rest) // 8)
                taken = {(id(branches), at)} if "oneOf" in part else set()
                yield Case(case.parts, case.branches | taken), distinct((branch, *rest))

    def _pieces_of(self, part: Part) -> list[Part]:
        """One for each keyword that combines, and one for the rest, where its properties stand."""
        if id(part) not in self._pieces:
            own = {keyword: value for keyword, value in part.items() if keyword not in COMBINING}
            pieces = [{k: v} if k in COMBINING else own for k, v in part.items() if k in (*COMBINING, "properties")]
            self._pieces[id(part)] = part, [*pieces, own]  # the part is kept, so that its id stays its own
        return self._pieces[id(part)][1]

    def target_of(self, part: Part) -> Part:
        """What a bare $ref leads to, so that all references to one schema share its node."""
        return self._definitions[part["$ref"]] if part.keys() == {"$ref"} else part

    def names_in(self, schemas: Iterable[Part]) -> Iterator[str]:
        """The keys that these name for the same object, in any of their cases and conditions."""
        pending, seen = list(schemas), set[int]()
        for part in pending:
            if id(part) not in seen:
                seen.add(id(part))
                self._spend(1 + len(part.get("properties", ())) + len(part.get("required", ())))
                yield from (*part.get("properties", ()), *part.get("required", ()))
                yield from (name for names in part.get("dependentRequired", {}).values() for name in names)
                pending += [inner for keyword in COMBINING[1:] for inner in part.get(keyword, ())]
                pending += [self._definitions[part["$ref"]]] if "$ref" in part else []
                pending += conditional_parts(part)


def conditional_parts(part: Part) -> list[Part]:
    branches = [part[keyword] for keyword in ("if", "then", "else") if keyword in part and "if" in part]
    return [*branches, *part.get("dependentSchemas", {}).values()]


def distinct(parts: Iterable[Part]) -> tuple[Part, ...]:
    """Without those that say nothing."""
    return tuple({id(part): part for part in parts if part}.values())
