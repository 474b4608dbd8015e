"""How a model spells its calls. Every format is some spellings around the names and the arguments:

    opening NAME after_name ARGUMENTS call_end   between NAME after_name ARGUMENTS call_end   closing

The arguments are one object in some notation, or pairs of a key and a value between tags.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from edgespec.chat.calls.notation import JSON, Notation, Pairs
from edgespec.chat.jinja import Json
from edgespec.chat.reasoning import CONTENT_TYPE
from edgespec.chat.spelling import ID, INDEX, TAG, WORD, either, usual

ID_LENGTH = 9  # Mistral's templates take no other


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

    @property
    def has_braces(self) -> bool:
        return not (self.pairs or self.notation.element_prefix)

    @property
    def is_a_message(self) -> bool:
        """Whether a call is a message to its tool."""
        return " to=" in self.opening

    @property
    def texts(self) -> list[str]:
        own = [self.opening, self.after_name, self.call_end, self.between or "", self.closing]
        of_arguments = [*vars(self.notation).values(), *(vars(self.pairs).values() if self.pairs else ())]
        return own + [text for text in of_arguments if isinstance(text, str)]

    @property
    def has_ids(self) -> bool:
        return any(ID in usual(text) for text in self.texts)

    def write(self, calls: Sequence[tuple[str, Json]]) -> str:
        """From each call's name and arguments."""
        between = self.between or self.gap + self.opening
        written = (self._call(between if index else self.opening, *call) for index, call in enumerate(calls))
        return "".join(written) + usual(self.closing)

    def _call(self, before: str, name: str, arguments: Json) -> str:
        def filled(spelling: str) -> str:
            return usual(spelling).replace(ID, "a" * ID_LENGTH).replace(INDEX, "0").replace(WORD, name)

        if self.pairs and not arguments:
            return filled(before + name + self.pairs.nothing)
        written = self.pairs.write(arguments, self.notation) if self.pairs else self.notation.write(arguments)
        return filled(before + name + self.after_name) + written + filled(self.call_end)


def with_strays(format: CallFormat) -> tuple[CallFormat, ...]:
    """The format, and the ways in which models stray from it while their meaning stays plain."""

    def typed(spelling: str) -> str:  # as in the list of tools
        return spelling.replace('{"name": "', "{" + either("", '"type": "function", ') + '"name": "')

    format = replace(
        format,
        opening=typed(format.opening),
        between=format.between and typed(format.between),
        after_name=re.sub('"(arguments|parameters)"', lambda key: either(key[0], *ARGUMENT_KEYS), format.after_name),
    )
    if format.call_end == "}" and format.closing:  # some templates show the ids of a list's earlier calls
        format = replace(format, call_end=either("", f', "id": "{ID}"') + "}")
    if format.opening == " to=functions." and "<|channel|>" in format.after_name:
        return in_any_channel(format)
    return format, *without_outer_tags(format)


def in_any_channel(format: CallFormat) -> tuple[CallFormat, ...]:
    """Harmony's models mostly name the channel before the recipient, and also call from that of their reasoning."""
    channel, rest = "<|channel|>" + either("commentary", "analysis"), f"{CONTENT_TYPE}<|message|>"
    recipient_first = replace(format, after_name=either(format.after_name, channel + rest))
    recipient, after_name = either(format.opening, " to="), either(" <|constrain|>json<|message|>", rest)
    channel_first = replace(format, opening=channel + recipient, after_name=after_name, notation=COMPACT)
    if not format.between:
        return recipient_first, channel_first
    head = format.between.removesuffix(format.opening)
    return recipient_first, replace(channel_first, between=head + channel_first.opening)


def without_outer_tags(format: CallFormat) -> list[CallFormat]:
    """Where one tag stands inside another, as <function=NAME> in <tool_call>, a model may leave the outer one out."""
    inner = re.fullmatch(rf"\s*(?:{TAG})\s*(<.+)", format.opening, re.DOTALL)
    if not inner or not format.between or not format.between.endswith(inner[1]):
        return []
    # A call with pairs needs one tag to end it, and an object none.
    needed = re.match(rf"\s*(?:{TAG})" if format.pairs else rf"(?s).*?(?=\s*(?:{TAG})|\Z)", format.call_end)
    call_end = needed[0] if needed else format.call_end
    rest = format.call_end.removeprefix(call_end)
    loose = replace(
        format,
        opening=inner[1],
        call_end=call_end,
        between=either(rest, "") + either(format.between, " " + inner[1]),
        closing=either(rest, "") + either(format.closing, ""),
        pairs=format.pairs and replace(format.pairs, nothing=format.pairs.nothing.removesuffix(rest)),
    )
    return [loose]


ARGUMENT_KEYS = '"arguments"', '"parameters"'
COMPACT = Notation(",", ":")
# These are for templates that never show a call. The first is also the generic format.
TAGGED_JSON = CallFormat('<tool_call>\n{"name": "', '", "arguments": ', "}\n</tool_call>", '\n<tool_call>\n{"name": "')
# Granite 3.1's template asks for the second opening, and the model writes the first.
JSON_LIST = CallFormat(
    either("<tool_call>", "<|tool_call|>") + '[{"name": "', '", "arguments": ', "}", ', {"name": "', "]"
)
PYTHON_LIST = CallFormat(
    "<|tool_call_start|>[", "(", ")", ", ", "]<|tool_call_end|>", Notation(is_python=True), Pairs(", ", "=", "", "()")
)
