"""A reranker's last layers, which turn a pair's pooled state into a score."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from edgespec.errors import EdgespecError
from edgespec.llama.files.header import Header

Vector = NDArray[np.float64]
ACTIVATIONS: dict[str, Callable[[Vector], Vector]] = {
    "tanh": np.tanh,
    "gelu": lambda values: values * (1 + np.vectorize(math.erf)(values / math.sqrt(2))) / 2,
    "silu": lambda values: values * sigmoid(values),
}
CONVERT_AGAIN = "Take another file of it, or have `edgespec pull hf.co/OWNER/REPO` convert its checkpoint."


def sigmoid(logits: NDArray[np.floating]) -> Vector:
    """In doubles, so that high scores stay apart."""
    return np.exp(-np.logaddexp(0, -logits.astype(np.float64)))


def check_can_score(file: Header) -> None:
    """Before the weights load. llama.cpp would give such a file's pairs numbers that mean nothing."""
    has_hidden, has_output = "cls.weight" in file.tensors, "cls.output.weight" in file.tensors
    if not has_output and not (has_hidden and file.tensors["cls.weight"].shape[0] == 1):
        raise EdgespecError(f"{file.path} cannot score: it lacks a classifier, cls.output.weight. {CONVERT_AGAIN}")
    if file.architecture == "bert" and not has_hidden:
        raise EdgespecError(
            f"{file.path} cannot score: it lacks BERT's pooler, cls.weight, which llama.cpp's converter leaves out. "
            f"{CONVERT_AGAIN}"
        )


def pooling_of(file: Header) -> str:
    if file.architecture == "modern-bert":
        return "cls" if file.count("classifier.pooling_type") == 2 else "mean"
    if file.count("classifier.pooling_type") == 1:
        return "mean"
    return "cls" if file.setting("attention.causal") == "false" else "last"


class Classifier:
    """It takes one state at a time, and no matrix library, so that no score depends on another pair."""

    def __init__(self, file: Header, labels: Sequence[bytes | None]) -> None:
        self._weights = {name: file.values(name).astype(np.float64) for name in file.tensors if name.startswith("cls.")}
        usual = "gelu" if file.architecture == "modern-bert" else "tanh"
        self._activation = ACTIVATIONS[file.setting("classifier.activation") or usual]  # llama.cpp refuses any other
        self._epsilon = float(file.setting("attention.layer_norm_epsilon") or 0)
        if len(labels) > 1 and list(labels) != [b"yes", b"no"]:
            names = ", ".join((label or b"?").decode(errors="replace") for label in labels[:8])
            raise EdgespecError(f"{file.path} sorts texts into classes ({names}), and cannot score. Choose a reranker.")

    def logit(self, state: NDArray[np.float32]) -> float:
        values = state.astype(np.float64)
        if "cls.weight" in self._weights:
            values = self._activation(self._layer("cls", values))
            if (scale := self._weights.get("cls.norm.weight")) is not None:
                values = scale * (values - values.mean()) / math.sqrt(values.var() + self._epsilon)
        if "cls.output.weight" in self._weights:
            values = self._layer("cls.output", values)
        return float(values[0] - values[1] if len(values) == 2 else values[0])  # "yes" against "no"

    def _layer(self, name: str, values: Vector) -> Vector:
        products: Vector = (np.atleast_2d(self._weights[f"{name}.weight"]) * values).sum(1)
        return products + self._weights.get(f"{name}.bias", 0)
