"""The `context` of /api/generate: a client gets the tokens so far, and sends them back with its next prompt."""

from dataclasses import replace

from edgespec import ChatOptions, Message
from edgespec.chat.prompt import Prompt
from edgespec.engine.core import EngineCore
from edgespec.engine.prompt_encoder import Promptable
from edgespec.server.ollama.window import MOST_KEPT, NOTICE


def continued(earlier: list[int], given: Promptable, options: ChatOptions, engine: EngineCore, may_cut: bool) -> Prompt:
    """`given` is the prompt as it would be without the `earlier` tokens."""
    start, size = engine.special_tokens.start, engine.context_size
    if isinstance(given, list):
        whole, first = as_later_turn(earlier, given, options, engine)
    else:
        whole, first = engine.prepare(given), len(start)
    turn = whole.tokens[first:]
    if may_cut and len(earlier) + len(turn) >= size:
        room = max(0, int(MOST_KEPT * size) - len(turn) - len(start))
        earlier = start + earlier[len(earlier) - room :]
        engine.notify(NOTICE.format(size=size))
    shift = len(earlier) - first
    media = tuple(replace(placed, start=placed.start + shift, end=placed.end + shift) for placed in whole.media)
    return engine.prepare(Prompt((*earlier, *turn), media=media, options=options, form=whole.form))


def as_later_turn(
    earlier: list[int], messages: list[Message], options: ChatOptions, engine: EngineCore
) -> tuple[Prompt, int]:
    """A prompt in which the question follows a reply, and where that reply's text ends in it.

    A system prompt that the earlier tokens lack goes with the question.
    """
    question, said = messages[-1], engine.decode(earlier)
    if system := [one.content for one in messages if one.role == "system" and one.content.strip() not in said]:
        question = replace(question, content="\n\n".join([*system, question.content]))
    one, other = (
        engine.prepare([Message("user", "?"), Message("assistant", reply), question], options) for reply in "ab"
    )
    pairs = zip(reversed(one.tokens), reversed(other.tokens), strict=False)
    return one, len(one.tokens) - next((count for count, (a, b) in enumerate(pairs) if a != b), len(one.tokens))
