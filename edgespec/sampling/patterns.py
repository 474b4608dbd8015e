"""Rewrites a schema's pattern, a regular expression as in JavaScript, for llguidance, which reads Rust's."""

import re

LOOKAROUNDS = ("(?=", "(?!", "(?<=", "(?<!")
WORD_BOUNDARIES = (r"\b", r"\B")
# An escape, a class of characters, the opening of a lookaround, or one character.
PIECE = re.compile(r"\\.|\[(?:\\.|\[:\w+:\]|[^\\\]])*\]|\(\?<?[=!]|.", re.DOTALL)
# An escape, or a bracket that opens neither a named class nor the second of an intersection.
IN_A_CLASS = re.compile(r"\\.|(?<!&&)\[(?!:\w+:\])", re.DOTALL)


def loosened(pattern: str) -> str:
    """Without lookarounds, word boundaries and backreferences. It allows more, never less."""
    kept, depth = [], 0  # of the groups in a lookaround
    for piece in PIECE.findall(pattern):
        if depth or piece in LOOKAROUNDS:
            depth += piece.startswith("(") - (piece == ")")
        elif piece not in WORD_BOUNDARIES:
            kept.append("(?s:.*)" if re.fullmatch(r"\\[1-9]", piece) else piece)
    return pattern if depth else "".join(kept)  # an unclosed group is for llguidance to refuse


def respelled(pattern: str) -> str:
    return "".join(respell_class(p) if p.startswith("[") and p[1:] else respell(p) for p in PIECE.findall(pattern))


def respell(piece: str) -> str:
    r"""Zod 3 escapes all but ASCII's letters and digits. In Rust, \< is a word's beginning and \é is an error."""
    return piece[1] if re.fullmatch(r"\\([<>]|[^\x00-\x7f])", piece) else piece


def respell_class(piece: str) -> str:
    members = IN_A_CLASS.sub(lambda found: r"\[" if found[0] == "[" else respell(found[0]), piece[1:])
    # If a class has all the control characters, llguidance allows the escapes \" and \\ too. So it loses one.
    bars_an_escape = members.startswith("^") and ('"' in members or r"\\" in members)
    return rf"[[{members}--\x00]" if bars_an_escape else f"[{members}"
