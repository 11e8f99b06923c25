"""Spares the model the pages that it need not read: blank ones, and those identical to another."""

import hashlib
from collections import deque
from collections.abc import Iterable, Iterator, Sequence

from qvl.batch.answering import media_opener, row_of
from qvl.batch.items import Item, digest_of
from qvl.batch.results import Row
from qvl.batch.run import Rows, Run
from qvl.errors import QvlError
from qvl.media.sources import open_picture
from qvl.ocr.ink import SIDE, is_blank
from qvl.ocr.sheet import drawn, extent_of, length_of
from qvl.system.background import in_parallel

COMPARED_SIDE = 2400  # pixels; pages are compared at more detail than any preset reads


class Screening:
    """Looks at each pending page before the model does. A row's `pixels` is a digest of its page and prompt."""

    def __init__(self, run: Run, pending: Sequence[Item]) -> None:
        self._run = run
        self._pending = pending
        self._media_of = media_opener()
        self._ready: deque[Row] = deque()  # rows that needed no model
        self._digests: dict[tuple[str, int | None], str] = {}  # of the pages that the model is reading
        self._twins: dict[str, list[Item]] = {}  # for each of those digests, the pages that wait for its answer
        pages = {(each.input.id, each.page) for each in pending}
        stored = (
            each
            for each in run.results.all_entries()
            if not each.error and not each.incomplete and (each.id, each.page) not in pages
        )
        rows = run.results.rows(stored if pending else ())
        self._read = {row["pixels"]: (row["id"], row["page"]) for row in rows if "blocks" in row}  # checked ones

    def _earlier_row(self, digest: str) -> Row | None:
        """Return the stored row of an identical page, unless that has been replaced since."""
        if digest not in self._read:
            return None
        results = self._run.results
        id, page = self._read[digest]
        for row in results.rows(each for each in results.entries.get(id, ()) if each.page == page):
            if row.get("pixels") == digest:
                return row
        if results.is_flushed:
            return None
        results.flush()
        return self._earlier_row(digest)

    def _copy(self, row: Row, item: Item) -> Row:
        return row_of(self._run.job, item, row | {"same_as": row.get("same_as", [row["id"], row["page"]])})

    def _looked_at(self, item: Item) -> tuple[Item, str, Row | None]:
        """Return a page's digest, and its row's fields if it is blank or cannot be read. This runs on any thread."""
        try:
            page = open_picture(self._media_of(item)[0])
            pixels = drawn(page, round(COMPARED_SIDE * length_of(page)))
            warnings = [*page.warnings()]
        except QvlError as error:
            return item, "", {"error": str(error)}
        digest = digest_of([hashlib.sha256(pixels.tobytes()).hexdigest(), extent_of(page), item.input.prompt])
        if not is_blank(pixels, round(SIDE * length_of(page))):
            return item, digest, None
        fields = {"text": "", "finish_reason": "stop", "prompt_tokens": 0, "completion_tokens": 0, "blank": True}
        return item, digest, fields | extent_of(page) | ({"warnings": warnings} if warnings else {})

    def for_the_model(self, items: Iterable[Item]) -> Iterator[Item]:
        """Yield the pages that the model must read. The others' rows come from `rows` in time."""
        for item, digest, fields in in_parallel(self._looked_at, items):
            if digest in self._twins:
                self._twins[digest].append(item)
            elif earlier := self._earlier_row(digest):
                self._ready.append(self._copy(earlier, item))
            elif fields:
                self._ready.append(row_of(self._run.job, item, fields))
            else:
                self._twins[digest] = []
                self._digests[item.input.id, item.page] = digest
                yield item

    def _drained(self) -> Iterator[Row]:
        while self._ready:
            yield self._ready.popleft()

    def rows(self) -> Rows:
        """Yield a row for every pending page. The caller must store each before it asks for the next."""
        answered = self._run.answered(self.for_the_model(self._pending))
        try:
            for row in answered:
                key = row["id"], row["page"]
                row["pixels"] = digest = self._digests.pop(key)
                twins = self._twins.pop(digest)
                if "error" not in row:
                    self._read[digest] = key
                yield row
                self._ready.extend(self._copy(row, each) for each in twins)
                yield from self._drained()
        finally:
            answered.close()
        yield from self._drained()
