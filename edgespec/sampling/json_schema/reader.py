"""Works out the shapes that a cleaned schema allows, and names the keywords that they cannot express."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Any

from edgespec.sampling.json_schema import formats, numbers, strings
from edgespec.sampling.json_schema.choices import Case, Choices, conditional_parts, distinct
from edgespec.sampling.json_schema.cleaning import NO_VALUE, TYPES, Cleaned, Part
from edgespec.sampling.json_schema.shapes import Array, Constant, Judge, Node, Number, Object, Shape, Text, key_of

MAX_STEPS = 500_000  # an intersection of choices has a case for each combination
MAX_SECONDS = 10.0  # patterns take a time that no count of steps foretells
MAX_KINDS_OF_KEYS = 64  # into which the patternProperties of one object divide its keys
MAX_UNTAGGED = 200  # branches of a oneOf, that are compared each with each
NO_LIMIT = 10**7  # no reply has so many characters, items or keys. Libraries write a type's whole range
STRING: Part = {"type": ["string"]}
# What no grammar can hold a value to, by the type that it concerns.
UNENFORCED = {
    "": ("not", "if"),
    "array": ("uniqueItems", "contains", "unevaluatedItems"),
    "object": ("dependentRequired", "dependentSchemas", "unevaluatedProperties"),
}
INEXACT_PATTERN = "a pattern that looks ahead or back"


class Reader:
    """Serves one schema. A node is made when it is first named, and filled later, so a schema may refer to itself."""

    def __init__(self, cleaned: Cleaned, is_lenient: bool) -> None:
        self.left_out: dict[str, None] = {}  # in the order in which they were met
        self.unknown_formats: dict[str, None] = {}
        self.contradictions: list[str] = []  # of parts that no value can follow
        self.steps = 0
        self._cleaned, self._is_lenient, self._judge = cleaned, is_lenient, Judge(MAX_SECONDS)
        self._choices = Choices(cleaned.definitions, self._spend)
        self._nodes: dict[frozenset[int], tuple[Node, tuple[Part, ...]]] = {}
        self._shapes: dict[tuple[int, ...], tuple[list[Shape], tuple[Part, ...]]] = {}  # of each case
        self._cases: dict[Node, list[tuple[Case, Shape]]] = {}

    def read(self, *parts: Part) -> Node:
        """The node of the values that follow all of these. Raises ValueError or TimeoutError past a limit."""
        root = self._node(parts)
        while pending := list(self._nodes.values())[len(self._cases) :]:
            self._spend(len(self._nodes) // 100)
            for node, its_parts in pending:
                self._fill(node, its_parts)
        possible = self._possible_shapes()
        for node, cases in self._cases.items():
            cases[:] = [(case, shape) for case, shape in cases if id(shape) in possible]
            node.shapes = unique(shape for _, shape in cases)
        for node, cases in self._cases.items():
            self._share_keys(node, cases)
            self._check_one_of(cases)
        return root

    def _spend(self, steps: int) -> None:
        self._judge.check_time()
        self.steps += steps
        if self.steps > MAX_STEPS:
            raise ValueError(f"its choices and intersections take more than the limit of {MAX_STEPS:,} steps")

    def _node(self, parts: Iterable[Part]) -> Node:
        targets = distinct(map(self._choices.target_of, parts))
        return self._nodes.setdefault(frozenset(map(id, targets)), (Node(), targets))[0]

    def _fill(self, node: Node, parts: tuple[Part, ...]) -> None:
        cases = [(case, shape) for case in self._choices.cases(parts) for shape in self._shapes_of(case.parts)]
        if not cases and not any(part is NO_VALUE for part in parts):
            keywords = ", ".join(f"`{keyword}`" for keyword in dict.fromkeys(itertools.chain(*parts)))
            self.contradictions.append(f"no value can follow the part with {keywords}")
            if self._is_lenient and len(parts) == 1:  # several parts may well have nothing in common
                self.left_out[self.contradictions[-1]] = None
                cases = [(Case((), frozenset()), shape) for shape in self._shapes_of(())]
        self._spend(len(cases))
        self._cases[node] = cases

    def _shapes_of(self, parts: tuple[Part, ...]) -> list[Shape]:
        if (key := tuple(map(id, parts))) not in self._shapes:
            listed = [part["enum"] for part in parts if "enum" in part]
            listed += [[part["const"]] for part in parts if "const" in part]
            self._leave_out(parts, "")
            shapes = self._listed(parts, listed) if listed else self._of_types(parts, types_of(parts))
            self._shapes[key] = list(shapes), parts
        return self._shapes[key][0]

    def _leave_out(self, parts: Sequence[Part], kind: str) -> None:
        self.left_out |= {keyword: None for part in parts for keyword in UNENFORCED[kind] if keyword in part}

    def _of_types(self, parts: tuple[Part, ...], types: set[str]) -> Iterator[Shape]:
        self._spend(len(parts))
        if "object" in types:
            yield self._object(parts)
        if "array" in types:
            yield self._array(parts)
        if "string" in types and strings.can_be_written(text := self._text(parts)):
            if not all(pattern.is_exact for pattern in text.patterns):
                self.left_out[INEXACT_PATTERN] = None
            yield text
        if "integer" in types:
            if (number := number_of(parts, types)).step and not numbers.can_enforce(number.step):
                self.left_out["multipleOf"] = None
                number = replace(number, step=None)
            yield from [number] if numbers.can_be_written(number) else []
        yield from map(Constant, [True, False] * ("boolean" in types) + [None] * ("null" in types))

    def _listed(self, parts: tuple[Part, ...], lists: list[list[Any]]) -> Iterator[Shape]:
        """The values that are in all of these lists, and follow the other keywords."""
        self._spend(sum(map(len, lists)))
        types, common = types_of(parts), set.intersection(*(set(map(key_of, values)) for values in lists))
        scalars: list[Shape] = [self._text(parts)] * ("string" in types)
        scalars += [number_of(parts, types)] * ("integer" in types)
        scalars += self._of_types((), types & {"boolean", "null"})
        for value in (value for value in lists[0] if key_of(value) in common):
            if isinstance(value, dict | list):
                exact = part_for(value)
                yield from self._of_types((exact, *parts), types & set(exact["type"]))
            elif any(self._judge.fits(shape, value) for shape in scalars):
                yield Constant(int(value) if isinstance(value, Fraction) and "number" not in types else value)

    def _text(self, parts: Sequence[Part]) -> Text:
        patterns = [self._cleaned.patterns[part["pattern"]] for part in parts if "pattern" in part]
        for format in (part["format"] for part in parts if "format" in part):
            if format in formats.FORMATS:
                patterns.append(formats.pattern_of(format))
            else:
                self.unknown_formats[format] = None
        return Text(*counts_of(parts, "Length"), tuple(dict.fromkeys(patterns)))

    def _array(self, parts: Sequence[Part]) -> Array:
        def item(at: int) -> Node:
            self._spend(len(parts))
            return self._node((p.get("prefixItems", [])[at : at + 1] or [p.get("items", {})])[0] for p in parts)

        self._leave_out(parts, "array")
        length = max((len(part.get("prefixItems", ())) for part in parts), default=0)
        return Array(tuple(map(item, range(length))), item(length), *counts_of(parts, "Items"))

    def _object(self, parts: Sequence[Part]) -> Object:
        """One with properties gets no other keys unless it asks for them, as in llama.cpp."""
        self._leave_out(parts, "object")
        properties = [name for part in parts for name in part.get("properties", ())]
        required = [name for part in parts for name in part.get("required", ())]
        # Pydantic does not list a union's tag as required if it has a default, yet cannot read the union without it.
        required += [part["discriminator"] for part in parts if part.get("discriminator") in properties]
        key_parts = distinct([STRING, *(part["propertyNames"] for part in parts if "propertyNames" in part)])
        keys = [shape for case in self._choices.cases(key_parts) for shape in self._shapes_of(case.parts)]
        conditional = self._choices.names_in(
            part for part in parts if conditional_parts(part) or "dependentRequired" in part
        )
        names = dict.fromkeys([*properties, *required, *conditional])
        least, most = counts_of(parts, "Properties")
        is_closed = bool(properties) and least <= len(names) and not any(map(asks_for_other_keys, parts))
        names |= {str(key.value): None for key in keys if isinstance(key, Constant) and not is_closed}
        self._spend(len(names) * (len(parts) + len(keys) // 50))
        listed = {key.value for key in keys if isinstance(key, Constant)}
        texts = [key for key in keys if isinstance(key, Text)]
        named = {
            name: self._value_of(name, parts)
            if name in listed or any(self._judge.fits(text, name) for text in texts)
            else self._node([NO_VALUE])
            for name in names
        }
        is_shut = any(
            part.get("additionalProperties") is NO_VALUE and "patternProperties" not in part for part in parts
        )
        free = [] if is_closed or is_shut else [replace(text, barred_texts=frozenset(names)) for text in texts]
        return Object(named, frozenset(required), tuple(self._others(free, parts)), least, most, is_closed)

    def _value_of(self, name: str, parts: Sequence[Part]) -> Node:
        sources = {source for part in parts for source in part.get("patternProperties", ())}
        matched = {source for source in sources if self._judge.finds(self._cleaned.patterns[source], name)}
        return self._node(inner for part in parts for inner in parts_for_key(part, name, matched))

    def _others(self, texts: list[Text], parts: Sequence[Part]) -> list[tuple[Text, Node]]:
        """Keys are told apart by the patterns that they match."""
        kinds: list[tuple[Text, set[str]]] = [(text, set()) for text in texts]
        for source in dict.fromkeys(source for part in parts for source in part.get("patternProperties", ())):
            pattern, halves = self._cleaned.patterns[source], list[tuple[Text, set[str]]]()
            for text, matched in kinds:
                self._spend(10)
                halves.append((replace(text, patterns=(*text.patterns, pattern)), matched | {source}))
                halves.append((replace(text, barred_patterns=(*text.barred_patterns, pattern)), matched))
            kinds = [half for half in halves if strings.can_be_written(half[0])]
            if not pattern.is_exact or len(kinds) > MAX_KINDS_OF_KEYS:
                self.left_out["patternProperties" if pattern.is_exact else INEXACT_PATTERN] = None
                return [(text, self._node([])) for text in texts]
        return [
            (text, self._node(inner for part in parts for inner in parts_for_key(part, None, matched)))
            for text, matched in kinds
        ]

    def _possible_shapes(self) -> set[int]:
        """The identities of those that some finite value has. A grammar must never lead into another."""
        filled, possible = set[Node](), set[int]()
        doubtful = [(node, shape) for node, cases in reversed(self._cases.items()) for _, shape in cases]
        while True:
            self._spend(len(doubtful) // 4)
            left = []
            for node, shape in doubtful:
                if id(shape) in possible or is_possible(shape, filled):
                    filled.add(node)
                    possible.add(id(shape))
                else:
                    left.append((node, shape))
            if len(left) == len(doubtful):
                return possible
            doubtful = left

    def _share_keys(self, node: Node, cases: list[tuple[Case, Shape]]) -> None:
        """With `properties` beside `anyOf`, an object may follow several branches, and so have the keys of each."""
        families: dict[int, list[Object]] = {}
        for case, shape in cases:
            if isinstance(shape, Object) and shape.is_closed_by_default and not case.branches:
                for part in (part for part in case.parts if part.get("properties")):
                    families.setdefault(id(part), []).append(shape)
        widened: dict[Shape, Shape] = {}
        for family in (family for family in families.values() if len(family) > 1):
            for shape in (shape for shape in family if shape not in widened):
                self._spend(sum(1 + len(other.named) // 50 for other in family))
                kin = [other for other in family if other is shape or not self._are_rivals(shape, other)]
                named = {name: inner for other in kin for name, inner in other.named.items()}
                widened[shape] = replace(shape, named=named | shape.named)
        node.shapes = [widened.get(shape, shape) for shape in node.shapes]

    def _are_rivals(self, one: Object, other: Object) -> bool:
        """Whether a key that both name, such as a tag, has no value that suits both."""
        pairs = ((one.named[name], other.named[name]) for name in one.named.keys() & other.named.keys())
        return any(
            a is not b and all(self._judge.are_apart(ours, theirs) for ours in a.shapes for theirs in b.shapes)
            for a, b in pairs
        )

    def _check_one_of(self, cases: list[tuple[Case, Shape]]) -> None:
        """A oneOf is written as an anyOf. That is exact if no value can follow two of its branches."""
        chosen = [(dict(case.branches), shape) for case, shape in cases if case.branches]
        if "oneOf" in self.left_out or have_tags([shape for _, shape in chosen]):
            return
        if len(chosen) > MAX_UNTAGGED:
            self.left_out["oneOf"] = None
            return
        for (ours, written), (theirs, valid) in itertools.permutations(chosen, 2):
            are_branches = any(theirs.get(choice, at) != at for choice, at in ours.items())
            if are_branches and not self._judge.are_apart(written, valid):
                self.left_out["oneOf"] = None
                return


def have_tags(shapes: Sequence[Shape]) -> bool:
    """Whether they are different constants, or objects that have different constants under one required key."""

    def differ(values: list[Shape]) -> bool:
        return len({key_of(value.value) for value in values if isinstance(value, Constant)}) == len(values)

    objects = [shape for shape in shapes if isinstance(shape, Object)]
    keys = frozenset.intersection(*(shape.required for shape in objects)) if objects else ()
    is_tagged = not objects or any(
        differ([tag for shape in objects for tag in shape.named[key].shapes]) for key in keys
    )
    return is_tagged and differ([shape for shape in shapes if not isinstance(shape, Object)])


def unique(shapes: Iterable[Shape]) -> list[Shape]:
    return list({key_of(shape.value) if isinstance(shape, Constant) else shape: shape for shape in shapes}.values())


def types_of(parts: Sequence[Part]) -> set[str]:
    """With "number" comes "integer"."""
    lists = [part["type"] for part in parts if "type" in part]
    return set(TYPES).intersection(*([*names, "integer"] if "number" in names else names for names in lists))


def counts_of(parts: Sequence[Part], counted: str) -> tuple[int, int | None]:
    least = max((part.get(f"min{counted}", 0) for part in parts), default=0)
    most = min((part.get(f"max{counted}", NO_LIMIT) for part in parts), default=NO_LIMIT)
    if least >= NO_LIMIT:
        raise ValueError(f"its `min{counted}` is not below the limit of {NO_LIMIT:,}")
    return least, most if most < NO_LIMIT else None


def number_of(parts: Sequence[Part], types: set[str]) -> Number:
    def given(keyword: str) -> list[Any]:
        return [part[keyword] for part in parts if keyword in part]

    low = max(given("minimum") + given("exclusiveMinimum"), default=None)
    high = min(given("maximum") + given("exclusiveMaximum"), default=None)
    is_integer, step = "number" not in types, None
    if steps := list(map(Fraction, given("multipleOf") + [1] * is_integer)):
        step = Fraction(math.lcm(*(s.numerator for s in steps)), math.gcd(*(s.denominator for s in steps)))
    excluded = low in given("exclusiveMinimum"), high in given("exclusiveMaximum")
    return Number(is_integer or step == 1, low, high, *excluded, None if step == 1 else step)


def part_for(value: dict[str, Any] | list[Any]) -> Part:
    """A schema for exactly this value."""
    if isinstance(value, list):
        items = [{"const": item} for item in value]
        return {"type": ["array"], "prefixItems": items, "minItems": len(items), "maxItems": len(items)}
    properties = {key: {"const": item} for key, item in value.items()}
    return {"type": ["object"], "properties": properties, "required": list(value), "additionalProperties": NO_VALUE}


def asks_for_other_keys(part: Part) -> bool:
    is_open = part.get("unevaluatedProperties", NO_VALUE) is not NO_VALUE
    return is_open or "additionalProperties" in part or "patternProperties" in part


def parts_for_key(part: Part, name: str | None, matched: set[str]) -> list[Part]:
    """That its value must follow, given the patterns that the key matches."""
    own = [inner for source, inner in part.get("patternProperties", {}).items() if source in matched]
    own += [part["properties"][name]] if name in part.get("properties", ()) else []
    return own or [part.get("additionalProperties", {})]


def is_possible(shape: Shape, filled: set[Node]) -> bool:
    """Given that the nodes in `filled` have values."""
    if isinstance(shape, Array):
        needed = [*shape.first, shape.rest][: shape.least]
        return filled.issuperset(needed) and (shape.most is None or shape.least <= shape.most)
    if isinstance(shape, Object):
        is_open = any(node in filled for _, node in shape.others)
        has_enough = not shape.least or is_open or sum(node in filled for node in shape.named.values()) >= shape.least
        has_room = shape.most is None or max(shape.least, len(shape.required)) <= shape.most
        return has_enough and has_room and all(shape.named[name] in filled for name in shape.required)
    return True
