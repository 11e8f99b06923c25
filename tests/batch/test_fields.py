"""`qvl batch --fields`, the confidence in each field, XLSX, `--limit` and `--dry-run`."""

import csv
import io
import json
import math
from pathlib import Path

import jsonschema
import numpy as np
import openpyxl
import pytest

from qvl.batch.fields import schema_of_fields
from qvl.errors import QvlError
from qvl.outputs.generation import Generation
from qvl.text.markup import encode_markup
from tests.support.checkpoints import picture
from tests.support.piles import rows_in

RESULTS = Path("r.jsonl")


def script_with_doubts(monkeypatch, *parts):
    """The model writes the strings. Before a pair (text, probability), it gives that text this probability."""
    extend = Generation.extend

    def scripted(generation, logits):
        tokens, rivals = [], {}
        for part in parts:
            if isinstance(part, str):
                tokens += encode_markup(part, generation.tokenizer)
            else:
                rivals[len(tokens)] = generation.tokenizer.encode(part[0])[0], part[1]
        rival, chance = rivals.get(at := len(generation.tokens), (0, 1e-30))
        logits = np.full_like(logits, -100)
        logits[[rival, [*tokens, generation.tokenizer.eos][at]]] = np.log([chance, 1 - chance])
        return extend(generation, logits)

    monkeypatch.setattr(Generation, "extend", scripted)


@pytest.fixture
def batch(command, qwen2, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("scans").mkdir()
    for seed in range(3):
        picture(56, 56, seed).save(f"scans/{seed}.png")
    return lambda *more: command("batch", "scans", "-o", RESULTS, *qwen2.flags, "--temp", 0, *more)


def test_fields_as_people_type_them():
    schema = schema_of_fields(" Invoice no. ,date : Date;total:float,\npaid:bool, currency:EUR | USD, items:list,")
    good = {"Invoice no.": "007", "date": None, "total": 7.5, "paid": True, "currency": "USD", "items": ["desk"]}
    validator = jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker())
    assert validator.is_valid(good) and [*schema["properties"]] == [*good]
    for change in ({"date": "3 May"}, {"total": "7"}, {"currency": "GBP"}, {"Invoice no.": 7}, {"other": 1}):
        assert not validator.is_valid(good | change)
    for fields, fact in [
        ("a, a", "a twice"),
        ("a:money", "choose from text"),
        (" , ", "no field"),
        (":date", "no name"),
    ]:
        with pytest.raises(QvlError, match=fact):
            schema_of_fields(fields)


def test_each_value_has_the_probability_of_its_own_tokens(model, monkeypatch):
    script_with_doubts(
        monkeypatch,
        *('{"a.b":', ("\n", 0.4), ' "x', ("z", 0.2), "y", ("z", 0.1), '", "items": [{"n": 1,2', ("7", 0.3), "34"),
        *(("}", 0.45), ', "s": "\u00e9\\"]"}, {"n": 5', ("0", 0.25), "}], ", '"none": ', ("t", 0.4), 'null, "e": []}'),
    )
    items = {"type": "array", "items": {"type": "object", "properties": {"n": {"type": "integer"}}}}
    result = model.generate(
        "?", json_schema={"type": "object", "properties": {"a.b": {}, "items": items}}, temperature=0
    )
    assert result.parsed == {"a.b": "xy", "items": [{"n": 1234, "s": '\u00e9"]'}, {"n": 5}], "none": None, "e": []}
    want = {"a..b": 0.8 * 0.9, "items.0.n": 0.7, "items.0.s": 1, "items.1.n": 0.75, "none": 0.6, "e": 1}
    assert result.confidence == pytest.approx(want, abs=1e-5)


def test_the_confidence_is_from_before_the_constraint(model):
    """The constraint leaves one value, which a random model would not have written."""
    result = model.generate("?", json_schema={"const": True}, logprobs=True)
    assert result.confidence == {"": pytest.approx(math.exp(sum(each.logprob for each in result.logprobs)), 1e-3)}
    assert result.confidence[""] < 1e-3 and model.generate("?", max_tokens=2).confidence == {}


def test_the_tables(batch, monkeypatch):
    script_with_doubts(
        monkeypatch,
        *('{"number": "007", "check": "=1+1", "date": "2025-03-0', ("9", 0.3), '4", "total": 12.5, '),
        *('"card": 1234567890123456789, "tags": ["a", "', ("c", 0.05), 'b"], "note": "\\u0001_x0041_http://a.b"}'),
    )
    fields = "number, check, date:date, total:number, card:integer, tags:list, note"
    done = batch("--fields", fields, "--xlsx", "scans/t.xlsx", "--csv", "t.csv")
    assert done.status == 0 and "3 with fields to check" in done.err
    row = rows_in(RESULTS)["scans/0.png", None]
    assert row["check"] == ["date"] and row["confidence"]["date"] == 0.7
    titles, cells, *_ = openpyxl.load_workbook("scans/t.xlsx").active.rows
    sheet = {title.value: cell for title, cell in zip(titles, cells, strict=True)}
    want = {"number": "007", "check": "=1+1", "total": 12.5, "card": "1234567890123456789", "qvl.check": "date"}
    assert {name: sheet[name].value for name in want} == want and sheet["check"].data_type == "s"
    assert [name for name, cell in sheet.items() if cell.fill.patternType] == ["date"]
    table = next(csv.DictReader(io.StringIO(Path("t.csv").read_text("utf-8-sig"))))
    assert [*table] == [*sheet] and (table["confidence.tags"], table["confidence.total"]) == ("0.95", "1.0")
    done = batch("--fields", fields, "--xlsx", "t.xlsx")
    assert "already done: 3" in done.err and "skipped" not in done.err


def test_rows_without_a_confidence_resume_and_are_not_taken_for_sure(batch, monkeypatch):
    script_with_doubts(monkeypatch, '{"total": 7}')
    batch("--fields", "total:number", "--limit", 1)
    [row] = rows_in(RESULTS).values()
    RESULTS.write_text(json.dumps({key: row[key] for key in row if key not in ("confidence", "check")}) + "\n")
    assert "already done: 1" in batch("--fields", "total:number", "--csv", "t.csv").err
    checks = [each["check"] for each in csv.DictReader(io.StringIO(Path("t.csv").read_text("utf-8-sig")))]
    assert "no confidence" in checks[0] and checks[1:] == ["", ""]


def test_another_programs_workbook_is_left_alone(batch):
    openpyxl.Workbook().save("mine.xlsx")
    assert "would be lost" in batch("-p", "?", "--xlsx", "mine.xlsx").err
    assert "leave one out" in batch("--fields", "a", "-j", "{}").err


def test_a_cell_beyond_excels_limit_says_so(batch, command):
    batch("-p", "?", "-n", 2, "--limit", 1)
    RESULTS.write_text(json.dumps(json.loads(RESULTS.read_text("utf-8")) | {"text": "\U0001f999" * 20000}))
    assert "cut off" in command("batch", "-o", RESULTS, "--xlsx", "t.xlsx").err
    text = openpyxl.load_workbook("t.xlsx").active["D2"].value
    assert len(text.encode("utf-16-le")) <= 2 * 32767 and text.endswith("the results file has all of it]")


def test_a_dry_run_writes_nothing_and_a_limit_leaves_the_rest(batch):
    flags = ["-p", "?", "-n", 2, "--text-dir", "texts"]
    done = batch(*flags, "--dry-run")
    assert "inputs: 3, pages: 3, to read now: 3\ntime to expect" in done.out and [*Path().iterdir()] == [Path("scans")]
    done = batch(*flags, "--limit", 2)
    assert done.status == 0 and "2 answered" in done.err and "1 not read yet" in done.err
    Path("scans/0.png").rename("scans/moved.png")
    RESULTS.write_bytes(stored := RESULTS.read_bytes() + b'{"sou')
    assert "to read now: 1\n" in batch(*flags, "--dry-run").out and RESULTS.read_bytes() == stored
    assert "3 answered" in batch(*flags, "--limit", 2).err


@pytest.mark.parametrize(
    ("typed", "clean"),
    [
        ("total:number|null, day=date", "total:number, day:date"),
        ("a:[EUR|USD], b:enum(EUR, USD), c:['EUR', 'USD']", "a:EUR|USD, b:EUR|USD, c:EUR|USD"),
        ("a\u3001b\uff1adate", "a, b:date"),
    ],
)
def test_other_spellings_of_types_and_choices(typed, clean):
    assert schema_of_fields(typed) == schema_of_fields(clean)


def test_brackets_hold_a_name_together_and_values_need_one():
    assert [*schema_of_fields("vendor (name: short, address), b")["properties"]] == [
        "vendor (name: short, address)",
        "b",
    ]
    with pytest.raises(QvlError, match="without a name"):
        schema_of_fields("total, EUR|USD")
