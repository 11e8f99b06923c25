"""DocTags, which Granite-Docling writes. `docling-core` parses them."""

import functools
import itertools
import re
from collections.abc import Iterator
from typing import Any

from PIL import Image

from qvl.media.boxes import Box
from qvl.media.sizes import Size
from qvl.ocr.blocks import Block, Cell, Kind, box_of, figure_block, table_block, text_block
from qvl.ocr.formats.markdown import parse_markdown

GRID = 500  # locations count this many steps across a page
_KINDS: dict[str, Kind] = {
    "title": "heading",
    "section_header": "heading",
    "list_item": "list",
    "page_header": "header",
    "page_footer": "footer",
    "formula": "formula",
    "code": "code",
    "caption": "caption",
    "footnote": "footnote",
}
_CHECKBOXES = {"checkbox_selected": "[x] ", "checkbox_unselected": "[ ] "}
_LOCATION = re.compile(r"<loc_(\d{1,9})>" * 4)
# The model has learnt to write these for a sign that it cannot name, from PDFs whose fonts did not.
_UNNAMED_GLYPH = re.compile(r"(?:GLYPH|glyph)(?:<|&lt;)(?:\d+|c=\d+,font=[^<>\s&]*)(?:>|&gt;)")
_TAG = re.compile(r"</?[a-z][a-z_0-9]*>|<_[^<>]+_>")
# docling-core deletes all that looks like a tag, such as <name@example.org>. This stands in for the page's own "<".
_LESS_THAN = "\ufdd0"


@functools.cache
def _known_tags() -> frozenset[str]:
    from docling_core.types.doc.tokens import DocumentToken

    return frozenset(each.strip("</>") for each in DocumentToken.get_special_tokens())


def _with_text_protected(answer: str) -> str:
    """Replace each "<" that opens no tag. Tags that docling-core lacks have a box, or give a picture's class."""
    own = re.findall(r"<(\w+)><loc_", answer) + re.findall(r"<(?:picture|chart)>(?:<loc_\d+>)+<(\w+)>", answer)
    tags = _known_tags().union(own)

    def protected(found: re.Match[str]) -> str:
        name = found[0].strip("</>")
        return found[0] if name in tags or re.fullmatch(r"_.+_|[a-z]+_\d+", name) else _LESS_THAN + found[0][1:]

    return re.sub(f"{_TAG.pattern}|<", protected, answer)


def _well_formed(answer: str) -> str:
    """Return DocTags from which docling-core loses nothing: with ordered corners, and the last element closed."""

    def ordered(found: re.Match[str]) -> str:
        (left, right), (top, bottom) = (sorted(min(int(v), GRID - 1) for v in found.groups()[at::2]) for at in (0, 1))
        return "".join(f"<loc_{each}>" for each in (left, top, max(right, left + 1), max(bottom, top + 1)))

    answer = re.sub(r"<\|\w+\|>|<end_of_utterance>|<[\w/]*\Z", "", answer)
    answer = _UNNAMED_GLYPH.sub("", answer)
    answer = _with_text_protected(_LOCATION.sub(ordered, answer))
    for tag in dict.fromkeys(reversed(re.findall(r"<(\w+_list|\w+(?=><loc_))>", answer))):
        if not tag.startswith("loc_") and answer.rfind(f"<{tag}>") > answer.rfind(f"</{tag}>"):
            answer += f"</{tag}>"
    return answer


def _restored(text: str) -> str:
    return text.replace(_LESS_THAN, "<")


def _cells(table: Any) -> list[Cell]:
    return [
        Cell(
            _restored(each.text),
            each.start_row_offset_idx,
            each.start_col_offset_idx,
            each.row_span,
            each.col_span,
            is_heading=not each.start_row_offset_idx,  # docling-core does not keep which cells are headings
        )
        for each in table.table_cells
    ]


def _blocks_of(item: Any) -> Iterator[Block]:
    """Yield the blocks of one item of a `DoclingDocument`."""
    box = box_of([getattr(item.prov[0].bbox, side) for side in "ltrb"], (GRID, GRID)) if item.prov else None
    label = item.label.value
    if label in ("picture", "chart"):
        yield figure_block(box)
        if item.meta and item.meta.tabular_chart:
            values = table_block(_cells(item.meta.tabular_chart.chart_data), box)
            yield from [values] if values.text else []  # a chart need not have its values written out
    elif hasattr(item, "data"):
        yield table_block(_cells(item.data), box)
    elif hasattr(item, "graph"):
        yield text_block("text", _restored(" ".join(cell.text for cell in item.graph.cells)), box)
    elif label == "list_item":
        text = re.sub(r"^[\u2022\u00b7\u25aa\u25cf\u25e6*]\s*|^- (?![\d$\u20ac\u00a3])", "", _restored(item.text))
        is_numbered = re.match(r"\d{1,9}[.)] ", text)  # the page's own number stands
        yield text_block("list", text, box, "" if is_numbered else f"{item.marker or '-'} ")
    else:
        hashes = "#" * min(getattr(item, "level", 0) + 1, 6) + " " if _KINDS.get(label) == "heading" else ""
        yield text_block(_KINDS.get(label, "text"), _CHECKBOXES.get(label, "") + _restored(item.text), box, hashes)


def opening_of_text(box: Box) -> str:
    return "<doctag><text>" + "".join(f"<loc_{min(round(each * GRID), GRID - 1)}>" for each in box)


def parse_doctags(answer: str, read_at: Size) -> list[Block]:
    from docling_core.types.doc import ContentLayer, DoclingDocument, DocTagsDocument

    if not re.search(r"<doctag>|<loc_\d+>", answer):
        return parse_markdown(re.sub(r"<\|\w+\|>|<end_of_utterance>", "", answer), read_at)
    doctags = _well_formed(answer)
    # Without a picture of the page, docling-core would drop the boxes of a list's items.
    tagged = DocTagsDocument.from_doctags_and_image_pairs([doctags], [Image.new("1", (GRID, GRID))])
    items = DoclingDocument.load_from_doctags(tagged).iterate_items(included_content_layers=set(ContentLayer))
    blocks = [block for item, _ in items for block in _blocks_of(item)]
    for at, (caption, item) in enumerate(itertools.pairwise(blocks.copy())):  # it puts every caption first
        is_below = caption.box and item.box and caption.box[1] > item.box[1]
        if caption.kind == "caption" and item.kind in ("figure", "table") and is_below:
            blocks[at : at + 2] = item, caption
    # It drops text under tags that it does not know, or does not expect where they are. That goes at the end.
    kept = re.sub(r"\W", "", "".join(block.text for block in blocks))
    runs = dict.fromkeys(_restored(each) for each in _TAG.split(doctags))
    return blocks + [text_block("text", run) for run in runs if re.sub(r"\W", "", run) not in kept]
