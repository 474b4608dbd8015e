"""Ollama's own command line."""

import json
import subprocess

from jobs import AGENT, CHAT, EMBEDDER, PICTURE, QUESTION, VISION, check


def ollama(*arguments: str, status: int = 0) -> str:
    """What it prints, or what it says is wrong."""
    done = subprocess.run(["ollama", *arguments], capture_output=True, text=True, stdin=subprocess.DEVNULL)
    if done.returncode != status:
        check(" ".join(arguments), False, done.stderr)
    return " ".join((done.stderr if status else done.stdout).split())


check("list", CHAT in (text := ollama("list")), text)
check("show", "context length" in (text := ollama("show", AGENT)) and "thinking" in text, text)
check("show --verbose", "token_embd.weight" in (text := ollama("show", "--verbose", VISION)), text)
check("pull", ollama("pull", CHAT) == "", CHAT)
check("run", "Paris" in (text := ollama("run", CHAT, QUESTION, "--keepalive", "1h", "--verbose")), text)
check("ps", CHAT in (text := ollama("ps")) and "from now" in text, text)
check(
    "run --format",
    isinstance(json.loads(text := ollama("run", CHAT, "--format", "json", "--nowordwrap", QUESTION)), dict),
    text,
)
check("run --think", "Paris" in (text := ollama("run", AGENT, "--think=false", f"In one word: {QUESTION}")), text)
check("run with an image", "red" in (text := ollama("run", VISION, f"What colour is this? {PICTURE}")).lower(), text)
check("run an embedder", len(json.loads(text := ollama("run", EMBEDDER, "Rain"))) > 100, text)
check("stop", ollama("stop", CHAT) == "" and CHAT not in (text := ollama("ps")), text)
check("rm", "edgespec rm" in (text := ollama("rm", CHAT, status=1)), text[-80:])
