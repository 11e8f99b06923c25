"""Which items a run has, and which of them its results still lack."""

import os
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
from qvl.system.progress import with_progress


class BatchPlan(NamedTuple):
    items: list[Item]
    pending: list[Item]
    changed: list[str]  # the ids that have rows from an earlier content
    unreadable: list[Item]  # now, though they have answers from before. Those are kept.


def _whole(given: Input, per_page: bool) -> Item:
    by_page = per_page and len(given.files) == 1
    try:
        return Item(given, given.fingerprint(by_page), by_page)
    except QvlError as error:
        return Item(given, "", by_page, fault=str(error))


def _file_key(path: str) -> str:
    """The same however its folder is spelt."""
    return str(Path(os.path.realpath(Path(path).parent), Path(path).name))


def _turn_backslashes(inputs: Sequence[Input], results: Results) -> None:
    """Earlier results from Windows have backslashes in their paths, and in the ids that are made of those."""
    by_id = {each.id: each for each in inputs}
    changes = {}
    for old, entries in results.entries.items():
        given = by_id.get(old) or by_id.get(old.replace("\\", "/"))
        if not given or (given.id != old and given.id in results.entries):
            continue
        stale = [each for each in entries if each.source != given.files == tuple(map(_turned, each.source))]
        for entry, row in zip(stale, results.rows(stale), strict=True):
            changes[entry] = row | {"source": given.source, "id": given.id}
    results.replace(changes)


def _turned(path: str) -> str:
    """Outside Windows a backslash may be part of a file's name."""
    return path if os.sep == "/" and exists(path) else path.replace("\\", "/")


def _follow_moves(wholes: Sequence[Item], results: Results) -> None:
    """A file keeps its rows if its path is spelt another way, or if its content has gone from an earlier path."""
    ids = {each.input.id for each in wholes}
    changes = {}
    strays: dict[str, list[list[Entry]]] = defaultdict(list)
    for old, entries in results.entries.items():
        if old not in ids and entries[0].source == (old,):
            strays[_file_key(old) if exists(old) or not entries[0].fingerprint else entries[0].fingerprint].append(
                entries
            )
    for given, fingerprint in ((each.input, each.fingerprint) for each in wholes):
        entries = [
            each
            for each in results.entries.get(given.id, ())
            if each.fingerprint == fingerprint and each.source != given.files
        ]
        if given.files == (given.id,) and given.id not in results.entries:
            found = strays[_file_key(given.id)] or strays[fingerprint]
            found.sort(key=lambda each: Path(each[0].id).name != Path(given.id).name)  # of equals, the namesake
            entries = found.pop(0) if found else []
        for entry, row in zip(entries, results.rows(entries), strict=True):
            changes[entry] = row | {"source": given.source, "id": given.id}
    results.replace(changes)


def _split(whole: Item, rows: Sequence[Entry], retry: bool) -> list[Item]:
    """`rows` are those of this content. They spare opening the file again."""
    name = whole.input.files[0]
    count = next((each.pages for each in rows if each.pages), None)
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


def plan(inputs: Sequence[Input], results: Results, per_page: bool, retry: bool) -> BatchPlan:
    def file_progress(description: str) -> Iterator[float]:
        return with_progress(description, (done / len(inputs) for done in range(len(inputs))))

    wholes = [_whole(each, per_page) for _, each in zip(file_progress("checking the files"), inputs, strict=True)]
    _turn_backslashes(inputs, results)
    _follow_moves(wholes, results)
    planned = BatchPlan([], [], [], [])
    for _, whole in zip(file_progress("counting pages"), wholes, strict=True):
        old = results.entries.get(whole.input.id, [])
        rows = {each.page: each for each in old if each.fingerprint == whole.fingerprint}
        parts = _split(whole, [*rows.values()], retry)
        # An error must not replace answers that may still hold, as when a drive is not mounted.
        valid = [each for each in old if each.source == whole.input.files] if whole.fault else rows.values()
        if parts[0].fault and any(not each.error for each in valid):
            planned.unreadable.append(parts[0])
            continue
        planned.items.extend(parts)
        planned.pending.extend(each for each in parts if each.page not in rows or (retry and rows[each.page].error))
        planned.changed.extend([whole.input.id] * (len(rows) < len(old)))
    return planned
