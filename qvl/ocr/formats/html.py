"""HTML: the tables that most readers write, Qwen's format, whose elements have a `data-bbox`, and ordinary pages."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from bs4 import BeautifulSoup, Tag
from bs4.element import PreformattedString

from qvl.media.boxes import Box
from qvl.ocr.blocks import Block, Kind, box_of, figure_block, item_block, table_block, text_block
from qvl.ocr.cells import MAX_SPAN, Cell
from qvl.ocr.escaping import in_dollars

_FIGURES = {"img", "image", "chart", "music", "chemical"}  # as tags or classes
_HEADINGS = [f"h{level}" for level in range(1, 7)]
_KINDS: dict[str, Kind] = {
    "formula": "formula",
    "pre": "code",
    "code": "code",
    "header": "header",
    "footer": "footer",
    "footnote": "footnote",
    "caption": "caption",
    "figcaption": "caption",
    "title": "heading",
    **dict.fromkeys(_HEADINGS, "heading"),
}
_BLOCKS = "html|body|div|p|ol|ul|li|table|img|pre|hr|address|header|footer|section|figure|figcaption|h[1-6]"
_INLINE = "tr|td|th|thead|tbody|tfoot|caption|br|sup|sub|span|b|i|u|em|strong|a|code"
# These are tags only in an ordinary page. In a reader's own format they are the text of a manual, such as <input>.
_OTHER_BLOCKS = "main|nav|article|aside|blockquote|dl|dt|dd|form|fieldset|legend|details|summary|center"
_CONTROLS = "button|label|select|option|textarea|input"
_UNSHOWN = "title|style|script|meta|link|svg|template"
_OTHER_INLINE = "head|small|big|font|mark|time|abbr|cite|q|s|del|ins|kbd|var|tt|col|colgroup|iframe|video|source|canvas"
_ATTRIBUTES = r"(?:\s+(?:[\w:-]+=|(?:border|nowrap|reversed|disabled|checked|selected|required)\b)[^<>]*|\s*/)?"
_CONTAINER = re.compile(f"^(?:{_BLOCKS}|{_OTHER_BLOCKS})$")
_OWN_MARKER = re.compile(r"\s*(\(?(\d{1,9}|[a-zA-Z]|[ivx]+)[.)]|\d+(\.\d+)+\.?)\s")
_ANY = re.IGNORECASE | re.DOTALL
_ROMAN_UNITS = ("", "i", "ii", "iii", "iv", "v", "vi", "vii", "viii", "ix")


class _Place(NamedTuple):
    """What an element inherits."""

    scale: Sequence[float]  # the page's size in the units of `data-bbox`
    box: Box | None
    has_classes: bool  # whether they are the reader's labels. In an ordinary page a header is part of the text.
    level: int = 0  # the number of lists around it


def _number(element: Tag, name: str, default: int) -> int:
    value = str(element.get(name, "")).strip()
    return int(value) if value.isdecimal() and len(value) < 9 else default


def _cells(table: Tag) -> list[Cell]:
    cells = []
    busy_until: dict[int, int] = {}  # for each column, the first row that no cell from above reaches into
    has_headings = bool(table.th)
    for row, line in enumerate(each for each in table.find_all("tr") if each.find_parent(["table", "tr"]) is table):
        column = 0
        for cell in line.find_all(["td", "th"], recursive=False):
            while busy_until.get(column, 0) > row:
                column += 1
            rows, columns = (min(max(_number(cell, each, 1), 1), MAX_SPAN) for each in ("rowspan", "colspan"))
            columns = min(columns, max(MAX_SPAN - column, 1))
            is_heading = cell.name == "th" if has_headings else not row
            cells.append(Cell(cell.get_text(), row, column, rows, columns, is_heading))
            busy_until |= dict.fromkeys(range(column, column + columns), row + rows)
            column += columns
    return cells


def _table_blocks(table: Tag, box: Box | None) -> Iterator[Block]:
    """Yield a table after its caption. If it has text outside its cells, it is no table."""
    yield from (text_block("caption", each.extract().get_text()) for each in table.find_all("caption", recursive=False))
    block = table_block(_cells(table), box)
    is_whole = len("".join(block.text.split())) == len("".join(table.get_text().split()))
    yield block if is_whole else text_block("text", table.get_text(), box)


def _marker(number: int, style: object) -> str:
    """Return what a viewer shows before an item of `<ol type=style>`."""
    if style in ("a", "A") and 0 < number <= 26:
        return f"{chr(ord(str(style)) + number - 1)}. "
    if style in ("i", "I") and 0 < number < 40:
        roman = "x" * (number // 10) + _ROMAN_UNITS[number % 10]
        return f"{roman.upper() if style == 'I' else roman}. "
    return f"{number}. "


def _runs(element: Tag) -> Iterator[Tag | str]:
    """Yield the children that are blocks, and the text between them."""
    loose = ""
    for child in element.children:
        if isinstance(child, Tag) and (_CONTAINER.match(child.name) or child.find(_CONTAINER)):
            yield from (loose, child)
            loose = ""
        elif not isinstance(child, PreformattedString):
            loose += child.get_text()
    yield loose


def _children_blocks(element: Tag, place: _Place) -> Iterator[Block]:
    number = _number(element, "start", 1) - 1
    place = place._replace(level=place.level + (element.name in ("ol", "ul")))
    for child in _runs(element):
        if isinstance(child, str):
            yield from [text_block("text", child, place.box)] if child.strip() else []
            continue
        blocks = [*_blocks_in(child, place)]
        if child.name == "li":
            number = _number(child, "value", number + 1)
            first = next((at for at, each in enumerate(blocks) if each.kind != "figure"), None)
            if first is not None and blocks[first].kind == "text":
                text = blocks[first].text
                is_counted = element.name == "ol" and not _OWN_MARKER.match(text)
                marker = _marker(number, element.get("type")) if is_counted else ""
                blocks[first] = item_block(marker + text, blocks[first].box, max(place.level, 1))
        yield from blocks


def _blocks_in(element: Tag, place: _Place) -> Iterator[Block]:
    """Yield an element's blocks. It has the box of its parent, unless it states its own."""
    corners = [*map(float, re.findall(r"\d+(?:\.\d+)?", str(element.get("data-bbox", ""))))]
    place = place._replace(box=(box := box_of(corners, place.scale) or place.box))
    names = [element.name, *re.findall("[a-z0-9]+", " ".join(element.get_attribute_list("class")))]
    if not place.has_classes:
        names = [] if element.name in ("header", "footer") else [element.name]
    kind: Kind = next((_KINDS[name] for name in names if name in _KINDS), "text")
    if element.name == "table":
        yield from _table_blocks(element, box)
    elif kind != "formula" and _FIGURES.intersection(names):
        # The class "image ocr" holds the picture's print, and "image caption" the model's description of it.
        has_print = "ocr" in names or element.table
        yield figure_block(box, "" if has_print else element.get_text())
        yield from (each for each in _children_blocks(element, place) if has_print and each.kind != "figure")
    elif kind == "text":
        yield from _children_blocks(element, place)
    else:
        level = int(element.name[1]) if element.name in _HEADINGS else 1
        yield text_block(kind, element.get_text(), box, "#" * level + " " if kind == "heading" else "")


def soup_of(html: str) -> BeautifulSoup:
    """Parse HTML so that its text keeps apart what a viewer does: two lines, or 10 and its exponent."""
    soup = BeautifulSoup(f"<body>{html}", "lxml")  # which closes the <td>, <li> and <p> that HTML may leave open
    for each in soup.find_all(re.compile(f"^(?:{_UNSHOWN})$")):
        each.extract()
    for each in soup.find_all("input"):
        each.replace_with(
            f" {each.get('value', '') if each.get('type') not in ('checkbox', 'radio', 'hidden') else ''} "
        )
    for each in soup.find_all("br"):
        each.replace_with("\n")
    for each in soup.find_all(["sup", "sub"]):
        each.replace_with(f"${'^' if each.name == 'sup' else '_'}{{{each.get_text()}}}$")
    for each in soup.find_all([_CONTAINER, re.compile(f"^(?:td|th|{_CONTROLS})$")]):
        each.insert(0, " ")
        each.append(" ")
    return soup


def parse_html(answer: str, scale: Sequence[float], box: Box | None = None, is_ordinary: bool = False) -> list[Block]:
    """Return the blocks of some HTML. `scale` is the page's size in the units of its `data-bbox`."""
    others = [_OTHER_BLOCKS, _CONTROLS, _UNSHOWN, _OTHER_INLINE] if is_ordinary else []
    tags = "|".join([_BLOCKS, _INLINE, *others])
    answer = re.sub(
        r"\A\s*(<!DOCTYPE[^<>]*>\s*)?(<html[^<>]*>\s*)?<head>.*?(</head>|(?=<body)|\Z)", "", answer, flags=_ANY
    )
    answer = re.sub(rf"</?(?:html|body){_ATTRIBUTES}>|<!DOCTYPE[^<>]*>", "", answer, flags=_ANY)
    # Models write a page's "<" as it is, and the parser would drop what follows as an unknown tag.
    answer = re.sub(rf"<(?!/?(?:{tags}){_ATTRIBUTES}>|!--.*?-->)", "&lt;", answer, flags=_ANY)
    return [*_blocks_in(soup_of(in_dollars(answer)), _Place(scale, box, not is_ordinary))]
