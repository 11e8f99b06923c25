"""Measure what the confidence of `qvl batch --fields` is worth, on drawn invoices whose values are known.

    python -m bench.fields WORK [--invoices 40] -- -hf HuggingFaceTB/SmolVLM-500M-Instruct --image-max-tokens 320

Each invoice is read twice: clean, and as a small, skewed, blurred and noisy JPEG. Flags after `--` choose the model.
"""

import argparse
import datetime
import json
import random
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageFont

from tools.draw_invoice import random_items

FIELDS = "invoice_number, date:date, seller, order_reference, total:number"
SELLERS = [
    f"{place} {trade}"
    for place in ("Northgate", "Harbour", "Millbrook", "Eastfield", "Kingsway", "Oakridge", "Redcliff")
    for trade in ("Furniture", "Supplies", "Interiors", "Trading", "Joinery")
]


class Field(NamedTuple):
    confidence: float
    is_wrong: bool
    is_checked: bool  # whether the column `check` names it


def draw(rng: random.Random) -> tuple[Image.Image, dict[str, Any]]:
    """Return an invoice, and the values of its fields."""
    items = [(name, price + rng.randrange(100) / 100) for name, price in random_items(rng)]
    date = datetime.date(2023, 1, 1) + datetime.timedelta(rng.randrange(1400))
    values = {
        "invoice_number": f"{rng.randrange(10**6):06}",
        "date": date.isoformat(),
        "seller": rng.choice(SELLERS),
        "order_reference": "".join(rng.choices("ABCDEFGHKLMNPRSTUVWXYZ", k=2)) + f"-{rng.randrange(10**5):05}",
        "total": round(sum(price for _, price in items), 2),
    }
    lines = [
        (f"Seller: {values['seller']}", ""),
        (f"Invoice number: {values['invoice_number']}", ""),
        (f"Date: {date.strftime(rng.choice(['%Y-%m-%d', '%d %B %Y', '%b %d, %Y']))}", ""),
        (f"Order reference: {values['order_reference']}", ""),
        ("", ""),
        *((name, f"${price:.2f}") for name, price in items),
        ("Total", f"${values['total']:,.2f}"),
    ]
    picture = Image.new("RGB", (900, 700), "white")
    pen = ImageDraw.Draw(picture)
    pen.text((60, 40), "INVOICE", "black", ImageFont.load_default(48))
    font = ImageFont.load_default(rng.randrange(22, 32))
    for row, (left, right) in enumerate(lines):
        pen.text((60, 130 + 56 * row), left, "black", font)
        pen.text((840, 130 + 56 * row), right, "black", font, anchor="ra")
    pen.line((60, 566, 840, 566), "black", 2)
    return picture, values


def degraded(picture: Image.Image, rng: random.Random) -> Image.Image:
    scale = rng.uniform(0.33, 0.6)
    picture = picture.rotate(rng.uniform(-3, 3), Image.Resampling.BICUBIC, fillcolor="white").convert("L")
    picture = picture.resize((round(picture.width * scale), round(picture.height * scale)), Image.Resampling.LANCZOS)
    pixels = np.asarray(picture.filter(ImageFilter.GaussianBlur(rng.uniform(0.3, 0.9)))) * 0.7 + 55
    noise = np.random.default_rng(rng.getrandbits(32)).normal(0, 7, pixels.shape)
    return Image.fromarray((pixels + noise).clip(0, 255).astype(np.uint8))


def summary(fields: list[Field]) -> str:
    wrong = sum(each.is_wrong for each in fields)
    fifth = sum(each.is_wrong for each in sorted(fields)[: len(fields) // 5])
    checked = [each for each in fields if each.is_checked]
    share = fifth / max(wrong, 1)
    return (
        f"{len(fields)} fields, {wrong} wrong; the least confident fifth has {fifth} of them ({share:.0%}); "
        f"`check` names {len(checked)} fields, with {sum(each.is_wrong for each in checked)} of them"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", type=Path)
    parser.add_argument("--invoices", type=int, default=40)
    parser.add_argument("model", nargs="+")
    flags = parser.parse_intermixed_args()
    (scans := flags.work / "scans").mkdir(parents=True, exist_ok=True)
    truth = {}
    for number in range(flags.invoices):
        picture, truth[number] = draw(rng := random.Random(number))
        picture.save(scans / f"clean-{number}.png")
        degraded(picture, rng).save(scans / f"degraded-{number}.jpg", quality=35)
    results = flags.work / "results.jsonl"
    command = ["batch", scans, "-o", results, "--xlsx", flags.work / "table.xlsx", "--fields", FIELDS, "--temp", "0"]
    subprocess.run([sys.executable, "-m", "qvl", *command, "-n", "200", *flags.model], check=False)

    fields: dict[str, list[Field]] = {"clean": [], "degraded": []}
    for row in map(json.loads, results.read_text("utf-8").splitlines()):
        kind, number = Path(row["id"]).stem.split("-")
        for name, value in row.get("parsed", {}).items():
            is_wrong = (value.strip() if isinstance(value, str) else value) != truth[int(number)][name]
            fields[kind].append(Field(row["confidence"][name], is_wrong, name in row["check"]))
    for kind, group in (fields | {"all": fields["clean"] + fields["degraded"]}).items():
        print(f"{kind}: {summary(group)}")


if __name__ == "__main__":
    main()
