"""What a chain of drafted tokens should gain, if each has the same chance; see docs/internals/exactness.md."""

from collections.abc import Sequence


def tokens_per_pass(acceptance: float, length: int) -> float:
    return sum(acceptance**count for count in range(length + 1))


def speed_ups(acceptance: float, step_cost: float, pass_costs: Sequence[float]) -> list[float]:
    """For each length of draft from 0. pass_costs[n] is of a pass with n drafted tokens, and step_cost of the draft."""
    return [
        tokens_per_pass(acceptance, length) * pass_costs[0] / (length * step_cost + cost)
        for length, cost in enumerate(pass_costs)
    ]
