"""DocTags, which Granite-Docling writes.

`docling-core`'s parser is not used: it drops or moves nested lists, unclosed elements, and text such as <a@b.org>.
"""

import re
from dataclasses import dataclass

from qvl.media.boxes import Box
from qvl.media.sizes import Size
from qvl.ocr.blocks import MAX_LEVEL, Block, Kind, box_of, figure_block, item_block, table_block, text_block
from qvl.ocr.formats.markdown import parse_markdown
from qvl.ocr.formats.otsl import CELL_TAG, otsl_cells

GRID = 500  # locations count this many steps across a page
_KINDS: dict[str, Kind] = {
    "page_header": "header",
    "page_footer": "footer",
    "formula": "formula",
    "code": "code",
    "caption": "caption",
    "footnote": "footnote",
}
_CHECKBOXES = {"checkbox_selected": "[x] ", "checkbox_unselected": "[ ] "}
_LISTS = ("ordered_list", "unordered_list")
_FIGURES = ("picture", "chart")
_GROUPS = ("doctag", "otsl", "inline", "key_value_region", "form", *_LISTS, *_FIGURES)  # these hold other elements
_NAMES = {"text", "paragraph", "title", "list_item", "reference", "smiles", *_KINDS, *_CHECKBOXES, *_GROUPS}
_SURE_NAMES = re.compile(r"doctag|otsl|page_break|(un)?ordered_list|(loc|key|value|link|page|section_header_level)_\d+")
_TAG = re.compile(r"<(?P<end>/?)(?P<name>[a-z][a-z_0-9]*)>(?P<place>(?:<loc_\d{1,9}>)*)")
# The model has learnt to write these for a sign that it cannot name, from PDFs whose fonts did not.
_UNNAMED_GLYPH = r"(?:GLYPH|glyph)(?:<|&lt;)(?:\d+|c=\d+,font=[^<>\s&]*)(?:>|&gt;)"
_END = r"<\|\w+\|>|<end_of_utterance>"
_CLASS = re.compile(rf"(<(?:picture|chart)>(?:<loc_\d+>)+)(?:(?!{CELL_TAG}|<otsl>|<smiles>)<[a-z_]+>(?!<loc_))+")
_LANGUAGE = re.compile(r"(<code>(?:<loc_\d+>)*)<_[^<>]+_>")


@dataclass
class _Element:
    """An element that is open."""

    name: str
    box: Box | None
    start: int  # the number of blocks before it
    text: str = ""  # since its last tag
    items: int = 0  # that a list has had


def _box_at(place: str) -> Box | None:
    """Return the box of four locations. It is at least one step wide and high."""
    numbers = [min(int(each), GRID - 1) for each in re.findall(r"\d+", place)]
    if len(numbers) < 4:
        return None
    (left, right), (top, bottom) = sorted(numbers[0:4:2]), sorted(numbers[1:4:2])
    return box_of((left, top, max(right, left + 1), max(bottom, top + 1)), (GRID, GRID))


def _is_text(tag: re.Match[str], element: _Element) -> bool:
    """Return whether something that looks like a tag is the page's own, as in a manual of XML."""
    name = tag["name"]
    if tag["place"] or _SURE_NAMES.fullmatch(name) or (tag["end"] and name == element.name):
        return False
    is_in_text = element.name not in _GROUPS or (bool(element.text.strip()) and name != "caption")
    return name not in _NAMES or (f"<{name}>" in element.text if tag["end"] else is_in_text)


def _block_of(opened: list[_Element]) -> Block:
    """Return the block for the text of the innermost element."""
    name, text, box = opened[-1].name, opened[-1].text, opened[-1].box
    if name == "otsl" or (name in _GROUPS and re.search(CELL_TAG, text)):
        return table_block(otsl_cells(text), box)
    if name == "list_item":
        lists = [each for each in opened if each.name in _LISTS] or opened[:1]
        lists[-1].items += 1
        return item_block(text, box, len(lists), f"{lists[-1].items}. " if lists[-1].name == "ordered_list" else "- ")
    if heading := re.fullmatch(r"title|section_header(?:_level_(\d))?", name):
        level = 1 if name == "title" else int(heading[1] or 1) + 1
        return text_block("heading", text, box, "#" * min(level, MAX_LEVEL) + " ")
    return text_block(_KINDS.get(name, "text"), _CHECKBOXES.get(name, "") + text, box)


def _flush(opened: list[_Element], blocks: list[Block]) -> None:
    """Add the innermost element's text to the blocks. A caption is written last, even if it stands above."""
    element, parent = opened[-1], opened[max(len(opened) - 2, 0)]
    if element.text.strip():
        is_caption = element.name == "caption" and parent.name in ("otsl", *_FIGURES)
        is_below = element.box and parent.box and element.box[1] > parent.box[1]
        blocks.insert(parent.start if is_caption and not is_below else len(blocks), _block_of(opened))
    elif element.name == "otsl" and element.start == len(blocks):
        blocks.append(_block_of(opened))  # an empty table is read again
    element.text = ""


def opening_of_text(box: Box) -> str:
    return "<doctag><text>" + "".join(f"<loc_{min(round(each * GRID), GRID - 1)}>" for each in box)


def parse_doctags(answer: str, read_at: Size) -> list[Block]:
    answer = re.sub(_END, "", answer)
    if not re.search(r"<doctag>|<loc_\d+>", answer):
        return parse_markdown(answer, read_at)
    answer = _LANGUAGE.sub(r"\1", _CLASS.sub(r"\1", re.sub(rf"{_UNNAMED_GLYPH}|<[\w/]*\Z", "", answer)))
    blocks: list[Block] = []
    opened = [_Element("doctag", None, 0)]
    done = 0
    for tag in _TAG.finditer(answer):
        opened[-1].text += answer[done : tag.start()]
        done = tag.start()
        if _is_text(tag, opened[-1]):
            continue
        done, name = tag.end(), tag["name"]
        _flush(opened, blocks)
        names = [each.name for each in opened]
        if tag["end"] and name in names[1:]:
            del opened[len(names) - 1 - names[::-1].index(name) :]
            continue
        if names[-1] not in _GROUPS:  # its text ends here, whether or not the model has closed it
            opened.pop()
        if not tag["end"]:
            box = _box_at(tag["place"]) or (None if name == "caption" else opened[-1].box)
            opened.append(_Element(name, box, len(blocks)))
            blocks += [figure_block(box)] * (name in _FIGURES)
    opened[-1].text += answer[done:]
    _flush(opened, blocks)
    return blocks
