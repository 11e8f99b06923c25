"""Measure `qvl batch --fields` on invoices whose values are known: how many are right, and what `check` finds.

    python -m bench.fields WORK [--invoices 8] -- -hf HuggingFaceTB/SmolVLM-500M-Instruct --image-max-tokens 320

Each invoice is read as a PDF, as a scan and as a poor scan; once with types, and once with every field as text. Flags
after `--` choose the model.
"""

import argparse
import itertools
import json
import random
import re
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

from rapidfuzz import fuzz

from bench.invoices import COUNTRIES, invoice, scanned

FIELDS = "invoice_number, date:date, total:number, items:[name, quantity:integer, amount:number]"
KINDS = {"pdf": "PDFs", "scan": "Scans", "poor": "Poor scans"}


class Field(NamedTuple):
    is_right: bool
    is_checked: bool  # whether `check` names it
    is_right_as_text: bool  # whether it is a date or a number that the model copied rightly when asked for text


def likeness(item: dict[str, Any], true: dict[str, Any]) -> float:
    names = fuzz.ratio(item["name"] or "", true["name"]) / 100
    return (
        names
        + 0.6 * (str(item["quantity"]) == str(true["quantity"]))
        + fuzz.ratio(str(item["amount"]), str(true["amount"])) / 100
    )


def paired(row: dict[str, Any], truth: dict[str, Any]) -> list[tuple[str, Any, str | None]]:
    """Return each value of the invoice or the row: its name in the one, its value in the row, and its name there.

    Line items are paired by likeness, so that one that is skipped does not make those after it wrong.
    """
    parsed = row.get("parsed", {})
    items, pairs = parsed.get("items") or [], {}
    columns = ("name", "quantity", "amount")
    true = [
        {each: truth[f"items.{at}.{each}"] for each in columns}
        for at in range(len(truth))
        if f"items.{at}.name" in truth
    ]
    for ours, theirs in sorted(
        itertools.product(range(len(items)), range(len(true))), key=lambda at: -likeness(items[at[0]], true[at[1]])
    ):
        if theirs not in pairs and ours not in pairs.values():
            pairs[theirs] = ours
    values = [(name, parsed.get(name), name) for name in truth if "." not in name]
    values += [
        (f"items.{at}.{each}", items[pairs[at]][each], f"items.{pairs[at]}.{each}") for at in pairs for each in columns
    ]
    # A line that is missing or invented is one wrong value, which `check` can name only as the whole list.
    return values + [("items", "a line", "items")] * abs(len(items) - len(true))


def without_currency(text: str | None) -> str:
    return re.sub(r"[$£€]|USD|GBP|EUR|CHF|Fr\.|\s", "", text or "")


def fields_of(
    row: dict[str, Any], as_text: dict[str, Any], truth: dict[str, Any], printed: dict[str, str]
) -> list[Field]:
    texts = {name: value for name, value, _ in paired(as_text, truth)}
    return [
        Field(
            value == truth.get(name),
            own_name in row.get("check", ()) or "error" in row,
            name in printed and without_currency(texts.get(name)) == without_currency(printed[name]),
        )
        for name, value, own_name in paired(row, truth)
    ]


def share(flags: list[bool]) -> str:
    return f"{sum(flags)} of {len(flags)} ({sum(flags) / max(len(flags), 1):.0%})"


def summary(invoices: list[list[Field]]) -> list[str]:
    fields = [each for own in invoices for each in own]
    right = [own for own in invoices if all(each.is_right for each in own)]
    return [
        share([each.is_right for each in fields]),
        share([each.is_right for each in fields if each.is_right_as_text]),
        share([each.is_checked for each in fields if not each.is_right]),
        share([not any(each.is_checked for each in own) for own in right]),
    ]


def read(folder: Path, results: Path, fields: str, model: list[str]) -> dict[str, dict[str, Any]]:
    """Run the command, and return its rows by the names of their files."""
    command = [
        "batch",
        folder,
        "-o",
        results,
        "--xlsx",
        results.with_suffix(".xlsx"),
        "--fields",
        fields,
        "--temp",
        "0",
    ]
    subprocess.run([sys.executable, "-m", "qvl", *command, "-n", "400", *model], check=False)
    return {Path(row["id"]).stem: row for row in map(json.loads, results.read_text("utf-8").splitlines())}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", type=Path)
    parser.add_argument("--invoices", type=int, default=8, help="for each of the five countries")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("model", nargs="+")
    flags = parser.parse_intermixed_args()
    (folder := flags.work / "invoices").mkdir(parents=True, exist_ok=True)
    known = {}
    for locale, country in COUNTRIES.items():
        for name in (f"{locale}-{number}" for number in range(flags.invoices)):
            pdf, *known[name] = invoice(country, rng := random.Random(f"{flags.seed} {name}"))
            (folder / f"pdf-{name}.pdf").write_bytes(pdf)
            scanned(pdf, rng, is_poor=False).save(folder / f"scan-{name}.jpg", quality=80)
            scanned(pdf, rng, is_poor=True).save(folder / f"poor-{name}.jpg", quality=35)
    typed = read(folder, flags.work / "typed.jsonl", FIELDS, flags.model)
    texts = read(folder, flags.work / "text.jsonl", re.sub(r":\w+", "", FIELDS), flags.model)
    scored = {
        title: [fields_of(typed[f"{kind}-{name}"], texts[f"{kind}-{name}"], *known[name]) for name in known]
        for kind, title in KINDS.items()
    }
    scored["PDFs and scans"] = scored["PDFs"] + scored["Scans"]
    print("| Invoices | Right | Of those read rightly as text | Wrong values named | Right invoices left alone |")
    for title, invoices in scored.items():
        print(f"| {title} | {' | '.join(summary(invoices))} |")


if __name__ == "__main__":
    main()
