"""The pictures of `simulate` and `bench`."""

import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from edgespec.evaluation.simulate import Simulation
from edgespec.planner import theory

LENGTHS = (1, 2, 4, 8)


def literal(text: str) -> str:
    return text.replace("$", r"\$")  # matplotlib reads what stands between two as mathematics


def grouped_bars(axes: Axes, groups: Sequence[str], series: Mapping[str, Sequence[float]]) -> None:
    width = 0.8 / len(series)
    for index, (name, values) in enumerate(series.items()):
        places = np.arange(len(groups)) + (index - (len(series) - 1) / 2) * width
        axes.bar(places, values, width, label=literal(name), hatch="//" * (index >= 10))  # there are ten colours
    axes.set_xticks(range(len(groups)), list(map(literal, groups)))


def save(figure: Figure, path: Path) -> None:
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
        axes.set_ylim(bottom=0)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # of a name in a script that the font lacks
        figure.savefig(path, dpi=110)


def draw_simulation(
    path: Path, simulation: Simulation, alpha: float, gamma: int, step_cost: float, pass_costs: list[float]
) -> None:
    figure = Figure((14, 4.2), layout="constrained")
    shares, tokens, speed = figure.subplots(1, 3)
    series = {"target": simulation.target_probs, "draft": simulation.draft_probs, "sampled": simulation.frequencies}
    grouped_bars(shares, [str(token) for token in range(len(simulation.target_probs))], series)
    shares.set(title="What is sampled follows the target", xlabel="token", ylabel="probability")
    alphas = np.linspace(0, 1, 101).tolist()
    for length in sorted({*LENGTHS, gamma}):
        tokens.plot(alphas, [theory.tokens_per_pass(a, length) for a in alphas], label=f"gamma = {length}")
        speed.plot(
            alphas, [theory.speed_ups(a, step_cost, pass_costs)[length] for a in alphas], label=f"gamma = {length}"
        )
    tokens.plot([alpha], [simulation.tokens_per_pass], "ko", label=f"simulated, gamma = {gamma}")
    tokens.set(title="Tokens a pass", xlabel="acceptance, alpha", ylabel="tokens")
    speed.axhline(1, color="grey", linestyle=":", label="plain decoding")
    speed.set(
        title=f"Speed-up, with a draft's step at {step_cost:.2f} of a pass", xlabel="acceptance, alpha", ylabel="factor"
    )
    for axes in figure.axes:
        axes.legend(frameon=False)
    save(figure, path)


def draw_bench(path: Path, summary: dict[str, Any], pass_seconds: Mapping[str, list[float]]) -> None:
    figure = Figure((14, 5.5), layout="constrained")
    speed, cost = figure.subplots(1, 2, width_ratios=(2, 1))
    settings = summary["settings"]
    series = {setting["name"]: [value or 0 for value in setting["categories"].values()] for setting in settings}
    grouped_bars(speed, list(settings[0]["categories"]), series)
    speed.set(title="Speed by category", ylabel="tokens a second")
    speed.legend(frameon=False, ncols=2, loc="upper center", bbox_to_anchor=(0.5, -0.07))
    for name, seconds in pass_seconds.items():
        cost.plot(range(1, len(seconds) + 1), np.multiply(seconds, 1000), "o-", label=f"{name} kernels")
    cost.set(title="Cost of the target's pass by width", xlabel="tokens in the pass", ylabel="milliseconds")
    cost.legend(frameon=False)
    save(figure, path)
