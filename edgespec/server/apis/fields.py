"""Reads a request's JSON. A field that could change the answer is honoured or refused, however deep it lies."""

import difflib
import re
from collections.abc import Collection, Mapping
from typing import Any, ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError, field_validator
from pydantic_core import from_json

from edgespec.chat.image_parts import MARKINGS
from edgespec.server.apis.body_limits import check_beside_base64, check_fields
from edgespec.server.apis.other_fields import IDLE, SPELLINGS, is_idle
from edgespec.server.errors import ApiError

LONGEST_NAME = 64  # characters of an unknown key that an error repeats
EMPTY: tuple[object, ...] = (None, "", [], {})
# An escaped backslash or a whole pair, which stay; or else half of a pair.
SURROGATES = re.compile(rb"(\\\\|\\u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w)|\\u[dD][89a-fA-F][0-9a-fA-F]{2}")


def whole(value: object) -> object:
    """JSON has one kind of number, and some clients write 3 as 3.0."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def with_whole_numbers(given: object) -> object:
    """For a field that may be a list of token ids."""
    return list(map(whole, given)) if isinstance(given, list) else given


class Fields(BaseModel):
    """A field that can hold a long list is checked by hand, since pydantic would build an error for every bad item."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False, extra="allow")
    harmless: ClassVar[Collection[str]] = ()  # further keys, which cannot change the answer
    may_hold_images: ClassVar[Collection[str]] = ()  # the fields that may be larger than a body of text

    _whole = field_validator("*", mode="before")(whole)

    @classmethod
    def names(cls) -> list[str]:
        return [field.alias or name for name, field in cls.model_fields.items()]

    def takes(self, name: str, value: object) -> bool:
        """A key that is none of its fields."""
        return name in self.harmless or value in EMPTY

    def check_other_keys(self, place: str = "") -> None:
        for name, value in (self.model_extra or {}).items():
            if not self.takes(name, value):
                raise unsupported(place, name, self.names())
        for name, value in vars(self).items():
            if isinstance(value, Fields):
                value.check_other_keys(f"{place}{name}.")


def field_of(place: str) -> str:
    return re.split(r"[.\[]", place)[0]


def unsupported(place: str, name: str, known: Collection[str]) -> ApiError:
    """`place` is empty, or ends with a dot."""
    is_misspelt, name = bool(place) or name not in IDLE, name[:LONGEST_NAME]
    nearest = difflib.get_close_matches(name.lower(), known, 1) if is_misspelt else []
    remedy = f"Did you mean {nearest[0]}? If not, leave it out." if nearest else "Leave it out."
    return ApiError(400, f"{place}{name} is not supported. {remedy}", field_of(place) or name, "unsupported_parameter")


def check_keys(item: object, place: str, known: Collection[str]) -> None:
    """Of a message, a part or a tool. Whoever reads it refuses one that is no object."""
    for name, value in item.items() if isinstance(item, dict) else ():
        if name not in known and name not in MARKINGS and value not in EMPTY:
            raise unsupported(f"{place}.", name, known)


def check_text_parts(content: object, place: str) -> None:
    """Parts of other kinds are refused by their type, which says more."""
    for index, part in enumerate(content if isinstance(content, list) else ()):
        if isinstance(part, dict) and "text" in part:
            check_keys(part, f"{place}[{index}]", ("type", "text", "citations", "logprobs", "parsed", "parsed_output"))


def read_json(data: bytes) -> dict[str, Any]:
    """A client that cuts a text in UTF-16 may leave half an emoji, which becomes U+FFFD."""
    check_beside_base64(data)
    data = data.removeprefix(b"\xef\xbb\xbf")
    if b"\\ud" in data or b"\\uD" in data:
        data = SURROGATES.sub(lambda match: match[1] or rb"\ufffd", data)
    try:
        given = from_json(data)
    except ValueError as error:
        raise ApiError(400, f"The body is not valid JSON in UTF-8: {error}.") from error
    if not isinstance(given, dict):
        raise ApiError(400, "The body must be a JSON object.")
    return given


def respelled(given: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    """With other servers' names replaced by those in `names`."""
    options = given.get("options")  # where Ollama has its settings
    fields = {**options, **given, "options": None} if isinstance(options, dict) else dict(given)
    for spelling, name in SPELLINGS.items():
        if name not in names or spelling in names or (value := fields.pop(spelling, None)) is None:
            continue
        if fields.get(name) in EMPTY:
            fields[name] = value
        elif fields[name] != value and value not in EMPTY and not is_idle(spelling, value):
            raise ApiError(400, f"{spelling} is another name for {name}, and their values differ. Keep one.", spelling)
    return fields


SomeFields = TypeVar("SomeFields", bound=Fields)


def validated(kind: type[SomeFields], given: object, place: str = "") -> SomeFields:
    """`place` is empty for a whole body, or else ends with a dot."""
    try:
        fields = kind.model_validate(given)
    except ValidationError as error:
        first = error.errors()[0]
        words = (word for word in map(str, first["loc"]) if word.islower() and word.isidentifier())
        place = (place + ".".join(word for word in words if word not in ("str", "int", "bool"))).removesuffix(".")
        problem = "Input should be an object" if first["type"] == "model_type" else first["msg"]
        raise ApiError(400, f"{place}: {problem}.", field_of(place)) from error
    fields.check_other_keys(place)
    return fields


def parse(kind: type[SomeFields], data: bytes) -> SomeFields:
    check_fields(given := read_json(data), len(data), kind.may_hold_images)
    return validated(kind, respelled(given, kind.names()))
