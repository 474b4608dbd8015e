"""The library's Embedder and Reranker."""

import logging
import os
from collections.abc import Callable, Collection, Generator, Iterable, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from edgespec.engine.embedding.classifier import sigmoid
from edgespec.engine.embedding.core import EmbeddingCore
from edgespec.errors import SettingsError
from edgespec.llama.encoder import Encoded, Floats
from edgespec.llama.files.purpose import Purpose
from edgespec.progress import Progress, no_progress
from edgespec.settings import Loading, check_function, check_type

log = logging.getLogger("edgespec")
LOADING = Loading()
Self = TypeVar("Self", bound="LoadedModel")


class LoadedModel:
    def __init__(
        self,
        purpose: Purpose,
        model: str | os.PathLike[str],
        loading: Loading,
        pooling: str | None,
        on_notice: Callable[[str], None] | None,
        on_progress: Progress | None,
    ) -> None:
        check_type("model", model, str | os.PathLike, "a path or a name")
        check_type("loading", loading, Loading, "an edgespec.Loading")
        check_function("on_notice", on_notice)
        check_function("on_progress", on_progress)
        notify, progress = on_notice or log.warning, on_progress or no_progress
        self._core = EmbeddingCore(os.fspath(model), loading, notify, progress, purpose, pooling)
        self.model: Path = self._core.model
        self.context_size: int = self._core.context_size

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Frees the model. Calls that other threads are waiting for end with an error."""
        self._core.close()

    def _outputs(
        self, texts: Iterable[Encoded], count: int, stage: str, on_progress: Progress | None
    ) -> Generator[tuple[slice, Floats], None, None]:
        check_function("on_progress", on_progress)
        done = 0
        for outputs in self._core.outputs(texts):
            yield slice(done, done := done + len(outputs)), outputs
            (on_progress or no_progress)(stage, done, count)


class Embedder(LoadedModel):
    """An embedding model, by its path or by any name that `edgespec embed` takes. Close it, or use a `with` block.

    Any thread may call it. `pooling` is mean, cls or last, for a file that does not say. The other arguments are as
    for `load`.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        loading: Loading = LOADING,
        *,
        pooling: str | None = None,
        on_notice: Callable[[str], None] | None = None,
        on_progress: Progress | None = None,
    ) -> None:
        super().__init__("embedding", model, loading, pooling, on_notice, on_progress)
        self.dimensions: int = self._core.dimensions
        self.pooling: str = self._core.pooling
        self.normalizes: bool = self._core.normalizes

    def embed(
        self,
        texts: str | Iterable[str | Sequence[int]],
        *,
        truncate: bool = False,
        dimensions: int | None = None,
        normalize: bool | None = None,
        on_progress: Progress | None = None,
    ) -> NDArray[np.float32]:
        """A text's vector, or a row for each of several texts or lists of token ids.

        A text longer than `context_size` raises PromptTooLongError, unless it is to be cut with `truncate`.
        `dimensions` keeps the first numbers of each vector. `normalize` overrides what the file says.
        """
        check_type("truncate", truncate, bool, "True or False")
        check_type("normalize", normalize, bool | None, "True, False or None")
        core, given = self._core, [texts] if isinstance(texts, str) else listed("texts", texts)
        core.check_dimensions(dimensions)
        prepared = (
            core.prepare(text, "The text" if isinstance(texts, str) else f"texts[{index}]", truncate)
            for index, text in enumerate(given)
        )
        vectors = np.empty((len(given), dimensions or self.dimensions), np.float32)
        with closing(self._outputs(prepared, len(given), "Embedding", on_progress)) as parts:
            for rows, outputs in parts:
                vectors[rows] = core.vectors(outputs, dimensions, normalize)
        return vectors[0] if isinstance(texts, str) else vectors

    def encode(self, text: str) -> list[int]:
        """The tokens that the model would read, with its marks, however many they are."""
        check_type("text", text, str, "a text")
        return self._core.marks.start + self._core.tokenize(text) + self._core.marks.end


class Reranker(LoadedModel):
    """A model that scores how well a document answers a query. It is loaded and closed as an Embedder is."""

    def __init__(
        self,
        model: str | os.PathLike[str],
        loading: Loading = LOADING,
        *,
        on_notice: Callable[[str], None] | None = None,
        on_progress: Progress | None = None,
    ) -> None:
        super().__init__("reranking", model, loading, None, on_notice, on_progress)

    def score(
        self,
        query: str,
        documents: Iterable[str],
        *,
        truncate: bool = False,
        raw: bool = False,
        on_progress: Progress | None = None,
    ) -> NDArray[np.float64]:
        """Each document's relevance from 0 to 1, in their order. `raw` gives the logits of those numbers."""
        check_type("query", query, str, "a text")
        check_type("truncate", truncate, bool, "True or False")
        check_type("raw", raw, bool, "True or False")
        logits = np.empty(len(given := listed("documents", documents)))
        pairs = self._core.prepare_pairs(query, given, truncate)
        with closing(self._outputs(pairs, len(given), "Scoring", on_progress)) as parts:
            for rows, outputs in parts:
                logits[rows] = outputs[:, 0]
        return logits if raw else sigmoid(logits)

    def rank(
        self, query: str, documents: Iterable[str], *, truncate: bool = False, on_progress: Progress | None = None
    ) -> NDArray[np.intp]:
        """The documents' indices, the most relevant first."""
        logits = self.score(query, documents, truncate=truncate, raw=True, on_progress=on_progress)
        return np.argsort(-logits, kind="stable")


Item = TypeVar("Item")


def listed(name: str, given: Iterable[Item]) -> Collection[Item]:
    if isinstance(given, str | bytes | Mapping | set) or not isinstance(given, Iterable):
        raise SettingsError(f"`{name}` must be a list of texts, not {type(given).__name__}.")
    return given if isinstance(given, Collection) else list(given)
