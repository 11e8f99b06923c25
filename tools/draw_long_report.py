"""Draw reports of several pages in varied styles, and say where their parts are. Their text is made up.

python -m tools.draw_long_report report.pdf [SEED]
"""

import random
import re
import sys
from pathlib import Path
from typing import NamedTuple

from reportlab.lib.enums import TA_CENTER, TA_JUSTIFY, TA_LEFT
from reportlab.lib.pagesizes import A4, A5, B5, LETTER
from reportlab.lib.styles import ParagraphStyle
from reportlab.platypus import BaseDocTemplate, Frame, PageTemplate, Paragraph, Table

PAGES = 3
PLACES = ["Eastfield", "Northgate", "Millbrook", "Stonehaven", "Oakridge", "Westmoor", "Redcliff", "Lowther", "Ashby"]
SUBJECTS = (
    "the committee|our engineers|the survey of {place}|a later inspection|the county council|the contractor|"
    "the office at {place}|an independent review|the treasurer|most residents|the night shift|the Water Board"
)
VERBS = (
    "examined|approved|questioned|postponed|measured|recommended|described|rejected|reconsidered|paid for|welcomed|"
    "investigated|overlooked"
)
OBJECTS = (
    "the repair of the old bridge|a new pumping station|the cost of {number} replacement valves|the drainage of the "
    "lower meadows|a second reservoir near {place}|the timetable for the winter|several complaints about noise|the "
    "purchase of {number} hectares of woodland|an extension of the railway siding|the condition of the eastern wall"
)
ENDINGS = (
    "before the end of March|although the figures were incomplete|after a long discussion|because the river had risen "
    "again|with the help of volunteers from {place}|while the weather remained dry|for the third year in succession|"
    "without any further delay|in spite of considerable opposition|as soon as the accounts were closed"
)
ASPECTS = "Costs|Condition|Supply|History|Inspection|Renewal|Safety|Ownership|Funding|Maintenance|Capacity|Future"
TOPICS = "the reservoirs|the bridges|local roads|the woodland|the railway|pumping stations|the canal|public buildings"
COLUMNS = ["Length", "Cost", "Staff", "Visits", "Year", "Share"]
FACES = [("Times-Roman", "Times-Bold", "Times-Italic"), ("Helvetica", "Helvetica-Bold", "Helvetica-Oblique")]
SCALES = [(1.6, 1.3, 1.1), (1.44, 1.2, 1.0), (1.8, 1.4, 1.15), (1.35, 1.15, 1.0)]  # of the headings' type
MARGIN = 48


class Piece(NamedTuple):
    """What one column of one page shows of a heading, a paragraph, an item or a table."""

    element: int
    kind: str
    level: int
    text: str
    page: int
    box: tuple[float, float, float, float]  # in fractions of the page


class _Traced:
    """Tells its report where it is drawn, and so do the parts into which it is split."""

    trace = None

    def split(self, *room):
        parts = super().split(*room)
        for part in parts:
            part.trace = self.trace
        return parts

    def drawOn(self, canvas, x, y, _sW=0):
        super().drawOn(canvas, x, y, _sW)
        self.trace(self, canvas, x, y)


class _Paragraph(_Traced, Paragraph):
    pass


class _Table(_Traced, Table):
    pass


class _Report:
    def __init__(self, seed):
        self.random = choose = random.Random(seed)
        self.columns = 1 + seed % 2
        self.size = choose.choice([A5, B5, A5] if self.columns == 1 else [A4, LETTER, B5])
        self.numbering = ["1.1", "", "1.1.", "", "Chapter"][seed % 5]
        self.has_bookmarks = seed % 3 == 0
        body, self.faces = choose.choice(FACES)[0], choose.choice(FACES)
        em, self.scale, indent = choose.choice([10, 11, 12]), choose.choice(SCALES), choose.random() < 0.5
        self.is_hyphenated = choose.random() < 0.4
        self.body = ParagraphStyle("body", fontName=body, fontSize=em, leading=choose.uniform(1.25, 1.5) * em)
        self.body.alignment = choose.choice([TA_JUSTIFY, TA_LEFT])
        self.body.firstLineIndent, self.body.spaceAfter = (1.5 * em, 1) if indent else (0, 0.8 * em)
        self.width = (self.size[0] - 2 * MARGIN - 20 * (self.columns - 1)) / self.columns
        self.titles = [f"{aspect} of {topic}" for aspect in ASPECTS.split("|") for topic in TOPICS.split("|")]
        choose.shuffle(self.titles)
        self.pieces, self.story = [], []

    def _phrase(self, *choices):
        text = " ".join(self.random.choice(each.split("|")) for each in choices)
        return text.format(place=self.random.choice(PLACES), number=self.random.randint(12, 480))

    def _sentence(self, is_long=True):
        text = self._phrase(SUBJECTS, VERBS, OBJECTS, *[ENDINGS] * is_long)
        text += f", and {self._phrase(SUBJECTS, VERBS, OBJECTS)}" * (is_long and self.random.random() < 0.4)
        return f"{text[0].upper()}{text[1:]}."

    def _add(self, flowable, kind, level=0):
        element = len(self.story)

        def trace(drawn, canvas, x, y):
            width, height = drawn.wrap(self.width, self.size[1])
            corners = x, self.size[1] - y - height, x + width, self.size[1] - y
            box = tuple(at / side for at, side in zip(corners, self.size * 2, strict=True))
            text = drawn.getPlainText() if kind == "heading" else ""
            self.pieces.append(Piece(element, kind, level, text, canvas.getPageNumber(), box))
            if kind == "heading" and level > 1 and self.has_bookmarks:
                canvas.bookmarkHorizontalAbsolute(str(element), y + height)
                canvas.addOutlineEntry(text, str(element), level - 2)

        flowable.trace = trace
        self.story.append(flowable)

    def _heading(self, numbers):
        depth = len(numbers)
        size = self.body.fontSize * self.scale[depth - 1]
        number = ".".join(map(str, numbers))
        label = {"1.1": f"{number} ", "1.1.": f"{number}. ", "": ""}.get(self.numbering)
        label = (f"Chapter {number}: " if depth == 1 else "") if label is None else label
        style = ParagraphStyle("heading", fontName=self.faces[1], fontSize=size, leading=1.2 * size, keepWithNext=0)
        style.spaceBefore, style.spaceAfter = size, 0.4 * size
        self._add(_Paragraph(label + self.titles.pop(), style), "heading", depth + 1)

    def _paragraph(self):
        text = " ".join(self._sentence() for _ in range(self.random.randint(2, 6)))
        if self.is_hyphenated:
            text = re.sub(r"(?<=\w\w[aeiou])(?=[^\Waeiou][aeiou]\w\w)", "\xad", text)
        self._add(_Paragraph(text, self.body), "text")

    def _list(self):
        def item(level, bullet):
            em = self.body.fontSize
            style = ParagraphStyle("item", self.body, firstLineIndent=0, spaceAfter=3, alignment=TA_LEFT)
            style.leftIndent, style.bulletIndent, style.bulletFontSize = 2 * level * em, (2 * level - 1.5) * em, em
            self._add(_Paragraph(self._sentence(is_long=False), style, bullet), "list", level)

        is_numbered = self.random.random() < 0.5
        for number in range(1, 4):
            item(1, f"{number}." if is_numbered else "\u2022")
            for _ in range(self.random.choice([0, 0, 2])):
                item(2, "\u2022")

    def _table(self):
        choose = self.random
        names = choose.sample(COLUMNS, choose.randint(2, 3))
        rows = [
            [f"{choose.choice(PLACES)} {at}", *(f"{choose.randint(10, 9000):,}" for _ in names)]
            for at in range(1, choose.randint(6, 18))
        ]
        rules = [("GRID", (0, 0), (-1, -1), 0.5, "black")], [("LINEBELOW", (0, 0), (-1, -1), 0.3, "grey")]
        style = [*choose.choice(rules), ("FONT", (0, 0), (-1, 0), self.faces[1]), ("ALIGN", (1, 0), (-1, -1), "RIGHT")]
        widths = [0.38 * self.width, *[0.6 * self.width / len(names)] * len(names)]
        table = _Table([["Site", *names], *rows], widths, style=style, repeatRows=int(choose.random() < 0.65))
        table.spaceBefore, table.spaceAfter, table.hAlign = 8, 12, "LEFT"
        self._add(table, "table")

    def _section(self, numbers):
        self._heading(numbers)
        self._paragraph()
        for add in self.random.choices(
            [self._paragraph, self._table, self._list], [5, 3, 1], k=self.random.randint(0, 1)
        ):
            add()
        for number in range(1, 1 + self.random.choice([[1, 2, 2], [0, 1, 2], [0]][len(numbers) - 1])):
            self._section([*numbers, number])

    def draw(self, path):
        size = 2.2 * self.body.fontSize
        style = ParagraphStyle("title", fontName=self.faces[1], fontSize=size, leading=1.2 * size, spaceAfter=size / 2)
        style.alignment = self.random.choice([TA_LEFT, TA_CENTER])
        place = self.random.choice(PLACES)
        self._add(_Paragraph(f"Report on {place}", style), "heading", 1)
        for number in range(1, 12):
            self._section([number])

        def furniture(canvas, _):
            canvas.setFont(self.faces[2], 8)
            canvas.drawString(MARGIN, self.size[1] - 26, f"District of {place}, annual review")
            canvas.drawCentredString(self.size[0] / 2, 22, str(canvas.getPageNumber()))

        class Template(BaseDocTemplate):
            def filterFlowables(self, flowables):
                if self.page > PAGES or (self.page == PAGES and self.frame._y < 0.6 * self.pagesize[1]):  # noqa: SLF001
                    flowables[:] = [None]

        lefts = (MARGIN + at * (self.width + 20) for at in range(self.columns))
        frames = [Frame(left, MARGIN, self.width, self.size[1] - 2 * MARGIN, 0, 0, 0, 0) for left in lefts]
        pages = [PageTemplate(frames=frames, onPage=furniture)]
        Template(str(path), pagesize=self.size, pageTemplates=pages, invariant=True).build([*self.story])


def draw_long_report(path: Path, seed: int) -> list[Piece]:
    """Draw a report in the style that `seed` chooses, and return its pieces in reading order."""
    (report := _Report(seed)).draw(path)
    return report.pieces


if __name__ == "__main__":
    draw_long_report(Path(sys.argv[1]), int([*sys.argv, 0][2]))
