"""`Sheet`: an upright page, and all that it shows without a model."""

import functools
import math
from dataclasses import replace

import numpy as np
from PIL import Image

from qvl.batch.results import Row
from qvl.media.boxes import heights, scaled, unturned_box
from qvl.media.pdf_words import Word
from qvl.media.pictures import Picture
from qvl.media.sizes import Size
from qvl.ocr.ink import SIDE, Ink
from qvl.ocr.print_lines import PrintLine, lines_of

MAX_PIXELS = 40_000_000  # of a page as it is examined, or drawn to be cut into regions
USUAL_ASPECT = 2  # a longer page is examined at the width that this one would have
# Letters under the first height in pixels run together, so a page of them is examined anew where they have the second.
SMALL_LETTERS = 7, 11
MIN_SMALL_LETTERS = 500


def fitted(picture: Picture, longest_side: int) -> Size:
    """Return a picture's size with this longer side. Only a PDF's page is enlarged, since it can be drawn finer."""
    scale = min(longest_side / max(picture.size), math.sqrt(MAX_PIXELS / math.prod(picture.size)))
    scale = scale if picture.points else min(scale, 1)
    return max(1, round(picture.size[0] * scale)), max(1, round(picture.size[1] * scale))


def drawn(picture: Picture, longest_side: int = SIDE) -> Image.Image:
    return picture.resized(Image.Resampling.LANCZOS, fitted(picture, longest_side))


def length_of(picture: Picture) -> float:
    """Return how many pages of the usual shape a long picture amounts to, or 1."""
    return max(1, max(picture.size) / min(picture.size) / USUAL_ASPECT)


def extent_of(page: Picture) -> Row:
    """Return a row's fields for the page's own coordinates."""
    return {"size": page.points or page.size, "unit": "pt" if page.points else "px"}


def in_true_shape(picture: Picture) -> Picture:
    """Return a scan that has one resolution across and another down with square pixels."""
    inches = picture.original().inches
    stretch = inches[0] / inches[1] * picture.size[1] / picture.size[0] if inches else 1
    if 0.95 < stretch < 1.05:
        return picture
    return replace(picture, size=(round(picture.size[0] * max(stretch, 1)), round(picture.size[1] / min(stretch, 1))))


class Sheet:
    """A page that is turned clockwise by `rotation`. Boxes here are in the pixels of its `ink`."""

    def __init__(self, given: Picture, rotation: int) -> None:
        self.picture = given.turned(rotation)
        self.rotation = rotation
        side = round(SIDE * length_of(given))
        self._examine(side)
        is_small = self.letter_height < SMALL_LETTERS[0] and len(self.letters) >= MIN_SMALL_LETTERS
        if is_small and max(fitted(given, 2 * side)) > 1.2 * max(self.size):
            self._examine(round(side * SMALL_LETTERS[1] / self.letter_height))

    def _examine(self, longest_side: int) -> None:
        self.ink = Ink(drawn(self.picture, longest_side), longest_side)
        self.size = self.ink.size
        self.lines: list[PrintLine] = lines_of(self.ink.letters)
        self.letters = np.vstack([self.ink.letters[:0], *(each.letters for each in self.lines if each.is_print)])
        self.letter_height = float(np.median(heights(self.letters))) if len(self.letters) else SMALL_LETTERS[1]

    @functools.cached_property
    def words(self) -> list[Word]:
        """The words of its text layer, shown or not."""
        return [
            each._replace(
                box=scaled(unturned_box(each.box, -self.rotation), self.size),
                size=each.size * max(self.size),
                angle=(each.angle + self.rotation) % 360,
            )
            for each in self.picture.words()
        ]
