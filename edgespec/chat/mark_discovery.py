"""Finds a template's marks for reasoning and answers, by having it render sample replies."""

import re
from collections.abc import Collection, Iterator

from edgespec.chat.abilities import FIRST, SECOND, Abilities, said, with_reasoning
from edgespec.chat.jinja import Json
from edgespec.chat.reasoning import KNOWN, Marks
from edgespec.chat.spelling import TAG, WORD, either

QUESTION = "The question to answer"
CALL = {"id": "idone1111", "type": "function", "function": {"name": "probe_one", "arguments": {}}}
# One mark: a tag, a word between tags that open or close it (<|close|>think<|sep|>), or words in brackets.
MARK = rf"<\|(?:open|close)\|>\w+(?:{TAG})|{TAG}|\[[A-Z ]{{4,}}\]"
# A template may never show these, and only ask for them in its system prompt.
ASKED_FOR = Marks(
    "Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]", "\n", "\n", answer_closing="[END FINAL RESPONSE]"
)


def find_marks(abilities: Abilities, specials: Collection[str], ends: Collection[str]) -> Marks:
    """`specials` are the vocabulary's special tokens, and `ends` those of them that end a reply."""
    source, samples = abilities.source, Samples(abilities)
    named = (marks for marks in KNOWN if marks.opening in source)
    in_vocabulary = (marks for marks in KNOWN if marks.opening in specials and marks.closing in specials)
    asked_for = ASKED_FOR if ASKED_FOR.closing in source else None
    marks = next(named, None) or asked_for or samples.reasoning_marks() or next(in_vocabulary, Marks())
    if marks.answer_opening:
        return marks
    if marks.opening and "<thinking>" in source and "</thinking>" in source:
        marks = marks._replace(other_openings=("<thinking>",), other_closings=("</thinking>",))
    if marks.opening and "<response></response>" in source:
        return marks._replace(answer_opening=either("", "<response>"), answer_closing="</response>")
    return samples.with_answer_marks(samples.with_gap(marks), ends)


class Samples:
    """Each is the text that follows the user's question."""

    def __init__(self, abilities: Abilities) -> None:
        self._abilities = abilities
        self._prompt, self._bare = self._after_question(add_generation_prompt=True), self._after_question()

    def reasoning_marks(self) -> Marks | None:
        for before, middle in self._with_reasoning():
            # What the prompt leaves to the model; or its last mark, if it begins the reasoning itself.
            added = before.removeprefix(self._prompt).strip("\n") if before.startswith(self._prompt) else ""
            opening = added if re.search(MARK, added) else "".join(re.findall(rf"({MARK})\s*\Z", before))
            if opening and (closing := re.match(rf"\s*({MARK})", middle)) and self._is_special(opening, closing[1]):
                return Marks(opening, closing[1], padding=before[len(before.rstrip()) :])
        return None

    def with_gap(self, marks: Marks) -> Marks:
        """After the reasoning comes the template's white space, or the head of another message, as in the prompt."""
        shown = (middle for _, middle in self._with_reasoning(with_calls=False) if marks.closing in middle)
        if not marks.closing or (middle := next(shown, None)) is None:
            return marks
        rest = middle.partition(marks.closing)[2]
        heads = (rest[:length] for length in range(len(rest), 0, -1) if self._prompt.endswith(rest[:length]))
        return marks._replace(after=rest if not rest.strip() else next(heads, ""))

    def with_answer_marks(self, marks: Marks, ends: Collection[str]) -> Marks:
        before, found, after = self._after_question(said("assistant", SECOND)).partition(SECOND)
        head = self._prompt.rstrip().removesuffix(marks.opening) if marks.opening else self._prompt
        if not found or not before.startswith(head):
            return marks
        opening = before.removeprefix(head).removeprefix(marks.opening).rpartition(marks.closing or "\0")[2]
        # Where a template writes no head for a new turn, that is all that this would find.
        if not opening.strip() or (self._prompt == self._bare and re.sub(MARK, "", opening)):
            return marks
        if recipient := re.fullmatch(r" to=\w+(.+)", opening):  # any other than the model itself gets an answer
            opening = either(opening, f" to={WORD}{recipient[1]}", recipient[1])
        after = after[: min((at for end in ends if (at := after.find(end)) >= 0), default=None)]
        closing, *headers = re.findall(MARK, after) or [""]
        return marks._replace(answer_opening=opening, answer_closing=closing, headers=(*marks.headers, *headers))

    def _with_reasoning(self, with_calls: bool = True) -> Iterator[tuple[str, str]]:
        """The texts before the reasoning, and from there to the answer, for each form that shows some."""
        key, source = self._abilities.reasoning_key, self._abilities.source
        replies = [with_reasoning(said("assistant", SECOND), key or "reasoning_content", FIRST)]
        if "thoughts" in source:
            blocks = [{"type": "thoughts", "text": FIRST}, {"type": "response", "text": SECOND}]
            replies.append({"role": "assistant", "content": {"blocks": blocks}})
        if with_calls and "reasoning_content" in source:  # some show only the reasoning that led to a call
            replies.append(said("assistant", "") | {"reasoning_content": FIRST, "tool_calls": [CALL]})
        for reply in replies:
            before, found, after = self._after_question(reply).partition(FIRST)
            if found:
                yield before, after.partition(SECOND)[0]

    def _is_special(self, opening: str, closing: str) -> bool:
        """Whether they are more than the frame of any turn."""
        return opening != closing and opening not in self._bare

    def _after_question(self, *replies: Json, add_generation_prompt: bool = False) -> str:
        text = self._abilities.attempt([said("user", QUESTION), *replies], add_generation_prompt=add_generation_prompt)
        return text.rpartition(QUESTION)[2]
