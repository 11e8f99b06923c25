"""One chat that is open in two tabs."""

import time

import pytest

from tests.peers.page.handling import (
    BACKSPACE,
    CONTROL,
    COUNT_STORED,
    ESCAPE,
    REFUSE_FILES,
    SLOW_DISK,
    draft,
    keys,
    two_tabs,
)
from tests.support.serving import script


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


@pytest.mark.parametrize("is_sent", [True, False])
def test_a_file_that_another_tab_has_removed_is_kept(visit, begun, png, is_sent):
    page = begun
    page.attach(png)
    go = two_tabs(visit, page)
    go(0)
    page.last("#attached button").click()
    page.wait(lambda: page.run(COUNT_STORED)[2] == 0)
    go(1)
    if is_sent:
        page.say("")
        page.answered(2)
    else:
        page.last("#text").send_keys("T")
    page.wait(lambda: page.run(COUNT_STORED)[2] == 1)
    page.reload()
    assert (
        page.wait(lambda: page.last(".question img" if is_sent else "#attached img").get_property("naturalWidth"))
        == 140
    )


@pytest.mark.parametrize("slow", ["chats", "drafts", "files"])
def test_a_draft_and_an_edit_outlast_a_tab_that_was_opened_with_them(visit, begun, png, slow):
    """One tab removes the file while the other stores its draft again. A slow store reorders their steps."""
    page = begun
    page.attach(png)
    page.last("#text").send_keys("Mine")
    page.last(".question button").click()
    go = two_tabs(visit, page)
    page.run(SLOW_DISK, slow)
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


def test_a_sent_draft_does_not_come_back(visit, begun):
    """A tab that has only read a draft does not store it again when its writer sends it."""
    page = begun
    page.last("#text").send_keys("Two")
    go = two_tabs(visit, page)
    assert draft(page) == "Two"
    go(0)
    page.say("")
    page.answered(2)
    time.sleep(0.5)  # for a write that should not come
    page.reload()
    assert (draft(page), page.run(COUNT_STORED)) == ("", [1, 0, 0])


@pytest.mark.parametrize("typed", ["", " too"])
def test_a_draft_stays_listed_when_another_tab_clears_it(visit, model, typed):
    page = visit(model)
    page.last("#text").send_keys("Mine")
    go = two_tabs(visit, page)
    page.last("#text").send_keys(typed)
    page.last("#text").send_keys(CONTROL, "a")
    keys(page, BACKSPACE)
    go(0)
    page.wait(lambda: page.run(COUNT_STORED) == [1, 1, 0])
    page.last("#new").click()
    page.wait(lambda: not draft(page))
    page.last("#earlier").click()
    page.last("#chats[open] a").click()
    page.wait(lambda: draft(page) == "Mine")
