"""How a model spells a call's arguments: as one object in some notation, or as pairs between tags."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass

TYPE = "\x0e"  # in Pairs.value_open, it stands for the name of the value's type
TYPE_NAMES = {dict: "object", list: "array", bool: "boolean", type(None): "null", float: "number", int: "number"}
CDATA_OPEN, CDATA_CLOSE = "<![CDATA[", "]]>"
ITEM = "item"  # the name of an array's elements
# A key without quotes, before a colon. It may have colons itself, as long as no value could be read after one.
BARE_KEY = r"""[^\s:}"'][^:\r\n]*(:[^\s:,<{}\[\]]*)*"""


@dataclass(frozen=True)
class Notation:
    """Of a value. The default is JSON."""

    comma: str = ", "
    colon: str = ": "
    is_python: bool = False  # single quotes, True, False and None may stand in for JSON's
    delimiter: str = ""  # on both sides of a string that has no escapes. Keys then need none
    element_prefix: str = ""  # before each tag, if members and items are elements as in XML

    def is_bare(self, key: str) -> bool:
        return bool(self.delimiter and re.fullmatch(BARE_KEY, key)) and self.delimiter not in key

    def write(self, value: object) -> str:
        if isinstance(value, dict | list) and (prefix := self.element_prefix):
            elements = value.items() if isinstance(value, dict) else [(ITEM, item) for item in value]
            return "".join(f"{prefix}<{key}>{self.write(item)}{prefix}</{key}>" for key, item in elements)
        if isinstance(value, dict):
            keys = ((key if self.is_bare(key) else self.write(key)) + self.colon for key in value)
            return "{" + self.comma.join(key + self.write(v) for key, v in zip(keys, value.values(), strict=True)) + "}"
        if isinstance(value, list):
            return "[" + self.comma.join(map(self.write, value)) + "]"
        if isinstance(value, str) and (self.delimiter or self.element_prefix):
            return self.delimiter + value + self.delimiter
        return repr(value) if self.is_python and not isinstance(value, str) else json.dumps(value, ensure_ascii=False)


JSON = Notation()


@dataclass(frozen=True)
class Pairs:
    """KEY value_open VALUE value_close, with a separator before each further key."""

    separator: str
    value_open: str
    value_close: str
    nothing: str  # stands between the name and the end of a call that has no arguments, in place of both texts
    # Around a string, which then has no quotes and no escapes. Without them it is a value like any other.
    string_open: str = ""
    string_close: str = ""
    has_cdata: bool = False  # whether such a string may be a CDATA section

    @property
    def hides_types(self) -> bool:
        """Whether a string has the same tags as any other value, so that only the schema tells 30 from "30"."""
        return bool(self.string_close) and self.string_open == self.value_open

    @property
    def openings(self) -> list[str]:
        """All that may follow a key."""
        typed = [self.value_open.replace(TYPE, name) for name in (*TYPE_NAMES.values(), "integer")]
        return list(dict.fromkeys([self.string_open] * bool(self.string_close) + typed))

    def write(self, arguments: Mapping[str, object], notation: Notation) -> str:
        def spelled(value: object) -> str:
            if isinstance(value, str) and self.string_close:
                is_wrapped = self.has_cdata and re.search(r"[<&\n]", value)
                return (
                    self.string_open + (CDATA_OPEN + value + CDATA_CLOSE if is_wrapped else value) + self.string_close
                )
            opening = self.value_open.replace(TYPE, TYPE_NAMES.get(type(value), "string"))
            return opening + notation.write(value) + self.value_close

        return self.separator.join(key + spelled(value) for key, value in arguments.items())


def tags_in(text: str) -> list[str]:
    """Cuts it between one tag and the next, where a model writes any white space or none."""
    return re.split(r"(?<=>)\s*(?=<)", text)
