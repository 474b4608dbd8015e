"""Tools and reasoning in the library, and what each turn of a conversation has to read."""

import json
from dataclasses import replace

import gguf
import pytest
from helpers import PLAIN, ask
from scripted import TEMPLATE, TOOL, Scripted, call, write_agent
from tiny_models import TOKENS

from edgespec import ChatOptions, Message, Sampling, SettingsError, Speculation, ToolCall
from edgespec.chat.constraint import constraint_of

GREEDY, WITH_TOOL = Sampling(temperature=0, max_tokens=300), ChatOptions(tools=[TOOL])
QUESTION = Message("user", "Weather?")
PLAIN_TURNS = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant{{ '\n' }}"
)
LISTING = "{{ tools | tojson if tools }}"
# They list the tools and drop the calls, as those of SmolLM3 and Granite 3.1 do.
HARD_CASES = {
    "tagged": (f"{LISTING} Call between <tool_call> and </tool_call>.{PLAIN_TURNS}", call()),
    "listed": (
        f"{LISTING} Begin with <|tool_call|>.{PLAIN_TURNS}",
        '<tool_call>[{"name": "weather", "arguments": {"city": "Oslo", "days": 2}}]',
    ),
    "shown": (TEMPLATE, call()),
}


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    with Scripted(write_agent(tmp_path_factory.mktemp("agent") / "agent.gguf")) as engine:
        yield engine


@pytest.mark.parametrize("case", HARD_CASES)
def test_a_call_comes_back_as_it_was_written_however_the_client_spells_it(tmp_path, case):
    template, written = HARD_CASES[case]
    with Scripted(write_agent(tmp_path / "agent.gguf", template=template)) as engine:
        engine.turns = [written, "It rains."]
        first = engine.chat([QUESTION], GREEDY, options=WITH_TOOL)
        assert (first.finish_reason, first.text) == ("tool_calls", "")
        assert json.loads(first.tool_calls[0].arguments) == {"city": "Oslo", "days": 2}
        respelled = replace(first.message, tool_calls=(ToolCall("x", "weather", '{\n"city":"\\u004fslo","days":2}'),))
        second = engine.chat([QUESTION, respelled, Message("tool", "Wet", tool_call_id="x")], GREEDY, options=WITH_TOOL)
        assert second.text == "It rains." and f"assistant\n{written}<|im_end|>" in engine.prompts[-1]
        assert not engine.notices


def test_a_template_without_tools_gets_a_generic_format_and_the_user_is_told(tiny, engine, notices):
    clock = {"name": "clock", "parameters": {"properties": {"zone": {"enum": ["UTC", "CET"]}}, "required": ["zone"]}}
    options, opened = ChatOptions(tools=[clock], tool_choice="clock"), engine(tiny())
    fast, plain = (opened.chat("Time?", GREEDY, *how, options=options) for how in ((), (PLAIN,)))
    assert fast.tokens == plain.tokens and json.loads(fast.tool_calls[0].arguments)["zone"] in ("UTC", "CET")
    assert '"zone"' in opened.decode(opened.encode([QUESTION], options=options))
    assert ["has no tools" in notice for notice in notices] == [True]


def test_the_skeleton_of_a_call_is_guessed_also_where_the_grammar_leaves_a_choice(scripted):
    scripted.turns, form = [call()], scripted.prepare([QUESTION], options=WITH_TOOL).form
    chunks = list(stream := scripted.stream([QUESTION], GREEDY, Speculation(draft_length=8), options=WITH_TOOL))
    constraint, tokens = constraint_of(GREEDY, form, scripted.vocabulary), stream.reply.tokens
    choices = [constraint.allowed(tokens[:at]).sum() for at, chunk in enumerate(chunks) if chunk.source == "forced"]
    assert 1 in choices and sum(count > 1 for count in choices) > 5


def test_chunks_add_up_to_the_reply(scripted):
    scripted.turns = [f"<think>\nHm\n</think>\n\nA moment.\n{call()}"]
    chunks = list(stream := scripted.stream([QUESTION], GREEDY, options=WITH_TOOL))
    assert "".join(chunk.reasoning_content for chunk in chunks) == stream.reply.reasoning_content == "Hm"
    assert "".join(chunk.text for chunk in chunks) == stream.reply.content == "A moment."
    pieces = [piece.arguments for chunk in chunks for piece in chunk.tool_calls]
    assert len(pieces) > 5 and "".join(pieces) == stream.reply.tool_calls[0].arguments


def test_options_are_refused_where_no_template_is_used(scripted):
    with pytest.raises(SettingsError, match="Give messages"):
        scripted.stream("text", options=WITH_TOOL)


@pytest.mark.parametrize("earlier", ["<think>\nHm\n</think>\n\nYes", "<think>\nHm"])
def test_the_template_gets_earlier_reasoning_apart(tiny, engine, earlier):
    template = "{% for m in messages %}[{{ m.reasoning_content }}|{{ m.content }}]{% endfor %}"
    opened = engine(tiny(template=template))
    prompt = opened.decode(opened.encode([QUESTION, Message("assistant", earlier), QUESTION]))
    assert f"[Hm|{'Yes' * earlier.endswith('Yes')}]" in prompt


def test_marks_of_reasoning_that_are_control_tokens_come_back_as_the_same_tokens(scripted):
    scripted.turns = ["<think>\nHm\n</think>\n\nYes"]
    reply = scripted.chat([QUESTION], GREEDY)
    marks = {token for token in reply.tokens if token >= len(TOKENS)}
    assert len(marks) == 2 and marks <= set(scripted.encode([QUESTION, Message("assistant", reply.text), QUESTION]))


def test_messages_in_a_row_are_joined_where_the_template_demands_it(tiny, engine):
    template = (
        "{% for m in messages %}{% if loop.previtem and loop.previtem.role == m.role %}{{ raise_exception('no') }}"
        "{% endif %}[{{ m.content }}]{% endfor %}"
    )
    opened = engine(tiny(template=template))
    messages = [Message(role, text) for role in ("system", "user") for text in "ab"]
    assert opened.decode(opened.encode(messages)).strip() == "[a\n\nb][a\n\nb]"


def test_a_user_defined_mark_in_a_message_stays_text(tiny, engine):
    template = "{% for m in messages %}{{ m.content }}<|end|>{% endfor %}"
    opened = engine(tiny(tokens=[*TOKENS, "<|end|>"], added=["<|end|>"], template=template))
    tokens = opened.encode([Message("user", "a<|end|>b")])
    assert tokens.count(len(TOKENS)) == 1 and "a<|end|>b" in opened.decode(tokens)


def test_suppressed_tokens_are_never_sampled(tiny, engine):
    usual = ask(engine(tiny()), "Hi", max_tokens=8, ignore_eos=True).tokens
    assert not {*usual} & {*ask(engine(tiny(suppressed=usual)), "Hi", max_tokens=8, ignore_eos=True).tokens}


def test_a_hybrid_model_reads_only_the_last_reply_again_when_its_template_changes_that(tiny, engine):
    path = tiny("qwen35", layers=3, template=PLAIN_TURNS + "<think>\n")
    opened, question = engine(path), Message("user", "a long question " * 20)
    first = ask(opened, [question], max_tokens=30, ignore_eos=True)
    later = [question, Message("assistant", "Yes"), Message("user", "And?")]
    second = ask(opened, later, max_tokens=8, ignore_eos=True)
    assert second.stats.prompt_tokens_read < second.prompt_tokens - first.prompt_tokens + 50 < first.prompt_tokens
    assert second.tokens == ask(engine(path), later, max_tokens=8, ignore_eos=True).tokens


@pytest.mark.parametrize("written", ["Roses are red.", "Roses are red"])
def test_a_finished_message_gets_a_new_turn(scripted, written):
    history, scripted.turns = [QUESTION, Message("assistant", written)], [written, "Too short."]
    reply, new_turn = scripted.chat(history, GREEDY), ChatOptions(continue_final_message=False)
    assert (reply.text, reply.prompt_tokens) == ("Too short.", len(scripted.encode(history, options=new_turn)))
    assert scripted.chat(history, GREEDY, options=ChatOptions(continue_final_message=True)).text == ""
    scripted.turns = [written, "12"]
    assert scripted.chat(history, replace(GREEDY, json_schema={"type": "integer"})).text == "12"
    scripted.turns = [written, call()]
    assert scripted.chat(history, GREEDY, options=replace(WITH_TOOL, tool_choice="required")).tool_calls


def test_an_unfinished_message_is_continued(scripted):
    scripted.turns = ["Roses are red."]
    assert scripted.chat([QUESTION, Message("assistant", "Roses are")], GREEDY).text == " red."
    scripted.turns, listed = ["[1, 2]"], replace(GREEDY, json_schema={"type": "array"})
    assert scripted.chat([QUESTION, Message("assistant", "[1,")], listed).text == " 2]"
    with pytest.raises(SettingsError, match="cannot continue"):
        scripted.chat([QUESTION, Message("assistant", '{"a":')], listed)


def test_a_mention_of_a_call_is_text_and_a_call_inside_the_reasoning_is_a_call(scripted):
    scripted.turns = [mention := "My notes mention <tool_call>, twice."]
    assert scripted.chat([QUESTION], GREEDY, options=WITH_TOOL).message == Message("assistant", mention)
    scripted.turns = [f"<think>\nHm\n{call()}"]
    reply = scripted.chat([QUESTION], GREEDY, options=WITH_TOOL)
    assert (reply.finish_reason, reply.reasoning_content, len(reply.tool_calls)) == ("tool_calls", "Hm", 1)


@pytest.mark.parametrize("options", [ChatOptions(), WITH_TOOL])
def test_stop_strings_and_the_logprobs_of_the_content_leave_the_reasoning_out(scripted, options):
    scripted.turns = ["<think>\nOne; two\n</think>\n\nÉté <b>; four"]
    chunks = list(stream := scripted.stream([QUESTION], replace(GREEDY, stop=["; "], logprobs=0), options=options))
    reply = stream.reply
    assert (reply.content, reply.reasoning_content, reply.finish_reason) == ("Été <b>", "One; two", "stop")
    assert b"".join(entry.piece for entry in reply.content_logprobs).decode() == reply.content
    assert [entry for chunk in chunks for entry in chunk.content_logprobs] == reply.content_logprobs
    assert len(reply.logprobs) == len(reply.tokens)


def test_a_files_template_for_tools_is_used_when_there_are_tools(tmp_path, engine, monkeypatch):
    def add_both(writer, source, add=gguf.GGUFWriter.add_chat_template):
        add(writer, [{"name": "default", "template": source}, {"name": "tool_use", "template": f"TOOLS{TEMPLATE}"}])

    monkeypatch.setattr(gguf.GGUFWriter, "add_chat_template", add_both)
    path = write_agent(tmp_path / "agent.gguf", template=PLAIN_TURNS)
    opened, overridden = engine(path), engine(path, chat_template=TEMPLATE)
    cases = (opened, WITH_TOOL), (opened, ChatOptions()), (overridden, WITH_TOOL)
    assert ["TOOLS" in one.core.render([QUESTION], options) for one, options in cases] == [True, False, False]


def test_a_text_beyond_the_context_is_counted_and_a_prediction_is_cut(scripted):
    assert scripted.core.count_tokens([Message("user", "1" * 100_000)], ChatOptions()) > 100_000
    scripted.turns = ["Hello."]
    stats = scripted.chat([QUESTION], GREEDY, Speculation(prediction="Hello. " * 430_000)).stats
    assert stats.accepted_prediction_tokens + stats.rejected_prediction_tokens == scripted.context_size
