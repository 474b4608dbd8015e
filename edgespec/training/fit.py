"""Fits a student to the corpus within a time, and can go on after an interruption."""

import time
from pathlib import Path

import torch

from edgespec.machine import disk
from edgespec.progress import Progress
from edgespec.training.batches import Batch, groups, join, shuffled_groups
from edgespec.training.corpus import SCRATCH, Corpus
from edgespec.training.student import Student

BATCH_TOKENS = {"cpu": 768, "mps": 4096, "cuda": 8192}
WARM_UP, COOL_DOWN = 0.03, 0.6  # shares of the time in which the learning rate rises from 0, and falls to it
SECONDS_BETWEEN_SAVES = 120
MAX_EPOCHS = 12  # after which a small corpus is only learned by heart


def best_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu")


def bfloat16_is_faster(device: torch.device) -> bool:
    """It is twice as fast on some CPUs, and on others it is emulated."""
    if device.type != "cpu":
        return device.type == "cuda" and torch.cuda.is_bf16_supported()
    seconds: dict[torch.dtype, float] = {}
    for kind in (torch.float32, torch.bfloat16) * 3:
        matrix, started = torch.ones(384, 384, dtype=kind), time.perf_counter()
        matrix @ matrix
        seconds[kind] = min(seconds.get(kind, 1e9), time.perf_counter() - started)
    return seconds[torch.bfloat16] < seconds[torch.float32]


class Trainer:
    def __init__(self, student: Student, corpus: Corpus, checkpoint: Path, seconds: float) -> None:
        self.device = best_device()
        self._student, self._corpus, self._checkpoint = student.to(self.device), corpus, checkpoint
        self._halved = bfloat16_is_faster(self.device)
        matrices, vectors = ([p for p in student.parameters() if (p.ndim > 1) == wanted] for wanted in (True, False))
        parts = [{"params": matrices, "weight_decay": student.weight_decay}, {"params": vectors, "weight_decay": 0.0}]
        self._optimizer = torch.optim.AdamW(parts, betas=(0.9, 0.98), fused=self.device.type != "mps")
        self.seconds, self.progress, self.tokens = seconds, 0.0, 0
        if checkpoint.exists():
            saved = torch.load(checkpoint, self.device, weights_only=True)
            student.load_state_dict(saved["student"])
            self._optimizer.load_state_dict(saved["optimizer"])
            self.seconds, self.progress, self.tokens = saved["counts"]

    def run(self, report: Progress) -> None:
        student, most = self._student, MAX_EPOCHS * self._corpus.tokens("train")
        saved = time.monotonic()
        started = saved - self.progress * self.seconds
        examples = shuffled_groups(
            self._corpus.files("train"), BATCH_TOKENS[self.device.type], student.reads_states, self.tokens
        )
        try:
            while self.progress < 1:
                self._step(batch := join(next(examples), student.lag, self.device))
                self.tokens += int((batch.top_probs[:, 0] > 0).sum())
                self.progress = min(1, max((time.monotonic() - started) / self.seconds, self.tokens / most))
                report("Fitting", int(1000 * self.progress), 1000)
                if time.monotonic() > saved + SECONDS_BETWEEN_SAVES:
                    self._save()
                    saved = time.monotonic()
        finally:
            self._save()

    def acceptance(self) -> float:
        """Of its first guess, on the held-out examples."""
        student, right, asked = self._student, 0, 0
        with torch.no_grad(), self._precision():
            for examples in groups(self._corpus.files("held"), BATCH_TOKENS[self.device.type], student.reads_states):
                counts = student.count_right(join(examples, student.lag, self.device))
                right, asked = right + counts[0], asked + counts[1]
        return right / max(1, asked)

    def _step(self, batch: Batch) -> None:
        rate = self._student.learning_rate * min(1, 0.01 + self.progress / WARM_UP, (1 - self.progress) / COOL_DOWN)
        for group in self._optimizer.param_groups:
            group["lr"] = rate
        with self._precision():
            loss = self._student.loss(batch, self.progress)
        self._optimizer.zero_grad()
        loss.backward()  # type: ignore[no-untyped-call]
        if torch.nn.utils.clip_grad_norm_(self._student.parameters(), 1.0).isfinite():
            self._optimizer.step()

    def _precision(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self._halved)

    def _save(self) -> None:
        state = {"student": self._student.state_dict(), "optimizer": self._optimizer.state_dict()}
        with disk.replacing(self._checkpoint, SCRATCH) as file:
            torch.save(state | {"counts": (self.seconds, self.progress, self.tokens)}, file)
