"""Markdown, as most readers write it, and the additions of olmOCR, LightOnOCR and Qwen."""

import re
from collections.abc import Iterator
from dataclasses import replace

from markdown_it import MarkdownIt

from qvl.media.sizes import Size
from qvl.ocr.blocks import MATH, Block, Box, Kind, box_of, figure_block, model_markdown, text_block
from qvl.ocr.formats.html import parse_html, soup_of

THOUSANDTHS = (1000, 1000)
# With these rules, "[1]: A note" would vanish as a link's definition, and an indented paragraph would be code.
_PARSER = MarkdownIt("commonmark").enable("table").disable(["reference", "code", "html_block"])
_KINDS: dict[str, Kind] = {"heading": "heading", "bullet_list": "list", "ordered_list": "list", "table": "table"}
# What is taken out before the Markdown is parsed. A fence only hides what is in it.
_EMBEDDED = re.compile(
    r"(?P<fence>^```.*?(?:^```|\Z))"
    r"|(?P<table><table\b.*?(?:</table>|\Z))"
    r"|^[ \t]*(?P<formula>\$\$(?:(?!\$\$|\n\n).)+\$\$|\\\[(?:(?!\\\]|\n\n).)+\\\])[ \t]*$"
    r"|!\[(?P<description>[^\]\n]*)\]\(page_(?P<place>\d+_\d+_\d+_\d+)\.png\)",  # olmOCR's figure: x, y, width, height
    re.DOTALL | re.MULTILINE,
)
_BEFORE_ITEM = re.compile(r"\n+(?= *(?:[-*+]|\d{1,9}[.)]) )")
_FRONT_MATTER = re.compile(r"\A\s*---\n(?:\w+:.*\n)+---[ \t]*(?:\n|\Z)")
_LAYOUT_MARKER = re.compile(r"!\[([a-z_]+)\+?\]\(\s*(\d+\s*,\s*\d+\s*,\s*\d+\s*,\s*\d+)\s*\)")
_LAYOUT_KINDS: dict[str, Kind] = {
    "header": "header",
    "page_header": "header",
    "footer": "footer",
    "page_footer": "footer",
    "page_number": "footer",
    "caption": "caption",
    "footnote": "footnote",
}


def _unfenced(answer: str) -> str:
    """Return an answer without the code fence that models often put around all of it."""
    whole = re.fullmatch(r"\s*```(?:markdown|md|html)\n(.*?)(?:\n?```\s*)?", answer, re.DOTALL)
    return whole[1] if whole else answer


def _with_full_header(table: str) -> str:
    """Widen a pipe table's header to its widest row, since viewers drop the cells beyond it."""
    lines = table.split("\n")
    widths = [len(re.split(r"(?<!\\)\|", line.strip().removeprefix("|").removesuffix("|"))) for line in lines]
    if missing := max(widths) - widths[0]:
        for at, cell in enumerate((" |", "---|")):
            lines[at] = f"|{lines[at].strip().removeprefix('|').removesuffix('|')}|{cell * missing}"
    return "\n".join(lines)


def _shown_text(source: str) -> str:
    """Return the plain text of a block of Markdown. Formulas stay as they are written."""
    literal = re.sub(MATH, lambda formula: re.sub(r"[\\*_`&<]", r"\\\g<0>", formula[0]), source)
    shown = soup_of(_PARSER.render(literal))
    rows = ([" ".join(cell.get_text().split()) for cell in row.find_all(["td", "th"])] for row in shown.find_all("tr"))
    return "\n".join([*map("\t".join, rows)] or map(str.strip, shown.get_text().strip().split("\n")))


def _plain_markdown(markdown: str, box: Box | None) -> Iterator[Block]:
    """Yield the blocks of Markdown that has nothing `_EMBEDDED` but fences."""
    lines = re.split(r"\r\n?|\n", markdown)
    for token in _PARSER.parse(markdown):
        if token.level or not token.map:
            continue
        if token.type == "fence":
            yield text_block("code", token.content, box)
            continue
        source = "\n".join(lines[slice(*token.map)]).strip()
        source = model_markdown(re.sub(r"\\\(\s*(.+?)\s*\\\)", r"$\1$", source))
        kind = _KINDS.get(token.type.removesuffix("_open"), "text")
        source = _with_full_header(source) if kind == "table" else source
        for part in _BEFORE_ITEM.split(source) if kind == "list" else [source]:
            yield Block(kind, _shown_text(part.lstrip()), part, box)


def parse_markdown(answer: str, read_at: Size, box: Box | None = None) -> list[Block]:
    """Return the blocks of Markdown, which all get the same `box`."""
    answer = _unfenced(answer)
    blocks: list[Block] = []
    done = 0
    for found in _EMBEDDED.finditer(answer):
        if found["fence"]:
            continue
        blocks += _plain_markdown(answer[done : found.start()], box)
        done = found.end()
        if found["table"]:
            blocks += parse_html(found["table"], read_at, box)
        elif found["formula"]:
            blocks.append(text_block("formula", found["formula"], box))
        else:
            x, y, width, height = map(float, found["place"].split("_"))
            blocks.append(figure_block(box_of((x, y, x + width, y + height), read_at), found["description"]))
    return [*blocks, *_plain_markdown(answer[done:], box)]


def parse_olmocr(answer: str, read_at: Size) -> list[Block]:
    return parse_markdown(_FRONT_MATTER.sub("", answer), read_at)


def olmocr_rotation(answer: str) -> int:
    """Return the degrees clockwise by which olmOCR's front matter asks to turn the page."""
    front = _FRONT_MATTER.match(answer)
    asked = front and re.search(r"is_rotation_valid: [fF]alse\nrotation_correction: (90|180|270)\n", front[0])
    return 360 - int(asked[1]) if asked else 0  # its own pipeline turns anticlockwise


def parse_lightonocr(answer: str, read_at: Size) -> list[Block]:
    """Parse LightOnOCR's grounding mode, in which `![label](x1,y1,x2,y2)` comes before each block."""
    answer = re.sub(r"\\\$([^$\n]*[\\^_][^$\n]*)\\\$", r"$\1$", answer)  # it may escape the dollars around a formula
    before, *parts = _LAYOUT_MARKER.split(re.sub(r"\A\s*</think>|!\[[a-z_+]*(\](\([\d,\s]*)?)?\Z", "", answer))
    blocks = parse_markdown(before, read_at)
    for label, corners, body in zip(parts[::3], parts[1::3], parts[2::3], strict=True):
        box = box_of([*map(float, corners.split(","))], THOUSANDTHS)
        if label in ("image", "chart"):
            blocks.append(figure_block(box, "" if "<table" in body else body))
        if label == "formula":
            blocks.append(text_block("formula", body, box))
        elif label not in ("image", "chart", "header_image", "footer_image") or "<table" in body:
            parsed = parse_markdown(body, read_at, box)
            blocks += (replace(each, kind=_LAYOUT_KINDS.get(label, each.kind)) for each in parsed)
    return blocks


def parse_qwen(answer: str, read_at: Size, in_pixels: bool) -> list[Block]:
    """Parse Qwen's HTML. Qwen2.5-VL counts `in_pixels` of the page as it was read, and later models in thousandths."""
    if not re.search(r"<html|<body|data-bbox=", answer):
        return parse_markdown(answer, read_at)
    return parse_html(re.sub(r"<[a-z/][^<>]*\Z", "", _unfenced(answer)), read_at if in_pixels else THOUSANDTHS)
