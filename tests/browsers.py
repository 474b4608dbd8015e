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


def new_tab(browser, **device):
    profile = browser.new_context(reduced_motion="reduce", **device)
    profile.set_default_timeout(PATIENCE)
    return profile.new_page()


@pytest.fixture(scope="module")
def tab(browser):
    """Tests share it, since a window is slow to open."""
    return new_tab(browser)


@contextmanager
def visiting(page, url):
    """The page must throw nothing. What it has stored is cleared afterwards."""
    user, thrown = Visitor(page), []
    listeners = {
        "request": lambda request: user.requests.append(request),
        "console": lambda message: message.type == "error" and user.complaints.append(message.text),
        "pageerror": lambda error: thrown.append(error),
    }
    with ExitStack() as stack:
        stack.callback(forget, page, url)
        for event, listener in listeners.items():
            page.on(event, listener)
            stack.callback(page.remove_listener, event, listener)
        page.goto(url)
        yield user
    assert not thrown


def forget(page, origin):
    for other in set(page.context.pages) - {page}:
        other.close()
    page.unroute_all()
    page.goto("about:blank")
    session = page.context.new_cdp_session(page)
    session.send("Storage.clearDataForOrigin", {"origin": origin, "storageTypes": "indexeddb"})
    session.detach()


@pytest.fixture
def visit(tab):
    """A device, such as PHONE, gets a tab of its own."""
    with ExitStack() as stack:

        def open_page(url, **device):
            page = stack.enter_context(closing(new_tab(tab.context.browser, **device))) if device else tab
            return stack.enter_context(visiting(page, url))

        yield open_page


class Visitor:
    def __init__(self, page):
        self.page, self.requests, self.complaints = page, [], []
        self.field = page.get_by_role("textbox", name="Message", exact=True)
        self.picker = page.get_by_role("combobox", name="Model")
        self.questions, self.replies = page.locator(".bubble"), page.locator(".reply")
        self.reply = self.replies.last
        self.answers = page.locator(".reply > .markdown")
        self.conversations = page.get_by_role("navigation").get_by_role("link")
        self.notice = page.locator("#notices").get_by_role("alert")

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
