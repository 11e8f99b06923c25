"""Attaching files, and choosing a document's pages."""

import base64
import io
import re
import time

import pillow_heif
from PIL import Image

import qvl
from tests.peers.page.handling import (
    ENTER,
    ESCAPE,
    HAND_OVER,
    HANG,
    draft,
    keys,
    written,
)
from tests.support.checkpoints import picture
from tests.support.media import chirp, frames_of, pdf_of, tiff_of, video_of, wav_of
from tests.support.serving import script, until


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


def test_a_check_of_pages_that_hangs_does_not_hold_the_message(begun, tmp_path, asked):
    page = begun
    page.attach(*written(tmp_path, {"a.pdf": pdf_of([picture(56, 56)] * 3)}))
    page.run(HANG, "file")
    page.last("#attached input").send_keys("2")
    page.say("What?")
    assert page.answered(2) == "finished" and asked[0][-1] == ("user", "a.pdf", "What?")


def test_an_edit_that_is_cancelled_while_its_file_opens_is_not_sent(begun, png, asked):
    page = begun
    page.last(".question button").click()
    page.run(HANG, "file")
    page.run(HAND_OVER, "paste", base64.b64encode(png.read_bytes()).decode())
    keys(page, " more", ENTER, ESCAPE)
    page.run("release()")
    page.wait(lambda: page.texts("#attached span") == ["<i>a</i>"])
    time.sleep(0.3)  # for a request that should not come
    assert (asked, page.texts(".question .text")) == ([], ["One"])


def test_a_file_that_is_opening_joins_the_chat_that_was_left_and_opened_again(begun, png):
    page = begun
    page.run(HANG, "file")
    page.last("#files").send_keys(str(png))
    page.last("#new").click()
    page.wait(lambda: not page.all(".turn"))
    page.last("#undo").click()
    page.answered()
    page.last("#text").send_keys("Mine")
    page.run("release()")
    page.wait(lambda: page.texts("#attached span") == ["x.png"])
    page.reload()
    assert (draft(page), page.texts("#attached span")) == ("Mine", ["x.png"])
