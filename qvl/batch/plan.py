"""Planning a run: splitting its inputs into items, and finding those that the results still lack."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from qvl.batch.answering import page_count
from qvl.batch.earlier import migrate_backslashes
from qvl.batch.items import Input, Item, head_of
from qvl.batch.results import Entry, Results
from qvl.errors import QvlError
from qvl.files.plain import exists, with_real_folder
from qvl.media.formats import format_of
from qvl.media.pages import chosen_pages
from qvl.system.progress import with_progress


class BatchPlan(NamedTuple):
    """The items of a run, compared with the results that are already stored."""

    items: list[Item]
    pending: list[Item]  # the items that still need an answer
    changed: list[str]  # the ids of inputs that have changed since some of their rows were written
    unreadable: list[Item]  # items that cannot be read now, but whose earlier answers are kept


def _whole_item(given: Input, per_page: bool) -> Item:
    """Return one item for a whole input, with its fingerprint, or with a fault if a file cannot be read."""
    by_page = per_page and len(given.files) == 1
    try:
        return Item(given, given.fingerprint(by_page), by_page)
    except QvlError as error:
        return Item(given, "", by_page, fault=str(error))


def _follow_moves(wholes: Sequence[Item], results: Results) -> None:
    """Update the id and source in the rows of files that have moved, so that they are not answered again.

    A file keeps its rows if its path is spelt another way, or if it has the content of a file that is gone.
    """
    ids = {each.input.id for each in wholes}
    changes = {}
    # The rows of files that are not among the inputs: by fingerprint if the file is gone and has one, or else by path.
    orphans: dict[str, list[list[Entry]]] = defaultdict(list)
    for old_id, entries in results.entries.items():
        if old_id not in ids and entries[0].source == (old_id,):
            # From another folder than that run's, the id is no path to the file.
            path = _place_of(entries[0], results) if entries[0].origin else old_id
            path = old_id if exists(old_id) and not exists(path) else path
            key = with_real_folder(path) if exists(path) or not entries[0].fingerprint else entries[0].fingerprint
            orphans[key].append(entries)
    for given, fingerprint in ((each.input, each.fingerprint) for each in wholes):
        entries = [
            each
            for each in results.entries.get(given.id, ())
            if each.fingerprint == fingerprint
            and (each.source != given.files or (fingerprint and each.origin and not exists(_place_of(each, results))))
        ]
        if given.files == (given.id,) and given.id not in results.entries:
            found = orphans[with_real_folder(given.id)] or orphans[fingerprint]
            # Among files with the same content, prefer the one with the same name.
            found.sort(key=lambda each: Path(each[0].id).name != Path(given.id).name)
            entries = found.pop(0) if found else []
        for entry, row in zip(entries, results.rows(entries), strict=True):
            changes[entry] = row | {"source": given.source, "id": given.id, "origin": results.origin_of(given)}
    results.replace(changes)


def _place_of(entry: Entry, results: Results) -> str:
    """Return the path at which a row's first file lay."""
    return os.path.normpath(Path(results.folder, entry.origin[0]))


def _check_ids(wholes: Sequence[Item], results: Results) -> None:
    """Refuse an input that has the id of another file's answers, which it would replace as if that file had changed."""
    for whole in wholes:
        for entry in results.entries.get(whole.input.id, ()):
            differs = entry.origin and not entry.error and entry.fingerprint != whole.fingerprint
            if differs and not set(entry.origin).intersection(results.origin_of(whole.input)):
                raise QvlError(
                    f"{results.path} has answers for another {entry.id}, which lay at {_place_of(entry, results)}, and "
                    "they would be lost; give -o another name, or make the ids differ, as by naming the inputs from "
                    "a folder that holds both. If it is the same file, moved and changed, delete its lines"
                )


def _split(whole: Item, rows: Sequence[Entry], retry: bool) -> list[Item]:
    """Split a PDF or TIFF that is answered by page into an item for each chosen page. Other items stay whole.

    `rows` are the stored rows with the same fingerprint. Their page count saves opening the file again.
    """
    name = whole.input.files[0]
    count = next((each.pages for each in rows if each.pages), None)
    if whole.fault or not whole.by_page or format_of(head_of(name)) not in ("pdf", "tiff"):
        return [whole]
    if rows and not count and not retry:
        return [whole._replace(fault=rows[0].error)]
    try:
        count = count or page_count(name)
        return [whole._replace(page=page, pages=count) for page in chosen_pages(whole.input.pages, count or 1, name)]
    except QvlError as error:
        return [whole._replace(pages=count, fault=str(error))]


def plan(inputs: Sequence[Input], results: Results, per_page: bool, retry: bool, loops_fail: bool = False) -> BatchPlan:
    """Return the items of `inputs`, and which of them need an answer. With `retry`, those that failed do too.

    With `loops_fail`, an answer that ended in a loop has failed. This also rewrites the rows of files that have moved.
    """

    def file_progress(description: str) -> Iterator[float]:
        return with_progress(description, (done / len(inputs) for done in range(len(inputs))))

    wholes = [_whole_item(each, per_page) for _, each in zip(file_progress("checking the files"), inputs, strict=True)]
    _check_ids(wholes, results)
    migrate_backslashes(inputs, results)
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
        failed = {
            page
            for page, row in rows.items()
            if row.error or row.incomplete or (loops_fail and row.finish_reason == "loop")
        }
        planned.pending.extend(each for each in parts if each.page not in rows or (retry and each.page in failed))
        if len(rows) < len(old):
            planned.changed.append(whole.input.id)
    return planned
