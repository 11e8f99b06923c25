"""The chat page, in headless Chromium and Firefox."""

import base64
import contextlib
import io
import json
import re
import threading
import time

import pillow_heif
import pytest
from PIL import Image

import qvl
from qvl.engine.runner import ModelRunner
from qvl.server.preparing import Preparer
from tests.outputs.test_boxes import ANSWER
from tests.outputs.test_thinking import file, template  # noqa: F401
from tests.support.checkpoints import IDS, picture
from tests.support.files import ROOT
from tests.support.media import chirp, frames_of, pdf_of, tiff_of, video_of, wav_of
from tests.support.serving import free_port, script, server_in_thread, until
from tools.browser import ChatPage, open_browser
from tools.client import serving

TAB, ENTER, SHIFT, CONTROL, ESCAPE, END, RIGHT = "\ue004\ue007\ue008\ue009\ue00c\ue010\ue014"  # WebDriver's keys
MARKUP = '<img src=x onerror="window.ran=1"><script>window.ran=1</script> <b>é</b>'
TABLE = f"**Sum**\n\n|{'Heading|' * 14}\n|{'--:|' * 14}\n|{'12.50|' * 14}\n\n```\nif a < b:\n    pass\n```"
HAND_OVER = """
const [kind, data] = arguments;
const files = new DataTransfer();
files.items.add(new File([Uint8Array.from(atob(data), (each) => each.charCodeAt(0))], "<i>a</i>"));
const event = new Event(kind, { bubbles: true, cancelable: true });
return document.activeElement.dispatchEvent(Object.assign(event, { dataTransfer: files, clipboardData: files }));
"""
COUNT_STORED = """
const resultOf = (request) => new Promise((resolve) => (request.onsuccess = () => resolve(request.result)));
return resultOf(indexedDB.open("qvl")).then((stores) =>
  Promise.all([...stores.objectStoreNames].map((n) => resultOf(stores.transaction(n).objectStore(n).count()))));
"""
RESTORE = """
const [{ version, stores }] = arguments;
return new Promise((resolve) => (indexedDB.deleteDatabase("qvl").onsuccess = () => {
  const request = indexedDB.open("qvl", version);
  request.onupgradeneeded = () => Object.entries(stores).forEach(([name, entries]) => {
    const store = request.result.createObjectStore(name);
    entries.forEach(([key, value]) => store.put(value, key));
  });
  request.onsuccess = () => resolve(request.result.close());
}));
"""
KEEP_SENT = """
const plain = window.fetch.bind(window);
window.fetch = (to, how) => (/chat/.test(to) && (window.sent = how.body), plain(to, how));
"""
REFUSE_FILES = """
const put = IDBObjectStore.prototype.put;
IDBObjectStore.prototype.put = function (...all) {
  return this.name === "files" && !window.hasRoom ? this.transaction.abort() : put.apply(this, all);
};
"""
# Keeps the store of files busy for two seconds, so that a write to it has to wait.
SLOW_DISK = """
return new Promise((begun) => (indexedDB.open("qvl").onsuccess = ({ target }) => {
  const [store, end] = [target.result.transaction("files", "readwrite").objectStore("files"), Date.now() + 2000];
  const keepBusy = () => Date.now() < end && (store.count().onsuccess = keepBusy);
  keepBusy();
  begun();
}));
"""
# From now on, requests that match get no answer until `release()`, as from a server that hangs.
HANG = """
const [plain, pattern] = [window.fetch.bind(window), new RegExp(arguments[0])];
const released = new Promise((resolve) => (window.release = resolve));
window.fetch = (to, how) => !pattern.test(to) ? plain(to, how) : new Promise((resolve, reject) => {
  window.isHung = true;
  how.signal?.addEventListener("abort", reject);
  if (how.signal?.aborted) reject();
  released.then(() => resolve(plain(to, how)));
});
"""
WATCH = """
window.faults = [];
for (const name of ["error", "unhandledrejection", "securitypolicyviolation"]) {
  addEventListener(name, (event) => faults.push(String(event.message ?? event.reason ?? event.blockedURI)));
}
"""


@pytest.fixture(scope="module", params=["chromium", "firefox"])
def browser(request):
    with open_browser(request.param) as driver:
        yield driver


@pytest.fixture
def visit(browser):
    """Opens the page of a model or a URL in a new tab. Each server has its own port, and so its own storage."""
    with contextlib.ExitStack() as stack:

        def page_of(served, width=860, **policy):
            url = served if isinstance(served, str) else stack.enter_context(server_in_thread(served, **policy)).url
            browser.switch_to.new_window("tab")
            page = ChatPage(browser, url, width)
            page.run(WATCH)
            return page

        yield page_of
        faults = browser.execute_script("return window.faults ?? []")
        for tab in browser.window_handles[1:]:
            browser.switch_to.window(tab)
            browser.close()
        browser.switch_to.window(browser.window_handles[0])
    assert not faults


@pytest.fixture
def asked(monkeypatch):
    """The messages of each request, as (role, the names of its files and its text)."""
    seen, prepared = [], Preparer.prepared

    def recording(preparer, body, ticket, conversations, **keywords):
        turns = conversations[0].turns
        seen.append([(t.role, *(p if isinstance(p, str) else p.source.filename for p in t.parts)) for t in turns])
        return prepared(preparer, body, ticket, conversations, **keywords)

    monkeypatch.setattr(Preparer, "prepared", recording)
    return seen


@pytest.fixture
def held(monkeypatch):
    """Holds each prefill after its picture is encoded, until this event is set."""
    released, embeddings = threading.Event(), ModelRunner._view_embeddings

    def holding(*arguments):
        rows = yield from embeddings(*arguments)
        while not released.wait(0.01):
            yield
        return rows

    monkeypatch.setattr(ModelRunner, "_view_embeddings", holding)
    yield released
    released.set()


def written(folder, files):
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return [folder / name for name in files]


def keys(page, *pressed):
    from selenium.webdriver import ActionChains

    ActionChains(page.driver).send_keys(*pressed).perform()


def draft(page):
    return page.last("#text").get_property("value")


def test_chats_outlast_a_reload_and_can_be_reopened_and_deleted(visit, model, png, monkeypatch, asked):
    script(monkeypatch, model, "A *cat*.")
    page = visit(model)
    page.attach(png)
    page.say("What?")
    page.answered()
    picture(400, 400).save(png)  # browsers store a value above 64 KiB in another way
    page.run(SLOW_DISK)
    page.attach(png)
    page.last("#text").send_keys("And th")

    def check():
        page.wait(lambda: page.texts(".question .text, .words em") == ["What?", "cat"])
        assert draft(page) == "And th"
        page.wait(lambda: [each.get_property("naturalWidth") for each in page.all(".tile img")] == [140, 400])

    page.reload()
    check()
    page.driver.get(page.driver.current_url.partition("#")[0] + "health")
    page.driver.back()
    check()
    for way_back in ("#undo", "#chats a"):
        page.last("#new").click()
        page.wait(lambda: not page.all(".turn, .tile") and not draft(page))
        if way_back == "#chats a":
            page.last("#earlier").click()
            page.wait(lambda: page.texts("#chats a") == ["x.png · What?"])
        page.last(way_back).click()
        check()
    page.say("is?")
    page.answered(2)
    assert asked[-1] == [("user", "x.png", "What?"), ("assistant", "A *cat*."), ("user", "x.png", "And this?")]

    page.last("#earlier").click()
    page.last("#chats[open] li button").click()
    page.driver.switch_to.alert.accept()
    page.wait(lambda: not page.all(".turn, #chats li"))
    assert page.run(COUNT_STORED) == [0, 0, 0]


def test_a_chat_that_the_release_stored_opens_whole_and_goes_on(visit, model, monkeypatch, asked):
    """The sample is all of the IndexedDB that the page of c86d94b left in Chromium."""
    script(monkeypatch, model, "A dog.")
    page = visit(model)
    url = page.driver.current_url.partition("#")[0]
    page.driver.get(url + "chat.css")  # it opens no database; JSON would not do, as Firefox gives it another origin
    page.run(RESTORE, json.loads((ROOT / "tests/released/c86d94b/chats.json").read_text("utf-8")))
    page.driver.get(url)
    page.wait_until_open()
    page.last("#earlier").click()
    page.wait(lambda: page.texts("#chats a") == ["x.png · What?"])
    page.last("#chats a").click()
    page.wait(lambda: page.texts(".question .text, .words em") == ["What?", "cat"] and draft(page) == "And th")
    page.wait(lambda: [each.get_property("naturalWidth") for each in page.all(".tile img")] == [8, 4])
    page.say("is?")
    page.answered(2)
    assert asked[-1] == [("user", "x.png", "What?"), ("assistant", "A *cat*."), ("user", "y.png", "And this?")]


def test_two_tabs_of_one_chat_lose_no_turn(visit, model, monkeypatch):
    script(monkeypatch, model, "Yes.")
    page = visit(model)
    page.say("One")
    page.answered()
    first = page.driver.current_window_handle
    visit(page.driver.current_url).say("Two")
    page.answered(2)
    page.driver.switch_to.window(first)
    page.wait(lambda: page.texts(".words") == ["Yes."] * 2)
    page.say("Three")
    page.answered(3)
    page.reload()
    assert page.texts(".question .text") == ["One", "Two", "Three"]


@pytest.mark.parametrize("secure", [True, False])
def test_markdown_and_copying_on_a_phone(visit, model, monkeypatch, secure):
    script(monkeypatch, model, TABLE)
    page = visit(model, width=360)
    if not secure:
        page.run("Object.defineProperty(navigator, 'clipboard', { value: undefined })")
    page.say("Table")
    page.answered()
    assert page.texts(".words strong") == ["Sum"] and page.texts(".words td") == ["12.50"] * 14
    table = page.last("table")
    assert table.get_property("scrollWidth") > 2 * table.get_property("clientWidth")
    assert page.last("td").value_of_css_property("text-align") == "right"
    assert page.run("return [innerWidth, document.body.scrollWidth]") == [360, 360]
    assert page.last("#scroller").get_property("scrollWidth") <= 360 and page.last("#text").rect["width"] > 300
    table.send_keys(RIGHT)
    page.wait(lambda: table.get_property("scrollLeft"))
    for label, want in (("Copy code", "if a < b:\n    pass\n"), ("Copy answer", TABLE)):
        page.last(f"[aria-label='{label}']").click()
        page.wait(lambda label=label: page.texts(f"[aria-label='{label}']") == ["Copied"])
        page.last("#text").send_keys(CONTROL, "a")
        page.last("#text").send_keys(CONTROL, "v")
        page.wait(lambda want=want: draft(page) == want)


def test_text_stays_text_and_nothing_is_fetched(visit, model, png, monkeypatch, asked):
    page = visit(model)
    url = page.driver.current_url.partition("#")[0]
    script(monkeypatch, model, f"{MARKUP}\n\n![a]({url}health) [b](javascript:window.ran=1)")
    for kind in ("drop", "paste"):  # false means that the browser will not open the file itself
        assert not page.run(HAND_OVER, kind, base64.b64encode(png.read_bytes()).decode())
    page.wait(lambda: page.texts("#attached span") == ["<i>a</i>"] * 2)
    page.last("#attached button").click()
    page.say(MARKUP)
    page.answered()
    assert asked == [[("user", "<i>a</i>", MARKUP)]]
    assert page.texts(".question .text, .words p") == [MARKUP, MARKUP, "!a [b](javascript:window.ran=1)"]
    assert not page.all("#chat :is(b, i, script), .words img") and page.run("return window.ran") is None
    assert not page.run("return performance.getEntriesByType('resource').filter((e) => /health|x$/.test(e.name))")


def test_every_kind_of_file_is_read(visit, omni, tmp_path, monkeypatch, asked):
    model = qvl.load(omni.model, omni.mmproj)
    script(monkeypatch, model, "Seen.")
    pages = frames_of(3, (84, 56))
    pillow_heif.from_pillow(pages[0]).save(tmp_path / "e.heic")
    files = {"a.pdf": pdf_of(pages), "b.tiff": tiff_of(pages[:1]), "c.mov": video_of(pages, 2)}
    page = visit(model)
    page.attach(*written(tmp_path, files | {"d.wav": wav_of(chirp(16000))}), tmp_path / "e.heic")
    assert page.texts("#attached span") == ["a.pdf (3 pages)", "b.tiff", "c.mov (video)", "d.wav (sound)", "e.heic"]
    page.wait(lambda: [each.get_property("naturalWidth") for each in page.all(".tile img")] == [84] * 3)
    page.last("#attached input").send_keys("2-3")
    page.say("What?")
    assert page.answered() == "finished" and page.texts(".question span")[0] == "a.pdf (pages 2-3)"
    media = [
        {"type": "file", "file": tmp_path / "a.pdf", "pages": "2-3"},
        *(tmp_path / name for name in asked[0][0][2:6]),
    ]
    assert f"prompt {model.generate('What?', media).usage.prompt_tokens} tokens" in page.texts(".status")[0]


def test_each_refused_file_is_named(visit, model, png, tmp_path, monkeypatch):
    script(monkeypatch, model, "Yes.")
    page = visit(model, max_body=1)
    page.attach(png)
    page.say("What?")
    page.answered()
    refused = {"fake.png": b"text", "song.wav": wav_of(chirp(16000)), "empty.pdf": b"", "big.png": bytes(1 << 20)}
    page.attach(png, *written(tmp_path, refused))
    errors = page.texts("#errors > *")
    assert [name in error for name, error in zip(refused, errors, strict=True)] == [True] * 4
    assert page.texts("#attached span") == ["x.png"] and "--" not in str(errors)


def test_progress_and_stopping_before_the_first_word(visit, model, png, monkeypatch, asked, held):
    from selenium.webdriver import ActionChains

    script(monkeypatch, model, "Yes.")
    page = visit(model)
    page.attach(png)
    page.say("First")
    page.wait(lambda: 0 < page.last("progress").get_property("value") < 1)
    assert page.texts(".status")[0].startswith("Reading… ")
    page.last("#text").send_keys("Second")
    ActionChains(page.driver).click(page.last("#stop")).pause(0.1).click().perform()
    assert page.answered() == "stopped"
    until(lambda: not model._engine._scheduler._states)
    time.sleep(0.3)  # for a request that should not come
    assert (len(asked), page.texts(".question .text"), draft(page)) == (1, ["First"], "Second")
    held.set()
    page.say("")
    assert page.answered(2) == "finished" and asked[1] == [("user", "x.png", "Second")]


@pytest.mark.parametrize("opening", ["none", "prompt"])
def test_a_server_that_dies_leaves_an_incomplete_answer(visit, file, opening):  # noqa: F811
    flags = ["-m", file, "--port", free_port(), "-l", f"{IDS['b']}+100", "--no-loop-guard", "-c", 10**6]
    flags += ["--chat-template", template("prompt") if opening == "prompt" else "chatml"]
    with serving(*flags, "-n", -1) as (server, _):
        page = visit(server.url)
        page.say("Hi")
        page.wait(lambda: "bbb" in page.last(".answer").get_property("textContent"))
    assert page.answered() == "incomplete" and page.texts(".again") == ["Retry"]
    assert page.texts(".status")[0].startswith("This answer is incomplete.")
    assert page.texts("summary") == ["Reasoning"] * (opening == "prompt")
    with serving(*flags, "-n", 5) as (server, _):
        page.reload()
        page.run(KEEP_SENT)
        assert page.answered() == "incomplete"
        page.say("Hello?")
        page.answered(2)
        assert "assistant" not in page.run("return window.sent.text()")
        page.all(".again")[0].click()
        assert page.answered() == "finished"


@pytest.fixture
def endless(qwen2):
    model = qvl.load(qwen2.model, qwen2.mmproj, ctx_size=10**6)
    model._engine.defaults = model._engine.defaults.updated({"logit_bias": {IDS["b"]: 100}, "loop_guard": False})
    return model


def titles(page):
    page.last("#earlier").click()
    page.last("#chats[open]")
    listed = page.texts("#chats a")
    keys(page, ESCAPE)
    return listed


def test_two_tabs_that_answer_at_once_keep_both_versions(visit, endless, png):
    page = visit(endless, max_tokens=10**6)
    page.attach(png)
    page.say("One")
    page.wait(lambda: "bbb" in str(page.texts(".words")))
    first = page.driver.current_window_handle
    visit(page.driver.current_url).say("Two")
    for tab, questions in ((page.driver.current_window_handle, ["One", "Two"]), (first, ["One"])):
        page.driver.switch_to.window(tab)
        page.wait(lambda: page.texts("#stop"))
        page.last("#stop").click()
        page.answered(len(questions))
        page.wait(lambda: page.run(COUNT_STORED)[0] == 2)
        page.reload()
        assert page.texts(".question .text") == questions and page.all(".tile img")


def test_replaced_messages_are_kept_and_an_open_edit_stays(visit, model, monkeypatch):
    script(monkeypatch, model, "Yes.")
    page = visit(model)
    page.say("One")
    page.answered()
    page.last(".question button").click()
    page.say("Two")
    page.answered(2)
    assert page.last("form.question textarea").get_property("value") == "One"
    for _ in range(2):
        page.all(".again")[0].click()
        page.answered(1)
    page.reload()
    assert titles(page) == ["One", "One"]
    page.driver.get(page.last("#chats a").get_property("href"))
    page.answered(2)


def test_a_removed_file_is_forgotten_and_a_double_click_removes_one(visit, model, png):
    from selenium.webdriver import ActionChains

    page = visit(model)
    page.attach(png, png)
    ActionChains(page.driver).double_click(page.all("#attached button")[0]).perform()
    assert len(page.all(".tile")) == 1
    page.last("#attached button").send_keys(ENTER)
    page.wait(lambda: page.run(COUNT_STORED) == [0, 0, 0])


def test_a_file_that_cannot_be_stored_is_not_lost_in_silence(visit, model, png, monkeypatch):
    script(monkeypatch, model, "Yes.")
    page = visit(model)
    page.run(REFUSE_FILES)
    page.attach(png)
    page.say("What?")
    page.answered()
    page.last("#new").click()
    page.wait(lambda: not page.all(".turn"))
    page.last("#undo").click()
    page.last(".tile img")
    assert "cannot save" in page.texts("#unsaved")[0]
    page.reload()
    assert "not saved" in page.texts(".tile")[0]


def test_a_reload_and_stop_in_mid_answer(visit, endless):
    model = endless
    page = visit(model, max_tokens=10**6)
    page.say("Hi")
    page.wait(lambda: "bbb" in str(page.texts(".words")))
    page.reload()
    assert page.answered() == "incomplete"
    page.last(".again").click()
    page.wait(lambda: page.all("[data-state=running]") and "bbb" in str(page.texts(".words")))
    keys(page, ESCAPE)
    assert page.answered() == "stopped"
    until(lambda: not model._engine._scheduler._states)


def test_too_much_gets_advice_for_the_page(visit, qwen2, png, tmp_path, monkeypatch, asked):
    model = qvl.load(qwen2.model, qwen2.mmproj, ctx_size=150)
    script(monkeypatch, model, "b" * 200)
    page = visit(model, max_images=2, max_body=1)
    picture(420, 420).save(large := tmp_path / "large.bmp")
    for turns, (text, files) in enumerate([("x" * 200, []), ("?", [png] * 3), ("?", [large] * 2), ("Hi", [])], 1):
        for each in files:
            page.attach(each)
        page.say(text)
        assert page.answered(turns) == ("finished" if text == "Hi" else "refused")
        assert "Start a new chat" in page.texts(".answer")[-1]
    [shown] = page.texts("body")
    assert asked[-1] == [("user", "Hi")] and "--" not in shown and ".gguf" not in shown


def test_the_key_is_kept_for_the_tab(visit, model, monkeypatch):
    script(monkeypatch, model, "Yes.")
    page = visit(model, width=360, api_keys=["secret"])
    keys(page, "wröng", ENTER)
    page.wait(lambda: page.texts("#key-error") == ["That is not this server's API key."])
    error, field = page.last("#key-error").rect, page.last("#key").rect
    assert 0 <= field["y"] - error["y"] < 50
    page.last("#key").clear()
    page.last("#key").send_keys("secret", ENTER)
    page.wait(lambda: page.texts("#model"))
    page.reload()
    page.say("Hi")
    assert page.answered() == "finished" and not page.texts("#access")
    assert visit(page.driver.current_url).texts("#key-error") == ["This server needs its API key."]


def test_regenerate_edit_and_undo_by_keyboard_alone(visit, model, monkeypatch, asked):
    from selenium.webdriver import ActionChains

    def press(label, times=1):
        """Go back by Shift+Tab to the button with this label, and press it."""
        for _ in range(20):
            ActionChains(page.driver).key_down(SHIFT).send_keys(TAB).key_up(SHIFT).perform()
            if not (times := times - (page.driver.switch_to.active_element.text == label)):
                return keys(page, ENTER)
        pytest.fail(f"Tab does not reach {label}")

    script(monkeypatch, model, "Yes.")
    page = visit(model)
    for turns, text in enumerate(["One", "Two"], 1):
        keys(page, text, ENTER)
        page.answered(turns)
    press("Regenerate")
    until(lambda: len(asked) == 3)
    assert page.answered(2) == "finished" and asked[2] == asked[1]
    press("Edit", 2)
    keys(page, END, " more", ENTER)
    assert page.answered(1) == "finished" and asked[3] == [("user", "One more")]
    press("Undo")
    page.wait(lambda: page.texts(".question .text") == ["One", "Two"])
    press("New chat")
    page.wait(lambda: not page.all(".turn") and page.driver.switch_to.active_element == page.last("#text"))
    press("Chats")
    page.wait(lambda: page.texts("#chats a") == ["One"])
    keys(page, TAB, ENTER)
    page.answered(2)


def test_reasoning_is_shown_apart(visit, file, monkeypatch):  # noqa: F811
    model = qvl.load(file, chat_template=template("prompt"))
    script(monkeypatch, model, "<b>Hm</b>\n</think>\n\n42")
    page = visit(model)
    page.say("Hi")
    page.answered()
    page.last("summary").click()
    assert page.texts(".answer .text, .words") == ["<b>Hm</b>", "42"]


def test_boxes_are_drawn_on_their_picture(visit, qwen25, png, tmp_path, monkeypatch):
    """The picture is read at its own size, so the answer's coordinates are its pixels."""
    model = qvl.load(qwen25.model, qwen25.mmproj)
    script(monkeypatch, model, ANSWER)
    page = visit(model, width=360)
    [document] = written(tmp_path, {"a.pdf": pdf_of([picture(56, 56), picture(140, 84)])})
    page.attach(document)
    page.last("#attached input").send_keys("2")
    page.say("Where?")
    page.answered()
    page.reload()
    place = "const [a, b] = ['rect', 'image'].map((tag) => document.querySelector(tag).getBoundingClientRect());"
    place += "return [a.left - b.left, a.top - b.top, a.width, a.height, b.height].map((each) => each * 140 / b.width)"
    assert page.run(place) == pytest.approx([28, 14, 56, 28, 84], abs=2)
    assert [each.get_property("textContent") for each in page.all(".marks text")] == ["total", "dot"]
    page.attach(png, png)
    page.say("And here?")
    page.answered(2)
    assert len(page.all(".marks")) == 1 and "which picture" in page.texts(".warnings")[0]


def two_tabs(visit, page):
    """Opens the page's chat in another tab too. Returns the function that goes to the first (0) or the second (1)."""
    tabs = [page.driver.current_window_handle]
    visit(page.driver.current_url)
    tabs.append(page.driver.current_window_handle)
    return lambda number: page.driver.switch_to.window(tabs[number])


@pytest.fixture
def begun(visit, model, monkeypatch):
    """A page whose chat has one turn."""
    script(monkeypatch, model, "Yes.")
    page = visit(model)
    page.say("One")
    page.answered()
    return page


def test_each_tab_keeps_its_draft(visit, begun, png):
    page, go = begun, two_tabs(visit, begun)
    go(0)
    page.attach(png)
    page.last("#text").send_keys("Mine")
    go(1)
    page.say("Two")
    page.answered(2)
    page.last("#text").send_keys("Other")
    go(0)
    page.reload()
    assert draft(page) == "Mine" and page.wait(lambda: page.last("#attached img").get_property("naturalWidth")) == 140


def test_a_file_that_another_tab_has_removed_is_sent_and_kept(visit, begun, png):
    page = begun
    page.attach(png)
    go = two_tabs(visit, page)
    go(0)
    page.last("#attached button").click()
    page.wait(lambda: page.run(COUNT_STORED)[2] == 0)
    go(1)
    page.say("Two")
    page.answered(2)
    page.reload()
    assert page.wait(lambda: page.last(".question img").get_property("naturalWidth")) == 140


def test_a_draft_and_an_edit_outlast_a_tab_that_was_opened_with_them(visit, begun, png):
    page = begun
    page.attach(png)
    page.last("#text").send_keys("Mine")
    page.last(".question button").click()
    go = two_tabs(visit, page)
    page.last("#attached button").click()
    page.say(" too")
    page.answered(2)
    page.wait(lambda: page.run(COUNT_STORED) == [1, 1, 1])
    go(0)
    assert page.all("form.question")
    page.reload()
    assert draft(page) == "Mine" and page.wait(lambda: page.last("#attached img").get_property("naturalWidth")) == 140


def test_a_tab_that_cannot_save_overwrites_no_other(visit, begun, png):
    page, go = begun, two_tabs(visit, begun)
    go(0)
    page.run(REFUSE_FILES)
    page.attach(png)
    go(1)
    page.say("Two")
    page.answered(2)
    go(0)
    page.run("window.hasRoom = true")
    page.wait(lambda: not page.texts("#unsaved"))
    go(1)
    page.reload()
    assert page.texts(".question .text") == ["One", "Two"] and page.run(COUNT_STORED)[0] == 2


def test_undo_leaves_a_kept_chat_that_has_gone_on(visit, begun):
    page, first = begun, begun.driver.current_window_handle
    page.say("Two")
    page.answered(2)
    page.all(".again")[0].click()
    page.answered(1)
    page.last("#earlier").click()
    rows = page.wait(lambda: page.texts("#chats li"))
    assert "Open now \xb7 1 question" in rows[0] and "2 questions" in rows[1] and "Two \u2192 Yes." in rows[1]
    kept = page.last("#chats li:not([aria-current]) a").get_property("href")
    keys(page, ESCAPE)
    visit(kept).say("Three")
    page.answered(3)
    page.driver.switch_to.window(first)
    page.last("#undo").click()
    page.answered(2)
    time.sleep(0.5)  # for a deletion that should not come
    assert visit(kept).texts(".question .text") == ["One", "Two", "Three"]


def test_a_server_that_goes_and_returns_with_another_model(visit, qwen2, file):  # noqa: F811
    flags = ["--port", free_port(), "-n", 3, "--api-key", "secret"]
    with serving(*qwen2.flags, *flags, "-l", f"{IDS['b']}+100") as (server, _):
        page = visit(server.url)
        keys(page, "secret", ENTER)
        [name] = page.wait(lambda: page.texts("#model"))
        page.say("Hi")
        page.answered()
        first = page.driver.current_window_handle
        visit(server.url)
    keys(page, "secret", ENTER)
    page.wait(lambda: page.texts("#key-error") == ["The server cannot be reached. Check that it is running."])
    page.driver.switch_to.window(first)
    for _ in range(2):
        old = page.last(".again")
        old.click()
        page.wait(lambda old=old: page.last(".again") != old)
        assert page.answered() == "incomplete" and page.texts(".words") == ["bbb"]
    with serving(
        "-m", file, "--no-mmproj", "--alias", "other", *flags, "-l", f"{IDS['c']}+100", "--chat-template", "chatml"
    ):
        page.last(".again").click()
        page.wait(lambda: page.texts(".words, #model") == ["other", "ccc"])
    assert name != "other" and float(page.last("#attach:disabled").value_of_css_property("opacity")) < 0.6


def test_numbers_and_signs_are_shown_as_written(visit, model, monkeypatch):
    lines = ["20264817.", "004817.", "- $5.00", "+ 12.50", "> 100"]
    script(monkeypatch, model, "\n\n".join(lines))
    page = visit(model, width=360)
    page.say("Hi")
    page.answered()
    assert page.texts(".words")[0].split() == " ".join(lines).split()
    assert {each.value_of_css_property("list-style-type") for each in page.all(".words li")} == {"none"}


def test_a_server_that_hangs_locks_nothing(visit, endless, png):
    page = visit(endless, max_tokens=10**6)
    page.say("Hi")
    page.wait(lambda: "bbb" in str(page.texts(".words")))
    page.run(HANG, ".")
    page.wait(lambda: page.run("return window.isHung"))
    page.last("#files").send_keys(str(png))
    page.last("#stop").click()
    assert page.answered() == "stopped" and "bbb" in page.texts(".words")[0]
    page.last("#new").click()
    page.wait(lambda: not page.all(".turn") and page.all("#composer:not([inert])"))


def test_a_stop_that_comes_too_late_sends_nothing(visit, model, png, monkeypatch, asked, held):
    from selenium.webdriver import ActionChains

    script(monkeypatch, model, "Yes.")
    page = visit(model)
    page.attach(png)
    page.say("First")
    page.wait(lambda: page.texts("#stop"))
    page.last("#text").send_keys("Second")
    ActionChains(page.driver).move_to_element(page.last("#stop")).perform()
    held.set()
    page.answered()
    ActionChains(page.driver).click().pause(0.3).perform()
    assert (len(asked), draft(page)) == (1, "Second")


def colour_of(page, selector):
    """The colour of a picture's first pixel, once it is shown."""
    source = page.last(f"{selector}:not([hidden])").get_property("src")
    return Image.open(io.BytesIO(base64.b64decode(source.partition(",")[2]))).convert("L").getpixel((0, 0))


def test_a_tile_shows_the_chosen_page_and_takes_every_key(begun, tmp_path, png, asked):
    page = begun
    [document] = written(tmp_path, {"a.pdf": pdf_of([Image.new("RGB", (56, 56), (at * 15,) * 3) for at in range(14)])})
    page.attach(document)
    page.run(HANG, "file")
    page.last("#files").send_keys(str(png))
    page.last("#attached input").send_keys("1")
    page.run("release()")
    page.wait(lambda: len(page.all("#attached .tile")) == 2)
    keys(page, "2-14")
    assert page.last("#attached input").get_property("value") == "12-14"
    page.wait(lambda: abs(colour_of(page, "#attached .tile:first-child img") - 165) < 4)
    page.last("#attached input").clear()
    page.last("#attached input").send_keys("20")
    assert "20" in page.wait(lambda: page.texts(".tile .failed"))[0]
    page.say("What?")
    page.wait(lambda: page.texts("#errors"))
    assert (draft(page), asked) == ("What?", [])
    page.last("#attached input").clear()
    page.last("#attached input").send_keys("3")
    page.say("")
    assert page.answered(2) == "finished"
    page.reload()
    assert abs(colour_of(page, ".question .tile:first-child img") - 30) < 4


def test_a_damaged_page_can_be_left_out(begun, tmp_path):
    page = begun
    whole = pdf_of([picture(56, 56)] * 3)
    kids = re.search(rb"/Kids \[ \d+ 0 R (\d+) 0 R", whole)
    page.attach(*written(tmp_path, {"a.pdf": whole[: kids.start(1)] + b"0" * len(kids[1]) + whole[kids.end(1) :]}))
    assert "page 2 of a.pdf is damaged" in page.texts(".tile .failed")[0]
    page.last("#attached input").send_keys("1,3")
    page.say("What?")
    assert page.answered(2) == "finished" and not page.texts(".failed")


def test_a_picture_that_is_pasted_in_an_edit_joins_it(begun, png, asked):
    page = begun
    page.last(".question button").click()
    page.run(HAND_OVER, "paste", base64.b64encode(png.read_bytes()).decode())
    keys(page, ENTER)
    until(lambda: asked)
    assert asked == [[("user", "<i>a</i>", "One")]] and not page.all("#attached .tile")


def test_a_chat_is_saved_when_there_is_room_again(begun, png):
    page = begun
    page.run(REFUSE_FILES)
    page.attach(png)
    page.say("Two")
    page.answered(2)
    assert page.texts("#unsaved")
    page.run("window.hasRoom = true")
    page.wait(lambda: not page.texts("#unsaved"))
    page.reload()
    assert page.wait(lambda: page.last(".question img").get_property("naturalWidth")) == 140


def test_a_wide_table_has_a_shadow_where_it_has_more(visit, model, monkeypatch):
    def sides():
        shot = Image.open(io.BytesIO(table.screenshot_as_png)).convert("L")
        return [shot.getpixel((x, 55)) < 220 for x in (3, shot.width - 4)]  # in the row under the header

    script(monkeypatch, model, TABLE)
    page = visit(model, width=360)
    page.say("Table")
    page.answered()
    table = page.last("table")
    assert sides() == [False, True]
    page.run("arguments[0].scrollLeft = 9999", table)
    page.wait(lambda: sides() == [True, False])


def test_a_small_scroll_upwards_holds(visit, endless):
    def place():
        return page.run("const { scrollTop: a, scrollHeight: b } = document.getElementById('scroller'); return [a, b]")

    page = visit(endless, width=360, max_tokens=10**6)
    page.say("Hi")
    page.wait(lambda: place()[0] > 50)
    top, height = page.run("const s = document.getElementById('scroller'); return [(s.scrollTop -= 5), s.scrollHeight]")
    page.wait(lambda: place()[1] > height + 50)
    assert place()[0] == pytest.approx(top, abs=1)
    keys(page, ESCAPE)
    page.answered()
