"""Which items a run has, and which of them its results still lack."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from qvl.batch.inputs import head_of
from qvl.batch.items import Input, Item
from qvl.batch.reading import ISOLATED
from qvl.batch.results import Entry, Results
from qvl.errors import QvlError
from qvl.files.plain import exists
from qvl.media.formats import format_of
from qvl.media.pages import chosen_pages
from qvl.media.pictures import Document
from qvl.media.sources import Attachment, open_file
from qvl.progress import following

log = logging.getLogger("qvl")


class Plan(NamedTuple):
    items: list[Item]
    pending: list[Item]
    changed: int  # inputs that have rows from an earlier content


def _whole(given: Input, per_page: bool) -> Item:
    by_page = per_page and len(given.files) == 1
    try:
        return Item(given, given.fingerprint(by_page), by_page)
    except QvlError as error:
        return Item(given, "", by_page, fault=str(error))


def _follow_moves(wholes: Sequence[Item], results: Results) -> None:
    """A file whose folder has moved, or is spelt another way, keeps its rows: it has its old name and content."""
    ids, strays, names = {each.input.id for each in wholes}, defaultdict(list), {}
    for old, entries in results.entries.items():
        if old not in ids:
            strays[entries[0].fingerprint, Path(old).name].append(old)
    for given, fingerprint in ((each.input, each.fingerprint) for each in wholes):
        if given.id == given.source and given.id not in results.entries:
            for old in strays.get((fingerprint, Path(given.id).name), ()):
                if old not in names and (not exists(old) or (fingerprint and Path(old).samefile(given.id))):
                    names[old] = given.id, given.source
                    break
    results.rename(names)


def _split(whole: Item, rows: Sequence[Entry], retry: bool) -> list[Item]:
    """`rows` are those of this content. They spare opening the file again."""
    name, count = whole.input.files[0], next((each.pages for each in rows if each.pages), None)
    if whole.fault or not whole.by_page or format_of(head_of(name)) not in ("pdf", "tiff"):
        return [whole]
    if rows and not count and not retry:
        return [whole._replace(fault=rows[0].error)]
    try:
        if not count and isinstance(document := open_file(Attachment(name), name, ISOLATED), Document):
            count = document.count
        return [whole._replace(page=page, pages=count) for page in chosen_pages(whole.input.pages, count or 1, name)]
    except QvlError as error:
        return [whole._replace(pages=count, fault=str(error))]


def plan(inputs: Sequence[Input], results: Results, per_page: bool, retry: bool) -> Plan:
    def with_progress(description: str) -> Iterator[float]:
        return following(description, (done / len(inputs) for done in range(len(inputs))))

    wholes = [_whole(each, per_page) for _, each in zip(with_progress("checking the files"), inputs, strict=True)]
    _follow_moves(wholes, results)
    items, pending, changed = [], [], 0
    for _, whole in zip(with_progress("counting pages"), wholes, strict=True):
        old = results.entries.get(whole.input.id, [])
        rows = {each.page: each for each in old if each.fingerprint == whole.fingerprint}
        parts = _split(whole, [*rows.values()], retry)
        lost = old if whole.fault else [*rows.values()] if parts[0].fault else []
        if any(not each.error for each in lost):  # such as a drive that is not mounted
            log.warning("warning: the earlier rows of %s are kept: %s", whole.input.id, parts[0].fault)
            continue
        items += parts
        pending += [each for each in parts if each.page not in rows or (retry and rows[each.page].error)]
        changed += len(rows) < len(old)
    return Plan(items, pending, changed)
