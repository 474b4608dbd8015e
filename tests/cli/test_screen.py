"""Markdown as it streams, seen through a terminal emulator."""

import io
import itertools
import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from screens import emulate, text_of

from edgespec.cli import screen, terminal
from edgespec.cli.markdown import Highlighter

REPLY = '''# A **title**

Some **bold words that go on past the end of a row**, *slanted*, `code`, __init__, 2 * 3 and 世界世界世界世界世界.
- an item that is long enough to need a second row
https://example.org/a/path/that/is/longer/than/a/whole/row/of/the/terminal
```python
def area(radius):  # **not bold**, on a line that the terminal itself has to wrap
\t"""One,
    for two."""
    return 3
```
Done.'''


def stream(pieces, width=40, height=100):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("shutil.get_terminal_size", lambda: os.terminal_size((width, height)))
        patch.setattr(screen, "TIME_SHARE", float("inf"))  # draws every piece
        drawing = screen.Screen(output := io.StringIO(), Highlighter().style)
        for piece in pieces:
            drawing.write(piece)
        drawing.end_line()
    return output.getvalue()


def cells(output):
    shown = emulate(output, 40, 100)
    return [[cell for cell in (shown.buffer[y][x] for x in range(40)) if cell.data != " "] for y in range(100)]


def style_of(word, shown):
    y = next(y for y, row in enumerate(shown.display) if word in row)
    return shown.buffer[y][shown.display[y].index(word)]


def test_what_is_shown():
    shown = emulate(stream([REPLY]), 40, 100)
    assert text_of(shown).splitlines()[:8] == [
        "A title",
        "",
        "Some bold words that go on past the end",
        "of a row, slanted, code, __init__, 2 *",
        "3 and 世界世界世界世界世界.",
        "• an item that is long enough to need a",
        "  second row",
        "https://example.org/a/path/that/is/long",
    ]
    assert style_of("bold words", shown).bold and style_of("of a row", shown).bold and not style_of("Some", shown).bold
    assert style_of("slanted", shown).italics and "**not bold**" in text_of(shown)
    assert [style_of(word, shown).fg for word in ("def", "for two", "return", "Done")] == [
        "magenta",
        "green",
        "magenta",
        "default",
    ]


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 9), min_size=1))
def test_the_screen_ends_the_same_however_the_text_is_cut(sizes):
    text = iter(REPLY)
    pieces = itertools.takewhile(bool, ("".join(itertools.islice(text, size)) for size in itertools.cycle(sizes)))
    assert cells(stream(pieces)) == cells(stream([REPLY]))


def test_formulas_keep_their_stars_and_a_fence_may_begin_a_list_item():
    text = "2*3*4 and x**2 + (y)**2\n1. ```c\n*a = *b*;\n```"
    assert text_of(emulate(stream([text]))) == text


def test_plain_prose_is_only_appended():
    words = [f" word{number}" for number in range(200)]
    assert not set(stream(words).replace("\x1b[0m", "")) & {"\x1b", "\r"}


def test_a_line_taller_than_the_terminal_is_not_drawn_twice():
    output = stream(["```python\n", *["x = 1; "] * 100, "\n```"], height=6)
    assert text_of(emulate(output, 40, 100)).replace("\n", "").count("x") == 100 and "\x1b[6A" not in output


@pytest.mark.parametrize("around", ["{}", "```sh\n{}\n```", "<think>{}"])
def test_escape_sequences_and_markup_are_shown(around):
    output = stream(around.format("\x1b]0;title\x07 \x9b2J\r [red]a[/red] <b>&#27;"), width=80)
    assert "\\x1b]0;title\\x07 \\x9b2J\\x0d [red]a[/red] <b>&#27;" in text_of(emulate(output))


@pytest.mark.parametrize(("is_terminal", "shown"), [(True, "\\x1b[2J\t[red]\n"), (False, "\x1b[2J\t[red]\n")])
def test_a_terminal_is_shown_escape_sequences_and_a_pipe_gets_the_text(capsys, monkeypatch, is_terminal, shown):
    monkeypatch.setattr("sys.stdout.isatty", lambda: is_terminal)
    terminal.write("\x1b[2J\t[red]\n")
    assert capsys.readouterr().out == shown
