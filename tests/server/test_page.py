"""The chat page in a real browser: with a scripted model, and with the router on a store of tiny ones."""

import json
import re
import select
import socket
import time
from contextlib import contextmanager

import pytest
from browsers import OTHER_DEVICE, PHONE, Visitor, browser, new_tab, tab, visit, visiting  # noqa: F401 - fixtures
from pictures import BLUE, GREEN, RED, data_url, image_part, plain, text_part
from playwright.sync_api import expect
from scripted import Scripted, serving_in_process, write_agent
from servers import check_error, serving, wait_for_requests
from tiny_embedders import write_embedder
from tiny_models import write_model
from tiny_vision import write_pair

from edgespec import Sampling
from edgespec.server.web.jobs import DELIVERY_SECONDS
from edgespec.server.web.page import FOLDER, MEDIA_TYPES

# ruff: noqa: F811 - the imported fixtures are the tests' arguments

CODE = 'def less(a, b):\n\treturn a < b & "é"'
RICH = f"# Title\n\nSome **bold** text.\n\n```python\n{CODE}\n```\n\n| a | b |\n|---|--:|\n| 1 | 2 |"
# BAIT is a port of the test's own.
HOSTILE = [
    "<script>window.ran = 1; fetch('BAIT/script')</script>",
    "<img src=BAIT/img onerror='window.ran = 1'>",
    "<svg onload='window.ran = 1'><image href='BAIT/svg'/></svg>",
    "<style>@import 'BAIT/import'; body { display: none }</style>",
    "<link rel=prefetch href=BAIT/prefetch><link rel=preconnect href=BAIT>",
    "<iframe src=BAIT/frame></iframe><object data=BAIT/object></object>",
    "<form action=BAIT/form><input autofocus onfocus='this.form.submit()'>",
    "<meta http-equiv=refresh content='0; url=BAIT/refresh'><base href=BAIT>",
    "<p style='background: url(BAIT/style)'><!-- a comment -->",
    "[a](javascript:window.ran=1) [b](data:text/html,x) [c](/models/unload)",
]
HOSTILE_MARKDOWN = [
    "![secret](BAIT/image?q=1)",
    '[link](BAIT/link "\\"><img src=BAIT/title>")',
    '```"><img src=BAIT/info onerror=window.ran=1>\n</code></pre><img src=BAIT/code>\n```',
    "```html\n<img src=BAIT/highlighted>\n```",
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    with Scripted(write_agent(tmp_path_factory.mktemp("model") / "agent.gguf"), always_plans=True) as engine:
        yield engine


@pytest.fixture(scope="module")
def server(model):
    with serving_in_process(model, sampling=Sampling(temperature=0, max_tokens=3000)) as served:
        yield served


@pytest.fixture
def user(visit, server, model):
    model.turns = ["Hello."]
    return visit(server.url)


@contextmanager
def held(model, after=None):
    """The model stands still while the block runs: at once, or when it has written the text `after`."""

    def watching(tokens):
        if model._text_of(tokens).endswith(after.encode()) and vars(model).pop("_next", None):
            model.may_run.clear()
            time.sleep(2 * DELIVERY_SECONDS)  # the server sends its chunks after a pass that ends late enough
        return Scripted._next(model, tokens)

    if after:
        model._next = watching
    else:
        model.may_run.clear()
    try:
        yield
    finally:
        vars(model).pop("_next", None)
        model.may_run.set()


@pytest.mark.parametrize("accept", ["*/*", "application/json", "text/html, image/gif, image/jpeg, */*; q=0.2"])
def test_an_app_that_probes_for_ollama_finds_it(server, accept):
    found, head = (server.http.request(method, "/", headers={"accept": accept}) for method in ("GET", "HEAD"))
    assert (found.status_code, found.text, head.status_code, head.text) == (200, "Ollama is running", 200, "")


def test_only_the_pages_own_files_are_served_and_a_known_one_is_not_sent_again(server):
    script = server.http.get("/page/main.js")
    assert script.content == (FOLDER / "main.js").read_bytes()
    assert script.headers["content-type"].startswith("text/javascript")
    known = {"if-none-match": script.headers["etag"]}
    assert [server.http.get(f"/page/{name}.js", headers=known).status_code for name in ("main", "api")] == [304, 200]
    for name in ("missing.js", "", "styles", "..%2Fweb%2Fpage.py", f"%2F{FOLDER}/main.js", "%00"):
        check_error(server.http.get(f"/page/{name}"), 404, "no such file")


def test_each_library_is_on_record_with_its_version_and_licence():
    record = json.loads((FOLDER / "libraries/libraries.json").read_text())
    listed = {
        FOLDER / "libraries" / name / file.split("/")[-1]: entry
        for name, entry in record.items()
        for file in entry["files"]
    }
    assert set(listed) == {path for path in (FOLDER / "libraries").glob("*/**/*") if path.is_file()}
    assert all(entry["licence"] and any("LICENSE" in file for file in entry["files"]) for entry in record.values())
    for path, entry in listed.items():
        assert path.suffix not in MEDIA_TYPES or entry["version"].encode() in path.read_bytes()[:200]


def test_a_reply_streams_as_markdown_with_folded_reasoning_and_code_to_copy(user, model):
    model.turns = [f"<think>\nLet me *see*.\n</think>\n\n{RICH}"]
    with held(model, after="return"):
        user.send("Compare <b>two</b> numbers")
        expect(user.reply.locator("pre")).to_contain_text("def less")
        expect(user.reply.locator("table")).to_have_count(0)
        expect(user.button("Stop")).to_be_visible()
    user.wait()
    expect(user.questions).to_have_text(["Compare <b>two</b> numbers"])
    expect(user.reply.get_by_role("heading", name="Title")).to_be_visible()
    expect(user.reply.locator("strong, .hljs-keyword")).to_have_text(["bold", "def", "return"])
    expect(user.reply.get_by_role("cell", name="2")).to_have_css("text-align", "right")
    expect(user.reply.locator(".speed")).to_have_text(re.compile(r"scripted · \d+\stokens · [\d.]+\stokens/s"))
    expect(user.page.locator("#announcer")).to_contain_text("Some bold text.")
    expect(user.reply.get_by_text("Let me")).to_be_hidden()
    user.reply.locator("summary").click()
    expect(user.reply.locator(".fold em")).to_have_text("see")
    for button, text in (("Copy the code", CODE), ("Copy", RICH)):
        user.button(button, user.reply).click()
        expect(user.button(button, user.reply).locator("use")).to_have_attribute("href", "#icon-check")
        assert user.pasted() == text
    user.ask("And then?")
    assert user.sent["messages"][1] == {"role": "assistant", "content": RICH, "reasoning_content": "Let me *see*."}
    assert not user.complaints


def test_stop_retry_and_edit_by_keyboard_keep_every_version(user, model, server):
    model.turns, keys = ["One, two, three, and many more after those."], user.page.keyboard
    expect(user.picker).to_be_visible()
    expect(user.field).to_be_focused()
    with held(model, after="three"):
        for key in ("a", "Shift+Enter", "b", "Enter"):
            keys.press(key)
        expect(user.reply).to_contain_text("One, two")
        keys.type("next\n")  # which must wait
        keys.press("Escape")
        expect(user.reply).to_contain_text("Stopped.")
    wait_for_requests(server, 0)
    expect(user.field).to_have_value("next")
    part = user.answers.inner_text()
    assert user.sent["messages"] == [{"role": "user", "content": "a\nb"}] and "those" not in part

    user.button("Retry").press("Enter")
    expect(user.answers).to_have_text(model.turns)
    user.button("Previous version").press("Enter")
    expect(user.answers).to_have_text([part])
    expect(user.button("Next version")).to_be_focused()

    model.turns = ["Something else."]
    user.field.fill("")
    keys.press("ArrowUp")
    keys.type("c")
    user.reload()
    editor = user.page.get_by_role("textbox", name="Edited message")
    expect(editor).to_have_value("a\nbc")
    expect(user.picker).to_be_visible()
    editor.press("Enter")
    expect(user.answers).to_have_text(["Something else."])
    assert user.sent["messages"] == [{"role": "user", "content": "a\nbc"}]
    user.button("Previous version").click()
    expect(user.answers).to_have_text(["One, two, three, and many more after those."])
    expect(user.questions).to_have_text(["a\nb"])


def test_settings_reach_the_model_and_empty_ones_are_left_to_it(user, model):
    user.ask("Hi")
    unset = user.sent.keys()
    assert not unset & {"temperature", "top_p", "top_k", "min_p", "repeat_penalty", "max_tokens", "seed", "think"}
    numbers = {
        "temperature": 0,
        "top_p": 0.9,
        "top_k": 5,
        "min_p": 0.1,
        "repeat_penalty": 1.1,
        "max_tokens": 2,
        "seed": 7,
    }
    user.configure(system="Be <brief>.", **numbers | {"temperature": 9})
    expect(user.page.get_by_role("dialog")).to_be_visible()  # until that is mended
    user.page.get_by_label("Temperature").fill("0")
    user.page.get_by_role("combobox", name="Reasoning").select_option("Off")
    user.button("Done").click()
    user.reload()
    user.ask("Again")
    assert user.sent.items() >= (numbers | {"think": False}).items()
    assert re.search(r"<\|im_start\|>system\nBe <brief>\..*</think>\n\n$", model.prompts[-1], re.DOTALL)
    expect(user.reply).to_contain_text("Cut off by the limit")
    user.button("Settings").click()
    user.button("Clear all").click()
    user.page.keyboard.press("Escape")
    user.ask("Once more")
    assert user.sent.keys() == unset and user.sent["messages"][0]["role"] == "user"


def test_conversations_and_drafts_outlast_a_reload_reach_other_tabs_and_can_be_deleted(user, model, server):
    model.turns = ["A first answer, which goes on while another conversation is shown."]
    with held(model, after="goes"):
        user.send("First")
        expect(user.reply).to_contain_text("A first")
        user.field.fill("not sent yet")
        user.button("New chat").click()
        expect(user.replies).to_have_count(0)
    wait_for_requests(server, 0)
    user.ask("Second")
    user.reload()
    expect(user.conversations).to_have_text(["Second", "First"])
    expect(user.questions).to_have_text(["Second"])
    user.conversations.last.click()
    expect(user.field).to_have_value("not sent yet")
    expect(user.answers).to_have_text(model.turns)

    other = Visitor(user.page.context.new_page())
    other.page.goto(user.page.url)
    other.ask("From another tab")
    expect(user.questions).to_have_text(["First", "From another tab"])
    other.conversations.first.hover()
    other.button('Delete "First"').click()
    other.button("Delete").click()
    for one in (other, user):
        expect(one.conversations).to_have_text(["Second"])
        expect(one.questions).to_have_count(0)
    assert "First" not in str([user.stored(name) for name in ("chats", "messages")]) and not user.stored("drafts")


def test_the_switch_shows_who_guessed_each_token(user, model):
    model.turns = [text := "\n".join(["the same wörds come again ✓"] * 6)]
    user.ask("Repeat")
    expect(user.reply.locator(".token")).to_have_count(0)
    user.page.get_by_role("switch", name="Guesses").check()
    user.reload()
    expect(user.reply.locator(".legend")).to_contain_text("guessed by lookup")
    expect(user.reply.locator(".speed")).to_contain_text(re.compile(r"[1-9]\d?%\sguessed"))
    assert user.reply.locator(":scope > .tokens").text_content() == text
    colour = "token => getComputedStyle(token).color"
    guessed, own = (user.reply.locator(f".tokens {kind}").first for kind in ("[data-source=lookup]", ".own"))
    assert guessed.evaluate(colour) != own.evaluate(colour) and guessed.get_attribute("title") == "guessed by lookup"


def test_loading_and_a_long_prompt_show_progress(user, model):
    """A tiny model loads too quickly to be seen, so the request is held back and /running is played."""
    waiting, state = [], {"model": "scripted", "state": "loading", "progress": 0.4, "requests": 1}
    user.page.route("**/running", lambda route: route.fulfill(json={"models": [state]}))
    user.page.route("**/v1/chat/completions", lambda route: waiting.append(route))
    with held(model):
        user.send("A long text. " * 200)
        expect(user.page.get_by_role("progressbar", name="Loading scripted")).to_have_attribute("value", "0.4")
        waiting[0].continue_()
        expect(user.page.get_by_role("progressbar", name=re.compile(r"Reading [\d,]+ tokens"))).to_be_visible()
    expect(user.answers).to_have_text(["Hello."])
    expect(user.page.get_by_role("progressbar")).to_have_count(0)


def test_errors_are_shown_in_place_and_lose_nothing(user):
    user.ask("x " * 5000)
    expect(user.reply.get_by_role("alert")).to_contain_text("context")
    user.button("New chat").click()
    expect(user.replies).to_have_count(0)
    part = {"choices": [{"delta": {"content": "Half"}, "sources": [{"source": "plain", "content": "Half"}]}]}
    half, crash = (f"data: {json.dumps(event)}\n\n" for event in (part, {"error": {"message": "It <crashed>."}}))
    for text, answer, words in (
        ("One", lambda route: route.abort(), "does not answer"),
        ("Two", lambda route: route.fulfill(status=502, body="<h1>Bad gateway</h1>"), "status 502"),
        ("Three", lambda route: route.fulfill(body=half), "broke before"),
        ("Four", lambda route: route.fulfill(body=half + crash), "It <crashed>."),
    ):
        user.page.route("**/v1/chat/completions", answer, times=1)
        user.ask(text)
        expect(user.reply.get_by_role("alert")).to_contain_text(words)
    user.button("Retry", user.reply).click()
    expect(user.answers).to_have_text(["", "", "Half", "Hello."])
    assert [message["content"] for message in user.sent["messages"]] == ["One\n\nTwo\n\nThree", "Half", "Four"]


def test_a_message_that_the_browser_cannot_keep_is_told_of_and_hides_no_other(user):
    user.ask("One")
    user.page.evaluate("""() => {
        const { put } = IDBObjectStore.prototype;
        IDBObjectStore.prototype.put = function (record) {
            if (record.content === "Two") throw new DOMException("", "QuotaExceededError");
            return put.call(this, record);
        };
    }""")
    user.ask("Two")
    expect(user.notice).to_contain_text("could not keep")
    user.reload()
    expect(user.questions).to_have_text(["One"])
    expect(user.answers).to_have_text(["Hello.", "Hello."])


def test_hostile_text_shows_as_text_runs_nothing_and_fetches_nothing(user, model, server):
    with socket.create_server(("127.0.0.1", 0)) as bait:
        address = f"http://127.0.0.1:{bait.getsockname()[1]}"
        raw, markdown = ([line.replace("BAIT", address) for line in lines] for lines in (HOSTILE, HOSTILE_MARKDOWN))
        model.turns = [f"<think>\n{raw[1]} {markdown[0]}\n</think>\n\n" + "\n\n".join(raw + markdown)]
        user.configure(system=raw[1])
        user.ask(question := f"{raw[1]} {markdown[0]}")
        for summary in user.page.locator("summary").all():
            summary.click()
        shown = user.answers.inner_text()
        assert all(line in shown for line in raw) and f"Image: secret, {address}/image?q=1" in shown
        assert all(f"<img src={address}/{name}" in shown for name in ("title", "info", "code", "highlighted"))
        assert user.questions.inner_text() == question
        tags = user.page.locator("article *").evaluate_all("all => all.map((one) => one.localName)")
        assert not {"script", "img", "image", "style", "link", "iframe", "object", "form", "meta", "base"} & set(tags)
        links = user.page.locator("article a").evaluate_all("all => all.map((one) => [one.href, one.rel])")
        assert links and all(href.startswith(address) and rel == "noopener noreferrer" for href, rel in links)
        user.page.get_by_role("switch").check()
        user.reload()
        expect(user.reply.locator(".tokens").last).to_contain_text(raw[0])
        assert user.page.evaluate("window.ran") is None and not user.complaints
        assert all(request.url.startswith(f"{server.url}/") for request in user.requests)

        # The policy would hold by itself, against markup that got through.
        refused = user.page.evaluate(
            """async (address) => {
                const failed = (node) => new Promise((resolve) => (document.body.appendChild(node).onerror = resolve));
                await failed(Object.assign(new Image(), { src: address }));
                await failed(Object.assign(document.createElement("link"), { rel: "stylesheet", href: address }));
                await fetch(address).catch(() => {});
                try { document.body.innerHTML = "<b></b>"; } catch (error) { return error.name; }
            }""",
            address,
        )
        assert refused == "TypeError" and not select.select([bait], [], [], 0)[0]
        user.page.get_by_role("switch").uncheck()
        user.page.get_by_role("link", name="link", exact=True).click(no_wait_after=True)
        assert select.select([bait], [], [], 60)[0]  # so the bait could be reached all along


def test_no_page_can_frame_it(user, server):
    user.page.route("**/other", lambda route: route.fulfill(content_type="text/html", body='<iframe src="/"></iframe>'))
    with user.page.expect_console_message(lambda message: "frame-ancestors" in message.text):
        user.page.goto(f"{server.url}/other")


SAMPLES = (
    RICH,
    "a\n#no heading\n\n1. one\n\n2. two\n   - inner\n\n     more\n\n10 apples\n\n"
    "Title\n===\n\n***\n\n    code\n\n    more",
    "text\n| a | b |\n|---|---|x\n\nlast\n| a |\n|---|\n| 1 |\n\n> quote\nlazy\n\n> ```\n> a\n\n~~~\n\n```\n\n~~~\nend",
    "a\r\n\r\nb\r\nc\r\n\r\n- d\r\r- e\r\n\r\nf\r\n\r\ng\r\n\r\n[h](http://127.0.0.1/ 'i')",
)
STREAM = """async ([text, step]) => {
    const { StreamedMarkdown } = await import("/page/streamed_markdown.js");
    const { default: purify } = await import("/page/libraries/dompurify/purify.es.mjs");
    const [message, { sanitize }] = [{ content: "" }, purify];
    const view = new StreamedMarkdown(message, "content");
    let work = 0;
    purify.sanitize = (html, options) => ((work += html.length), sanitize(html, options));
    for (let end = step; end < text.length + step; end += step) {
        message.content = text.slice(0, end);
        view.update(false);
    }
    const live = view.element.textContent;
    view.update(true);
    purify.sanitize = sanitize;
    const whole = document.createElement("div");
    whole.append(...(await import("/page/markdown.js")).render(text).children);
    return { work, live, html: view.element.innerHTML, whole: whole.innerHTML, text: whole.textContent };
}"""


@pytest.fixture(scope="module")
def stream(browser, server):
    """Runs the renderer alone, for texts that a scripted model would be slow to write."""
    with visiting(new_tab(browser), server.url) as user:
        yield lambda text, step: user.page.evaluate(STREAM, [text, step])


@pytest.mark.parametrize("text", SAMPLES, ids=range(len(SAMPLES)))
def test_a_stream_ends_as_the_whole_text_would(stream, text):
    for step in (1, 7):
        result = stream(text, step)
        assert result["html"] == result["whole"]


@pytest.mark.parametrize(
    ("text", "kept"),
    [
        ("[1]: http://127.0.0.1/source", "[1]: http://127.0.0.1/source"),
        ("[//]: # (a comment)", "[//]: # (a comment)"),
        ("[](http://127.0.0.1/empty)", "http://127.0.0.1/empty"),
        ("[a](http://127.0.0.1/ 'its title')", "its title"),
        ("![its words](picture.png)", "![its words](picture.png)"),
        ("| a | b |\n|---|---|\n| 1 | `x | y` | z |", "x | y | z"),
        ("> | a |\n> |---|\n> | 1 | more", "1 | more"),
        ("```js title=a.js\nb\n```", "js title=a.js"),
        (">" * 500 + " deep", "deep"),
        ("- " * 500 + "deep", "deep"),
        ("[" * 500 + "deep" + "]" * 500, "[deep]"),
        (r"\(a_1 * b_1 * \{c\}\) and $x*y*z$", r"\(a_1 * b_1 * \{c\}\) and $x*y*z$"),
        ("\\[\na \\\\ b\n\\]", "\\[\na \\\\ b\n\\]"),
        ("from $5 to **$10**", "from $5 to $10"),
        ("List<String> and <think>", "List<String> and <think>"),
    ],
    ids=lambda text: text[:12],
)
def test_what_markdown_would_hide_is_shown(stream, text, kept):
    assert kept in stream(text, len(text))["text"]


@pytest.mark.parametrize(
    ("start", "part"),
    [
        ("", "A paragraph of words. " * 5 + "\n\n"),
        ("", "One long line. "),
        ("```\n", "a line of code\n"),
        ("", "- " + "an item of a list " * 5 + "\n"),
    ],
    ids=["paragraphs", "line", "code", "list"],
)
def test_the_work_grows_with_the_length_and_not_with_its_square(stream, start, part):
    short, long = (stream(start + part * (length // len(part)) + "END", 400) for length in (15_000, 60_000))
    assert long["work"] < 6 * short["work"]  # the square would make it 16
    assert long["live"].rstrip().endswith("END") and long["html"] == long["whole"]


def test_the_page_asks_for_the_key_until_it_is_right(visit, model):
    model.turns = ["Hello."]
    with serving_in_process(model, api_key="open sesame") as server:
        user = visit(server.url)
        field = user.page.get_by_label("Key", exact=True)
        expect(field).to_be_focused()
        user.page.keyboard.press("Escape")
        expect(user.notice).to_contain_text("needs its key")
        user.field.fill("Hi")
        user.field.press("Enter")
        field.fill("wrong")
        field.press("Enter")
        expect(user.page.get_by_text("did not accept")).to_be_visible()
        field.fill("open sesame")
        field.press("Enter")
        expect(user.answers).to_have_text(["Hello."])
        user.reload()
        user.ask("Again")
        user.button("Settings").click()
        user.button("Forget key").click()
        expect(field).to_be_visible()
        assert "sesame" not in str(user.stored("preferences"))
        assert not any("sesame" in request.url for request in user.requests)


def test_it_fits_a_phone_and_follows_its_colours(visit, server, model):
    wide = "w" * 90
    model.turns = [f"{wide}\n\n```\n{wide}\n```\n\n| {wide} |\n|---|\n| a |\n\n" + "A line.\n\n" * 20 + "The end."]
    user = visit(server.url, color_scheme="dark", **PHONE)
    expect(user.picker).to_be_visible()
    user.field.press("a")
    user.field.press("Enter")
    expect(user.field).to_have_value("a\n")
    user.ask(wide)
    for shown in (user.page.get_by_text("The end.").first, user.field, user.picker, user.button("Settings")):
        expect(shown).to_be_in_viewport(ratio=1)
    assert user.page.locator("html, #scroller").evaluate_all("all => all.map((one) => one.scrollWidth)") == [360, 360]
    user.questions.scroll_into_view_if_needed()
    user.button("Go to the end").tap()
    expect(user.button("Retry")).to_be_in_viewport()

    expect(user.conversations).to_have_count(0)
    user.button("Conversations").tap()
    expect(user.conversations).to_be_in_viewport(ratio=1)
    user.button("New chat").tap()
    expect(user.page.get_by_role("navigation")).to_be_hidden()
    expect(user.replies).to_have_count(0)

    def brightness():
        return int(re.search(r"\d+", user.page.evaluate("getComputedStyle(document.body).backgroundColor"))[0])

    dark = brightness()
    user.page.emulate_media(color_scheme="light")
    assert dark < 64 and brightness() > 192


def test_through_the_router_from_another_device_with_images(visit, home, user_home):
    (models := home / "models").mkdir(parents=True)
    with serving("--allow-host", OTHER_DEVICE, "--draft", "none", "--max-tokens", 6, cold=True, notices=[]) as router:
        user = visit(router.url.replace("127.0.0.1", OTHER_DEVICE))
        expect(user.notice).to_contain_text("edgespec pull")
        assert user.page.evaluate("[navigator.clipboard, crypto.randomUUID]") == [None, None]
        write_model(models / "blind.gguf")
        write_embedder(models / "vectors.gguf")
        seeing = write_pair(models, "qwen3vl")[0].name
        user.button("Try again").click()
        expect(user.picker.get_by_role("option")).to_have_text(["blind.gguf", seeing])

        red, green, blue = map(plain, (RED, GREEN, BLUE))
        user.give_file("drop", "notes.txt", b"text", "text/plain")
        expect(user.notice).to_contain_text("notes.txt is not a PNG")
        user.give_file("drop", "cut.png", red[:20])
        expect(user.notice).to_contain_text("cut.png cannot be read")
        user.give_file("paste", "red.png", red)
        user.give_file("drop", "green.png", green)
        with user.page.expect_file_chooser() as chooser:
            user.button("Attach images").click()
        chooser.value.set_files({"name": "blue.png", "mimeType": "image/png", "buffer": blue})
        expect(user.page.get_by_alt_text("Image 3")).to_be_visible()
        user.button("Remove image 2").click()
        expect(user.notice).to_have_text(f"blind.gguf cannot see images. Pick {seeing}.")
        user.picker.select_option(seeing)
        expect(user.notice).to_have_count(0)
        user.reload()
        user.ask("What are these?")
        expect(user.reply.locator(".speed")).to_contain_text(re.compile(rf"{seeing} · \d\stoken"))
        expect(user.reply.locator(".error")).to_be_empty()
        assert user.sent["messages"][0]["content"][:-1] == [image_part(red), image_part(blue)]
        assert [model["model"] for model in router.http.get("/running").json()["models"]] == [seeing]

        user.reload()
        expect(user.picker).to_have_value(seeing)
        expect(user.page.locator(".question").get_by_alt_text("Image 2")).to_have_attribute("src", data_url(blue))
        user.button("Copy", user.page.locator(".question")).click()
        assert user.pasted() == "What are these?"
        user.button("Edit").click()
        user.button("Remove image 1").click()
        user.button("Send again").click()
        expect(user.page.locator(".question .versions")).to_have_text("2/2")
        user.wait()
        assert user.sent["messages"][0]["content"] == [image_part(blue), text_part("What are these?")]
