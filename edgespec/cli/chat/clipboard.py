"""Puts a text on the user's clipboard."""

import base64
import os
import shutil
import subprocess
import sys

from edgespec.cli import terminal
from edgespec.errors import EdgespecError

# Each with the variable that shows that it has a desktop to talk to.
PROGRAMS = (("WAYLAND_DISPLAY", "wl-copy"), ("DISPLAY", "xclip -selection clipboard"), ("DISPLAY", "xsel -ib"))
PATIENCE = 10  # seconds


def desktops_program() -> list[str] | None:
    if sys.platform == "darwin" and "SSH_CONNECTION" not in os.environ:
        return ["pbcopy"]
    commands = (command.split() for variable, command in PROGRAMS if os.environ.get(variable))
    return next((command for command in commands if shutil.which(command[0])), None)


def copy(text: str) -> bool:
    """False if it could only ask the terminal, which is the one way over SSH. No terminal says whether it obeyed."""
    if command := desktops_program():
        quiet = subprocess.DEVNULL  # it stays behind to serve the text, and would hold a pipe open
        try:
            subprocess.run(command, input=text.encode(), stdout=quiet, stderr=quiet, timeout=PATIENCE, check=True)
        except subprocess.SubprocessError as error:
            raise EdgespecError(f"{command[0]} could not copy it. Check your desktop's clipboard, or /save.") from error
        return True
    if not (screen := next(filter(terminal.takes_escapes, (sys.stderr, sys.stdout)), None)):
        raise EdgespecError("This terminal has no clipboard. Install wl-copy or xclip, or /save the chat.")
    print(f"\x1b]52;c;{base64.b64encode(text.encode()).decode()}\a", end="", file=screen, flush=True)
    return False
