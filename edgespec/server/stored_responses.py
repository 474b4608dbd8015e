"""The latest responses of OpenAI's Responses, for later requests that name them or their items."""

import json
import threading
from collections import Counter, OrderedDict
from collections.abc import Sequence
from typing import Any, NamedTuple

MAX_KEPT, MAX_KEPT_BYTES = 4096, 256 << 20
SHARED_OVERHEAD, REFERENCE = 160, 8  # bytes that Python takes for a shared item beside its JSON, and for each use


def packed(value: object) -> bytes:
    """JSON takes the memory that it seems to take, and Python's objects many times that."""
    return json.dumps(value, ensure_ascii=False).encode()


class Stored(NamedTuple):
    response: bytes
    input: tuple[bytes, ...]  # its items, with those of the responses that it follows
    written: dict[str, bytes]  # the items of its output by their ids, and also a call that was cut off

    @property
    def size(self) -> int:
        """Without the items of its input, which it may share."""
        return len(self.response) + REFERENCE * len(self.input) + sum(map(len, self.written.values()))

    def input_items(self) -> list[dict[str, Any]]:
        return list(map(json.loads, self.input))


class StoredResponses:
    """They are kept in memory alone, and the longest unused go first. Any thread may use this.

    The responses of one conversation share their items, so that a photo is kept once however many turns follow it.
    """

    def __init__(self) -> None:
        self._kept: OrderedDict[str, Stored] = OrderedDict()
        self._owners: dict[str, str] = {}  # a response's id, by each of its items'
        self._shared: dict[bytes, bytes] = {}  # the one copy of each item of an input
        self._uses: Counter[bytes] = Counter()
        self._size = 0
        self._lock = threading.RLock()

    def get(self, id: str) -> Stored | None:
        with self._lock:
            if id in self._kept:
                self._kept.move_to_end(id)
            return self._kept.get(id)

    def item(self, id: str) -> bytes | None:
        with self._lock:
            stored = self.get(self._owners[id]) if id in self._owners else None
            return stored.written[id] if stored else None

    def keep(self, response: dict[str, Any], input: Sequence[object], written: Sequence[dict[str, Any]]) -> None:
        stored = Stored(packed(response), tuple(map(packed, input)), {item["id"]: packed(item) for item in written})
        if stored.size + sum(len(item) + SHARED_OVERHEAD for item in stored.input) > MAX_KEPT_BYTES:
            return  # it would push out all others, and then itself
        with self._lock:
            self._kept[response["id"]] = stored._replace(input=tuple(map(self._share, stored.input)))
            self._owners |= dict.fromkeys(stored.written, response["id"])
            self._size += stored.size
            while len(self._kept) > MAX_KEPT or self._size > MAX_KEPT_BYTES:
                self.delete(next(iter(self._kept)))

    def delete(self, id: str) -> bool:
        """Says whether it was there."""
        with self._lock:
            if stored := self._kept.pop(id, None):
                self._size -= stored.size
                for item in stored.written:
                    del self._owners[item]
                for shared in stored.input:
                    self._release(shared)
            return stored is not None

    def _share(self, item: bytes) -> bytes:
        if item not in self._shared:
            self._shared[item] = item
            self._size += len(item) + SHARED_OVERHEAD
        self._uses[item] += 1
        return self._shared[item]

    def _release(self, item: bytes) -> None:
        self._uses[item] -= 1
        if not self._uses[item]:
            del self._uses[item], self._shared[item]
            self._size -= len(item) + SHARED_OVERHEAD
