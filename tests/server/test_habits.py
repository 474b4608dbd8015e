"""Requests as the clients of llama-server and Ollama send them, and llama-server's own routes."""

import json

import pytest
from scripted import Scripted, serving_in_process
from servers import check_error
from tiny_models import CONTROLS, TOKENS, write_model

ASK = [{"role": "user", "content": "Hi"}]
FIM = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|file_sep|>"]
TEXT = "1. Mango, 2. Pear."


@pytest.fixture
def server(scripted_server):
    scripted_server.engine.turns = [TEXT]
    return scripted_server


def said(server, route="/v1/chat/completions", **body):
    response = server.http.post(route, json={"messages": ASK} | body)
    assert response.is_success, response.text
    return response.json()["choices"][0]["message"]["content"]


def complete(server, **body):
    response = server.http.post("/completion", json={"prompt": "<|im_start|>assistant\n"} | body)
    assert response.is_success, response.text
    return response.json()


def test_the_assistants_last_message_is_continued(server):
    begun = [*ASK, {"role": "assistant", "content": "1. Mango, 2."}]
    assert said(server, messages=begun) == " Pear."
    assert said(server, messages=begun, continue_final_message=False) == TEXT


def test_names_reasoning_and_empty_content_reach_the_template(server):
    earlier = [{"role": "assistant", "content": None, "reasoning_content": "Hm"}, ASK[0] | {"name": "Kari"}]
    said(server, messages=ASK + earlier)
    assert "<think>\nHm\n</think>\n\n<|im_end|>\n<|im_start|>user Kari\nHi" in server.engine.prompts[-1]


@pytest.mark.parametrize(
    "fields",
    [
        {"max_tokens": -1, "top_k": -1, "n_predict": -1, "repeat_last_n": 64, "grammar": "", "stop": []},
        {"cache_prompt": True, "keep_alive": "5m", "id_slot": -1, "speculative.n_max": 4, "timings_per_token": False},
        {"typical_p": 1.0, "mirostat": 0, "mirostat_tau": 5, "dry_multiplier": 0, "dry_base": 1.75, "lora": []},
        {"options": {"num_ctx": 2048, "num_predict": -1, "top_k": 3}, "format": ""},
        {"samplers": ["penalties", "dry", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"]},
    ],
)
def test_a_field_at_its_idle_value_changes_nothing(server, fields):
    assert said(server, **fields) == TEXT


@pytest.mark.parametrize(
    "fields",
    [{"mirostat": 2}, {"options": {"tfs_z": 0.5}}, {"samplers": ["temperature", "top_k"]}, {"lora": [{"id": 0}]}],
)
def test_what_would_change_the_answer_and_cannot_be_honoured_is_refused(server, fields):
    check_error(
        server.http.post("/v1/chat/completions", json={"messages": ASK} | fields), 400, *fields.get("options", fields)
    )


def test_their_names_for_settings_are_honoured(server):
    assert said(server, n_predict=4) == said(server, options={"num_predict": 4}) == said(server, max_tokens=4) != TEXT
    schema = {"const": {"a": 1}}
    for fields in (
        {"json_schema": schema},
        {"format": schema},
        {"response_format": {"type": "json_object", "schema": schema}},
    ):
        assert json.loads(said(server, **fields)) == {"a": 1}
    one = TOKENS.index("<0x31>")
    for bias in ([[one, False]], {str(one): False}, [["1", -100]]):
        assert not said(server, logit_bias=bias, max_tokens=2).startswith("1")
    assert (
        complete(server, ignore_eos=True, n_predict=40)["tokens_predicted"] == 40 > complete(server)["tokens_predicted"]
    )


def test_seed_minus_one_is_random(server):
    def texts(seed):
        request = {"prompt": "a", "seed": seed, "temperature": 2, "ignore_eos": True, "n_predict": 8}
        return len({complete(server, **request)["content"] for _ in range(3)})

    server.engine.turns = [""]
    assert (texts(1), texts(-1)) == (1, 3)


def test_a_control_token_can_be_a_stop_string(server):
    server.engine.turns = ["One<s>Two"]
    assert (said(server), said(server, stop=["<s>"])) == ("OneTwo", "One")


def test_routes_work_with_and_without_v1(server):
    assert said(server, "/chat/completions") == TEXT
    assert server.http.get("/models").json() == server.http.get("/v1/models").json()
    assert server.http.get("/v1/health").is_success
    request = {"prompt": "<|im_start|>assistant\n"}
    assert server.http.post("/completions", json=request).json()["content"] == TEXT
    assert TEXT.startswith(server.http.post("/completions", json=request | {"model": "m"}).json()["choices"][0]["text"])


def test_completion_has_llama_servers_shape(server):
    whole = complete(server, stop=["Pear"], return_tokens=True, n_probs=2)
    assert (whole["content"], whole["stop_type"], whole["stopping_word"]) == ("1. Mango, 2. ", "word", "Pear")
    assert [entry["id"] for entry in whole["completion_probabilities"]] == whole["tokens"]
    assert complete(server, response_fields=["content", "timings/prompt_n"]) == {"content": TEXT, "timings/prompt_n": 1}
    assert [result["index"] for result in complete(server, prompt=["a", [5, "b"]], n_predict=1)] == [0, 1]
    assert complete(server, n_predict=0)["content"] == ""
    lines = server.http.post("/completion", json={"prompt": "<|im_start|>assistant\n", "stream": True}).text
    events = [json.loads(line.removeprefix("data: ")) for line in lines.split("\n\n")[:-1]]
    assert "".join(event["content"] for event in events) == TEXT and events[-1]["stop_type"] == "eos"


def test_a_completion_of_code_ends_where_its_block_does_or_when_time_is_up(server):
    server.engine.turns = ["a\n    b\n  c\nd"]
    assert complete(server, n_indent=4)["content"] == "a\n    b\n  "
    assert complete(server, t_max_predict_ms=1e-6)["content"] == "a\n"


def test_tokens_templates_and_properties(server):
    def post(route, **body):
        return server.http.post(route, json=body).json()

    tokens = post("/tokenize", content="é<|im_end|>", add_special=True)["tokens"]
    assert (tokens[0], tokens[-1]) == (1, 4) and 4 not in post("/tokenize", content="<|im_end|>", parse_special=False)[
        "tokens"
    ]
    assert post("/detokenize", tokens=tokens[1:])["content"] == " é<|im_end|>"
    assert [one["piece"] for one in post("/tokenize", content="é", with_pieces=True)["tokens"]] == [" ", [0xC3], [0xA9]]
    assert post("/apply-template", messages=ASK)["prompt"] == "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    assert post("/apply-template", messages=ASK, add_generation_prompt=False)["prompt"].endswith("Hi<|im_end|>\n")
    counted = post("/v1/chat/completions/input_tokens", messages=ASK)["input_tokens"]
    assert counted == post("/v1/chat/completions", messages=ASK)["usage"]["prompt_tokens"]
    assert counted == server.openai.responses.input_tokens.count(input="Hi").input_tokens
    assert server.http.get("/props").json()["default_generation_settings"]["n_ctx"] == 4096
    check_error(server.http.post("/detokenize", json={"tokens": [10**6]}), 400, "token id")
    check_error(server.http.post("/tokenize", json={"content": {}}), 400, "content")
    check_error(server.http.post("/infill", json={"input_prefix": "", "input_suffix": ""}), 501, "filling in")


def test_infill_lays_out_the_files_and_keeps_what_is_near_the_cursor(tmp_path):
    path = write_model(tmp_path / "code.gguf", tokens=[*TOKENS, *FIM], controls=[*CONTROLS, *FIM], context=256)
    request = {"input_prefix": "before", "input_suffix": "<|fim_middle|>", "prompt": "line", "n_predict": 4}
    request |= {"input_extra": [{"filename": "a.py", "text": "other"}], "samplers": ["top_k", "top_p", "infill"]}
    with Scripted(path) as engine, serving_in_process(engine) as server:
        assert server.http.post("/infill", json=request).json()["truncated"] is False
        assert engine.prompts[-1].replace(" ", "") == (
            "<|file_sep|>a.py\nother<|file_sep|>filename\n<s><|fim_prefix|>beforeline<|fim_suffix|><|fim_middle|><|fim_middle|>"
        )
        assert engine.slot.tokens.count(len(TOKENS) + 2) == 1
        assert server.http.post("/infill", json=request | {"input_prefix": "a" * 999 + "z"}).json()["truncated"] is True
        assert "az" in engine.prompts[-1]
        check_error(server.http.post("/infill", json=request | {"input_extra": [{"text": 1}]}), 400, "input_extra[0]")
