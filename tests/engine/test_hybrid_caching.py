"""What real recurrent models read again, and that a restored state gives the logits of a fresh run."""

import itertools
import random
import shutil
from dataclasses import replace

import pytest
from helpers import PLAIN, OpenEngine, ask
from scripted import Scripted, post, serving_in_process
from tiny_hybrids import HYBRIDS
from tiny_models import TOKENS

from edgespec import Message, Sampling, Speculation
from edgespec.engine.stream import Multiplexer
from edgespec.model import shared_length
from scripts.standins import families
from scripts.standins.layers import Scan

SLACK = 64  # tokens that may be read beyond those that are new
# As Qwen's, it opens the reasoning, and shows that only for the replies since the last question.
TEMPLATE = (
    "{% set last = namespace(question=0) %}"
    "{% for m in messages %}{% if m.role == 'user' %}{% set last.question = loop.index %}{% endif %}{% endfor %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{{ '<think>\n' + m.reasoning_content + '\n</think>\n\n' if m.reasoning_content and loop.index > last.question }}"
    "{{ m.content }}<|im_end|>\n{% endfor %}<|im_start|>assistant\n<think>\n"
)
NO_END = dict.fromkeys(range(5), -100)


def said(role, length, seed):
    return Message(role, "".join(random.Random(seed).choices("abcdefgh", k=length)))


def conversation(length):
    """Of about that many tokens."""
    turns = [said(role, length // 10 - 10, seed) for seed, role in enumerate(["user", "assistant"] * 3 + ["user"])]
    return [said("system", 3 * length // 10, 9), *turns]


def follow_ups(messages):
    answer = replace(said("assistant", 50, 10), reasoning_content="Hm")
    return {
        "next turn": [*messages, answer, said("user", 50, 11)],
        "retry": messages,
        "edit": [*messages[:-1], said("user", 50, 12)],
        "new conversation": [messages[0], said("user", 50, 13)],
    }


def reply_to(engine, prompt, max_tokens=40):
    return ask(engine, prompt, PLAIN, max_tokens=max_tokens, logprobs=0, logit_bias=NO_END)


def excess(engine, earlier, later, read):
    """Tokens that were read, beyond those that are new."""
    tokens = engine.encode(later)
    return read - (len(tokens) - shared_length(engine.encode(earlier), tokens))


def check_follow_ups(path, folder, source, length, **loading):
    """Each comes right after the conversation's first prompt, which it finds in that `source`."""

    def reply_after_the_first(later):
        if source == "file":
            with OpenEngine(
                path, threads=1, cache_dir=shutil.copytree(folder / "first", folder / case), **loading
            ) as new:
                return reply_to(new, later, 3)
        engine.forget()
        with engine.stream(messages, Sampling(max_tokens=40, logit_bias=NO_END), PLAIN) as first:
            list(itertools.islice(first, 1 if source == "busy slot" else None))
            if source == "saved copy":
                reply_to(engine, [7] * 40, 1)
            assert engine.core.activity().running == (source == "busy slot")
            return reply_to(engine, later, 3)

    messages, found = conversation(length), {}
    if source == "file":
        with OpenEngine(path, threads=1, cache_dir=folder / "first", **loading) as engine:
            reply_to(engine, messages)
    elif source == "saved copy":
        loading |= {"parallel": 1, "saved_cache_bytes": 1 << 30}
    with OpenEngine(path, threads=1, **loading) as engine:
        for case, later in follow_ups(messages).items():
            reply = reply_after_the_first(later)
            found[case] = excess(engine, messages, later, reply.stats.prompt_tokens_read)
            engine.forget()
            expected = reply_to(engine, later, 3).logprobs
            if reply.stats.batch_invariant:
                assert reply.logprobs == expected, case
            else:
                assert reply.logprobs[0].logprob == pytest.approx(expected[0].logprob, abs=0.05), case
    assert max(found.values()) <= SLACK, found
    return found


@pytest.mark.parametrize(
    ("family", "source", "kind"),
    [
        ("qwen3.5", "idle slot", "auto"),
        ("granite4-h", "busy slot", "auto"),
        ("mamba2", "saved copy", "auto"),
        ("qwen3.5-mtp", "file", "auto"),
        pytest.param("granite4-h", "idle slot", "stock", marks=pytest.mark.extended),
        pytest.param("qwen3.5", "saved copy", "stock", marks=pytest.mark.extended),
        ("lfm2", "file", "stock"),
    ],
)
def test_each_follow_up_reads_only_what_is_new(tiny, tmp_path, kernels, family, source, kind):
    check_follow_ups(tiny(family, template=TEMPLATE), tmp_path, source, 400, kernels=kind)


@pytest.mark.extended
@pytest.mark.parametrize("family", HYBRIDS)
def test_also_in_every_family(tiny, tmp_path, kernels, family):
    check_follow_ups(tiny(family, template=TEMPLATE), tmp_path, "file", 400)


def test_also_in_a_conversation_of_4000_tokens_through_the_server(tiny):
    def read(messages):
        body = [{"role": message.role, "content": message.content} for message in messages]
        usage = post(server, messages=body, max_tokens=5).json()["usage"]
        return usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"]

    path, messages = tiny("lfm2", template=TEMPLATE, context=8192), conversation(4000)
    with Scripted(path, threads=1) as engine, serving_in_process(engine) as server:
        assert read(messages) > 4000
        for case, later in follow_ups(messages).items():
            assert excess(engine, messages, later, read(later)) <= SLACK, case


@pytest.mark.parametrize("kind", ["auto", "stock"])
def test_a_list_of_conversations_reads_their_system_prompt_once(tiny, engine, kernels, kind):
    model = engine(tiny("lfm2", template=TEMPLATE), kernels=kind, threads=1)
    prompts = [[said("system", 600, 0), said("user", 30, seed)] for seed in range(1, 6)]
    replies = model.chat(prompts, Sampling(temperature=0, max_tokens=3), PLAIN)
    assert [reply.stats.prompt_tokens_read > 60 + SLACK for reply in replies] == [True, False, False, False, False]


@pytest.mark.parametrize("kind", ["auto", "stock"])
def test_a_cancelled_prompt_goes_on_from_its_last_checkpoint(tiny, engine, kernels, kind):
    model, prompt = engine(tiny("lfm2"), kernels=kind, threads=1), random.Random(0).choices(range(5, 300), k=900)
    stream = model.stream(prompt, on_reading=lambda read, _: read > 600 and stream.cancel())
    assert not list(stream)
    reply = reply_to(model, prompt, 3)
    model.forget()
    assert reply.stats.prompt_tokens_read == 900 - 512 and reply.logprobs == reply_to(model, prompt, 3).logprobs


def test_a_preempted_reply_reads_nothing_again(tiny, engine, kernels, monkeypatch):
    monkeypatch.setattr("edgespec.engine.loading.memory_plan.CELLS_PER_REQUEST", 0)
    model, widths = engine(tiny("lfm2"), parallel=2, context_size=256, threads=1), []
    run = model.models.target.run
    monkeypatch.setattr(model.models.target, "run", lambda f, *a: widths.extend(one.width for one in f) or run(f, *a))
    prompts, sampling = [[7] * 100, [8] * 100], Sampling(temperature=0, max_tokens=50, logit_bias=NO_END, logprobs=0)
    together = model.generate(prompts, sampling, PLAIN)
    assert model.scheduler.admission.preemptions == 1 and sum(widths) == 2 * 149
    model.forget()
    assert together[1].logprobs == model.generate(prompts[1], sampling, PLAIN).logprobs


def test_a_hybrid_draft_reads_only_what_is_new_too(tiny, engine, kernels, monkeypatch):
    model, messages, read = engine(tiny(template=TEMPLATE), tiny("lfm2"), threads=1), conversation(1000), []
    run = model.models.draft.run
    monkeypatch.setattr(model.models.draft, "run", lambda feeds: read.append(len(feeds[0].slot.tokens)) or run(feeds))
    ask(model, messages, Speculation(draft_length=2), max_tokens=20, logit_bias=NO_END)
    for case, later in follow_ups(messages).items():
        read.clear()
        ask(model, later, Speculation(draft_length=2), max_tokens=4, logit_bias=NO_END)
        assert read[0] >= shared_length(model.encode(messages), model.encode(later)) - SLACK, case


def test_only_a_target_with_the_states_of_llama_cpp_gets_a_notice(tiny, engine, kernels, notices):
    """A draft's rounding cannot change the text."""
    odd = tiny(families.mamba2(1, 256, Scan(8, 2, 64, 24)))
    assert not engine(tiny(), odd, threads=1).models.draft.cache.can_fork and not notices
    engine(odd, threads=1)
    assert any("llama.cpp runs those" in notice for notice in notices)


def test_a_file_in_the_layout_of_llama_cpp_is_never_loaded_as_ours_or_the_reverse(tiny, tmp_path, kernels, monkeypatch):
    def read():
        with OpenEngine(path, None, notices.append, threads=1, cache_dir=tmp_path / "cache") as model:
            return reply_to(model, [7] * 300, 1).stats.prompt_tokens_read, model.models.target.states.is_in_sequence

    path, notices = tiny("lfm2"), []
    assert read() == (300, False)
    with monkeypatch.context() as patch:  # as for a recurrent operation that the kernels lack
        patch.setattr("edgespec.llama.cache.traits.STOCK_STATES", {"lfm2"})
        assert [read(), read()] == [(300, True), (9, True)]
    assert read() == (9, False) and not any("damaged" in notice for notice in notices)


@pytest.mark.parametrize(
    ("family", "draft", "saved", "seed"),
    [
        ("qwen3.5", "lfm2", 0, 0),
        pytest.param("granite4-h", "llama", 1 << 28, 1, marks=pytest.mark.extended),
        pytest.param("mamba2", "mamba2", 1 << 22, 2, marks=pytest.mark.extended),
        pytest.param("qwen3.5-mtp", None, 1 << 28, 3, marks=pytest.mark.extended),
    ],
)
def test_each_request_gets_its_lone_bits_whatever_arrives_leaves_or_is_preempted(
    tiny, engine, kernels, monkeypatch, family, draft, saved, seed
):
    monkeypatch.setattr("edgespec.engine.loading.memory_plan.CELLS_PER_REQUEST", 0)
    path, rng, started = tiny(family), random.Random(seed), []
    loading = {"context_size": 256, "threads": 1}
    model = engine(path, draft and tiny(draft), parallel=3, saved_cache_bytes=saved, always_plans=True, **loading)

    def next_prompt():
        """A new text, or an earlier one again, continued, or changed somewhere."""
        prompt, _, reply = rng.choice(started) if started else ([], None, None)
        whole = prompt + (reply.tokens if reply else [])
        start = rng.choice([[], [], prompt, whole, whole[: rng.randint(0, len(whole))]])[:150]
        return start + rng.choices(range(5, len(TOKENS)), k=rng.randint(0, 20) if start else rng.randint(50, 100))

    def wants_more():
        """Whether cells run out depends on the pieces of prompts, and so on the machine's speed."""
        return len(started) < (10 if model.scheduler.admission.preemptions else 100)

    with Multiplexer() as reader:
        while wants_more() or reader.streams:
            if wants_more() and len(reader.streams) < 4 and rng.random() < 0.3:
                bias = dict.fromkeys(range(20, 23), 20)  # so that guesses come true
                sampling = Sampling(
                    temperature=0.8, seed=seed, max_tokens=rng.randint(20, 60), logit_bias=bias, logprobs=0
                )
                way = rng.choice([Speculation(), Speculation(draft_length=3), PLAIN])
                reader.add(stream := model.stream(prompt := next_prompt(), sampling, way), None)
                started.append((prompt, sampling, stream.reply))
            if reader.streams and rng.random() < 0.005:
                rng.choice(list(reader.streams)).cancel()
            if rng.random() < 0.01:
                model.scheduler.set_all_aside()
            assert [update.error for _, update in reader.step() if update.error] == []

    alone = engine(path, parallel=1, **loading)
    for prompt, sampling, reply in started:
        alone.forget()
        expected = alone.generate(prompt, sampling, PLAIN).logprobs
        assert reply.logprobs == expected[: None if reply.finish_reason else len(reply.tokens)]
    assert model.scheduler.admission.preemptions and sum(reply.stats.accepted for _, _, reply in started)
    assert any(reply.stats.prompt_tokens_read < len(prompt) - 40 for prompt, _, reply in started if reply.tokens)
