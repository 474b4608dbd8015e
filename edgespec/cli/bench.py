"""edgespec bench"""

import dataclasses
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import click

from edgespec import settings
from edgespec.cli import flag_values, opening, options, terminal
from edgespec.drafters import registry
from edgespec.errors import SettingsError
from edgespec.settings import Loading, Sampling, Speculation, check_draft, may_use_draft

LABELS = {"stock": "stock", "auto": "edgespec"}
WIDEST_DRAWN = 12


@dataclasses.dataclass(frozen=True)
class Setting:
    kernels: str
    spec: str  # as --spec takes it
    draft: Path | None = None
    automatic: tuple[str, ...] | None = None  # what `auto` stands for, where its process holds an unused draft

    def name(self, drafts: Sequence[Path]) -> str:
        name = f"{LABELS[self.kernels]}, {'plain' if self.spec == 'off' else self.spec}"
        if not self.draft:
            return name
        is_ambiguous = [other.name for other in drafts].count(self.draft.name) > 1
        return f"{name} with {self.draft if is_ambiguous else self.draft.name}"

    def speculation(self, base: Speculation) -> Speculation:
        methods = flag_values.parse_methods(self.spec)
        methods = self.automatic if methods is None else methods
        return dataclasses.replace(base, methods=methods, draft_length=None if methods == () else base.draft_length)

    def flags(self, base: Speculation) -> list[str]:
        """That make `edgespec run` do the same."""
        methods = self.speculation(base).methods
        return [
            *(["--draft", str(self.draft)] if self.draft else ["--draft", "none"] if methods is None else []),
            *(["--spec", ",".join(methods) or "off"] if methods is not None else []),
            *(["--draft-length", str(length)] if (length := self.speculation(base).draft_length) is not None else []),
            *(["--kernels", "stock"] if self.kernels == "stock" else []),
        ]


def plan_settings(
    drafts: Sequence[Path], own: Sequence[str], specs: Sequence[str], kernels: str, brief: bool, base: Speculation
) -> Iterator[Setting]:
    """`own` are the methods in the target's own file. With `brief`, only what serves as a yardstick."""
    yield Setting(kernels, "off")
    if brief and not specs:
        yield Setting(kernels, "auto", next(iter(drafts), None))
        return
    alone = [method for method in ("draft", *own, *registry.FREE) if method != "lookahead" or base.draft_length is None]
    for spec in specs or [*alone, "auto"]:
        speculation = dataclasses.replace(base, methods=flag_values.parse_methods(spec))
        check_draft(speculation, bool(drafts) or not specs)
        if speculation.methods is None or not may_use_draft(speculation):
            yield Setting(kernels, spec, automatic=(*own, *registry.WITHOUT_DRAFT) if drafts else None)
        if may_use_draft(speculation):
            yield from (Setting(kernels, spec, draft) for draft in drafts)


def own_methods(target: Path, draft: Path | None) -> list[str]:
    from edgespec.llama.files.header import Header
    from edgespec.store import draft_kinds

    return ["mtp"] * draft_kinds.uses_mtp(Header(target), Header(draft) if draft else None)


@click.command(
    epilog=options.examples(
        "bench smollm2:1.7b --draft smollm2:135m", "bench model.gguf --prompts mine.jsonl --spec lookup --json"
    )
)
@options.model
@click.option(
    "--draft", "drafts", multiple=True, metavar="MODEL", help="A draft to try, or none. Repeatable.  [default: auto]"
)
@click.option(
    "--spec",
    "specs",
    multiple=True,
    metavar="auto|METHOD,...",
    help="Methods to compare with plain decoding. Repeatable.  [default: each method alone, and auto]",
)
@click.option(
    "--prompts",
    type=options.TEXT_FILE,
    help="JSON Lines, each with `messages` and maybe `id` and `category`.  [default: the built-in prompts]",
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
@options.plot
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of tables.")
def bench(**flags: Any) -> None:  # noqa: ANN401 - click passes the flags by name
    """Measure MODEL with each method and draft, on llama.cpp's kernels and on edgespec's, and name the fastest."""
    sampling, speculation = options.settings_from(Sampling, flags), options.settings_from(Speculation, flags)
    loading = options.settings_from(Loading, flags)
    settings.check_range("--repeats", flags["repeats"], 1)
    settings.check_range("--max-tokens", sampling.max_tokens, 2)  # a speed needs two tokens
    if loading.rpc and (not flags["only_kernels"] or len(flags["drafts"]) > 1):
        raise SettingsError(
            "A worker serves one process at a time. With --rpc, give --kernels and at most one --draft."
        )
    if sampling.seed is None:
        sampling = dataclasses.replace(sampling, seed=0)  # every setting then writes the same text

    from edgespec.cli import bench_report, bench_runs
    from edgespec.evaluation.bench import alternate, speed

    prompts = bench_runs.read_prompts(flags["prompts"] or bench_runs.BUILT_IN)
    spec = opening.find_spec(flags["model"], "none", loading, Speculation())
    target, drafts = spec.target, bench_runs.find_drafts(spec.target, flags["drafts"] or ["auto"])
    own = own_methods(target, next(iter(drafts), None))
    kernel_choices = [flags["only_kernels"]] if flags["only_kernels"] else list(LABELS)
    planned = {
        setting.name(drafts): setting
        for kernels in kernel_choices
        for setting in plan_settings(
            drafts, own, flags["specs"], kernels, kernels == "stock" != flags["only_kernels"], speculation
        )
    }

    engines, runners = {}, {}
    with ExitStack() as processes, terminal.progress_bars() as progress:
        for name, setting in planned.items():
            # Settings without a draft share the first draft's process, and leave its draft unused.
            kernels, draft = key = setting.kernels, setting.draft or next(iter(drafts), None)
            if key not in engines:
                process = bench_runs.engine_process(
                    dataclasses.replace(spec.with_loading(kernels=kernels), draft=draft)
                )
                engines[key] = processes.enter_context(process)
            runners[name] = engines[key].runner(sampling, setting.speculation(speculation))
        results = alternate(runners, prompts, flags["repeats"], progress)
        one_of_each = {LABELS[kernels]: engine for (kernels, _), engine in engines.items() if flags["plot"]}
        pass_seconds = {label: engine.time_passes(WIDEST_DRAWN) for label, engine in one_of_each.items()}
    plain = {name: Setting(setting.kernels, "off").name(drafts) for name, setting in planned.items()}
    summary = bench_report.summarize(results, prompts, next(iter(runners)), plain)
    fastest = planned[max(results, key=lambda name: speed(results[name]) or 0)]
    summary["recommended"] = fastest.flags(speculation)
    bench_report.show(summary, flags["as_json"])
    if flags["plot"]:
        from edgespec.cli import plots

        plots.draw_bench(flags["plot"], summary, pass_seconds)
