"""The tools that a model may call."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from edgespec.chat.messages import as_json_text, parse_text
from edgespec.errors import EdgespecError

if TYPE_CHECKING:
    from edgespec.chat.function_tools import Function
    from edgespec.sampling.json_schema.compiled import Compiled

MAX_TOOLS = 256
MAX_CHARACTERS = 1 << 20  # of all tools together
NAME = re.compile(r"[\w.:/-]{1,128}", re.ASCII)
OTHER_TYPES = ("array", "string", "number", "integer", "boolean", "null")
SOURCES_OF_KEYS = (
    *("additionalProperties", "patternProperties", "unevaluatedProperties", "propertyNames", "minProperties"),
    *("required", "$ref", "allOf", "anyOf", "oneOf"),
)


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    parameters: dict[str, Any]  # the JSON schema of its arguments
    strict: bool = False  # whether a keyword that cannot be enforced is a reason to refuse it
    place: str = field(default="parameters", compare=False)  # of the schema in the request, for errors
    function: "Function | None" = field(default=None, compare=False, repr=False)  # if it was given as one

    @property
    def compiled(self) -> "Compiled":
        """Raises an error for a schema that is past a limit, or that is strict and cannot be enforced."""
        from edgespec.sampling.grammar import enforceable  # it brings numpy, which `edgespec --help` does without

        if "_compiled" not in vars(self):  # a cached_property has one lock for all tools, up to Python 3.11
            schema = self.parameters
            if schema.get("properties") == {} and all(schema.get(key) in (None, []) for key in SOURCES_OF_KEYS):
                schema = schema | {"additionalProperties": False}  # so clients say that a tool has no arguments
            vars(self)["_compiled"] = enforceable(schema, f"schema in `{self.place}`", self.strict, is_for_a_call=True)
        compiled: Compiled = vars(self)["_compiled"]
        return compiled

    def as_json(self) -> dict[str, Any]:
        function = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": function}


def parse_tools(items: object, schema_key: str = "parameters") -> tuple[Tool, ...]:
    """A function's fields may lie under `function`, as in Chat Completions, or in the tool itself."""
    if not isinstance(items, list | tuple):
        raise EdgespecError("`tools` must be a list.")
    if len(items) > MAX_TOOLS:
        raise EdgespecError(f"`tools` has {len(items):,} entries, and the limit is {MAX_TOOLS}. Send fewer.")
    tools = tuple(parse_tool(item, f"tools[{index}]", schema_key) for index, item in enumerate(items))
    names = [tool.name for tool in tools]
    if twice := [name for name in names if names.count(name) > 1]:
        raise EdgespecError(f"`tools` has two entries named {twice[0]!r}. Give each its own name.")
    if (length := length_of(tools)) > MAX_CHARACTERS:
        raise EdgespecError(f"`tools` has {length:,} characters, and the limit is {MAX_CHARACTERS:,}. Send less.")
    return tools


def parse_tool(item: object, place: str, schema_key: str) -> Tool:
    if isinstance(item, Tool):
        return item
    if callable(item):
        from edgespec.chat.function_tools import Function  # Pydantic is slow to import

        given = Function(item, place)
        described = {"name": given.name, "description": given.description, "parameters": given.schema}
        return replace(parse_tool(described, place, "parameters"), function=given)
    if not isinstance(item, Mapping) or not isinstance(function := item.get("function", item), Mapping):
        raise EdgespecError(f"`{place}` must be an object that describes a function.")
    # Anthropic calls a function "custom". For OpenAI that is a tool whose input is free text.
    if (kind := item.get("type")) not in (None, "function" if schema_key == "parameters" else "custom"):
        raise EdgespecError(f"`{place}.type` is {kind!r}. Only functions that the client runs are supported.")
    place = place if function is item else f"{place}.function"
    if not isinstance(name := function.get("name"), str) or not NAME.fullmatch(name):
        raise EdgespecError(f"`{place}.name` must be 1 to 128 letters, digits or any of _-.:/ and nothing else.")
    if (schema := function.get(schema_key)) in (None, {}, []):  # PHP writes an empty object as []
        schema = {"type": "object", "properties": {}}
    is_strict = function.get("strict") is True
    if not isinstance(schema, dict) or (is_strict and schema.get("type") in OTHER_TYPES):
        raise EdgespecError(f'`{place}.{schema_key}` must be a JSON schema whose type is "object".')
    description = parse_text(function.get("description") or "", f"{place}.description")
    return Tool(name, description, schema, is_strict, f"{place}.{schema_key}")


def length_of(tools: Sequence[Tool]) -> int:
    """In characters."""
    return sum(len(tool.name + tool.description + as_json_text(tool.parameters, tool.place)) for tool in tools)
