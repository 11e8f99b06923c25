"""Opens pictures from image files (with Pillow), PIL images and NumPy arrays."""

import contextlib
import functools
import hashlib
import importlib.util
import io
import math
import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np
from PIL import ExifTags, Image, ImageSequence

from qvl.errors import QvlError
from qvl.media.decoders import MAX_PIXELS, in_worker
from qvl.media.formats import format_of
from qvl.media.pdf_navigation import Bookmark, Link
from qvl.media.pdf_words import Word
from qvl.media.png import without_metadata
from qvl.media.sizes import Size
from qvl.media.viewing import as_viewed, is_sideways, strips
from qvl.system.notices import Warnings, warning_of
from qvl.system.worker_process import Resident

Value = TypeVar("Value")
LARGE_PIXELS = 1 << 26  # a picture with more is decoded and resized in a worker, and a JPEG at a reduced scale
MAX_PAGES = 10_000  # per TIFF, because its pages can only be found by walking through all of them
_JPEG_FORMATS = ("JPEG", "MPO")  # Pillow calls a JPEG with a preview or a gain map MPO
_PREVIEW_OR_MASK = 0b101  # bits of a TIFF's NewSubfileType tag


class Original(NamedTuple):
    """What a picture's file states about the thing that was scanned."""

    inches: tuple[float, float] | None = None  # upright; None for a camera's or a screen's meaningless resolution
    profile: bytes | None = None  # its ICC colour profile


@dataclass(frozen=True)
class Picture:
    """A picture as a viewer shows it: upright, in RGB, with transparency composited on white."""

    kind: ClassVar[str] = "image"

    name: str  # what messages call it
    size: Size
    digest: bytes  # equal digests mean equal pixels
    pixels: Callable[[], Image.Image]  # may decode the file on each call
    page: int | None = None  # its page number, if it comes from a document
    # Does the work of `resized` in a worker, without sending all the pixels back. Set for PDF pages and large pictures.
    resizer: Callable[[Image.Resampling, Sequence[Size]], Image.Image] | None = None
    decodes_small: bool = False  # whether the resizer's memory depends on the size asked for, and not on `size`
    text: Callable[[], str] = str  # returns a PDF page's text layer, and otherwise ""
    scan_size: Callable[[], Size | None] = lambda: None  # of a PDF page, at the resolution of any scan on it
    points: tuple[float, float] | None = None  # a PDF page's width and height
    words: Callable[[], Sequence[Word]] = tuple  # of a PDF page's text layer, on the page as it was given
    navigation: Callable[[], tuple[Sequence[Bookmark], Sequence[Link]]] = lambda: (
        (),
        (),
    )  # to a PDF's page and from it
    original: Callable[[], Original] = Original
    warnings: Warnings = tuple

    def resized(self, resample: Image.Resampling, *sizes: Size) -> Image.Image:
        """Return the pixels resized to each of `sizes` in turn. A PDF page is rendered directly at the last size."""
        return self.resizer(resample, sizes) if self.resizer else _resize(self.pixels(), resample, sizes)

    def turned(self, degrees: int) -> "Picture":
        """Return the picture turned clockwise by a multiple of 90 degrees."""
        if not degrees:
            return self

        def swapped(size: Any) -> Any:
            return size[::-1] if size and degrees % 180 else size

        def resizer(resample: Image.Resampling, sizes: Sequence[Size]) -> Image.Image:
            return self.resized(resample, *map(swapped, sizes)).rotate(-degrees, expand=True)

        return replace(
            self,
            size=swapped(self.size),
            digest=self.digest + b"turned by %d" % degrees,
            pixels=lambda: self.pixels().rotate(-degrees, expand=True),
            resizer=resizer,
            scan_size=lambda: swapped(self.scan_size()),
            points=swapped(self.points),
        )

    def decoded_pixels(self, size: Size) -> int:
        """Return the most pixels that resizing to `size` decodes. A JPEG is reduced to under 3 times its sides."""
        pixels = math.prod(self.size)
        return min(pixels, max(pixels // 64, 9 * math.prod(size))) if self.decodes_small else pixels


@dataclass(frozen=True)
class Document:
    """A PDF or TIFF file, as `count` pages that are opened on demand."""

    name: str
    count: int
    page: Callable[[int], Picture]  # opens a page by its number, which counts from 1


class _AbovePillowsLimit(QvlError):
    """A picture has more pixels than Pillow allows in this process."""


class DecodeOptions(NamedTuple):
    """Options for decoding picture files: a size check, how much stays in memory, and process isolation."""

    # May refuse a picture, given its size and the number of pixels that are about to be decoded.
    check: Callable[[Size, int], None] = lambda size, pixels: None
    # A picture with more pixels is decoded again when it is needed, so that only one large one is in memory at a time.
    kept_pixels: int = 1 << 22
    isolated: bool = False  # whether Pillow's decoders, too, run in a worker

    def run(self, decode: Callable[..., Value], name: str, file: bytes | Resident, *arguments: Any) -> Value:
        """Return `decode(name, data, *arguments)`. It runs in a worker if `isolated`, or for HEIC or a huge picture."""
        data = file.data if isinstance(file, Resident) else file
        assert data is not None
        if not self.isolated and format_of(data) != "heic":
            with contextlib.suppress(_AbovePillowsLimit):
                return decode(name, data, *arguments)
        return in_worker(decode, name, file, *arguments)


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
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise _AbovePillowsLimit(f"{name} has more than {MAX_PIXELS:,} pixels; scale it down first") from None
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
        unread = _unread_frames(_checked(image, name), name)
        pixels = as_viewed(image, owned=False)
    return Picture(name, pixels.size, _digest(pixels), lambda: pixels, warnings=warning_of(*unread))


def decode_picture(data: bytes, name: str, decode_options: DecodeOptions) -> Picture:
    """Decode the picture in a file's bytes. Its size is checked from the header first."""
    if format_of(data) == "heic" and not importlib.util.find_spec("pillow_heif"):
        raise QvlError(f"{name} is HEIC, which needs qvl's `heic` extra; run `pip install pillow-heif`")
    stored, is_jpeg, unread = decode_options.run(_header, name, data)
    pixels = math.prod(stored)
    is_large = pixels > LARGE_PIXELS
    decode_options.check(stored, pixels // 64 if is_large and is_jpeg else pixels)
    original = functools.partial(decode_options.run, _original, name, data)
    if is_large:
        return Picture(
            name,
            in_worker(_upright_size, name, data),
            hashlib.sha256(data).digest(),
            lambda: in_worker(_pixels, name, data),
            resizer=lambda resample, sizes: in_worker(_resized, name, data, resample, sizes),
            decodes_small=is_jpeg,
            original=original,
            warnings=warning_of(*unread),
        )
    size, digest, kept = decode_options.run(_decode_first, name, data, max(decode_options.kept_pixels, len(data) // 4))
    return Picture(
        name,
        size,
        digest,
        lambda: kept or decode_options.run(_pixels, name, data),
        original=original,
        warnings=warning_of(*unread),
    )


def open_tiff(data: bytes, name: str, decode_options: DecodeOptions) -> Document:
    """Open a TIFF as a document. In a multi-page file, a page is decoded only when its pixels are needed."""
    file = Resident(hashlib.sha256(data).digest(), data)
    pages = decode_options.run(_tiff_pages, name, file)

    def page(number: int) -> Picture:
        directory, size = pages[number - 1]
        title = page_name(name, number, len(pages))
        if len(pages) == 1 and not directory:
            return decode_picture(data, name, decode_options)
        decode_options.check(size, math.prod(size))
        return Picture(
            title,
            size,
            file.key + b"%d" % number,
            lambda: decode_options.run(_pixels, title, file, directory),
            number,
            original=lambda: decode_options.run(_original, title, file, directory),
        )

    return Document(name, len(pages), page)


class _TiffFrom(io.BytesIO):
    """A TIFF whose header points to the directory of a later page. Seeking to it would read every directory before."""

    def __init__(self, data: bytes, directory: int) -> None:
        super().__init__(data)
        # The header is the byte order, the version, and the first directory's offset: 4 bytes, or 8 in a BigTIFF.
        width = 8 if b"+" in data[2:4] else 4
        self._header = data[:width] + directory.to_bytes(width, "little" if data.startswith(b"II") else "big")

    def read(self, size: int | None = -1) -> bytes:
        start = self.tell()
        data = super().read(size)
        header = self._header[start : start + len(data)]
        return header + data[len(header) :] if header else data


@contextlib.contextmanager
def _opened(name: str, data: bytes, directory: int = 0) -> Iterator[Image.Image]:
    """Open a picture's file. `directory` is the offset of a TIFF's page, or 0 for the first."""
    with decoding(name):
        if format_of(data) == "heic":
            import pillow_heif

            image: Image.Image = pillow_heif.HeifImageFile(io.BytesIO(data))
        else:
            image = Image.open(_TiffFrom(data, directory) if directory else io.BytesIO(without_metadata(data)))
        yield _checked(image, name)


def _header(name: str, data: bytes) -> tuple[Size, bool, list[str]]:
    """Return the stored size, whether the file is a JPEG, and any warnings, without decoding a pixel."""
    with _opened(name, data) as image:
        return (
            image.size,
            image.format in _JPEG_FORMATS,
            [] if image.format == "TIFF" else _unread_frames(image, name),
        )


def _original(name: str, data: bytes, directory: int = 0) -> Original:
    with _opened(name, data, directory) as image:
        profile = image.info.get("icc_profile")
        if image.format == "PNG":  # `_opened` leaves its profile out, since Pillow refuses a file for a large one
            with contextlib.suppress(ValueError, SyntaxError, OSError):
                profile = Image.open(io.BytesIO(data)).info.get("icc_profile")
        x_dpi, y_dpi = map(float, image.info.get("dpi", (0, 0)))
        if not (97 < max(x_dpi, y_dpi) < 10_000 and 0.2 * x_dpi < y_dpi < 5 * x_dpi):
            return Original(None, profile)
        tags = getattr(image, "tag_v2", {})  # Pillow swaps the size of a sideways TIFF
        width = tags.get(ExifTags.Base.ImageWidth, image.width) / x_dpi
        height = tags.get(ExifTags.Base.ImageLength, image.height) / y_dpi
        return Original((height, width) if is_sideways(image) else (width, height), profile)


def _tiff_pages(name: str, data: bytes) -> list[tuple[int, Size]]:
    """Return each page's `directory` for `_opened`, and its upright size. Previews and masks do not count as pages."""
    frames = []
    with _opened(name, data) as image:
        for number, frame in enumerate(ImageSequence.Iterator(image)):
            if number == MAX_PAGES:
                raise QvlError(f"{name} has more than {MAX_PAGES:,} pages; split it")
            tags: Any = getattr(frame, "tag_v2", {})
            auxiliary = tags.get(ExifTags.Base.NewSubfileType, 0) & _PREVIEW_OR_MASK
            frames.append((auxiliary, tags.offset if number else 0, _size_shown(_checked(frame, name))))
    return [(directory, size) for auxiliary, directory, size in frames if not auxiliary] or [frames[0][1:]]


def _pixels(name: str, data: bytes, directory: int = 0, at_least: Size | None = None) -> Image.Image:
    """Decode a picture. Given `at_least`, a JPEG is reduced to 1/2, 1/4 or 1/8 as far as it keeps that size."""
    with _opened(name, data, directory) as image:
        if at_least and image.format in _JPEG_FORMATS:
            image.draft(None, (at_least[1], at_least[0]) if is_sideways(image) else at_least)
        stored = image.size
        shown = _size_shown(image)
        pixels = as_viewed(image, owned=True)
        return pixels if shown == stored else pixels.resize(shown, Image.Resampling.BICUBIC)


def _upright_size(name: str, data: bytes) -> Size:
    """Return a large picture's size as it is shown. Only a JPEG's header is sure to tell, so any other is decoded."""
    with _opened(name, data) as image:
        if image.format in _JPEG_FORMATS:
            return (image.height, image.width) if is_sideways(image) else image.size
    return _pixels(name, data).size


def _resize(pixels: Image.Image, resample: Image.Resampling, sizes: Sequence[Size]) -> Image.Image:
    for size in sizes:
        pixels = pixels.resize(size, resample)
    return pixels


def _resized(name: str, data: bytes, resample: Image.Resampling, sizes: Sequence[Size]) -> Image.Image:
    """Decode and resize a large picture. A JPEG keeps 1.5 times the size, so that the resampling sets the sharpness."""
    width, height = sizes[0]
    return _resize(_pixels(name, data, at_least=(width * 3 // 2, height * 3 // 2)), resample, sizes)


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


def _unread_frames(image: Image.Image, name: str) -> list[str]:
    """Return the warning for a picture with several frames, of which one is read."""
    if (frames := getattr(image, "n_frames", 1)) > 1 and image.format != "MPO":  # MPO's extra frames are previews
        return [f"{name} has {frames} pages or frames, and only number {image.tell() + 1} is read"]
    return []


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
