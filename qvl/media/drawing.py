"""Draws labelled bounding boxes and points on a copy of a picture."""

from collections.abc import Sequence
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from qvl.errors import QvlError
from qvl.files.plain import replacing

_FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".webp": "WEBP"}
_COLOURS = ("#d7191c", "#1a66d1", "#15803d", "#b45309", "#7e22ce", "#0e7490")  # dark enough for white text


def with_marks(pixels: Image.Image, marks: Sequence[tuple[str, Sequence[int]]]) -> Image.Image:
    """Return a copy of the picture with the marks drawn on it. Marks with the same label share a colour.

    A mark is a label with pixel coordinates: (x, y) for a point, or (left, top, right, bottom) for a box.
    """
    copy = pixels.copy()
    labels = list(dict.fromkeys(label for label, _ in marks))
    copy.info = {}  # the EXIF orientation is already applied, and the colour profile may be for CMYK
    draw = ImageDraw.Draw(copy)
    stroke = max(2, max(copy.size) // 400)
    font = ImageFont.load_default(6 * stroke)
    for label, coordinates in marks:
        colour = _COLOURS[labels.index(label) % len(_COLOURS)]
        x, y = coordinates[:2]
        if len(coordinates) == 4:
            draw.rectangle(tuple(coordinates), outline=colour, width=stroke)
        else:
            draw.circle((x, y), 2 * stroke, colour, "white")
            x += 3 * stroke
        if text := " ".join("".join(filter(str.isprintable, label.replace("\n", " "))).split())[:60]:
            width = draw.textlength(text, font) + 2 * stroke
            height = 8 * stroke
            left = max(0, min(x, copy.width - width))
            top = max(0, y - height)
            draw.rectangle((left, top, left + width, top + height), colour)
            draw.text((left + stroke, top + height / 2), text, "white", font, anchor="lm")
    return copy


def check_drawing_path(path: Path) -> Path:
    """Return `path`, or raise `QvlError` if its suffix is no supported format or its folder does not exist."""
    if path.suffix.lower() not in _FORMATS or not path.absolute().parent.is_dir():
        raise QvlError(
            f"cannot draw to {path}; give a name that ends in {', '.join(_FORMATS)}, in a folder that exists"
        )
    return path


def save_drawing(drawing: Image.Image, path: Path) -> None:
    """Save the drawing atomically, in the format that the path's suffix names."""
    with replacing(path) as temporary:
        drawing.save(temporary, _FORMATS[path.suffix.lower()], quality=90)
