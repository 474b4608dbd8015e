"""Judges one architecture in a process of its own, because a failed assertion in llama.cpp ends a process."""

import multiprocessing
import os
import tempfile
from multiprocessing.connection import Connection
from pathlib import Path

from edgespec.errors import EdgespecError
from edgespec.llama import runtime
from edgespec.llama.files import verdicts
from edgespec.llama.files.verdicts import Verdict
from scripts.check.architectures import models
from scripts.check.architectures.trial import BrokenPromiseError, judge, loaded

TIME_LIMIT = 600  # seconds
# Distances from the stock kernels. With quantised weights, each rounds activations to int8 in its own way.
FLOAT_TOLERANCE, QUANTIZED_TOLERANCE = 0.02, 0.15
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload([__name__])


def failure(cause: str) -> Verdict:
    return Verdict(runs=False, has_guarantee=False, shares_passes=False, cause=cause)


def worst(found: list[Verdict]) -> Verdict:
    return min(found, key=lambda verdict: (verdict.runs, verdict.has_guarantee, verdict.shares_passes))


def smallest_cache(path: Path) -> str:
    try:
        with loaded(path, "stock", "q8_0", 1):
            return "q8_0"
    except EdgespecError:
        return "f16"


def judge_variant(path: Path) -> Verdict:
    try:
        with_floats = judge(path, "f16", 1, FLOAT_TOLERANCE)
        path = models.quantized(path)
        return worst([with_floats, judge(path, smallest_cache(path), 2, QUANTIZED_TOLERANCE)])
    except EdgespecError as error:
        return failure(f"edgespec refuses it: {str(error).replace(str(path), 'it').partition('. ')[0]}")
    except BrokenPromiseError as error:
        raise BrokenPromiseError(f"{path.name}: {error}") from None


def judge_here(writer: Path, name: str, variants: list[str], folder: Path, parent: Connection) -> None:
    def report_abort(message: str) -> None:
        parent.send(failure(f"llama.cpp aborts at one of its own checks, {os.path.basename(message.split(': ')[0])}"))
        os._exit(1)

    verdicts.DATA = folder / "none.json"  # or a model would be refused for what was measured before
    verdicts.DATA.write_text("{}", "utf-8")
    runtime.start()
    runtime.on_abort(report_abort)
    try:
        parent.send(worst([judge_variant(models.write(writer, name, variant, folder)) for variant in variants]))
    except BrokenPromiseError as error:
        parent.send(error)
    except EdgespecError as error:
        parent.send(BrokenPromiseError(f"it has no tiny model ({error}). Give it settings in models.py"))


def judge_apart(writer: Path, name: str, variants: list[str]) -> Verdict | BrokenPromiseError:
    """The worst verdict on any of its variants."""
    receiver, sender = PROCESSES.Pipe(duplex=False)
    with tempfile.TemporaryDirectory() as folder, receiver:
        child = PROCESSES.Process(target=judge_here, args=(writer, name, variants, Path(folder), sender))
        with sender:
            child.start()
        try:
            outcome: Verdict | BrokenPromiseError = (
                receiver.recv() if receiver.poll(TIME_LIMIT) else failure("it hangs")
            )
        except EOFError:
            child.join()
            outcome = BrokenPromiseError(f"its process ended with status {child.exitcode}")
        finally:
            child.kill()
            child.join()
    return outcome
