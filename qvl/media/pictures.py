"""Pictures, from the files that Pillow reads, from its images, and from arrays."""

import contextlib
import hashlib
import importlib.util
import io
import logging
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np
from PIL import ExifTags, Image, ImageSequence

from qvl.errors import QvlError
from qvl.media.decoders import in_worker
from qvl.media.formats import format_of
from qvl.media.sizes import Size
from qvl.media.viewing import as_viewed, strips

log = logging.getLogger("qvl")

Value = TypeVar("Value")
MAX_PIXELS = 178_956_970  # where Pillow, too, stops
MAX_PAGES = 10_000  # of a TIFF, whose pages can only be found one after another
_PREVIEW_OR_MASK = 0b101  # in a TIFF's NewSubfileType


@dataclass(frozen=True)
class Picture:
    """As a viewer shows it: upright, in RGB, with transparency on white."""

    kind: ClassVar[str] = "image"

    name: str  # for messages
    size: Size
    digest: bytes  # equal digests mean equal pixels
    pixels: Callable[[], Image.Image]
    page: int | None = None  # of a document
    drawn_at: Callable[[Size], Image.Image] | None = None  # if it can be drawn at any size
    text: Callable[[], str] = str  # that its file holds for it

    def resized(self, resample: Image.Resampling, *sizes: Size) -> Image.Image:
        """To each size in turn."""
        if self.drawn_at:
            return self.drawn_at(sizes[-1])
        pixels = self.pixels()
        for size in sizes:
            pixels = pixels.resize(size, resample)
        return pixels


@dataclass(frozen=True)
class Document:
    name: str
    count: int
    page: Callable[[int], Picture]  # from 1


class DecodeOptions(NamedTuple):
    """How files are decoded."""

    check: Callable[[Size], None] = lambda size: None  # may refuse a picture before it is decoded
    kept_pixels: int = 1 << 22  # a larger one is decoded again in its turn, so that only one at a time fills memory
    isolated: bool = False  # whether Pillow's decoders, too, run in a worker

    def run(self, decode: Callable[..., Value], name: str, data: bytes, *arguments: Any) -> Value:
        if self.isolated or format_of(data) == "heic":
            return in_worker(decode, name, data, *arguments)
        return decode(name, data, *arguments)


def page_name(name: str, number: int, count: int) -> str:
    return f"page {number} of {name}" if count > 1 else name


@contextlib.contextmanager
def decoding(name: str) -> Iterator[None]:
    try:
        yield
    except Image.UnidentifiedImageError:
        raise QvlError(
            f"{name} is not a picture, PDF, video or sound in a format that qvl reads; save it as PNG or JPEG"
        ) from None
    except Image.DecompressionBombError as error:
        raise QvlError(f"{name} is too large to decode ({error}); scale it down first") from None
    except AssertionError:  # how Pillow reports it
        raise QvlError(f"{name} is a PIL image whose file is closed; call its load() before closing it") from None
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError, LookupError, TypeError, struct.error) as error:
        cause = getattr(error, "strerror", None) or str(error).strip()  # decoders raise all of these for a damaged file
        raise QvlError(f"cannot read {name}: {cause}; check the file") from None


def picture_of(source: Image.Image | np.ndarray, name: str) -> Picture:
    with decoding(name):
        image = _from_array(source, name) if isinstance(source, np.ndarray) else source
        _announce_frames(_checked(image, name), name)
        pixels = as_viewed(image, owned=False)
    return Picture(name, pixels.size, _digest(pixels), lambda: pixels)


def picture_in(data: bytes, name: str, decode_options: DecodeOptions) -> Picture:
    if format_of(data) == "heic" and not importlib.util.find_spec("pillow_heif"):
        raise QvlError(f"{name} is HEIC, which needs qvl's `heic` extra; run `pip install pillow-heif`")
    decode_options.check(decode_options.run(_stored_size, name, data))
    size, digest, kept = decode_options.run(_decode_first, name, data, max(decode_options.kept_pixels, len(data) // 4))
    return Picture(name, size, digest, lambda: kept or decode_options.run(_pixels, name, data))


def open_tiff(data: bytes, name: str, decode_options: DecodeOptions) -> Document:
    """Of several pages, none is decoded before its turn."""
    pages = decode_options.run(_tiff_pages, name, data)
    digest = hashlib.sha256(data).digest()

    def page(number: int) -> Picture:
        (frame, size) = pages[number - 1]
        title = page_name(name, number, len(pages))
        if len(pages) == 1 and not frame:
            return picture_in(data, name, decode_options)
        decode_options.check(size)
        return Picture(
            title, size, digest + b"%d" % number, lambda: decode_options.run(_pixels, title, data, frame), number
        )

    return Document(name, len(pages), page)


@contextlib.contextmanager
def _opened(name: str, data: bytes) -> Iterator[Image.Image]:
    with decoding(name):
        if format_of(data) == "heic":
            import pillow_heif

            yield pillow_heif.HeifImageFile(io.BytesIO(data))
        else:
            yield Image.open(io.BytesIO(data))


def _stored_size(name: str, data: bytes) -> Size:
    with _opened(name, data) as image:
        if _checked(image, name).format != "TIFF":
            _announce_frames(image, name)
        return image.size


def _tiff_pages(name: str, data: bytes) -> list[tuple[int, Size]]:
    """Each one's frame and upright size."""
    frames = []
    with _opened(name, data) as image:
        for number, frame in enumerate(ImageSequence.Iterator(image)):
            if number == MAX_PAGES:
                raise QvlError(f"{name} has more than {MAX_PAGES:,} pages; split it")
            aside = getattr(frame, "tag_v2", {}).get(ExifTags.Base.NewSubfileType, 0) & _PREVIEW_OR_MASK
            frames.append((aside, number, _size_shown(_checked(frame, name))))
    return [(number, size) for aside, number, size in frames if not aside] or [frames[0][1:]]


def _pixels(name: str, data: bytes, frame: int = 0) -> Image.Image:
    with _opened(name, data) as image:
        if frame:
            image.seek(frame)
        stored = image.size
        shown = _size_shown(image)
        pixels = as_viewed(_checked(image, name), owned=True)
        return pixels if shown == stored else pixels.resize(shown, Image.Resampling.BICUBIC)


def _size_shown(image: Image.Image) -> Size:
    """A fax's usual rows are twice as high as its columns are wide."""
    tags = getattr(image, "tag_v2", {})
    across, down = (float(tags.get(each) or 1) for each in (ExifTags.Base.XResolution, ExifTags.Base.YResolution))
    is_fax = image.mode == "1" and 1.9 < across / down < 2.2 and tags.get(ExifTags.Base.Orientation, 1) < 5
    return (image.width, round(image.height * across / down)) if is_fax else image.size


def _decode_first(name: str, data: bytes, kept_pixels: int) -> tuple[Size, bytes, Image.Image | None]:
    pixels = _pixels(name, data)
    return pixels.size, _digest(pixels), pixels if pixels.width * pixels.height <= kept_pixels else None


def _digest(pixels: Image.Image) -> bytes:
    digest = hashlib.sha256(repr(pixels.size).encode())
    for _, strip in strips(pixels):
        digest.update(strip.tobytes())
    return digest.digest()


def _checked(image: Image.Image, name: str) -> Image.Image:
    """What its header tells, before any pixel is decoded."""
    if image.format == "EPS":
        raise QvlError(f"{name} is PostScript, a program that Pillow would run; save it as PNG or JPEG")
    if not all(image.size):
        raise QvlError(f"{name} has no pixels; give another picture")
    if image.width * image.height > MAX_PIXELS:
        raise QvlError(f"{name} is {image.width}x{image.height}, above {MAX_PIXELS:,} pixels; scale it down first")
    return image


def _announce_frames(image: Image.Image, name: str) -> None:
    if (frames := getattr(image, "n_frames", 1)) > 1 and image.format != "MPO":  # an MPO's others are previews
        log.warning("%s has %d pages or frames, and only number %d is read", name, frames, image.tell() + 1)


def _from_array(array: np.ndarray, name: str) -> Image.Image:
    if array.dtype.kind in "fb" and array.size and 0 <= array.min() <= array.max() <= 1:
        array = np.rint(array * 255).astype(np.uint8)
    elif array.dtype == np.uint16 and array.size:
        if 0 < array.max() <= 255:
            raise QvlError(f"{name} is uint16 with no value above 255, so its white is in doubt; give it as uint8")
        array = np.rint(array / np.float32(257)).astype(np.uint8)
    if array.dtype != np.uint8 or not (array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (1, 2, 3, 4))):
        raise QvlError(
            f"{name} is a {array.dtype} array of shape {array.shape}; give [height, width] or [height, width, 3 or 4], "
            "as uint8, as uint16 up to 65535, or as floats from 0 to 1"
        )
    return Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array)
