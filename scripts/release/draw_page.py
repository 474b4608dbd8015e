"""Has a real chat on the page, in Chromium, and saves the window as the README's picture."""

import argparse
import io
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import PIL.Image
from playwright.sync_api import Browser, Page, sync_playwright

OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
WINDOW = {"width": 1200, "height": 600}  # it grows to hold the reply
# Each is a conversation, and the last is shown.
QUESTIONS = [
    "In one sentence, why is the sky blue?",
    "Translate into French: good morning",
    "Write a short Python function that tells whether a year is a leap year.",
]


@contextmanager
def chromium(*flags: str) -> Iterator[Browser]:
    """The system's own, so Playwright downloads none."""
    with sync_playwright() as playwright:
        path = shutil.which("chromium")
        with closing(playwright.chromium.launch(executable_path=path, args=[*OFFLINE, *flags])) as browser:
            yield browser


def chat(page: Page, model: str) -> None:
    page.get_by_label("Model", exact=True).select_option(model)
    page.get_by_label("Settings", exact=True).first.click()
    page.get_by_label("Temperature").fill("0")
    page.get_by_role("button", name="Done").click()
    for question in QUESTIONS:
        page.get_by_role("button", name="New chat").click()
        page.get_by_text("What is on your mind?").wait_for()
        page.get_by_label("Message").fill(question)
        page.keyboard.press("Enter")
        page.get_by_role("button", name="Retry").wait_for(timeout=300_000)
    page.mouse.move(0, 0)
    hidden = page.locator("#scroller").evaluate("scroller => scroller.scrollHeight - scroller.clientHeight")
    page.set_viewport_size(WINDOW | {"height": WINDOW["height"] + hidden})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("output", type=Path)
    args = parser.parse_args()
    command = [sys.executable, "-m", "edgespec", "serve", "--port", "0", "--no-log"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server, chromium() as browser:
        try:
            page = browser.new_page(viewport=WINDOW, device_scale_factor=1.5)
            page.goto(next(found[0] for line in server.stderr if (found := re.search(r"http://\S+(?=/v1)", line))))
            chat(page, args.model)
            picture = PIL.Image.open(io.BytesIO(page.screenshot())).convert("RGB")
        finally:
            server.terminate()
    picture.quantize(method=PIL.Image.Quantize.MAXCOVERAGE, dither=PIL.Image.Dither.NONE).save(
        args.output, optimize=True
    )


if __name__ == "__main__":
    main()
