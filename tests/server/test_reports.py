"""What a chat tells beside its text: llama-server's timings and progress, and where its tokens came from."""

import json

import pytest
from helpers import OpenEngine
from pictures import image_part, plain, text_part
from scripted import ASK, TEMPLATE, THOUGHT, Scripted, post, serving_in_process, write_agent
from servers import check_error
from tiny_models import TOKENS, WIDTH
from tiny_vision import write_pair

from edgespec import Speculation

TEXT = "It rains, it rains and it rains in Tromsø."
# As in llama-server's tools/server.
TIMINGS = {"cache_n", "draft_n", "draft_n_accepted"}
TIMINGS |= {f"{part}_{key}" for part in ("prompt", "predicted") for key in ("n", "ms", "per_token_ms", "per_second")}
PREDICTION = {"type": "content", "content": TEXT}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """With a fixed length, its guesses do not depend on timings."""
    path = write_agent(tmp_path_factory.mktemp("model") / "agent.gguf")
    with Scripted(path) as engine, serving_in_process(engine, speculation=Speculation(draft_length=4)) as running:
        engine.turns = [THOUGHT + TEXT]
        yield running


def events(server, **body):
    lines = post(server, stream=True, **body).text.splitlines()
    return [json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: {")]


def progress_in(streamed):
    return [event["prompt_progress"] for event in streamed if "prompt_progress" in event]


def test_timings_come_with_the_whole_reply_and_the_last_chunk(server):
    whole = post(server, prediction=PREDICTION).json()
    timings, usage = whole["timings"], whole["usage"]
    assert set(timings) == TIMINGS and timings["predicted_n"] == usage["completion_tokens"]
    assert timings["cache_n"] + timings["prompt_n"] == usage["prompt_tokens"]
    assert timings["draft_n"] >= timings["draft_n_accepted"] > 0
    assert timings["predicted_per_second"] * timings["predicted_per_token_ms"] == pytest.approx(1000)
    *pieces, last = events(server)
    assert last["timings"]["predicted_n"] == usage["completion_tokens"] and last["timings"]["cache_n"] > 0
    assert not any({"timings", "prompt_progress"} & set(piece) or "sources" in piece["choices"][0] for piece in pieces)
    assert set(events(server, stream_options={"include_usage": True})[-1]["timings"]) == TIMINGS
    assert all("timings" in event for event in events(server, timings_per_token=True)[1:])


def test_a_long_prompt_shows_its_progress_before_any_text(server):
    long = [{"role": "user", "content": "rain " * 600}]
    streamed = events(server, messages=long, return_progress=True)
    progress, total = progress_in(streamed), post(server, messages=long).json()["usage"]["prompt_tokens"]
    assert all(set(one) == {"total", "cache", "processed", "time_ms"} and one["total"] == total for one in progress)
    done = [one["processed"] for one in progress]
    assert len(done) > 3 and done == sorted(set(done)) and (done[0], done[-1]) == (progress[0]["cache"], total)
    assert progress_in(streamed[1 : 1 + len(progress)]) == progress
    (again,) = progress_in(events(server, messages=long, return_progress=True))
    assert again["processed"] == total and again["cache"] == total - 1
    with server.openai.chat.completions.stream(model="m", messages=ASK, extra_body={"return_progress": True}) as stream:
        assert stream.get_final_completion().choices[0].message.content == TEXT


def test_an_image_shows_its_progress_and_its_model_is_listed_as_seeing(tmp_path):
    model, projector = write_pair(tmp_path, "qwen3vl", template=TEMPLATE)
    asked = [{"role": "user", "content": [image_part(plain("red", (96, 64))), text_part("What?")]}]
    with OpenEngine(model, mmproj=projector) as engine, serving_in_process(engine) as server:
        first, *between, last = progress_in(events(server, messages=asked, return_progress=True, max_tokens=1))
        assert first["processed"] == 0 and between and last["processed"] == last["total"] < 100
        assert server.http.get("/v1/models").json()["data"][0]["architecture"]["input_modalities"] == ["text", "image"]


@pytest.mark.parametrize("reasoning_format", ["auto", "none"])
def test_each_piece_of_text_has_its_source(server, reasoning_format):
    *streamed, last = events(server, return_sources=True, prediction=PREDICTION, reasoning_format=reasoning_format)
    choices = [event["choices"][0] for event in streamed[1:]]
    for choice, key in ((choice, key) for choice in choices for key in ("content", "reasoning_content")):
        assert "".join(piece.get(key, "") for piece in choice["sources"]) == choice["delta"].get(key, "")
    pieces = [piece for choice in choices for piece in choice["sources"]]
    assert "".join(piece.get("content", "") for piece in pieces).endswith(TEXT)
    guessed = [piece for piece in pieces if piece["source"] not in ("plain", "bonus", "recovered")]
    assert 0 < len(guessed) <= last["timings"]["draft_n_accepted"] and len(guessed) < len(pieces)
    check_error(post(server, return_sources=True), 400, "stream")


def test_the_list_of_models_has_the_context_length(tiny):
    with OpenEngine(path := tiny(context=2048), context_size=512) as engine, serving_in_process(engine) as server:
        (listed,) = server.http.get("/v1/models").json()["data"]
        assert server.http.get("/v1/models/scripted").json() == listed
    meta = listed["meta"]
    assert (listed["context_length"], meta["n_ctx"], meta["n_ctx_train"]) == (512, 512, 2048)
    assert (meta["n_vocab"], meta["n_embd"], meta["size"]) == (len(TOKENS), WIDTH, path.stat().st_size)
    assert (listed["purpose"], listed["architecture"]["input_modalities"]) == ("generation", ["text"])
