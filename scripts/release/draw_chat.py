"""Has a real chat in tmux, and saves the screen as the README's picture."""

import argparse
import io
import re
import subprocess
import time
from pathlib import Path

from rich.console import Console
from rich.terminal_theme import MONOKAI
from rich.text import Text

WIDTH = 104
LINES = [
    "Write a Python function that tells whether a year is a leap year. Only the code.",
    "/spec colour",
    "In two sentences, why do we have leap years?",
]


def tmux(*words: str) -> str:
    return subprocess.check_output(["tmux", "-u", "-L", "edgespec-picture", *words], text=True).rstrip()


def wait_for_prompts(count: int) -> None:
    deadline = time.monotonic() + 120
    while tmux("capture-pane", "-p").count(">>>") < count:
        if time.monotonic() > deadline:
            raise SystemExit(tmux("capture-pane", "-p"))
        time.sleep(0.3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("output", type=Path)
    args = parser.parse_args()
    command = ["edgespec", "run", args.model, "--temp", "0"]
    tmux("new-session", "-d", "-x", str(WIDTH), "-y", "60", "-e", "EDGESPEC_NO_HISTORY=1", *command)
    try:
        for count, line in enumerate(LINES, 1):
            wait_for_prompts(count)
            tmux("send-keys", line, "Enter")
        wait_for_prompts(len(LINES) + 1)
        screen = tmux("capture-pane", "-p", "-e")
    finally:
        tmux("kill-server")
    console = Console(record=True, width=WIDTH, file=io.StringIO())
    console.print(Text.from_ansi(screen))
    picture = console.export_svg(title=" ".join(command), theme=MONOKAI).replace(
        "<svg ", '<svg xml:space="preserve" ', 1
    )
    args.output.write_text(re.sub(r"@font-face \{.*?\}", "", picture, flags=re.DOTALL), "utf-8")  # no web fonts


if __name__ == "__main__":
    main()
