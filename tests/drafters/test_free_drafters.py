import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from edgespec.drafters.lookahead import Lookahead
from edgespec.drafters.lookup import Lookup
from edgespec.drafters.prediction import Prediction, count_kept
from edgespec.drafters.recent import Recent
from edgespec.drafters.recycle import Recycle
from edgespec.drafters.suffix_automaton import SuffixAutomaton
from edgespec.sampling.sampler import Sampler
from edgespec.settings import Sampling

tokens = st.lists(st.integers(0, 2), max_size=40)


def guess(drafter, text, path=()):
    return drafter.guess(text, path, sampler=None)


def logits_choosing(*choices, size=1000):
    logits = np.zeros((len(choices), size), np.float32)
    logits[range(len(choices)), choices] = 9
    return logits


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(tokens, tokens.map(lambda more: tuple(more[:5])))
def test_the_automaton_finds_the_longest_match_and_all_its_followers(text, more):
    index, whole = SuffixAutomaton(), [*text, *more]
    for token in text:
        index.append(token)

    def followers(length):
        return {
            text[end] for end in range(length, len(text)) if text[end - length : end] == whole[len(whole) - length :]
        }

    longest = max((length for length in range(len(whole) + 1) if followers(length)), default=0)
    match = index.longest_match(more)
    assert (match.length, set(index.followers(match.state))) == (longest, followers(longest))


def test_lookup_is_surer_of_longer_matches_and_follows_a_path():
    text = [1, 2, 3, 4, 5, 6, 7, 9]
    short, long = guess(Lookup(), [*text, 4]), guess(Lookup(), [*text, 1, 2], path=(3, 4))
    assert short.tokens == long.tokens == (5,) and short.chances < long.chances
    assert guess(Lookup(), [*text, 8]).tokens == ()


def test_lookup_prefers_the_latest_follower():
    assert guess(Lookup(), [1, 2, 7, 1, 3, 8, 1, 2, 9, 1]).tokens == (2, 3)


def test_lookup_remembers_earlier_texts_until_it_forgets():
    lookup = Lookup()
    guess(first := lookup.for_slot(0), [1, 2, 3])
    first.release([1, 2, 3, 4])
    second = lookup.for_slot(1)
    assert guess(second, [8, 2, 3]).tokens == (4,)
    second.release([8, 2, 3])
    assert guess(second, [9, 4]).tokens == ()  # no match runs on into the next text
    lookup.forget()
    assert guess(lookup.for_slot(1), [8, 2, 3]).tokens == ()


def test_lookup_indexes_each_token_a_few_times_at_most_and_stays_bounded(monkeypatch):
    sizes, append = [], SuffixAutomaton.append
    monkeypatch.setattr(
        SuffixAutomaton, "append", lambda index, token: append(index, token) or sizes.append(index.size)
    )
    lookup, text = Lookup(max_tokens=100), []
    for position in range(1000):
        text.append(position % 30)
        assert position < 31 or guess(lookup, text).tokens == ((position + 1) % 30,)
    assert len(sizes) <= 2000 and max(sizes) == 100


def test_recycle_learns_from_rejected_rows_and_prefers_a_matching_pair():
    recycle = Recycle()
    recycle.observe([1, 2], [(), (3,), (4,)], logits_choosing(3, 30, 40))
    recycle.observe([7, 4], [()], logits_choosing(41))
    assert [guess(recycle, text).tokens[0] for text in ([9, 3], [2, 4], [9, 4])] == [30, 40, 41]


def test_recycle_guesses_what_usually_follows_new_tokens():
    recycle = Recycle()
    for token in range(10, 30):
        recycle.observe([token], [()], logits_choosing(500 if token % 3 else token))
    assert guess(recycle, [999]).tokens[0] == 500


def test_lookahead_collects_the_n_grams_of_its_jacobi_iteration():
    """The target counts upward, so every lane soon holds a true n-gram."""
    lookahead, text = Lookahead(), [100, 5, 200, 6, 300, 7]
    for _ in range(3):
        paths = lookahead.riders(text)
        assert all(len(path) == 1 or path[:-1] in paths[:index] for index, path in enumerate(paths))
        lookahead.observe(text, paths, logits_choosing(*(path[-1] + 1 for path in paths)))
    assert guess(lookahead, [50, 7], path=(8,)).tokens == (9,)


def test_what_recycle_and_lookahead_remember_is_bounded():
    recycle, lookahead, rng = Recycle(max_entries=50), Lookahead(Recent(50)), np.random.default_rng(0)
    for token in range(900):
        for drafter, paths in [(recycle, [()]), (lookahead, lookahead.riders([token]))]:
            drafter.observe([token], paths, logits_choosing(*rng.integers(1000, size=len(paths))))
    assert len(recycle._choices) == len(lookahead._pool) == 50 and len(recycle._usual) <= 256


def test_a_prediction_is_followed_through_an_edit_and_past_lines_that_repeat():
    line, prompt = [7, 8, 9], [50, 51]
    old = [1, *line, 2, *line, 3, 4, 5, *line, 6]
    new = [99, 1, *line, 2, *line, 30, 31, 5, *line, 6]
    drafter, sampler = Prediction(old), Sampler(Sampling(), coupled=True)
    sampler.prompt_length = len(prompt)
    guesses = [
        drafter.guess(prompt + new[: at // 2 * 2], tuple(new[at // 2 * 2 : at]), sampler) for at in range(len(new))
    ]
    assert [token for token, guess in zip(new, guesses, strict=True) if guess.tokens != (token,)] == [99, 30, 31, 5]
    assert count_kept(old, new) == len(old) - 2
    assert count_kept([0, 5] * 3000, [5, 1] * 2000) == 2000 and count_kept([1, 2, 3], [3, 2, 1]) == 1
