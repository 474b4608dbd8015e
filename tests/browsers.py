"""Drives the chat page in Chromium, as a person would: by the roles and names of what it shows."""

import os
import shutil
from contextlib import ExitStack, closing, contextmanager

import pytest
from pictures import in_base64
from playwright.sync_api import expect

from scripts.release.draw_page import chromium

OTHER_DEVICE = "pi.test"  # a name for loopback that the browser does not trust as it trusts localhost
PHONE = {"viewport": {"width": 360, "height": 700}, "is_mobile": True, "has_touch": True}
PATIENCE = 60_000  # milliseconds

expect.set_options(timeout=PATIENCE)


@pytest.fixture(scope="module")
def browser():
    """It looks up no name."""
    if not shutil.which("chromium"):
        assert not os.environ.get("CI"), "Chromium is not installed."
        pytest.skip("The chat page's tests need chromium on the PATH.")
    with chromium(f"--host-resolver-rules=MAP {OTHER_DEVICE} 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1") as opened:
        yield opened


@contextmanager
def visiting(browser, url, **device):
    """With a new profile. The page must throw nothing."""
    with closing(browser.new_context(reduced_motion="reduce", **device)) as profile:
        profile.set_default_timeout(PATIENCE)
        errors = []
        profile.on("weberror", lambda thrown: errors.append(thrown.error))
        yield Visitor(profile.new_page(), url)
        assert not errors


@pytest.fixture
def visit(browser):
    with ExitStack() as stack:
        yield lambda url, **device: stack.enter_context(visiting(browser, url, **device))


class Visitor:
    def __init__(self, page, url):
        self.page, self.requests, self.complaints = page, [], []
        page.on("request", lambda request: self.requests.append(request))
        page.on("console", lambda message: message.type == "error" and self.complaints.append(message.text))
        self.field = page.get_by_role("textbox", name="Message", exact=True)
        self.picker = page.get_by_role("combobox", name="Model")
        self.questions, self.replies = page.locator(".bubble"), page.locator(".reply")
        self.reply = self.replies.last
        self.answers = page.locator(".reply > .markdown")
        self.conversations = page.get_by_role("navigation").get_by_role("link")
        self.notice = page.locator("#notices").get_by_role("alert")
        page.goto(url)

    def button(self, name, within=None):
        return (within or self.page).get_by_role("button", name=name, exact=True)

    def send(self, text):
        expect(self.picker).to_be_visible()
        self.field.fill(text)
        self.button("Send").click()
        expect(self.field).to_have_value("")

    def ask(self, text):
        self.send(text)
        self.wait()

    def wait(self):
        """For the last reply's end."""
        expect(self.button("Retry", self.reply)).to_be_enabled()

    def configure(self, **fields):
        self.button("Settings").click()
        for name, value in fields.items():
            self.page.locator(f"#settings [name={name}]").fill(str(value))
        self.button("Done").click()

    def reload(self):
        """Once all that was written has reached the storage, as a read of it shows."""
        self.page.evaluate("""async () => {
            const storage = await import("/page/storage.js");
            await Promise.all(["chats", "messages", "drafts", "preferences"].map((name) => storage.getAll(name)));
        }""")
        self.page.reload()

    def stored(self, name):
        return self.page.evaluate("async (name) => (await import('/page/storage.js')).getAll(name)", name)

    def give_file(self, how, name, data, media_type="image/png"):
        """`how` is "paste" or "drop"."""
        script = """([how, name, base64, type]) => {
            const given = new DataTransfer();
            given.items.add(new File([Uint8Array.from(atob(base64), (one) => one.charCodeAt())], name, { type }));
            const init = { clipboardData: given, dataTransfer: given, bubbles: true, cancelable: true };
            document.activeElement.dispatchEvent(new (how === "paste" ? ClipboardEvent : DragEvent)(how, init));
        }"""
        self.page.evaluate(script, [how, name, in_base64(data), media_type])

    def pasted(self):
        """What the clipboard holds."""
        self.field.fill("")
        self.field.press("ControlOrMeta+v")
        return self.field.input_value()

    @property
    def sent(self):
        """The body of the last request for a reply."""
        return [request for request in self.requests if request.method == "POST"][-1].post_data_json
