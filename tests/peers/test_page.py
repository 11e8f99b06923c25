"""The chat page, in headless Chromium."""

import base64

import pytest

import qvl
from tests.outputs.test_thinking import file, template  # noqa: F401
from tests.support.checkpoints import IDS
from tests.support.serving import script, server_in_thread, until
from tools.browser import chat_page

MARKUP = '<img src=x onerror="window.ran=1"><script>window.ran=1</script>\n  <b>é</b> &amp;'
HAND_OVER = """([kind, data, type]) => {
    const files = new DataTransfer();
    files.items.add(new File([Uint8Array.from(atob(data), (each) => each.charCodeAt(0))], "<i>a</i>", { type }));
    const options = { bubbles: true, cancelable: true, dataTransfer: files, clipboardData: files };
    return document.body.dispatchEvent(new (kind === "drop" ? DragEvent : ClipboardEvent)(kind, options));
}"""


@pytest.fixture
def expect():
    from playwright.sync_api import expect

    expect.set_options(timeout=120_000)
    return expect


def say(page, text):
    page.fill("#text", text)
    page.press("#text", "Enter")


def test_pictures_text_as_text_figures_and_a_new_chat(model, png, monkeypatch, expect):
    script(monkeypatch, model, MARKUP)
    data = base64.b64encode(png.read_bytes()).decode()
    with server_in_thread(model) as server, chat_page(server.url) as page:
        sent, faults = [], []
        page.on("request", sent.append)
        page.on("pageerror", faults.append)
        page.on("console", lambda message: message.type == "error" and faults.append(message.text))
        page.reload()
        expect(page.locator("#model")).to_have_text("tiny")
        for kind in ("drop", "paste"):
            assert not page.evaluate(HAND_OVER, [kind, data, "image/png"])  # so the browser does not open the file
        page.set_input_files("#files", png)
        expect(page.locator("#attached img")).to_have_count(3)
        page.click("#attached button")
        page.evaluate(HAND_OVER, ["drop", data, "text/plain"])
        expect(page.locator("#error")).to_have_text("<i>a</i> is not a picture.")

        say(page, MARKUP)
        expect(page.locator(".note")).to_contain_text("pictures")
        assert page.locator(".text").all_inner_texts() == [MARKUP] * 2
        assert page.locator("#chat img").count() == 2 and not page.locator("#chat b, #chat script").count()
        say(page, "More")
        expect(page.locator(".note").nth(1)).to_contain_text("more cached")
        question, answer, _ = sent[-1].post_data_json["messages"]
        assert [part["type"] for part in question["content"]] == ["image_url", "image_url", "text"]
        assert answer == {"role": "assistant", "content": MARKUP}

        page.click("#new")
        say(page, "Anew")
        expect(page.locator(".note")).to_contain_text("answer")
        assert len(sent[-1].post_data_json["messages"]) == 1 and page.evaluate("window.ran") is None
        assert not faults and all(request.url.startswith((server.url, "data:")) for request in sent)


def test_a_key_an_error_and_stopping(qwen2, expect):
    model = qvl.load(qwen2.model, ctx_size=10**6)
    model._engine.defaults = model._engine.defaults.updated({"logit_bias": {IDS["b"]: 100}})
    with server_in_thread(model, api_keys=["secret"], max_tokens=10**6) as server, chat_page(server.url) as page:
        say(page, "Hi")
        expect(page.locator("#error")).to_contain_text("API key")
        expect(page.locator("#text")).to_have_value("Hi")
        page.fill("#key", "secret")
        for button in ("#stop", "#new"):
            say(page, "Hi")
            expect(page.locator(".assistant .text").last).to_contain_text("bbb")
            page.click(button)
            until(lambda: not model._engine._scheduler._states)
            expect(page.locator(".note")).to_have_text(["Stopped"] if button == "#stop" else [])
            expect(page.locator("#send")).to_be_visible()


def test_reasoning_is_shown_apart(file, monkeypatch, expect):  # noqa: F811
    model = qvl.load(file, chat_template=template("prompt"))
    script(monkeypatch, model, "<b>Hm</b>\n</think>\n\n42")
    with server_in_thread(model) as server, chat_page(server.url) as page:
        say(page, "Hi")
        expect(page.locator(".assistant .text")).to_have_text("42")
        expect(page.locator("details")).to_have_text("Reasoning<b>Hm</b>")
