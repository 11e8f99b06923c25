"""Draw the invoice that the README and the tests ask about.

python -m tools.draw_invoice docs/images/invoice.png
"""

import random
import sys

from PIL import Image, ImageDraw, ImageFont

ITEMS = (("Oak desk", 420), ("Reading lamp", 85), ("Bookshelf", 232))
GOODS = ("Oak desk", "Reading lamp", "Bookshelf", "Wool rug", "Wall clock", "Armchair", "Mirror", "Kettle")


def draw_invoice(number: int = 4817, items: tuple[tuple[str, int], ...] = ITEMS) -> Image.Image:
    picture = Image.new("RGB", (800, 400), "white")
    draw = ImageDraw.Draw(picture)

    def line(y: int, left: str, right: str, size: int) -> None:
        draw.text((50, y), left, "black", ImageFont.load_default(size))
        draw.text((750, y), right, "black", ImageFont.load_default(size), anchor="ra")

    line(30, "INVOICE", f"No. {number}", 44)
    for row, (name, price) in enumerate(items):
        line(125 + 50 * row, name, f"${price}.00", 30)
    draw.line((50, 295, 750, 295), "black", 2)
    line(315, "Total", f"${sum(price for _, price in items)}.00", 40)
    return picture


def random_items(rng: random.Random) -> tuple[tuple[str, int], ...]:
    return tuple((name, rng.randrange(10, 900)) for name in rng.sample(GOODS, 3))


if __name__ == "__main__":
    draw_invoice().save(sys.argv[1], optimize=True)
