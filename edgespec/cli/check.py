"""edgespec check"""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from edgespec import EdgespecError, Loading, Message, Sampling, SettingsError, Speculation
from edgespec.cli import opening, options, terminal
from edgespec.settings import check_range

if TYPE_CHECKING:
    from edgespec.evaluation.check import Comparison
    from edgespec.evaluation.frequencies import Sampled
    from edgespec.evaluation.texts import Difference

PROMPTS = {
    "code": "Write a Python function that counts the vowels in a string, and another that counts the consonants.",
    "fact": "Why do leaves change colour in autumn?",
    "story": "Begin a story about a clockmaker.",
}


@click.command(epilog=options.examples("check smollm2:1.7b --draft smollm2:135m", "check model.gguf --kernels stock"))
@options.model
@options.draft
@click.option("--prompts", type=options.TEXT_FILE, help="JSON Lines, as for bench.  [default: 3 built-in prompts]")
@click.option("-n", "--max-tokens", default=64, help="End each reply after this many tokens.")
@click.option("--temp", "temperature", default=Sampling.temperature, help="Of the seeded text.")
@click.option("--seed", default=0, help="Of the seeded text and of the samples.")
@click.option("--samples", default=3000, help="Continuations to draw under each rule.")
@options.methods
@options.loading
@options.kernels
@options.verbose
def check(**flags: Any) -> None:  # noqa: ANN401 - click passes the flags by name
    """Test on your own files that speculation does not change what MODEL says.

    Greedy and seeded text must equal that of plain decoding, and sampled continuations must come as often as the
    model says they should. The exit status is 1 if anything differs.
    """
    sampling, speculation = options.settings_from(Sampling, flags), options.settings_from(Speculation, flags)
    loading = options.settings_from(Loading, flags)
    check_range("--samples", flags["samples"], 100, 1_000_000)
    if speculation.methods == ():
        raise SettingsError("--spec off leaves nothing to check. Leave it out.")

    from edgespec.evaluation import check as proof

    order = proof.Order(read_prompts(flags["prompts"]), sampling, speculation.methods, flags["samples"])
    spec = opening.find_spec(flags["model"], flags["draft"], loading, speculation)
    with terminal.progress_bars(passing=True) as progress:
        comparisons, sampled = proof.check(spec, order, terminal.notify, progress)
    terminal.write(f"{text_table(comparisons)}\n\n{frequency_table(sampled)}\n\n")
    terminal.write(verdict(comparisons, sampled) + "\n")


def read_prompts(path: Path | None) -> list[tuple[str, tuple[Message, ...]]]:
    from edgespec.cli import bench_runs

    if path:
        return [(prompt.id, prompt.messages) for prompt in bench_runs.read_prompts(path)]
    return [(name, (Message("user", text),)) for name, text in PROMPTS.items()]


def describe(difference: "Difference | None") -> str:
    if not difference:
        return "same"
    plain, drafted = (repr(text) if text else "the end" for text in (difference.plain, difference.drafted))
    return (
        f"DIFFERS at position {difference.position}: {drafted} for {plain}; gap between the top two logits "
        f"{difference.top_gap:.3f}, margin {difference.margin:.3f}: {'rounding' if difference.is_rounding else 'a bug'}"
    )


def text_table(comparisons: "list[Comparison]") -> str:
    rows = [
        (
            c.prompt,
            c.sampling,
            str(c.draft_length or "auto"),
            str(c.tokens),
            f"{c.stats.accepted} of {c.stats.drafted}",
            describe(c.difference),
        )
        for c in comparisons
    ]
    return terminal.columns([("prompt", "text", "draft length", "tokens", "accepted", "against plain decoding"), *rows])


def frequency_table(sampled: "list[Sampled]") -> str:
    rows = [
        (
            *(s.rule, f"{s.stats.accepted} of {s.stats.drafted}", f"{s.fit.chi_squared:.1f}", str(s.fit.degrees)),
            *(f"{s.fit.p_value:.3f}", f"{s.fit.kl_divergence:.4f}", f"{s.fit.largest_error:.4f}"),
            "fits" if s.fit.passes else "BIASED",
        )
        for s in sampled
    ]
    head = "rule", "accepted", "chi-squared", "degrees", "p", "KL divergence", "largest error", "frequencies"
    return terminal.columns([head, *rows])


def verdict(comparisons: "list[Comparison]", sampled: "list[Sampled]") -> str:
    differences = [c.difference for c in comparisons if c.difference]
    if not all(s.fit.passes for s in sampled):
        raise EdgespecError(
            "The sampled frequencies do not fit. That happens by chance once in 500 checks: "
            "if it does with another --seed too, it is a bug in edgespec. Use --spec off, and report it."
        )
    if not all(difference.is_rounding for difference in differences):
        raise EdgespecError(
            "The text differs by more than rounding, which is a bug in edgespec. Use --spec off, and report it."
        )
    if differences:
        raise EdgespecError(
            f"{len(differences)} of {len(comparisons)} texts differ, each at a near tie, because these kernels round "
            "by a pass's width. For identical text, use edgespec's kernels on a model for which `edgespec inspect` "
            "promises it."
        )
    if not any(c.stats.drafted for c in comparisons) and not any(s.stats.drafted for s in sampled):
        raise EdgespecError(
            "Nothing was drafted, so nothing was tested. Give a --draft, another --spec, or a larger -n."
        )
    return "Passed: speculation changed nothing."
