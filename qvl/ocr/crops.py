"""Shows a model one part of a page, and takes from its answer what fits the ink there."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image, ImageOps, ImageStat

from qvl.engine.request import GenerationRequest
from qvl.media.boxes import WHOLE, Box, as_array, grown, in_fractions, inside, overlap, scaled, unturned_box
from qvl.media.pictures import picture_of
from qvl.ocr.asking import Asker, without_repeats
from qvl.ocr.blocks import FURNITURE, Block, text_of
from qvl.ocr.ink import Ink
from qvl.ocr.orientation import likely_rotations
from qvl.ocr.print_lines import PrintLine
from qvl.ocr.sheet import Sheet
from qvl.ocr.text_layer.tokens import key_of
from qvl.ocr.unread import Region, count_printed, is_mostly_text, misfit
from qvl.outputs.result import Result

# Granite-Docling invents text for a picture that is mostly empty. So a part is stretched to fill its tiles.
LETTER_PIXELS = 19  # the height of a letter as a part is read
MAX_ZOOM = 3
SIDE = 2048  # pixels; the most on each side of a part's picture
BORDER = 24  # pixels of paper around it
MAX_STRETCH = 2.5
MAX_ASPECT = 20  # of the picture, which some models limit
COUNTING = 8  # so many blocks that differ only in their numbers are a loop, if the answer does not end
MIN_CONFIDENCE = -1.5  # below this mean log-probability, the words are guesses


def zoom_for(part: Region, sheet: Sheet) -> float:
    """Return the pixels at which to draw each of the sheet's, to read a part."""
    printed = [each.height for each in part.lines if each.is_print] or [sheet.letter_height]
    longer = max(part.box[2] - part.box[0], part.box[3] - part.box[1])
    return min(LETTER_PIXELS / float(np.median(printed)), MAX_ZOOM, (SIDE - 2 * BORDER) / longer)


class Crop:
    """The picture of one part. `page` is the sheet drawn finely, and `others` are blocks that need no reading."""

    def __init__(self, part: Region, zoom: float, page: Image.Image, sheet: Sheet, others: Sequence[Block]) -> None:
        self.part = part
        self.place = in_fractions(part.box, sheet.size)
        self._sheet = sheet
        self._printed_lines = sorted((each for each in part.lines if each.is_print), key=lambda each: each.box[1])
        width, height = (max(1, round(zoom * (part.box[at + 2] - part.box[at]))) for at in (0, 1))
        pixels = page.resize((width, height), Image.Resampling.LANCZOS, scaled(self.place, page.size))
        self._paper = tuple(map(int, ImageStat.Stat(pixels).median))

        def in_crop(box: Box) -> Any:
            corners = (round(zoom * (at - part.box[side % 2])) for side, at in enumerate(box))
            return tuple(min(max(at, 0), pixels.size[side % 2]) for side, at in enumerate(corners))

        own = pixels.copy()
        self._letters = as_array(letter for each in part.lines for letter in each.letters)
        for box in (grown(scaled(each.box, sheet.size), 2) for each in others if each.box):
            if min(overlap(box, part.box, axis) for axis in (0, 1)) > 0 and not inside(self._letters, box).any():
                pixels.paste(self._paper, in_crop(box))
        for line in (each for each in part.lines if each.is_print):  # a neighbour's box may reach into it
            box = in_crop(grown(line.box, 1))
            pixels.paste(own.crop(box), box)
        self._turn = part.turn
        if part.is_turned:
            self._turn = next((each for each in likely_rotations(Ink(pixels)) if each % 180), 90)
        self._pixels = pixels.rotate(-self._turn, expand=True)
        self._frame = WHOLE  # where the part lies in the picture

    @property
    def is_paragraph(self) -> bool:
        """Whether the part's lines stand one under another, with no gap and no two side by side."""
        if self.part.blocks:
            return self.part.has_one_paragraph
        gaps = [
            (-overlap(a.box, b.box, 0) / a.height, -overlap(a.box, b.box, 1) / a.height)
            for a, b in itertools.pairwise(self._printed_lines)
        ]
        return all(across < 3 and down < 1.2 for across, down in gaps)

    def request(self, asker: Asker, as_paragraph: bool, is_first: bool = False) -> GenerationRequest:
        """Return the request for the part. `as_paragraph` begins the answer with one text block that covers it.

        A first reading has a whole page's limit on its length, and a later one what its print could need.
        """
        size = [each + 2 * BORDER for each in self._pixels.size]
        tile, tile_tokens = asker.reader.tile or (0, 0)
        tiles = [min(max(math.ceil(each / tile - 0.2), 1), SIDE // tile) if tile else 0 for each in size]
        if tile and as_paragraph and size[0] < 2 * tile and size[1] < tile / 2:  # it cannot read a few huge words
            tiles, size = [2, 1], [2 * tile, tile]
        aspect = MAX_STRETCH * tiles[0] / tiles[1] if tile else MAX_ASPECT
        size[1] = max(size[1], round(size[0] / aspect))
        size[0] = max(size[0], round(size[1] / MAX_ASPECT))
        left, top = ((outer - inner) // 2 for outer, inner in zip(size, self._pixels.size, strict=True))
        width, height = self._pixels.size
        picture = ImageOps.expand(
            self._pixels, (left, top, size[0] - width - left, size[1] - height - top), self._paper
        )
        self._frame = in_fractions((left, top, left + width, top + height), picture.size)
        if tile:
            picture = picture.resize((tiles[0] * tile, tiles[1] * tile), Image.Resampling.BICUBIC)
        views = math.prod(tiles) + (math.prod(tiles) > 1)  # with that of the whole
        limit = min(math.inf if is_first else 250 + round(3 * self.part.length), asker.job.options["max_tokens"])
        kinds = {each.kind for each in self.part.blocks}
        begun = self._frame if as_paragraph else None
        shown = picture_of(picture, f"a part of {self._sheet.picture.name}")
        return asker.request(
            replace(shown, text=lambda: text_of(self.part.blocks)),  # a draft, which the model does not see
            views * tile_tokens or None,
            begun,
            "formula" if self.part.is_known else kinds.pop() if len(kinds) == 1 else "text",
            max_tokens=limit,
            logprobs=not is_first,
        )

    def _on_page(self, block: Block) -> Block:
        (left, top, right, bottom), place = self._frame, self.place
        own = np.subtract(block.box or self._frame, (left, top) * 2).tolist()
        box = unturned_box(in_fractions(own, (right - left, bottom - top)), self._turn)
        left, top, right, bottom = np.add(
            scaled(box, (place[2] - place[0], place[3] - place[1])), place[:2] * 2
        ).tolist()
        kind = "text" if block.kind in FURNITURE else block.kind  # a model cannot tell a header from a few lines
        return replace(block, kind=kind, box=(left, top, right, bottom) if left < right and top < bottom else place)

    def _at_line(self, block: Block, candidates: Sequence[PrintLine]) -> Block | None:
        """Return a block at the one line that has about its number of letters, or None."""
        fitting = [each for each in candidates if 0.75 < len(each.letters) / max(len(key_of(block.text)), 1) < 1.3]
        return replace(block, box=in_fractions(fitting[0].box, self._sheet.size)) if len(fitting) == 1 else None

    def _one_to_a_line(self, blocks: list[Block]) -> list[Block]:
        """Return the blocks at the printed lines, if each in turn fits one. Otherwise they keep their boxes."""
        lines = self._printed_lines
        placed = [*filter(None, (self._at_line(block, [line]) for block, line in zip(blocks, lines, strict=False)))]
        return placed if len(placed) == len(blocks) == len(lines) > 1 else blocks

    def blocks(self, asker: Asker, result: Result, as_paragraph: bool) -> list[Block]:
        """Return an answer's blocks on the page. A model often goes on past the print, so they end at the best fit."""
        if -math.inf < asker.confidence(result) < MIN_CONFIDENCE:
            return []
        written = asker.blocks(result, self._frame if as_paragraph else None)
        if result.finish_reason != "stop":  # the last block is a loop, and so are those that only count upwards
            forms = [re.sub(r"\d+", "0", each.text) for each in written]
            counts = Counter(form for form, _ in {*zip(forms, (each.text for each in written), strict=True)})
            written = [each for each, form in zip(written[:-1], forms, strict=False) if counts[form] < COUNTING]
        blocks = [*map(self._on_page, written)]
        has_caption = any(each.kind == "caption" for each in blocks)
        places = as_array(each.box for each in self.part.lines)

        def is_text(figure: Block) -> bool:
            box = scaled(figure.box or WHOLE, self._sheet.size)
            lines = [*itertools.compress(self.part.lines, inside(places, box))]
            has_most_print = 2 * count_printed(lines) > count_printed(self.part.lines)
            return is_mostly_text(box, lines) or (has_most_print and not has_caption)

        def is_on_print(block: Block) -> bool:
            box = grown(scaled(block.box or WHOLE, self._sheet.size), 0.2 * self._sheet.letter_height)
            letters = inside(self._letters, box).sum()
            return bool(block.text) and letters > 0 and (block.kind == "formula" or len(block.text) < 8 * letters + 8)

        # In a part, a model's boxes are often wrong. A caption's line, or a line for each block, is found in the ink.
        lines = self._printed_lines
        first = blocks[: len(lines)]
        if len({key_of(each.text) for each in first if each.kind != "formula"}) == len(lines):
            blocks[: len(lines)] = self._one_to_a_line(first)
        blocks = [
            (each.kind == "caption" and not is_on_print(each) and self._at_line(each, lines)) or each for each in blocks
        ]
        blocks = [each for each in blocks if (not is_text(each) if each.kind == "figure" else is_on_print(each))]
        if any(each.kind == "formula" for each in blocks):  # LaTeX has no count of words
            return blocks
        distinct = without_repeats(blocks)
        choices = [blocks, *(distinct[:count] for count in range(len(distinct), 0, -1))]
        # Counting is rough, so all that is not far too much is kept.
        return self._one_to_a_line(min(choices, key=lambda each: max(misfit(each, self.part), 0.15)))
