from hypothesis import given, settings
from hypothesis import strategies as st

from edgespec import Sampling
from edgespec.chat.reply_text import ReplyText

LETTERS = "ab é語🙂"


def stream(pieces, stops=()):
    text = ReplyText(Sampling(stop=stops), None)
    return [*(text.push(piece, 0)[0] for piece in pieces), text.finish(is_cut=False)[0]], bool(text.stop_string)


@settings(derandomize=True, database=None, deadline=None)
@given(st.text(LETTERS, max_size=20), st.text(LETTERS, min_size=1, max_size=3), st.integers(1, 5))
def test_streamed_text_is_the_text_before_the_stop_however_the_bytes_are_cut(text, stop, size):
    data = text.encode()
    chunks, stopped = stream([data[start : start + size] for start in range(0, len(data), size)], [stop])
    assert ("".join(chunks), stopped) == (text.split(stop)[0], stop in text)


def test_the_earliest_match_wins_whatever_the_order_of_the_stops():
    assert stream([b"6, 7, 8, 9"], ["9", "7, 8"]) == (["6, ", ""], True)


def test_text_that_could_begin_a_stop_waits_and_then_comes():
    assert stream([b"6, 7", b",", b" 7"], ["7, 8"]) == (["6, ", "", "7, ", "7"], False)


def test_a_limit_inside_a_character_gives_a_replacement():
    assert stream([b"a", "語".encode()[:2]]) == (["a", "", "\ufffd"], False)
