"""Gives a template each tool's schema in a form that it shows.

Many templates write a schema in a notation of their own, and leave out what that cannot say: a `$ref`, an `anyOf`, a
parameter named `type`. The grammar would still hold the model to it. What is left out is found by trying. It is then
put more plainly, or else written as JSON into a description.
"""

import functools
import itertools
import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from edgespec.chat.abilities import FIRST, SECOND, Abilities, said
from edgespec.chat.jinja import Json
from edgespec.chat.plain_schemas import (
    DEFINITIONS,
    OF_SEVERAL,
    UNIONS,
    References,
    listed,
    parts_of,
    plainly,
    properties_of,
    with_each_part,
)
from edgespec.chat.tools import Tool

MAX_TRIALS = 32  # renderings of one tool. What is not tried counts as hidden
OTHER = {"type": "string", "description": FIRST}
TRACERS = range(0xF0000, 0xFFFFE)  # characters for private use
REMEMBERED, LONGEST_REMEMBERED = 512, 1 << 14  # tools, and characters of each


class Listed(NamedTuple):
    tool: Tool
    is_whole: bool = True  # whether the template shows all of its parameters in some form


class ToolListing:
    def __init__(self, abilities: Abilities) -> None:
        self._abilities, self._shows_json = abilities, functools.cache(self._try_json)
        self._remembered = functools.lru_cache(REMEMBERED)(lambda text: self._listed(Tool(*json.loads(text))))

    def of(self, tool: Tool) -> Listed:
        if self._shows_json(bool(properties_of(tool.parameters))):
            return Listed(tool)
        text = json.dumps([tool.name, tool.description, tool.parameters])
        return self._remembered(text) if len(text) <= LONGEST_REMEMBERED else self._listed(tool)

    def _try_json(self, with_properties: bool) -> bool:
        """Whether it writes a whole schema as it is. Some skip one that has no properties."""
        union = {"anyOf": [object_of({"a": {"enum": [FIRST]}})]}
        text = self._render((object_of({"type": union}) if with_properties else union) | {"$defs": {"b": SECOND}})
        return FIRST in text and SECOND in text

    def _listed(self, tool: Tool) -> Listed:
        given = tool.parameters
        if not self._render(given):  # all the tools then go into the system prompt, as JSON
            return Listed(tool)
        whole = plainly(given, References(given))
        is_too_much = any(key in whole for key in OF_SEVERAL) or any("$ref" in part for part in parts_of(whole))
        plain, own = properties_of(whole), properties_of(given)
        # A parameter that the template shows stays as it is.
        if not (changed := self._hidden(own) | (plain.keys() - own.keys())) and not is_too_much:
            return Listed(tool)
        properties, unplaced = own | {name: plain[name] for name in plain if name in changed}, {}
        still_hidden = self._hidden({name: plain[name] for name in plain if name in changed}, with_descriptions=True)
        for name in (name for name in plain if name in still_hidden and not is_too_much):
            part = plain[name] if isinstance(plain[name], dict) else {}
            if FIRST in self._render(object_of({name: part | {"description": FIRST}})):
                rest = {key: value for key, value in part.items() if key != "description"}
                properties[name] = part | {"description": with_json(part.get("description"), "JSON Schema", rest)}
            else:
                unplaced[name] = part
        schema = {key: value for key, value in whole.items() if key not in DEFINITIONS} | object_of(properties)
        if not self._render(schema):
            return self._described(tool, given, given)
        if is_too_much:
            return self._described(tool, schema, given)
        required = [name for name in unplaced if name in listed(schema.get("required"))]
        rest = {"properties": unplaced, "required": required}
        return self._described(tool, schema, rest) if unplaced else Listed(replace(tool, parameters=schema))

    def _described(self, tool: Tool, schema: Json, rest: Json) -> Listed:
        """With the `rest` of its parameters in its own description."""
        tool = replace(tool, parameters=schema, description=with_json(tool.description, "Parameters", rest))
        return Listed(tool, is_whole=FIRST in self._render(schema, FIRST))

    def _hidden(self, properties: Json, with_descriptions: bool = False) -> set[str]:
        """Those of which the template leaves out a name, a value or an alternative."""
        hidden, trials = set(), MAX_TRIALS
        tracer = Tracer(self._is_keyword, with_descriptions)
        traced = {name: tracer.trace(object_of({name: part})) for name, part in properties.items()}
        marked = {name: part for schema, _ in traced.values() for name, part in schema["properties"].items()}
        shown = set(self._render(object_of(marked)))
        for name, part in properties.items():
            alone = object_of({name: part})
            others = list(itertools.islice(variations(alone, self._is_keyword), max(trials, 0) + 1))
            trials -= len(others)
            if (
                not shown.issuperset(traced[name][1])
                or any("$ref" in inner for inner in parts_of(part))
                or (others and (trials < 0 or self._render(alone) in map(self._render, others)))
            ):
                hidden.add(name)
        return hidden

    def _is_keyword(self, name: str) -> bool:
        """The template may look for such a name, so no other can stand in for it."""
        return f"'{name}'" in self._abilities.source or f'"{name}"' in self._abilities.source

    def _render(self, schema: Json, description: str = "A tool") -> str:
        """Empty if the template fails on it."""
        return self._abilities.attempt([said("user")], tools=[Tool("probe_one", description, schema).as_json()])


class Tracer:
    """Begins each name and each value with a character of its own, so that one rendering tells which are shown."""

    def __init__(self, is_keyword: Callable[[str], bool], with_descriptions: bool) -> None:
        self._is_keyword, self._with_descriptions, self._unused = is_keyword, with_descriptions, map(chr, TRACERS)
        self._used: list[str] = []

    def trace(self, schema: Json) -> tuple[Json, list[str]]:
        """A copy, and the characters in it."""
        self._used = []
        return self._schema(schema), self._used

    def _schema(self, schema: Json) -> Json:
        schema = with_each_part(schema, self._schema)
        if properties := properties_of(schema):
            schema["properties"] = {k if self._is_keyword(k) else self._text(k): v for k, v in properties.items()}
        if values := listed(schema.get("enum")):
            schema["enum"] = [value if value is None else self._text(value) for value in values]
        for key in ("const", "description") if self._with_descriptions else ("const",):
            if schema.get(key):
                schema[key] = self._text(schema[key])
        return schema

    def _text(self, value: object) -> str:
        """Of the same length, since some templates leave out what is long."""
        self._used.append(tracer := next(self._unused, "\0"))
        return tracer + str(value)[1:]


def variations(schema: Json, is_keyword: Callable[[str], bool]) -> Iterator[Json]:
    """Copies that each differ in one thing that no tracer can stand for. The template must write each differently."""
    for part in parts_of(schema):
        properties = properties_of(part)
        for name in filter(is_keyword, properties):
            yield replaced(schema, part, part | {"properties": properties | {name: OTHER}})
        for key in (key for key in (*UNIONS, "type") if listed(part.get(key))):
            yield replaced(schema, part, part | {key: part[key][:-1]})


def replaced(schema: Json, old: Json, new: Json) -> Json:
    return new if schema is old else with_each_part(schema, lambda part: replaced(part, old, new))


def object_of(properties: Json) -> Json:
    return {"type": "object", "properties": properties}


def with_json(description: object, label: str, schema: Json) -> str:
    return f"{description or ''} ({label}: {json.dumps(schema, ensure_ascii=False)})".lstrip()
