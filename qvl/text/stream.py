"""From tokens' bytes to pieces of text that hold whole characters and nothing of a stop string."""

import codecs
from collections.abc import Sequence


class TextStream:
    def __init__(self, stops: Sequence[str], skipped: str = "", until: str = "") -> None:
        """The bytes are known to start with `skipped`, which is left out. After `until`, nothing stops the text."""
        self._stops = [*stops, until] if stops and until else stops
        self._until = until
        self._held = ""
        self._to_skip = len(skipped.encode())
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self.stopped = False

    def add(self, data: bytes, last: bool = False) -> str:
        """The text that is now sure to be part of the answer."""
        if self.stopped:
            return ""
        data, self._to_skip = data[self._to_skip :], max(0, self._to_skip - len(data))
        text = self._held + self._decoder.decode(data, last)
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            if not (self._until and text.startswith(self._until, min(found))):
                self.stopped = True
                return text[: min(found)]
            self._stops = ()
        starts = range(0 if last else len(text))
        sure = next((at for at in starts if any(stop.startswith(text[at:]) for stop in self._stops)), len(text))
        self._held = text[sure:]
        return text[:sure]
