"""Ollama's routes that generate, through its official client, on a server of one model."""

import json
from contextlib import contextmanager

import ollama
import pytest
from helpers import OpenEngine
from ollama_record import check_as_recorded
from pictures import file_of, in_base64, quarters
from scripted import ASK, MARKS, TEMPLATE, THOUGHT, TOOL, Scripted, call, serving_in_process, streamed_and_not
from servers import DIRECT
from tiny_models import CONTROLS, TOKENS, write_model
from tiny_vision import write_pair

from edgespec import Image, Message
from edgespec.errors import SetupError
from edgespec.server.apis.arrival import LOADING_HEADER
from scripts.check.ollama_replies import GENERATING

FIM = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"]
TEXT, CONTEXT = "It rains in Tromsø today.", 1024


@contextmanager
def with_client(engine, **settings):
    with serving_in_process(engine, **settings) as server, ollama.Client(server.url, **DIRECT) as server.ollama:
        yield server


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    path, marks = tmp_path_factory.mktemp("model") / "coder.gguf", [*MARKS, *FIM]
    write_model(path, tokens=[*TOKENS, *marks], controls=[*CONTROLS, *marks], template=TEMPLATE, context=CONTEXT)
    with Scripted(path) as engine, with_client(engine) as server:
        yield server


@pytest.fixture
def server(running):
    running.engine.turns = [THOUGHT + TEXT]
    return running


def chat(server, is_streamed=False, **request):
    """A stream's pieces are joined in its last."""
    answer = server.ollama.chat(**{"model": "mine:7b", "messages": ASK, "stream": is_streamed} | request)
    *earlier, last = pieces = list(answer) if is_streamed else [answer]
    assert last.done and not any(piece.done for piece in earlier) and {piece.model for piece in pieces} == {"mine:7b"}
    last.message = ollama.Message(
        role="assistant",
        content="".join(piece.message.content for piece in pieces),
        thinking="".join(piece.message.thinking or "" for piece in pieces),
        tool_calls=[one for piece in pieces for one in piece.message.tool_calls or ()],
    )
    last.logprobs = [entry for piece in pieces for entry in piece.logprobs or ()]
    return last


def post(server, route, **body):
    return server.http.post(f"/api/{route}", json={"stream": False} | body)


def check_refused(response, status, *words):
    assert response.status_code == status and list(response.json()) == ["error"], response.text
    assert all(word in response.json()["error"] for word in words), response.text


def was_told(server, words):
    return any(words in notice for notice in server.engine.notices)


@streamed_and_not
@pytest.mark.parametrize("name", GENERATING)
def test_a_reply_has_ollamas_fields_and_types(server, name, is_streamed):
    route, body = GENERATING[name]
    server.engine.turns = [call('{"city": "Oslo"}') if "tools" in body else THOUGHT * body["think"] + TEXT]
    response = server.http.post(route, json=body if is_streamed else body | {"stream": False})
    check_as_recorded(name + ", streamed" * is_streamed, response)


@streamed_and_not
def test_thinking_is_apart_and_can_be_switched_off(server, is_streamed):
    reply = chat(server, is_streamed)
    assert (reply.message.thinking, reply.message.content, reply.done_reason) == ("I need a tool.", TEXT, "stop")
    usage = server.openai.chat.completions.create(model="m", messages=ASK).usage
    assert (reply.prompt_eval_count, reply.eval_count) == (usage.prompt_tokens, usage.completion_tokens)
    assert reply.total_duration > reply.prompt_eval_duration + reply.eval_duration
    assert chat(server, is_streamed, think="high").message.thinking == "I need a tool."
    assert chat(server, is_streamed, think=False).message == reply.message.model_copy(update={"thinking": ""})


def test_the_time_that_the_router_waited_counts_as_loading(server):
    for header, seconds in (("2.5", 2.5), ("nan", 0), ("-1", 0)):
        response = server.http.post("/api/chat", json={"messages": ASK}, headers={LOADING_HEADER: header})
        last = json.loads(response.text.splitlines()[-1])
        assert last["total_duration"] > last["load_duration"] == pytest.approx(seconds * 1e9, abs=1)


@streamed_and_not
def test_calls_have_objects_and_results_are_matched_by_name(server, is_streamed):
    def clock(zone: str | int) -> str:
        """The time."""

    server.engine.turns = [f"{call()}\n" + call('{"zone": 2}', "clock"), TEXT]
    first = chat(server, is_streamed, tools=[TOOL, clock])
    calls = [(one.function.name, one.function.arguments) for one in first.message.tool_calls]
    assert calls == [("weather", {"city": "Oslo", "days": 2}), ("clock", {"zone": 2})] and first.done_reason == "stop"
    results = [{"role": "tool", "content": "noon", "tool_name": "clock"}, {"role": "tool", "content": "wet"}]
    seen = []
    with pytest.MonkeyPatch.context() as patch:
        submit = server.engine.core.submit
        patch.setattr(server.engine.core, "submit", lambda one: (seen.append(one.prompt.messages), submit(one))[1])
        assert chat(server, messages=[*ASK, first.message, *results], tools=[TOOL, clock]).message.content == TEXT
    assert {(one.name, one.content) for one in seen[0] if one.role == "tool"} == {("clock", "noon"), ("weather", "wet")}


def test_a_result_without_its_call_is_read_too(server):
    chat(server, messages=[*ASK, {"role": "assistant"}, {"role": "Tool", "content": "wet", "tool_name": "weather"}])
    assert "user\nThe tool weather returned:\nwet" in server.engine.prompts[-1] and was_told(server, "follows no call")


def test_a_last_message_of_the_assistant_is_continued(server):
    server.engine.turns = ["Yes. " + TEXT]
    assert chat(server, messages=[*ASK, {"role": "assistant", "content": "Yes."}]).message.content == f" {TEXT}"


@streamed_and_not
def test_options_formats_and_logprobs_are_honoured(server, is_streamed):
    server.engine.turns = [TEXT]
    assert chat(server, is_streamed, options={"stop": [*"0123456789ABCDEFGH", " in"]}).message.content == "It rains"
    short = chat(server, is_streamed, options={"num_predict": 3, "temperature": 3}, logprobs=True, top_logprobs=2)
    assert (short.eval_count, short.done_reason) == (3, "length")
    assert [len(entry.top_logprobs) for entry in short.logprobs] == [2] * 3
    assert "".join(entry.token for entry in short.logprobs) == short.message.content
    assert chat(server, is_streamed, options={"num_predict": 0}).message.content == TEXT
    assert chat(server, is_streamed, format="json", options={"num_predict": 4}).message.content.lstrip()[0] == "{"
    assert json.loads(chat(server, is_streamed, format={"enum": ["wet"]}).message.content) == "wet"


def test_null_options_say_nothing_and_unknown_ones_are_told_of(server):
    options = dict.fromkeys(ollama.Options.model_fields) | {"num_ctx": 2048.0, "mirostat": 0, "num_gpu": 1}
    nulls = dict.fromkeys(("format", "tools", "think", "keep_alive", "logprobs"))
    assert post(server, "chat", messages=ASK, options=options, **nulls).json()["message"]["content"] == TEXT
    assert not was_told(server, "passed over")
    assert post(server, "chat", messages=ASK, options={"temprature": 1, "mirostat": 2}).status_code == 200
    assert was_told(server, "Did it mean temperature?") and was_told(server, "'mirostat', which is passed over")


@pytest.mark.parametrize(
    ("route", "body", "words"),
    [
        ("chat", {"messages": [{"role": "oracle", "content": "Hi"}]}, "messages[0]"),
        ("chat", {"messages": [3]}, "messages[0]"),
        ("chat", {"messages": "Hi"}, "messages"),
        ("chat", {"messages": ASK, "options": {"top_p": 2}}, "top_p"),
        ("chat", {"messages": ASK, "options": 3}, "options"),
        ("chat", {"messages": ASK, "format": "yaml"}, "format"),
        ("chat", {"messages": ASK, "keep_alive": "soon"}, "keep_alive"),
        ("chat", {"messages": [{"role": "user", "images": ["/tmp/cat.png"]}]}, "neither fetches nor opens"),
        ("chat", {"keep_alive": 0}, "stays until the server ends"),
        ("generate", {"prompt": "Hi", "images": ["no image"]}, "`images[0]`"),
        ("generate", {"prompt": "Hi", "raw": True, "context": [5]}, "raw and context"),
        ("generate", {"prompt": "Hi", "context": [10**6]}, "token id"),
        ("generate", {"prompt": "Hi", "tools": [TOOL]}, "/api/chat"),
        ("generate", {"prompt": "Hi", "template": "{{ range .Messages }}{{ end }}"}, "set raw"),
        ("generate", {"prompt": "Hi", "template": "{{ if .Prompt }}"}, "template cannot be used"),
        ("generate", {"prompt": "x" * CONTEXT}, "no room"),
        ("embed", {"input": "Hi"}, "/api/chat"),
    ],
)
def test_bad_requests_are_refused_in_ollamas_form(server, route, body, words):
    check_refused(server.http.post(f"/api/{route}", json=body), 400, words)


def test_a_failure_in_a_stream_is_its_last_line(server, monkeypatch):
    def fail(*_):
        raise SetupError("The disk has gone.")

    monkeypatch.setattr(server.engine.models.target, "run", fail)
    with pytest.raises(ollama.ResponseError, match="The disk has gone"):
        chat(server, is_streamed=True)


def test_generate_makes_each_kind_of_prompt(server):
    def prompt_of(**request):
        server.ollama.generate("m", "Hi", options={"num_predict": 1}, **request)
        return server.engine.prompts[-1].removeprefix("<s>")

    turn = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    assert prompt_of() == turn and prompt_of(raw=True, think=False) == "Hi"
    assert prompt_of(system="Be brief.") == f"<|im_start|>system\nBe brief.<|im_end|>\n{turn}"
    assert prompt_of(suffix="there").replace(" ", "") == "<|fim_prefix|>Hi<|fim_suffix|>there<|fim_middle|>"
    template = "{{ if .System }}[{{ .System }}] {{ end }}Q: {{ .Prompt }} A:{{ .Response }}."
    assert (prompt_of(template=template), prompt_of(template=template, system="S")) == ("Q: Hi A:", "[S] Q: Hi A:")


def test_a_model_without_a_template_continues_the_prompt(tiny):
    with Scripted(tiny(template=None)) as engine, with_client(engine) as server:
        server.ollama.generate("m", "Once", options={"num_predict": 1})
        assert engine.prompts == ["<s>Once"] and server.ollama.show("m").capabilities == ["completion"]


def test_a_context_goes_on_as_the_conversation_would(server):
    server.engine.turns = ["One.", "Two."]
    first = server.ollama.generate("m", "Count", system="Be brief.")
    second = server.ollama.generate("m", "More", system="Be brief.", context=first.context)
    assert (first.response, second.response) == ("One.", "Two.") and second.context[
        : len(first.context)
    ] == first.context
    said = zip(("system", "user", "assistant", "user"), ("Be brief.", "Count", "One.", "More"), strict=True)
    chat(server, messages=[{"role": role, "content": content} for role, content in said])
    assert server.engine.prompts[-1] == server.engine.prompts[-2]
    server.ollama.generate("m", "More", system="Shout.", context=first.context)
    assert "user\nShout.\n\nMore" in server.engine.prompts[-1]
    long = post(server, "generate", prompt="More", context=second.context * 20).json()
    assert CONTEXT / 2 < long["prompt_eval_count"] < CONTEXT and long["response"] == "Two."
    check_refused(post(server, "generate", prompt="More", context=second.context * 20, truncate=False), 400, "no room")


def turns(count):
    pairs = ((("user", f"Question {n}?"), ("assistant", f"Answer {n}.")) for n in range(count))
    said = [("system", "Be brief."), *(one for pair in pairs for one in pair), ("user", "And now?")]
    return [{"role": role, "content": content} for role, content in said]


def test_the_oldest_turns_give_way_and_the_rest_stays_in_the_cache(server):
    server.engine.turns, starts = [TEXT], []
    for count in range(60, 90):
        size = chat(server, messages=turns(count), options={"num_predict": 1}).prompt_eval_count
        assert CONTEXT / 2 < size <= CONTEXT * 3 / 4
        _, system, oldest, *_, answer, question, _ = server.engine.prompts[-1].split("<|im_start|>")
        assert "Be brief." in system and f"Answer {count - 1}." in answer and "And now?" in question
        starts.append(oldest)
    assert all(start.startswith("user\nQuestion") for start in starts) and len(set(starts)) < len(starts) / 2
    assert was_told(server, "oldest turns")
    check_refused(post(server, "chat", messages=turns(60), truncate=False), 400, "no room")


def test_an_agents_oldest_calls_give_way_and_its_task_stays(server):
    def step(number):
        made = {"function": {"name": "weather", "arguments": {"days": number}}}
        return [{"role": "assistant", "tool_calls": [made]}, {"role": "tool", "content": f"Day {number} is wet."}]

    chat(server, messages=[*ASK, *(one for number in range(30) for one in step(number))])
    prompt = server.engine.prompts[-1]
    assert "Weather?" in prompt and "Day 29" in prompt and "Day 0" not in prompt
    assert prompt.count("<tool_call>") == prompt.count("is wet")


def test_turns_also_give_way_to_a_reply_that_fills_the_context(server):
    request = {"messages": turns(18), "options": {"num_predict": 300, "ignore_eos": True}}
    cut = post(server, "chat", shift=False, **request).json()
    assert cut["prompt_eval_count"] + cut["eval_count"] == CONTEXT and cut["eval_count"] < 300
    assert post(server, "chat", **request).json()["eval_count"] == 300


def test_images_reach_the_model_and_may_be_large(tmp_path):
    model, projector = write_pair(tmp_path, "qwen3vl", template=TEMPLATE)
    photo, options, prompts = file_of(quarters((96, 64))), {"num_predict": 2}, []
    with OpenEngine(model, mmproj=projector) as engine, with_client(engine) as server:
        submit = engine.core.submit
        engine.core.submit = lambda request: (prompts.append(request.prompt), submit(request))[1]
        padded = photo + bytes(5 << 20)  # more than a body of text may have
        chat(server, messages=[{"role": "user", "content": "What?", "images": [padded]}], options=options)
        first = server.ollama.generate("m", "What?", images=[padded], options=options)
        assert prompts[0].messages == prompts[1].messages == (Message("user", "What?", images=(Image(padded),)),)
        assert min(first.context) >= 0
        post(server, "generate", prompt="And this?", images=[in_base64(photo)], context=first.context, options=options)
        (placed,) = prompts[2].media
        assert placed.image == Image(photo) and prompts[2].tokens[: len(first.context)] == tuple(first.context)
        shown = post(server, "show", model="m").json()
        assert "vision" in shown["capabilities"] and shown["projector_info"]["general.architecture"] == "clip"


def test_one_model_is_listed_shown_and_loaded_under_any_name(server):
    (listed,), (loaded,) = server.ollama.list().models, server.ollama.ps().models
    assert (listed.model, listed.digest) == ("scripted:latest", loaded.digest) and loaded.context_length == CONTEXT
    shown = server.ollama.show("llama3.2")
    assert shown.capabilities == ["completion", "tools", "insert", "thinking"]
    assert ".Suffix" in shown.template and shown.template.endswith(TEMPLATE)
    assert shown.parameters.split()[:2] == ["num_ctx", str(CONTEXT)]
    assert server.ollama.generate("llama3.2").done_reason == "load"
    assert server.ollama.pull("scripted:latest").status == "success"


@pytest.mark.parametrize("route", ["POST create", "POST push", "POST copy", "DELETE delete", "POST blobs/sha256:0"])
def test_what_is_not_offered_says_what_to_do(server, route):
    method, path = route.split()
    check_refused(server.http.request(method, f"/api/{path}", json={"model": "m"}), 501, "This server does not")
