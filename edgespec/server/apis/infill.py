"""A prompt for the middle of a file, laid out as llama-server lays it out."""

from collections.abc import Sequence

from edgespec.engine.core import EngineCore
from edgespec.server.errors import ApiError
from edgespec.server.service import Service

NEAR_THE_CURSOR = 2048  # tokens of the file itself, three quarters of them before the cursor, as in llama-server


def can_infill(engine: EngineCore) -> bool:
    return engine.special_tokens.infill.keys() >= {"pre", "suf", "mid"}


def around_gap(service: Service, prompt: object, suffix: str) -> list[int]:
    """For the routes that take a suffix beside their prompt."""
    engine = service.engine
    if not can_infill(engine):
        message = f"suffix needs a model with tokens for filling in the middle, and {service.name} has none."
        raise ApiError(400, f"{message} Leave it out, or serve a model for code.", "suffix")
    tokens, is_truncated = infill_prompt(engine, engine.tokenize(prompt, "prompt"), engine.tokenize(suffix, "suffix"))
    if is_truncated:
        engine.notify("Of a long prompt and suffix, only the text near the gap is read, as in /infill.")
    return tokens


def infill_prompt(
    engine: EngineCore,
    prefix: list[int],
    suffix: list[int],
    line: Sequence[int] = (),
    files: Sequence[tuple[str, str]] = (),
    max_tokens: int = 1,
) -> tuple[list[int], bool]:
    """Also says whether anything gave way: what lies furthest from the cursor does.

    `line` is what the cursor's line has before it, and `files` are the names and texts of other files.
    """
    marks, start, size = engine.special_tokens.infill, engine.special_tokens.start, engine.context_size
    quarter = min(NEAR_THE_CURSOR, size // 2) // 4
    room = size - 4 * quarter - 2 * max_tokens - max(0, len(line) - quarter)
    others = other_files(engine, files, room)
    kept = last(others, room), last(prefix, 3 * quarter), suffix[: max(0, quarter - 2 - len(line))]
    tokens = [*kept[0], *start, marks["pre"], *kept[1], *line, marks["suf"], *kept[2], marks["mid"]]
    return tokens, kept != (others, prefix, suffix)


def other_files(engine: EngineCore, files: Sequence[tuple[str, str]], room: int) -> list[int]:
    """From the last one back, until they more than fill the room."""
    marks = engine.special_tokens.infill

    def encode(text: str) -> list[int]:
        return engine.tokenize(text, "input_extra")

    def heading(name: str) -> list[int]:
        return [marks["sep"], *encode(f"{name}\n")] if "sep" in marks else encode("\n\n--- snippet ---\n\n")

    parts = [heading("filename") if "sep" in marks else []]
    for name, text in reversed(files):
        if (room := room - len(parts[-1])) < 0:
            break
        parts.append(heading(name) + encode(text))
    parts.append([marks["rep"], *encode("myproject\n")] if "rep" in marks else [])
    return [token for part in reversed(parts) for token in part]


def last(tokens: list[int], count: int) -> list[int]:
    return tokens[-count:] if count > 0 else []
