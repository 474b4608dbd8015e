"""The library's Embedder and Reranker."""

import logging
import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import aclosing, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from edgespec.engine.embedding.classifier import sigmoid
from edgespec.engine.embedding.core import EmbeddingCore
from edgespec.errors import SettingsError
from edgespec.llama.encoder import Encoded, Floats
from edgespec.llama.files.purpose import Purpose
from edgespec.progress import Progress, no_progress
from edgespec.settings import Loading, check_function, check_type
from edgespec.store import model_settings

log = logging.getLogger("edgespec")
LOADING = Loading()
Self = TypeVar("Self", bound="LoadedModel")
Result = TypeVar("Result")


@dataclass
class Job(Generic[Result]):
    """One call's texts, and what becomes of their outputs."""

    stage: str
    texts: Iterable[Encoded]
    size: int
    put: Callable[[slice, Floats], None]
    result: Callable[[], Result]
    done: int = 0

    def take(self, outputs: Floats, on_progress: Progress | None) -> None:
        self.put(slice(self.done, self.done + len(outputs)), outputs)
        self.done += len(outputs)
        (on_progress or no_progress)(self.stage, self.done, self.size)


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
        self._core = EmbeddingCore(
            model_settings.of(os.fspath(model)), None, loading, notify, progress, purpose, pooling
        )
        self.model: Path = self._core.model
        self.context_size: int = self._core.context_size

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Frees the model. Calls that other threads are waiting for end with an error."""
        self._core.close()

    def _finished(self, job: Job[Result], on_progress: Progress | None) -> Result:
        check_function("on_progress", on_progress)
        with closing(self._core.outputs(job.texts)) as parts:
            for outputs in parts:
                job.take(outputs, on_progress)
        return job.result()

    async def _awaited(self, job: Job[Result], on_progress: Progress | None) -> Result:
        check_function("on_progress", on_progress)
        async with aclosing(self._core.awaited_outputs(job.texts)) as parts:
            async for outputs in parts:
                job.take(outputs, on_progress)
        return job.result()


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
        return self._finished(self._embedding(texts, truncate, dimensions, normalize), on_progress)

    async def aembed(
        self,
        texts: str | Iterable[str | Sequence[int]],
        *,
        truncate: bool = False,
        dimensions: int | None = None,
        normalize: bool | None = None,
        on_progress: Progress | None = None,
    ) -> NDArray[np.float32]:
        """As `embed`, for `await`. Cancelling it drops the texts that are left."""
        return await self._awaited(self._embedding(texts, truncate, dimensions, normalize), on_progress)

    def encode(self, text: str) -> list[int]:
        """The tokens that the model would read, with its marks, however many they are."""
        check_type("text", text, str, "a text")
        return self._core.marks.start + self._core.tokenize(text) + self._core.marks.end

    def _embedding(
        self, texts: str | Iterable[str | Sequence[int]], truncate: bool, dimensions: int | None, normalize: bool | None
    ) -> Job[NDArray[np.float32]]:
        check_type("truncate", truncate, bool, "True or False")
        check_type("normalize", normalize, bool | None, "True, False or None")
        core, given = self._core, [texts] if isinstance(texts, str) else listed("texts", texts)
        core.check_dimensions(dimensions)
        prepared = (
            core.prepare(text, "The text" if isinstance(texts, str) else f"texts[{index}]", truncate)
            for index, text in enumerate(given)
        )
        vectors = np.empty((len(given), dimensions or self.dimensions), np.float32)

        def put(rows: slice, outputs: Floats) -> None:
            vectors[rows] = core.vectors(outputs, dimensions, normalize)

        return Job("Embedding", prepared, len(given), put, lambda: vectors[0] if isinstance(texts, str) else vectors)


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
        return self._finished(self._scoring(query, documents, truncate, raw), on_progress)

    async def ascore(
        self,
        query: str,
        documents: Iterable[str],
        *,
        truncate: bool = False,
        raw: bool = False,
        on_progress: Progress | None = None,
    ) -> NDArray[np.float64]:
        """As `score`, for `await`. Cancelling it drops the documents that are left."""
        return await self._awaited(self._scoring(query, documents, truncate, raw), on_progress)

    def rank(
        self, query: str, documents: Iterable[str], *, truncate: bool = False, on_progress: Progress | None = None
    ) -> NDArray[np.intp]:
        """The documents' indices, the most relevant first."""
        logits = self.score(query, documents, truncate=truncate, raw=True, on_progress=on_progress)
        return np.argsort(-logits, kind="stable")

    async def arank(
        self, query: str, documents: Iterable[str], *, truncate: bool = False, on_progress: Progress | None = None
    ) -> NDArray[np.intp]:
        """As `rank`, for `await`."""
        logits = await self.ascore(query, documents, truncate=truncate, raw=True, on_progress=on_progress)
        return np.argsort(-logits, kind="stable")

    def _scoring(self, query: str, documents: Iterable[str], truncate: bool, raw: bool) -> Job[NDArray[np.float64]]:
        check_type("query", query, str, "a text")
        check_type("truncate", truncate, bool, "True or False")
        check_type("raw", raw, bool, "True or False")
        logits = np.empty(len(given := listed("documents", documents)))

        def put(rows: slice, outputs: Floats) -> None:
            logits[rows] = outputs[:, 0]

        pairs = self._core.prepare_pairs(query, given, truncate)
        return Job("Scoring", pairs, len(given), put, lambda: logits if raw else sigmoid(logits))


Item = TypeVar("Item")


def listed(name: str, given: Iterable[Item]) -> Collection[Item]:
    if isinstance(given, str | bytes | Mapping | set) or not isinstance(given, Iterable):
        raise SettingsError(f"`{name}` must be a list of texts, not {type(given).__name__}.")
    return given if isinstance(given, Collection) else list(given)
