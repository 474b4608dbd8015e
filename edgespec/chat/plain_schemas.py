"""Puts a JSON schema in the few keywords that every template knows. This is for showing; the grammar has the original.

A tool that is not strict may have a sloppy schema, so nothing here counts on a keyword's type.
"""

from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import unquote

from edgespec.chat.jinja import Json

UNIONS, DEFINITIONS = ("anyOf", "oneOf"), ("$defs", "definitions")
OF_ONE, OF_SEVERAL = ("items", "additionalProperties"), (*UNIONS, "allOf", "prefixItems")
TYPES = {str: "string", bool: "boolean", int: "integer", float: "number"}
# References can double a schema's length at each level, so only so many of its parts are copied, and only so deep.
MAX_PARTS, MAX_NESTING = 2000, 8


class References:
    """Of one schema."""

    def __init__(self, root: Json) -> None:
        self._root, self._parts_left = root, MAX_PARTS

    def follow(self, reference: object, inside: tuple[object, ...]) -> Json | None:
        """None for one that leads nowhere, or back `inside` itself, or past the limits."""
        if not isinstance(reference, str) or reference in inside or len(inside) == MAX_NESTING or self._parts_left < 0:
            return None
        target: Any = self._root if reference.startswith("#/") else None
        for step in unquote(reference).split("/")[1:]:
            steps = {str(index): item for index, item in enumerate(target)} if isinstance(target, list) else target
            target = steps.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(steps, dict) else None
        self._parts_left -= sum(1 for _ in parts_of(target))
        return target if isinstance(target, dict) else None


def plainly(schema: Json, references: References, inside: tuple[object, ...] = ()) -> Json:
    """With what it refers to in place, no union for null alone, and a type wherever the values have one."""
    schema = with_each_part(schema, lambda part: plainly(part, references, inside))
    if (target := references.follow(schema.get("$ref"), inside)) is not None:
        inside = (*inside, schema.pop("$ref"))
        schema = merged(plainly(target, references, inside), schema)
    if parts := objects_in(schema.get("allOf")):
        del schema["allOf"]
        for part in parts:
            schema = merged(part, schema)
    for key in (key for key in UNIONS if objects_in(schema.get(key))):
        ways = [way for way in objects_in(schema[key]) if way.get("type") != "null"]
        if len(ways) == 1:
            schema = merged(ways[0] | ({"nullable": True} if len(schema.pop(key)) > 1 else {}), schema)
    if len(types := listed(schema.get("type"))) == 2 and "null" in types:
        schema |= {"type": types[types.index("null") - 1], "nullable": True}
    if "const" in schema:
        schema["enum"] = [schema.pop("const")]
    if "type" not in schema and len(kinds := set(map(type, listed(schema.get("enum"))))) == 1 and kinds <= set(TYPES):
        schema["type"] = TYPES[kinds.pop()]
    return {"type": "object"} | schema if properties_of(schema) else schema


def merged(first: Json, second: Json) -> Json:
    both = {
        "properties": properties_of(first) | properties_of(second),
        "required": listed(first.get("required")) + listed(second.get("required")),
    }
    return first | second | {key: value for key, value in both.items() if value}


def with_each_part(schema: Json, change: Callable[[Json], Json]) -> Json:
    """A copy, with a change to each schema that lies directly in it."""

    def changed(part: object) -> object:
        return change(part) if isinstance(part, dict) else part

    copy = schema | {key: changed(schema[key]) for key in OF_ONE if key in schema}
    copy |= {key: list(map(changed, parts)) for key in OF_SEVERAL if (parts := listed(schema.get(key)))}
    if properties := properties_of(schema):
        copy["properties"] = {name: changed(part) for name, part in properties.items()}
    return copy


def parts_of(schema: object) -> Iterator[Json]:
    """Itself, and every schema inside it."""
    if isinstance(schema, dict):
        yield schema
        several = (part for key in OF_SEVERAL for part in listed(schema.get(key)))
        for part in (*properties_of(schema).values(), *map(schema.get, OF_ONE), *several):
            yield from parts_of(part)


def properties_of(schema: Json) -> Json:
    return properties if isinstance(properties := schema.get("properties"), dict) else {}


def listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


def objects_in(value: object) -> list[Json]:
    return [item for item in listed(value) if isinstance(item, dict)]
