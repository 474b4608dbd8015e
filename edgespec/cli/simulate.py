"""edgespec simulate"""

import json
from typing import TYPE_CHECKING, Any

import click

from edgespec import Loading, SettingsError, Speculation
from edgespec.cli import opening, options, terminal
from edgespec.planner import theory
from edgespec.settings import MAX_DRAFT_LENGTH, check_range

if TYPE_CHECKING:
    from edgespec.evaluation.simulate import Simulation

STEP_COST = 0.1
LONGEST_SHOWN = 8  # unless --gamma or the best length is longer
LONGEST_MEASURED = 15


@click.command(
    epilog=options.examples(
        "simulate --alpha 0.7 --gamma 5 --plot theory.png", "simulate --measure smollm2:1.7b --draft smollm2:135m"
    )
)
@click.option("--alpha", default=0.7, help="The chance that a drafted token is accepted.")
@click.option("--gamma", default=5, help="Tokens drafted in each round.")
@click.option("--cost", type=float, help=f"Of a draft's step, in passes of the target.  [default: {STEP_COST}]")
@click.option("--rounds", default=10_000, help="Rounds to simulate.")
@click.option("--seed", default=0)
@click.option(
    "--measure",
    metavar="MODEL",
    shell_complete=options.complete_model,
    help="Time this model's passes, which otherwise all cost 1.",
)
@click.option("--draft", metavar="MODEL", shell_complete=options.complete_model, help="Time this draft's step too.")
@options.plot
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of tables.")
def simulate(**flags: Any) -> None:  # noqa: ANN401 - click passes the flags by name
    """Run the real verifier on toy distributions, and compare it with the theory. It needs no model."""
    alpha, gamma = flags["alpha"], flags["gamma"]
    check_range("--alpha", alpha, 0, 1)
    check_range("--gamma", gamma, 0, MAX_DRAFT_LENGTH)
    check_range("--cost", flags["cost"], 0)
    check_range("--rounds", flags["rounds"], 100, 1_000_000)
    check_range("--seed", flags["seed"], 0, 2**64 - 1)
    if flags["draft"] and (not flags["measure"] or flags["cost"] is not None):
        raise SettingsError("--draft is timed beside --measure, in place of --cost. Give --measure, and no --cost.")

    from edgespec.evaluation import simulate as simulator

    step_cost, pass_costs = costs(flags["measure"], flags["draft"], flags["cost"], gamma)
    speed_ups = theory.speed_ups(alpha, step_cost, pass_costs)
    best = speed_ups.index(max(speed_ups))
    simulation = simulator.simulate(alpha, gamma, flags["rounds"], flags["seed"])
    figures = {
        "alpha": alpha,
        "gamma": gamma,
        "cost": step_cost,
        "tokens_per_pass": theory.tokens_per_pass(alpha, gamma),
        "simulated_tokens_per_pass": simulation.tokens_per_pass,
        "standard_error": simulation.standard_error,
        "speedup": speed_ups[gamma],
        "best_gamma": best,
        "best_speedup": speed_ups[best],
        "p_value": simulation.fit.p_value,
        "pass_costs": pass_costs,
    }
    terminal.write((json.dumps(figures) if flags["as_json"] else report(figures, simulation, speed_ups)) + "\n")
    if flags["plot"]:
        from edgespec.cli import plots

        plots.draw_simulation(flags["plot"], simulation, alpha, gamma, step_cost, pass_costs)


def costs(model: str | None, draft: str | None, step_cost: float | None, gamma: int) -> tuple[float, list[float]]:
    """Of a draft's step, and of a pass with each number of drafted tokens."""
    step_cost = STEP_COST if step_cost is None else step_cost
    if not model:
        return step_cost, [1.0] * (MAX_DRAFT_LENGTH + 1)
    with opening.open_engine(opening.find_spec(model, draft or "none", Loading(parallel=1), Speculation())) as engine:
        seconds = engine.time_passes(max(gamma, LONGEST_MEASURED) + 1)
    if engine.draft and "draft" not in seconds:
        raise SettingsError(
            f"{engine.draft} is a head, which cannot be timed alone. Give --cost, as `edgespec train` reported it."
        )
    one = seconds["target"][0]
    return seconds["draft"][0] / one if "draft" in seconds else step_cost, [time / one for time in seconds["target"]]


def report(figures: dict[str, Any], simulation: "Simulation", speed_ups: list[float]) -> str:
    alpha, gamma, best, fit = figures["alpha"], figures["gamma"], figures["best_gamma"], simulation.fit
    shares = {"target": simulation.target_probs, "draft": simulation.draft_probs, "sampled": simulation.frequencies}
    distributions = [["token", *map(str, range(len(simulation.target_probs)))]]
    distributions += [[name, *(f"{share:.3f}" for share in row)] for name, row in shares.items()]
    lengths = [("gamma", "tokens a pass", "pass's cost", "speed-up", "")]
    for length in sorted({*range(LONGEST_SHOWN + 1), gamma, best}):
        numbers = theory.tokens_per_pass(alpha, length), figures["pass_costs"][length], speed_ups[length]
        lengths.append(
            (str(length), f"{numbers[0]:.2f}", f"{numbers[1]:.2f}", f"{numbers[2]:.2f}x", "best" * (length == best))
        )
    return "\n\n".join(
        [
            terminal.columns(distributions),
            f"Sampled against target: chi-squared {fit.chi_squared:.1f} on {fit.degrees} degrees, "
            f"p = {fit.p_value:.2f}, largest error {fit.largest_error:.4f}.\n"
            f"Tokens a pass for alpha = {alpha:g} and gamma = {gamma}: "
            f"{figures['tokens_per_pass']:.2f} by the formula, {simulation.tokens_per_pass:.2f} simulated "
            f"(standard error {simulation.standard_error:.2f}).",
            f"With a draft's step at {figures['cost']:.2f} of a pass:\n{terminal.columns(lengths)}",
        ]
    )
