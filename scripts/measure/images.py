"""Sends drawn pictures to edgespec's server and to llama-server in turns, and compares their speeds and logits."""

import argparse
import base64
import io
import math
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import PIL.Image
import PIL.ImageDraw

from edgespec.machine import cpu
from edgespec.progress import no_progress
from edgespec.store import names, projectors
from scripts.llama_server import SERVER_SETTINGS, command_for, events, post, serving, serving_edgespec

CONTEXT = 4096
OURS = "edgespec"
ROUTE = "/v1/chat/completions"
QUESTION = "Describe this picture in detail."
TEXTS = "Why is the sky blue?", "Name three shapes.", "Describe a small house.", "What is a bar chart?"
Picture = PIL.Image.Image


def disc(colour: str = "red", size: tuple[int, int] = (640, 480)) -> Picture:
    picture, (width, height) = PIL.Image.new("RGB", size, "white"), size
    PIL.ImageDraw.Draw(picture).circle((width / 2, height / 2), 0.3 * height, colour)
    return picture


def sign(text: str = "OPEN", size: tuple[int, int] = (640, 360)) -> Picture:
    picture, (width, height) = PIL.Image.new("RGB", size, "yellow"), size
    PIL.ImageDraw.Draw(picture).text((width / 2, height / 2), text, "black", anchor="mm", font_size=height / 2)
    return picture


def house() -> Picture:
    draw = PIL.ImageDraw.Draw(picture := PIL.Image.new("RGB", (800, 600), "skyblue"))
    draw.rectangle((0, 450, 800, 600), "green")
    draw.circle((680, 100), 60, "yellow")
    draw.rectangle((220, 260, 520, 480), "wheat")
    draw.polygon([(190, 260), (370, 120), (550, 260)], "darkred")
    draw.rectangle((340, 370, 400, 480), "brown")
    return picture


def chart() -> Picture:
    draw = PIL.ImageDraw.Draw(picture := PIL.Image.new("RGB", (600, 600), "white"))
    draw.text((300, 40), "Apples sold", "black", anchor="mm", font_size=40)
    for index, (month, count) in enumerate({"May": 12, "June": 30, "July": 21}.items()):
        left = 80 + 160 * index
        draw.rectangle((left, 520 - 13 * count, left + 120, 520), "steelblue")
        draw.text((left + 60, 555), f"{month}: {count}", "black", anchor="mm", font_size=30)
    return picture


def asking(question: str, picture: Picture | None = None) -> dict[str, Any]:
    content: list[dict[str, Any]] = [{"type": "text", "text": question}]
    if picture:
        picture.save(file := io.BytesIO(), "PNG")
        url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
        content.insert(0, {"type": "image_url", "image_url": {"url": url}})
    return {"messages": [{"role": "user", "content": content}], "temperature": 0, "cache_prompt": False}


@contextmanager
def server(name: str, model: Path) -> Iterator[str]:
    """edgespec's, or llama-server with one of its SERVER_SETTINGS."""
    if name == OURS:
        started = serving_edgespec(str(model), "--ctx-size", str(CONTEXT))
    else:
        command = command_for(model, cpu.usable_cores(), CONTEXT)
        started = serving([*command, "--mmproj", str(projectors.find(model)), *SERVER_SETTINGS[name]])
    with started as url:
        yield url + ROUTE


def timed(url: str, body: dict[str, Any]) -> tuple[float, float]:
    """Seconds to the first token, and tokens a second after it, at the client."""
    began, times, tokens = time.perf_counter(), [], 0
    for event in events(url, body | {"stream": True, "stream_options": {"include_usage": True}}):
        if event["choices"] and event["choices"][0]["delta"].get("content"):
            times.append(time.perf_counter())
        tokens = (event.get("usage") or {}).get("completion_tokens", tokens)
    return times[0] - began, (tokens - 1) / (times[-1] - times[0])


def first_token(url: str, body: dict[str, Any]) -> tuple[int, dict[bytes, float]]:
    """The prompt's length, and the log-probabilities of the 20 likeliest tokens."""
    response = post(url, body | {"max_tokens": 1, "logprobs": True, "top_logprobs": 20})
    top = response["choices"][0]["logprobs"]["content"][0]["top_logprobs"]
    return response["usage"]["prompt_tokens"], {bytes(entry["bytes"]): entry["logprob"] for entry in reversed(top)}


def difference(urls: list[str], body: dict[str, Any]) -> float:
    """Between two servers' first tokens: the root mean square over the likeliest that both name, less any shift."""
    (length, ours), (other_length, theirs) = (first_token(url, body) for url in urls)
    if length != other_length:
        raise SystemExit(f"The prompts differ: they have {length} and {other_length} tokens.")
    return statistics.pstdev(ours[token] - theirs[token] for token in ours.keys() & theirs.keys())


def compare_logits(model: Path, peer: str, pictures: list[Picture]) -> None:
    with ExitStack() as servers:
        urls = [servers.enter_context(server(name, model)) for name in (OURS, peer)]
        kinds = {"an image": [asking(QUESTION, one) for one in pictures], "text alone": list(map(asking, TEXTS))}
        for kind, bodies in kinds.items():
            found = [difference(urls, body) for body in bodies]
            print(f"After {kind}, the first token's logits differ by {', '.join(f'{one:.3f}' for one in found)}")


def compare_speeds(model: Path, peers: list[str], pictures: list[Picture], rounds: int, tokens: int) -> None:
    """Each reply has a new server, so that no cache or drafter has seen anything."""
    found, ways = defaultdict(list), [OURS, *peers]
    for turn, picture in enumerate(pictures * rounds):
        for name in ways[turn % len(ways) :] + ways[: turn % len(ways)]:
            with server(name, model) as url:
                found[name].append(result := timed(url, asking(QUESTION, picture) | {"max_tokens": tokens}))
            print(f"  {name}: {result[0]:.2f} s, then {result[1]:.1f} tokens/s", flush=True)
    means = {name: [statistics.geometric_mean(one) for one in zip(*found[name], strict=True)] for name in ways}
    for name, (seconds, speed) in means.items():
        print(f"{name}: the first token after {seconds:.2f} s, and then {speed:.1f} tokens/s")
    soonest = min((means[name][0] for name in peers), default=math.nan)
    fastest = max((means[name][1] for name in peers), default=math.nan)
    print(f"Against the best: {soonest / means[OURS][0]:.2f}x sooner, and {means[OURS][1] / fastest:.2f}x as fast")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m scripts.measure.images", description=__doc__)
    parser.add_argument("what", choices=["speed", "logits"])
    parser.add_argument("model", help="a GGUF file with a projector, or a name")
    parser.add_argument("--peers", nargs="*", choices=SERVER_SETTINGS, default=["plain-flash", "plain"])
    parser.add_argument("--pictures", type=int, default=4, help="how many of the four")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--max-tokens", type=int, default=128)
    args = parser.parse_args()
    (model,), pictures = names.fetch([args.model], no_progress), [house(), chart(), sign(), disc()][: args.pictures]
    if args.what == "logits":
        compare_logits(model, args.peers[0], pictures)
    else:
        compare_speeds(model, args.peers, pictures, args.rounds, args.max_tokens)


if __name__ == "__main__":
    main()
