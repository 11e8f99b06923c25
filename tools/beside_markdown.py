"""Draw the README's picture: a page beside the Markdown that `qvl ocr` wrote for it. It needs DejaVu Sans Mono.

python -m tools.draw_report report.pdf && pdftoppm -r 200 -singlefile -png report.pdf report
qvl ocr report.png -o out -hf ibm-granite/granite-docling-258M
python -m tools.beside_markdown report.png out/report.md docs/images/ocr.png
"""

import sys
import textwrap
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont, ImageOps

HEIGHT = 720
MARGIN = 16


def main(page_path: str, markdown_path: str, target: str) -> None:
    page = ImageOps.contain(Image.open(page_path).convert("RGB"), (2 * HEIGHT, HEIGHT))
    picture = Image.new("RGB", (page.width + 680 + 3 * MARGIN, HEIGHT + 2 * MARGIN), "#e6e8eb")
    picture.paste(page, (MARGIN, MARGIN))
    font = ImageFont.truetype("DejaVuSansMono.ttf", 14)
    top = MARGIN
    for line in Path(markdown_path).read_text("utf-8").splitlines():
        for part in textwrap.wrap(line, 78):
            ImageDraw.Draw(picture).text((page.width + 2 * MARGIN + 8, top), part, "#1f2328", font)
            top += 20
        top += 0 if line else 12
    picture.quantize(64).save(target, optimize=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
