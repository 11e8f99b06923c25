"""Draw the invoice that the README and the tests ask about, or several random ones with questions and answers.

python -m tools.draw_invoice docs/images/invoice.png
python -m tools.draw_invoice FOLDER/rows.jsonl COUNT
"""

import json
import random
import sys
from pathlib import Path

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


def write_questions(path: Path, count: int) -> None:
    """Draw `count` random invoices, and write questions and answers about them for `qvl perplexity --jsonl`."""
    rng = random.Random(0)
    rows = []
    path.parent.mkdir(parents=True, exist_ok=True)
    for number in rng.sample(range(1000, 10000), count):
        items = random_items(rng)
        draw_invoice(number, items).save(path.with_name(f"{number}.png"))
        listed = ", ".join(f"{name} ${price}.00" for name, price in items)
        answers = {
            "What is the invoice number?": f"No. {number}.",
            "What is the total?": f"${sum(price for _, price in items)}.00.",
            "List the items and their prices.": f"{listed}.",
        }
        rows += [{"image": f"{number}.png", "prompt": prompt, "answer": answer} for prompt, answer in answers.items()]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    if len(sys.argv) > 2:
        write_questions(Path(sys.argv[1]), int(sys.argv[2]))
    else:
        draw_invoice().save(sys.argv[1], optimize=True)
