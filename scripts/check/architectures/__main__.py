"""Measure, for each architecture of the pinned llama.cpp, whether it runs, has the guarantee and shares passes.

python -m scripts.check.architectures                 writes docs/architectures.md, and the data for `inspect`
python -m scripts.check.architectures llama mamba2    only prints the verdicts on these

It fails, and writes nothing, if a model's logits are wrong, or change although it claims the guarantee.
"""

import argparse
import sys
from concurrent.futures import ThreadPoolExecutor

from edgespec.kernels.loader import Kernels
from edgespec.llama import runtime
from edgespec.llama.files.verdicts import Verdict
from edgespec.machine import cpu
from scripts.check.architectures import models, table
from scripts.check.architectures.child import judge_apart
from scripts.check.architectures.trial import BrokenPromiseError


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m scripts.check.architectures", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="ARCHITECTURE")
    parser.add_argument("--jobs", type=int, default=cpu.usable_cores(), help="architectures at once")
    options = parser.parse_args()
    if options.jobs < 1:
        parser.error("--jobs must be at least 1")
    if not isinstance(kernels := runtime.start(), Kernels):
        sys.exit(f"There is nothing to measure: {kernels}.")
    variants = models.text_architectures(writer := models.build_writer())
    if unknown := [name for name in options.names if name not in variants]:
        parser.error(f"{table.PAGE.name} counts no architecture named {', '.join(unknown)}")

    def judge(name: str) -> Verdict | BrokenPromiseError:
        outcome = judge_apart(writer, name, variants[name])
        said = (outcome.cause or "yes") if isinstance(outcome, Verdict) else f"BROKEN: {outcome}"
        print(f"{name}: {said}\n", end="", flush=True)
        return outcome

    names = options.names or list(variants)
    with ThreadPoolExecutor(options.jobs) as pool:
        outcomes = zip(names, pool.map(judge, names), strict=True)
        verdicts = {name: table.explained(name, found) for name, found in outcomes if isinstance(found, Verdict)}
    if broken := [name for name in names if name not in verdicts]:
        sys.exit(f"Mend these first: {', '.join(broken)}.")
    if not options.names:
        table.write(verdicts, kernels.chosen_set())


if __name__ == "__main__":
    main()
