"""Boxes and points, drawn on a copy of a picture."""

from collections.abc import Sequence
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from qvl.errors import QvlError
from qvl.files.plain import replacing

_FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".webp": "WEBP"}
_COLOURS = ("#d7191c", "#1a66d1", "#15803d", "#b45309", "#7e22ce", "#0e7490")  # each bears white text


def with_marks(pixels: Image.Image, marks: Sequence[tuple[str, Sequence[int]]]) -> Image.Image:
    """Each mark is a label, and two numbers or four. Those of one label have one colour."""
    copy = pixels.copy()
    labels = list(dict.fromkeys(label for label, _ in marks))
    copy.info = {}  # its orientation has been applied, and its colour profile may be for inks
    draw = ImageDraw.Draw(copy)
    line = max(2, max(copy.size) // 400)
    font = ImageFont.load_default(6 * line)
    for label, place in marks:
        colour = _COLOURS[labels.index(label) % len(_COLOURS)]
        (x, y) = place[:2]
        if len(place) == 4:
            draw.rectangle(tuple(place), outline=colour, width=line)
        else:
            draw.circle((x, y), 2 * line, colour, "white")
            x += 3 * line
        if text := " ".join("".join(filter(str.isprintable, label.replace("\n", " "))).split())[:60]:
            width, height = draw.textlength(text, font) + 2 * line, 8 * line
            left, top = max(0, min(x, copy.width - width)), max(0, y - height)
            draw.rectangle((left, top, left + width, top + height), colour)
            draw.text((left + line, top + height / 2), text, "white", font, anchor="lm")
    return copy


def check_drawing_path(path: Path) -> Path:
    if path.suffix.lower() not in _FORMATS or not path.absolute().parent.is_dir():
        raise QvlError(
            f"cannot draw to {path}; give a name that ends in {', '.join(_FORMATS)}, in a folder that exists"
        )
    return path


def save_drawing(drawing: Image.Image, path: Path) -> None:
    with replacing(path) as temporary:
        drawing.save(temporary, _FORMATS[path.suffix.lower()], quality=90)
