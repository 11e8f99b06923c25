"""The presets: how each kind of model is asked to read a page. docs/ocr.md names the source of each."""

import functools
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from qvl.engine.engine import Engine
from qvl.errors import QvlError
from qvl.media.boxes import Box
from qvl.media.sizes import Size
from qvl.models.families.qwen3_vl import QWEN3_VL
from qvl.models.families.qwen25_vl import QWEN25_VL
from qvl.models.families.qwen35 import QWEN35
from qvl.models.vision.projector import Family
from qvl.ocr.blocks import Block, Kind
from qvl.ocr.formats.chat import parse_chat
from qvl.ocr.formats.doctags import opening_of_text, parse_doctags
from qvl.ocr.formats.lightonocr import parse_lightonocr
from qvl.ocr.formats.markdown import parse_markdown
from qvl.ocr.formats.mineru import Area, mineru_areas, parse_mineru
from qvl.ocr.formats.olmocr import olmocr_rotation, parse_olmocr

# No penalty, whatever the model's file advises: a page repeats its words, and a table its numbers.
_PLAIN = {"top_k": 0, "top_p": 1.0, "min_p": 0.0, "repeat_penalty": 1.0, "presence_penalty": 0.0}
_GREEDY = _PLAIN | {"temperature": 0.0, "max_tokens": 8192, "thinking": False}
_DATA_BBOX = r'data-bbox="[\d ]+"'


class Layout(NamedTuple):
    """How a reader works whose prompt asks for a page's areas, each of which it then reads alone."""

    size: Size  # to which a page is stretched
    areas: Callable[[str], list[Area]]
    questions: Mapping[Kind, tuple[str, Mapping[str, Any]]]  # with their settings; that for "text" is the default


@dataclass(frozen=True)
class Reader:
    """A preset: a model's prompt, resolution, sampling and output format, and the signs by which it is chosen."""

    prompt: str  # the picture goes first, or at `<__media__>`
    settings: Mapping[str, Any]
    parse: Callable[[str, Size], list[Block]]
    system: str | None = None
    box_pattern: str = ""  # how it writes a block's box
    longest_side: int | None = None  # pixels at which a PDF's page is drawn, and to which a larger picture is shrunk
    tokens: tuple[int, int] | None = None  # the least and the most for a page
    tile: tuple[int, int] | None = None  # the side and the tokens of a tile, if it enlarges any picture to many
    paragraph: Callable[[Box], str] | None = None  # begins an answer with a text block, which a line's end closes
    rotation_asked: Callable[[str], int] = lambda answer: 0  # the degrees clockwise that an answer asks to turn by
    layout: Layout | None = None
    # It is chosen by a token in the vocabulary, whole words in one of the model's names, or the projector's family.
    token: str | None = None
    name_pattern: str | None = None
    families: tuple[Family, ...] = ()


READERS = {
    "docling": Reader(
        "Convert this page to docling.",
        _GREEDY | {"show_special": True},
        parse_doctags,
        box_pattern=r"(?:<loc_\d+>){4}",
        tile=(512, 64),
        paragraph=opening_of_text,
        token="<doctag>",
    ),
    "olmocr": Reader(
        "Attached is one page of a document that you must process. Just return the plain text representation of this "
        "document as if you were reading it naturally. Convert equations to LateX and tables to HTML.\n"
        "If there are any figures or charts, label them with the following markdown syntax ![Alt text describing the "
        "contents of the figure](page_startx_starty_width_height.png)\n"
        "Return your output as markdown, with a front matter section on top specifying values for the "
        "primary_language, is_rotation_valid, rotation_correction, is_table, and is_diagram parameters.<__media__>",
        _GREEDY | {"temperature": 0.1, "max_tokens": 8000},
        parse_olmocr,
        longest_side=1288,
        rotation_asked=olmocr_rotation,
        name_pattern="olm[ _-]?ocr",
    ),
    "lightonocr": Reader(
        "grounding",
        _GREEDY | {"temperature": 0.1, "max_tokens": 12288},
        parse_lightonocr,
        box_pattern=r"\]\(\d+,\d+,\d+,\d+\)",
        longest_side=2048,
        name_pattern="light[ _-]?on[ _-]?ocr",
    ),
    "ovisocr": Reader(
        "Extract all readable content from the image in natural human reading order and output the result as a single "
        'Markdown document. For charts or images, represent them using an HTML image tag: <img src="images/bbox_{left}_'
        '{top}_{right}_{bottom}.jpg" />, where left, top, right, bottom are bounding box coordinates scaled to '
        "[0, 1000). Format formulas as LaTeX. Format tables as HTML: <table>...</table>. Transcribe all other text as "
        "standard Markdown. Preserve the original text without translation or paraphrasing.",
        _GREEDY | {"max_tokens": 16384},
        parse_markdown,
        tokens=(196, 8100),  # 448 to 2,880 pixels square
        name_pattern="ovis[ _-]?ocr",
    ),
    "xiaomi": Reader(
        "Extract all information from the main body of the document image and represent it in markdown format, "
        "ignoring headers and footers. Tables should be expressed in OTSL format, formulas in the document should be "
        "represented using LATEX format, and the parsing should be organized according to the reading order.",
        _GREEDY | {"max_tokens": 4096, "show_special": True},
        parse_markdown,
        name_pattern="xiaomi[ _-]?ocr",
    ),
    "mineru": Reader(
        "\nLayout Detection:",
        _GREEDY | {"show_special": True},
        parse_mineru,
        system="You are a helpful assistant.",
        box_pattern=r"<\|box_start\|>[\d ]+<\|box_end\|>",
        layout=Layout(
            (1036, 1036),
            mineru_areas,
            {
                "text": ("\nText Recognition:", {"presence_penalty": 1.0, "frequency_penalty": 0.05}),
                "formula": ("\nFormula Recognition:", {"presence_penalty": 1.0, "frequency_penalty": 0.05}),
                "table": ("\nTable Recognition:", {"presence_penalty": 1.0, "frequency_penalty": 0.005}),
            },
        ),
        name_pattern="miner[ _-]?u[ _-]?2[ ._]?5",
    ),
    "qwen3": Reader(
        "qwenvl html",
        _GREEDY,
        parse_chat,
        box_pattern=_DATA_BBOX,
        tokens=(512, 2048),
        families=(QWEN3_VL, QWEN35),
    ),
    "qwen2.5": Reader(
        "QwenVL HTML <__media__>",
        _GREEDY,
        functools.partial(parse_chat, in_pixels=True),
        system="You are an AI specialized in recognizing and extracting text from images. Your mission is to analyze "
        "the image document and generate the result in QwenVL Document Parser HTML format using specified tags while "
        "maintaining user privacy and data integrity.",
        box_pattern=_DATA_BBOX,
        tokens=(512, 2048),
        families=(QWEN25_VL,),
    ),
    "markdown": Reader(
        "Transcribe this page as Markdown, in reading order. Write formulas in LaTeX. Leave out running headers, "
        "footers and page numbers. Add nothing of your own.",
        _GREEDY,
        parse_chat,
    ),
}


def reader_for(engine: Engine, asked: str | None) -> str:
    """Return the name of the preset that was asked for, or else of the first that fits the model."""
    if asked is not None:
        if str(asked).lower() not in READERS:
            raise QvlError(f"there is no reader {asked!r}; choose from {', '.join(READERS)}")
        return asked.lower()
    titles = " ".join(engine.info.titles).lower()
    family = engine.info.vision and engine.info.vision.family
    for name, reader in READERS.items():
        is_named = reader.name_pattern and re.search(rf"(?<![a-z]){reader.name_pattern}(?![a-z])", titles)
        if reader.token in engine.tokenizer.added or is_named or family in reader.families:
            return name
    return "markdown"
