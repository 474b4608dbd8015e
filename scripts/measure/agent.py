"""Replays a coding agent's conversation on edgespec, on llama-server, and on another version of edgespec.

All read the same prompts and write the same number of tokens. Each turn's prompt is the scripted conversation so far,
sent as token ids, because servers spell tools in different ways. Each reply is greedy, and has exactly as many tokens
as the script's, even if the model would end it sooner. It is then dropped, and the next turn follows at once, with the
script's reply in its prompt.

The servers take turns. Each run has a new one, with its prefix cache on and empty. The exit status is 1 if a server
reports any other work than was asked of it.
"""

import argparse
import json
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, closing
from functools import partial
from pathlib import Path
from typing import NamedTuple

from edgespec import ChatOptions, Message
from edgespec.cli import bench_runs, files, terminal
from edgespec.engine.prompt_encoder import PromptEncoder
from edgespec.errors import EdgespecError
from edgespec.llama.files.model_file import ModelFile
from edgespec.machine import cpu
from scripts.compare import peer_flags
from scripts.llama_server import SERVER_SETTINGS, command_for, events, serving
from scripts.measure.agent_conversation import MESSAGES
from scripts.measure.agent_tools import TOOLS
from scripts.measure.versions import edgespec_server, python_with_edgespec

CONTEXT = 8192
OURS, OTHER = "edgespec", "the other version"
Server = Callable[[], AbstractContextManager[str]]  # gives its URL


class Turn(NamedTuple):
    prompt: Sequence[int]
    reply_length: int


class Taken(NamedTuple):
    """A turn on some server. The client takes the times, and the server gives the counts."""

    first_token: float  # seconds
    decoding: float  # from then to the last token
    prompt_length: int
    read: int  # tokens of the prompt that were not cached
    reply_length: int


def turns_of(messages: Sequence[Message], model: Path) -> list[Turn]:
    """One for each message of the assistant, in the model's own template."""
    turns, options = [], ChatOptions(tools=TOOLS, reasoning=False)
    with closing(ModelFile(model)) as file:
        encoder = PromptEncoder(file, None, CONTEXT, has_state=False, has_window=False)
        for index, message in enumerate(messages):
            if message.role == "assistant":
                calls = [json.dumps({"name": c.name, "arguments": json.loads(c.arguments)}) for c in message.tool_calls]
                reply = file.vocabulary.encode_text("\n".join([message.content, *calls]))
                turns.append(Turn(encoder.encode(messages[:index], options).tokens, len(reply)))
    if (length := max(len(turn.prompt) + turn.reply_length for turn in turns)) >= CONTEXT:
        raise EdgespecError(f"The conversation has {length:,} of this model's tokens, and the context {CONTEXT:,}.")
    return turns


def take(url: str, turn: Turn) -> Taken:
    body = {"prompt": turn.prompt, "n_predict": turn.reply_length, "ignore_eos": True, "cache_prompt": True}
    body |= {"temperature": 0, "repeat_penalty": 1, "stream": True}
    started, first = time.perf_counter(), None
    for event in events(f"{url}/completion", body):
        now = time.perf_counter() - started
        if "error" in event:
            raise SystemExit(f"The server failed: {event['error']}")
        if first is None and (event["tokens_predicted"] or event["stop"]):
            first = now
        if event["stop"]:
            counts = event["tokens_evaluated"], event["timings"]["prompt_n"], event["tokens_predicted"]
            return Taken(first, now - first, *counts)
    raise SystemExit("The server's stream broke off.")


def other_work(turn: Turn, taken: Taken, is_first: bool) -> str | None:
    """How it differs from what was asked."""
    if taken.prompt_length != len(turn.prompt):
        return f"its prompt had {taken.prompt_length:,} tokens, not {len(turn.prompt):,}"
    if taken.reply_length != turn.reply_length:
        return f"it wrote {taken.reply_length} tokens, not {turn.reply_length}"
    if is_first != (taken.read == taken.prompt_length):
        return "its cache was not empty" if is_first else "it read the whole prompt again"
    return None


def replay(name: str, server: Server, turns: Sequence[Turn]) -> list[Taken]:
    run = []
    with server() as url:
        for number, turn in enumerate(turns, 1):
            run.append(take(url, turn))
            if problem := other_work(turn, run[-1], is_first=number == 1):
                raise SystemExit(f"The comparison would not be fair. In turn {number} on {name}, {problem}.")
    return run


def figures(run: Sequence[Taken]) -> dict[str, float]:
    waits, decoding = [taken.first_token for taken in run], sum(taken.decoding for taken in run)
    return {
        "total, s": sum(waits) + decoding,
        "first token of turn 1": waits[0],
        "of the later turns": sum(waits[1:]),
        "decoding": decoding,
        "tokens read": sum(taken.read for taken in run),
    }


def report(runs: dict[str, list[dict[str, float]]]) -> None:
    rows = [("medians", *runs[OURS][0], "edgespec takes")]
    for name, own in runs.items():
        medians = [statistics.median(run[column] for run in own) for column in own[0]]
        share = statistics.median(a["total, s"] / b["total, s"] for a, b in zip(runs[OURS], own, strict=True))
        rows.append((name, *(f"{seconds:.1f}" for seconds in medians[:-1]), f"{medians[-1]:,.0f}", f"{share:.2f}"))
    print(terminal.columns(rows))


def servers_for(args: argparse.Namespace, target: Path) -> dict[str, Server]:
    drafts = [] if args.draft == "none" else bench_runs.find_drafts(target, [args.draft])
    draft = drafts[0].resolve() if drafts else None
    flags = [str(target), "--draft", str(draft or "none"), "--ctx-size", str(CONTEXT), "--threads", str(args.threads)]
    pythons = {OURS: sys.executable} | ({OTHER: args.other} if args.other else {})
    servers = {name: partial(edgespec_server, python_with_edgespec(name, one), flags) for name, one in pythons.items()}
    possible = [name for name in SERVER_SETTINGS if peer_flags(name, target, draft, temperature=0)]
    for name in possible if args.peers is None else args.peers:
        if not (own := peer_flags(name, target, draft, temperature=0)):
            raise SystemExit(f"llama-server cannot run {name} with these files. Leave it out of --peers.")
        servers[f"llama-server, {name}"] = partial(serving, command_for(target, args.threads, CONTEXT) + own)
    print(f"The draft is {draft.name}." if draft else "There is no draft.")
    return servers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--draft", default="auto", help="or none")
    parser.add_argument("--other", metavar="PYTHON", help="the interpreter of another version of edgespec")
    parser.add_argument("--peers", nargs="*", choices=SERVER_SETTINGS, help="llama-server's settings; by default, all")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--threads", type=int, default=cpu.usable_cores())
    if (args := parser.parse_args()).rounds < 1:
        parser.error("--rounds must be 1 or more")
    try:
        target = files.find_models(args.model)[0].resolve()
        turns, servers = turns_of(MESSAGES, target), servers_for(args, target)
    except EdgespecError as error:
        raise SystemExit(str(error)) from None
    lengths = f"{len(turns[0].prompt):,} to {len(turns[-1].prompt):,}"
    print(f"{len(turns)} turns, with prompts of {lengths} tokens and {sum(t.reply_length for t in turns)} to write")

    runs = defaultdict(list)
    for round in range(args.rounds):
        for name in list(servers)[:: -1 if round % 2 else 1]:
            runs[name].append(own := figures(replay(name, servers[name], turns)))
            print(f"  {name}: " + "; ".join(f"{column} {value:.5g}" for column, value in own.items()), flush=True)
    report(runs)


if __name__ == "__main__":
    main()
