"""The marks that models put around their reasoning."""

# Each opening with its end, as in llama.cpp's parsers of chat output.
MARKS = {
    "<think>": "</think>",
    "<seed:think>": "</seed:think>",
    "<mm:think>": "</mm:think>",
    "[THINK]": "[/THINK]",
    "<|channel>thought": "<channel|>",
    "<|channel|>analysis<|message|>": "<|end|>",
}
# These are kept in a reply even where the vocabulary calls them control tokens.
VISIBLE_TOKENS = frozenset({*MARKS, *MARKS.values(), "<|channel>"})


def left_open(prompt: str) -> str | None:
    """The opening that a prompt ends with: some templates begin the reasoning for the model."""
    return next((opening for opening in MARKS if prompt.rstrip().endswith(opening)), None)


def as_history(role: str, content: str) -> str:
    """gpt-oss answers in channels, and its template refuses a message that still has them."""
    return content.rpartition("<|channel|>final<|message|>")[2] if role == "assistant" else content
