"""/v1/completions scores its prompt, as evaluation harnesses ask it to."""

import itertools

import pytest
from servers import check_error, serving

TEXT = "The café in Paris is"


@pytest.fixture(scope="module")
def server(real):
    with serving(real("135m"), "--draft", "none", "--ctx-size", 2048) as process:
        yield process


def complete(server, **fields):
    return server.client.completions.create(**{"model": "-", "prompt": TEXT, "temperature": 0} | fields)


def test_echo_with_no_tokens_gives_the_prompt_and_its_scores(server):
    response = complete(server, echo=True, logprobs=2, max_tokens=0)
    (choice,), usage = response.choices, response.usage
    found = choice.logprobs
    assert (choice.text, choice.finish_reason, usage.completion_tokens) == (TEXT, "length", 0)
    assert "".join(found.tokens) == TEXT and len(found.token_logprobs) == usage.prompt_tokens
    assert found.text_offset == [0, *itertools.accumulate(map(len, found.tokens[:-1]))]
    assert found.token_logprobs[0] is None and found.top_logprobs[0] is None
    for token, logprob, top in list(zip(found.tokens, found.token_logprobs, found.top_logprobs, strict=True))[1:]:
        assert top[token] == logprob < 0 and len(top) in (2, 3)


def test_a_reply_scores_the_same_when_it_is_sent_back_as_ids(server):
    written = complete(server, echo=True, logprobs=1, max_tokens=5).choices[0]
    ids = server.http.post("/tokenize", json={"content": written.text}).json()["tokens"]
    again = complete(server, prompt=[ids, ids[:3]], echo=True, logprobs=1, max_tokens=0, n=2).choices
    assert written.text.startswith(TEXT) and [choice.text for choice in again[:2]] == [written.text] * 2
    assert again[1].logprobs.token_logprobs[1:] == pytest.approx(written.logprobs.token_logprobs[1:], abs=1e-6)
    assert again[1].logprobs.text_offset == written.logprobs.text_offset and len(again[3].logprobs.tokens) == 3


@pytest.mark.parametrize("fields", [{"max_tokens": 0}, {"max_tokens": 3}, {"logit_bias": {"2": 100}}])
def test_a_stream_has_what_the_whole_response_has(server, fields):
    whole = complete(server, echo=True, logprobs=1, **fields).choices[0]
    parts = [event.choices[0] for event in complete(server, echo=True, logprobs=1, stream=True, **fields)]
    assert "".join(part.text for part in parts) == whole.text
    for name, values in whole.logprobs:
        assert [value for part in parts for value in getattr(part.logprobs, name)] == values


def test_an_end_token_has_an_entry_since_harnesses_drop_the_last(server):
    response = complete(server, echo=True, logprobs=1, max_tokens=1, logit_bias={"2": 100})
    found = response.choices[0].logprobs
    assert len(found.tokens) == response.usage.prompt_tokens + 1 and found.tokens[-1] == "<|im_end|>"
    assert response.choices[0].text == TEXT


def test_prompt_logprobs_are_by_id_with_ranks(server):
    (choice,) = complete(server, max_tokens=0, extra_body={"prompt_logprobs": 1}).choices
    echoed = complete(server, echo=True, logprobs=0, max_tokens=0).choices[0].logprobs
    assert (choice.text, choice.logprobs, choice.prompt_logprobs[0]) == ("", None, None)
    for entries, token, logprob in list(zip(choice.prompt_logprobs, echoed.tokens, echoed.token_logprobs, strict=True))[
        1:
    ]:
        own, *others = entries.values()
        assert (own["decoded_token"], own["logprob"]) == (token, logprob)
        assert [other["rank"] for other in others] == [1] * (own["rank"] > 1)


def test_choices_read_their_question_once(server):
    question = "Which of these cities lies on the Seine, and has been a capital for a very long time? It is"
    prompts = [f"{question} {city}" for city in ("Paris", "Rome", "Oslo", "Bern")]
    usage = complete(server, prompt=prompts, echo=True, logprobs=1, max_tokens=1).usage
    assert usage.prompt_tokens_details.cached_tokens >= 3 * (usage.prompt_tokens // 4 - 3)


def test_echo_alone_scores_nothing(server):
    (choice,) = complete(server, echo=True, max_tokens=2).choices
    assert choice.text == TEXT + complete(server, max_tokens=2).choices[0].text and choice.logprobs is None


@pytest.mark.parametrize(
    ("route", "fields", "word"),
    [
        ("/v1/completions", {"echo": True, "suffix": "x"}, "suffix"),
        ("/v1/completions", {"prompt_logprobs": 21}, "prompt_logprobs"),
        ("/v1/completions", {"prompt_logprobs": 20, "prompt": [[5] * 1000] * 50}, "1,000,000"),
        ("/completion", {"echo": True}, "/v1/completions"),
        ("/completion", {"prompt_logprobs": 0}, "/v1/completions"),
    ],
)
def test_what_cannot_be_scored_is_refused(server, route, fields, word):
    check_error(server.http.post(route, json={"prompt": TEXT} | fields), 400, word)


def test_offsets_pass_over_the_start_token_and_the_spaces_that_sentencepiece_adds(tiny):
    cases = {
        "a<|im_end|>b<|im_end|>c d": [0, 0, 1, 11, 12, 22, 23],
        "<s>ab": [0, 3, 4],
        " a é": [0, 0, 0, 2, 3, 4],
        "a▁b": [0, 0, 1],
    }
    with serving(tiny(), "--draft", "none") as server:
        choices = complete(server, prompt=list(cases), echo=True, logprobs=0, max_tokens=0).choices
    assert [choice.logprobs.text_offset for choice in choices] == list(cases.values())
