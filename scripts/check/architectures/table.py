"""Writes the verdicts as a page of the manual, and as the data that `edgespec inspect` reads."""

import json
import textwrap
from dataclasses import asdict, replace

from edgespec.llama.files.verdicts import DATA, REMARKS, Verdict
from scripts.check.architectures.models import APART
from scripts.llama_source import ROOT, pinned_version

PAGE = ROOT / "docs/architectures.md"
# What lies behind a no, where the trial can name only the first operation that it saw.
COMPRESSED = "llama.cpp keeps its states, which compress runs of cells"
INDEXED = "llama.cpp keeps its recurrent states, because they share a memory with an indexer's cache"
CAUSES = {
    "chameleon": "llama.cpp hides its tokens for images only in the first logits of a pass",
    "deepseek4": COMPRESSED,
    "deepseek41": COMPRESSED,
    "glm5-next": INDEXED,
    "kimi-k31": INDEXED,
    "minimax-01": "llama.cpp builds its linear attention from products that span a whole pass",
    "qwen4exp": INDEXED,
    "zaya1": "llama.cpp keeps its recurrent states, because one convolution over its tokens feeds another",
}
TEMPLATE = """\
# Architectures

The pinned llama.cpp has {total} architectures that generate text. Of those, {runs} run, {exact} ({share:.0%}) have the
guarantee, and {shared} share passes. `edgespec inspect MODEL` says the same of one file, and names its architecture.

- **Guarantee**: speculation leaves the text as it is, because a token's logits do not depend on the rest of its pass.
- **Shares passes**: several requests run at once. Without that, they take turns.

Both need edgespec's kernels, and every layer on the CPU.

## With both

{whole}

{remarks}

## The rest

| Architecture | Runs | Guarantee | Shares passes | Cause |
|---|---|---|---|---|
{rest}

## Not counted

These do not write text by themselves.

{apart}

## How it is measured

`python -m scripts.check.architectures` writes this page, here for llama-cpp-python {version} on the {kernels} kernels.
It gives each architecture a tiny model with random weights, from the settings in llama.cpp's `test-llama-archs`, both
dense and with experts where it can be either. Each runs once in F32, and once in Q4_0 with a Q8_0 cache if it can.

The logits must agree with those of llama.cpp's own kernels. They must also have the same bits at every width, after a
cut, in a tree, after a saved copy is restored, and beside another request that scatters their cells. The text is longer
than the model's sliding window, and than what its indexer chooses.

A tiny model cannot show how well a trained one guesses, or a variant that other settings select. A reply's statistics
say whether the guarantee held for it, and `edgespec check` tests a file.
"""


def explained(name: str, verdict: Verdict) -> Verdict:
    return replace(verdict, cause=CAUSES.get(name, verdict.cause)) if verdict.runs and verdict.cause else verdict


def listed(names: list[str]) -> str:
    return ", ".join(f"`{name}`" for name in sorted(names))


def wrapped(text: str, indent: str = "") -> str:
    return textwrap.fill(text, 120, subsequent_indent=indent, break_on_hyphens=False)


def row(verdict: Verdict, names: list[str]) -> str:
    answers = ("yes" if answer else "no" for answer in (verdict.runs, verdict.has_guarantee, verdict.shares_passes))
    return f"| {listed(names)} | {' | '.join(answers)} | {verdict.cause} |"


def page(verdicts: dict[str, Verdict], kernels: str) -> str:
    groups: dict[Verdict, list[str]] = {}
    for name, verdict in sorted(verdicts.items()):
        groups.setdefault(verdict, []).append(name)
    exact = sum(verdict.has_guarantee for verdict in verdicts.values())
    return TEMPLATE.format(
        total=len(verdicts),
        runs=sum(verdict.runs for verdict in verdicts.values()),
        exact=exact,
        share=exact / len(verdicts),
        shared=sum(verdict.shares_passes for verdict in verdicts.values()),
        whole=wrapped(listed(groups.pop(Verdict(), []))),
        remarks="\n\n".join(wrapped(f"Of `{name}`: {remark}") for name, remark in REMARKS.items()),
        rest="\n".join(row(verdict, names) for verdict, names in groups.items()),
        apart="\n".join(wrapped(f"- {kind}: {listed(names.split())}.", "  ") for kind, names in APART.items()),
        version=pinned_version(),
        kernels=kernels,
    )


def write(verdicts: dict[str, Verdict], kernels: str) -> None:
    PAGE.write_text(page(verdicts, kernels), "utf-8")
    lines = [f"  {json.dumps(n)}: {json.dumps(asdict(v))}" for n, v in sorted(verdicts.items()) if v != Verdict()]
    DATA.write_text("{\n" + ",\n".join(lines) + "\n}\n", "utf-8")
