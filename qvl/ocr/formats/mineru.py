"""MinerU's answers: first a page's layout, and then for each area its plain text, its OTSL or its LaTeX."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from qvl.media.boxes import Box, overlap
from qvl.media.sizes import Size
from qvl.ocr.blocks import Block, Kind, box_of, figure_block, item_block, text_block
from qvl.ocr.escaping import in_dollars
from qvl.ocr.formats.markdown import THOUSANDTHS, parse_markdown
from qvl.ocr.formats.otsl import CELL_TAG

COVERED = 0.9  # the share of an area from which it lies in another
_AREA = re.compile(
    r"<\|box_start\|>(\d+\s+\d+\s+\d+\s+\d+)<\|box_end\|><\|ref_start\|>(\w+)<\|ref_end\|>"
    r"(?:<\|rotate_(up|right|down|left)\|>)?((?:(?!<\|box_start\|>).)*)",
    re.DOTALL,
)
_TURNS = {"": 0, "up": 0, "right": 270, "down": 180, "left": 90}
_KINDS: dict[str, Kind] = {
    **dict.fromkeys(("title", "doc_title", "paragraph_title"), "heading"),
    **dict.fromkeys(("image", "chart", "unknown"), "figure"),
    **dict.fromkeys(("code", "algorithm"), "code"),
    **dict.fromkeys(("footer", "page_number"), "footer"),
    "header": "header",
    "table": "table",
    "equation": "formula",
    "list_item": "list",
}
_NOTES: dict[str, Kind] = {"caption": "caption", "footnote": "footnote"}  # by the end of a label
_GROUPS = ("list", "equation_block", "image_block", "inline_formula")  # their print is in other areas too


class Area(NamedTuple):
    """A part of a page's layout, which is still to be read."""

    kind: Kind
    box: Box
    turn: int  # the degrees clockwise that set it upright
    is_title: bool
    continues: bool

    def blocks(self, read: Sequence[Block]) -> list[Block]:
        """Return the blocks that were read in this area, with its box, and with its kind if they are plain text."""

        def placed(block: Block) -> Block:
            if block.kind != "text" or self.kind == "table":
                return replace(block, box=self.box)
            if self.kind == "list":
                return item_block(block.text, self.box)
            hashes = ("# " if self.is_title else "## ") * (self.kind == "heading")
            return text_block(self.kind, block.text, self.box, hashes)

        return [replace(placed(each), continues=self.continues and not at) for at, each in enumerate(read)]


def _lies_in(box: Box, other: Box) -> bool:
    shared = max(overlap(box, other, 0), 0) * max(overlap(box, other, 1), 0)
    return shared >= COVERED * (box[2] - box[0]) * (box[3] - box[1])


def mineru_areas(answer: str) -> list[Area]:
    """Return the areas of a layout in reading order, without those that lie in a table or repeat another."""
    found = [
        (box_of([*map(float, corners.split())], THOUSANDTHS), label, turn, tail)
        for corners, label, turn, tail in _AREA.findall(answer)
    ]
    lists, tables = ([box for box, label, *_ in found if box and label == name] for name in ("list", "table"))
    areas: list[Area] = []
    for box, label, turn, tail in found:
        if not box or label in _GROUPS or any(_lies_in(box, each.box) and _lies_in(each.box, box) for each in areas):
            continue
        kind = _KINDS.get(label) or _NOTES.get(label.rpartition("_")[2], "text")
        if kind == "text" and any(_lies_in(box, each) for each in lists):
            kind = "list"
        if kind == "table" or not any(_lies_in(box, each) for each in tables):
            areas.append(Area(kind, box, _TURNS[turn], label == "doc_title", "txt_contd_tgt" in tail))
    return areas


def parse_mineru(answer: str, read_at: Size) -> list[Block]:
    """Return the blocks of one area. Of a layout, only the figures need no reading."""
    if "<|box_start|>" in answer:
        return [figure_block(each.box) for each in mineru_areas(answer) if each.kind == "figure"]
    answer = re.sub(r"<\|\w+\|>|\[Non-Text\]", "", answer).strip()
    if re.search(rf"{CELL_TAG}|<table|(?m:^\\\[)", answer):
        return parse_markdown(answer, read_at)
    return [text_block("text", in_dollars(answer))]
