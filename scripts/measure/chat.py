"""Times the real chat, on a pseudo-terminal, from Enter to the first token of an answer about a long document.

The document is the start of the manual. The chat gets it, is left alone until it is quiet, and then has a question
typed into it. Each run is a new process.
"""

import argparse
import os
import re
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from edgespec.cli import files
from edgespec.llama.files.model_file import ModelFile

ROOT = Path(__file__).parents[2]
QUESTION = "What is this document about, and who is it for?"
KEY_SECONDS = 0.12  # 100 words a minute
QUIET = 0.05  # of a core


class Run(NamedTuple):
    busy: float  # seconds of the pause in which the chat was at work
    first_token: float  # seconds after Enter
    whole: float  # likewise, until the answer has ended
    answer: bytes


class Chat:
    """Its answers come through a pipe. All else is on the terminal, where the line editor draws too."""

    def __init__(self, command: list[str], folder: Path) -> None:
        self._terminal, own = os.openpty()
        settings = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        settings |= {"TERM": "xterm", "EDGESPEC_NO_HISTORY": "1"}
        self.process = subprocess.Popen(
            command, stdin=own, stdout=subprocess.PIPE, stderr=own, cwd=folder, env=settings
        )
        os.close(own)
        self._shown = b""
        threading.Thread(target=self._watch, daemon=True).start()

    def type(self, keys: str, seconds_each: float = 0) -> None:
        for key in keys:
            os.write(self._terminal, key.encode())
            time.sleep(seconds_each)

    def wait_for(self, pattern: bytes) -> None:
        while not re.search(pattern, self._shown):
            if self.process.poll() is not None or b"Error: " in self._shown:
                raise SystemExit(f"The chat failed: {self._shown[-1000:].decode(errors='replace')}")
            time.sleep(0.005)

    def wait_until_quiet(self) -> float:
        """Returns for how long it was not."""
        process, started = psutil.Process(self.process.pid), time.perf_counter()
        while process.cpu_percent(1) > 100 * QUIET:
            pass
        return time.perf_counter() - started - 1

    def close(self) -> None:
        self.process.terminate()
        self.process.wait()
        os.close(self._terminal)

    def _watch(self) -> None:
        with suppress(OSError):  # the chat has ended
            while data := os.read(self._terminal, 1 << 16):
                self._shown += data


def document_of(model: Path, tokens: int) -> str:
    manual = "\n".join(path.read_text() for path in sorted((ROOT / "docs").rglob("*.md")))
    with closing(ModelFile(model)) as file:
        ids = file.vocabulary.encode_text(manual)
        if len(ids) < tokens:
            raise SystemExit(f"The manual has only {len(ids):,} tokens. Lower --tokens.")
        return b"".join(map(file.vocabulary.piece, ids[:tokens])).decode(errors="ignore")


def measure(python: str, flags: list[str], document: Path, given_as: str) -> Run:
    flags = [*flags, "--system", document.read_text()] if given_as == "system" else flags
    folder = ROOT if python == sys.executable else document.parent  # where `-m` looks first
    with closing(Chat([python, "-m", "edgespec", "run", *flags], folder)) as chat:
        chat.wait_for(b">>>")
        if given_as == "file":
            chat.type(f"/file {document}\r")
            chat.wait_for(b"goes with")
        busy = chat.wait_until_quiet()
        chat.type(QUESTION, KEY_SECONDS)
        started, answers = time.perf_counter(), chat.process.stdout.fileno()
        chat.type("\r")
        answer = os.read(answers, 1)
        first_token = time.perf_counter() - started
        chat.wait_for(rb"tokens/pass")
        return Run(busy, first_token, time.perf_counter() - started, answer + os.read(answers, 1 << 16))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--draft", default="none")
    parser.add_argument("--tokens", type=int, default=3000, help="of the document")
    parser.add_argument("--given-as", choices=["system", "file"], default="system", help="by --system, or by /file")
    parser.add_argument("--python", action="append", default=[], help="also run the edgespec of this one")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    model, drafts = files.find_models(args.model, args.draft)
    flags = [str(model.absolute()), "--draft", str(drafts[0].absolute()) if drafts else "none"]
    flags += ["--temp", "0", "-n", "64", "--reasoning", "off"]  # reasoning would go to the terminal
    runs: dict[str, list[Run]] = {python: [] for python in (sys.executable, *args.python)}
    with tempfile.TemporaryDirectory() as folder:
        (document := Path(folder) / "manual.txt").write_text(document_of(model, args.tokens))
        for turn in range(args.rounds):
            for python in list(runs)[:: -1 if turn % 2 else 1]:
                runs[python].append(measure(python, flags, document, args.given_as))
    for python, own in runs.items():
        busy, first_token, whole = map(statistics.median, list(zip(*own, strict=True))[:3])
        print(f"{python}: the first token {first_token:.2f} s after Enter, and the last after {whole:.2f} s")
        print(f"  at work for {busy:.0f} s of the pause; each run: {' '.join(f'{r.first_token:.2f}' for r in own)}")
        if len({run.answer for run in own}) > 1:
            raise SystemExit("Its answers differ.")


if __name__ == "__main__":
    main()
