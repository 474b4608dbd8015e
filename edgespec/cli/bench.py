"""edgespec bench"""

import dataclasses
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import click

from edgespec import settings
from edgespec.cli import files, options, terminal
from edgespec.errors import SettingsError
from edgespec.settings import Loading, Sampling, Speculation


@click.command()
@click.argument("model")
@click.option("--draft", metavar="MODEL", help="A small model with the same vocabulary.")
@click.option(
    "--prompts",
    type=click.Path(path_type=Path, readable=False),
    help="JSON Lines, each with `messages` and maybe `id` and `category`.  [default: 14 built-in prompts]",
)
@click.option("--repeats", default=1, help="Times to answer each prompt; the median counts.")
@click.option("-n", "--max-tokens", default=128, help="End each reply after this many tokens.")
@click.option("--temp", "temperature", default=0.0, help="Temperature; 0 is greedy.")
@options.sampling
@options.speculation
@options.loading
@click.option(
    "--kernels",
    "only_kernels",
    type=click.Choice(settings.KERNELS),
    help="Measure only these kernels.  [default: both]",
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of tables.")
def bench(**flags: Any) -> None:  # noqa: ANN401 - click passes the flags by name
    """Measure MODEL with and without speculation, on llama.cpp's kernels and on edgespec's."""
    sampling, speculation = options.settings_from(Sampling, flags), options.settings_from(Speculation, flags)
    loading = options.settings_from(Loading, flags)
    settings.check_range("--repeats", flags["repeats"], 1)
    settings.check_range("--max-tokens", sampling.max_tokens, 2)  # a speed needs two tokens
    if sampling.seed is None:
        sampling = dataclasses.replace(sampling, seed=0)  # every setting then writes the same text

    from edgespec.cli import bench_report, bench_runs

    prompts = bench_runs.read_prompts(flags["prompts"] or bench_runs.BUILT_IN)
    target, draft = files.find_models(flags["model"], flags["draft"])
    if not target:
        raise SettingsError("MODEL cannot be none. Give the path of a GGUF file, or a catalog name.")

    runners, plain = {}, {}
    with ExitStack() as processes, terminal.progress_bars() as progress:
        for kernels in [flags["only_kernels"]] if flags["only_kernels"] else ["stock", "auto"]:
            process = bench_runs.engine_process(target, draft, dataclasses.replace(loading, kernels=kernels))
            runner = processes.enter_context(process)
            label = "stock" if kernels == "stock" else "edgespec"
            variants = {"plain": Speculation(methods=(), verify=speculation.verify)}
            if draft:
                variants["speculative"] = speculation
            for name, variant in variants.items():
                runners[f"{label}, {name}"] = runner(sampling, variant)
                plain[f"{label}, {name}"] = f"{label}, plain"
        results = bench_runs.alternate(runners, prompts, flags["repeats"], progress)
    bench_report.show(bench_report.summarize(results, prompts, next(iter(runners)), plain), flags["as_json"])
