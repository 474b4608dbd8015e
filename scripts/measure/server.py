"""Measures the server through OpenAI's client: against `edgespec run`, and on edits that come with a prediction."""

import argparse
import dataclasses
import inspect
import json
import re
import signal
import statistics
import subprocess
import sys
import textwrap
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import openai

from edgespec.cli import bench_runs

EDGESPEC = [sys.executable, "-m", "edgespec"]
EDITS = {
    "Rename the variable `margin` to `prefix`.": textwrap.dedent,
    "Rename the parameter `data` to `values`.": statistics.median,
    "Rename the parameter `obj` to `thing`.": dataclasses.is_dataclass,
    "Rename the parameter `text` to `string`.": textwrap.indent,
}


@contextmanager
def serving(flags: list[str]) -> Iterator[openai.OpenAI]:
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job would pass on that it is ignored
    with subprocess.Popen([*EDGESPEC, "serve", *flags, "--port", "0"], stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(found[0] for line in server.stderr if (found := re.search(r"http://\S+", line)))
            yield openai.OpenAI(base_url=url, api_key="-", http_client=openai.DefaultHttpxClient(trust_env=False))
        finally:
            server.send_signal(signal.SIGINT)  # it then saves the costs that it measured


def ask(flags: list[str], text: str, **options: Any) -> tuple[str, float]:  # noqa: ANN401
    """From a new server, which remembers nothing. The speed is from the first token to the last, at the client."""
    messages, parts, times = [{"role": "user", "content": text}], [], []
    with serving(flags) as client:
        options |= {"temperature": 0, "stream": True, "stream_options": {"include_usage": True}}
        for chunk in client.chat.completions.create(model="any", messages=messages, **options):
            if chunk.choices and chunk.choices[0].delta.content:
                parts.append(chunk.choices[0].delta.content)
                times.append(time.perf_counter())
    return "".join(parts), (chunk.usage.completion_tokens - 1) / (times[-1] - times[0])


def against_run(flags: list[str], prompts: Path, repeats: int) -> None:
    ratios, same = [], 0
    texts = [prompt.messages[-1].content for prompt in bench_runs.read_prompts(prompts)] * repeats
    for number, text in enumerate(texts):
        command = [*EDGESPEC, "run", *flags, "-p", text, "--temp", "0", "-n", "128", "--json"]
        before = number % 2 and ask(flags, text, max_tokens=128)
        run = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
        served, speed = before or ask(flags, text, max_tokens=128)
        ratios.append(speed / run["stats"]["tokens_per_second"])
        same += served == run["text"]
    print(f"Streamed from the server: {statistics.geometric_mean(ratios):.3f}x the speed of run")
    print(f"  {same} of {len(texts)} texts the same; each ratio: {' '.join(f'{ratio:.2f}' for ratio in ratios)}")


def predictions(flags: list[str], repeats: int) -> None:
    rows = []
    for number, (request, function) in enumerate([*EDITS.items()] * repeats):
        code = re.sub(r' +""".*?"""\n', "", inspect.getsource(function), count=1, flags=re.DOTALL)
        text = f"{request} Reply with the whole file.\n```python\n{code}```"
        ways = {
            "off": (["--spec", "off"], {}),
            "without": ([], {}),
            "with": ([], {"prediction": {"type": "content", "content": code}}),
        }
        order = [*ways, *ways][number % 3 :][:3]
        replies = {name: ask([*flags, *ways[name][0]], text, max_tokens=200, **ways[name][1]) for name in order}
        if len({text for text, _ in replies.values()}) > 1:
            raise SystemExit(f"The texts differ: {replies}")
        rows.append([replies["with"][1] / replies[name][1] for name in ("without", "off")])
        print(f"  {function.__name__}: " + ", ".join(f"{name} {replies[name][1]:.1f}" for name in ways) + " tokens/s")
    without, off = map(statistics.geometric_mean, zip(*rows, strict=True))
    print(f"With a prediction: {without:.2f}x the speed without one, and {off:.2f}x that of --spec off")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["speed", "predictions"])
    parser.add_argument("model")
    parser.add_argument("--draft", default="none")
    parser.add_argument("--prompts", type=Path, help="by default, the 14 of the headline")
    parser.add_argument("--repeats", type=int, default=1)
    args = parser.parse_args()
    flags = [args.model, "--draft", args.draft]
    against_run(flags, args.prompts, args.repeats) if args.what == "speed" else predictions(flags, args.repeats)


if __name__ == "__main__":
    main()
