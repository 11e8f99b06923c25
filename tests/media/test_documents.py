"""PDF and TIFF pages, and the workers that decode them."""

import base64
import io
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image
from reportlab.pdfgen.canvas import Canvas

import qvl
from qvl.media import decoders, pdf, pictures
from qvl.media.pages import chosen_pages
from qvl.media.pictures import DecodeOptions
from qvl.media.sources import open_media, open_picture
from tests.media.test_pictures import oriented
from tests.support import media
from tests.support.checkpoints import picture
from tests.support.media import pdf_of, tiff_of
from tests.support.serving import server_in_thread, until

PAGES = [picture(84, 56, 0), picture(56, 112, 1), picture(112, 84, 2)]
MAKERS = pytest.mark.parametrize("make", [pdf_of, tiff_of])


def drawn(draw, size=(200, 100), **options):
    canvas = Canvas(data := io.BytesIO(), size, pageCompression=0, **options)
    draw(canvas)
    canvas.showPage()
    canvas.save()
    return data.getvalue()


def ink(source, box=None):
    """How many pixels are not white."""
    return int((np.asarray(open_picture(source).pixels().crop(box)).min(axis=2) < 250).sum())


@MAKERS
@pytest.mark.parametrize(("pages", "numbers"), [(None, [1, 2, 3]), ("2-", [2, 3]), ([3, 1], [1, 3]), (2, [2])])
def test_pages_are_read_as_the_pictures_on_them(model, make, pages, numbers):
    want = [PAGES[number - 1] for number in numbers]
    np.testing.assert_array_equal(
        model.logits("A <__media__> B", make(PAGES), pages=pages),
        model.logits(f"A {'<__media__>' * len(want)} B", want),
    )
    assert [each.page for each in model.generate("", make(PAGES), pages=pages, max_tokens=0).pictures] == numbers


def test_a_part_names_its_own_pages(model):
    data = base64.b64encode(pdf_of(PAGES)).decode()
    parts = [{"type": "file", "file": {"file_data": data, "pages": "3"}}, {"type": "image", "image": tiff_of(PAGES)}]
    got = model.logits([{"role": "user", "content": parts}], pages=1)
    np.testing.assert_array_equal(got, model.logits("", [PAGES[2], PAGES[0]]))
    np.testing.assert_array_equal(got, model.logits("", parts, pages=1))


@MAKERS
def test_the_caches_keep_pages_apart(model, make):
    answers = [
        model.generate("?", make([PAGES[0], picture(84, 56, 9)]), pages=n, max_tokens=1, logprobs=True) for n in (1, 2)
    ]
    assert answers[0].logprobs[0].logprob != answers[1].logprobs[0].logprob


def test_page_ranges():
    assert chosen_pages(" 7, 2 - 4,9-,3", 10, "") == [2, 3, 4, 7, 9, 10]
    assert chosen_pages("2-999999999", 3, "") == chosen_pages(range(2, 4), 3, "") == [2, 3]
    for bad in ("", "0", "3-2", "-2", "a", "1,,2", [], 1.5, True, [0]):
        with pytest.raises(qvl.QvlError, match="count from 1"):
            chosen_pages(bad, 5, "")
    with pytest.raises(qvl.QvlError, match="scan has 3 pages, so none of 4-"):
        open_media(pdf_of(PAGES), "scan", "4-")


def test_a_page_is_drawn_at_the_size_that_is_read(qwen2):
    """Enlarging a smaller drawing would blur this edge, which lies between two pixels at the size that is read."""
    half = drawn(lambda canvas: canvas.rect(0, 0, 14, 28, stroke=0, fill=1), (28, 28))
    want = np.zeros((280, 280, 3), np.uint8)
    want[:, 140:] = 255
    model = qvl.load(qwen2.model, qwen2.mmproj, precision="exact", image_min_tokens=100)
    np.testing.assert_array_equal(model.logits("", half), model.logits("", want))


def test_a_turned_page_is_upright():
    corner = drawn(lambda canvas: canvas.rect(0, 90, 10, 10, stroke=0, fill=1))  # at the top left
    turned = corner.replace(b"/Rotate 0 ", b"/Rotate 90")
    assert open_picture(turned).size == (200, 400) and ink(turned) == ink(turned, (180, 0, 200, 20)) == 400


@pytest.mark.parametrize("has_appearance", [True, False])
def test_filled_fields_are_drawn(has_appearance):
    def form(value):
        from reportlab.lib.colors import white

        data = drawn(
            lambda canvas: canvas.acroForm.textfield(value, x=10, y=30, width=180, borderWidth=0, fillColor=white)
        )
        return data if has_appearance else data.replace(b"/AP ", b"/XP ")

    assert ink(form("")) == 0 and 100 < ink(form("4817")) < ink(form("4817 4817")) < 2000


def test_annotations_are_drawn():
    marked = drawn(lambda canvas: canvas.highlightAnnotation("note", (10, 10, 60, 30), Color=[1, 1, 0]))
    assert ink(marked) == ink(marked, (18, 138, 122, 182)) > 3000


@pytest.mark.parametrize(
    ("data", "fact"),
    [
        (pdf_of(PAGES, encrypt="secret"), "scan is an encrypted PDF"),
        (pdf_of(PAGES)[:-3000], "cut off"),
        (pdf_of(PAGES) + b"\n30 0 obj\n<< /Length 99 >> stream", "cut off"),
        (b"%PDF-1.4\nnothing\n%%EOF", "scan is a damaged PDF"),
        (tiff_of(PAGES)[:20_000], "scan"),
    ],
    ids=["encrypted", "cut", "cut update", "hollow", "cut TIFF"],
)
@pytest.mark.filterwarnings("ignore")
def test_bad_documents(data, fact):
    with pytest.raises(qvl.QvlError, match=fact):
        [each.pixels() for each in open_media(data, "scan")]


def test_a_scan_that_cannot_be_decoded_is_no_blank_page():
    def saved(page):
        page.save(data := io.BytesIO(), "PDF")
        return data.getvalue()

    assert ink(saved(Image.new("RGB", (84, 56), "white"))) == 0
    at = (data := saved(PAGES[0])).index(b"\xff\xd8")
    with pytest.raises(qvl.QvlError, match="damaged"):
        ink(data[:at] + bytes(600) + data[at + 600 :])


@pytest.mark.parametrize("count", [1, 2])
def test_a_fax_has_its_true_height(count):
    page = open_media(tiff_of([PAGES[0].convert("1")] * count, dpi=(204, 98), compression="group3"))[-1]
    assert page.size == page.pixels().size == (84, 117)


def test_a_pdf_that_only_forbids_changes_is_read():
    from reportlab.lib.pdfencrypt import StandardEncryption

    data = pdf_of(PAGES[:1], encrypt=StandardEncryption("", "owner", canModify=0))
    np.testing.assert_array_equal(open_picture(data).pixels(), PAGES[0])


def test_tiff_pages_are_upright_and_previews_are_none():
    preview = PAGES[0].resize((8, 8))
    preview.encoderinfo = {"tiffinfo": {254: 1}}
    on_its_side = PAGES[1].transpose(Image.Transpose.ROTATE_90)
    on_its_side.encoderinfo = {"tiffinfo": {274: 6}}
    pages = open_media(tiff_of([PAGES[0], preview, on_its_side]))
    assert [each.size for each in pages] == [PAGES[0].size, PAGES[1].size]
    np.testing.assert_array_equal(pages[1].pixels(), PAGES[1])


@pytest.mark.parametrize("kept", [0, 1 << 22])
@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "TIFF", "AVIF", "HEIF"])
@pytest.mark.parametrize("orientation", [1, 6])
def test_a_worker_decodes_the_same_pixels(orientation, kind, kept):
    data = oriented(orientation, kind)
    [here], [there] = (
        open_media(data, decode_options=DecodeOptions(kept_pixels=kept, isolated=each)) for each in (False, True)
    )
    assert here.digest == there.digest and here.pixels().tobytes() == there.pixels().tobytes()


def test_threads_may_draw_at_once():
    pages = open_media(pdf_of(PAGES))
    with ThreadPoolExecutor(6) as threads:
        assert [*threads.map(lambda each: each.pixels().tobytes(), pages * 8)] == [each.tobytes() for each in PAGES] * 8


FAULTS = [("crashing", "crashed"), ("hanging", "more than 2 seconds")]
FAULTS += [("swelling", "GiB of memory")] * (sys.platform == "linux")


@pytest.mark.slow
@pytest.mark.parametrize(("decoder", "fact"), FAULTS)
def test_a_failing_decoder_costs_one_request(model, monkeypatch, decoder, fact):
    def ask(data):
        part = {"type": "file", "file": {"file_data": base64.b64encode(data).decode(), "pages": [2]}}
        return client.ask(
            "/v1/chat/completions",
            {"messages": [{"role": "user", "content": [part]}], "max_tokens": 3, "temperature": 0},
        )

    with server_in_thread(model) as client:
        with monkeypatch.context() as patch:
            patch.setattr(pdf, "_draw", getattr(media, decoder))
            patch.setattr(decoders, "MAX_SECONDS", 2 if decoder == "hanging" else 60)
            patch.setattr(pdf, "_outline", media.three_pages)
            status, refusal = ask(pdf_of(PAGES))
        assert status == 400 and fact in refusal["error"]["message"] and "page 2 of" in refusal["error"]["message"]
        want = model.generate("", PAGES[1], max_tokens=3, temperature=0).text
        assert ask(pdf_of(PAGES))[1]["choices"][0]["message"]["content"] == want


def test_heic_is_always_decoded_in_a_worker(monkeypatch):
    monkeypatch.setattr(pictures, "_decode_first", media.crashing)
    with pytest.raises(qvl.QvlError, match="crashed"):
        open_picture(oriented(1, "HEIF"))


def test_the_servers_limit_counts_pages(model):
    url = "data:application/pdf;base64," + base64.b64encode(pdf_of(PAGES)).decode()
    with server_in_thread(model, max_images=2) as client:
        for part, fact in [({"file_data": url}, "3 pictures or pages"), ({"file_id": "1"}, "stores no files")]:
            body = {"messages": [{"role": "user", "content": [{"type": "file", "file": part}]}]}
            status, refusal = client.ask("/v1/chat/completions", body)
            assert status == 400 and fact in refusal["error"]["message"]


def test_the_command_reads_pages(command, qwen2, model, tmp_path):
    (path := tmp_path / "a.pdf").write_bytes(pdf_of(PAGES))
    done = command(
        *qwen2.flags, "--precision", "exact", "--image", path, "--pages", "2-3", "-p", "?", "-n", 8, "--temp", 0
    )
    assert done.out.strip() == model.generate("?", PAGES[1:], max_tokens=8, temperature=0).text.strip()


def test_workers_end_with_a_parent_that_is_killed():
    import psutil

    program = (
        "from qvl.media.decoders import WORKERS; import os; print(WORKERS.call(60, os.getpid), flush=True); input()"
    )
    with subprocess.Popen([sys.executable, "-c", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        worker = psutil.Process(int(parent.stdout.readline()))
        parent.kill()
    until(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE)
