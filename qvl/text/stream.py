"""Incremental detokenization: turns tokens' bytes into text deltas, and detects stop strings."""

import codecs
from collections.abc import Sequence


class TextStream:
    """A streaming UTF-8 decoder that ends at a stop string.

    It holds back incomplete characters, and any text that could be the start of a stop string.
    """

    def __init__(self, stops: Sequence[str], skipped: str = "", until: str = "", keeps_stop: bool = False) -> None:
        """`skipped` is a known prefix of the bytes, which is dropped. Once `until` appears, `stops` no longer apply."""
        self._stops = [*stops, until] if stops and until else stops
        self._until = until
        self._keeps_stop = keeps_stop
        self._longest = max(map(len, self._stops), default=0)
        self._held = ""
        self._to_skip = len(skipped.encode())
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self.stopped = ""  # the stop string that has ended the text, if one has

    def add(self, data: bytes, last: bool = False, may_stop: bool = True) -> str:
        """Take more bytes, and return the new text that is safe to emit. `last` flushes what was held back."""
        if self.stopped:
            return ""
        skip = min(self._to_skip, len(data))
        self._to_skip -= skip
        data = data[skip:]
        text = self._held + self._decoder.decode(data, last)
        if may_stop and (stop_positions := [at for stop in self._stops if (at := text.find(stop)) >= 0]):
            if not (self._until and text.startswith(self._until, min(stop_positions))):
                self.stopped = next(stop for stop in self._stops if text.startswith(stop, min(stop_positions)))
                return text[: min(stop_positions)] + self.stopped * self._keeps_stop
            self._stops = ()
        # Hold back the longest suffix that is only a prefix of a stop string.
        starts = range(max(0, len(text) - self._longest), 0 if last else len(text))
        safe = next((at for at in starts if any(stop[:-1].startswith(text[at:]) for stop in self._stops)), len(text))
        self._held = text[safe:]
        return text[:safe]
