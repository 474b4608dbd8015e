"""The pipeline that all kinds share: write a corpus, fit a student, write its file, and try that out."""

import hashlib
import shutil
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

import torch
from filelock import FileLock, Timeout

from edgespec.errors import EdgespecError
from edgespec.llama.header import Header
from edgespec.llama.model_file import ModelFile
from edgespec.machine import cpu
from edgespec.machine.memory import in_words
from edgespec.pipeline import Pipeline
from edgespec.progress import Progress
from edgespec.settings import Loading
from edgespec.store import draft_kinds, drafts, gguf_files, trained
from edgespec.training import material
from edgespec.training.corpus import Corpus
from edgespec.training.distill import Distilled
from edgespec.training.eagle import Eagle
from edgespec.training.fit import Fitting
from edgespec.training.kangaroo import Kangaroo
from edgespec.training.medusa import Medusa
from edgespec.training.student import Lesson, Student
from edgespec.training.trial import Trial, try_out

KINDS: dict[str, type[Eagle | Medusa | Kangaroo | Distilled]] = {
    "eagle": Eagle,
    "medusa": Medusa,
    "kangaroo": Kangaroo,
    "distill": Distilled,
}
TOKENS = 500_000
TEXT_SHARE = 0.5  # of the time, at most
STORED_PER_SCORED = 1.5  # tokens: prompts are kept too


@dataclass(frozen=True)
class Order:
    target: Path
    kind: str | None  # None writes the corpus alone
    draft: Path | None
    output: Path | None
    material: material.Material
    work: Path
    minutes: float
    tokens: int | None
    threads: int | None


@dataclass(frozen=True)
class Result:
    acceptance_before: float | None  # of a draft that was tuned
    acceptance: float  # by the training code
    trial: Trial


def train(order: Order, notify: Callable[[str], None], progress: Progress) -> Result | None:
    with ExitStack() as resources:
        target = resources.enter_context(closing(ModelFile(order.target)))
        draft = resources.enter_context(closing(drafts.open_checked(target, order.draft))) if order.draft else None
        check_models(order.kind, target, draft)
        (folder := order.work / order.material.key(target)).mkdir(parents=True, exist_ok=True)
        try:
            resources.enter_context(FileLock(folder / "lock", timeout=0))
        except Timeout:
            raise EdgespecError(
                f"Another `edgespec train` is at work in {folder}. Wait for it, or give another --work."
            ) from None
        corpus = Corpus(folder)
        seconds = 60 * order.minutes - write_text(order, target, corpus, progress)
        notify(f"The corpus has {corpus.tokens('train'):,} tokens, and {corpus.tokens('held'):,} held out, in {folder}")
        if not corpus.files("train") or not corpus.files("held"):
            raise EdgespecError("The target gave too little text to learn from. Give more prompts or text.")
        if not order.kind or not order.output:
            return None

        torch.set_num_threads(order.threads or cpu.usable_cores())
        torch.manual_seed(0)
        student = KINDS[order.kind](Lesson(target, draft, corpus, material.taps_for(target)))
        start = draft and (trained.fingerprint(draft), draft.size)
        mark = hashlib.sha256(repr((start, order.minutes, corpus.tokens())).encode()).hexdigest()[:8]
        fitting = Fitting(student, corpus, checkpoint := folder / f"{order.kind}-{mark}.pt", max(seconds, 1))
        notify(
            f"Fitting on the {fitting.device.type.upper()}"
            + (f", from {fitting.progress:.0%} on." if fitting.progress else ".")
        )
        before = fitting.acceptance() if draft and not fitting.progress else None
        fitting.run(progress)
        record = trained.Record(
            order.kind, trained.name_of(target), trained.fingerprint(target), round(fitting.acceptance(), 3)
        )
        scratch = resources.enter_context(tempfile.TemporaryDirectory(prefix=".train-", dir=order.output.parent))
        write_file(student, record, made := Path(scratch, order.output.name))
        del student, fitting
        loading = Loading(context_size=material.LONGEST_EXAMPLE, threads=order.threads)
        with closing(Pipeline(order.target, made, loading, lambda _: None)) as pipeline:
            trial = try_out(pipeline, corpus, progress)
        made.replace(order.output)
        checkpoint.unlink()
        return Result(before, record.acceptance, trial)


def check_models(kind: str | None, target: ModelFile, draft: Header | None) -> None:
    if kind and KINDS[kind].reads_states and (reason := draft_kinds.why_no_states(target)):
        raise EdgespecError(f"--kind {kind} cannot be made for {target.path}: {reason}. --kind distill needs none.")
    if kind and target.count("embedding_length") % 32:
        raise EdgespecError(f"The width of {target.path} is not a multiple of 32, so its draft could not be quantised.")
    if kind:
        KINDS[kind].check(target, draft)


def write_text(order: Order, target: ModelFile, corpus: Corpus, progress: Progress) -> float:
    """Unless the corpus is finished, or as large as was asked. Returns the seconds that count against this run."""
    has = corpus.tokens()
    is_enough = max(has, corpus.finished) >= order.tokens if order.tokens else corpus.finished
    missing = 0 if is_enough else max(0, (order.tokens or TOKENS) - has)
    check_room(order, target, corpus, int(missing * STORED_PER_SCORED) * material.bytes_per_token(target))
    if is_enough:
        return 0
    if corpus.finished:
        corpus.note(0, finished=0)
    seconds = 60 * order.minutes * (TEXT_SHARE if order.kind else 1)
    material.write_corpus(target, order.material, corpus, order.tokens or TOKENS, seconds, order.threads, progress)
    return min(corpus.seconds, seconds)


def check_room(order: Order, target: ModelFile, corpus: Corpus, corpus_bytes: int) -> None:
    # A student has some 16 weights for each square of the width, and each is saved with two moments, twice over.
    checkpoints = 16 * target.count("embedding_length") ** 2 * 12 * 2 if order.kind else 0
    needs = [
        (corpus.folder, corpus_bytes + checkpoints, "Free some space, lower --tokens, or give --work on another disk.")
    ]
    if order.output:
        needs.append(
            (
                order.output.parent,
                (order.draft or order.target).stat().st_size // (1 if order.draft else 3),
                "Free some space.",
            )
        )
    for folder, needed, remedy in needs:
        if (free := shutil.disk_usage(folder).free) < needed:
            raise EdgespecError(
                f"Training needs {in_words(needed)} in {folder}, and {in_words(free)} is free. {remedy}"
            )


def write_file(student: Student, record: trained.Record, output: Path) -> None:
    metadata, tensors = student.export()
    metadata |= gguf_files.typed(record.metadata() | {"general.name": f"{record.kind} draft for {record.target_name}"})
    gguf_files.write_gguf(output, metadata, tensors)
