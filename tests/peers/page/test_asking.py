"""Asking, stopping and asking again, with a server that may refuse, hang or go away."""

import time

import pytest

import qvl
from qvl.text.template import CHATML
from tests.outputs.test_thinking import file, template  # noqa: F401
from tests.peers.page.handling import END, ENTER, ESCAPE, HANG, SHIFT, TAB, draft, keys
from tests.support.checkpoints import IDS, picture
from tests.support.serving import free_port, script, until
from tools.client import serving

KEEP_SENT = """
const plain = window.fetch.bind(window);
window.fetch = (to, how) => (/chat/.test(to) && (window.sent = how.body), plain(to, how));
"""
ALTERNATING = (
    "{% for message in messages %}"
    "{% if (message.role == 'user') != loop.index is odd %}{{ raise_exception('Roles must alternate.') }}{% endif %}"
    "{% endfor %}"
) + CHATML


def test_progress_and_stopping_before_the_first_word(visit, qwen2, png, monkeypatch, asked, held):
    from selenium.webdriver import ActionChains

    model = qvl.load(qwen2.model, qwen2.mmproj, chat_template=ALTERNATING)
    with pytest.raises(qvl.QvlError, match="must alternate"):
        model.render([{"role": "user", "content": text} for text in ("First", "Second")])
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
