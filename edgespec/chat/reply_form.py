"""What a prompt leads the model to write: perhaps reasoning, then an answer or calls."""

from dataclasses import KW_ONLY, dataclass

from edgespec.chat.calls.format import CallFormat
from edgespec.chat.options import ChatOptions
from edgespec.chat.plain_schemas import listed
from edgespec.chat.reasoning import Marks
from edgespec.settings import Sampling


@dataclass(frozen=True)
class ReplyForm:
    options: ChatOptions
    marks: Marks  # of the model's reasoning and answer, as far as the template and the vocabulary show
    _: KW_ONLY
    is_thinking: bool = False  # the prompt ends inside the reasoning
    may_think: bool = False  # it ends where the reasoning could begin
    is_answering: bool = False  # it ends after the answer's opening
    budget: int | None = None  # tokens of reasoning
    begun: str | None = None  # the part of the reasoning or the answer that the prompt has, if a message is continued
    may_be_finished: bool = False  # that message. If the model might well end it, a new turn begins
    formats: tuple[CallFormat, ...] = ()  # none without tools
    spelled_end: str = ""  # the end token's spelling, if the model may write that as text in its place
    notices: tuple[str, ...] = ()  # for the user, on what the template could not show

    @property
    def tool_names(self) -> list[str]:
        """Of those that may be called."""
        return [tool.name for tool in self.options.callable_tools]

    @property
    def sample_calls(self) -> str:
        """One of each tool, with its required arguments."""
        tools = self.options.callable_tools
        keys = ([key for key in listed(tool.parameters.get("required")) if isinstance(key, str)] for tool in tools)
        calls = [(tool.name, dict.fromkeys(required, "a")) for tool, required in zip(tools, keys, strict=True)]
        return "".join(format.write(calls + calls[:1]) for format in self.formats[:1] if calls)

    @property
    def may_think_before_a_schema(self) -> bool:
        """A reply that follows a schema begins at once, unless reasoning was asked for."""
        return self.may_think and bool(self.options.wants_reasoning or self.formats)

    def keeps_reasoning_inline(self, sampling: Sampling) -> bool:
        """With tools or a schema, a program reads the text, which is then the answer alone."""
        has_marks = self.is_thinking or self.may_think_before_a_schema or bool(self.marks.answer_opening)
        return not (self.formats or (binds_answer(sampling) and has_marks))

    @property
    def texts(self) -> list[str]:
        """All that the parser and the grammar look for."""
        return self.marks.texts + [text for format in self.formats for text in format.texts]


def binds_answer(sampling: Sampling) -> bool:
    return sampling.json_schema is not None or sampling.grammar is not None
