"""What `qvl batch` checks a field against, its line items, and the exports that a person has corrected."""

import csv
import datetime
import json
import shutil
from pathlib import Path

import openpyxl
import pytest

from qvl.batch.fields import schema_of_fields
from qvl.batch.sums import sums_of
from qvl.errors import QvlError
from tests.support.checkpoints import picture
from tests.support.piles import rows_in
from tests.support.scans import script_pages
from tests.support.typeset import SHIFTED, Typeset, misnamed

ITEMS = "total:number, items:[name, quantity:integer, amount:number]"
PAGE = ["Möbel Nordlicht GmbH", "Invoice RE-2025-0817", "Date 27.11.2025", "Net 1.284,50 EUR", "Credit (640,00)"]
PAGE += ["Rabatt -45,00", "Refund -R$ 450,00", "Capital 1,2 Mio"]


def pdf(*pages):
    file = Typeset()
    for lines in pages:
        file.lines(40, 40, *lines)
        file.showPage()
    return file.getpdfdata()


@pytest.fixture
def batch(command, qwen2, tmp_path, monkeypatch):
    """Returns a function that reads in/, with a model that is sure of these answers, and gives the rows by page."""
    monkeypatch.chdir(tmp_path)
    Path("in").mkdir()

    def run(fields, answers, *more, results="r.jsonl"):
        flags = ["--fields", fields] if isinstance(fields, str) else ["-j", json.dumps(fields), "-p", "?"]
        texts = (json.dumps(each, ensure_ascii=False) for each in answers)
        with monkeypatch.context() as patch:
            script_pages(patch, lambda _: next(texts))
            run.done = command(
                "batch", "in", "-o", results, *qwen2.flags, "--temp", 0, "--image-max-tokens", 9, *flags, *more
            )
        assert run.done.status == 0, run.done.err
        return [row for _, row in sorted(rows_in(Path(results)).items())]

    return run


def table(path):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return [*csv.DictReader(file)]


@pytest.mark.parametrize(
    ("kind", "wrote", "want", "cause"),
    [
        ("text", "RE-2025-0817", "RE-2025-0817", None),
        ("text", "möbel  nordlicht", "möbel  nordlicht", None),
        ("text", "RE-2025-0617", "RE-2025-0817", None),
        ("text", "Mobel Nordlicht GmbH", "Möbel Nordlicht GmbH", None),
        ("text", "RE-2025-9999", "RE-2025-9999", "not on the page"),
        ("text", "Hidden Ltd", "Hidden Ltd", "not on the page"),
        ("number", "1.284,50", 1284.5, None),
        ("number", 1284.5, 1284.5, None),
        ("number", "1.234,50 EUR", 1284.5, None),
        ("number", 128450, 1284.5, None),
        ("number", "640,00", -640, "the page has (640,00)"),
        ("number", "45,00", -45, None),
        ("number", "-450,00", -450, None),
        ("number", "-1.284,50", -1284.5, "the page has 1.284,50"),
        ("number", "1.284,00", 1284.5, "the page has 1.284,50"),
        ("number", "1,2", 1.2, "Mio"),
        ("text", "RE-2025-0818", "RE-2025-0817", "the page has RE-2025-0817"),
        ("number", "284,50", 1284.5, "the page has 1.284,50"),
        ("number", "1.528,56", 1528.56, "not on the page"),
        ("number", "999,00", 999, "not on the page"),
        ("date", "2025-11-27", "2025-11-27", None),
        ("date", "21.11.2025", "2025-11-27", None),
        ("date", "37.11.2025", "2025-11-27", "the page has 27.11.2025"),
        ("date", "11.12.2025", "2025-12-11", "not on the page"),
        ("€|$", "€", "€", None),
    ],
)
def test_a_value_is_looked_for_on_the_page(batch, kind, wrote, want, cause):
    file = Typeset()
    file.lines(40, 40, *PAGE)
    file.bar(*file.lines(40, 200, "Hidden Ltd 999,00"))
    Path("in/a.pdf").write_bytes(file.getpdfdata())
    [row] = batch(f"a:{kind}", [{"a": wrote}])
    assert row["parsed"] == json.loads(row["text"]) == {"a": want} and row["confidence"]["a"] == 1
    assert row["check"] == ["a"] * bool(cause) and (not cause or cause in row["causes"]["a"])


def test_no_correction_takes_another_fields_value_or_breaks_the_schema(batch):
    Path("in/a.pdf").write_bytes(pdf(PAGE))
    [row] = batch("date:date, due:date", [{"date": "27.11.2025", "due": "27.12.2025"}])
    assert row["parsed"]["due"] == "2025-12-27" and row["check"] == ["due"]
    [row] = batch("a, b", [{"a": "RE-2025-0817", "b": "RE-2025-0617"}], results="texts.jsonl")
    assert row["parsed"]["b"] == "RE-2025-0617" and row["check"] == ["b"]
    schema = {"properties": {"a": {"type": "number", "maximum": 1250}}}
    [row] = batch(schema, [{"a": "1.234,50"}], results="other.jsonl")
    assert row["parsed"] == {"a": 1234.5} and row["check"] == ["a"]


def test_text_that_is_garbled_or_covers_only_some_pages_names_nothing(batch):
    words = ["Northgate Furniture sends this Statement", "with the Best thanks for the order", "Total 1,284.50"]
    Path("in/a.pdf").write_bytes(
        misnamed(pdf(words), "Helvetica", {after: before for before, after in SHIFTED.items()})
    )
    Path("b.pdf").write_bytes(pdf(PAGE))
    picture(56, 56).save("b.png")
    Path("both.csv").write_text("file\nb.pdf|b.png")
    rows = batch("seller", [{"seller": "Northgate Furniture"}] * 2, "both.csv")
    assert [each["check"] for each in rows] == [[], []]


def test_a_date_that_the_model_converted_is_still_ambiguous_until_a_page_or_the_locale_settles_it(batch, command):
    Path("in/a.pdf").write_bytes(pdf(["The date is 03/04/2025"], ["It is due on 04/23/2025"]))
    Path("in/b.pdf").write_bytes(pdf(["The date is 03/04/2025"]))
    first, _, alone = batch(
        "date:date", [{"date": "2025-04-03"}, {"date": None}, {"date": "2025-03-04"}], "--csv", "t.csv"
    )
    assert (first["parsed"], first["check"], first["printed"]) == ({"date": "2025-03-04"}, [], {"date": "03/04/2025"})
    assert alone["check"] == ["date"] and "03/04/2025 is ambiguous" in table("t.csv")[2]["check"]
    first, _, alone = batch("date:date", [], "--locale", "en_GB")
    assert (first["parsed"]["date"], alone["parsed"]["date"], alone["check"]) == ("2025-03-04", "2025-04-03", [])
    assert batch("date:date", [])[2] == batch("date:date", [], "--locale", "en_US")[2] == alone
    assert "keep their locale" in batch.done.err
    assert command("batch", "-o", "r.jsonl", "--locale", "en_US", "--csv", "t.csv").status == 0
    assert [each["date"] for each in table("t.csv")] == ["2025-03-04", "", "2025-03-04"]


def item(name, quantity, amount):
    return {"name": name, "quantity": quantity, "amount": amount}


def test_line_items_get_a_row_each_over_all_pages(batch):
    picture(56, 56).save("in/a.tiff", save_all=True, append_images=[picture(56, 56, seed) for seed in (1, 2)])
    answers = [
        {"day": "19 March 2026", "total": None, "items": [item("=Desk", "2", "1.250"), item("Lamp", "x1y2", "85")]},
        {"day": None, "total": None, "items": None},
        {"day": "1 May 1850", "total": "1.342,50 €", "items": [item("007", "1", "7,50"), item(None, None, None)]},
    ]
    batch(f"day:date, {ITEMS}", answers, "--xlsx", "t.xlsx", "--csv", "t.csv")
    book = openpyxl.load_workbook("t.xlsx")
    assert book.sheetnames == ["Results", "items"]
    assert book["Results"]["D2"].value == datetime.datetime(2026, 3, 19) and book["Results"]["D4"].value == "1850-05-01"
    titles, *rows = book["items"].values
    assert titles[:8] == ("source", "id", "page", "line", "name", "quantity", "amount", "check")
    assert [each[2:7] for each in rows] == [(1, 1, "=Desk", 2, 1250), (1, 2, "Lamp", None, 85), (3, 1, "007", 1, 7.5)]
    assert [cell.coordinate for row in book["items"].rows for cell in row if cell.fill.patternType] == ["F3"]
    assert [(each["name"], each["printed.amount"]) for each in table("t.items.csv")][::2] == [
        ("'=Desk", "1.250"),
        ("007", "7,50"),
    ]


@pytest.mark.parametrize(
    ("total", "on_page", "confirmed", "named"),
    [
        (30.75, [], ["items.0.amount", "items.1.amount", "total"], []),
        (-30.75, [], ["items.0.amount", "items.1.amount", "total"], []),
        (36.59, [], [], []),  # with 19% of tax
        (135.70, [30.75], ["items.0.amount", "items.1.amount"], []),  # with shipping
        (20.50, [30.75], ["items.0.amount", "items.1.amount"], ["total"]),
        (55.00, [], [], ["items", "total"]),
    ],
)
def test_line_items_are_added_up(total, on_page, confirmed, named):
    answer = {"total": total, "items": [item("a", 400, 10.25), item("b", 1, 20.5)]}
    sums = sums_of(answer, on_page, is_whole=True)
    assert (sorted(sums.confirmed), sorted(sums.causes)) == (confirmed, named)
    assert not sums_of(answer, on_page, is_whole=False).causes
    assert not sums_of({"age": total, "items": answer["items"]}, on_page, is_whole=True).causes


def test_descriptions_and_line_items_as_people_type_them():
    fields = schema_of_fields(
        "total:number (the amount due: with tax, in € (gross)); Price (EUR):number, unit:kg|lb (of weight),\n"
        "Lines = list[name:text (as printed), qty : int, kind:[A|B]] (one for each row), tags:list[str]"
    )["properties"]
    assert [*fields] == ["total", "Price (EUR)", "unit", "Lines", "tags"]
    assert fields["total"] == {"type": ["number", "null"], "description": "the amount due: with tax, in € (gross)"}
    assert fields["unit"] == {"enum": ["kg", "lb", None], "description": "of weight"}
    assert fields["Lines"]["items"] == schema_of_fields("name:text (as printed), qty:integer, kind:A|B")
    assert fields["Lines"]["description"] == "one for each row" and fields["tags"]["items"]["type"] == [
        "string",
        "null",
    ]
    assert schema_of_fields("a:[EUR, USD]") == schema_of_fields("a:EUR|USD")
    for typed in ("items:[SKU, QTY]", "items[SKU, QTY:text]", "items:(SKU:str, QTY)", "items:list(SKU, QTY:text)"):
        assert schema_of_fields(typed) == schema_of_fields("items:[SKU:text, QTY:text]")
    for typed, fact in [
        ("items:[name, amount:number", "bracket"),
        ("items:[a:money]", "choose from"),
        ("a:[]", "type"),
        ("status:[paid, open]", "write choices"),
    ]:
        with pytest.raises(QvlError, match=fact):
            schema_of_fields(typed)


def test_no_export_overwrites_what_a_person_changed(batch):
    answer = {"total": "5", "items": [item("a", "1", "5")]}
    exports = ["--xlsx", "t.xlsx", "--csv", "t.csv", "--text-dir", "texts"]
    picture(56, 56).save("in/a.tiff", save_all=True, append_images=[picture(56, 56, 1)])
    batch(ITEMS, [answer], "--limit", 1, *exports)
    book = openpyxl.Workbook()  # as another program saves it, without qvl's name
    book.save("t.xlsx")
    edited = [Path("t.xlsx"), Path("t.csv"), Path("t.items.csv"), *Path("texts").glob("*.txt")]
    for path in edited[1:]:
        path.write_text("source;corrected")
    saved = {path: path.read_bytes() for path in edited}
    batch(ITEMS, [], "--limit", 1, "--pages", 1, *exports)
    assert {path: path.read_bytes() for path in edited} == saved and not [*Path().rglob("*.edited.*")]
    batch(ITEMS, [answer], *exports)
    assert {path: path.with_suffix(f".edited{path.suffix}").read_bytes() for path in edited} == saved
    assert len(table("t.csv")) == len(table("t.items.csv")) == 2 and "kept as t.edited.xlsx" in batch.done.err
    picture(56, 56, 2).save("in/b.png")
    batch(ITEMS, [answer], *exports)
    assert len(table("t.csv")) == 3 and len([*Path().rglob("*.e*.*")]) == len(edited)


def test_no_export_overwrites_another_runs(batch):
    picture(56, 56).save("in/a.png")
    batch("a", [{"a": "January"}], "--csv", "t.csv")
    batch("a", [{"a": "other"}], "--csv", "t.csv", results="other.jsonl")
    batch("a", [], "--csv", "t.csv")
    Path("r.jsonl").unlink()
    shutil.rmtree("in")
    Path("in").mkdir()
    picture(56, 56, 1).save("in/a.png")
    batch("a", [{"a": "February"}], "--csv", "t.csv")
    names = ["t.earlier.csv", "t.earlier-2.csv", "t.earlier-3.csv", "t.csv"]
    assert [table(each)[0]["a"] for each in names] == ["January", "other", "January", "February"]
