"""Whether two models number their tokens alike."""

from edgespec.llama.header import Header

MAX_PADDING = 1024  # tokens that only one of two compatible vocabularies has
MAX_DIFFERING_SHARE = 0.01  # related models rename a few reserved tokens


def is_shared(target: Header, draft: Header) -> bool:
    return abs(target.vocab_size - draft.vocab_size) <= MAX_PADDING and not first_difference(target, draft)


def first_difference(target: Header, draft: Header) -> str | None:
    """In words; None if the vocabularies agree."""
    differing = [
        token for token, pair in enumerate(zip(target.tokens, draft.tokens, strict=False)) if pair[0] != pair[1]
    ]
    shared, padding = min(target.vocab_size, draft.vocab_size), abs(target.vocab_size - draft.vocab_size)
    if shared and len(differing) <= MAX_DIFFERING_SHARE * shared and padding <= MAX_PADDING:
        return None
    if not differing:
        return f"the target has {target.vocab_size:,} tokens and the draft has {draft.vocab_size:,}"
    ours, theirs = (file.tokens[differing[0]].decode(errors="replace") for file in (target, draft))
    return (
        f"token {differing[0]} is {ours!r} in the target and {theirs!r} in the draft "
        f"({len(differing):,} of {shared:,} differ)"
    )
