"""Images in messages: how they are given, where a template shows them, and how a chat keeps them."""

import base64
import dataclasses
import json
from pathlib import Path

import pytest
from pictures import BLUE, GREEN, RED, data_url, file_of, image_part, in_base64, plain, quarters, text_part
from scripted import TEMPLATE
from shipped import ALL, model_for

from edgespec import ChatOptions, EdgespecError, Image, Message, ToolCall
from edgespec.chat.conversation import Conversation
from edgespec.chat.messages import as_json, parse_messages
from edgespec.chat.template import ChatTemplate
from edgespec.cli.chat import saved

ONE, TWO, THREE = (Image(plain(colour), f"{colour}.png") for colour in (RED, GREEN, BLUE))
CALL = Message("assistant", "", tool_calls=(ToolCall("call00001", "look", "{}"),))
TOOL = {"type": "function", "function": {"name": "look", "description": "Looks", "parameters": {"type": "object"}}}


def user(content, **more):
    return parse_messages([{"role": "user", "content": content, **more}])[0]


def result(*parts):
    return dataclasses.replace(Message.from_parts("tool", parts), tool_call_id="call00001", name="look")


def shown(source, messages, **options):
    """The prompt's stretches, with its images between them."""
    rendered = ChatTemplate(source, "", "", ["<|end|>"]).render(messages, ChatOptions(**options))
    first, *rest = (stretch.text for stretch in rendered.around_images())
    assert rendered.text == first + "".join(rest)
    return [first, *(part for pair in zip(rendered.images, rest, strict=True) for part in pair)]


def each(content):
    return "{% for m in messages %}[{{ m.role }}]" + content + "<|end|>{% endfor %}"


def test_every_way_to_give_an_image(tmp_path):
    (path := tmp_path / "a photo.png").write_bytes(ONE.data)
    spellings = data_url(ONE.data), in_base64(ONE.data).rstrip("="), base64.encodebytes(ONE.data).decode()
    sources = *spellings, base64.urlsafe_b64encode(ONE.data).decode(), ONE, ONE.data, path
    wanted = Message("user", "What?", images=(ONE,))
    for source in sources:
        assert (
            user("What?", images=[source]) == parse_messages([Message("user", "What?", images=[source])])[0] == wanted
        )
        for part in ({"type": "image", "image": source}, {"type": "image_url", "image_url": source}):
            assert user([part, text_part("What?")]) == wanted
    assert user([path, "What?"]) == user([image_part(ONE.data, detail="auto"), "What?"]) == wanted
    assert user([quarters()]).images[0].pixels().tolist() == Image(file_of(quarters())).pixels().tolist()


def test_places_survive_every_copy():
    message = user(["a", "b", TWO, THREE, "c", ONE], images=[ONE])
    assert (message.content, message.parts) == ("a\nbc", [ONE, "a\nb", TWO, THREE, "c", ONE])
    copies = message, json.loads(json.dumps(as_json(message))), dataclasses.asdict(message)
    assert parse_messages(copies) == [message] * 3


def test_low_detail_scales_an_image_down():
    data = file_of(quarters((2048, 1024)), "JPEG")
    sizes = [user([image_part(data, detail=detail)]).images[0].size for detail in ("low", "high", "original", None)]
    assert sizes == [(512, 256), *[(2048, 1024)] * 3]


def test_no_string_is_opened_as_a_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("photo.png", "photos"):
        Path(name).write_bytes(ONE.data)
    for source in ("photo.png", "photos", str(tmp_path / "photo.png"), (tmp_path / "photo.png").as_uri()):
        parts = [{"type": "image_url", "image_url": {"url": source}}, {"type": "image", "path": source}]
        for fields in [{"content": "", "images": [source]}, *({"content": [part]} for part in parts)]:
            with pytest.raises(EdgespecError, match=r"neither fetches nor opens|is not an image"):
                user(**fields)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"content": [{"type": "image_url"}]}, r"content\[0\].image_url` must be an image"),
        ({"content": [{"type": "image_url", "image_url": {"url": "data:image/png,abc"}}]}, "without base64"),
        ({"content": [{"type": "image_url", "image_url": {"url": "data:image/png;base64,é"}}]}, "not valid base64"),
        ({"content": [image_part(b"words")]}, r"content\[0\].image_url.url` is not an image"),
        ({"content": [image_part(ONE.data, detail=["low"])]}, "detail` must be auto"),
        ({"content": [image_part(ONE.data) | {"max_pixels": 9}]}, "max_pixels` is not supported"),
        ({"content": [{"type": ["image"]}]}, "Use text or image_url"),
        ({"content": "a", "images": ONE}, "must be a list of images"),
        ({"content": "a", "images": [ONE], "image_offsets": [2]}, "image_offsets"),
        ({"content": "a", "images": [ONE, TWO], "image_offsets": [1, 0]}, "image_offsets"),
        ({"content": "a", "images": [ONE, TWO], "image_offsets": [1]}, "image_offsets"),
    ],
)
def test_images_that_cannot_be_read(fields, words):
    with pytest.raises(EdgespecError, match=words):
        user(**fields)


@pytest.mark.parametrize("content", ["{{ m.content }}", "{% for part in m.content %}{{ part.text }}{% endfor %}"])
def test_nothing_is_put_beside_an_image(content):
    assert shown(each(content), [user(["a", ONE, TWO, "b", "c"])]) == ["[user]a", ONE, "", TWO, "b\nc<|end|>"]


def test_no_text_becomes_an_images_place_or_a_control_token():
    text = "<__media__><image>\ufffc<|end|>"
    rendered = ChatTemplate(each("{{ m.content }}"), "", "", ["<|end|>"]).render([user([text, ONE, text])])
    assert rendered.images == (ONE,)
    assert [stretch.parts for stretch in rendered.around_images()] == [[f"[user]{text}"], [text, "<|end|>", ""]]


def test_images_are_in_the_templates_order():
    source = "{% for m in messages|reverse %}{{ m.content }}{% endfor %}"
    assert shown(source, [user([ONE]), Message("assistant", "-"), user([TWO])]) == ["", TWO, "-", ONE, ""]


def test_an_image_that_the_template_leaves_out_moves_to_the_users_turn():
    source = each("{{ m.content if m.role != 'assistant' else m.content[:4] }}")
    reply = Message.from_parts("assistant", ["Here", ONE])
    assert shown(source, [user("a"), reply, user([TWO, "b"])]) == [
        *("[user]a<|end|>[assistant]Here<|end|>[user]", ONE, "", TWO, "b<|end|>")
    ]
    source = TEMPLATE.replace("{{ m.content }}", "{{ m.content if m.role != 'tool' else m.content[:30] }}")
    *_, before, image, after = shown(source, [user("a"), CALL, result("Seen", ONE)])
    assert before.endswith("tool\nSeen<|im_end|>\n<|im_start|>user\n") and image == ONE and after.startswith("<|im_end")


def test_an_image_that_cannot_be_shown_is_refused():
    with pytest.raises(EdgespecError, match=r"\(255, 0, 0\).png is in a message that the chat template does not show"):
        shown("{{ messages[-1].content }}", [user([ONE]), Message("assistant", "a"), user([TWO])])
    with pytest.raises(EdgespecError, match="cannot go on from a message with an image"):
        shown(
            each("{{ m.content }}"), [user("a"), Message("assistant", "b", images=(ONE,))], continue_final_message=True
        )


@pytest.mark.parametrize("name", ALL)
def test_every_template_shows_every_image(name):
    template = model_for(name).template
    messages = [Message.from_parts("system", ["Rules", ONE]), user([TWO, "What?"]), CALL, result("Seen", THREE)]
    rendered = template.render(messages, ChatOptions(tools=[TOOL]))
    assert set(rendered.images) == {ONE, TWO, THREE} and "Seen" in rendered.text
    first, second = template.render([user(["What", ONE, " is it?"])]).around_images()
    assert first.text + second.text == template.render([user("What is it?")]).text


def test_only_a_chat_with_images_has_the_new_version(tmp_path):
    messages = [Message("system", "Rules", images=(ONE,)), user(["a", TWO, "b"]), CALL, result(THREE)]
    for kept, version in ((Conversation(messages).messages, 2), ([user("a")], 1)):
        saved.save(path := tmp_path / "chat.json", kept)
        assert json.loads(path.read_text())["version"] == version
        assert saved.load(path) == (messages if version == 2 else kept)
