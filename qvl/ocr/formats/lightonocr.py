"""LightOnOCR's grounding mode: `![label](x1,y1,x2,y2)` comes before each block, and `label+` continues an earlier."""

import re
from dataclasses import replace

from qvl.media.sizes import Size
from qvl.ocr.blocks import Block, Kind, box_of, figure_block, text_block
from qvl.ocr.formats.markdown import THOUSANDTHS, parse_markdown

_MARKER = re.compile(r"!\[([a-z_]+)(\+?)\]\(\s*(\d+\s*,\s*\d+\s*,\s*\d+\s*,\s*\d+)\s*\)")
_KINDS: dict[str, Kind] = {
    "header": "header",
    "page_header": "header",
    "footer": "footer",
    "page_footer": "footer",
    "page_number": "footer",
    "caption": "caption",
    "footnote": "footnote",
}


def parse_lightonocr(answer: str, read_at: Size) -> list[Block]:
    answer = re.sub(r"\\\$([^$\n]*[\\^_][^$\n]*)\\\$", r"$\1$", answer)  # it may escape the dollars around a formula
    before, *parts = _MARKER.split(re.sub(r"\A\s*</think>|!\[[a-z_+]*(\](\([\d,\s]*)?)?\Z", "", answer))
    blocks = parse_markdown(before, read_at)
    for label, plus, corners, body in zip(*(parts[at::4] for at in range(4)), strict=True):
        box = box_of([*map(float, corners.split(","))], THOUSANDTHS)
        if label in ("image", "chart"):
            blocks.append(figure_block(box, "" if "<table" in body else body))
        if label == "formula" or (label == "code" and "```" not in body):
            blocks.append(text_block(label, body, box))
        elif label not in ("image", "chart", "header_image", "footer_image") or "<table" in body:
            for at, block in enumerate(parse_markdown(body, read_at, box)):
                blocks.append(replace(block, kind=_KINDS.get(label, block.kind), continues=bool(plus) and not at))
    return blocks
