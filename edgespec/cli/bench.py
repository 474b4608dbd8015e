"""edgespec bench"""

import dataclasses
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import click

from edgespec import settings
from edgespec.cli import files, options, terminal
from edgespec.errors import SettingsError
from edgespec.settings import Loading, Sampling, Speculation

LABELS = {"stock": "stock", "auto": "edgespec"}


def plan_settings(
    drafts: Sequence[Path], specs: Sequence[str], kernel_choices: Sequence[str], base: Speculation
) -> Iterator[tuple[str, str, Path | None, Speculation]]:
    """Each setting's name, kernels, draft and speculation."""
    alone = [method for method in settings.METHODS if method != "lookahead" or base.draft_length is None]
    for kernels in kernel_choices:
        label = LABELS[kernels]
        yield f"{label}, plain", kernels, None, Speculation(methods=(), verify=base.verify)
        # Beside our kernels, the stock ones only serve as a yardstick.
        brief = kernels == "stock" and len(kernel_choices) > 1
        for spec in specs or (["auto"] if brief else [*alone, "auto"]):
            speculation = dataclasses.replace(base, methods=options.parse_methods(spec))
            needs_draft = "draft" in (speculation.methods or ())
            if needs_draft and specs and not drafts:
                raise SettingsError(f"--spec {spec} needs a draft model. Give one with --draft.")
            if not needs_draft and not (brief and drafts and speculation.methods is None):
                yield f"{label}, {spec}", kernels, None, speculation
            if needs_draft or speculation.methods is None:
                for draft in drafts[:1] if brief else drafts:
                    names = [other.name for other in drafts]
                    yield (
                        f"{label}, {spec} with {draft if names.count(draft.name) > 1 else draft.name}",
                        kernels,
                        draft,
                        speculation,
                    )


@click.command()
@click.argument("model")
@click.option("--draft", "drafts", multiple=True, metavar="MODEL", help="A draft to try. Repeatable.")
@click.option(
    "--spec",
    "specs",
    multiple=True,
    metavar="auto|METHOD,...",
    help="Methods to compare with plain decoding. Repeatable.  [default: each method alone, and auto]",
)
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
    """Measure MODEL with each method and draft, on llama.cpp's kernels and on edgespec's, and name the fastest."""
    sampling, speculation = options.settings_from(Sampling, flags), options.settings_from(Speculation, flags)
    loading = options.settings_from(Loading, flags)
    settings.check_range("--repeats", flags["repeats"], 1)
    settings.check_range("--max-tokens", sampling.max_tokens, 2)  # a speed needs two tokens
    if sampling.seed is None:
        sampling = dataclasses.replace(sampling, seed=0)  # every setting then writes the same text

    from edgespec.cli import bench_report, bench_runs

    prompts = bench_runs.read_prompts(flags["prompts"] or bench_runs.BUILT_IN)
    target, drafts = files.find_models(flags["model"], *flags["drafts"])
    kernel_choices = [flags["only_kernels"]] if flags["only_kernels"] else list(LABELS)
    planned = list(plan_settings(drafts, flags["specs"], kernel_choices, speculation))

    engines, runners, plain, arguments = {}, {}, {}, {}
    with ExitStack() as processes, terminal.progress_bars() as progress:
        for name, kernels, draft, way in planned:
            # Settings without a draft share the first draft's process, and leave its draft unused.
            key = kernels, draft or next(iter(drafts), None)
            if key not in engines:
                process = bench_runs.engine_process(target, key[1], dataclasses.replace(loading, kernels=kernels))
                engines[key] = processes.enter_context(process)
            if not draft and way.methods is None:
                way = dataclasses.replace(way, methods=settings.WITHOUT_DRAFT)
            runners[name], plain[name] = engines[key](sampling, way), f"{LABELS[kernels]}, plain"
            arguments[name] = ["--draft", str(draft)] if draft else []
            arguments[name] += ["--spec", ",".join(way.methods) or "off"] if way.methods is not None else []
            arguments[name] += ["--kernels", "stock"] if kernels == "stock" else []
        results = bench_runs.alternate(runners, prompts, flags["repeats"], progress)
    summary = bench_report.summarize(results, prompts, next(iter(runners)), plain)
    summary["recommended"] = arguments[max(results, key=lambda name: bench_runs.speed(results[name]) or 0)]
    bench_report.show(summary, flags["as_json"])
