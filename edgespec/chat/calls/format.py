"""How a model spells its calls. Every format is some fixed texts around the names and the arguments:

    opening NAME after_name ARGUMENTS call_end   between NAME after_name ARGUMENTS call_end   closing

The arguments are one object in some notation, or pairs of a key and a value between tags.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from edgespec.chat.calls.notation import JSON, Notation, Pairs
from edgespec.chat.jinja import Json

# In a fixed text, these stand for what the model chooses: an id for the call, and the call's number.
ID, INDEX = "\x01", "\x02"
ID_LENGTH = 9  # Mistral's templates take no other
HOLES = {ID: f"[a-zA-Z0-9]{{{ID_LENGTH}}}", INDEX: "[0-9]{1,3}"}


@dataclass(frozen=True)
class CallFormat:
    opening: str
    after_name: str
    call_end: str
    between: str | None  # None if a reply has at most one call
    closing: str = ""
    notation: Notation = JSON
    pairs: Pairs | None = None
    gap: str = "\n\n"  # between a reply's content and its calls
    sorts_keys: bool = False

    @property
    def is_bare(self) -> bool:
        """Whether calls are plain JSON. They are then known by a tool's name, and only at the start of an answer."""
        return bool(re.match(r"\s*(\[\s*)?{", self.opening))

    @property
    def texts(self) -> list[str]:
        own = [self.opening, self.after_name, self.call_end, self.between or "", self.closing, self.notation.delimiter]
        return own + list(vars(self.pairs).values() if self.pairs else ())

    @property
    def has_ids(self) -> bool:
        return any(ID in text for text in self.texts)

    def triggers(self, names: Sequence[str]) -> list[str]:
        """The texts by which the calls are known to have begun."""
        opening = re.split(f"[{ID}{INDEX}]", self.opening)[0].lstrip()
        if self.is_bare:
            return [opening + name + '"' for name in names]
        # A mark that the model also uses for other things is followed by a word.
        mark = re.match(r"(<[^<>]+>|\[[^\[\]]+\])(?!\w)", opening)
        return [mark[0] if mark else opening.rstrip()]

    def write(self, calls: Sequence[tuple[str, Json]]) -> str:
        """From each call's name and arguments."""
        written = (self.between or self.gap + self.opening).join(self._call(*call) for call in calls)
        return (self.opening + written + self.closing).replace(ID, "a" * ID_LENGTH).replace(INDEX, "0")

    def _call(self, name: str, arguments: Json) -> str:
        if not (pairs := self.pairs):
            return name + self.after_name + self.notation.write(arguments) + self.call_end
        written = pairs.write(arguments, self.notation)
        return name + (self.after_name + written + self.call_end if arguments else pairs.nothing)


# These are for templates that never show a call. The first is also the generic format.
TAGGED_JSON = CallFormat('<tool_call>\n{"name": "', '", "arguments": ', "}\n</tool_call>", '\n<tool_call>\n{"name": "')
# Granite 3.1's template asks for the second, and the model writes the first.
JSON_LIST = CallFormat('<tool_call>[{"name": "', '", "arguments": ', "}", ', {"name": "', "]")
JSON_LISTS = JSON_LIST, replace(JSON_LIST, opening='<|tool_call|>[{"name": "')
PYTHON_LIST = CallFormat(
    "<|tool_call_start|>[", "(", ")", ", ", "]<|tool_call_end|>", Notation(is_python=True), Pairs(", ", "=", "", "()")
)
# gpt-oss mostly names the channel before the recipient, although its template names it after.
HARMONY_CALL = CallFormat(
    "<|channel|>commentary to=functions.",
    " <|constrain|>json<|message|>",
    "",
    None,
    notation=Notation(",", ":"),
    gap="",
)
