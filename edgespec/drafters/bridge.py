"""Guesses with a small model of another vocabulary (Timor et al., 2025).

The draft stays in its own world. It reads the messages through its own template, and the reply as text in its own
tokens. Its guesses are offered as the target's tokens, with no probabilities, so verification is as for `lookup`.
"""

from contextlib import suppress

from edgespec.chat.prompt import Prompt
from edgespec.chat.template import ChatTemplate, Rendered
from edgespec.drafters.base import Guesses, Path, Question, modest_guesses
from edgespec.drafters.draft_model import DraftModel
from edgespec.drafters.retokenizer import Retokenizer
from edgespec.drafters.translation import Translation, Vocabularies
from edgespec.errors import EdgespecError
from edgespec.model import SlotPool
from edgespec.sampling.sampler import RANKED, NoChoiceError, Sampler
from edgespec.tiles import text_only

SAMPLED = 24  # of the draft's tokens that are translated when the target samples, since noise may favour any of them
# A guess that may go on inside one token of the target is worth one more step if it is this likely to be reached, as a
# share of the chance at which a step pays. After a word, the step mostly just serves the next guess.
AFTER_A_WORD, AFTER_A_SIGN = 1.5, 0.35


class Bridge(DraftModel):
    rows = 2

    def __init__(self, pool: SlotPool, vocabularies: Vocabularies, template: ChatTemplate | None, size: float) -> None:
        self._vocabularies, self._template = vocabularies, template
        super().__init__(pool, len(vocabularies.target.pieces), size)

    def follow(self, prompt: Prompt) -> None:
        self._runner.begin(())  # the prompt's places count the target's tokens
        self._prompt = prompt
        self._own: Retokenizer | None = None
        self._start = self._read = 0  # of the target's tokens: where the text that is retokenised begins, and ends
        self._answer: tuple[tuple[int, Path], Guesses] | None = None  # for a length of text and a path

    def guess(self, text: list[int], path: Path, sampler: Sampler) -> Guesses:
        question = Question(self, text, path, sampler, margin=0)
        if not self._answer or self._answer[0] != (len(text), path):
            self.prepare([question], 0)
            self._wanted(question)
        answer, self._answer = self._answer, None
        return answer[1] if answer else Guesses()

    def _reset(self) -> None:
        super()._reset()
        self.follow(Prompt(()))

    def _wanted(self, question: Question) -> list[int] | None:
        _, text, path, sampler, margin, _ = question
        history, self._answer = self._history(text, path), None
        if not (rows := self._runner.rows_after(history)):
            return history
        whole, target = [*text, *path], self._vocabularies.target
        end = target.vocabulary.end_of_turn if self._prompt.messages else target.vocabulary.eos
        count = SAMPLED if sampler.settings.temperature else RANKED
        last = whole[-1] if len(whole) > self._start and whole[-1] >= 0 else None
        try:
            translation = Translation(self._vocabularies, count, last, end, sampler.allowed(whole))
            translation.read(rows, history[-1])
            translation.weights.pop(-1, None)  # the target has no token for an end
            guesses = modest_guesses(*sampler.preferences_among(translation.weights, whole))
        except NoChoiceError:
            guesses = Guesses()
        self._answer = (len(text), path), guesses
        if not guesses.tokens or guesses.tokens[0] not in translation.unfinished:
            return None
        weight, tokens, spelled = translation.unfinished[guesses.tokens[0]]
        chance = guesses.chances[0] * weight / translation.weights[guesses.tokens[0]]
        is_worth_a_step = chance * margin >= (AFTER_A_WORD if spelled[-1:].isalpha() else AFTER_A_SIGN)
        return [*history[:-1], *tokens] if is_worth_a_step and target.followers(spelled) else None

    def _own_text(self, text: list[int]) -> list[int]:
        return self._retokenized(text).settled

    def _history(self, text: list[int], path: Path) -> list[int]:
        own, pieces = self._retokenized(text), self._vocabularies.target.pieces
        return self._runner.follow(own.settled) + own.rest(b"".join([pieces[token] for token in path]))

    def _retokenized(self, text: list[int]) -> Retokenizer:
        pieces = self._vocabularies.target.pieces
        own = self._own = self._own or self._begin()
        if self._read < len(text):
            unread, self._own = text[self._read :], None  # after an interrupt, it begins again
            own.extend(b"".join([pieces[token] for token in text_only(unread)]))
            self._own, self._read = own, len(text)
        return own

    def _begin(self) -> Retokenizer:
        """Without messages, or a template that takes them, the draft reads the target's prompt as text."""
        draft, length = self._vocabularies.draft, len(self._prompt.tokens)
        messages, options = self._prompt.messages, self._prompt.options
        prompt, self._start = Rendered("", None), 0
        if messages and self._template:
            with suppress(EdgespecError):
                prompt, self._start = self._template.render(messages, options), length
        self._read = self._start
        parts = prompt.parts and [draft.spellable(part) for part in prompt.parts]
        return Retokenizer(draft, draft.vocabulary.encode(Rendered(draft.spellable(prompt.text), parts, prompt.hidden)))
