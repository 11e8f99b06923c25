"""Pictures as people save them. Each must equal the clean one that a viewer shows."""

import base64
import io
import json
import struct
import subprocess
import sys
import zlib

import numpy as np
import pillow_heif
import pytest
from PIL import Image, PngImagePlugin

import qvl
from qvl.media import pictures, sources, viewing
from qvl.media.sources import open_picture
from tests.support.checkpoints import picture

CLEAN = np.asarray(picture(84, 56))
GREY = CLEAN[..., 0]
# How a camera stores an upright picture, for each orientation that EXIF defines.
STORED = {
    1: lambda x: x,
    2: np.fliplr,
    3: lambda x: np.rot90(x, 2),
    4: np.flipud,
    5: lambda x: x.swapaxes(0, 1),
    6: np.rot90,
    7: lambda x: np.rot90(x, 2).swapaxes(0, 1),
    8: lambda x: np.rot90(x, -1),
}
LOSSLESS = {
    "WEBP": {"lossless": True, "exact": True},
    "JPEG": {"quality": 100, "subsampling": 0},
    "AVIF": {"quality": 100, "subsampling": "4:4:4"},
}


def saved(image, kind, **options):
    image, file = Image.fromarray(image) if isinstance(image, np.ndarray) else image, io.BytesIO()
    if kind == "HEIF":
        image.info |= options
        pillow_heif.from_pillow(image).save(file, quality=-1, chroma=444)
    else:
        image.save(file, kind, **LOSSLESS.get(kind, {}), **options)
    return file.getvalue()


def oriented(orientation, kind, pixels=CLEAN):
    exif = Image.Exif()
    exif[0x0112] = orientation
    if kind == "HEIF":  # its writer keeps the pixels as they are, and notes the turn in the container as well
        file, stored = io.BytesIO(), Image.fromarray(STORED[orientation](pixels))
        pillow_heif.encode("RGB", stored.size, stored.tobytes(), file, exif=exif.tobytes(), quality=-1, chroma=444)
        return file.getvalue()
    return saved(STORED[orientation](pixels), kind, exif=exif)


def assert_shows(source, want, within=0):
    want = np.dstack([want] * 3) if want.ndim == 2 else want
    np.testing.assert_allclose(np.asarray(open_picture(source).pixels()).astype(int), want, atol=within, rtol=0)


@pytest.fixture(autouse=True)
def as_if_large(monkeypatch):
    monkeypatch.setattr(viewing, "_STRIP_PIXELS", 1000)
    monkeypatch.setattr(sources, "DEFAULT_DECODE_OPTIONS", pictures.DecodeOptions(kept_pixels=0))


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "TIFF", "AVIF", "HEIF"])
@pytest.mark.parametrize("orientation", STORED)
def test_orientations(orientation, kind):
    data, within = oriented(orientation, kind), 0 if kind in ("PNG", "WEBP", "TIFF") else 5
    assert_shows(data, CLEAN, within)
    if kind != "HEIF":
        assert_shows(Image.open(io.BytesIO(data)), CLEAN, within)


@pytest.mark.parametrize("orientation", STORED)
def test_a_tiff_that_pillow_opened_by_name(orientation, tmp_path):
    (tmp_path / "scan").write_bytes(oriented(orientation, "TIFF", GREY))
    with Image.open(tmp_path / "scan") as image:
        assert_shows(image, GREY)
        assert image.filename == str(tmp_path / "scan")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP"])
@pytest.mark.parametrize("tags", [b"garbagegarbage", b"II*\0\x08", b"II*\0\x08\0\0\0\x09\0\x12"])
def test_broken_tags_cost_no_picture(kind, tags):
    assert_shows(saved(CLEAN, kind, dpi=(72, 72), exif=b"Exif\0\0" + tags), CLEAN, 5)


def test_postscript_is_not_run():
    with pytest.raises(qvl.QvlError, match="PostScript"):
        open_picture(saved(CLEAN, "EPS"))


@pytest.mark.parametrize("kind", ["PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
def test_transparency_lies_on_white(kind):
    alpha = CLEAN[::-1, :, :1]
    want = CLEAN * (alpha / 255) + (255 - alpha)
    assert_shows(saved(np.dstack([CLEAN, alpha]), kind), want, 5 if kind in ("AVIF", "HEIF") else 0.51)


def test_other_forms_of_transparency():
    hidden = GREY[0, 0] == GREY
    want, indexed = np.where(hidden, 255, GREY), Image.fromarray(GREY).convert("P")
    for kind, image in (("PNG", indexed), ("GIF", indexed), ("PNG", GREY)):
        assert_shows(saved(image, kind, transparency=int(GREY[0, 0])), want)
    assert_shows(saved(np.dstack([GREY] * 3), "PNG", transparency=(int(GREY[0, 0]),) * 3), want)
    assert_shows(saved(GREY * np.uint16(257), "PNG", transparency=int(GREY[0, 0]) * 257), want)
    with_alpha = Image.fromarray(np.dstack([GREY, np.where(hidden, 0, 255).astype(np.uint8)]))
    for image in (saved(with_alpha, "PNG"), with_alpha.convert("La"), with_alpha.convert("RGBA").convert("RGBa")):
        assert_shows(image, want)


def test_deep_grey():
    deep = GREY * np.uint16(257)
    for kind in ("PNG", "TIFF", "PPM"):
        assert_shows(saved(deep, kind), GREY)
        assert_shows(saved(deep // 257, kind), np.rint(GREY / 257))  # nearly black, and not stretched
    for source in (
        deep,
        saved(deep.astype(">u2"), "TIFF"),
        saved(GREY / np.float32(255), "TIFF"),
        oriented(6, "PNG", deep),
    ):
        assert_shows(source, GREY)
    zero_is_black, zero_is_white = (struct.pack("<HHIH", 262, 3, 1, each) for each in (1, 0))
    assert_shows(saved(deep, "TIFF").replace(zero_is_black, zero_is_white), 255 - GREY)


def test_cmyk_palette_and_one_bit():
    inks = Image.frombytes("CMYK", (84, 56), np.dstack([255 - CLEAN, 0 * GREY]).tobytes())
    assert_shows(saved(inks, "TIFF"), CLEAN)
    assert_shows(saved(inks, "TIFF", icc_profile=b"broken"), CLEAN)
    assert_shows(saved(inks, "JPEG"), CLEAN, 2)
    indexed = Image.fromarray(CLEAN).quantize(16)
    for kind in ("PNG", "GIF", "BMP", "TIFF"):
        assert_shows(saved(indexed, kind), np.reshape(indexed.getpalette(), (-1, 3))[np.asarray(indexed)])
    for source in (GREY > 128, saved(GREY > 128, "BMP"), saved(GREY > 128, "TIFF", compression="group4")):
        assert_shows(source, 255 * (GREY > 128))


def test_every_entry_point(qwen2, model, command, tmp_path):
    data, clean = oriented(7, "WEBP"), tmp_path / "clean.bmp"
    awkward = tmp_path / "发票 1, page 2.jpg"
    awkward.write_bytes(data)
    clean.write_bytes(saved(CLEAN, "BMP"))
    url = "data:image/png;base64," + base64.b64encode(data).decode()
    want = model.logits("Hi", [CLEAN], last=1)
    for source in (awkward, str(awkward), awkward.as_uri(), url, data, Image.open(awkward)):
        np.testing.assert_array_equal(model.logits("Hi", [source], last=1), want)
        parts = [{"type": "image_url", "image_url": {"url": source}}, {"type": "text", "text": "Hi"}]
        np.testing.assert_array_equal(model.logits([{"role": "user", "content": parts}], last=1), want)

    def outputs(path):
        (tmp_path / "rows").write_text(json.dumps({"image": path.name, "prompt": "Hi", "answer": "There"}))
        return [
            command(*qwen2.flags, "--image", f"{path},{clean},{path}", "-p", "Hi", "--temp", 0, "-n", 12)[:2],
            command("perplexity", *qwen2.flags, "--jsonl", tmp_path / "rows")[:2],
        ]

    assert outputs(awkward) == outputs(clean)
    assert [status for status, _ in outputs(clean)] == [0, 0]


@pytest.mark.parametrize(("size", "read_at"), [((1, 1), (56, 56)), ((27, 4000), (28, 4004)), ((4000, 27), (4004, 28))])
def test_extreme_shapes(model, size, read_at):
    resized = picture(*size).resize(read_at, Image.Resampling.BICUBIC)
    np.testing.assert_array_equal(model.logits("", [saved(picture(*size), "PNG")]), model.logits("", [resized]))


@pytest.mark.parametrize("kind", ["GIF", "WEBP", "PNG", "AVIF"])
def test_further_frames_are_announced(caplog, kind):
    open_picture(saved(CLEAN, kind, save_all=True, append_images=[picture(84, 56, seed) for seed in (1, 2)]), "scan")
    assert "scan has 3 pages or frames, and only number 1 is read" in caplog.text


def test_heic_without_its_extra(monkeypatch):
    data = saved(CLEAN, "HEIF")
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(qvl.QvlError, match="pillow-heif"):
        open_picture(data)


@pytest.mark.parametrize("pillows_limit", [Image.MAX_IMAGE_PIXELS, None])
def test_too_many_pixels_are_refused_from_the_header(monkeypatch, pillows_limit):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", pillows_limit)
    data = saved(CLEAN, "PNG")
    header = b"IHDR" + struct.pack(">II", 20000, 20000) + data[24:29]
    with pytest.raises(qvl.QvlError, match=r"268,435,456.*scale it down"):
        open_picture(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "TIFF", "GIF", "BMP", "AVIF", "HEIF"])
def test_damaged_pictures_raise_only_our_error(kind):
    rng, data = np.random.default_rng(0), oriented(6, kind)
    with pytest.raises(qvl.QvlError, match="scan"):
        open_picture(data[: len(data) // 2], "scan")
    for _ in range(40):
        damaged = bytearray(data)
        damaged[rng.integers(300)] ^= 1 << rng.integers(3)
        try:
            assert open_picture(damaged, "scan").pixels().mode == "RGB"
        except qvl.QvlError as error:
            assert "scan" in str(error)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_photos_of_50_megapixels_take_the_memory_of_one(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (8660, 5774), "teal").save(tmp_path / "photo.jpg", exif=exif)
    program = """
import sys
from qvl.media.sources import open_picture
pictures = [open_picture(sys.argv[1]) for _ in range(3)]
pictures[0].pixels().resize((28, 28))
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""
    kibibytes = int(subprocess.check_output([sys.executable, "-c", program, tmp_path / "photo.jpg"]))
    assert kibibytes < 500 << 10  # as stored and upright, at 4 bytes a pixel, it takes 381 MiB


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_photo_of_200_megapixels_is_decoded_small(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    blocks = Image.fromarray(np.array([[0, 80], [160, 240]], np.uint8))
    blocks.resize((16320, 12240), Image.Resampling.NEAREST).save(tmp_path / "photo.jpg", exif=exif)
    program = """
import json, os, sys
from qvl.media.decoders import WORKERS
from qvl.media.sources import open_picture
photo = open_picture(sys.argv[1])
small = photo.resized(3, (1540, 2072))
processes = "self", WORKERS.call(60, os.getpid)
peaks = [int(open(f"/proc/{pid}/status").read().split("VmHWM:")[1].split()[0]) for pid in processes]
print(json.dumps([photo.size, [small.getpixel((x, y))[0] for y in (9, 2000) for x in (9, 1500)], max(peaks)]))
"""
    size, corners, kibibytes = json.loads(
        subprocess.check_output([sys.executable, "-c", program, tmp_path / "photo.jpg"])
    )
    assert (size, corners) == ([12240, 16320], [160, 0, 240, 80])
    assert kibibytes < 300 << 10  # whole, it would take 1,700 MiB


@pytest.mark.parametrize(("kind", "within"), [("PNG", 0), ("TIFF", 0), ("WEBP", 0), ("JPEG", 6)])
def test_a_large_picture_is_resized_as_a_small_one_is(monkeypatch, kind, within):
    data = oriented(6, kind, np.asarray(picture(840, 560)))
    want = open_picture(data).resized(Image.Resampling.BICUBIC, (84, 56))
    monkeypatch.setattr(pictures, "LARGE_PIXELS", 1000)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000)
    large = open_picture(data)
    assert large.size == (840, 560) and large.resizer
    assert_shows(np.asarray(large.resized(Image.Resampling.BICUBIC, (84, 56))), np.asarray(want), within)


@pytest.mark.parametrize("kind", ["zTXt", "iTXt", "tEXt", "XMP", "profile", "many"])
def test_large_metadata_costs_neither_a_png_nor_its_orientation(kind):
    notes, text = PngImagePlugin.PngInfo(), "0123456789" * 300_000
    notes.add_itxt("XML:com.adobe.xmp", '<x tiff:Orientation="6"/>' + text * (kind == "XMP"), zip=True)
    for number in range({"many": 80, "XMP": 0, "profile": 0}.get(kind, 1)):
        add = notes.add_itxt if kind == "iTXt" else notes.add_text
        add(f"Note {number}", text[:1_000_000] if kind == "many" else text, zip=kind != "tEXt")
    profile = {"icc_profile": text.encode()} if kind == "profile" else {}
    assert_shows(saved(CLEAN if kind == "XMP" else STORED[6](CLEAN), "PNG", pnginfo=notes, **profile), CLEAN)
