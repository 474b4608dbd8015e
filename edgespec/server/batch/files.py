"""The two files of `edgespec batch`, in the format of OpenAI's Batch API, and which lines are still to be answered.

A reply's id is "batch_req_v1_" and then its request's key: a digest of the request's line, and a count of the equal
lines before it. So the output alone says what is done, also after lines have been added or corrected.
"""

import codecs
import hashlib
import json
import sqlite3
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import IO, Any, NamedTuple

from edgespec.errors import EdgespecError
from edgespec.server.apis.body import MAX_BODY_BYTES
from edgespec.server.apis.shape import Json
from edgespec.server.errors import ApiError

ID_PREFIX = "batch_req_v1_"
LINE_START = f'{{"id": "{ID_PREFIX}'.encode()
ANOTHER_OUTPUT = "Give another path with -o."


class Line(NamedTuple):
    number: int
    key: str
    text: bytes  # empty if it is longer than the limit
    custom_id: str | None
    owner: int  # the number of the line that this custom_id belongs to: the one that has a response, or else the first


def lines_of(file: IO[str]) -> Iterator[tuple[int, bytes | None]]:
    """Each line that is not blank, with its number. One that is too long is None, and is never held whole."""
    for number, line in enumerate(iter(lambda: file.readline(MAX_BODY_BYTES + 1), ""), 1):
        text = line.strip().encode(errors="surrogateescape")
        is_too_long = len(text) > MAX_BODY_BYTES
        while line and not line.endswith("\n"):
            line = file.readline(MAX_BODY_BYTES)
            is_too_long |= bool(line)
        if text or is_too_long:
            yield number, None if is_too_long else text


def custom_id_of(text: bytes) -> str | None:
    try:
        custom_id = json.loads(text)["custom_id"]
        return custom_id if isinstance(custom_id, str) and custom_id.encode() else None
    except (ValueError, KeyError, TypeError, RecursionError):
        return None


class BatchFiles:
    """It copies the requests into a temporary database on disk, so that memory does not grow with their number."""

    def __init__(self, requests: Path, replies: Path) -> None:
        self._requests, self._path = requests, replies
        if replies.exists() and (not replies.is_file() or (requests.exists() and replies.samefile(requests))):
            raise EdgespecError(f"{replies} is the input, or is not a regular file. {ANOTHER_OUTPUT}")
        with ExitStack() as resources:
            self._table = resources.enter_context(closing(sqlite3.connect("")))
            try:
                self._read_requests()
                self._output = resources.enter_context(replies.open("a+b", buffering=0))
                self._lock()
                self.answered = self.failed = 0
                self._read_replies()
            except sqlite3.Error as error:
                raise EdgespecError(
                    f"Cannot keep a copy of {requests}: {error}. Set TMPDIR to a folder with room."
                ) from error
            self._resources = resources.pop_all()

    def close(self) -> None:
        self._resources.close()

    def unanswered(self) -> Iterator[Line]:
        same_id = "SELECT number FROM lines AS other WHERE other.custom_id = lines.custom_id"
        owner = f"COALESCE(({same_id} AND has_response = 1), ({same_id} ORDER BY number), number)"
        query = f"SELECT number, key, text, custom_id, {owner} FROM lines WHERE NOT is_done"
        return map(Line._make, self._table.execute(f"{query} ORDER BY number"))

    def write_response(self, line: Line, body: Any) -> None:  # noqa: ANN401 - a response's JSON
        self._write(line, {"status_code": 200, "request_id": body["id"], "body": body}, None)

    def write_error(self, line: Line, error: ApiError) -> None:
        code = error.code or ("server_error" if error.status >= 500 else "invalid_request")
        message = f"Line {line.number}: {error.message}"
        self._write(line, None, {"code": code, "message": message, "param": error.param, "line": line.number})

    def _write(self, line: Line, response: Json | None, error: Json | None) -> None:
        custom_id = line.custom_id if line.owner == line.number else None
        reply = {"id": ID_PREFIX + line.key, "custom_id": custom_id, "response": response, "error": error}
        data = memoryview(f"{json.dumps(reply)}\n".encode())
        while data:
            data = data[self._output.write(data) :]
        self.answered += 1
        self.failed += bool(error)

    def _read_requests(self) -> None:
        self._table.executescript(
            """
            PRAGMA cache_size = -256;
            CREATE TABLE lines (
                number INTEGER PRIMARY KEY, key UNIQUE, text, custom_id, is_done DEFAULT 0, has_response DEFAULT 0
            );
            CREATE INDEX by_custom_id ON lines (custom_id);
            CREATE INDEX with_response ON lines (custom_id, has_response);
            CREATE TABLE digests (digest PRIMARY KEY, count);
            """
        )
        self.total = 0
        with self._requests.open(encoding="utf-8-sig", errors="surrogateescape") as file:
            for number, text in lines_of(file):
                if not self.total and b"\0" in (text or b""):
                    raise EdgespecError(f"{self._requests} holds NUL bytes, as UTF-16 does. Save it as UTF-8.")
                row = number, self._key_of(text or b""), text or b"", custom_id_of(text or b"")
                self._table.execute("INSERT INTO lines (number, key, text, custom_id) VALUES (?, ?, ?, ?)", row)
                self.total += 1
        if not self.total:
            raise EdgespecError(f"{self._requests} has no requests. `edgespec batch --help` shows what a line holds.")

    def _key_of(self, text: bytes) -> str:
        digest = hashlib.sha256(text).hexdigest()[:24]
        (count,) = self._table.execute("SELECT count FROM digests WHERE digest = ?", [digest]).fetchone() or [0]
        self._table.execute("REPLACE INTO digests VALUES (?, ?)", (digest, count + 1))
        return f"{digest}_{count}"

    def _lock(self) -> None:
        """Until the output is closed. Windows has no such lock."""
        if sys.platform != "win32":
            import fcntl

            try:
                fcntl.flock(self._output, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise EdgespecError(f"Another `edgespec batch` is writing {self._path}. Wait for it to end.") from None

    def _read_replies(self) -> None:
        """Marks their requests as done. A half-written last line is cut off, once all the rest is known to be ours."""
        whole = 0  # bytes
        with self._path.open("rb") as file:
            while line := file.readline(len(LINE_START)):
                start = line.removeprefix(codecs.BOM_UTF8)
                if not LINE_START.startswith(start) and (start.strip() or not start.endswith(b"\n")):
                    raise self._foreign()
                line += b"" if line.endswith(b"\n") else file.readline()
                if not line.endswith(b"\n"):
                    break
                if start.strip():
                    self._mark_done(line)
                whole += len(line)
        self._output.truncate(whole)

    def _mark_done(self, line: bytes) -> None:
        try:
            reply = json.loads(line)
            key, has_failed = reply["id"].removeprefix(ID_PREFIX), bool(reply["error"])
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise self._foreign() from error
        update = "UPDATE lines SET is_done = 1, has_response = ? WHERE key = ? AND NOT is_done"
        if self._table.execute(update, [not has_failed, key]).rowcount:
            self.answered += 1
            self.failed += has_failed
        elif not has_failed:  # a bad line may have been corrected since
            raise EdgespecError(
                f"{self._path} answers {reply.get('custom_id')!r}, and {self._requests} has no such line, or has "
                f"changed it. {ANOTHER_OUTPUT}"
            )

    def _foreign(self) -> EdgespecError:
        return EdgespecError(f"{self._path} holds something that `edgespec batch` did not write. {ANOTHER_OUTPUT}")
