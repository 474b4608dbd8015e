"""Requests as the clients of llama-server and Ollama send them, and llama-server's own routes."""

import json

import pytest
from scripted import TEMPLATE, Scripted, serving_in_process, write_agent
from servers import check_error
from tiny_models import CONTROLS, TOKENS, write_model

from edgespec import Sampling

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
        {"ttl": 300, "chat_id": "a", "session_id": "b", "provider": {"sort": "price"}, "usage": {"include": True}},
        {"stop": [""], "verbosity": "low", "skip_special_tokens": True, "stop_token_ids": [], "plugins": []},
        {"stop": "", "repetition_penalty": 1, "repeat_penalty": 1.01, "context_management": []},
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


def test_the_spellings_of_vllm_and_others_are_honoured(server):
    assert said(server, max_new_tokens=4) == said(server, max_output_tokens=4) == said(server, max_tokens=4)
    assert said(server, stop_sequences=["", "Pear"]) == said(server, stop=["", "Pear"]) == "1. Mango, 2. "
    assert complete(server, min_tokens=40, n_predict=40)["tokens_predicted"] == 40
    settings = complete(server, repetition_penalty=1.5, random_seed=7)["generation_settings"]
    assert (settings["repeat_penalty"], settings["seed"]) == (1.5, 7)
    for fields in ({"guided_json": {"const": 7}}, {"structured_outputs": {"json": {"const": 7}}}):
        assert said(server, **fields) == "7"
    for fields in ({"guided_choice": ['é "a" \\\n']}, {"structured_outputs": {"choice": ['é "a" \\\n']}}):
        assert said(server, **fields) == 'é "a" \\\n'
    stream = server.openai.chat.completions.create(
        model="m", messages=ASK, stream=True, extra_body={"usage": {"include": True}}
    )
    assert list(stream)[-1].usage.completion_tokens > 0


def test_verbosity_goes_to_a_template_that_knows_it_and_otherwise_gets_a_notice(server, tmp_path):
    said(server, verbosity="high")
    assert any("verbosity" in notice for notice in server.engine.notices)
    path = write_agent(tmp_path / "a.gguf", template="Verbosity: {{ verbosity }}\n" + TEMPLATE)
    with Scripted(path) as engine, serving_in_process(engine) as other:
        said(other, verbosity="high")
        assert "Verbosity: high" in engine.prompts[-1] and not any("verbosity" in notice for notice in engine.notices)


def test_a_whole_number_may_be_written_as_a_float(server):
    assert said(server, max_tokens=3.0, n=1.0, seed=5.0, top_k=4e1, reasoning={"max_tokens": 9.0}) == said(
        server, max_tokens=3
    )
    assert said(server, options={"num_predict": 3.0}) == said(server, max_tokens=3)
    assert not said(server, logit_bias=[[float(TOKENS.index("<0x31>")), -100]], max_tokens=1).startswith("1")
    assert complete(server, prompt=[5.0, 6.0], n_predict=1.0, n_probs=2.0)["tokens_evaluated"] == 2
    assert server.http.post("/detokenize", json={"tokens": [4.0]}).json() == {"content": "<|im_end|>"}
    check_error(server.http.post("/completion", json={"prompt": "a", "n_predict": 2.5}), 400, "n_predict")


def test_a_requests_constraint_replaces_the_servers(server):
    banned = {TOKENS.index("<0x37>"): -100}
    defaults = Sampling(temperature=0, grammar='root ::= "7" | "8"', logit_bias=banned)
    with serving_in_process(server.engine, sampling=defaults) as other:
        assert (said(other), said(other, json_schema={"const": 9})) == ("8", "9")


def test_a_prediction_is_cut_to_fit(server):
    assert said(server, prediction={"type": "content", "content": TEXT.ljust(3_000_000, "x")}) == TEXT


def test_llama_cpps_two_spellings_of_a_random_seed(server):
    def texts(seed):
        request = {"prompt": "a", "seed": seed, "temperature": 2, "ignore_eos": True, "n_predict": 8}
        return len({complete(server, **request)["content"] for _ in range(3)})

    server.engine.turns = [""]
    assert (texts(1), texts(-1), texts(4294967295)) == (1, 3, 3)


def test_a_control_token_can_be_a_stop_string(server):
    server.engine.turns = ["One<s>Two"]
    assert (said(server), said(server, stop=["<s>"])) == ("OneTwo", "One")
    assert said(server, stop_token_ids=[1]) == "One"
    check_error(server.http.post("/completion", json={"prompt": "a", "stop_token_ids": [99]}), 400, "no control token")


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
    assert [token for event in events for token in event["tokens"]] == complete(server, return_tokens=True)["tokens"]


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
    check_error(server.http.post("/v1/completions", json={"prompt": "a", "suffix": "b"}), 400, "suffix", "filling in")


def test_infill_lays_out_the_files_and_keeps_what_is_near_the_cursor(tmp_path):
    path = write_model(tmp_path / "code.gguf", tokens=[*TOKENS, *FIM], controls=[*CONTROLS, *FIM], context=256)
    request = {"input_prefix": "before", "input_suffix": "<|fim_middle|>", "prompt": "line", "n_predict": 4}
    request |= {"input_extra": [{"filename": "a.py", "text": "other"}], "samplers": ["top_k", "top_p", "infill"]}
    with Scripted(path, parallel=1) as engine, serving_in_process(engine) as server:
        assert server.http.post("/infill", json=request).json()["truncated"] is False
        assert engine.prompts[-1].replace(" ", "") == (
            "<|file_sep|>a.py\nother<|file_sep|>filename\n<s><|fim_prefix|>beforeline<|fim_suffix|><|fim_middle|><|fim_middle|>"
        )
        assert engine.slot.tokens.count(len(TOKENS) + 2) == 1
        assert server.http.post("/infill", json=request | {"input_prefix": "a" * 999 + "z"}).json()["truncated"] is True
        assert "az" in engine.prompts[-1]
        check_error(server.http.post("/infill", json=request | {"input_extra": [{"text": 1}]}), 400, "input_extra[0]")


@pytest.mark.filterwarnings("ignore:deprecated")
def test_a_suffix_makes_a_completion_an_infill(tmp_path):
    path = write_model(tmp_path / "code.gguf", tokens=[*TOKENS, *FIM], controls=[*CONTROLS, *FIM], context=256)
    with Scripted(path) as engine, serving_in_process(engine) as server:
        for prefix in ("before", "", "a" * 999):
            server.openai.completions.create(model="m", prompt=prefix, suffix="after", max_tokens=1)
            server.http.post("/infill", json={"input_prefix": prefix, "input_suffix": "after", "n_predict": 1})
            assert engine.prompts[-2] == engine.prompts[-1]
            assert any("near the gap" in notice for notice in engine.notices) == (len(prefix) > 256)
