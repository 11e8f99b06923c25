"""Settles the ambiguous values of one answer by the rest of it, by its pages' text and by the locale."""

import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from qvl.options.settings import Settings
from qvl.outputs.confidence import leaves_in, strings_in
from qvl.outputs.values.conventions import Conventions, are_several, votes_in, votes_of_numbers
from qvl.outputs.values.copying import Copy, Piece


class Value(NamedTuple):
    """What is known of one converted value."""

    printed: str  # as the model copied it; "" unless it is a number or a date
    is_date: bool
    doubt: str  # one that no convention removes
    is_plain: bool = False  # whether it is taken as JSON means it
    readings: Mapping[str, str] = {}  # those among which other evidence may still choose
    ambiguity: str = ""

    @property
    def cause(self) -> str:
        """Why a person should check the value, or ""."""
        return self.doubt or self.ambiguity


class Transcript:
    """The pieces of one answer. From the first ambiguous value on, its text is held back until it ends.

    `page_text` is the text layer of the prompt's pages, and `has_pictures` says whether there is anything to copy from.
    """

    def __init__(self, settings: Settings, page_text: str, has_pictures: bool) -> None:
        self._settings = settings
        self._page_text = page_text
        self._may_copy = has_pictures or settings.locale is not None
        self._pieces: list[Piece] = []
        self._released = 0  # pieces

    def add(self, pieces: Iterable[Piece]) -> None:
        self._pieces += pieces

    def is_plain(self, number: str) -> bool:
        """Return whether a bare number means what it does in JSON. A last zero, as in 1.250, shows a copy."""
        return not (self._settings.as_printed or (self._may_copy and number.endswith("0")))

    def _is_open(self, piece: Piece) -> bool:
        return isinstance(piece, Copy) and are_several(piece.readings[each] for each in piece.outputs)

    def settled(self) -> bytes:
        """Return the bytes of the answer that have become final."""
        start = self._released
        while self._released < len(self._pieces) and not self._is_open(self._pieces[self._released]):
            self._released += 1
        return self._output(self._pieces[start : self._released])

    def rest(self) -> bytes:
        """Return the bytes that were held back. Call it when the answer has ended."""
        start, self._released = self._released, len(self._pieces)
        return self._output(self._pieces[start:])

    def _output(self, pieces: list[Piece]) -> bytes:
        return b"".join(
            each if isinstance(each, bytes) else self._settle(each)[0] if self._is_open(each) else each.output
            for each in pieces
        )

    @functools.cached_property
    def conventions(self) -> Conventions:
        """What the finished answer and its pages show."""
        copies = [each for each in self._pieces if isinstance(each, Copy)]
        strings = strings_in(self.as_written())
        text = "\n".join([self._page_text, *strings, *(each.printed for each in copies)])
        return Conventions(votes_in(text) + votes_of_numbers(each.readings for each in copies), self._settings.locale)

    def _settle(self, copy: Copy) -> tuple[bytes, Value]:
        """Return a copy's final JSON, and what is known of it."""
        value = Value(copy.printed, copy.is_date, copy.doubt, copy.is_plain)
        if not copy.outputs or not are_several(copy.readings.values()):
            return copy.output, value
        shown = self.conventions.choice(copy.printed, copy.readings)
        is_other = not shown.doubt and copy.outputs.get(shown.convention) != copy.output
        if is_other and shown.convention not in copy.outputs:
            return copy.output, value._replace(doubt=f"{copy.printed} may be {copy.readings[shown.convention]}")
        if value.is_plain:
            return copy.output, value._replace(doubt=shown.doubt * self._may_copy)
        readings = {each: copy.readings[each] for each in copy.outputs}
        chosen = self.conventions.choice(copy.printed, readings)
        return copy.outputs[chosen.convention], value._replace(readings=readings, ambiguity=chosen.doubt)

    def _stand_ins(self) -> Iterator[bytes]:
        for piece in self._pieces:
            if isinstance(piece, bytes):
                yield piece
            elif piece.output and piece.written.startswith(b'"'):
                yield piece.written
            else:
                yield (b"0" if piece.output else b" ") * len(piece.written)

    def as_written(self) -> bytes:
        """Return JSON with the answer's structure, in which each byte has the place at which the model wrote it."""
        return b"".join(self._stand_ins())

    def values(self) -> dict[str, Value]:
        """Return the converted values of a complete JSON answer, by names such as "items.0.price"."""
        names = {leaf.start(): name for name, leaf in leaves_in(self.as_written())}
        values = {}
        failed = None  # a copy that was of no use, before the value that the model then had to write
        at = 0
        for piece in self._pieces:
            if failed and at in names:
                values[names[at]] = Value(failed.printed, failed.is_date, failed.doubt)
                failed = None
            elif isinstance(piece, Copy) and not piece.output:
                failed = piece if piece.doubt else failed
            elif isinstance(piece, Copy) and at in names and (piece.printed or piece.doubt):
                values[names[at]] = self._settle(piece)[1]
            at += len(piece if isinstance(piece, bytes) else piece.written)
        return values

    def doubts(self) -> list[str]:
        """Return the doubts about all values, without their names. This serves tool calls too."""
        values = (self._settle(each)[1] for each in self._pieces if isinstance(each, Copy))
        return [*dict.fromkeys(each.cause for each in values if each.cause)]
