"""The models that a server offers, and those of them that are in memory."""

import difflib
import math
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence, Sized
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, Protocol

import psutil

from edgespec.errors import EdgespecError
from edgespec.llama.files.header import Header
from edgespec.server.errors import ApiError
from edgespec.server.log_entry import Entry
from edgespec.store import local, model_settings, ollama, projectors
from edgespec.store.header_cache import HeaderCache
from edgespec.store.local import LocalModel
from edgespec.store.model_settings import ModelSettings
from edgespec.store.outlines import Outlines

FRESH_SECONDS = 2.0  # for which a listing of the store serves requests for the names in it
LONGEST_NAME = 256


@dataclass(frozen=True)
class Offered:
    """A model, under one of its names."""

    name: str
    path: Path
    settings: ModelSettings  # whose own name all aliases have in common
    companions: object = None  # its projector and its Modelfile, once `Directory.find` has looked them up


@dataclass(frozen=True)
class Running:
    """A model that has a process."""

    offered: Offered
    state: Literal["waiting", "loading", "ready", "leaving"] = "ready"  # at first it waits for memory
    progress: float = 1.0  # of its loading
    memory: int = 0  # bytes that are set aside for it
    memory_in_use: int = 0
    context_size: int = 0
    draft: str | None = None
    requests: int = 0  # that are open
    tokens_per_second: float | None = None  # of its latest reply
    seconds_left: float = math.inf  # that it stays, once no request is open


class Models(Protocol):
    """What the routes that tell of models need. The first two read the disk, so call them on another thread."""

    def offered(self) -> Sequence[Offered]: ...

    def find(self, name: str, exactly: bool = False) -> Offered:
        """Raises ApiError for a name that it does not know. A server of one model takes any, unless asked `exactly`."""

    def running(self) -> Sequence[Running]: ...

    async def unload(self, name: str) -> bool:
        """Says whether it was running."""


class OneModel:
    """Implements `Models`, for `edgespec serve MODEL`."""

    def __init__(
        self,
        own: ModelSettings,
        path: Path,
        context_size: int,
        draft: Path | None,
        requests: Sized,
        log: Callable[[Entry], None],
    ) -> None:
        self._offered, self._requests, self._log = Offered(own.name, path, own), requests, log
        self._running = Running(self._offered, context_size=context_size, draft=draft.name if draft else None)

    def offered(self) -> list[Offered]:
        return [self._offered]

    def find(self, name: str, exactly: bool = False) -> Offered:
        if exactly and name != self._offered.name:
            raise ApiError(404, f"This server has only the model {self._offered.name}.", "model", "model_not_found")
        return self._offered

    def running(self) -> list[Running]:
        used = psutil.Process().memory_info().rss
        return [replace(self._running, memory=used, memory_in_use=used, requests=len(self._requests))]

    async def unload(self, name: str) -> bool:
        raise ApiError(400, f"This server was started for {self._offered.name}, which stays until the server ends.")

    def log(self, entry: Entry) -> None:
        if entry.tokens_per_second:
            self._running = replace(self._running, tokens_per_second=entry.tokens_per_second)
        self._log(replace(entry, model=self._offered.name))


class Directory:
    """Every model that `edgespec list` shows and that can run alone, and the further names of models.toml.

    A name is only ever compared with those. It is never taken for a path, and never pulled.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._found: dict[str, Offered] = {}  # by names as requests spelled them
        self._listed = -math.inf

    def offered(self) -> list[Offered]:
        return list(self._by_name(local.models()).values())

    def find(self, name: str, exactly: bool = False) -> Offered:
        with self._lock:
            if time.monotonic() > self._listed + FRESH_SECONDS:
                self._found, self._listed = {}, time.monotonic()
            if name not in self._found:
                self._found[name] = with_companions(self._look_up(name))
            return self._found[name]

    def trained_context(self, offered: Offered) -> int:
        """0 if its file does not tell."""
        with suppress(EdgespecError, OSError), closing(HeaderCache()) as cache:
            return cache.recall("trained context", [offered.path], lambda: Header(offered.path).trained_context)
        return 0

    def _look_up(self, name: str) -> Offered:
        offered = self._by_name(models := local.models())
        loosely = {model_settings.plain(one.name): one for one in reversed(offered.values())}
        if found := offered.get(name) or loosely.get(model_settings.plain(name)):
            return found
        model = model_settings.stored(name, models) if len(name) <= LONGEST_NAME and name.isprintable() else None
        if model and (found := loosely.get(model_settings.plain(model.name))):
            return found
        name, known = name[:LONGEST_NAME], list(offered)
        near = [one for one in known if one.lower().startswith(f"{name.lower().partition(':')[0]}:")]
        near = list(dict.fromkeys([*near, *difflib.get_close_matches(name, known, 3, 0.5)]))[:5]
        guess = f" Did you mean {' or '.join(near)}?" * bool(near)
        remedy = "`edgespec list` shows the models, and `edgespec pull` fetches another."
        raise ApiError(404, f"model '{name}' not found.{guess} {remedy}", "model", "model_not_found")

    def _by_name(self, models: list[LocalModel]) -> dict[str, Offered]:
        """Several stores may have one name. The first counts."""
        offered: dict[str, Offered] = {}
        for one in self._list(models):
            offered.setdefault(one.name, one)
        return offered

    def _list(self, models: list[LocalModel]) -> Iterator[Offered]:
        try:
            tables = model_settings.read()
        except EdgespecError as error:
            raise ApiError.of(error, is_the_requests_fault=False) from error
        own: dict[LocalModel | None, ModelSettings] = {}
        for table in tables:
            model = model_settings.stored(table.runs, models)
            is_loose = table.model and os.path.isabs(table.model) and os.path.isfile(table.model)
            if path := Path(table.runs) if is_loose else model and model.path:
                further = (table.name, *table.aliases) if table.model else table.aliases
                yield from (Offered(name, path, table) for name in further)
            if not table.model:
                own.setdefault(model, table)
        with closing(Outlines()) as outlines:
            for model in models:
                with suppress(EdgespecError, OSError):  # a damaged file says what is wrong when it is asked for
                    if (outline := outlines.of(model.path)) and (outline.is_head or not outline.purpose):
                        continue
                yield Offered(model.name, model.path, own.get(model) or ModelSettings(model.name))


def with_companions(offered: Offered) -> Offered:
    name, path = offered.settings.runs, offered.path
    with suppress(EdgespecError):  # loading it says what is wrong
        return replace(offered, companions=(projectors.find(path, name), ollama.modelfile_of(name, path)))
    return offered
