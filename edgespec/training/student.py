"""What every kind of drafter has in common while it learns."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import gguf
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from edgespec.llama.files.header import Header
from edgespec.store.gguf_files import Metadata, Tensors, copy_metadata, typed
from edgespec.training import layers
from edgespec.training.batches import Batch
from edgespec.training.corpus import Corpus, load

HEAD_VOCABULARY = 8192  # a head scores only the tokens that the target used most
QUANTISED = gguf.GGMLQuantizationType


@dataclass(frozen=True)
class Lesson:
    target: Header
    draft: Header | None  # to start from
    corpus: Corpus
    taps: tuple[int, ...]  # whose states the corpus has


class Guess(NamedTuple):
    """A state for each row of a batch, before the output's norm."""

    states: Tensor
    ahead: int = 0  # it is for the token that the target chose this many rows later
    importance: float = 1.0


class Student(nn.Module, ABC):
    lag = 0  # tokens by which the target's states are behind, when it drafts
    reads_states = True
    learning_rate = 1e-3
    weight_decay = 0.1
    epsilon = 1e-5
    output: Tensor
    tokens: Tensor  # that the rows of `output` stand for
    rows: Tensor  # of `output` for each token; -1 for one that it lacks

    def __init__(self, model: Header, tokens: np.ndarray | None = None) -> None:
        """It keeps `model`'s output matrix as it is, or the rows of these tokens."""
        super().__init__()
        self.learned = nn.ParameterDict()
        tokens = np.arange(model.vocab_size) if tokens is None else tokens
        name = "output.weight" if "output.weight" in model.tensors else "token_embd.weight"
        rows = torch.full((model.vocab_size,), -1).index_put((torch.tensor(tokens),), torch.arange(len(tokens)))
        for key, value in (("output", model.values(name, tokens)), ("tokens", tokens), ("rows", rows.numpy())):
            self.register_buffer(key, torch.tensor(value), persistent=False)

    @classmethod
    def check(cls, target: Header, draft: Header | None) -> None:
        """Refuses models that this kind cannot be made from, before any work is done."""

    @abstractmethod
    def guesses(self, batch: Batch, progress: float) -> list[Guess]:
        """The one for the next token first. `progress` goes from 0 to 1 over the training."""

    @abstractmethod
    def export(self) -> tuple[Metadata, Tensors]: ...

    def learn(self, name: str, start: Tensor) -> None:
        self.learned[name.replace(".", "/")] = nn.Parameter(start)

    def weight(self, name: str) -> Tensor | None:
        """By its name in the file."""
        found: Tensor | None = self.learned.get(name.replace(".", "/"))
        return found

    def learned_values(self) -> dict[str, np.ndarray]:
        return {name.replace("/", "."): weight.detach().cpu().numpy() for name, weight in self.learned.items()}

    def fresh_output_norm(self) -> Tensor:
        """It lets a state spread the logits as widely as a sure guess needs, whatever the output matrix's scale."""
        spread = (self.output - self.output.mean(0)).square().sum(1).mean().sqrt()
        return torch.full((self.output.shape[1],), 2.0) / spread

    def logits(self, states: Tensor) -> Tensor:
        return functional.linear(layers.norm(states, self.weight("output_norm.weight"), self.epsilon), self.output)

    def loss(self, batch: Batch, progress: float) -> Tensor:
        """The cross-entropy against the target's likeliest tokens."""
        total = batch.top_probs.new_zeros(())
        for states, ahead, importance in self.guesses(batch, progress):
            (at,) = ((batch.top_probs[:, 0] > 0) & (batch.remaining >= ahead)).nonzero(as_tuple=True)
            logits, rows = self.logits(states[at]), self.rows[batch.top_ids[at + ahead]]
            logprobs = functional.log_softmax(logits, -1, dtype=torch.float32).gather(1, rows.clamp(min=0))
            total = total - importance * (batch.top_probs[at + ahead] * (rows >= 0) * logprobs).sum() / max(1, len(at))
        return total

    def count_right(self, batch: Batch) -> tuple[int, int]:
        """How many first guesses are the target's favourite, and how many a run would ask for."""
        scored = batch.top_probs[:, 0] > 0
        asked = scored & scored.roll(1) & (batch.positions > 0)
        guessed = self.tokens[self.logits(self.guesses(batch, 0)[0].states[asked]).argmax(-1)]
        return int((guessed == batch.top_ids[asked, 0]).sum()), int(asked.sum())


def random_matrix(rows: int, columns: int, gain: float = 1.0) -> Tensor:
    return torch.randn(rows, columns) * (gain / math.sqrt(columns))


def common_tokens(lesson: Lesson) -> np.ndarray:
    mass = np.zeros(lesson.target.vocab_size)
    for example in (load(path, with_states=False) for path in lesson.corpus.files("train")):
        np.add.at(mass, example.top_ids.ravel(), example.top_probs.ravel().astype(np.float64))
    return np.sort(np.argsort(-mass, kind="stable")[:HEAD_VOCABULARY])


def state_sizes(lesson: Lesson) -> Tensor:
    """The usual root mean square of each tapped layer's state. A text's first token has a far larger one."""
    states = torch.from_numpy(load(lesson.corpus.files("train")[0]).states.view(np.int16)).view(torch.bfloat16).float()
    return states.view(len(states), len(lesson.taps), -1).square().mean(-1).sqrt().median(0).values


def quantised(values: dict[str, np.ndarray], finer: tuple[str, ...] = ()) -> Tensors:
    """Matrices get 4 bits, or 8 if they are among the `finer`."""
    tensors = {}
    for name, array in values.items():
        kind = QUANTISED.F32 if array.ndim == 1 else QUANTISED.Q8_0 if name in finer else QUANTISED.Q4_0
        tensors[name] = gguf.quantize(np.ascontiguousarray(array, np.float32), kind), kind
    return tensors


def export_head(
    student: Student, lesson: Lesson, architecture: str, settings: dict[str, object], tensors: Tensors
) -> tuple[Metadata, Tensors]:
    """Adds the target's vocabulary, and the part of its output matrix that the head uses."""
    settings = settings | {"target_hidden_size": lesson.target.count("embedding_length")}
    metadata = {key: value for key, value in copy_metadata(lesson.target.path).items() if key.startswith("tokenizer.")}
    metadata |= typed({"general.architecture": architecture} | {f"{architecture}.{k}": v for k, v in settings.items()})
    output = quantised({"output.weight": student.output.float().cpu().numpy()})
    return metadata, {**tensors, **output, "d2t": (student.tokens.cpu().numpy().astype(np.int64), QUANTISED.I64)}
