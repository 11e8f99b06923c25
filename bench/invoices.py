"""Invoices whose values are known, as five countries print them. Each is a PDF with text, or a scan of that."""

import datetime
import io
import random
from typing import Any, NamedTuple

import numpy as np
import pypdfium2
from PIL import Image, ImageFilter
from reportlab.pdfgen.canvas import Canvas

WIDTH, HEIGHT = 595, 420  # half of an A4 sheet, in points


class Country(NamedTuple):
    """How invoices are printed in one country."""

    dates: str  # patterns for `str.format`, with "|" between them
    months: str
    marks: str  # between thousands, and before the cents
    totals: str  # patterns, with "|" between them
    credit: str  # the pattern of a credit note's total
    words: str  # invoice, credit note, number, date, due date, item, quantity, amount and total
    goods: str
    sellers: str


_ENGLISH = {
    "months": "January February March April May June July August September October November December",
    "words": "Invoice|Credit note|Invoice number|Invoice date|Due date|Item|Quantity|Amount|Total",
    "goods": "Oak desk|Reading lamp|Bookshelf|Wool rug|Wall clock|Armchair|Mirror|Kettle",
}
_GERMAN = {
    "months": "Januar Februar März April Mai Juni Juli August September Oktober November Dezember",
    "words": "Rechnung|Gutschrift|Rechnungsnummer|Rechnungsdatum|Fällig am|Artikel|Menge|Betrag|Total",
    "goods": "Schreibtisch|Leselampe|Bücherregal|Teppich|Wanduhr|Sessel|Spiegel|Wasserkocher",
}
COUNTRIES = {
    "en_US": Country(
        dates="{m:02}/{d:02}/{y}|{m}/{d}/{y}|{month} {d}, {y}|{month:.3} {d}, {y}",
        marks=",.",
        totals="${}|{} USD",
        credit="(${})",
        sellers="Northgate Furniture Inc.|Redcliff Supplies LLC|Oakridge Interiors Inc.",
        **_ENGLISH,
    ),
    "en_GB": Country(
        dates="{d:02}/{m:02}/{y}|{d} {month} {y}|{d:02}-{month:.3}-{y}",
        marks=",.",
        totals="£{}|GBP {}",
        credit="-£{}",
        sellers="Millbrook Joinery Ltd|Kingsway Trading Ltd|Harbour Interiors Ltd",
        **_ENGLISH,
    ),
    "de_DE": Country(
        dates="{d:02}.{m:02}.{y}|{d:02}.{m:02}.{y}|{d}. {month} {y}",
        marks=".,",
        totals="{} €|{} EUR",
        credit="-{} €",
        sellers="Lindenhof Möbel GmbH|Nordlicht Handel KG|Talblick Wohnen GmbH",
        **_GERMAN,
    ),
    "fr_FR": Country(
        dates="{d:02}/{m:02}/{y}|{d} {month} {y}",
        months="janvier février mars avril mai juin juillet août septembre octobre novembre décembre",
        marks=" ,",
        totals="{} €|{} EUR",
        credit="-{} €",
        words="Facture|Avoir|Numéro de facture|Date de facture|Échéance|Article|Quantité|Montant|Total",
        goods="Bureau en chêne|Lampe|Étagère|Tapis|Horloge|Fauteuil|Miroir|Bouilloire",
        sellers="Meubles du Port SARL|Atelier des Tilleuls SAS|Comptoir du Nord SA",
    ),
    "de_CH": Country(
        dates="{d:02}.{m:02}.{y}|{d}. {month} {y}",
        marks="'.",
        totals="CHF {}|Fr. {}",
        credit="CHF -{}",
        sellers="Seeblick Möbel AG|Alpenrand Handel AG|Bergtal Wohnen GmbH",
        **_GERMAN,
    ),
}


def invoice(country: Country, rng: random.Random) -> tuple[bytes, dict[str, Any], dict[str, str]]:
    """Return a PDF, its values, and the text of its dates and numbers, by names such as "items.0.name"."""
    title, credit_title, number, date, due, *columns, total = country.words.split("|")
    date_form = rng.choice(country.dates.split("|"))
    is_credit = rng.random() < 0.15

    def day_text(day: datetime.date) -> str:
        return date_form.format(d=day.day, m=day.month, y=day.year, month=country.months.split()[day.month - 1])

    def amount_text(cents: int) -> str:
        return f"{cents / 100:,.2f}".translate(str.maketrans(",.", country.marks))

    day = datetime.date(2023, 1, 1) + datetime.timedelta(rng.randrange(1400))
    names = rng.sample(country.goods.split("|"), rng.randrange(2, 5))
    items = [(name, count := rng.randrange(1, 13), count * int(10 ** rng.uniform(2.8, 5))) for name in names]
    cents = sum(each[2] for each in items)
    values: dict[str, Any] = {
        "invoice_number": f"{rng.randrange(10**6):06}",
        "date": day.isoformat(),
        "total": cents / (-100 if is_credit else 100),
    }
    total_form = country.credit if is_credit else rng.choice(country.totals.split("|"))
    printed = {"date": day_text(day), "total": total_form.format(amount_text(cents))}

    page = Canvas(file := io.BytesIO(), (WIDTH, HEIGHT), invariant=True)
    font, bold = rng.choice([("Helvetica", "Helvetica-Bold"), ("Times-Roman", "Times-Bold")])
    size = rng.randrange(11, 15)
    page.setFont(bold, 22)
    page.drawString(40, 370, credit_title if is_credit else title)
    page.setFont(font, size)
    page.drawRightString(555, 370, rng.choice(country.sellers.split("|")))
    head = {number: values["invoice_number"], date: printed["date"], due: day_text(day + datetime.timedelta(14))}
    for row, (label, text) in enumerate(head.items()):
        page.drawString(40, 330 - 22 * row, f"{label}: {text}")

    def line(y: int, face: str, name: str, quantity: str, amount: str) -> None:
        page.setFont(face, size)
        page.drawString(40, y, name)
        page.drawRightString(380, y, quantity)
        page.drawRightString(555, y, amount)

    line(235, bold, *columns)
    page.line(40, 227, 555, 227)
    for row, (name, quantity, amount) in enumerate(items):
        line(205 - 26 * row, font, name, str(quantity), amount_text(amount))
        values |= {f"items.{row}.name": name, f"items.{row}.quantity": quantity, f"items.{row}.amount": amount / 100}
        printed |= {f"items.{row}.quantity": str(quantity), f"items.{row}.amount": amount_text(amount)}
    page.line(40, end := 215 - 26 * len(items), 555, end)
    line(end - 24, bold, total, "", printed["total"])
    page.save()
    return file.getvalue(), values, printed


def scanned(pdf: bytes, rng: random.Random, is_poor: bool) -> Image.Image:
    """Return a skewed and noisy picture of the page: at 200 dpi, or if it `is_poor` blurred and at 45 to 70 dpi."""
    dpi, skew, blur, noise = (rng.uniform(45, 70), 3, rng.uniform(0.3, 0.7), 7) if is_poor else (200, 1, 0.5, 4)
    picture = pypdfium2.PdfDocument(pdf)[0].render(200 / 72).to_pil().convert("L")
    picture = picture.rotate(rng.uniform(-skew, skew), Image.Resampling.BICUBIC, fillcolor="white")
    picture = picture.resize([round(side * dpi / 200) for side in picture.size], Image.Resampling.LANCZOS)
    pixels = np.asarray(picture.filter(ImageFilter.GaussianBlur(blur))) * 0.8 + 40
    pixels += np.random.default_rng(rng.getrandbits(32)).normal(0, noise, pixels.shape)
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
