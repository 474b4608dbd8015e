"""Measures an agent's tool loop, on the task in agent_task.py.

speed     from the first request to the last token, beside llama-server. Each run has a new server with its cache on
restart   the first token of the first turn, before and after a restart with --cache-dir
required  varied requests with tool_choice required: are the calls valid, and the tokens those of --spec off?
"""

import argparse
import json
import random
import statistics
import tempfile
import time
from collections import defaultdict
from typing import Any, NamedTuple

import jsonschema
import openai

import edgespec
from edgespec.cli import files
from edgespec.machine import cpu
from scripts.llama_server import command_for, serving, serving_edgespec
from scripts.llama_source import source_folder
from scripts.measure.agent_task import STEPS, SYSTEM, TOOLS

CONTEXT, REPLY_TOKENS = 8192, 128
PEERS = {
    "plain": ["--flash-attn", "off"],
    "plain-flash": ["--flash-attn", "on"],
    "lookup": ["--flash-attn", "off", "--spec-type", "ngram-simple"],
    "lookup-flash": ["--flash-attn", "on", "--spec-type", "ngram-simple"],
}
OURS = ["--ctx-size", str(CONTEXT), "--reasoning", "off"]
Json = dict[str, Any]


class Turn(NamedTuple):
    message: Json
    first_token: float  # seconds
    prompt: int
    read: int  # tokens of the prompt that were not cached
    generated: int


def take_turn(url: str, messages: list[Json], tool_choice: str) -> Turn:
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="-", http_client=openai.DefaultHttpxClient(trust_env=False))
    request = {"model": "any", "messages": messages, "tools": TOOLS, "temperature": 0, "max_tokens": REPLY_TOKENS}
    request |= {"tool_choice": tool_choice, "parallel_tool_calls": False}
    started, first = time.perf_counter(), 0.0
    with client, client.chat.completions.stream(**request, stream_options={"include_usage": True}) as stream:
        for event in stream:
            delta = event.chunk.choices[0].delta if event.type == "chunk" and event.chunk.choices else None
            if delta and (delta.content or delta.tool_calls):
                first = first or time.perf_counter() - started
        done = stream.current_completion_snapshot
    said, usage = done.choices[0].message, done.usage
    fields = {"id": True, "type": True, "function": {"name", "arguments"}}
    message = {"role": "assistant", "content": said.content or ""}
    message |= {"tool_calls": [call.model_dump(include=fields) for call in said.tool_calls]} if said.tool_calls else {}
    read = usage.prompt_tokens - usage.prompt_tokens_details.cached_tokens
    return Turn(message, first, usage.prompt_tokens, read, usage.completion_tokens)


def work(url: str) -> list[Turn]:
    """Each step must be one call and then an answer, so that both servers do the same work."""
    messages, turns = [{"role": "system", "content": SYSTEM}], []
    for request, result in STEPS:
        messages.append({"role": "user", "content": request})
        turns.append(turn := take_turn(url, messages, "required"))
        calls = turn.message.get("tool_calls", [])  # the limit may cut one off
        results = [{"role": "tool", "tool_call_id": call["id"], "content": result} for call in calls]
        messages += [turn.message, *(results or [{"role": "user", "content": result}])]
        turns.append(turn := take_turn(url, messages, "none"))
        messages.append(turn.message)
    return turns


def speed(args: argparse.Namespace) -> None:
    # llama-server finds no calls under the templates of SmolLM3 and Granite.
    template = source_folder() / "models" / "templates" / "Qwen-Qwen3-0.6B.jinja"
    theirs = command_for(files.find_models(args.model)[0], cpu.usable_cores(), CONTEXT)
    theirs += ["--chat-template-file", str(template), "--reasoning", "off"]
    names, seconds = ["edgespec", *args.peers], defaultdict(list)
    for round in range(args.rounds):
        for name in names[::-1] if round % 2 else names:
            with serving(theirs + PEERS[name]) if name in PEERS else serving_edgespec(args.model, *OURS) as url:
                started = time.perf_counter()
                turns = work(url)
                seconds[name].append(time.perf_counter() - started)
            calls = sum(len(turn.message.get("tool_calls", ())) for turn in turns)
            print(
                f"{name}: {seconds[name][-1]:.1f} s, {turns[0].first_token:.1f} s to the first token; {calls} calls, "
                f"{sum(turn.generated for turn in turns)} tokens generated; read {[turn.read for turn in turns]}",
                flush=True,
            )
    medians = {name: statistics.median(times) for name, times in seconds.items()}
    best = min(args.peers, key=medians.__getitem__)
    print(f"edgespec takes {medians['edgespec'] / medians[best]:.2f} of the time of llama-server's best, {best}.")


def restart(args: argparse.Namespace) -> None:
    messages, turns = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": STEPS[0][0]}], []
    with tempfile.TemporaryDirectory() as folder:
        for name in ("Cold", "After a restart"):
            with serving_edgespec(args.model, *OURS, "--cache-dir", folder) as url:
                turns.append(turn := take_turn(url, messages, "auto"))
            print(f"{name}: {turn.first_token:.2f} s to the first token; {turn.read} of {turn.prompt} tokens read")
    said = [(t.message["content"], [call["function"] for call in t.message.get("tool_calls", ())]) for t in turns]
    print(f"It comes {turns[0].first_token / turns[1].first_token:.0f} times sooner. Same text: {said[0] == said[1]}")


def required(args: argparse.Namespace) -> None:
    rng, totals = random.Random(0), defaultdict[str, int](int)
    wishes = [request for request, _ in STEPS] + [
        *("Do whatever seems best.", "¿Puedes mirar el archivo «año fiscal.py»?", "请检查 tests 文件夹。"),
        *('Deal with the line print("a\\tb") in C:\\work.', "Hello, how are you?", "Take care of the last 12 of them."),
    ]
    with edgespec.load(args.model) as engine:
        for index in range(args.requests):
            tools, wish = rng.sample(TOOLS, rng.randint(1, 2)), rng.choice(wishes)
            options = edgespec.ChatOptions(tools=tools, tool_choice="required", reasoning=False)
            sampling = edgespec.Sampling(temperature=(0, 0.8)[index % 2], seed=index, max_tokens=96)
            fast, plain = (
                engine.chat(wish, sampling, edgespec.Speculation(methods=methods), options=options)
                for methods in (None, ())
            )
            schemas = {tool["function"]["name"]: tool["function"]["parameters"] for tool in tools}
            for call in fast.tool_calls:
                validator = jsonschema.Draft202012Validator(schemas[call.name])
                totals["valid calls" if validator.is_valid(json.loads(call.arguments)) else "INVALID calls"] += 1
            totals[f"ended with {fast.finish_reason}"] += 1
            totals["same tokens" if fast.tokens == plain.tokens else "OTHER tokens"] += 1
            totals["tokens"] += len(fast.tokens)
            totals["passes"] += fast.stats.rounds
    print(dict(totals))


if __name__ == "__main__":
    jobs = {job.__name__: job for job in (speed, restart, required)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("job", choices=jobs)
    parser.add_argument("model")
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--requests", type=int, default=50)
    arguments = parser.parse_args()
    jobs[arguments.job](arguments)
