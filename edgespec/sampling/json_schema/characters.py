"""Sets of characters, as sorted ranges of code points."""

import functools
import itertools
import sys
from collections.abc import Iterable

import regex

Ranges = tuple[tuple[int, int], ...]  # each with its first and its last
EVERYTHING: Ranges = ((0, 0xD7FF), (0xE000, sys.maxunicode))  # half of a surrogate pair is no character


def union(ranges: Iterable[tuple[int, int]]) -> Ranges:
    merged: list[tuple[int, int]] = []
    for first, last in sorted(ranges):
        if merged and first <= merged[-1][1] + 1:
            merged[-1] = merged[-1][0], max(merged[-1][1], last)
        else:
            merged.append((first, last))
    return tuple(merged)


def among(text: str) -> Ranges:
    return union((ord(character), ord(character)) for character in text)


def between(ranges: Ranges, low: int, high: int) -> Ranges:
    return tuple((max(first, low), min(last, high)) for first, last in ranges if first <= high and last >= low)


def complement(ranges: Ranges) -> Ranges:
    edges = [(-1, -1), *union((*ranges, (0xD800, 0xDFFF))), (sys.maxunicode + 1, 0)]
    return tuple((a[1] + 1, b[0] - 1) for a, b in itertools.pairwise(edges) if a[1] + 1 < b[0])


def without(ranges: Ranges, barred: Ranges) -> Ranges:
    return complement(complement(ranges) + barred)


def has(ranges: Ranges, character: str) -> bool:
    return any(first <= ord(character) <= last for first, last in ranges)


def as_class(ranges: Ranges) -> str:
    """For a regular expression in Python or in Rust."""

    def spelled(code: int) -> str:
        return (
            chr(code) if code < 0x80 and chr(code).isalnum() else f"\\x{code:02x}" if code < 0x80 else f"\\U{code:08x}"
        )

    members = "".join(spelled(first) + f"-{spelled(last)}" * (last > first) for first, last in ranges)
    return f"[{members}]" if members else r"[^\s\S]"


@functools.lru_cache(maxsize=64)
def with_property(name: str) -> Ranges:
    """One of Unicode's, such as L or Script=Greek."""
    try:
        runs = regex.finditer(rf"\p{{{name}}}+", "".join(map(chr, range(sys.maxunicode + 1))))
    except regex.error as error:
        raise ValueError(f"Unicode has no property {name}") from error
    return tuple((run.start(), run.end() - 1) for run in runs)


def in_either_case(ranges: Ranges) -> Ranges:
    cased = regex.findall(as_class(ranges), _cased())
    return union(ranges + among("".join(other for one in cased if len(other := one.swapcase()) == 1)))


@functools.cache
def _cased() -> str:
    return "".join(chr(code) for first, last in with_property("Cased") for code in range(first, last + 1))
