"""edgespec serve, through OpenAI's own client and through plain HTTP."""

import json
import math
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import openai
import psutil
import pytest
from helpers import check_refusal
from servers import check_error, metrics_of, raw_request, serving, wait_for_requests
from tiny_models import write_model

from edgespec.server.web.guards import Access
from edgespec.server.web.listening import listen

HELLO = [{"role": "user", "content": "Name three rivers."}]
ENDLESS = {"prompt": "hi", "max_tokens": 90_000, "logit_bias": dict.fromkeys("01234", -100)}


@pytest.fixture(scope="module")
def server(real):
    with serving(real("135m"), "-c", 1024) as process:
        yield process


@pytest.fixture(scope="module")
def tiny_server(tmp_path_factory):
    """With a draft model, for what needs no real text."""
    folder = tmp_path_factory.mktemp("models")
    target, draft = (write_model(folder / f"{seed}.gguf", seed=seed) for seed in range(2))
    with serving(target, "--draft", draft, "--ignore-eos", cold=True) as process:
        yield process


def chat(server, messages=HELLO, **options):
    return server.client.chat.completions.create(
        model="any", messages=messages, **{"temperature": 0, "max_tokens": 16} | options
    )


@pytest.mark.parametrize(
    ("options", "flags"),
    [
        ({}, ["--temp", 0]),
        (
            {"temperature": openai.NOT_GIVEN, "seed": 3, "stop": ["ow", "10"]},
            ["--seed", 3, "--stop", "ow", "--stop", 10],
        ),
        (
            {"presence_penalty": 2, "frequency_penalty": 1},
            ["--temp", 0, "--presence-penalty", 2, "--frequency-penalty", 1],
        ),
    ],
)
def test_chat_gives_the_text_of_run_streamed_and_not(server, cli, real, kernels, options, flags):
    expected = json.loads(
        cli("run", real("135m"), "-p", HELLO[0]["content"], "-n", 16, "--spec", "off", *flags, "--json").stdout
    )
    whole = chat(server, **options)
    openai.types.chat.ChatCompletion.model_validate(whole.to_dict())
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (
        expected["text"],
        expected["finish_reason"],
    )
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (
        expected["prompt_tokens"],
        len(expected["tokens"]),
    )

    parts = [{"role": "user", "content": [{"type": "text", "text": HELLO[0]["content"]}]}]
    *chunks, last = chat(server, parts, stream=True, stream_options={"include_usage": True}, **options)
    assert all(openai.types.chat.ChatCompletionChunk.model_validate(chunk.to_dict()).id == last.id for chunk in chunks)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected["text"] and len(chunks) > 3
    assert (chunks[0].choices[0].delta.role, chunks[-1].choices[0].finish_reason) == (
        "assistant",
        expected["finish_reason"],
    )
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)


def test_completions_models_and_health(server, real):
    (model,) = server.client.models.list()
    assert model.id == real("135m").name == server.client.models.retrieve(model.id).id
    assert server.http.get("/health").json()["status"] == "ok"
    request = {"model": model.id, "prompt": "1, 2, 3,", "temperature": 0, "logprobs": 2}
    whole = openai.types.Completion.model_validate(server.client.completions.create(**request).to_dict())
    (choice,), logprobs = whole.choices, whole.choices[0].logprobs
    assert choice.text.startswith(" 4, 5, 6") and (whole.usage.completion_tokens, choice.finish_reason) == (
        16,
        "length",
    )
    assert [
        choice.text[at : at + len(token)] for at, token in zip(logprobs.text_offset, logprobs.tokens, strict=True)
    ] == logprobs.tokens
    assert [max(top.values()) for top in logprobs.top_logprobs] == logprobs.token_logprobs
    assert (
        "".join(chunk.choices[0].text for chunk in server.client.completions.create(**request, stream=True))
        == choice.text
    )


@pytest.mark.parametrize("n", [3, 11])
def test_n_choices_have_the_texts_of_consecutive_seeds_and_read_their_prompt_once(tiny_server, kernels, n):
    server = tiny_server
    messages, options = (
        [{"role": "user", "content": f"Invent {n} names for a cat."}],
        {"temperature": 1, "max_tokens": 8},
    )
    before = metrics_of(server)
    whole = chat(server, messages, n=n, seed=5, **options)
    read = {name: value - before[name] for name, value in metrics_of(server).items()}
    assert read["prompt_tokens_total"] - read["prefix_cache_hit_tokens_total"] < whole.usage.prompt_tokens + n
    alone = [chat(server, messages, seed=5 + index, **options) for index in range(n)]
    texts = [reply.choices[0].message.content for reply in alone]
    assert [(choice.index, choice.message.content) for choice in whole.choices] == list(enumerate(texts))
    assert len(set(texts)) > 1 and whole.usage.prompt_tokens == alone[0].usage.prompt_tokens
    assert whole.usage.completion_tokens == sum(reply.usage.completion_tokens for reply in alone)
    streamed, ends = [""] * n, []
    for chunk in chat(server, messages, n=n, seed=5, stream=True, **options):
        streamed[chunk.choices[0].index] += chunk.choices[0].delta.content or ""
        ends += [chunk.choices[0].index] * bool(chunk.choices[0].finish_reason)
    assert streamed == texts and sorted(ends) == list(range(n))


def test_several_prompts_in_one_text_completion(server):
    prompts = ["1, 2, 3,", "a, b, c,"]
    reply = server.client.completions.create(model="any", prompt=prompts, n=2, temperature=0, max_tokens=2, logprobs=0)
    assert [choice.text for choice in reply.choices] == [" 4", " 4", " d,", " d,"]
    assert {choice.logprobs.text_offset[0] for choice in reply.choices} == {0}


def test_logprobs_and_logit_bias(server, kernels):
    choice = chat(server, logprobs=True, top_logprobs=3).choices[0]
    entries = choice.logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == choice.message.content
    assert all(
        e.token == e.top_logprobs[0].token and sum(math.exp(t.logprob) for t in e.top_logprobs) <= 1 for e in entries
    )
    streamed = chat(server, logprobs=True, top_logprobs=3, stream=True)
    assert [entry for chunk in streamed for entry in chunk.choices[0].logprobs.content] == entries
    assert chat(server, logit_bias={"49": 100}, max_tokens=3).choices[0].message.content == "AAA"


def test_response_format(server):
    schema = {
        "type": "object",
        "properties": {"river": {"enum": ["Nile", "Volga"]}},
        "required": ["river"],
        "additionalProperties": False,
    }
    strict = chat(server, response_format={"type": "json_schema", "json_schema": {"name": "r", "schema": schema}})
    assert json.loads(strict.choices[0].message.content)["river"] in ("Nile", "Volga")
    assert chat(server, response_format={"type": "json_object"}).choices[0].message.content.startswith("{")


def test_a_prediction_is_counted_and_changes_nothing(server, kernels):
    without = chat(server)
    for text, is_good in ((without.choices[0].message.content + " Zebras", True), ("Zebras juggle kumquats", False)):
        reply = chat(server, prediction={"type": "content", "content": text})
        details = reply.usage.completion_tokens_details
        assert reply.choices == without.choices
        assert (details.accepted_prediction_tokens > 3 * details.rejected_prediction_tokens) == is_good
        assert details.accepted_prediction_tokens + details.rejected_prediction_tokens > 5


def test_conversations_in_turn_read_only_what_is_new(server):
    chats = [[{"role": "user", "content": f"Remember the word {word}. " * 8}] for word in ("apple", "stone", "cloud")]
    for turn in range(2):
        for messages in chats:
            reply = chat(server, messages, max_tokens=8)
            read = reply.usage.prompt_tokens - reply.usage.prompt_tokens_details.cached_tokens
            assert read < 20 if turn else read > 40
            messages += [reply.choices[0].message.to_dict(), {"role": "user", "content": "Which?"}]


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"tools": [{"type": "function", "function": {"name": "a b"}}]}, "tools[0].function.name"),
        ({"n": 0}, "n: "),
        ({"n": 129}, "128"),
        ({"stop": list("abcdefghijklmnopq")}, "the limit is 16"),
        ({"mirostat": 2}, "mirostat"),
        ({"temperature": 3}, "temperature"),
        ({"temperature": "hot"}, "temperature"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"stop": [5]}, "stop"),
        ({"logit_bias": {"49152": 1}}, "logit_bias"),
        ({"logit_bias": {"5": "a"}}, "logit_bias"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "tool", "content": "x"}]}, "tool_call_id"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a.png"}}]}]},
            "image_url",
        ),
        ({"messages": [{"role": "user", "content": "word " * 2000}]}, "no room"),
        ({"response_format": {"type": "json_schema"}}, "response_format"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "colour"}}}}, "colour"),
        ({"grammar": "root ::= missing"}, "missing"),
        ({"prediction": {"type": "content", "content": 5}}, "prediction"),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_what_cannot_be_honoured_gets_a_400_that_names_it(server, fields, words, stream):
    check_error(
        server.http.post("/v1/chat/completions", json={"messages": HELLO, "stream": stream} | fields), 400, words
    )


def test_other_bad_requests(server):
    post = server.http.post
    for body in (
        b"",
        b"{oops",
        b"[]",
        b"\xff\xfe",
        b"[" * 100_000,
        b'{"prompt": [99999]}',
        b'{"prompt": ["a", 5.5]}',
        b'{"prompt": ["a", "b"], "n": 65}',
    ):
        check_error(post("/v1/completions", content=body), 400)
    check_error(post("/v1/completions", content=b" " * (5 << 20)), 413, "4 MiB")
    check_error(post("/v1/completions", content=iter([b" " * (1 << 20)] * 5)), 413, "4 MiB")
    check_error(post("/v1/images/generations", json={}), 404, "/v1/chat/completions")
    check_error(post("/v1/embeddings", json={"input": "hi"}), 400, "generates text", "needs an embedding model")
    check_error(post("/v2/rerank", json={}), 400, "generates text", "needs a reranker")
    check_error(server.http.get("/v1/completions"), 405)
    harmless = {"prompt": "hi", "max_tokens": 1, "n": 1, "tools": [], "user": "u", "suffix": None, "seed": -1}
    assert post("/v1/completions", json=harmless).status_code == 200


def test_a_request_cannot_choose_another_model(server, tiny, real):
    for name in (str(tiny()), "smollm2:1.7b"):
        assert server.client.completions.create(model=name, prompt="hi", max_tokens=1).model == real("135m").name
    check_error(server.http.get("/v1/models/smollm2:1.7b"), 404)


def test_foreign_hosts_and_web_pages_are_refused_by_default(server):
    check_error(server.http.get("/v1/models", headers={"Host": "elsewhere.example"}), 403, "--allow-host")
    for method in ("POST", "OPTIONS"):
        response = server.http.request(method, "/v1/completions", headers={"Origin": "https://page.example"})
        check_error(response, 403, "--allow-origin")
        assert "access-control-allow-origin" not in response.headers
    own = ["localhost:8080", "127.0.0.1", "[::1]:80"]
    hosts = [*own, "192.0.2.1:8080", "localhost.example", "[", ""]
    assert list(filter(Access().knows_host, hosts)) == own
    assert list(filter(Access(beyond_loopback=True).knows_host, hosts)) == hosts[:4]
    assert all(Access(hosts=(name,)).knows_host("Box:8080") for name in ("box", "box:8080"))


def test_connections_send_small_writes_at_once():
    with (
        listen("127.0.0.1", 0) as listener,
        socket.create_connection(listener.getsockname()),
        listener.accept()[0] as one,
    ):
        assert one.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)


def test_a_key_and_allowed_names(tiny):
    flags = "--api-key", "open sesame", "--allow-host", "box.example", "--allow-origin", "https://page.example/"
    with serving(tiny(), *flags) as server:
        assert server.http.get("/health").status_code == 200
        with pytest.raises(openai.AuthenticationError):
            server.client.models.list()
        check_error(server.http.post("/v1/completions", json={"prompt": "hi"}), 401)
        headers = {"Origin": "https://page.example", "Host": "box.example"}
        asked = server.http.options("/v1/completions", headers=headers | {"Access-Control-Request-Method": "POST"})
        answered = server.http.get("/v1/models", headers=headers | {"Authorization": "Bearer open sesame"})
        for response in (asked, answered):
            assert (response.status_code, response.headers["access-control-allow-origin"]) == (
                200,
                "https://page.example",
            )


def test_listening_beyond_loopback_warns_and_a_port_in_use_is_refused(cli, server):
    for flags, warns in (((), True), (("--api-key", "k"), False)):
        done = cli("serve", "absent.gguf", "--host", "0.0.0.0", "--port", 0, *flags)
        assert ("no --api-key" in done.stderr) == warns
    check_refusal(cli("serve", "absent.gguf", "--port", httpx.URL(server.url).port), 1, "Cannot listen")
    check_refusal(cli("serve", "absent.gguf", "--api-key", ""), 2, "--api-key")


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_answers_429_and_hanging_up_frees_both_the_queue_and_the_model(tiny, stream):
    short = {"prompt": "hi", "max_tokens": 1}
    with serving(tiny(layers=8), "-c", 100_000, "--max-queue", 1, "--parallel", 1) as server:
        with raw_request(server, ENDLESS | {"stream": stream}):
            wait_for_requests(server, 1)
            with raw_request(server, ENDLESS):
                wait_for_requests(server, 2)
                check_error(server.http.post("/v1/completions", json=short), 429)
            wait_for_requests(server, 1)
        assert server.http.post("/v1/completions", json=short).status_code == 200


def test_stopping_the_server_ends_open_requests(tiny):
    with ExitStack() as stack:
        with serving(tiny(layers=8), "-c", 100_000) as server:
            connection = stack.enter_context(raw_request(server, ENDLESS))
            wait_for_requests(server, 1)
        assert connection.recv(100).startswith(b"HTTP/1.1 503")


def test_200_requests_from_8_clients_a_quarter_of_which_hang_up(tiny_server, kernels):
    def request(number):
        start = 100 + 20 * (number % 25)
        return {"prompt": "".join(f"{n}, " for n in range(start, start + 2)), "max_tokens": 8, "temperature": 0}

    def client(first):
        texts = {}
        for number in range(first, 200, 8):
            if first < 2:
                with raw_request(server, request(number) | {"max_tokens": 900, "stream": bool(first)}) as connection:
                    connection.recv(1) if first else time.sleep(0.05)
            elif number % 2:
                chunks = server.client.completions.create(model="any", stream=True, **request(number))
                texts[number] = "".join(chunk.choices[0].text for chunk in chunks)
            else:
                texts[number] = server.client.completions.create(model="any", **request(number)).choices[0].text
        return texts

    server = tiny_server
    with ThreadPoolExecutor(8) as pool:
        expected = [
            server.http.post("/v1/completions", json=request(n)).json()["choices"][0]["text"] for n in range(25)
        ]
        before = psutil.Process(server.pid).memory_info().rss
        texts = {number: text for part in pool.map(client, range(8)) for number, text in part.items()}
        wait_for_requests(server, 0)
        assert len(set(expected)) > 12 and texts == {n: expected[n % 25] for n in range(200) if n % 8 >= 2}
        assert psutil.Process(server.pid).memory_info().rss - before < 20 << 20
