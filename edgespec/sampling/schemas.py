"""Reads JSON schemas, as far as that is needed beside llguidance."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from edgespec.sampling import patterns

Schema = dict[str, Any]
TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
ALL_TYPES = frozenset({*TYPES.values(), "null"})
OUTWARDS = {"minimum": -1, "maximum": 1, "exclusiveMinimum": -1, "exclusiveMaximum": 1}  # the sign, for each bound
BOUNDS = tuple(OUTWARDS)
NO_BOUND = 1e18  # libraries write a type's whole range as its bounds
# The keywords whose values are schemas, lists of them, or dictionaries of them.
INNER = ("items", "additionalItems", "additionalProperties", "prefixItems", "anyOf", "oneOf", "allOf")
INNER_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
OF_THE_SAME_VALUE = ("allOf", "anyOf", "oneOf")
SOURCES_OF_KEYS = ("properties", "patternProperties", "$ref", "anyOf", "oneOf")  # beside each of allOf
NO_VALUE: Schema = {"not": {}}  # Zod 3 writes it for `undefined`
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
            yield from parts_of(schema.get(key), key in OF_THE_SAME_VALUE and is_combination(schema))
        for key in INNER_BY_NAME:
            if isinstance(named := schema.get(key), dict):
                yield from parts_of(list(named.values()))


def is_combination(part: Schema) -> bool:
    """Whether its keys may come from several places. An allOf of one only wraps a $ref, as in draft 7."""
    return len(listed(part.get("allOf"))) + sum(key in part for key in SOURCES_OF_KEYS) > 1


def of_the_same_values(parts: list[Schema], root: Schema) -> dict[int, Schema]:
    """These, and all that they refer to, combine or choose from, by identity."""
    found, pending = dict[int, Schema](), list(parts)
    for part in pending:
        if isinstance(part, dict) and id(part) not in found:
            found[id(part)] = part
            pending += [inner for key in OF_THE_SAME_VALUE for inner in listed(part.get(key))]
            pending += [target_of(part["$ref"], root)] if "$ref" in part else []
    return found


def close_objects(schema: Schema) -> None:
    """An object with properties gets no others unless it asks for them, as in llama.cpp."""
    parts = list(parts_of(schema))
    # What is combined with other properties must leave room for them, so only the whole is closed.
    bases = [target_of(part["$ref"], schema) for part, _ in parts if "$ref" in part and is_combination(part)]
    shared = of_the_same_values([*bases, *(part for part, is_conjunct in parts if is_conjunct)], schema)
    for part in (part for part, _ in parts if id(part) not in shared):
        if not is_combination(part):
            part.update({"additionalProperties": False} if may_close(part) else {})
        elif may_close(whole := flattened(part, schema)):
            only_these = {"properties": {name: {} for name in whole["properties"]}, "additionalProperties": False}
            part["allOf"] = [*listed(part.get("allOf")), only_these]


def may_close(flat: Schema) -> bool:
    names, required = flat.get("properties"), flat.get("required", [])
    if any(key in flat for key in ("additionalProperties", "patternProperties", "anyOf", "oneOf")):
        return False
    return isinstance(names, dict) and isinstance(required, list) and all(str(name) in names for name in required)


def drop_unusable(schema: Schema) -> list[str]:
    """Rewrites what llguidance would fail on or misread even when it is lenient, and names what is not enforced."""
    dropped: list[str] = []
    for part, _ in parts_of(schema):
        dropped += adapt_bounds(part)
        part.pop("default", None)  # which may be infinite, and so no JSON
        if isinstance(part.get("prefixItems"), dict):  # llama.cpp takes it for `items`
            part.setdefault("items", part.pop("prefixItems"))
        if part.get("propertyNames") == {"type": "string"}:
            del part["propertyNames"]
        if choices := [choice for choice in listed(part.get("anyOf")) if choice != NO_VALUE]:
            part["anyOf"] = choices
        if isinstance(pattern := part.get("pattern"), str):
            part["pattern"] = patterns.respelled(regular := patterns.loosened(pattern))
            dropped += ["a pattern that looks ahead or back"] if regular != pattern else []
        if (discriminator := part.pop("discriminator", None)) and "oneOf" in part and "anyOf" not in part:
            part["anyOf"] = part.pop("oneOf")  # OpenAPI's hint says that no value follows two of them
            require_tag(part, str(named(discriminator).get("propertyName")), schema)
    return dropped


def adapt_bounds(part: Schema) -> list[str]:
    """Names those that are not enforced, unless they only state a type's range."""
    given = [key for key in BOUNDS if type(part.get(key)) in (int, float)]
    huge = {key: part.pop(key) for key in given if abs(part[key]) >= NO_BOUND}
    kept = {key: part[key] for key in given if key not in huge}
    # In a range narrower than 1, llguidance takes a whole bound even if that is excluded.
    if kept and 0 < (width := max(kept.values()) - min(kept.values())) < 1:
        for key in (key for key in kept if key.startswith("exclusive") and kept[key] % 1 == 0):
            part[key] -= OUTWARDS[key] * width / 1e9
    return [f"{key} {bound}" for key, bound in huge.items() if bound * OUTWARDS[key] < 0]


def require_tag(union: Schema, tag: str, root: Schema) -> None:
    """Pydantic does not list a tag with a default as required, yet cannot read the union without it."""
    for member in of_the_same_values([union], root).values():
        if tag in named(member.get("properties")) and tag not in (required := listed(member.get("required"))):
            member["required"] = [*required, tag]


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
            own = named(part.get("properties"))
            earlier = merged.get("properties", {}).items()
            properties = own | {name: own.get(name, {}) if inner == {} else inner for name, inner in earlier}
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
