"""Measures edgespec beside llama-server, built from the pinned source, in alternating runs.

Every setting has a process of its own, and answers each prompt from empty caches. Both programs count tokens a
second from the first generated token to the last. Speed-ups are against llama-server's best setting.
"""

import argparse
import statistics
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from llama_server import command_for, post, serving

from edgespec.chat.messages import as_json
from edgespec.cli import bench_report, bench_runs, terminal
from edgespec.drafters.registry import WITHOUT_DRAFT
from edgespec.engine.loading.memory_plan import DEFAULT_CONTEXT
from edgespec.evaluation.bench import Prompt, Runner, alternate, speed
from edgespec.llama.files.header import Header
from edgespec.llama.tokens.vocabulary_match import is_shared
from edgespec.machine import cpu
from edgespec.message import Message
from edgespec.replies import Reply, Stats
from edgespec.settings import Loading, Sampling, Speculation
from edgespec.store.draft_kinds import method_of

DRAFT = ["--spec-type", "draft-simple"]
EAGLE = ["--spec-type", "draft-eagle3"]
LOOKUP = ["--spec-type", "ngram-simple"]
METHODS = {
    "plain": [],
    "draft": DRAFT,
    "draft-if-sure": [*DRAFT, "--spec-draft-n-max", "8", "--spec-draft-p-min", "0.75"],
    "eagle-1": [*EAGLE, "--spec-draft-n-max", "1"],
    "eagle-3": [*EAGLE, "--spec-draft-n-max", "3"],
    "eagle-if-sure": [*EAGLE, "--spec-draft-p-min", "0.75"],
    "lookup": LOOKUP,
    "lookup-short": [*LOOKUP, "--spec-ngram-simple-size-n", "3", "--spec-ngram-simple-size-m", "3"],
}
# Flash attention is llama-server's default, but on some CPUs a short context is faster without.
SERVER_SETTINGS = {
    name + suffix: ["--flash-attn", flash, *flags]
    for name, flags in METHODS.items()
    for suffix, flash in (("", "off"), ("-flash", "on"))
}


@contextmanager
def llama_server(command: list[str], sampling: Sampling) -> Iterator[Runner]:
    def run(prompt: Prompt) -> Reply:
        text = post(f"{url}/apply-template", {"messages": list(map(as_json, prompt.messages))})["prompt"]
        knobs = {name: getattr(sampling, name) for name in ("temperature", "top_k", "top_p", "min_p", "seed")}
        request = {"prompt": text, "n_predict": sampling.max_tokens, "cache_prompt": False, "return_tokens": True}
        answer = post(f"{url}/completion", request | knobs)
        timings = answer["timings"]
        accepted = timings.get("draft_n_accepted", 0)
        counts = timings["predicted_n"] - accepted, timings.get("draft_n", 0), accepted
        stats = Stats(*counts, Counter(any=len(answer["tokens"])), seconds=timings["predicted_ms"] / 1e3)
        return Reply(timings["prompt_n"], tokens=answer["tokens"], stats=stats)

    with serving(command) as url:
        yield run


def median_ratio(ours: list[list[Reply]], theirs: list[list[Reply]]) -> float:
    pairs = ((speed([one]), speed([other])) for one, other in zip(ours, theirs, strict=True))
    return statistics.median(one / other for one, other in pairs if one and other)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a GGUF file or a catalog name")
    parser.add_argument("--draft", default="auto")
    parser.add_argument("--system", help="a system message for every prompt, such as /no_think")
    parser.add_argument("--prompts", type=Path, help="by default, the 14 of the headline")
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--temp", type=float, default=0.0)
    parser.add_argument("--threads", type=int, default=cpu.usable_cores())
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--peers", nargs="+", choices=SERVER_SETTINGS, default=list(SERVER_SETTINGS))
    parser.add_argument("--chains", nargs="+", type=int, default=[], help="also run edgespec with these draft lengths")
    parser.add_argument("--json", action="store_true")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    target, drafts = bench_runs.find_drafts(args.model, [args.draft])
    draft = drafts[0] if drafts else None
    prompts = bench_runs.read_prompts(args.prompts)
    if args.system:
        prompts = [replace(prompt, messages=(Message("system", args.system), *prompt.messages)) for prompt in prompts]
    sampling = Sampling(temperature=args.temp, max_tokens=args.max_tokens, seed=0)
    common = command_for(target, args.threads, DEFAULT_CONTEXT)

    runners, plain = {}, {}
    with ExitStack() as processes, terminal.progress_bars() as progress:
        for name in dict.fromkeys(["plain", *args.peers]):
            flags = SERVER_SETTINGS[name]
            if name.startswith(("draft", "eagle")):
                if not draft or not is_shared(Header(target), Header(draft)):  # llama-server would refuse it
                    continue
                if name.startswith("eagle") != (method_of(Header(draft)) == "eagle"):
                    continue
                flags = [*flags, "--model-draft", str(draft)]
                flags += ["--spec-draft-sampling", "probabilistic"] if args.temp else []
            runners[f"llama-server, {name}"] = processes.enter_context(llama_server(common + flags, sampling))
            plain[f"llama-server, {name}"] = "llama-server, plain"
        theirs = list(runners)
        loading = Loading(threads=args.threads)
        alone = processes.enter_context(bench_runs.engine_process(target, None, loading))
        runners["edgespec, --spec off"] = alone.runner(sampling, Speculation(methods=()))
        runners["edgespec, no draft model"] = alone.runner(sampling, Speculation(methods=WITHOUT_DRAFT))
        if draft:
            pair = processes.enter_context(bench_runs.engine_process(target, draft, loading))
            runners["edgespec, with the draft"] = pair.runner(sampling, Speculation())
            for length in args.chains:
                runners[f"edgespec, chain of {length}"] = pair.runner(sampling, Speculation(draft_length=length))
        plain |= {name: "edgespec, --spec off" for name in runners if name not in theirs}
        results = alternate(runners, prompts, args.repeats, progress)

    for name in theirs:
        if ("draft" in name or "eagle" in name) and not any(
            reply.stats.drafted for repeats in results[name] for reply in repeats
        ):
            raise SystemExit(f"{name} drafted nothing, so the comparison would not be fair.")
    best = max(theirs, key=lambda name: speed(results[name]) or 0)
    bench_report.show(bench_report.summarize(results, prompts, best, plain), args.json)
    if not args.json:
        for name in (name for name in results if name not in theirs):
            print(f"{name}: the median over the prompts is {median_ratio(results[name], results[best]):.2f}x")


if __name__ == "__main__":
    main()
