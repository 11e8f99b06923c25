"""The answers of chat models: Qwen's HTML, or ordinary HTML or Markdown, often in a fence between remarks."""

import re

from qvl.media.sizes import Size
from qvl.ocr.blocks import Block
from qvl.ocr.formats.html import parse_html
from qvl.ocr.formats.markdown import THOUSANDTHS, parse_markdown

MAX_PREAMBLE = 400  # characters
# A model's remark speaks of its task. The last two are Chinese for "picture" and "parse".
_TASK = r"html|markdown|transcri|extracted|\b(?:the|this) (?:\w+ )?image\b|\u56fe\u7247|\u89e3\u6790"
_OPENER = r"(?:sure|certainly|of course|here(?: is|'s| are)|below is)\b"
_PREAMBLE = re.compile(rf"\A\s*{_OPENER}(?=.*(?:{_TASK})).*:\n\s*(?:---\n)?", re.IGNORECASE)
_REMARK = re.compile(rf"\s*(?:(?=.*(?:{_TASK}))(?:{_OPENER}.*|.*[:\uff1a])\s*)?", re.IGNORECASE)
_WRAPPED = re.compile(
    rf"(?P<before>[^`<#]{{0,{MAX_PREAMBLE}}}?)^[ \t]*"
    r"(?:```(?:html|markdown|md|(?=\s*<(?:html|!DOCTYPE)))[ \t]*\n(?:(?P<closed>.*)```(?P<after>.*)|(?P<open>.*))"
    r"|(?P<page><(?:html|!DOCTYPE).*?(?:</html>|\Z))(?P<rest>.*))",
    re.IGNORECASE | re.DOTALL | re.MULTILINE,
)
_HTML = re.compile(r"\s*<(?:!DOCTYPE|html|head|body|div|p|h[1-6]|[ou]l|section|article|header|main|style)[\s>]", re.I)


def _unwrapped(answer: str) -> list[str]:
    """Return the parts of an answer that are the page's, without a fence around most of it and without remarks."""
    if (found := _WRAPPED.fullmatch(answer)) and _REMARK.fullmatch(found["before"]):
        body, after = found["closed"] or found["open"] or found["page"] or "", found["after"] or found["rest"] or ""
        if len(re.findall("(?m)^```", body)) % 2:  # it is cut off, and its last fence closes one of the page's own
            return [f"{body}```{after}"]
        if len(body) > len(after):  # a page about HTML has more text after its listing
            return [body] if re.search("html|markdown", after, re.IGNORECASE) else [body, after]
    return [_PREAMBLE.sub("", answer)]


def parse_chat(answer: str, read_at: Size, in_pixels: bool = False) -> list[Block]:
    """Qwen2.5-VL counts its boxes `in_pixels` of the page as it was read, and later models in thousandths."""
    blocks: list[Block] = []
    for part in _unwrapped(answer):
        has_boxes = "data-bbox=" in part
        is_page = _HTML.match(part) and (re.search("<html|<body", part, re.I) or not re.search(r"(?m)^(#+ |\|)", part))
        if has_boxes or is_page:
            whole_tags = re.sub(r"<([a-z/][^<>\n]*)?\s*\Z", "", part)
            blocks += parse_html(whole_tags, read_at if in_pixels else THOUSANDTHS, is_ordinary=not has_boxes)
        else:
            blocks += parse_markdown(part, read_at)
    return blocks
