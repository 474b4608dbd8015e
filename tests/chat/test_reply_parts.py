"""Where reasoning, answers and calls begin and end, also when a model strays from its format."""

import pytest
from shipped import ALL, QUESTION, Said, model_for, read

from edgespec import ChatOptions, Message, Sampling
from edgespec.chat.reply_text import ReplyText
from edgespec.chat.spelling import usual

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"name": "weather", "description": "A forecast", "parameters": CITY}]
OSLO, LIMA = ("weather", {"city": "Oslo"}), ("weather", {"city": "Lima"})
QWEN, CODER, OSS, GEMMA = "Qwen-Qwen3-0.6B", "Qwen3-Coder", "openai-gpt-oss-120b", "google-gemma-4-31B-it"
R7B = "CohereForAI-c4ai-command-r7b-12-2024-tool_use"
JSON_CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
FUNCTION = "<function=weather>\n<parameter=city>\nOslo\n</parameter>\n</function>"
ANALYSIS, NEXT, FINAL = "<|channel|>analysis<|message|>", "<|end|><|start|>assistant", "<|channel|>final<|message|>"
ARGUMENTS = '<|message|>{"city": "Oslo"}'
# What each model writes around the reasoning R and the answer A, by llama.cpp's tests of its parsers.
REPLIES = {
    "Apertus-8B-Instruct": "<|inner_prefix|>R<|inner_suffix|>A",
    "Apriel-1.6-15b-Thinker-fixed": "R\n[BEGIN FINAL RESPONSE]\nA",
    "unsloth-Apriel-1.5": "Here are my reasoning steps:\nR\n[BEGIN FINAL RESPONSE]\nA[END FINAL RESPONSE]\n",
    "ByteDance-Seed-OSS": "<seed:think>R</seed:think>A",
    "Cohere2MoE": "R<|END_THINKING|><|START_TEXT|>A<|END_TEXT|>",
    R7B: "<|START_THINKING|>R<|END_THINKING|><|START_RESPONSE|>A<|END_RESPONSE|>",
    "IFM-K2-Horizon": "R</ifm|think>A",
    "Kimi-K3": "R<|close|>think<|sep|><|open|>response<|sep|>A<|close|>response<|sep|><|close|>message<|sep|>",
    "MiniMax-M3": "<mm:think>R</mm:think>A",
    GEMMA: "<|channel>thought\nR<channel|>A",
    "ibm-granite-granite-3.3-2B-Instruct": "<think>R</think><response>A</response>",
    "llm-jp-llm-jp-4.1-8b-thinking": f"{ANALYSIS}R{NEXT}{FINAL}A".replace("|>", "|> "),
    "mistralai-Ministral-3-14B-Reasoning-2512": "[THINK]R[/THINK]A",
    "muse-glimmer": " to=self<|message|>R<|eom|><|start|>assistant to=user<|message|>A",
    "muse-spark": " to=self<|message|>R<|eom|><|start|>assistant to=commentary<|message|>A",
    OSS: f"{ANALYSIS}R{NEXT}{FINAL}A",
    "tencent-Hy3": "R</think:opensource>A",
    "thinkingmachines-Inkling": "<|content_thinking|>R<|end_message|><|message_model|><|content_text|>A<|end_message|>",
    "thinkingmachines-Inkling-2-Small": (
        "<|message_model|><|content_thinking|>R<|end_message|><|message_model|><|content_text|>A<|end_message|>"
    ),
    "upstage-Solar-Open-100B": "<|think|>R<|end|><|begin|>assistant<|content|>A<|end|>",
}


def said(name, text, sampling=Sampling(), **options):  # noqa: B008 - it is frozen
    """The constraint must allow the text, and the parser must not care how it is cut."""
    model = model_for(name)
    form = model.form(**options)
    result = model.writes(text, form, sampling)
    assert result == read([text.encode()], form, sampling) == read([bytes([b]) for b in text.encode()], form, sampling)
    return result


@pytest.mark.parametrize("name", ALL)
def test_reasoning_is_apart_from_the_answer_with_every_template(name):
    options = {"reasoning_effort": "high"} if name == "tencent-Hy3" else {}
    form = model_for(name).form(**options)
    if name in REPLIES:
        text = REPLIES[name]
    elif "functionary-medium-v3.2" in name:
        assert said(name, "all\nA") == Said("A")
        return
    else:
        assert form.marks.opening in ("", "<think>")
        assert bool(form.marks.opening) == ("<think>" in model_for(name).template.source)
        text = f"{'' if form.is_thinking else '<think>'}\nR\n</think>\n\nA"
    assert said(name, text, **options) == said(name, text, tools=TOOLS, **options) == Said("A", "R")


@pytest.mark.parametrize("name", REPLIES)
def test_reasoning_keeps_to_its_budget_and_an_answer_to_its_schema(name):
    model, options = model_for(name), {"reasoning_effort": "high"} if name == "tencent-Hy3" else {}
    form = model.form(reasoning=True, reasoning_budget=5, **options)
    marks, number = form.marks, Sampling(json_schema={"type": "integer"})
    opening = "" if form.is_thinking else marks.opening
    rest = f"{marks.padding}{marks.closing}{marks.after}{usual(marks.answer_opening)}12"
    ending = marks.answer_closing * marks.wraps_answer
    assert model.writes(f"{opening}12345{rest}{ending}", form, number) == Said("12", "12345")
    assert model.bars(f"{opening}123456789{rest}", form) and model.bars(f"{opening}12345{rest}x", form, number)


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        (OSS, f"{ANALYSIS}R{NEXT}{ANALYSIS}S{NEXT}{FINAL}A", Said("A", "R\nS")),
        (OSS, f"{ANALYSIS}R{NEXT}<|channel|>final <|constrain|>json<|message|>12", Said("12", "R")),
        (OSS, "<|channel|>final <|constrain|>JSON<|message|>12", Said("12")),
        (OSS, "<|channel|>final json<|message|>12", Said("12")),
        (OSS, f"<|channel|>commentary<|message|>A{NEXT}{ANALYSIS}R{NEXT}{FINAL}B", Said("AB", "R")),
        (OSS, f"<|channel|>commentary to=assistant{ANALYSIS}R{NEXT}<|channel|>commentary{FINAL}A", Said("A", "R")),
        (OSS, f"{ANALYSIS}R{NEXT} to=container.exec<|channel|>commentary<|message|>ls", Said("", "R\nls")),
        (OSS, "<|channel|>commentary to=python <|constrain|>code<|message|>1", Said("", "1")),
        (GEMMA, "<|channel><|channel>thought\n<channel|>A<|channel>thought\n<channel|><channel|>", Said("A")),
        (R7B, "<|START_RESPONSE|>A<|END_RESPONSE|>", Said("A")),
        ("MiniMax-M3", "</mm:think>A", Said("A")),
        ("Kimi-K3", "R<|open|>response<|sep|>A", Said("A", "R")),
        ("Qwen3.5-4B", "<think>\nR\n</think>\n\nA", Said("A", "R")),
        (QWEN, "Write <think> and </think>.", Said("Write <think> and </think>.")),
        ("ibm-granite-granite-3.3-2B-Instruct", "<response>A</response>", Said("<response>A</response>")),
    ],
)
def test_marks_and_thoughts_stay_out_of_the_answer(name, text, expected):
    assert said(name, text) == said(name, text, tools=TOOLS) == expected


def test_an_effort_may_have_marks_of_its_own():
    for closing in ("</ifm|think_faster>", "</ifm|think>"):
        assert said("IFM-K2-Horizon", f"R{closing}A", reasoning_effort="low") == Said("A", "R")


def test_a_schema_lets_harmony_reason_twice_and_name_the_type_of_its_answer():
    text, number = (
        f"{ANALYSIS}R{NEXT}{ANALYSIS}S{NEXT}<|channel|>final <|constrain|>json<|message|>12",
        {"type": "integer"},
    )
    assert said(OSS, text, Sampling(json_schema=number), reasoning=True) == Said("12", "R\nS")


def test_an_answer_under_a_schema_is_text_whatever_it_spells():
    text = '"[TOOL_CALLS]weather[ARGS]{}"'
    form = model_for("mistralai-Ministral-3-14B-Reasoning-2512").form(tools=TOOLS)
    assert read([text.encode()], form, Sampling(json_schema={"type": "string"})) == Said(text)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (CODER, f"{FUNCTION}\n</tool_call>"),
        (CODER, FUNCTION),
        (CODER, f"<tool_call>{FUNCTION}</tool_call>\n"),
        (QWEN, '<tool_call>{"name":"weather","arguments":{"city":"Oslo"}}</tool_call>'),
        (QWEN, JSON_CALL.replace("arguments", "parameters")),
        ("meta-llama-Llama-3.2-3B-Instruct", '{"type": "function", "name": "weather", "parameters": {"city": "Oslo"}}'),
        (OSS, f" to=functions.weather<|channel|>analysis{ARGUMENTS}"),
        (OSS, f" to=functions.weather<|channel|>analysis <|constrain|>json{ARGUMENTS}"),
        (OSS, f"<|channel|>analysis to=functions.weather{ARGUMENTS}"),
        (OSS, f"<|channel|>analysis to=functions.weather code{ARGUMENTS}"),
        (OSS, f"<|channel|>commentary to=functions.weather <|constrain|>json{ARGUMENTS}"),
        ("Kimi-K2-Thinking", '<|tool_call_begin|>functions.weather:0<|tool_call_argument_begin|>{"city": "Oslo"}'),
        (
            "mistralai-Mistral-Nemo-Instruct-2407",
            '[TOOL_CALLS] [{"name": "weather", "arguments": {"city": "Oslo"}, "id": "1"}]',
        ),
        (
            "thinkingmachines-Inkling",
            '<|content_invoke_tool_json|>{"name": "weather", "args": {"city": "Oslo"}}<|end_message|>',
        ),
    ],
)
def test_a_call_that_strays_from_its_format_is_a_call(name, text):
    assert said(name, text, tools=TOOLS) == said(name, text, tools=TOOLS, tool_choice="required") == Said(calls=[OSLO])
    assert model_for(name).bars(text.replace("city", "town"), model_for(name).form(tools=TOOLS))


QUOTATIONS = [
    "My notes mention {mark} twice, and {mark}.",
    "My notes mention `{mark}` twice",
    "{mark} is a mark, as is\n{mark}",
    "For example:\n```xml\n{call}\n```\nThat is all.",
    "For example: ```\n{call}",
    "1. This:\n   ~~~\n   {call}\n   ~~~",
    "Write `{call}` to call.",
    "It said:\n> {call}",
]


@pytest.mark.parametrize(
    ("name", "mark"),
    [
        *((QWEN, "<tool_call>"), (CODER, "<tool_call>"), (CODER, "<function=a>"), ("GLM-4.6", "<tool_call>")),
        *((GEMMA, "<|tool_call>"), ("Mistral-Small-3.2-24B-Instruct-2506", "[TOOL_CALLS]")),
        *(("LFM2.5-8B-A1B", "<|tool_call_start|>"), ("meta-llama-Llama-3.1-8B-Instruct", '{"name": "weather"}')),
    ],
)
def test_a_call_that_is_mentioned_or_quoted_is_text(name, mark):
    call = model_for(name).template.tool_support.formats[0].write([OSLO])
    for text in (quotation.format(mark=mark, call=call) for quotation in QUOTATIONS):
        assert said(name, text, tools=TOOLS) == Said(text)


@pytest.mark.parametrize(
    "before", ["```\ncode\n```", "Run `ls`.", "```sh\nls```", "A lone ` sign.", "Use <tool_call> so."]
)
def test_a_call_after_code_is_a_call(before):
    assert said(QWEN, f"{before}\n{JSON_CALL}", tools=TOOLS) == Said(before, calls=[OSLO])


def test_a_call_is_bound_before_its_head_can_go_wrong():
    for name, text in [
        (QWEN, "<tool_call>\nweather(city)"),
        (QWEN, f"Well. {JSON_CALL.replace('weather', 'wether')}"),
        (QWEN, '<think>\n<tool_call>\n{"name": "weather", "arguments": {}}\n</tool_call>'),
        (CODER, "<function=weather>\n</function>"),
        ("GLM-4.6", "Well.\n<tool_call>weather\n</tool_call>"),
    ]:
        assert model_for(name).bars(text, model_for(name).form(tools=TOOLS)), text


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"R\n{JSON_CALL}\n</think>", Said("", "R", [OSLO])),
        (f"R\n{JSON_CALL}\n</think>\n\nA", Said("A", "R", [OSLO])),
        (f"R\n{JSON_CALL}\nDone.", Said("", f"R\n{JSON_CALL}\nDone.", [OSLO])),
        (f"R {JSON_CALL} or not\n</think>\n\nA", Said("A", f"R {JSON_CALL} or not")),
        (f"R {JSON_CALL}\n</think>\n\n{JSON_CALL.replace('Oslo', 'Lima')}", Said("", f"R {JSON_CALL}", [LIMA])),
        (f"```\n{JSON_CALL}\n```", Said("", f"```\n{JSON_CALL}\n```")),
    ],
)
def test_a_call_inside_the_reasoning_counts_unless_the_model_thinks_better_of_it(text, expected):
    assert said(QWEN, f"<think>\n{text}", tools=TOOLS) == expected


def test_a_call_that_the_limit_cuts_off_inside_the_reasoning_is_reasoning():
    form = model_for(QWEN).form(tools=TOOLS)
    assert read([f"<think>R {JSON_CALL[:50]}".encode()], form, is_cut=True) == Said("", f"R {JSON_CALL[:50]}")


def test_tool_choice_none_leads_to_an_answer():
    for name, call in [
        (QWEN, JSON_CALL),
        (OSS, f"{ANALYSIS}R{NEXT}<|channel|>commentary to=functions.weather{ARGUMENTS}"),
    ]:
        assert model_for(name).bars(call, model_for(name).form(tools=TOOLS, tool_choice="none"))
    assert said(OSS, REPLIES[OSS], tools=TOOLS, tool_choice="none") == Said("A", "R")


@pytest.mark.parametrize(
    ("name", "written", "inline"),
    [
        (QWEN, "<think>\nR. S\n</think>\n\nA. B", "<think>\nR. S\n</think>\n\nA"),
        ("Qwen3.5-4B", "R. S\n</think>\n\nA. B", "<think>\nR. S\n</think>\n\nA"),
        (OSS, f"{ANALYSIS}R. S{NEXT}{FINAL}A. B", f"{ANALYSIS}R. S{NEXT}{FINAL}A"),
    ],
)
def test_stop_strings_apply_to_the_answer_alone(name, written, inline):
    text = ReplyText(Sampling(stop=[". ", "\n", "think"]), model_for(name).form())
    parts = [*(text.push(bytes([byte]), 0) for byte in written.encode()), text.finish(is_cut=False)]
    assert ["".join(part[field] for part in parts) for field in range(3)] == [inline, "A", "R. S"]
    assert text.stop_string == ". "


def test_the_marks_around_an_answer_without_reasoning_are_no_part_of_the_text():
    text = ReplyText(Sampling(), model_for(R7B).form())
    assert text.push(b"<|START_RESPONSE|>A<|END_RESPONSE|>", 0).text + text.finish(is_cut=False).text == "A"


@pytest.mark.parametrize("name", [R7B, "Apertus-8B-Instruct", "upstage-Solar-Open-100B"])
def test_reasoning_that_a_client_sends_back_in_the_content_is_taken_out(name):
    template, marks = model_for(name).template, model_for(name).template.marks
    inline = Message("assistant", marks.around("R") + marks.answer_opening + "A" + marks.answer_closing)
    texts = [template.render([QUESTION, m, QUESTION], ChatOptions()).text for m in (inline, Message("assistant", "A"))]
    assert texts[0] == texts[1]
