"""What a page's pixels show without a model: where its ink and its letters are, and whether it is blank."""

import functools
from typing import Any

import numpy as np
from PIL import Image
from scipy import ndimage

SIDE = 1800  # pixels on the longer side of a page as it is examined: 6 to the millimetre on A4
# Ink differs from the paper around it by this many levels of 255, and by this many deviations of the paper's grain.
MIN_CONTRAST = 10
MIN_DEVIATIONS = 5
# A page is not blank if a square of this side has this mean contrast in its marks: a few letters in faint pencil, or
# one small digit in print. Stains, and print that shows through from the other side, mostly have less.
NOTE_PIXELS = 60
NOTE_CONTRAST = 0.5
DUST_AREA = 36  # pixels, a square millimetre; a mark that is no larger is dust or a hair, if it has the contrast `DARK`
DARK = 60
RIM = 0.02  # of a side; a long mark that comes this near to the edge may be that of the sheet, or its shadow
MARGIN = 0.12  # of a side; edges and punched holes lie within it
HOLE_PIXELS = 20, 60  # the least and the most across a punched hole
LETTER_PIXELS = 5, 120  # the least and the most across a letter
SURE_LETTERS = 20  # fewer marks may be parts of a stain, or of its edge


class Ink:
    """The ink on a page, as a mask and as marks. A mark is a connected patch of ink, such as a letter."""

    def __init__(self, page: Image.Image, longest_side: int = SIDE) -> None:
        scale = min(1.0, longest_side / max(page.size))
        self.size = max(1, round(page.width * scale)), max(1, round(page.height * scale))
        self._fineness = max(self.size) / longest_side  # below 1 for a small picture
        page = page.resize(self.size, Image.Resampling.BOX)
        red, green, blue = page.split()
        # Ink may be darker or lighter than its paper, and differ from it in one channel alone.
        self._contrast = _contrast_of(green)
        for other in map(_contrast_of, () if red == green == blue else (red, blue)):
            self._contrast = np.where(np.abs(other) > np.abs(self._contrast), other, self._contrast)

    @functools.cached_property
    def is_blank(self) -> bool:
        """Whether the page has nothing but stains, dust, the edges of the sheet and punched holes."""
        smooth = np.abs(ndimage.uniform_filter(self._contrast, 3, np.float32))
        grain = 1.48 * np.median(smooth[::4, ::4])  # the standard deviation of noise that has this median
        # A photograph must not pass for grain, so the bound has a ceiling.
        labels, boxes = _marks(smooth > np.clip(MIN_DEVIATIONS * grain, MIN_CONTRAST, 4 * MIN_CONTRAST))
        counted = np.append(False, ~self._are_no_print(labels, boxes))[labels]
        side = max(round(NOTE_PIXELS * self._fineness), 3)
        return bool(ndimage.uniform_filter(smooth * counted, side).max() < NOTE_CONTRAST)

    def _are_no_print(self, labels: np.ndarray, boxes: np.ndarray) -> np.ndarray:
        """Return for each mark whether it is dust, an edge of the sheet or a punched hole."""

        def areas(where: Any) -> np.ndarray:
            return np.bincount(labels[where].ravel(), minlength=len(boxes) + 1)[1:]

        sides = boxes[:, 2:] - boxes[:, :2]
        shorter, longer = np.sort(sides).T
        inner = tuple(slice(round(MARGIN * side), round((1 - MARGIN) * side)) for side in labels.shape)
        in_margin = areas(inner) == 0
        to_edge = (np.minimum(boxes[:, :2], self.size - boxes[:, 2:]) / self.size).min(1)
        is_edge = (to_edge == 0) | ((to_edge < RIM) & (longer > LETTER_PIXELS[1]))
        is_round = (longer < 1.2 * shorter) & (np.abs(areas(labels > 0) / sides.prod(1) - np.pi / 4) < 0.08)
        is_hole = is_round & (HOLE_PIXELS[0] <= shorter) & (longer <= HOLE_PIXELS[1])
        # Faint marks are never dust, since a pencil's stroke breaks up into small ones.
        contrast = np.abs(self._contrast)
        is_dust = (areas(contrast > DARK / 2) <= DUST_AREA * self._fineness) & (areas(contrast > DARK) > 0)
        return is_dust | (in_margin & (is_edge | is_hole))

    @functools.cached_property
    def mask(self) -> np.ndarray:
        """Where the strokes are: the pixels with at least half the contrast of typical ink."""
        contrast = np.abs(self._contrast)
        inked = contrast[::2, ::2][contrast[::2, ::2] > 2 * MIN_CONTRAST]
        return contrast > max(MIN_CONTRAST, np.percentile(inked, 90) / 2 if inked.size else 0)

    @functools.cached_property
    def faint_mask(self) -> np.ndarray:
        """Where anything can be seen."""
        return np.abs(self._contrast) > 2 * MIN_CONTRAST

    @functools.cached_property
    def marks(self) -> np.ndarray:
        """The boxes of all marks, as [marks, left top right bottom]."""
        return _marks(self.mask)[1]

    @functools.cached_property
    def letters(self) -> np.ndarray:
        """The boxes of the marks that have the size of a letter."""
        shorter, longer = np.sort(self.marks[:, 2:] - self.marks[:, :2]).T
        return self.marks[(shorter >= 3) & (LETTER_PIXELS[0] <= longer) & (longer <= LETTER_PIXELS[1])]

    def patches(self, count: int, pixels: int) -> np.ndarray:
        """Return up to `count` letters from across the page, each with its neighbours, as [letters, pixels, pixels].

        Paper is 0, and a patch's strongest ink is 1.
        """
        contrast = Image.fromarray(np.pad(np.abs(self._contrast).astype(np.uint8), border := 2 * LETTER_PIXELS[1]))
        boxes = self.letters[:: len(self.letters) // count + 1] + border
        patches = np.empty((len(boxes), pixels, pixels), np.float32)
        for patch, (left, top, right, bottom) in zip(patches, boxes.tolist(), strict=True):
            x, y, reach = (left + right) / 2, (top + bottom) / 2, 1.5 * ((right - left) * (bottom - top)) ** 0.5
            square = x - reach, y - reach, x + reach, y + reach
            patch[:] = np.asarray(contrast.resize((pixels, pixels), Image.Resampling.BILINEAR, square))
        return patches / patches.max((1, 2), keepdims=True, initial=1)


def is_blank(page: Image.Image, longest_side: int) -> bool:
    """Return whether a page is blank. Most show by their middle alone that they are not, in a 16th of the time."""
    width, height = page.size
    middle = page.crop((3 * width // 8, 3 * height // 8, 5 * width // 8, 5 * height // 8))
    if min(middle.size) > LETTER_PIXELS[1] and len((ink := Ink(middle, longest_side // 4)).letters) >= SURE_LETTERS:
        return ink.is_blank and Ink(page, longest_side).is_blank
    return Ink(page, longest_side).is_blank


def _contrast_of(channel: Image.Image) -> np.ndarray:
    """Return how much darker each pixel is than the paper. That varies across a page, and is the median around it."""
    paper = Image.fromarray(ndimage.median_filter(np.asarray(channel.reduce(12)), 7, mode="nearest"))
    return np.asarray(paper.resize(channel.size, Image.Resampling.BILINEAR)).astype(np.int16) - np.asarray(channel)


def _marks(mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Number a mask's connected patches from 1. Return each pixel's number, and [marks, left top right bottom]."""
    labels, _ = ndimage.label(mask, np.ones((3, 3)))
    boxes = [(x.start, y.start, x.stop, y.stop) for y, x in ndimage.find_objects(labels)]
    return labels, np.array(boxes, np.int64).reshape(-1, 4)
