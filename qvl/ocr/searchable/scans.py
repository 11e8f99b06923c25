"""Makes the pages of a PDF from pictures, with no loss."""

import io
import zlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from PIL import ExifTags, Image
from pypdf import PdfWriter

from qvl.media.pictures import Original, Picture
from qvl.ocr.searchable.layers import Layer, add_layers
from qvl.ocr.searchable.objects import added, as_pdf
from qvl.system.background import in_parallel

A4_POINTS = 842  # the longer side of a picture that states no resolution
_TURNS = {1: 0, 3: 180, 6: 90, 8: 270}  # by EXIF orientation; the others mirror


def _encoded(picture: Picture, file: bytes, keeps_colour: bool) -> tuple[bytes, dict[str, Any], int, int]:
    """Return an image object's data, its entries, its number of channels, and the degrees by which to turn its page.

    A plain JPEG keeps its own bytes, which are far fewer.
    """
    jpeg = Image.open(io.BytesIO(file)) if file.startswith(b"\xff\xd8") else None
    if jpeg and jpeg.mode in ("L", "RGB") and (way := jpeg.getexif().get(ExifTags.Base.Orientation, 1)) in _TURNS:
        return file, {"Filter": "/DCTDecode", "Width": jpeg.width, "Height": jpeg.height}, len(jpeg.mode), _TURNS[way]
    array = np.asarray(picture.pixels())
    entries = {"Filter": "/FlateDecode", "Width": array.shape[1], "Height": array.shape[0]}
    if is_gray := not keeps_colour and (array == array[..., :1]).all():
        array = array[..., 0]
        if ((array == 0) | (array == 255)).all():
            array = np.packbits(array > 0, axis=1)
            entries["BitsPerComponent"] = 1
    return zlib.compress(array.tobytes()), entries, 1 if is_gray else 3, 0


def _channels_of(profile: bytes | None) -> int | None:
    """Return the channels that a colour profile describes, from its header."""
    return {b"GRAY": 1, b"RGB ": 3}.get((profile or b"")[16:20])


def _add_page(
    writer: PdfWriter, picture: Picture, original: Original, encoded: tuple[bytes, dict[str, Any], int, int]
) -> None:
    inches, profile = original
    data, entries, channels, rotation = encoded
    space: Any = "/DeviceGray" if channels == 1 else "/DeviceRGB"
    if _channels_of(profile) == channels:
        space = ["/ICCBased", added(writer, {"N": channels, "Alternate": space}, profile)]
    image = {"Type": "/XObject", "Subtype": "/Image", "BitsPerComponent": 8, "ColorSpace": space} | entries
    points = [72 * each for each in inches] if inches else [A4_POINTS * s / max(picture.size) for s in picture.size]
    width, height = points[::-1] if rotation % 180 else points
    drawing = added(writer, {}, f"q {width:.5f} 0 0 {height:.5f} 0 0 cm /Scan Do Q".encode())
    page = writer.add_blank_page(width, height).rotate(rotation)
    page.update(as_pdf({"Resources": {"XObject": {"Scan": added(writer, image, data)}}, "Contents": drawing}))


def pdf_of_scans(pictures: Iterable[Picture], file: bytes, layers: Mapping[int, Layer]) -> bytes:
    """Return a new PDF with a page for each of a file's pictures, and these layers."""

    def prepared(picture: Picture) -> tuple[Any, ...]:
        original = picture.original()
        return picture, original, _encoded(picture, file, keeps_colour=_channels_of(original.profile) == 3)

    writer = PdfWriter()
    for page in in_parallel(prepared, pictures):
        _add_page(writer, *page)
    add_layers(writer, layers)
    writer.write(written := io.BytesIO())
    return written.getvalue()
