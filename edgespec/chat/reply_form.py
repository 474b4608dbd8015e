"""What a prompt leads the model to write: perhaps reasoning, then an answer or calls."""

from dataclasses import dataclass

from edgespec.chat.calls.format import CallFormat
from edgespec.chat.options import ChatOptions
from edgespec.chat.reasoning import Marks
from edgespec.settings import Sampling


@dataclass(frozen=True)
class ReplyForm:
    options: ChatOptions
    marks: Marks | None  # of the model's reasoning, as far as the template and the vocabulary show
    is_thinking: bool  # the prompt ends inside the reasoning
    may_think: bool  # it ends where the reasoning could begin
    budget: int | None  # tokens of reasoning
    begun: str | None  # the part of the reasoning or the answer that the prompt has, if a message is continued
    formats: tuple[CallFormat, ...]  # none without tools
    may_be_finished: bool = False  # the continued message. If the model adds nothing to it, a new turn begins
    notices: tuple[str, ...] = ()  # for the user, on what the template could not show

    @property
    def triggers(self) -> dict[str, CallFormat]:
        names = [tool.name for tool in self.options.callable_tools]
        return {trigger: format for format in self.formats for trigger in format.triggers(names) if names}

    @property
    def may_think_before_a_schema(self) -> bool:
        """A reply that follows a schema begins at once, unless reasoning was asked for."""
        return self.may_think and bool(self.options.wants_reasoning or self.formats)

    def keeps_reasoning_inline(self, sampling: Sampling) -> bool:
        """With tools or a schema, a program reads the text, which is then the answer alone."""
        is_bound = sampling.json_schema is not None or sampling.grammar is not None
        has_marks = self.is_thinking or self.may_think_before_a_schema or bool(self.marks and self.marks.answer_opening)
        return not (self.formats or (is_bound and has_marks))

    @property
    def texts(self) -> list[str]:
        """All that the parser and the grammar look for."""
        marks = [self.marks.opening, self.marks.closing, *self.marks.headers] if self.marks else []
        return marks + [text for format in self.formats for text in format.texts]
