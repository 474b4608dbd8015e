"""What is read while idle, what that spares the next request, and that no request loses anything by it."""

import random
import threading
from dataclasses import replace

import pytest
from helpers import EIGHT, PLAIN
from scripted import MARKS, Scripted, write_agent
from test_conversations import PLAIN_TURNS
from test_hybrid_caching import TEMPLATE as DROPS_REASONING
from tiny_models import TOKENS

from edgespec import ChatOptions, Message, Sampling, Speculation
from edgespec.chat.conversation import Conversation
from edgespec.cli.chat import commands
from edgespec.cli.chat.prefill import next_turn, settled_part
from edgespec.cli.chat.state import Chat
from edgespec.engine.caching import disk_cache, prefix_files, saved_prefixes
from edgespec.engine.caching.prefix_cache import cells_in
from edgespec.engine.engine_request import EngineRequest
from edgespec.engine.next_turn import NextTurn
from edgespec.engine.stream import announce, whole_reply
from edgespec.server.next_turn import next_turn_after

pytestmark = pytest.mark.usefixtures("kernels")
FAMILIES = "llama", "lfm2", "gemma3"  # plain attention, a hybrid, and a sliding window
every_family = pytest.mark.parametrize("family", FAMILIES)
GREEDY = Sampling(temperature=0, max_tokens=250, logprobs=2)
TWO_SLOTS, COPIES = {"parallel": 2}, {"parallel": 1, "saved_cache_bytes": 1 << 30}
OPENING = 24  # tokens from the end of a message to the reply, in a vocabulary of letters
CHECKPOINT = 40  # tokens by which a recurrent state may have to go back further


def words(length, seed=0):
    """About that many tokens."""
    rng = random.Random(seed)
    return " ".join("".join(rng.choices("abcdefgh", k=5)) for _ in range(length // 5))


ANSWER = words(40, 99)
DIGITS = "1234567890" * 20  # a reply that has the same tokens when it is read back


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    return {
        family: write_agent(folder / f"{family}.gguf", family=family, template=DROPS_REASONING) for family in FAMILIES
    }


@pytest.fixture
def opened(paths):
    """An engine whose model reasons, and then answers."""
    engines = []

    def open_engine(family="llama", **loading):
        engines.append(engine := Scripted(paths[family], threads=1, **loading))
        engine.turns = [f"<think>\n{words(30, 98)}\n</think>\n\n{ANSWER}"]
        return engine

    yield open_engine
    for engine in engines:
        engine.close()


def idle(engine, turn=None):
    """Returns the tokens that the target read."""
    prefill = engine.core.idle_prefill
    before = prefill.tokens_read
    if turn:
        prefill.expect(turn)
    assert not all(prefill.step() for _ in range(100))
    return prefill.tokens_read - before


def chat_on(engine, system=None, speculation=PLAIN):
    conversation = Conversation([Message("system", system)] if system else [])
    return Chat(engine.core, conversation, GREEDY, speculation, False, ChatOptions(), False)


def type_into(engine, chat, typed=""):
    return idle(engine, next_turn(chat, settled_part(typed)))


def send(chat, text):
    """Returns the tokens that the request read."""
    chat.ask(text) if text else commands.retry(chat, "")
    return chat.last_reply.stats.prompt_tokens_read


def check_as_fresh(engine, chat):
    reply = chat.last_reply
    engine.forget()
    assert send(chat, None) == reply.prompt_tokens and chat.last_reply.logprobs == reply.logprobs


def texts_in(folder):
    """Of a disk cache."""
    names = [*TOKENS, *MARKS]
    return ["".join(names[id] for id in prefix_files.read_head(path).tokens) for path in disk_cache.files_of(folder)]


class Client:
    """Of a server, which expects its next turn after each reply."""

    def __init__(self, engine, seed, length=100, **options):
        self.engine, self.options, self.messages = engine, options, [Message("user", words(length, seed))]

    def ask(self, text=None):
        """Without a text, it sends its last messages again. Returns the tokens that the request read."""
        if text:
            self.messages += [self.reply.message, Message("user", text)]
        self.request = EngineRequest(self.engine.prepare(self.messages), GREEDY, PLAIN, **self.options)
        self.reply = whole_reply(self.engine.core.submit(self.request))
        return self.reply.stats.prompt_tokens_read

    def wait(self):
        return idle(self.engine, next_turn_after(self.request, self.reply, self.engine.core))

    def continue_exact_tokens(self):
        prompt = self.engine.prepare([*self.request.prompt.tokens, *self.reply.tokens, 7])
        request = replace(self.request, prompt=prompt, sampling=replace(GREEDY, max_tokens=1))
        return whole_reply(self.engine.core.submit(request)).stats.prompt_tokens_read


@pytest.mark.parametrize(
    ("typed", "settled"),
    [
        ("What is the capi", "What is the"),
        ("What is \n", "What is"),
        ("word", ""),
        ("/system be brief", ""),
        ("/etc/hosts is wh", "/etc/hosts is"),
        ('"""\none\ntwo', "one"),
        ("一二三四" * 5, "一二三四"),
    ],
)
def test_a_command_and_a_half_typed_word_are_not_read(typed, settled):
    assert settled_part(typed) == settled


@every_family
def test_a_chat_reads_its_system_prompt_its_files_and_what_is_typed(opened, tmp_path, family):
    engine, question = opened(family, parallel=1), words(100, 2)
    chat = chat_on(engine, words(300))
    assert type_into(engine, chat) > 300 and type_into(engine, chat, "/fi") == 0
    (path := tmp_path / "notes.txt").write_text(words(200, 1))
    commands.attach(chat, str(path))
    assert 200 < type_into(engine, chat) < 250 + CHECKPOINT
    for typed in (question[:40], f"{question[:60]} a slip of the pen", question[:62], question):
        assert type_into(engine, chat, typed) < 60 + CHECKPOINT
    assert send(chat, question) <= OPENING + 5
    check_as_fresh(engine, chat)


@every_family
def test_text_that_is_deleted_just_before_enter_leaves_no_trace(opened, family):
    engine = opened(family, parallel=1)
    chat = chat_on(engine, words(300))
    type_into(engine, chat, words(100, 1))
    assert send(chat, "no") <= OPENING + 2 + CHECKPOINT * (family == "lfm2")
    check_as_fresh(engine, chat)


@every_family
def test_after_a_reply_a_chat_reads_it_as_the_template_spells_it_and_a_retry_loses_nothing(opened, family):
    engine = opened(family, parallel=1)
    chat = chat_on(engine)
    send(chat, words(300))
    usual = send(chat, None)
    assert type_into(engine, chat, words(200, 1)) > 200 + len(ANSWER.replace(" ", ""))
    assert send(chat, None) <= usual + 3  # the mark that opens the reasoning
    type_into(engine, chat)
    assert send(chat, "so") <= OPENING + 2
    check_as_fresh(engine, chat)


@every_family
def test_a_chat_follows_its_commands(opened, tmp_path, family):
    engine = opened(family, parallel=1)
    chat = chat_on(engine, words(200))
    send(chat, words(100, 1))
    commands.save(chat, path := str(tmp_path / "chat.json"))
    for command, argument in (("/system", words(200, 2)), ("/undo", ""), ("/load", path), ("/clear", "")):
        commands.COMMANDS[command].run(chat, argument)
        type_into(engine, chat)
        assert send(chat, "so") <= OPENING + 2 + CHECKPOINT * (family == "lfm2"), command


def test_a_chat_keeps_what_a_retry_needs_when_the_next_turn_would_drop_old_ones(opened):
    engine = opened(parallel=1, context_size=700)
    chat = chat_on(engine)
    send(chat, words(150))
    send(chat, words(150, 1))
    assert type_into(engine, chat, words(200, 2)) == type_into(engine, chat, words(900, 3)) == 0
    assert chat.conversation.start == 0 and send(chat, None) == 1


@pytest.mark.parametrize(("family", "most"), [("gemma3", 800), ("lfm2", 1200)])
def test_a_window_or_a_state_can_still_go_back_for_a_retry_after_a_long_message(opened, family, most):
    engine, message = opened(family, parallel=1, chat_template=PLAIN_TURNS), words(900, 1)
    engine.turns, engine.models.prefix_cache.max_checkpoints = [DIGITS], 3
    send(chat := chat_on(engine), words(300))
    usual = send(chat, None)
    assert 200 < sum(type_into(engine, chat, message[:end]) for end in range(0, len(message), 150)) < most
    assert send(chat, None) == usual


def test_a_recurrent_state_without_checkpoints_is_not_moved_on(opened):
    engine = opened("lfm2", parallel=1)
    engine.models.prefix_cache.max_checkpoints = 0
    chat = replace(chat_on(engine), raw=True, sampling=replace(GREEDY, max_tokens=1))
    send(chat, words(300))
    chat.conversation.turns[-1] = Message("assistant", "")
    assert type_into(engine, chat, words(100, 1)) == 0 and send(chat, " so") < 5


@every_family
def test_what_was_not_sent_never_reaches_the_disk(opened, tmp_path, family):
    with opened(family, parallel=1, cache_dir=tmp_path) as engine:
        type_into(engine, chat_on(engine), words(400))
    assert texts_in(tmp_path) == []
    with opened(family, parallel=1, cache_dir=tmp_path) as engine:
        send(chat := chat_on(engine, words(400)), "so")
        assert type_into(engine, chat, "secret " * 60) > 300
    assert (texts := texts_in(tmp_path)) and not any("secret" in text for text in texts)


@pytest.mark.parametrize("family", ["llama", "lfm2"])
def test_a_system_prompt_that_is_on_the_disk_is_not_read_again(opened, tmp_path, family):
    for least, most in ((400, 450), (0, CHECKPOINT)):
        with opened(family, parallel=1, cache_dir=tmp_path) as engine:
            assert least <= type_into(engine, chat := chat_on(engine, words(400))) <= most
            assert send(chat, words(50, most)) <= 50 + OPENING + CHECKPOINT * (family == "lfm2")


@pytest.mark.parametrize("family", ["llama", "lfm2"])
def test_the_draft_reads_after_the_target_and_keeps_it_from_the_disk(paths, engine, tmp_path, family):
    draft = write_agent(tmp_path / "draft.gguf", family=family, seed=1)
    opened = engine(paths["llama"], draft, parallel=1, threads=1, cache_dir=tmp_path)
    chat = replace(chat_on(opened, words(300), EIGHT), sampling=replace(GREEDY, max_tokens=9))
    type_into(opened, chat, "so ")
    assert len(opened.slot.tokens) > 300 and opened.draft_slot.tokens == opened.slot.tokens[:-1]
    read = opened.draft_slot.cells[:280]
    send(chat, "so")
    assert chat.last_reply.stats.drafted and opened.draft_slot.cells[:280] == read
    type_into(opened, chat, "secret " * 60)
    assert "secret" in opened.decode(opened.draft_slot.tokens)
    opened.close()
    assert len(texts := texts_in(tmp_path)) == 2 and not any("secret" in text for text in texts)


def test_a_turn_that_was_copied_to_memory_still_reaches_the_disk_at_the_end(opened, tmp_path):
    with opened(**COPIES, cache_dir=tmp_path) as engine:
        (client := Client(engine, 0, 400)).ask()
        client.ask(words(60, 1))  # too little more for a new file while the engine runs
        assert client.wait() > 40
    assert any(words(60, 1)[-5:] in text for text in texts_in(tmp_path))


def test_a_next_turn_of_which_nothing_is_known_is_not_read(paths, engine, caplog):
    opened = engine(paths["llama"], paths["llama"], parallel=1, threads=1)
    turn = NextTurn(lambda rest: opened.prepare([5 + ord(rest[0]) % 7, 7]), tuple, EIGHT, is_only_client=True)
    assert not turn.forecast().tokens
    opened.models.speculator.drafters["draft"].unread = None  # it must not be asked
    assert idle(opened, turn) == 0 and not caplog.records


def test_a_fault_while_idle_is_told_once_and_the_next_turn_is_read(opened, caplog):
    chat = chat_on(engine := opened(), words(100))
    assert idle(engine, NextTurn(lambda _: 1 / 0, tuple, PLAIN, is_only_client=True)) == 0
    assert ["ZeroDivisionError" in record.getMessage() for record in caplog.records] == [True]
    assert type_into(engine, chat) > 100


def test_a_head_reads_after_the_target(tiny, engine):
    opened = engine(tiny("qwen3.5-mtp"), parallel=1, threads=1)
    type_into(opened, chat_on(opened, words(300), Speculation()))
    assert opened.models.speculator.drafters["mtp"].unread(opened.slot.tokens, ()) == 1


def test_no_draft_reads_where_a_seeds_text_depends_on_its_guesses(paths, engine):
    opened = engine(paths["llama"], paths["llama"], parallel=1, threads=1)
    assert type_into(opened, chat_on(opened, words(300), replace(EIGHT, verify="rejection")))
    assert not opened.draft_slot.tokens


def test_nothing_is_read_where_that_could_change_a_text(opened):
    engine = opened(kernels="stock")
    assert type_into(engine, chat_on(engine, words(300))) == 0 and not engine.slot.tokens


def test_nor_is_anything_kept_if_the_first_pass_shows_that(opened, monkeypatch):
    engine = opened(parallel=1)
    monkeypatch.setattr(
        type(engine.models.target.attached), "ran_everything", property(lambda _: not engine.slot.tokens)
    )
    assert type_into(engine, chat_on(engine, words(300))) == 128 and not engine.slot.tokens


@pytest.mark.parametrize("family", ["llama", "lfm2"])
@pytest.mark.parametrize("arrival", ["the same text", "another text", "another salt", "the end"])
def test_a_pass_is_stopped_for_a_request_unless_that_needs_it(opened, family, arrival):
    engine = opened(family, parallel=1)
    chat, prefill, target = chat_on(engine, words(300)), engine.core.idle_prefill, engine.models.target
    system = words(300, arrival == "another text")
    prompt = engine.prepare([Message("system", system), Message("user", "so")])
    stream = engine.core.submit(EngineRequest(prompt, GREEDY, PLAIN, cache_salt="a" * (arrival == "another salt")))
    closing, run = threading.Thread(target=engine.close), target.run

    def arrive_during(feeds, cancelled):
        target.run = run
        assert not cancelled()
        closing.start() if arrival == "the end" else announce(stream)
        while arrival == "the end" and not engine.driver.is_closed:
            pass
        return run(feeds, cancelled)

    target.run = arrive_during
    read = type_into(engine, chat)
    assert read == 128 * (arrival == "the same text")
    if arrival == "the end":
        return closing.join()
    reply = whole_reply(stream)
    assert reply.stats.prompt_tokens_read == len(prompt.tokens) - read
    engine.forget()
    assert not prefill.step() and reply.logprobs == engine.generate(prompt, GREEDY, PLAIN).logprobs


@pytest.mark.parametrize(("family", "room"), [*((family, TWO_SLOTS) for family in FAMILIES), ("lfm2", COPIES)])
def test_a_server_reads_every_turn_though_each_needs_a_slot_or_a_copy(opened, monkeypatch, family, room):
    monkeypatch.setattr(saved_prefixes, "MAX_ENTRIES", 2)
    (client := Client(engine := opened(family, **room), 0)).ask()
    for _ in range(3):
        assert client.wait() > 40 and client.ask("so") <= OPENING + 2
    reply = client.reply
    engine.forget()
    assert client.ask() == reply.prompt_tokens and client.reply.logprobs == reply.logprobs


@pytest.mark.parametrize(
    ("family", "room", "reads"),
    [
        ("llama", TWO_SLOTS, True),
        ("llama", COPIES, True),
        ("llama", {"parallel": 1}, False),
        ("lfm2", COPIES, True),
        ("gemma3", COPIES, False),  # its copy would serve no retry
    ],
)
def test_a_client_that_sends_back_the_exact_tokens_finds_them(opened, family, room, reads):
    (client := Client(opened(family, **room), 0)).ask()
    assert bool(client.wait()) == reads
    assert client.continue_exact_tokens() == 1


def test_a_reply_that_is_not_respelled_needs_no_other_slot(opened):
    (engine := opened(parallel=1, chat_template=PLAIN_TURNS)).turns = [DIGITS[:40]]
    (client := Client(engine, 0)).ask()
    assert 0 < client.wait() < 10 and client.continue_exact_tokens() == 1


@every_family
def test_no_slot_is_taken_from_another_client_now_or_later(opened, family):
    engine = opened(family, parallel=3)
    first, second, third = clients = [Client(engine, seed, cache_salt=str(seed)) for seed in range(3)]
    first.ask()
    assert first.wait()
    second.ask()
    third.ask()  # it takes the slot that was read while idle, though the first has been unused for longer
    assert third.wait() == 0
    assert [client.continue_exact_tokens() for client in clients] == [1, 1, 1]


def test_no_cell_is_taken_from_another_client_now_or_later(opened):
    engine = opened(parallel=4, context_size=1024)
    first, second = Client(engine, 1), Client(engine, 2)
    first.ask()
    second.ask()
    target = engine.models.target
    target.cache_size = cells_in(target.slots) + 30
    assert second.wait() == 30
    engine.generate([7] * 25, replace(GREEDY, max_tokens=1), PLAIN)
    assert first.continue_exact_tokens() == second.continue_exact_tokens() == 1


def test_no_checkpoint_is_taken_from_another_client(opened):
    engine = opened("lfm2", parallel=3)
    engine.turns = [f"<think>\nHm\n</think>\n\n{words(150)}"]
    first, second = Client(engine, 1, 200), Client(engine, 2, 200)
    first.ask()
    second.ask()
    held = {checkpoint for slot in engine.models.target.slots for checkpoint in slot.checkpoints}
    engine.models.prefix_cache.max_checkpoints = len(held)
    assert second.wait() > 100
    assert {checkpoint for slot in engine.models.target.slots for checkpoint in slot.checkpoints} == held


def test_a_next_turn_keeps_its_salt_and_is_not_read_for_a_client_that_left_the_cache(opened):
    engine = opened(parallel=4)
    salted, other = Client(engine, 0, cache_salt="a"), Client(engine, 0)
    salted.ask()
    assert salted.wait()
    other.reply = salted.reply
    assert other.ask("so") == other.reply.prompt_tokens and salted.ask("so") <= OPENING + 2
    engine.forget()
    assert salted.wait() == 0
