"""Images in `edgespec run`: with one prompt, and in the chat."""

import json
import re
import shlex

import pytest
from helpers import check_refusal
from pictures import BLUE, file_of, plain, quarters
from tiny_vision import write_pair

from edgespec import Image
from edgespec.cli.chat import saved

LETTERS = "--grammar", "root ::= [a-z]{24}"


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    return write_pair(tmp_path_factory.mktemp("model"), "qwen3vl", context=1024)


@pytest.fixture
def photo(tmp_path):
    (path := tmp_path / "Été à Oslo, [b].jpg").write_bytes(file_of(quarters((128, 128)), "JPEG"))
    return path


@pytest.fixture
def other(tmp_path):
    (path := tmp_path / "blue.png").write_bytes(plain(BLUE, (128, 128)))
    return path


def answer_to(terminal, question):
    *_, text, statistics = terminal.say(question).splitlines()
    assert "tokens/s" in statistics
    return text


def questions(terminal, folder):
    terminal.say(f"/save {folder / 'chat.json'}")
    return [message.parts for message in saved.load(folder / "chat.json") if message.role == "user"]


def test_one_prompt_with_images(cli, pair, photo, other):
    def run(*flags):
        done = cli("run", pair[0], *flags, *LETTERS, "--temp", 0, "--json", "What?")
        assert done.returncode == 0, done.stderr
        return (reply := json.loads(done.stdout))["text"], reply["prompt_tokens"]

    (_, none), (text, one), (_, two) = run(), run("--image", photo), run("--image", photo, "--image", other)
    assert two - one >= 64 and one - none >= 64 and run("--image", other)[0] != text
    assert run("--image", photo, "-mm", pair[1]) == (text, one)
    assert run("--image", photo, "--image-max-tokens", 16)[1] == one - 48


def test_images_that_run_refuses(cli, pair, tiny, photo, tmp_path):
    (cut := tmp_path / "cut.jpg").write_bytes(photo.read_bytes()[:-200])
    for flags, status, words in (
        (["--image", "none.jpg"], 1, "Cannot read the image none.jpg"),
        (["--image", __file__], 1, "is not an image"),
        (["--image", cut], 1, "cut.jpg is damaged or cut off"),
        (["-f", photo], 1, "with --image"),
        (["--image", photo, "--raw"], 2, "--image needs the chat template"),
        (["--image", photo, "--no-mmproj"], 1, "without a projector"),
        (["--mmproj", pair[1], "--no-mmproj"], 2, "both given"),
    ):
        check_refusal(cli("run", pair[0], *flags, "What?"), status, words)
    check_refusal(cli("run", tiny(), "--image", photo, "What?"), 1, "projector")


def test_every_way_into_the_chat_gives_the_same_reply(chat, pair, photo, other, tmp_path):
    terminal = chat(pair[0], "--image", photo, *LETTERS)
    assert f"{photo.name} (128 x 128 pixels) goes with your next message" in terminal.opening
    wanted = answer_to(terminal, "What?")
    assert answer_to(terminal, "/retry") == wanted
    for first in (f"/file {photo.name}", shlex.quote(str(photo))):
        terminal.say("/clear")
        assert "goes with your next message" in terminal.say(first) and answer_to(terminal, "What?") == wanted
    terminal.say("/clear")
    assert answer_to(terminal, f"{other} What?") != wanted
    terminal.say("/undo")
    assert answer_to(terminal, f"{photo.as_uri()} What?") == wanted
    answer_to(terminal, f"And {other} here?")
    answer_to(terminal, f'"""{other}"""')
    assert "There is no image at ./none.png" in terminal.say("./none.png")
    assert questions(terminal, tmp_path) == [
        [Image(photo), "What?"],
        ["And", Image(other), "here?"],
        [str(other)],
        ["./none.png"],
    ]
    wanted = answer_to(terminal, "More")
    terminal.leave()

    photo.unlink()
    terminal = chat(pair[0], *LETTERS, "--no-idle-prefill")
    terminal.say("/load chat.json")
    assert answer_to(terminal, "More") == wanted


def test_old_images_leave_a_full_context_and_stay_in_the_saved_chat(chat, pair, photo, other, tmp_path):
    terminal = chat(pair[0], "-c", 256, "-n", 4)
    said = [terminal.say(f"{path.as_uri()} What?") for path in (photo, other) * 2]
    assert all("tokens/s" in text for text in said) and "The context is full" in "".join(said)
    assert re.search(r"sees [12] of 4 turns", terminal.say("/stats"))
    assert questions(terminal, tmp_path) == [[Image(path), "What?"] for path in (photo, other) * 2]
    assert "does not fit" in terminal.say(f"{other} " * 4)


def test_a_chat_that_cannot_see_refuses_images(chat, tiny, photo, tmp_path):
    saved.save(tmp_path / "seen.json", saved.messages_in([{"role": "user", "content": [photo]}], photo))
    terminal = chat(tiny(), "-n", 2)
    assert "this model sees none" in terminal.say(f"{photo.as_uri()} What?")
    assert "projector" in terminal.say(f"/file {photo}") and "has images" in terminal.say("/load seen.json")
    terminal.say("Hello")
    assert questions(terminal, tmp_path) == [["Hello"]]
