"""Opens pictures from image files (with Pillow), PIL images and NumPy arrays."""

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
MAX_PIXELS = 178_956_970  # the same as Pillow's decompression bomb limit
MAX_PAGES = 10_000  # per TIFF, because its pages can only be found by walking through all of them
_PREVIEW_OR_MASK = 0b101  # bits of a TIFF's NewSubfileType tag


@dataclass(frozen=True)
class Picture:
    """A picture as a viewer shows it: upright, in RGB, with transparency composited on white."""

    kind: ClassVar[str] = "image"

    name: str  # what messages call it
    size: Size
    digest: bytes  # equal digests mean equal pixels
    pixels: Callable[[], Image.Image]  # may decode the file on each call
    page: int | None = None  # its page number, if it comes from a document
    drawn_at: Callable[[Size], Image.Image] | None = None  # renders at any size; set for PDF pages
    text: Callable[[], str] = str  # returns a PDF page's text layer, and otherwise ""

    def resized(self, resample: Image.Resampling, *sizes: Size) -> Image.Image:
        """Return the pixels resized to each of `sizes` in turn. A PDF page is rendered directly at the last size."""
        if self.drawn_at:
            return self.drawn_at(sizes[-1])
        pixels = self.pixels()
        for size in sizes:
            pixels = pixels.resize(size, resample)
        return pixels


@dataclass(frozen=True)
class Document:
    """A PDF or TIFF file, as `count` pages that are opened on demand."""

    name: str
    count: int
    page: Callable[[int], Picture]  # opens a page by its number, which counts from 1


class DecodeOptions(NamedTuple):
    """Options for decoding picture files: a size check, how much stays in memory, and process isolation."""

    check: Callable[[Size], None] = lambda size: None  # may refuse a picture before it is decoded
    # A picture with more pixels is decoded again when it is needed, so that only one large one is in memory at a time.
    kept_pixels: int = 1 << 22
    isolated: bool = False  # whether Pillow's decoders, too, run in a worker

    def run(self, decode: Callable[..., Value], name: str, data: bytes, *arguments: Any) -> Value:
        """Return `decode(name, data, *arguments)`, run in a worker process if `isolated` or if the file is HEIC."""
        if self.isolated or format_of(data) == "heic":
            return in_worker(decode, name, data, *arguments)
        return decode(name, data, *arguments)


def page_name(name: str, number: int, count: int) -> str:
    """Return what messages call a page of a document with `count` pages."""
    return f"page {number} of {name}" if count > 1 else name


@contextlib.contextmanager
def decoding(name: str) -> Iterator[None]:
    """Turn the errors that decoders raise inside the block into a `QvlError` that names the file."""
    try:
        yield
    except Image.UnidentifiedImageError:
        raise QvlError(
            f"{name} is not a picture, PDF, video or sound in a format that qvl reads; save it as PNG or JPEG"
        ) from None
    except Image.DecompressionBombError as error:
        raise QvlError(f"{name} is too large to decode ({error}); scale it down first") from None
    except AssertionError:  # Pillow reports a closed file with an assertion
        raise QvlError(f"{name} is a PIL image whose file is closed; call its load() before closing it") from None
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError, LookupError, TypeError, struct.error) as error:
        # Decoders raise all of these for a damaged file.
        cause = getattr(error, "strerror", None) or str(error).strip()
        raise QvlError(f"cannot read {name}: {cause}; check the file") from None


def picture_of(source: Image.Image | np.ndarray, name: str) -> Picture:
    """Make a picture from a PIL image or an array. The pixels are copied."""
    with decoding(name):
        image = _from_array(source, name) if isinstance(source, np.ndarray) else source
        _warn_if_multiframe(_checked(image, name), name)
        pixels = as_viewed(image, owned=False)
    return Picture(name, pixels.size, _digest(pixels), lambda: pixels)


def decode_picture(data: bytes, name: str, decode_options: DecodeOptions) -> Picture:
    """Decode the picture in a file's bytes. Its size is checked from the header first."""
    if format_of(data) == "heic" and not importlib.util.find_spec("pillow_heif"):
        raise QvlError(f"{name} is HEIC, which needs qvl's `heic` extra; run `pip install pillow-heif`")
    decode_options.check(decode_options.run(_stored_size, name, data))
    size, digest, kept = decode_options.run(_decode_first, name, data, max(decode_options.kept_pixels, len(data) // 4))
    return Picture(name, size, digest, lambda: kept or decode_options.run(_pixels, name, data))


def open_tiff(data: bytes, name: str, decode_options: DecodeOptions) -> Document:
    """Open a TIFF as a document. In a multi-page file, a page is decoded only when its pixels are needed."""
    pages = decode_options.run(_tiff_pages, name, data)
    digest = hashlib.sha256(data).digest()

    def page(number: int) -> Picture:
        frame, size = pages[number - 1]
        title = page_name(name, number, len(pages))
        if len(pages) == 1 and not frame:
            return decode_picture(data, name, decode_options)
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
    """Return the size that the file's header states, without decoding any pixels."""
    with _opened(name, data) as image:
        if _checked(image, name).format != "TIFF":
            _warn_if_multiframe(image, name)
        return image.size


def _tiff_pages(name: str, data: bytes) -> list[tuple[int, Size]]:
    """Return each page's frame index and upright size. Previews and masks do not count as pages."""
    frames = []
    with _opened(name, data) as image:
        for number, frame in enumerate(ImageSequence.Iterator(image)):
            if number == MAX_PAGES:
                raise QvlError(f"{name} has more than {MAX_PAGES:,} pages; split it")
            auxiliary = getattr(frame, "tag_v2", {}).get(ExifTags.Base.NewSubfileType, 0) & _PREVIEW_OR_MASK
            frames.append((auxiliary, number, _size_shown(_checked(frame, name))))
    return [(number, size) for auxiliary, number, size in frames if not auxiliary] or [frames[0][1:]]


def _pixels(name: str, data: bytes, frame: int = 0) -> Image.Image:
    with _opened(name, data) as image:
        if frame:
            image.seek(frame)
        stored = image.size
        shown = _size_shown(image)
        pixels = as_viewed(_checked(image, name), owned=True)
        return pixels if shown == stored else pixels.resize(shown, Image.Resampling.BICUBIC)


def _size_shown(image: Image.Image) -> Size:
    """Return the size with square pixels. A standard fax has pixels that are twice as high as they are wide."""
    tags = getattr(image, "tag_v2", {})
    x_dpi, y_dpi = (float(tags.get(tag) or 1) for tag in (ExifTags.Base.XResolution, ExifTags.Base.YResolution))
    is_fax = image.mode == "1" and 1.9 < x_dpi / y_dpi < 2.2 and tags.get(ExifTags.Base.Orientation, 1) < 5
    return (image.width, round(image.height * x_dpi / y_dpi)) if is_fax else image.size


def _decode_first(name: str, data: bytes, kept_pixels: int) -> tuple[Size, bytes, Image.Image | None]:
    """Decode a picture for the first time. Return its size, its digest and, if small enough to keep, its pixels."""
    pixels = _pixels(name, data)
    return pixels.size, _digest(pixels), pixels if pixels.width * pixels.height <= kept_pixels else None


def _digest(pixels: Image.Image) -> bytes:
    digest = hashlib.sha256(repr(pixels.size).encode())
    for _, strip in strips(pixels):
        digest.update(strip.tobytes())
    return digest.digest()


def _checked(image: Image.Image, name: str) -> Image.Image:
    """Return the image, or refuse it because of its header, before any pixel is decoded."""
    if image.format == "EPS":
        raise QvlError(f"{name} is PostScript, a program that Pillow would run; save it as PNG or JPEG")
    if not all(image.size):
        raise QvlError(f"{name} has no pixels; give another picture")
    if image.width * image.height > MAX_PIXELS:
        raise QvlError(f"{name} is {image.width}x{image.height}, above {MAX_PIXELS:,} pixels; scale it down first")
    return image


def _warn_if_multiframe(image: Image.Image, name: str) -> None:
    if (frames := getattr(image, "n_frames", 1)) > 1 and image.format != "MPO":  # MPO's extra frames are previews
        log.warning("%s has %d pages or frames, and only number %d is read", name, frames, image.tell() + 1)


def _from_array(array: np.ndarray, name: str) -> Image.Image:
    """Convert an array of uint8, uint16, booleans or floats from 0 to 1 to an 8-bit image."""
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
