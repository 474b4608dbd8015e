"""Checks that a model's greedy and seeded text equals that of --spec off, alone and four requests at once.

The prompts are those of `edgespec bench`. The exit status is 1 if any text differs, or if nothing was put to the test.
"""

import argparse
from collections import defaultdict
from pathlib import Path

import edgespec
from edgespec import Loading, Reply, Sampling, Speculation
from edgespec.cli import bench_runs, terminal
from edgespec.evaluation.bench import Prompt

GROUP = 4
SAMPLINGS = {"greedy": {"temperature": 0}, "seeded": {"temperature": 0.8, "seed": 1}}


def answer(engine: edgespec.Engine, prompts: list[Prompt], sampling: Sampling, way: Speculation) -> list[Reply]:
    engine.forget()
    return engine.chat([prompt.messages for prompt in prompts], sampling, way)


def compare(
    engine: edgespec.Engine, prompts: list[Prompt], max_tokens: int, speculation: Speculation
) -> dict[tuple[str, str], list[tuple[Reply, Reply]]]:
    """For each sampling and each way to run, the replies beside those of plain decoding alone."""
    pairs = defaultdict(list)
    for group in (prompts[first : first + GROUP] for first in range(0, len(prompts), GROUP)):
        for name, settings in SAMPLINGS.items():
            sampling = Sampling(**settings, max_tokens=max_tokens)
            plain, alone = (
                [answer(engine, [prompt], sampling, way)[0] for prompt in group]
                for way in (Speculation(methods=()), speculation)
            )
            for way, replies in (("alone", alone), ("four at once", answer(engine, group, sampling, speculation))):
                pairs[name, way] += zip(replies, plain, strict=True)
                for prompt, reply, expected in zip(group, replies, plain, strict=True):
                    if reply.tokens != expected.tokens:
                        print(f"The {name} text differs for {prompt.id}, {way}.", flush=True)
    return pairs


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m scripts.check.speculation", description=__doc__)
    parser.add_argument("model", help="a GGUF file or a catalog name")
    parser.add_argument("--draft", default="auto")
    parser.add_argument("--prompts", type=Path, default=bench_runs.BUILT_IN)
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--draft-length", type=int, help="by default, the planner's trees")
    parser.add_argument("--threads", type=int)
    args = parser.parse_args()
    prompts, loading = bench_runs.read_prompts(args.prompts), Loading(parallel=GROUP, threads=args.threads)
    with edgespec.load(args.model, args.draft, loading) as engine:
        if engine.parallel < GROUP:
            raise SystemExit(f"{args.model} cannot share its passes here, so it has no guarantee to check.")
        pairs = compare(engine, prompts, args.max_tokens, Speculation(draft_length=args.draft_length))

    rows, has_passed = [("text", "requests", "the same", "tokens", "guesses accepted")], True
    for (name, way), found in pairs.items():
        same, replies = sum(reply.tokens == plain.tokens for reply, plain in found), [reply for reply, _ in found]
        accepted, drafted = sum(r.stats.accepted for r in replies), sum(r.stats.drafted for r in replies)
        tokens = sum(len(reply.tokens) for reply in replies)
        rows.append((name, way, f"{same} of {len(found)}", str(tokens), f"{accepted} of {drafted}"))
        has_passed &= same == len(found) and 0 < accepted < drafted
    print(terminal.columns(rows))
    raise SystemExit(not has_passed)


if __name__ == "__main__":
    main()
