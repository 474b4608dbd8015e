"""Timed replies to a file of prompts, with each engine in a process of its own."""

import json
import multiprocessing
import signal
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from edgespec.chat.messages import Message
from edgespec.cli import aborts, files, opening
from edgespec.errors import EdgespecError
from edgespec.replies import Reply
from edgespec.settings import Loading, Sampling, Speculation

BUILT_IN = Path(__file__).with_name("prompts.jsonl")
EXAMPLE = '{"id": "hello", "category": "chat", "messages": [{"role": "user", "content": "Hello"}]}'


@dataclass(frozen=True)
class Prompt:
    id: str
    category: str
    messages: tuple[Message, ...]


Runner = Callable[[Prompt], Reply]
Results = dict[str, list[list[Reply]]]  # [setting][prompt][repeat]


def read_prompts(path: Path) -> list[Prompt]:
    prompts = []
    for number, line in enumerate(files.read_text_file(path).split("\n"), 1):
        if not line.strip():
            continue
        try:
            fields = json.loads(line)
            if not (messages := tuple(files.as_messages(fields["messages"]))):
                raise ValueError("it has no messages")
        except (EdgespecError, ValueError, KeyError, TypeError, RecursionError) as error:
            problem = f"it lacks {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
            raise EdgespecError(f"{path}, line {number}: {problem}. Each line must look like {EXAMPLE}") from error
        name, category = fields.get("id", f"line-{number}"), fields.get("category", "all")
        prompts.append(Prompt(files.composed(str(name)), files.composed(str(category)), messages))
    if not prompts:
        raise EdgespecError(f"{path} has no prompts. Each line must look like {EXAMPLE}")
    return prompts


def serve(pipe: Connection, target: Path, draft: Path | None, loading: Loading) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends this process
    try:
        aborts.report(loading.rpc)
        with opening.open_engine(target, draft, loading, quiet=True) as engine:
            pipe.send(None)
            while True:
                method, arguments = pipe.recv()
                engine.forget()
                pipe.send(getattr(engine, method)(*arguments))
    except EOFError:
        pass
    except (EdgespecError, OSError) as error:
        pipe.send(error)


class RemoteEngine:
    """Each reply starts from empty caches."""

    def __init__(self, pipe: Connection) -> None:
        self._pipe = pipe
        self._receive()  # once it has loaded

    def runner(self, sampling: Sampling, speculation: Speculation) -> Runner:
        return lambda prompt: self._call("chat", prompt.messages, sampling, speculation)

    def time_passes(self, widest: int) -> list[float]:
        seconds: list[float] = self._call("time_passes", widest)["target"]
        return seconds

    def _call(self, method: str, *arguments: object) -> Any:  # noqa: ANN401 - whatever the method returns
        self._pipe.send((method, arguments))
        return self._receive()

    def _receive(self) -> object:
        try:
            answer = self._pipe.recv()
        except EOFError:
            raise EdgespecError("A benchmark process died. If memory is short, lower --ctx-size.") from None
        if isinstance(answer, Exception):
            raise answer
        return answer


@contextmanager
def engine_process(target: Path, draft: Path | None, loading: Loading) -> Iterator[RemoteEngine]:
    """Loads the models in a new process."""
    spawn = multiprocessing.get_context("spawn")
    pipe, theirs = spawn.Pipe()
    process = spawn.Process(target=serve, args=(theirs, target, draft, loading), daemon=True)
    process.start()
    theirs.close()
    try:
        yield RemoteEngine(pipe)
        pipe.close()
        process.join(10)  # it saves the costs that it measured
    finally:
        process.kill()
        process.join()


def alternate(
    runners: Mapping[str, Runner], prompts: Sequence[Prompt], repeats: int, progress: Callable[[str, int, int], None]
) -> Results:
    """All settings answer a prompt before the next one, each time in another order, so that drift hits them alike."""
    names = list(runners)
    results: Results = {name: [[] for _ in prompts] for name in names}
    for turn in range(repeats * len(prompts)):
        index, first = turn % len(prompts), turn % len(names)
        progress("Prompts", turn, repeats * len(prompts))
        for name in names[first:] + names[:first]:
            results[name][index].append(runners[name](prompts[index]))
    progress("Prompts", repeats * len(prompts), repeats * len(prompts))
    return results


def speed(replies: Sequence[Sequence[Reply]]) -> float | None:
    """The geometric mean, over prompts, of each prompt's median tokens a second. A one-token reply has no speed."""
    medians = [statistics.median(reply.stats.tokens_per_second for reply in repeats) for repeats in replies]
    return statistics.geometric_mean(timed) if (timed := [median for median in medians if median]) else None
