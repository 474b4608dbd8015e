"""Describes a Python function as a tool, from its type hints and its docstring, and calls it as a model asks."""

import inspect
import re
import textwrap
from collections.abc import Callable
from typing import Annotated, Any

import pydantic
from pydantic.json_schema import GenerateJsonSchema

from edgespec.errors import EdgespecError, SettingsError

ARGUMENTS = "args|arguments|parameters|params|keyword args|keyword arguments|other parameters"
OTHERS = "returns?|yields|raises|examples?|attributes"
# In Google's style or in NumPy's.
HEADING = re.compile(rf"^({ARGUMENTS}|{OTHERS})(:| *\n-{{3,}}) *$", re.IGNORECASE | re.MULTILINE)
SPHINX_FIELD = re.compile(r"^:(\w+)(?: +[^:\n]*?(\w+))?:(?=\s)", re.MULTILINE)
ENTRY = re.compile(r"^(\w+) *(?:\(.*?\))? *(?::(.*))?$((?:\n(?:[ \t].*)?$)*)", re.MULTILINE)


class WithoutTitles(GenerateJsonSchema):
    """A title only repeats a name, and takes tokens."""

    def field_title_should_be_set(self, schema: object) -> bool:
        return False


class Function:
    """`place` names it in errors."""

    def __init__(self, function: Callable[..., object], place: str) -> None:
        if not isinstance(name := getattr(function, "__name__", None), str) or not name.isidentifier():
            raise SettingsError(f"`{place}` has no name that a model could call. Write it with def.")
        self.name, self._function = name, function
        self.description, explained = read_docstring(inspect.cleandoc(function.__doc__ or ""))
        try:
            every = inspect.signature(function, eval_str=True).parameters.values()
            self._parameters = [one for one in every if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)]
            # A parameter may have a name that Pydantic keeps for itself, such as json or model_config.
            fields: dict[str, Any] = {
                f"field_{index}": field_for(one, explained.get(one.name)) for index, one in enumerate(self._parameters)
            }
            self._arguments = pydantic.create_model(name, **fields)
            self.schema: dict[str, Any] = self._arguments.model_json_schema(schema_generator=WithoutTitles)
        except (pydantic.PydanticUserError, NameError, SyntaxError, TypeError, ValueError) as error:
            reason = re.split(r"\. |\n", str(error))[0].rstrip(".")
            raise SettingsError(
                f"The type hints of {name}, in `{place}`, have no JSON schema: {reason}. Use types that JSON can hold, "
                "and define them outside any function."
            ) from error
        del self.schema["title"]

    def call(self, arguments: str) -> object:
        """They are JSON, and become objects of the types that the hints name."""
        try:
            values = [value for _, value in self._arguments.model_validate_json(arguments)]
        except pydantic.ValidationError as error:
            problems = "; ".join(f"{'.'.join(map(str, one['loc']))}: {one['msg']}" for one in error.errors())
            raise EdgespecError(f"{self.name} cannot take these arguments. {problems.lstrip(': ')}.") from error
        pairs = list(zip(self._parameters, values, strict=True))
        named = {one.name: value for one, value in pairs if one.kind != one.POSITIONAL_ONLY}
        return self._function(*(value for one, value in pairs if one.name not in named), **named)


def field_for(parameter: inspect.Parameter, description: str | None) -> tuple[object, object]:
    hint = Any if parameter.annotation is parameter.empty else parameter.annotation
    notes = getattr(hint, "__metadata__", ())
    description = next((note for note in notes if isinstance(note, str)), description)  # as in Annotated[int, "Days"]
    described: dict[str, Any] = {"description": description} if description else {}
    field = pydantic.Field(alias=parameter.name, **described)
    default = parameter.default
    if default is not parameter.empty and not isinstance(default, pydantic.fields.FieldInfo) and not is_plain(default):
        # Pydantic would copy it, and warn that JSON cannot hold it.
        return Annotated[hint, field], pydantic.Field(default_factory=lambda: default)
    return Annotated[hint, field], ... if default is parameter.empty else default


def is_plain(value: object) -> bool:
    return value is None or isinstance(value, str | int | float)


def read_docstring(text: str) -> tuple[str, dict[str, str]]:
    """What the function does, and what each parameter means. It may be in Google's style, NumPy's or Sphinx's."""
    text, *fields = SPHINX_FIELD.split(text)
    triples = zip(fields[::3], fields[1::3], fields[2::3], strict=True)
    explained = {name: meaning for kind, name, meaning in triples if kind in ("param", "parameter", "arg") and name}
    description, *sections = HEADING.split(text)
    for heading, mark, body in zip(sections[::3], sections[1::3], sections[2::3], strict=True):
        if re.fullmatch(ARGUMENTS, heading, re.IGNORECASE):
            for name, after_colon, below in ENTRY.findall(textwrap.dedent(body)):
                explained[name] = after_colon * (mark == ":") + below  # NumPy has the type after the colon
    return description.strip(), {name: " ".join(meaning.split()) for name, meaning in explained.items()}
