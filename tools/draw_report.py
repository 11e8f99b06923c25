"""Draw the pages that the README, the tests and the benchmarks read. Their text is made up.

python -m tools.draw_report report.pdf            # headings, two columns, a list, a table, a formula and a figure
python -m tools.draw_report prose.pdf --prose     # a page of justified, hyphenated paragraphs
"""

import re
import sys
from pathlib import Path

from reportlab.graphics.charts.barcharts import VerticalBarChart
from reportlab.graphics.shapes import Drawing
from reportlab.lib import colors
from reportlab.lib.enums import TA_CENTER, TA_JUSTIFY
from reportlab.lib.pagesizes import A4
from reportlab.lib.styles import ParagraphStyle
from reportlab.pdfgen.canvas import Canvas
from reportlab.platypus import Frame, Paragraph, Table

TITLE = "Harbour Report"
HEADER = "Port of Eastfield, annual review"
ROWS = [["Quay", "Ships", "Tonnes"], ["North", "312", "31,040"], ["South", "87", "9,615"], ["Ferry", "164", "7,515"]]
STEPS = ["Dredge the northern channel.", "Replace the two oldest cranes.", "Extend the timber sheds."]
PARAGRAPHS = [
    "In 2025 the harbour handled 48,170 tonnes of timber, a third more than in the year before. Most of it came down "
    "the river by barge and left for the islands in coastal ships.",
    "The northern quay was busiest in spring, when the roads were closed to heavy lorries. Its cranes worked in two "
    "shifts for eleven weeks, and no ship waited longer than a day.",
    "Silt remains the largest expense. The channel loses about a hand's breadth of depth each winter, and the deepest "
    "ships can now enter only within two hours of high water.",
]
PROSE = [
    *PARAGRAPHS,
    "The question of the breakwater has occupied the harbour commissioners since the storm of the previous "
    "autumn, when forty metres of its seaward face collapsed in a single night. The engineers who examined the "
    "damage found that the rubble core had been washed out over many years, so that the granite blocks rested on "
    "little more than their own edges. They recommended that the whole outer section be rebuilt, and warned that "
    "temporary repairs would be unlikely to survive another winter. The work was put out to tender in "
    "February and began as soon as the weather allowed.",
    "Fishing has declined in value but not in importance. Nineteen boats still land their catch at the "
    "southern steps, and the ice house that serves them was given a new roof and a more economical "
    "compressor. The auction, which had been held in the open for as long as anyone remembers, moved into "
    "the former customs shed, where buyers can now bid by telephone. Prices for crab and lobster were firm throughout "
    "the summer, while those for flatfish fell sharply after the autumn gales brought larger vessels in for shelter.",
    "Passenger traffic grew for the fourth year in succession. The ferry company added a late sailing on "
    "Fridays, and has asked for a covered walkway between the railway station and the terminal. The "
    "commissioners are sympathetic, but the land belongs to three different owners, and "
    "negotiations have been slow. In the meantime a bus meets every boat, and luggage is carried free of "
    "charge. Complaints about the waiting room have all but ceased since its heating was renewed.",
    "The accounts show a modest surplus, which is owed almost entirely to the timber trade. Dues on other cargo were "
    "left unchanged, although wages, fuel and insurance all rose. The commissioners do not expect "
    "to be able to hold them for another year, and will consult the harbour's users before any increase is decided. "
    "They wish to thank the pilots, the crane drivers and the office staff, whose patience during the rebuilding "
    "made it possible to keep the port open on every working day.",
]
BODY = ParagraphStyle("body", fontName="Times-Roman", fontSize=11.5, leading=15, spaceAfter=8, alignment=TA_JUSTIFY)
CENTRED = ParagraphStyle("centred", BODY, alignment=TA_CENTER)
HEADING = ParagraphStyle("heading", fontName="Helvetica-Bold", fontSize=13, leading=16, spaceBefore=8, spaceAfter=6)


def _start(path: Path, size: tuple[float, float]) -> Canvas:
    canvas = Canvas(str(path), size, invariant=True)
    canvas.setFont("Helvetica", 8)
    canvas.drawString(56, size[1] - 30, HEADER)
    canvas.drawCentredString(size[0] / 2, 24, "7")
    canvas.setFont("Helvetica-Bold", 22)
    canvas.drawString(56, size[1] - 76, TITLE)
    return canvas


def draw_report(path: Path) -> None:
    canvas = _start(path, (595, 480))
    chart = VerticalBarChart()
    chart.x, chart.y, chart.width, chart.height = 30, 20, 180, 90
    chart.data = [[29, 33, 36, 48]]
    chart.categoryAxis.categoryNames = ["2022", "2023", "2024", "2025"]
    chart.valueAxis.valueMin = 0
    chart.bars[0].fillColor = colors.steelblue
    rules = [("GRID", (0, 0), (-1, -1), 0.5, "black"), ("FONT", (0, 0), (-1, 0), "Helvetica-Bold")]
    left = [
        Paragraph("Traffic", HEADING),
        *(Paragraph(each, BODY) for each in PARAGRAPHS[:2]),
        Table(ROWS, [70] * 3, style=rules, spaceBefore=4, spaceAfter=12),
        Paragraph("Silt grows with the square of time:", BODY),
        Paragraph("<i>d</i> = <i>a</i> + <i>b</i> <i>t</i><super>2</super>", CENTRED),
    ]
    right = [
        Paragraph("Plans", HEADING),
        Paragraph(PARAGRAPHS[2], BODY),
        *(Paragraph(each, ParagraphStyle("item", BODY, leftIndent=14, spaceAfter=3), "\u2022") for each in STEPS),
        Drawing(220, 125, chart),
        Paragraph("Figure 1: Timber, in thousands of tonnes.", CENTRED),
    ]
    for x, parts in ((50, left), (305, right)):
        Frame(x, 40, 240, 355).addFromList(parts, canvas)
    canvas.save()


def draw_prose(path: Path) -> None:
    canvas = _start(path, A4)
    hyphenated = (re.sub(r"(?<=\w\w[aeiou])(?=[^\Waeiou][aeiou]\w\w)", "\xad", each) for each in PROSE)
    Frame(50, 40, 495, 710).addFromList([Paragraph(each, BODY) for each in hyphenated], canvas)
    canvas.save()


if __name__ == "__main__":
    (draw_prose if "--prose" in sys.argv else draw_report)(Path(sys.argv[1]))
