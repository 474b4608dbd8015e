"""What a model can do, in Ollama's words. Only its header is read, so a damaged model cannot end the server."""

import re
from contextlib import suppress

from edgespec.chat.template import ChatTemplate
from edgespec.errors import EdgespecError
from edgespec.llama.files.header import Header

MARK = re.compile(rb"<.+>|\[.+\]")  # as special tokens are spelled
# llama.cpp knows a model that fills in the middle by a key that names its first mark, or by that mark's spelling.
INFILL_KEYS = "tokenizer.ggml.fim_pre_token_id", "tokenizer.ggml.prefix_token_id"
INFILL_MARK = re.compile(rb"<\W*(plamo:)?fim(\W+|_)(prefix|begin)\W*>|<\|(code_)?prefix\|>|\W*<PRE>")


def of_generating(file: Header, template: str, sees: bool) -> list[str]:
    """Any model can be given tools. It is said to have them if it was trained for them."""
    has = {"completion": True, "tools": False, "insert": fills_in(file), "vision": sees, "thinking": False}
    if template:
        with suppress(EdgespecError):
            found = template_of(file, template)
            has |= {"tools": not found.tool_support.is_generic, "thinking": bool(found.marks.opening)}
    return [name for name in has if has[name]]


def fills_in(file: Header) -> bool:
    return any(map(file.has, INFILL_KEYS)) or any(map(INFILL_MARK.fullmatch, file.tokens))


def template_of(file: Header, source: str) -> ChatTemplate:
    def spelling(name: str) -> str:
        id = file.metadata(f"tokenizer.ggml.{name}_token_id") or ""
        return b"".join(file.tokens[int(id) :][:1]).decode(errors="replace") if id.isdecimal() else ""

    marks = [token.decode(errors="replace") for token in filter(MARK.fullmatch, file.tokens)]
    ends = list(filter(None, map(spelling, ("eos", "eot", "eom"))))
    return ChatTemplate(source, spelling("bos"), spelling("eos"), marks, ends=ends)
