"""What the page keeps across reloads, failures of storage and releases."""

import json

from tests.peers.page.handling import COUNT_STORED, ENTER, REFUSE_FILES, SLOW_DISK, draft, titles
from tests.support.checkpoints import picture
from tests.support.files import ROOT
from tests.support.serving import script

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


def test_chats_outlast_a_reload_and_can_be_reopened_and_deleted(visit, model, png, monkeypatch, asked):
    script(monkeypatch, model, "A *cat*.")
    page = visit(model)
    page.attach(png)
    page.say("What?")
    page.answered()
    picture(400, 400).save(png)  # browsers store a value above 64 KiB in another way
    page.run(SLOW_DISK, "files")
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


def test_a_question_outlasts_a_reload_while_it_is_being_stored(begun):
    page = begun
    page.last("#text").send_keys("Two")
    page.wait(lambda: page.run(COUNT_STORED) == [1, 1, 0])
    page.run(SLOW_DISK, "chats")
    page.say("")
    page.wait(lambda: not draft(page))
    page.reload()
    assert [*page.texts(".question .text"), draft(page)] in (["One", "Two"], ["One", "Two", ""])
