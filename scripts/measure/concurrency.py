"""Measures the server with several clients at once. Every run has a new server, which has seen none of the prompts.

together   groups of four requests: at once, in turn, and at once on llama-server with four slots
clients    the same prompts, worked off by 1 to 16 clients
pauses     the longest pause of other streams while a long prompt is read
"""

import argparse
import itertools
import json
import statistics
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import httpx

from edgespec import Message
from edgespec.chat.messages import as_json
from edgespec.cli import bench_runs, files, terminal
from edgespec.machine import cpu
from scripts import llama_server
from scripts.llama_server import SERVER_SETTINGS
from scripts.llama_source import source_folder
from scripts.measure.versions import edgespec_server, python_with_edgespec

Server = Callable[[], AbstractContextManager[str]]  # gives the URL of its API
Conversation = Sequence[Message]
GROUP = 4
OTHER = "the other version, at once"
HTTP = httpx.Client(timeout=1800, trust_env=False, limits=httpx.Limits(max_keepalive_connections=0))


@dataclass
class Answer:
    sent: float = field(default_factory=time.perf_counter)
    times: list[float] = field(default_factory=list)  # of the events that had text
    text: str = ""
    usage: dict[str, int] = field(default_factory=dict)


def ask(
    url: str, messages: Conversation, max_tokens: int, answer: Answer | None = None, stop: threading.Event | None = None
) -> Answer:
    answer = answer or Answer()
    body = {"messages": list(map(as_json, messages)), "max_tokens": max_tokens, "temperature": 0, "stream": True}
    body["stream_options"] = {"include_usage": True}
    with HTTP.stream("POST", f"{url}/chat/completions", json=body) as response:
        for line in response.raise_for_status().iter_lines():
            event = json.loads(line[6:]) if line.startswith("data: {") else {"choices": []}
            answer.usage = event.get("usage") or answer.usage
            if text := "".join(choice["delta"].get("content") or "" for choice in event["choices"]):
                answer.times.append(time.perf_counter())
                answer.text += text
            if stop and stop.is_set():
                break
    return answer


def run(server: Server, conversations: Sequence[Conversation], clients: int, max_tokens: int) -> list[Answer]:
    with server() as url, ThreadPoolExecutor(clients) as pool:
        ask(url, [Message("user", "Hello")], 8)  # it brings the weights into memory
        return list(pool.map(lambda messages: ask(url, messages, max_tokens), conversations))


def tokens(answers: Sequence[Answer]) -> int:
    return sum(answer.usage["completion_tokens"] for answer in answers)


def overall_speed(answers: Sequence[Answer]) -> float:
    """From the first request to the last token, so the reading of prompts counts."""
    return tokens(answers) / (max(answer.times[-1] for answer in answers) - min(answer.sent for answer in answers))


def decode_speed(answers: Sequence[Answer], at_once: bool) -> float:
    """Without the time for prompts. At once, it counts from when the last request has its first token."""
    if not at_once:
        return (tokens(answers) - len(answers)) / sum(answer.times[-1] - answer.times[0] for answer in answers)
    start = max(answer.times[0] for answer in answers)
    # While prompts are read, an event has one token.
    before = sum(moment <= start for answer in answers for moment in answer.times)
    return (tokens(answers) - before) / (max(answer.times[-1] for answer in answers) - start)


@contextmanager
def edgespec_api(python: str, flags: list[str]) -> Iterator[str]:
    with edgespec_server(python, flags) as url:
        yield f"{url}/v1"


@contextmanager
def peer(name: str, target: Path, draft: Path) -> Iterator[str]:
    command = llama_server.command_for(target, cpu.usable_cores(), 4096, GROUP) + SERVER_SETTINGS[name]
    with llama_server.serving(command + ["--model-draft", str(draft)] * name.startswith("draft")) as url:
        yield f"{url}/v1"


def together(args: argparse.Namespace, ours: Server, peers: dict[str, Server], prompts: list[Conversation]) -> None:
    """Each group takes every fourth prompt, and so has several categories."""
    ways = {"edgespec, in turn": (ours, 1), "edgespec, at once": (ours, GROUP)}
    ways |= {name: (server, GROUP) for name, server in peers.items()}
    count = -(-len(prompts) // GROUP)
    groups = [[prompts[(first + count * n) % len(prompts)] for n in range(GROUP)] for first in range(count)]
    speeds, same = defaultdict(list), 0
    for turn, group in enumerate(groups * args.repeats):
        texts = {}
        for name in list(ways)[:: -1 if turn % 2 else 1]:
            answers = run(ways[name][0], group, ways[name][1], args.max_tokens)
            speeds[name].append((overall_speed(answers), decode_speed(answers, ways[name][1] > 1)))
            texts[name] = [answer.text for answer in answers]
            print(f"  {name}: {speeds[name][-1][0]:.1f} and {speeds[name][-1][1]:.1f} tokens/s", flush=True)
        same += sum(a == b for a, b in zip(texts["edgespec, in turn"], texts["edgespec, at once"], strict=True))
    means = {name: [statistics.geometric_mean(run) for run in zip(*runs, strict=True)] for name, runs in speeds.items()}
    rows = [("tokens a second", "with the prompts", "at once is", "decoding alone", "at once is")]
    for name, pair in means.items():
        cells = (
            (f"{own:.1f}", f"{best / own:.2f}x") for own, best in zip(pair, means["edgespec, at once"], strict=True)
        )
        rows.append((name, *itertools.chain(*cells)))
    print(
        terminal.columns(rows),
        f"{same} of {GROUP * count * args.repeats} texts are the same at once and in turn",
        sep="\n",
    )


def clients(args: argparse.Namespace, ours: Server, _: object, prompts: list[Conversation]) -> None:
    runs = defaultdict(list)
    for turn in range(args.repeats):
        for count in args.clients[:: -1 if turn % 2 else 1]:
            answers = run(ours, prompts, count, args.max_tokens)
            waits = [answer.times[0] - answer.sent for answer in answers]
            each = statistics.median(decode_speed([answer], at_once=False) for answer in answers if answer.times[1:])
            runs[count].append((overall_speed(answers), each, statistics.median(waits), max(waits)))
    rows = [("clients", "tokens a second", "of one stream", "first token, median", "longest")]
    rows += [(str(n), *(f"{statistics.fmean(run):.1f}" for run in zip(*runs[n], strict=True))) for n in args.clients]
    print(terminal.columns(rows))


def pauses(args: argparse.Namespace, ours: Server, *_: object) -> None:
    document = (source_folder() / "docs/build.md").read_text("utf-8")[: args.characters]
    stop, streams = threading.Event(), [[] for _ in range(GROUP - 1)]

    def keep_streaming(number: int) -> None:
        while not stop.is_set():
            streams[number].append(answer := Answer())
            ask(url, [Message("user", f"Write a very long story about {number + 2} sailors.")], 900, answer, stop)

    with ours() as url, ThreadPoolExecutor() as pool:
        futures = [pool.submit(keep_streaming, number) for number in range(len(streams))]
        while not all(answers and answers[0].times for answers in streams):
            time.sleep(0.1)
        try:
            long = ask(url, [Message("user", f"{document}\n\nSummarise this.")], args.max_tokens)
        finally:
            stop.set()
    for future in futures:
        future.result()
    moments = (itertools.pairwise(answer.times) for answers in streams for answer in answers)
    gaps = [later - earlier for earlier, later in itertools.chain(*moments) if later > long.sent]
    print(f"A prompt of {long.usage['prompt_tokens']:,} tokens was read in {long.times[0] - long.sent:.0f} s.")
    print(f"From its arrival to its last token, {len(streams)} other streams had {len(gaps):,} pauses:")
    print(f"  the median was {statistics.median(gaps):.2f} s, and the longest {max(gaps):.2f} s.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    measurements = {function.__name__: function for function in (together, clients, pauses)}
    parser.add_argument("what", choices=measurements)
    parser.add_argument("model")
    parser.add_argument("--draft", required=True)
    parser.add_argument("--prompts", type=Path, help="by default, the 14 of the headline")
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument(
        "--peers", nargs="*", choices=SERVER_SETTINGS, default=["plain", "plain-flash", "draft-if-sure"]
    )
    parser.add_argument("--other", metavar="PYTHON", help="the interpreter of another version of edgespec")
    parser.add_argument("--clients", nargs="+", type=int, default=[1, 2, 4, 8, 16])
    parser.add_argument("--characters", type=int, default=12_700, help="of the long prompt")
    args, flags = parser.parse_known_args()  # the others are for `edgespec serve`
    target, (draft,) = files.find_models(args.model, args.draft)
    flags = [str(target.resolve()), "--draft", str(draft.resolve()), *flags]
    ours = partial(edgespec_api, sys.executable, flags)
    peers = {f"llama-server, {name}": partial(peer, name, target, draft) for name in args.peers}
    if args.other:
        peers[OTHER] = partial(edgespec_api, python_with_edgespec(OTHER, args.other), flags)
    measurements[args.what](args, ours, peers, [prompt.messages for prompt in bench_runs.read_prompts(args.prompts)])


if __name__ == "__main__":
    main()
