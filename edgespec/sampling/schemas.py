"""Reads JSON schemas, as far as that is needed beside llguidance."""

import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]
TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
ALL_TYPES = frozenset({*TYPES.values(), "null"})
BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
NO_BOUND = 1e18  # libraries write a type's whole range as its bounds
# The keywords whose values are schemas, lists of them, or dictionaries of them.
INNER = ("items", "additionalItems", "additionalProperties", "prefixItems", "anyOf", "oneOf", "allOf")
INNER_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
COMBINING = ("allOf", "anyOf", "oneOf", "$ref", "patternProperties")
BEYOND_REGULAR = r"\(\?<?[=!]|\\[1-9bB]"
LOOKAROUND = r"\(\?<?[=!](?:\\.|\[(?:\\.|[^\\\]])*\]|[^\\()\[])*\)"  # without a group inside
MAX_STEPS = 32  # from one reference or alternative to the next


def type_of(value: object) -> str:
    return TYPES.get(type(value), "null")


def parts_of(schema: object, is_conjunct: bool = False) -> Iterator[tuple[Schema, bool]]:
    """It and every schema inside it, each with whether others describe the same object too."""
    if isinstance(schema, list):
        for item in schema:
            yield from parts_of(item, is_conjunct)
    elif isinstance(schema, dict):
        yield schema, is_conjunct
        for key in INNER:
            yield from parts_of(schema.get(key), key == "allOf" or (key in COMBINING and "properties" in schema))
        for key in INNER_BY_NAME:
            if isinstance(named := schema.get(key), dict):
                yield from parts_of(list(named.values()))


def close_objects(schema: Schema) -> None:
    """An object with properties gets no others unless it asks for them, as in llama.cpp."""
    parts = list(parts_of(schema))
    # A definition that is combined with other properties must leave room for them.
    extended = [part for part, is_conjunct in parts if "$ref" in part and (is_conjunct or "properties" in part)]
    shared = {id(target_of(part["$ref"], schema)) for part in extended}
    for part, is_conjunct in parts:
        names, required = part.get("properties"), part.get("required", [])
        if is_conjunct or id(part) in shared or any(key in part for key in COMBINING):
            continue
        if isinstance(names, dict) and isinstance(required, list) and all(str(name) in names for name in required):
            part.setdefault("additionalProperties", False)


def drop_unusable(schema: Schema) -> list[str]:
    """Removes what llguidance would fail on even when it is lenient, and names what is then not enforced."""
    dropped = []
    for part, _ in parts_of(schema):
        for key in BOUNDS:
            if isinstance(bound := part.get(key), int | float) and abs(bound) >= NO_BOUND:
                del part[key]
        if isinstance(part.get("prefixItems"), dict):  # llama.cpp takes it for `items`
            part.setdefault("items", part.pop("prefixItems"))
        if part.get("propertyNames") == {"type": "string"}:
            del part["propertyNames"]
        if isinstance(pattern := part.get("pattern"), str) and re.search(BEYOND_REGULAR, pattern):
            part["pattern"] = simpler = re.sub(LOOKAROUND, "", pattern)  # which allows more, never less
            if re.search(BEYOND_REGULAR, simpler):
                del part["pattern"]
            dropped.append("a pattern that looks ahead or back")
        if part.pop("discriminator", None) and "oneOf" in part and "anyOf" not in part:
            part["anyOf"] = part.pop("oneOf")  # OpenAPI's hint says that no value follows two of them
    return dropped


def target_of(reference: object, root: Schema) -> Schema:
    """Empty if it leads nowhere."""
    target: Any = root
    for step in str(reference).split("/")[1:]:
        key = unquote(step).replace("~1", "/").replace("~0", "~")
        by_key = dict(zip(map(str, range(len(target))), target, strict=True)) if isinstance(target, list) else target
        target = by_key.get(key) if isinstance(by_key, dict) else None
    return target if isinstance(target, dict) else {}


def flattened(schema: object, root: Schema) -> Schema:
    """With what its $ref and its allOf say merged in."""
    merged: Schema = {}
    parts = [schema]
    for _, part in zip(range(MAX_STEPS), parts, strict=False):
        if isinstance(part, dict):
            parts += [*([target_of(part["$ref"], root)] if "$ref" in part else []), *listed(part.get("allOf"))]
            properties = {**named(part.get("properties")), **merged.get("properties", {})}
            required = [*merged.get("required", []), *listed(part.get("required"))]
            merged = part | merged | ({"properties": properties} if properties else {}) | {"required": required}
    return {key: value for key, value in merged.items() if key not in ("$ref", "allOf") and value != []}


def alternatives_of(schema: object, root: Schema) -> list[Schema]:
    """Flat schemas without anyOf and oneOf, of which a value must follow one."""
    found, open = [], [flattened(schema, root)]
    for _, part in zip(range(MAX_STEPS**2), open, strict=False):
        if key := next((key for key in ("anyOf", "oneOf") if listed(part.get(key))), None):
            rest = {name: value for name, value in part.items() if name != key}
            open += [flattened({"allOf": [choice, rest]}, root) for choice in part[key]]
        else:
            found.append(part)
    return found


def own_types(flat: Schema) -> set[str]:
    if "const" in flat or "enum" in flat:
        return set(map(type_of, values_of(flat)))
    given = flat.get("type", "object" if "properties" in flat else list(ALL_TYPES))
    types = set(map(str, given if isinstance(given, list) else [given]))
    return types | {"integer"} if "number" in types else types


def values_of(flat: Schema) -> list[Any]:
    return [flat["const"]] if "const" in flat else listed(flat.get("enum"))


def types_of(schema: object, root: Schema) -> set[str]:
    return {kind for flat in alternatives_of(schema, root) for kind in own_types(flat)}


def properties_of(schema: object, root: Schema) -> dict[str, Any]:
    """Of all its alternatives, in their order."""
    flats = alternatives_of(schema, root)
    return {name: inner for flat in flats for name, inner in named(flat.get("properties")).items()}


def in_order(value: object, schema: object, root: Schema) -> Any:  # noqa: ANN401 - any JSON
    """The same value, with each object's keys in the order in which the schema's grammar writes them."""
    if isinstance(value, list):
        items = next((flat["items"] for flat in alternatives_of(schema, root) if "items" in flat), None)
        return [in_order(item, items, root) for item in value] if items else value
    if not isinstance(value, dict):
        return value
    shapes = [named(flat.get("properties")) for flat in alternatives_of(schema, root)]
    known = max(shapes, key=lambda names: len(names.keys() & value.keys()), default={})
    return {key: in_order(value[key], known.get(key), root) for key in (known | value) if key in value}


def listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


def named(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}
