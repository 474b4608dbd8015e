"""Where a reply, a quotation in it, and a header of Harmony end."""

import pytest
from shipped import Said, model_for, read
from test_reply_parts import ANALYSIS, ARGUMENTS, JSON_CALL, NEXT, OSLO, OSS, QWEN, R7B, TOOLS, said

from edgespec import Sampling
from edgespec.chat.reply_text import ReplyText


def spelled_out(name, text, **options):
    """A byte at a time, so that no mark is a token. Returns the text, and how the reply ended."""
    reply, parts = ReplyText(Sampling(), model_for(name).form(reasoning=False, **options)), []
    for byte in text.encode():
        if not reply.finish_reason:
            parts.append(reply.push(bytes([byte]), 0))
    parts.append(reply.finish(is_cut=False))
    content = "".join(part.content for part in parts)
    assert content == "".join(part.text for part in parts)
    return content, reply.finish_reason


@pytest.mark.parametrize("tools", [[], TOOLS], ids=["plain", "tools"])
@pytest.mark.parametrize(
    ("name", "end"), [("inclusionai-ling-3.0-flash", "<|role_end|>"), ("poolside-Laguna-XS.2", "</assistant>")]
)
def test_an_end_token_that_these_models_spell_ends_the_reply_unless_it_is_quoted(name, end, tools):
    assert spelled_out(name, f"An answer.{end}\nAnother turn", tools=tools) == ("An answer.", "stop")
    for text in (f"Write `{end}` there.", f"```\n{end}\n```", f"Half of it: {end[:-1]}"):
        assert spelled_out(name, text, tools=tools) == (text, None)


def test_an_end_token_that_another_model_spells_is_text():
    assert spelled_out(QWEN, "It is <|im_end|>") == ("It is <|im_end|>", None)


@pytest.mark.parametrize("before", ["```\ncode\n``` Now: ", "I`ll look. ", "```md\n```sh\nls\n```\n```\n"])
def test_a_call_after_loose_markdown_is_a_call(before):
    assert said(QWEN, before + JSON_CALL, tools=TOOLS) == Said(before.removesuffix("\n"), calls=[OSLO])


def test_a_call_after_an_inner_block_of_code_is_still_quoted():
    text = f"```md\n```sh\nls\n```\n{JSON_CALL}\n```"
    assert said(QWEN, text, tools=TOOLS) == Said(text)


@pytest.mark.parametrize("name", ["weather", "find"])
@pytest.mark.parametrize("prefix", ["", "functions."])
def test_harmony_may_name_a_tool_without_its_namespace(prefix, name):
    text, tools = (
        f"{ANALYSIS}R{NEXT}<|channel|>commentary to={prefix}{name} json{ARGUMENTS}",
        [TOOLS[0] | {"name": name}],
    )
    assert said(OSS, text, tools=tools) == Said("", "R", [(name, OSLO[1])])
    assert model_for(OSS).bars(text.replace("city", "town"), model_for(OSS).form(tools=tools))


def test_harmony_may_address_its_answer_to_the_user():
    assert said(OSS, f"{ANALYSIS}R{NEXT}<|channel|>final to=user<|message|>A") == Said("A", "R")


@pytest.mark.parametrize("name", [R7B, OSS, "MiniMax-M2", "openbmb-MiniCPM5-1B", "meta-llama-Llama-3.1-8B-Instruct"])
def test_a_limit_inside_the_head_or_the_closing_of_a_call_leaves_no_content(name):
    form = model_for(name).form(tools=TOOLS, reasoning=False)
    text = form.formats[0].write([OSLO])
    for length in range(text.index("weather"), len(text)):
        assert read([text[:length].encode()], form, is_cut=True).content == ""
