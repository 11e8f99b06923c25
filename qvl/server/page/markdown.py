"""Renders an answer's Markdown as HTML that runs no script and fetches nothing."""

import re

from markdown_it import MarkdownIt
from markdown_it.token import Token

# The rules that are off would hide a part of the answer: `escape` the backslashes of LaTeX and of Windows' paths, and
# `reference` a line such as "[1]: page 4". Without `image`, a picture is only a link.
_RENDERER = MarkdownIt("js-default", {"html": False, "breaks": True}).disable(["escape", "reference", "image"])
_CELL_BORDER = re.compile(r"(?<!\\)\|")


def _drops_cells(tokens: list[Token], lines: list[str]) -> bool:
    """Return whether a table's row has more cells than its header, since Markdown leaves those out."""
    columns = 0
    for token in tokens:
        if token.type == "table_open":
            columns = 0
        elif token.type == "th_open":
            columns += 1
        elif token.type == "tr_open" and token.map and columns:
            row = lines[token.map[0]].lstrip("> \t").removeprefix("|")
            if "".join(_CELL_BORDER.split(row)[columns:]).strip():
                return True
    return False


def html_of(text: str) -> str:
    tokens = _RENDERER.parse(text)
    if _drops_cells(tokens, re.split(r"\r\n?|\n", text)):
        tokens = [Token("code_block", "code", 0, content=text)]
    for token in (each for block in tokens for each in (block, *(block.children or ()))):
        if token.type == "link_open":
            token.attrs |= {"target": "_blank", "rel": "noopener noreferrer"}
        elif token.type == "list_item_open" and token.info:  # or a browser would number the items anew
            token.attrs["value"] = token.info
        elif style := token.attrs.pop("style", None):  # the page's security policy allows no inline style
            token.attrs["class"] = str(style).removeprefix("text-align:")
    return str(_RENDERER.renderer.render(tokens, _RENDERER.options, {}))
