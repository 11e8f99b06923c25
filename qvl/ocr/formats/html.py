"""HTML: the tables that most readers write, and the whole pages of Qwen's format, whose elements have a `data-bbox`."""

import re
from collections.abc import Iterator, Sequence

from bs4 import BeautifulSoup, Tag
from bs4.element import PreformattedString

from qvl.ocr.blocks import MAX_SPAN, Block, Box, Cell, Kind, box_of, figure_block, table_block, text_block

_FIGURES = {"img", "image", "chart", "music", "chemical"}  # as tags or classes
_KINDS: dict[str, Kind] = {
    "formula": "formula",
    "pre": "code",
    "code": "code",
    "header": "header",
    "footer": "footer",
    "footnote": "footnote",
    "caption": "caption",
    "title": "heading",
    **{f"h{level}": "heading" for level in range(1, 7)},
}
_CONTAINERS = ["html", "body", "div", "p", "ol", "ul", "li", "table", "img", "pre", *(f"h{n}" for n in range(1, 7))]
_KNOWN = (
    *_CONTAINERS,
    "head",
    "tr",
    "td",
    "th",
    "thead",
    "tbody",
    "tfoot",
    "caption",
    "br",
    "hr",
    "sup",
    "sub",
    "span",
)
_TYPE = ("b", "i", "u", "em", "strong", "a", "code", "address", "header", "footer", "section", "figure", "figcaption")
_OTHER_LESS_THAN = re.compile(rf"<(?!/?(?:{'|'.join(_KNOWN + _TYPE)})(?:\s+[\w-]+=[^<>]*)?\s*/?>|!--|!DOCTYPE)", re.I)


def _span(cell: Tag, name: str) -> int:
    value = str(cell.get(name, ""))
    return min(max(int(value), 1), MAX_SPAN) if value.isdecimal() and len(value) < 9 else 1


def _cells(table: Tag) -> list[Cell]:
    cells = []
    busy_until: dict[int, int] = {}  # for each column, the first row that no cell from above reaches into
    for row, line in enumerate(each for each in table.find_all("tr") if each.find_parent("table") is table):
        column = 0
        for cell in line.find_all(["td", "th"], recursive=False):
            while busy_until.get(column, 0) > row:
                column += 1
            rows, columns = _span(cell, "rowspan"), _span(cell, "colspan")
            cells.append(Cell(cell.get_text(), row, column, rows, columns, cell.name == "th"))
            busy_until |= dict.fromkeys(range(column, column + columns), row + rows)
            column += columns
    return cells


def cells_of(block: Block) -> list[Cell]:
    """Return the cells of a table's block."""
    if block.markdown.startswith("<table>") and (table := BeautifulSoup(block.markdown, "html.parser").table):
        return _cells(table)
    rows = (line.split("\t") for line in block.text.split("\n"))
    return [
        Cell(text, row, column, is_heading=not row) for row, own in enumerate(rows) for column, text in enumerate(own)
    ]


def _blocks_in(element: Tag, box: Box | None, scale: Sequence[float], prefix: str = "") -> Iterator[Block]:
    """Yield an element's blocks. It has the `box` of its parent, unless it states its own."""
    box = box_of([*map(float, re.findall(r"\d+(?:\.\d+)?", str(element.get("data-bbox", ""))))], scale) or box
    names = [element.name, *re.findall("[a-z0-9]+", " ".join(element.get_attribute_list("class")))]
    kind = next((_KINDS[name] for name in names if name in _KINDS), "list" if prefix else "text")
    if element.name == "table":
        yield from (text_block("caption", each.get_text()) for each in element.find_all("caption"))
        yield table_block(_cells(element), box)
    elif kind not in ("formula", "caption") and _FIGURES.intersection(names):
        yield figure_block(box, "" if element.table else element.get_text())
        yield from _blocks_in(element.table, box, scale) if element.table else ()
    elif "image" in names:  # the class "image caption" holds the model's description of a picture
        yield figure_block(box, element.get_text())
    elif kind not in ("text", "list") or not element.find(_CONTAINERS):
        level = int(element.name[1]) if re.fullmatch("h[1-6]", element.name) else 1
        yield text_block(kind, element.get_text(), box, "#" * level + " " if kind == "heading" else prefix)
    else:
        number = 0
        loose = ""  # text between the child elements
        for child in [*element.children, None]:
            is_block = isinstance(child, Tag) and (child.name in _CONTAINERS or child.find(_CONTAINERS))
            if child is not None and not is_block:
                loose += "" if isinstance(child, PreformattedString) else child.get_text()
                continue
            if loose.strip():
                yield text_block(kind, loose, box, prefix)
            loose = ""
            if isinstance(child, Tag):
                number += child.name == "li"
                marker = f"{number}. " if element.name == "ol" else "- "
                is_numbered = re.match(r"\s*\d{1,9}[.)] ", child.get_text())
                yield from _blocks_in(child, box, scale, marker if child.name == "li" and not is_numbered else "")


def soup_of(html: str) -> BeautifulSoup:
    """Parse HTML so that its text keeps apart what a viewer does: two lines, or 10 and its exponent."""
    soup = BeautifulSoup(html, "html.parser")
    for each in soup.find_all("br"):
        each.replace_with("\n")
    for each in soup.find_all(["sup", "sub"]):
        each.replace_with(f"${'^' if each.name == 'sup' else '_'}{{{each.get_text()}}}$")
    for each in soup.find_all(["p", "div", "li", "td", "th"]):
        each.insert(0, " ")
        each.append(" ")
    return soup


def parse_html(answer: str, scale: Sequence[float], box: Box | None = None) -> list[Block]:
    """Return the blocks of some HTML. `scale` is the page's size in the units of its `data-bbox`."""
    # Models write a page's "<" as it is, and the parser would drop what follows as an unknown tag.
    return [*_blocks_in(soup_of(f"<body>{_OTHER_LESS_THAN.sub('&lt;', answer)}</body>"), box, scale)]
