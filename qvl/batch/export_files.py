"""Puts an export's files in place, and overwrites neither what a person has changed nor another run's export."""

import contextlib
import functools
import os
from collections.abc import Callable, Sequence
from pathlib import Path

from qvl.batch.items import digest_of
from qvl.batch.journal import Journal, folded, keep
from qvl.batch.results import Entry, Results
from qvl.files.plain import exists, replacing, with_slashes
from qvl.files.stamps import file_digest
from qvl.system.notices import note

JOURNAL = ".qvl-exports.jsonl"  # in each folder with exports, for all the runs that write there
SAMPLED_INPUTS = 8


def is_export(path: Path) -> bool:
    """Return whether a run has exported to this path, whatever has been saved there since."""
    real = Path(os.path.realpath(path))
    return folded(real.name) in Journal(real.with_name(JOURNAL)).records


class ExportFiles:
    """Writes the exports of one results file. A file is this run's if it was made from these results."""

    def __init__(self, results: Results) -> None:
        self._results = results
        self._journal_in = functools.cache(lambda folder: Journal(folder / JOURNAL))

    def _run_id(self, folder: Path) -> str:
        place = os.path.realpath(self._results.path)
        with contextlib.suppress(ValueError):  # on Windows, no relative path leads to another drive
            place = os.path.relpath(place, folder)
        return digest_of([with_slashes(place), self._results.run])

    def put(self, path: Path, entries: Sequence[Entry], write: Callable[[Path], object] | None) -> None:
        """Make `path` the export of these rows, which `write` writes to the path that it is given. None removes it.

        If the export has not changed since it was last written, the file stays as it is, with any edits.
        """
        path = Path(os.path.realpath(path))
        journal, run = self._journal_in(path.parent), self._run_id(path.parent)
        record = dict(journal.records.get(folded(path.name), {}))
        inputs = [each.fingerprint for each in entries]
        # The results may have been deleted, and begun again on other inputs.
        is_ours = record.get("id") == run and (not record["inputs"] or not {*record["inputs"]}.isdisjoint(inputs))
        with replacing(path) as temporary:
            if write:
                write(temporary)
            digest = file_digest(temporary) if write else None
            present = file_digest(path) if exists(path) else None
            if is_ours and record.get("written") == digest and (present or not write):
                if present != digest:
                    note(f"{path} keeps your changes, since its rows have not changed")
                temporary.unlink(missing_ok=True)
                return
            if present not in (None, digest):
                journal.keep_if_edited(path.name, path) if is_ours else keep(path, "earlier", "what was there")
            if write:
                sample = [each for each in dict.fromkeys(inputs) if each][:SAMPLED_INPUTS]
                journal.record(path.name, run, inputs=sample, written=None, hashes={path.name: digest})
            else:
                path.unlink(missing_ok=True)
        if write or record:
            journal.record(path.name, run, written=digest, **({} if write else {"inputs": []}))
