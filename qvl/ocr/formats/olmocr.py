"""olmOCR's answers: Markdown after a front matter."""

import re

from qvl.media.sizes import Size
from qvl.ocr.blocks import Block
from qvl.ocr.formats.markdown import parse_markdown

_FRONT_MATTER = re.compile(r"\A\s*---\n(?:\w+:.*\n)+---[ \t]*(?:\n|\Z)")


def parse_olmocr(answer: str, read_at: Size) -> list[Block]:
    return parse_markdown(_FRONT_MATTER.sub("", answer), read_at)


def olmocr_rotation(answer: str) -> int:
    """Return the degrees clockwise by which olmOCR's front matter asks to turn the page."""
    front = _FRONT_MATTER.match(answer)
    asked = front and re.search(r"is_rotation_valid: [fF]alse\nrotation_correction: (90|180|270)\n", front[0])
    return 360 - int(asked[1]) if asked else 0  # its own pipeline turns anticlockwise
