"""How a model spells a call's arguments: as one object in some notation, or as pairs between tags."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass

BARE_KEY = r"[\w$@.-]+"


@dataclass(frozen=True)
class Notation:
    """Of a value. The default is JSON."""

    comma: str = ", "
    colon: str = ": "
    is_python: bool = False  # single quotes, True, False and None may stand in for JSON's
    delimiter: str = ""  # on both sides of a string that has no escapes. Keys then have none

    @property
    def is_json(self) -> bool:
        return not (self.is_python or self.delimiter)

    def key(self, name: str) -> str:
        return (name if self.delimiter and re.fullmatch(BARE_KEY, name) else self.write(name)) + self.colon

    def write(self, value: object) -> str:
        if isinstance(value, dict):
            return "{" + self.comma.join(self.key(key) + self.write(item) for key, item in value.items()) + "}"
        if isinstance(value, list):
            return "[" + self.comma.join(map(self.write, value)) + "]"
        if isinstance(value, str) and self.delimiter:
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

    def write(self, arguments: Mapping[str, object], notation: Notation) -> str:
        def spelled(value: object) -> str:
            if isinstance(value, str) and self.string_close:
                return self.string_open + value + self.string_close
            return self.value_open + notation.write(value) + self.value_close

        return self.separator.join(key + spelled(value) for key, value in arguments.items())
