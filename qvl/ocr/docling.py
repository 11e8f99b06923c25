"""A document as Docling's JSON, which its chunkers and loaders take. Boxes are in the pages' own coordinates."""

import mimetypes
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from docling_core.types import doc as docling

from qvl.ocr.blocks import FURNITURE, Block, Part
from qvl.ocr.cells import count_header_rows, shape_of
from qvl.ocr.pages import Page
from qvl.ocr.texts import sections_of

_LABELS = {"header": "page_header", "footer": "page_footer"}


def _provenance(parts: Sequence[Part], text: str, pages: Sequence[Page]) -> list[docling.ProvenanceItem]:
    """Return where a block's parts stand. One without a box has its whole page."""
    return [
        docling.ProvenanceItem(
            page_no=number,
            bbox=docling.BoundingBox.from_tuple(
                box or (0, 0, *(pages[number - 1].size or (0, 0))), docling.CoordOrigin.TOPLEFT
            ),
            charspan=(0, len(text)),
        )
        for number, box in parts
    ]


def _table_data(table: Block) -> docling.TableData:
    (height, width), header_rows = shape_of(table.cells), count_header_rows(table.cells)
    cells = [
        docling.TableCell(
            text=each.text,
            start_row_offset_idx=each.row,
            end_row_offset_idx=min(each.row + each.rows, height),
            row_span=min(each.rows, height - each.row),
            start_col_offset_idx=each.column,
            end_col_offset_idx=min(each.column + each.columns, width),
            col_span=min(each.columns, width - each.column),
            column_header=each.row < header_rows,
        )
        for each in table.cells
    ]
    return docling.TableData(table_cells=cells, num_rows=height, num_cols=width)


def _add_item(document: docling.DoclingDocument, block: Block, above: list[Any]) -> Any:
    """Add an item of a list. `above` has the last item at each depth, and is brought up to date."""
    level = min(block.level or 1, len(above) + 1)
    if level > len(above):
        group = document.add_list_group(parent=above[-1] if above else None)
    else:
        group = above[level - 1].parent.resolve(document)
    marker = block.markdown.split()[0]
    is_numbered = marker[0].isdigit()
    text = block.text.removeprefix(marker).lstrip() if is_numbered else block.text
    above[level - 1 :] = [document.add_list_item(text, is_numbered, marker if is_numbered else "", parent=group)]
    return above[-1]


def _add(document: docling.DoclingDocument, block: Block, above: list[Any]) -> Any:
    if block.kind == "list":
        return _add_item(document, block, above)
    above.clear()
    if block.kind == "table":
        return document.add_table(_table_data(block))
    if block.kind == "figure":
        return document.add_picture()
    if block.kind == "heading":
        level = block.level or 1
        return document.add_heading(block.text, level=level - 1) if level > 1 else document.add_title(block.text)
    return document.add_text(docling.DocItemLabel("text" if block.kind in FURNITURE else block.kind), block.text)


def docling_json(source: str, fingerprint: str, pages: Sequence[Page]) -> str:
    """Return the JSON of a `DoclingDocument`. What is wrong with a page is a text at its end, as in Markdown."""
    path = Path(source.encode("utf-8", "replace").decode())
    kind = mimetypes.types_map.get(path.suffix.lower(), "application/octet-stream")
    origin = docling.DocumentOrigin(mimetype=kind, binary_hash=fingerprint, filename=path.name)  # type: ignore[arg-type]
    document = docling.DoclingDocument(name=path.stem, origin=origin)
    above: list[Any] = []
    for section in sections_of(pages):
        for block in section.blocks:
            _add(document, block, above).prov = _provenance(block.parts, block.text, pages)
        for label, note in section.notes:
            _add(document, Block("text", f"[{label} {note}]", ""), above)
    for page in pages:
        if page.size:
            document.add_page(page.number, docling.Size(width=page.size[0], height=page.size[1]))
        for block in (each for each in page.blocks if each.kind in FURNITURE):
            label = docling.DocItemLabel(_LABELS[block.kind])
            [place] = _provenance([Part(page.number, block.box)], block.text, pages)
            document.add_text(label, block.text, prov=place, content_layer=docling.ContentLayer.FURNITURE)
    return document.model_dump_json(indent=1, by_alias=True, exclude_none=True)
