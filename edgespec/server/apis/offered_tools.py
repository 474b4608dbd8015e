"""Turns the tools of a request, in any API's form, into the functions that the model is offered."""

import itertools
import json
import re
from dataclasses import replace
from typing import Any, NamedTuple

from edgespec import EdgespecError
from edgespec.chat.messages import as_json_text, parse_text
from edgespec.chat.tools import MAX_TOOLS, NAME, Tool, parse_tool
from edgespec.server.apis.fields import check_keys
from edgespec.server.apis.shape import Json

# The types of tool that only OpenAI or Anthropic could run, each perhaps with a date. Tool search finds tools that
# were held back, and here all are offered at once.
RUN_BY_PROVIDER = re.compile(
    "(web_search|web_search_preview|web_fetch|file_search|code_interpreter|code_execution|image_generation|mcp|clock"
    "|advisor|programmatic_tool_calling|tool_search|tool_search_tool_regex|tool_search_tool_bm25)(_[0-9_]{8,10})?"
)
DEFAULT_NAMESPACE = "functions"
SCHEMA_KEYS = ("parameters", "input_schema", "inputSchema")
# Keywords that are often put beside a schema, and are meant for it.
MISPLACED = ("properties", "required", "additionalProperties", "$defs", "definitions", "$schema")
HARMLESS = ("defer_loading", "eager_input_streaming", "output_schema", "outputSchema", "title", "_meta")
FUNCTION_KEYS: tuple[str, ...] = ("type", "name", "description", "strict", "input_examples", "allowed_callers")
FUNCTION_KEYS += (*SCHEMA_KEYS, *MISPLACED, *HARMLESS)
FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class Origin(NamedTuple):
    """What the client calls a tool."""

    name: str
    namespace: str | None = None
    is_custom: bool = False  # its input is free text, which the model writes as the argument `input`


def flat_name(name: str, namespace: str | None) -> str:
    """A template knows no namespaces. Every format of calls takes underscores in a name."""
    return name if namespace in (None, DEFAULT_NAMESPACE) else f"{str(namespace).rstrip('_')}__{name}"


class OfferedTools:
    def __init__(self, items: list[Any], schema_key: str = "parameters") -> None:
        self._schema_key, self._entries = schema_key, itertools.count(1)
        self.tools: list[Tool] = []
        self.origins: dict[str, Origin] = {}  # by the names that the model knows
        self.notices: dict[str, None] = {}
        self.add(items, "tools")

    def add(self, items: object, place: str, namespace: str | None = None) -> None:
        if not isinstance(items, list):
            raise EdgespecError(f"`{place}` must be a list.")
        for index, item in enumerate(items):
            if next(self._entries) > MAX_TOOLS:
                raise EdgespecError(f"`tools` has too many entries, and the limit is {MAX_TOOLS}. Send fewer.")
            at, kind = f"{place}[{index}]", item.get("type") if isinstance(item, dict) else None
            if isinstance(kind, str) and RUN_BY_PROVIDER.fullmatch(kind):
                self.notices[f"The tool {kind} is left out: only its provider could run it."] = None
            elif kind == "namespace" and namespace is None:
                self._add_namespace(item, at)
            else:
                self._add_function(item, at, namespace)

    def chosen(self, choice: object) -> Json:
        """`tools` and `tool_choice` for ChatOptions, from OpenAI's tool_choice."""
        if not isinstance(choice, dict):
            return {"tools": self.tools, "tool_choice": "required" if choice == "any" else choice}  # Mistral's word
        if choice.get("type") != "allowed_tools":
            name = self._name_in(choice)
            return {"tools": self.tools, "tool_choice": {"name": name} if name else choice}
        allowed = choice.get("allowed_tools", choice)
        if not isinstance(allowed, dict) or not isinstance(listed := allowed.get("tools"), list):
            raise EdgespecError("`tool_choice` of the type allowed_tools must have a list of tools.")
        names = set(map(self._name_in, listed))
        return {"tools": [tool for tool in self.tools if tool.name in names], "tool_choice": allowed.get("mode")}

    def _name_in(self, choice: object) -> str | None:
        function = choice.get("function", choice) if isinstance(choice, dict) else None
        if not isinstance(function, dict) or not isinstance(name := function.get("name"), str):
            return None
        if (namespace := function.get("namespace")) or name in self.origins:
            return flat_name(name, namespace or None)
        found = [flat for flat, origin in self.origins.items() if origin.name == name]
        return found[0] if len(found) == 1 else name

    def _add_namespace(self, item: Json, place: str) -> None:
        check_keys(item, place, ("type", "name", "description", "tools"))
        name, first = parse_text(item.get("name") or None, f"{place}.name"), len(self.tools)
        self.add(item.get("tools"), f"{place}.tools", name)
        if (about := parse_text(item.get("description") or "", f"{place}.description")) and self.tools[first:]:
            tool = self.tools[first]  # once is enough, since the model reads all tools
            self.tools[first] = replace(tool, description=f"{tool.description}\n\nAbout {name}: {about}".lstrip())

    def _add_function(self, item: object, place: str, namespace: str | None) -> None:
        if not isinstance(item, dict) or not isinstance(inner := item.get("function", item), dict):
            raise EdgespecError(f"`{place}` must be an object that describes a function.")
        is_custom = self._schema_key == "parameters" and item.get("type") == "custom" and "custom" not in item
        fields = self._with_schema(self._free_text_function(item, place) if is_custom else item | inner)
        tool = parse_tool(fields if inner is item else item | {"function": fields}, place, self._schema_key)
        if inner is not item:
            check_keys(inner, f"{place}.function", FUNCTION_KEYS)
        check_keys(fields, place, ("function", *FUNCTION_KEYS))
        if isinstance(callers := fields.get("allowed_callers"), list) and callers and "direct" not in callers:
            self.notices[f"The tool {tool.name} is left out: only code that a provider runs may call it."] = None
            return
        if examples := fields.get("input_examples"):
            shown = as_json_text(examples, f"{place}.input_examples")
            tool = replace(tool, description=f"{tool.description}\n\nExamples of its input: {shown}".lstrip())
        origin = Origin(tool.name, namespace, is_custom)
        if (name := flat_name(tool.name, namespace)) != tool.name:
            if not NAME.fullmatch(name):
                raise EdgespecError(f"`{place}` and its namespace make the name {name[:200]!r}. Give simpler ones.")
            tool = replace(tool, name=name)
        self.tools.append(tool)
        self.origins[name] = origin

    def _with_schema(self, fields: Json) -> Json:
        schema = next((fields[key] for key in (self._schema_key, *SCHEMA_KEYS) if fields.get(key) is not None), None)
        misplaced = {key: fields[key] for key in MISPLACED if fields.get(key) is not None}
        if misplaced and isinstance(schema, dict | None):
            schema = schema or {"type": "object"}
            schema = schema | {key: value for key, value in misplaced.items() if key not in schema}
        return fields | {self._schema_key: schema}

    def _free_text_function(self, item: Json, place: str) -> Json:
        description, format = parse_text(item.get("description") or "", f"{place}.description"), item.get("format")
        if isinstance(format, dict) and format.get("type") == "grammar":
            grammar = parse_text(format.get("definition"), f"{place}.format.definition")
            description += f"\n\nIts input must follow this {format.get('syntax')} grammar:\n{grammar}"
            name = json.dumps(item.get("name"))[:128]
            self.notices[f"The model is shown the grammar of the tool {name}, but is not held to it."] = None
        return item | {"type": "function", "description": description.lstrip(), "parameters": FREE_TEXT, "format": None}
