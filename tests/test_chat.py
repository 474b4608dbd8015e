"""The chat, through a pseudo-terminal."""

import pexpect
import pytest
from conftest import EDGESPEC

from edgespec.cli import terminal

PROMPT = ">>> "


@pytest.fixture
def chat():
    children = []

    def start(*arguments):
        command = [*EDGESPEC[1:], "run", *map(str, arguments), "--temp", "0"]
        children.append(child := pexpect.spawn(EDGESPEC[0], command, encoding="utf-8", timeout=120))
        child.expect_exact(PROMPT)
        return child

    yield start
    for child in children:
        child.close(force=True)


def say(child, line):
    child.sendline(line)
    child.expect_exact(PROMPT)
    return child.before.split("\n", 1)[1]


def leave(child):
    child.expect(pexpect.EOF)
    child.close()
    assert child.exitstatus == 0


def test_a_chat_remembers_earlier_turns_until_it_is_cleared(chat, real):
    child = chat(real("360m"), "--draft", real("135m"), "-n", 30)
    assert "tokens/s" in say(child, "My dog is called Biscuit.")
    assert "Biscuit" in say(child, "What is my dog called?")
    say(child, "/clear")
    assert "Biscuit" not in say(child, "What is my dog called?")
    child.sendeof()
    leave(child)


def test_ctrl_c_stops_the_reply_and_the_chat_goes_on(chat, real):
    child = chat(real("135m"), "--raw")
    child.sendline("1, 2, 3, 4, 5, 6,")
    child.expect("9,")
    child.sendintr()
    child.expect("interrupted")
    child.expect_exact(PROMPT)
    child.sendline("/exit")
    leave(child)


def test_a_message_too_long_for_the_context_is_refused_and_the_chat_goes_on(chat, real):
    child = chat(real("135m"), "-c", 80, "-n", 5)
    assert "no room" in say(child, "word " * 100)
    assert "tokens/s" in say(child, "Hello")


@pytest.mark.parametrize(("is_terminal", "shown"), [(True, "\\x1b[2J\t[red]\n"), (False, "\x1b[2J\t[red]\n")])
def test_a_terminal_is_shown_escape_sequences_and_a_pipe_gets_the_text(capsys, monkeypatch, is_terminal, shown):
    monkeypatch.setattr("sys.stdout.isatty", lambda: is_terminal)
    terminal.write("\x1b[2J\t[red]\n")
    assert capsys.readouterr().out == shown
