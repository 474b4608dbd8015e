"""Makes a schema well formed: in the words of draft 2020-12, without remarks, and with every $ref resolved.

Nothing is ever fetched. All that the schema refers to ends up under the root's $defs, by number.
"""

import json
import math
from fractions import Fraction
from typing import Any
from urllib.parse import unquote, urljoin

from edgespec.cancellation import check_cancelled
from edgespec.sampling.json_schema.patterns import Pattern
from edgespec.sampling.json_schema.shapes import is_number

Part = dict[str, Any]  # a schema, or one inside it. {} allows anything
NO_VALUE: Part = {"not": {}}  # for `false`. It is known by its identity
TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
COUNTS = [end + counted for end in ("min", "max") for counted in ("Length", "Items", "Properties", "Contains")]
ONE_SCHEMA = (
    *("items", "contains", "unevaluatedItems", "additionalProperties", "propertyNames", "unevaluatedProperties"),
    *("not", "if", "then", "else"),
)
KEYWORDS_BY_TYPE = {
    "object": (
        *("properties", "required", "additionalProperties", "patternProperties", "propertyNames"),
        *("minProperties", "maxProperties"),
    ),
    "array": ("items", "prefixItems", "minItems", "maxItems", "uniqueItems", "contains"),
    "string": ("pattern", "format", "minLength", "maxLength"),
    "number": (*BOUNDS, "multipleOf"),
}
MAX_OBJECTS = 2500
MAX_PROPERTIES = 1000  # of one object
MAX_DEPTH = 128  # of objects and arrays in each other
MAX_REPEATS = 1000  # and groups, in one pattern


class SchemaFaultError(ValueError):
    """A keyword has a value that makes no sense."""


class Cleaned:
    """A part that is wrong raises ValueError. With `is_lenient` it is left out, and named in `faults`."""

    def __init__(self, source: str, is_lenient: bool) -> None:
        self.faults: list[str] = []
        self.patterns: dict[str, Pattern] = {}
        self.definitions: dict[str, Part] = {}  # by the $ref that leads to each
        self._is_lenient = is_lenient
        self._given = json.loads(source, parse_float=Fraction, parse_constant=float)
        self._bases: dict[int, str] = {}  # the URI against which each object's $ref is read
        self._by_uri: dict[str, object] = {"": self._given}
        self._index(self._given, "", 0)
        self._references: dict[int, str] = {}
        self._pending: list[tuple[str, object]] = []
        self.root = self._schema(self._given)
        while self._pending:
            reference, target = self._pending.pop()
            self.definitions[reference] = self._schema(target)
        del self._given, self._bases, self._by_uri, self._references

    def document(self) -> Part:
        return self.root | {"$defs": {key.rpartition("/")[2]: part for key, part in self.definitions.items()}}

    def _index(self, value: object, base: str, depth: int) -> None:
        """It also holds the schema to its limits, which no leniency lifts."""
        if depth > MAX_DEPTH:
            raise ValueError(f"it is nested deeper than the limit of {MAX_DEPTH}")
        if isinstance(value, dict):
            check_limits(value, len(self._bases))
            if isinstance(name := value.get("$id"), str):
                self._by_uri.setdefault(uri := joined(base, name).removesuffix("#"), value)
                base = uri.partition("#")[0]
            if isinstance(name := value.get("$anchor", value.get("$dynamicAnchor")), str):
                self._by_uri.setdefault(f"{base}#{name}", value)
            self._bases[id(value)] = base
        for inner in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
            self._index(inner, base, depth + 1)

    def _schema(self, given: object) -> Part:
        check_cancelled()
        if isinstance(given, bool):
            return {} if given else NO_VALUE
        if not isinstance(given, dict):
            self._fault(f"{shown(given)} is no schema")
            return {}
        part, faults = Part(), len(self.faults)
        for keyword, value in in_the_latest_words(given).items():
            if is_for_another_type(keyword, given.get("type")):
                continue
            try:
                if (cleaned := self._keyword(keyword, value, given)) is not None or keyword == "const":
                    part[keyword] = cleaned
            except SchemaFaultError:
                raise  # of a part inside, which it names
            except ValueError as error:
                self._fault(f"`{keyword}` is {shown(value)}, and {error}")
        part = NO_VALUE if part.get("not") == {} and len(self.faults) == faults else part
        return {"anyOf": [part, {"type": ["null"]}]} if given.get("nullable") is True else part

    def _keyword(self, keyword: str, value: Any, owner: Part) -> object:  # noqa: ANN401 - any JSON
        """None for one that says nothing about what is valid."""
        if value is None or keyword == "const":
            return finite(value)
        if keyword in ONE_SCHEMA:
            return self._schema(value)
        if keyword in COUNTS:
            return int(checked(value, is_number(value) and value >= 0 and not value % 1, "a count"))
        if keyword in BOUNDS:
            is_no_bound = value == (math.inf if "aximum" in keyword else -math.inf)
            return None if is_no_bound else checked(value, is_number(value), "a number")
        match keyword:
            case "type":
                names = value if isinstance(value, list) else [value]
                return checked(names, names and all(n in TYPES for n in names), f"among {', '.join(TYPES)}")
            case "enum":
                return finite(checked(value, isinstance(value, list), "a list"))
            case "multipleOf":
                return checked(value, is_number(value) and value > 0, "a number above 0")
            case "format":
                return checked(value, isinstance(value, str), "a string")
            case "pattern":
                return self._pattern(value)
            case "uniqueItems":
                return checked(value, isinstance(value, bool), "true or false") or None
            case "required":
                return names_in(value)
            case "allOf" | "anyOf" | "oneOf" | "prefixItems":
                checked(value, isinstance(value, list) and (value or keyword[-2:] != "Of"), "a list of schemas")
                return list(map(self._schema, value))
            case "properties" | "dependentSchemas":
                return {name: self._schema(inner) for name, inner in items_of(value)}
            case "patternProperties":
                return {self._pattern(source): self._schema(inner) for source, inner in items_of(value)}
            case "dependentRequired":
                return {name: names_in(names) for name, names in items_of(value)}
            case "discriminator":
                tag = value.get("propertyName") if isinstance(value, dict) else value
                return tag if isinstance(tag, str) else None
            case "$ref":
                return self._reference(checked(value, isinstance(value, str), "a string"), owner)
        return None

    def _fault(self, fault: str) -> None:
        if not self._is_lenient:
            raise SchemaFaultError(fault)
        self.faults.append(fault)

    def _pattern(self, source: Any) -> str:  # noqa: ANN401 - any JSON
        if checked(source, isinstance(source, str), "a string") not in self.patterns:
            self.patterns[source] = Pattern(source)
        return str(source)

    def _reference(self, reference: str, owner: Part) -> str:
        uri = joined(self._bases[id(owner)], reference)
        document, _, fragment = uri.partition("#")
        # Some libraries give a part an $id, and still point from the root.
        places = [self._by_uri.get(document), *[self._given] * reference.startswith("#")]
        found = [self._by_uri.get(uri), *(pointed_at(place, unquote(fragment)) for place in places)]
        if (target := next((part for part in found if isinstance(part, dict | bool)), None)) is None:
            raise ValueError("that leads to no part of this schema")
        if id(target) not in self._references:
            self._references[id(target)] = f"#/$defs/{len(self._references)}"
            self._pending.append((self._references[id(target)], target))
        return self._references[id(target)]


def check_limits(part: Part, objects_so_far: int) -> None:
    if objects_so_far >= MAX_OBJECTS:
        raise ValueError(f"it has more than the limit of {MAX_OBJECTS:,} objects")
    if any(isinstance(v := part.get(k), dict | list) and len(v) > MAX_PROPERTIES for k in ("properties", "required")):
        raise ValueError(f"an object has more than the limit of {MAX_PROPERTIES:,} properties")
    patterns = [part.get("pattern"), *(names if isinstance(names := part.get("patternProperties"), dict) else ())]
    if any(isinstance(pattern, str) and sum(map(pattern.count, "?*(")) > MAX_REPEATS for pattern in patterns):
        raise ValueError(f"a pattern has more than the limit of {MAX_REPEATS:,} groups and repeats")


def is_for_another_type(keyword: str, given: object) -> bool:
    """It then cannot matter, whatever its value. Draft 3 gave a string `"required": true`."""
    names = given if isinstance(given, list) else [given]
    if not all(name in TYPES for name in names):
        return False
    types = {"number" if name == "integer" else name for name in names}
    return any(keyword in keywords for name, keywords in KEYWORDS_BY_TYPE.items() if name not in types)


def in_the_latest_words(given: Part) -> Part:
    """The keywords keep their order, which is that of an object's keys if several give some."""
    renamed = {"$dynamicRef": "$ref", "$recursiveRef": "$ref"}
    if isinstance(given.get("items"), list):
        renamed |= {"items": "prefixItems", "additionalItems": "items"}
    elif isinstance(given.get("prefixItems"), dict):  # llama.cpp takes it for `items`
        renamed["prefixItems"] = "items"
    if given.get("discriminator") and "anyOf" not in given:  # OpenAPI's hint says that no value follows two of them
        renamed["oneOf"] = "anyOf"
    part = {renamed.get(keyword, keyword): value for keyword, value in given.items()}
    for bound, exclusive in zip(BOUNDS, BOUNDS[2:], strict=False):
        if isinstance(part.get(exclusive), bool):
            part[exclusive] = part.pop(bound, None) if part[exclusive] else None
    if isinstance(dependencies := part.get("dependencies"), dict):
        part["dependentRequired"] = {k: v for k, v in dependencies.items() if isinstance(v, list)} or None
        part["dependentSchemas"] = {k: v for k, v in dependencies.items() if not isinstance(v, list)} or None
    return part


def joined(base: str, reference: str) -> str:
    return base + reference if reference.startswith("#") else urljoin(base, reference)


def pointed_at(place: object, pointer: str) -> object:
    """None if there is nothing."""
    start, *steps = pointer.split("/")
    for step in steps:
        if isinstance(place, list):
            place = place[int(step)] if step.isdecimal() and int(step) < len(place) else None
        else:
            place = place.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(place, dict) else None
    return None if start else place


def checked(value: Any, is_right: object, wanted: str) -> Any:  # noqa: ANN401 - any JSON
    if not is_right:
        raise ValueError(f"it must be {wanted}")
    return value


def items_of(value: Any) -> list[tuple[str, object]]:  # noqa: ANN401 - any JSON
    return list(checked(value, isinstance(value, dict), "an object").items())


def names_in(value: object) -> list[str]:
    if not isinstance(value, list) or not all(isinstance(name, str) for name in value):
        raise ValueError("it must be a list of names")
    return value


def finite(value: object) -> object:
    """Python writes Infinity and NaN, which are no JSON."""
    json.dumps(value, default=float, allow_nan=False)
    return value


def shown(value: object) -> str:
    text = json.dumps(value, default=float, ensure_ascii=False)
    return text if len(text) <= 60 else f"{text[:57]}..."
