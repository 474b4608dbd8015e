"""Writes the terminal for the numbers of a shape. Bounds are compared digit by digit, and so hold exactly."""

import functools
import json
import math
import sys
from fractions import Fraction

from edgespec.sampling.json_schema.shapes import Number, Rational
from edgespec.sampling.lark import Lark, quoted

# A model can fall into a run of digits, so a number has an end. 256 bits take 78 digits.
MAX_DIGITS = 80  # before the point
MAX_PLACES = 40  # after it
MAX_DIGITS_OF_A_MULTIPLE = 24
MAX_STEP = 100_000  # that is left to llguidance, whose time for a mask grows with it
MAX_REMAINDERS = 6000  # terminals for one `multipleOf`. Each stands for a place and a remainder
LARGEST, SMALLEST = Fraction(repr(sys.float_info.max)), Fraction("5e-324")  # that a client reads as finite, and not 0
WHOLE = f"(0|[1-9][0-9]{{0,{MAX_DIGITS - 1}}})"
PLACES = rf"\.[0-9]{{1,{MAX_PLACES}}}"
Span = tuple[Rational, Rational]  # its ends belong to it


def number_terminal(lark: Lark, number: Number) -> str:
    if number.step and (remainders := remainders_of(number.step)):
        return multiples(lark, number, number.step, remainders)
    return lark.terminal(in_range(number))


@functools.lru_cache(maxsize=64)
def in_range(number: Number) -> str:
    ways = [f"{sign} ({plain(span, f'/{WHOLE}/')})" for sign, span in by_sign(integers_of(number))]
    for sign, span in [] if number.is_integer else by_sign(reals_of(number)):
        ways += [f"{sign} ({way})" for way in (plain(span, f"/{WHOLE}{PLACES}/"), *scientific(span)) if way]
    return " | ".join(ways)


def spellings_of(value: Rational) -> list[str]:
    """Of a constant."""
    if isinstance(value, int):
        return [str(value)]
    whole, places = digits_of(abs(value), max(places_of(value), 1))
    return list(dict.fromkeys([repr(float(value)), f"{'-' * (value < 0)}{whole}{'.' * bool(places)}{places}"]))


def integers_of(number: Number, unit: Rational = 1, digits: int = MAX_DIGITS) -> Span:
    """The least and the greatest multiple of `unit` in its range."""
    low, high = -((10**digits - 1) // unit) * unit, (10**digits - 1) // unit * unit
    if number.low is not None:
        low = max(low, (number.low // unit + 1 if number.excludes_low else -(-number.low // unit)) * unit)
    if number.high is not None:
        high = min(high, (-(-number.high // unit) - 1 if number.excludes_high else number.high // unit) * unit)
    return low, high


def reals_of(number: Number) -> Span:
    """A client reads these as doubles. So one that would be rounded to an excluded bound is left out."""

    def end(bound: Rational | None, is_excluded: bool, inwards: int) -> Rational:
        if bound is None or not -LARGEST < bound < LARGEST:
            return -inwards * LARGEST if bound is None else bound
        return Fraction(repr(math.nextafter(bound, inwards * math.inf))) if is_excluded else bound

    low, high = end(number.low, number.excludes_low, 1), end(number.high, number.excludes_high, -1)
    return max(low, -LARGEST), min(high, LARGEST)


def by_sign(span: Span) -> list[tuple[str, Span]]:
    """Each sign, in Lark, with the magnitudes that may follow it."""
    low, high = span
    positive: list[tuple[str, Span]] = [('""', (max(low, 0), high))] if max(low, 0) <= high else []
    return [*positive, ('"-"', (max(-high, 0), -low))] if low < 0 and low <= high else positive


def plain(span: Span, form: str) -> str:
    """The magnitudes in that span, of those that the regular expression `form` spells without an exponent."""
    unit = Fraction(1, 10**MAX_PLACES)
    low, high = math.ceil(span[0] / unit) * unit, math.floor(span[1] / unit) * unit
    if low > high or low >= 10**MAX_DIGITS:
        return ""
    bounds = [at_least(*digits_of(low))] if low else []
    bounds += [at_most(*digits_of(high))] if high < 10**MAX_DIGITS - 1 else []
    return " & ".join([form, *bounds])


def scientific(span: Span) -> list[str]:
    """Only a number with one digit before its point can be compared with a bound by its exponent."""
    ways = [f"/{WHOLE}({PLACES})?[eE][+-]?[0-9]{{1,2}}/"] if span == (0, LARGEST) else []
    low, high = max(span[0], SMALLEST), span[1]
    if low > high:
        return ways
    first, last = exponent_of(low), exponent_of(high)
    for least, most in dict.fromkeys([(first, first), (first + 1, last - 1), (last, last)]):
        mantissas = max(Fraction(1), low / Fraction(10) ** least), min(Fraction(10), high / Fraction(10) ** most)
        if least <= most and (mantissa := plain(mantissas, f"/[1-9]({PLACES})?/")):
            exponents = (
                f"{'/[+]?/' if sign == quoted('') else sign} /0{{0,2}}/ ({plain(span, f'/{WHOLE}/')})"
                for sign, span in by_sign((least, most))
            )
            ways.append(f"({mantissa}) /[eE]/ ({' | '.join(exponents)})")
    return ways


def at_least(whole: str, places: str) -> str:
    ways = [f"[0-9]{{{len(whole) + 1},}}", *differing(whole, 1, is_padded=True)]
    tails = [*differing(places, 1, is_padded=False), f"{places}[0-9]*"]
    same = whole + (rf"\.({'|'.join(tails)})" if places else r"(\.[0-9]+)?")
    return rf"/({'|'.join(ways)})(\.[0-9]+)?|{same}/"


def at_most(whole: str, places: str) -> str:
    ways = [f"[0-9]{{1,{len(whole) - 1}}}"] * (len(whole) > 1) + differing(whole, -1, is_padded=True)
    tails = [*differing(places, -1, is_padded=False), *(places[:at] for at in range(1, len(places))), f"{places}0*"]
    lower = rf"({'|'.join(ways)})(\.[0-9]+)?|" if ways else ""
    return rf"/{lower}{whole}(\.({'|'.join(tails)}))?/"


def differing(digits: str, direction: int, is_padded: bool) -> list[str]:
    """Patterns for the digits that first differ from these in that direction. Padded ones have the same length."""
    ways = []
    for at, digit in enumerate(map(int, digits)):
        low, high = (digit + 1, 9) if direction > 0 else (0, digit - 1)
        if low <= high:
            ways.append(f"{digits[:at]}[{low}-{high}][0-9]" + (f"{{{len(digits) - at - 1}}}" if is_padded else "*"))
    return ways


def digits_of(magnitude: Rational, places: int = MAX_PLACES) -> tuple[str, str]:
    """Before the point, and after it without zeros at the end."""
    whole, rest = divmod(int(magnitude * 10**places), 10**places)
    return str(whole), f"{rest:0{places}}".rstrip("0")


def places_of(value: Rational) -> int:
    return next(places for places in range(sys.maxsize) if 10**places % value.denominator == 0)


def exponent_of(magnitude: Rational) -> int:
    guess = len(str(magnitude.numerator)) - len(str(magnitude.denominator))
    return guess - (magnitude < Fraction(10) ** guess)


@functools.lru_cache(maxsize=16)
def remainders_of(step: Fraction) -> list[set[int]] | None:
    """For each count of digits still to come, the remainders that these can have. None if there are too many.

    A multiple is read as a whole number, with as many places as the step has.
    """
    places = places_of(step)
    modulus, levels = int(step * 10**places), [{0}]
    for place in range(MAX_DIGITS_OF_A_MULTIPLE + places):
        # The digits before them add a multiple of 10 ** (place + 1), and the sum must leave no remainder.
        common = math.gcd(modulus, 10 ** (place + 1))
        reached = {(rest + digit * 10**place) % modulus for rest in levels[-1] for digit in range(10)}
        levels.append({remainder for remainder in reached if remainder % common == 0})
        if places > MAX_PLACES or sum(map(len, levels)) > MAX_REMAINDERS:
            return None
    return levels


def multiples(lark: Lark, number: Number, step: Fraction, levels: list[set[int]]) -> str:
    places = places_of(step)
    modulus = int(step * 10**places)
    sides = by_sign(integers_of(number, step, MAX_DIGITS_OF_A_MULTIPLE))
    longest = len(str(int(max(high for _, (_, high) in sides))))
    rests, starts = {0: lark.terminal("/0*/" if places else r"/(\.0+)?/")}, []  # terminals, by their remainder
    for place, remainders in enumerate(levels[1 : longest + places + 1]):
        longer = {}
        for remainder in sorted(remainders):
            tails = ((digit, rests.get((remainder - digit * 10**place) % modulus)) for digit in range(10))
            body = " | ".join(f'"{digit}" {tail}' for digit, tail in tails if tail)
            body = f'"." ({body})' if place + 1 == places else body
            longer[remainder] = lark.terminal(body + ' | ""' * (place < places and not remainder))  # zeros are implied
        rests = longer
        starts += [rests[0]] if place >= places else []
    form = f"/{WHOLE}/" if number.is_integer else f"/{WHOLE}({PLACES})?/"
    magnitudes = lark.terminal(" | ".join(starts))
    return lark.terminal(" | ".join(f"{sign} ({plain(span, form)} & {magnitudes})" for sign, span in sides))


def needs_a_rule(number: Number) -> bool:
    """Whether its step has too many remainders for a terminal."""
    return number.step is not None and not remainders_of(number.step)


def can_enforce(step: Fraction) -> bool:
    """llguidance's own rule for multiples refuses many valid numbers unless the step is whole."""
    return bool(remainders_of(step)) or (step.denominator == 1 and step <= MAX_STEP)


def number_rule(lark: Lark, number: Number) -> str:
    """llguidance computes the remainders itself, but holds the bounds in doubles."""
    step = number.step or 1
    low, high = integers_of(number, step, sys.float_info.dig)
    schema = {"type": "integer", "minimum": int(low), "maximum": int(high), "multipleOf": int(step)}
    return lark.rule(f"%json {json.dumps(schema | {'x-guidance': {'whitespace_flexible': False}})}")


def can_be_written(number: Number) -> bool:
    """Whether any number has this shape, within the limits on digits."""
    if number.step:
        digits = sys.float_info.dig if needs_a_rule(number) else MAX_DIGITS_OF_A_MULTIPLE
        return bool(by_sign(integers_of(number, number.step, digits)))
    return bool(by_sign(integers_of(number)) or (not number.is_integer and by_sign(reals_of(number))))
