"""The prefix cache of a recurrent model, on a fake one: what is read again, what is copied, and what is kept."""

import random
from contextlib import suppress
from dataclasses import replace

import pytest
from fake_hybrid import STATE_SIZE, FakeHybrid, unpacked
from fakes import VOCAB, FakeEngine, FakeModel, close_logits

from edgespec import Sampling
from edgespec.engine.caching import checkpoints, disk_cache, prefix_files
from edgespec.engine.caching.disk_cache import DiskCache
from edgespec.machine import memory
from edgespec.model import CacheScope, PassCancelledError

SLACK = 64  # tokens that may be read beyond those that are new


def text_of(length, seed=0):
    return random.Random(seed).choices(range(VOCAB), k=length)


def hybrid(slots=4, context_size=5000, methods=(), **caching):
    target = FakeHybrid(context_size=context_size, slots=slots)
    return FakeEngine(
        methods, None, close_logits, target, **{"max_checkpoints": checkpoints.count_for(slots)} | caching
    )


def in_folder(folder, notify=pytest.fail, capacity=1 << 30):
    return DiskCache(folder, capacity, "a fake", lambda: False, notify)


def request_for(engine, text, max_tokens=5, scope=None, **places):
    request = engine.request(text, Sampling(temperature=0, max_tokens=max_tokens))
    request.prompt, request.scope = replace(request.prompt, **places), scope or request.scope
    return request


def is_right(request):
    alone = FakeEngine(target=FakeModel(context_size=5000))
    alone.scheduler.run(expected := alone.request(request.prompt.tokens, request.sampler.settings))
    return not request.error and request.text == expected.text[: len(request.text) if request.is_cancelled else None]


def read(engine, text, **options):
    engine.scheduler.run(request := request_for(engine, text, **options))
    assert is_right(request)
    return request.stats.prompt_tokens_read


def step_until(engine, is_done):
    while not is_done():
        engine.scheduler.step()


@pytest.mark.parametrize("slots", [1, 4])
def test_a_raw_prompt_has_checkpoints_at_its_end_at_intervals_and_where_others_parted(slots):
    engine, document = hybrid(slots), text_of(3800)
    first, second, third = ([*document, seed, *text_of(199, seed)] for seed in range(3))
    assert read(engine, first) == 4000 and read(engine, first) <= SLACK
    assert 200 + SLACK < read(engine, second) <= 200 + checkpoints.INTERVAL + SLACK
    assert read(engine, third) <= 200 + SLACK


def test_a_fork_outlasts_the_later_turns_of_the_text_that_found_it():
    engine, system = hybrid(1), text_of(300)
    read(engine, [*system, 0, *text_of(100, 1)])
    for length in range(100, 4000, 600):
        read(engine, [*system, 1, *text_of(length, 2)])
    assert read(engine, [*system, 2]) <= SLACK


def test_many_short_messages_make_few_copies_and_few_further_passes():
    engine, ends = hybrid(), tuple(range(40, 4000, 40))
    read(engine, text_of(4000), max_tokens=1, checkpoints=(200, 3990, 3920), message_ends=ends)
    assert engine.target.states.copies <= 12 and len(engine.target.passes) <= 4000 / engine.target.chunk + 12
    lengths = {checkpoint.length for slot in engine.target.slots for checkpoint in slot.checkpoints}
    assert len(lengths & set(ends)) >= 3


def test_a_long_reply_gets_checkpoints_at_intervals():
    engine = hybrid()
    engine.scheduler.run(first := request_for(engine, text_of(20), 600))
    assert read(engine, first.text[:590]) == 590 - checkpoints.INTERVAL


def test_the_checkpoint_at_a_prompts_end_costs_no_pass():
    read(engine := hybrid(), text_of(512), max_tokens=3)
    assert len(engine.target.passes) == 512 / engine.target.chunk + 2 and read(engine, text_of(512)) == 9


def test_a_short_prompt_is_neither_cut_nor_copied():
    read(engine := hybrid(), text_of(checkpoints.NEAR), max_tokens=1)
    assert (engine.target.states.copies, len(engine.target.passes)) == (0, 1)


@pytest.mark.parametrize("slots", [1, 4])
def test_requests_that_arrive_together_read_their_common_start_once(slots):
    engine = hybrid(slots)
    requests = [request_for(engine, [*text_of(700), seed, *text_of(99, seed)]) for seed in range(4)]
    engine.run_together(requests)
    assert all(map(is_right, requests)) and engine.target.tokens_read <= 700 + 4 * (100 + SLACK)


def test_a_busy_slot_shares_its_checkpoint_and_no_copy_is_made_of_that():
    engine = hybrid()
    engine.scheduler.add(first := request_for(engine, text_of(400), 60, checkpoints=(300, 399)))
    step_until(engine, lambda: first.stats.rounds)
    copies = engine.target.states.copies
    assert read(engine, [*text_of(300), *text_of(10, 1)]) <= 10 + SLACK and not first.is_over
    assert engine.target.states.copies == copies
    engine.run_together([first])
    assert is_right(first)


@pytest.mark.parametrize("scope", [CacheScope("other"), CacheScope(reuses=False)])
def test_a_stranger_gets_no_checkpoint_and_causes_none(tmp_path, scope):
    engine = hybrid(2, saved_bytes=1 << 20, disk=in_folder(tmp_path))
    for seed in range(3):  # the first is then in a saved copy and in a file, and the last in a slot
        read(engine, text_of(400, seed))
    for seed in (2, 0):
        assert read(engine, [*text_of(200, seed), *text_of(200, 3)], scope=scope) == 400
        assert not any(checkpoint.is_fork for slot in engine.target.slots for checkpoint in slot.checkpoints)


def test_each_of_many_conversations_keeps_what_its_next_turn_needs():
    engine = hybrid(8, context_size=20_000)
    texts = [text_of(1500, seed) for seed in range(8)]
    for text in texts:
        read(engine, text, checkpoints=(300, 1490, 1400))
    assert len({one for slot in engine.target.slots for one in slot.checkpoints}) == checkpoints.count_for(8)
    assert all(read(engine, text, checkpoints=(300, 1490, 1400)) <= SLACK for text in texts)


def test_saved_copies_share_checkpoints_and_shed_the_least_valuable_to_fit():
    places, texts = {"checkpoints": (300, 499, 400)}, [[*text_of(300), n, *text_of(199, n)] for n in range(4)]
    engine = hybrid(1, saved_bytes=1 << 20)
    for text in texts:
        read(engine, text, **places)
    assert engine.cache.saved.size // STATE_SIZE == 1 + 3 * 3 and read(engine, texts[0], **places) <= SLACK
    engine = hybrid(1, saved_bytes=3 * STATE_SIZE + 1000)
    for text in (texts[0], text_of(500, 9)):
        read(engine, text, **places)
    assert [entry.checkpoint_lengths for entry in engine.cache.saved.entries] == [[292, 491, 504]]


@pytest.mark.parametrize("failure", [PassCancelledError, KeyboardInterrupt])
def test_a_pass_that_is_stopped_loses_only_what_followed_the_last_checkpoint(failure):
    engine = hybrid()
    engine.scheduler.add(reader := request_for(engine, text_of(2000)))
    engine.scheduler.add(other := request_for(engine, text_of(100, 1), 100))
    step_until(engine, lambda: reader.slot and len(reader.slot.tokens) > 1200)
    assert not other.is_over
    with suppress(KeyboardInterrupt):
        engine.target.failure = failure
        engine.scheduler.step()
    engine.run_together([reader, other])
    assert is_right(reader) and is_right(other)
    assert 100 < engine.target.tokens_read - (2005 + 200) < checkpoints.INTERVAL + 100


@pytest.mark.parametrize("has_memory", [True, False])
def test_a_preempted_reply_goes_on_from_its_own_state_where_memory_allows(monkeypatch, has_memory):
    monkeypatch.setattr(memory, "available", lambda: has_memory << 30)
    engine = hybrid(2, context_size=500)
    requests = [request_for(engine, text_of(200, seed), 150) for seed in range(2)]
    engine.run_together(requests)
    assert all(map(is_right, requests)) and engine.scheduler.admission.preemptions == 1
    assert (engine.target.tokens_read == 2 * 349) == has_memory


def test_a_paused_reply_is_copied_only_when_its_slot_is_needed():
    engine = hybrid(2)
    engine.scheduler.add(paused := request_for(engine, text_of(200), 60))
    step_until(engine, lambda: paused.stats.rounds == 50)
    paused.unseen_rounds = 100
    read(engine, text_of(200))  # a retry of its prompt must not cut its slot
    read(engine, text_of(200, 1))
    assert not engine.scheduler.admission.saved[paused].saved
    engine.run_together([request_for(engine, text_of(200, seed)) for seed in (2, 3)])
    before, paused.unseen_rounds = engine.target.tokens_read, None
    step_until(engine, lambda: paused.is_over)
    assert is_right(paused) and engine.target.tokens_read - before == 10


@pytest.mark.parametrize("others", [1, 2])
def test_a_paused_reply_keeps_its_state_when_other_requests_continue_its_text(others):
    engine = hybrid(2)
    engine.scheduler.add(paused := request_for(engine, text_of(200), 60))
    step_until(engine, lambda: paused.stats.rounds == 50)
    paused.unseen_rounds = 100
    engine.run_together(followers := [request_for(engine, paused.text + text_of(40, n), 9) for n in range(others)])
    assert all(map(is_right, followers)) and followers[0].stats.prompt_tokens_read == 41
    engine.run_together([request_for(engine, text_of(200, seed)) for seed in (2, 3)])
    before, paused.unseen_rounds = engine.target.tokens_read, None
    step_until(engine, lambda: paused.is_over)
    assert is_right(paused) and engine.target.tokens_read - before == 10


def test_a_paused_reply_shares_cells_again_if_a_slot_has_nearly_all_its_text():
    engine = hybrid(2)
    engine.scheduler.add(paused := request_for(engine, text_of(200), 60))
    step_until(engine, lambda: paused.stats.rounds == 5)
    paused.unseen_rounds = 100
    engine.scheduler.add(twin := request_for(engine, text_of(200), 200))
    step_until(engine, lambda: twin.stats.rounds == 1)
    read(engine, text_of(200, 1))
    assert engine.scheduler.admission.saved[paused].saved
    paused.unseen_rounds = None
    step_until(engine, lambda: paused.stats.rounds == 6)
    assert paused.slot.cells[:150] == twin.slot.cells[:150]
    step_until(engine, lambda: paused.is_over)
    assert is_right(paused)


def test_a_file_with_any_bit_of_its_table_or_checkpoints_flipped_heals(tmp_path):
    def read_after_a_restart():
        engine = hybrid(1, disk=in_folder(tmp_path, notices.append))
        count = read(engine, text_of(300), max_tokens=1, checkpoints=(100, 299))
        engine.cache.close()
        return count

    notices = []
    assert read_after_a_restart() == 300 and read_after_a_restart() <= SLACK and not notices
    table = prefix_files.HEADER.size + 4 * 300
    for place in (8, *range(table, table + prefix_files.COUNT.size + prefix_files.ENTRY.size), -STATE_SIZE - 9, None):
        [file] = tmp_path.iterdir()
        data = bytearray(file.read_bytes())
        if place is None:
            del data[table + 6 :]
        else:
            data[place] ^= 1
        file.write_bytes(data)
        assert read_after_a_restart() == 300 and "is skipped" in notices.pop(), place


def test_a_file_sheds_checkpoints_to_keep_to_the_folders_limit(tmp_path):
    engine = hybrid(1, disk=in_folder(tmp_path, capacity=(limit := 2 * STATE_SIZE + 3000)))
    read(engine, text_of(300), checkpoints=(100, 299))
    engine.cache.close()
    [file] = tmp_path.iterdir()
    assert file.stat().st_size <= limit and prefix_files.read_head(file).checkpoint_lengths == [92, 304]


def test_a_longer_turn_replaces_its_conversations_file(tmp_path):
    text = text_of(300)
    for _ in range(3):
        engine = hybrid(1, disk=in_folder(tmp_path))
        engine.scheduler.run(request := request_for(engine, text, checkpoints=(100, len(text) - 1)))
        engine.cache.close()
        text = request.text + text_of(100)
    assert request.stats.prompt_tokens_read == 101 and len(list(tmp_path.iterdir())) == 1


@pytest.mark.parametrize("seed", range(8))
def test_texts_are_right_and_budgets_hold_whatever_happens(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(checkpoints, "INTERVAL", 64)
    monkeypatch.setattr(checkpoints, "AT_A_MESSAGE", 48)
    monkeypatch.setattr(disk_cache, "WORTH_A_FILE", 64)
    rng, requests = random.Random(seed), []
    most, saved_bytes = rng.choice([0, 1, 3, 8]), rng.choice([0, 3, 12]) * STATE_SIZE
    disk = in_folder(tmp_path, capacity=12 * STATE_SIZE) if seed % 2 else None
    engine = hybrid(1 + seed // 2, 400, ("draft", "lookup"), max_checkpoints=most, saved_bytes=saved_bytes, disk=disk)

    def arrive():
        earlier = rng.choice(requests).text if requests else []
        text = rng.choice([[], earlier, earlier[: rng.randint(0, len(earlier))]])
        text = (text + text_of(rng.choice([0, 5, 90, 200]), rng.random()))[:330] or [0]
        places = [tuple(rng.choices(range(len(text)), k=rng.randrange(4))) for _ in range(2)]
        scope = CacheScope(rng.choice(["", "", "", "salt"]), rng.random() < 0.9)
        options = {"checkpoints": places[0], "message_ends": tuple(sorted(places[1]))}
        requests.append(request_for(engine, text, rng.randint(1, 30), scope, **options))
        engine.scheduler.add(requests[-1])

    while len(requests) < 16 or not all(request.is_over for request in requests):
        if len(requests) < 16 and rng.random() < 0.15:
            arrive()
        if requests and rng.random() < 0.02:
            rng.choice(requests).is_cancelled = True
        if requests and rng.random() < 0.2:
            rng.choice(requests).unseen_rounds = rng.choice([None, None, 100])
        if rng.random() < 0.01:
            engine.scheduler.set_all_aside()
            engine.cache.clear()
        engine.target.failure = KeyboardInterrupt if rng.random() < 0.03 else None
        with suppress(KeyboardInterrupt):
            engine.scheduler.step()
        assert len({one for slot in engine.target.slots for one in slot.checkpoints}) <= most
        assert engine.cache.saved.size <= saved_bytes
        for holder in (*engine.target.slots, *engine.cache.saved.entries):
            assert all(unpacked(one.state) == holder.tokens[: one.length] for one in holder.checkpoints)
    engine.cache.close()
    assert all(map(is_right, requests)) and sum(file.stat().st_size for file in tmp_path.iterdir()) <= 12 * STATE_SIZE
    assert any(request.stats.accepted for request in requests)
