"""Translates what the model writes into JSON that the grammar accepts, one value at a time.

The grammar stays the only judge of the answer. It is asked what may stand at a place, so no schema is walked here.
Nothing here has state of its own, so a token can be tried without being taken.
"""

import codecs
import contextlib
import json
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Literal, NamedTuple, TypeAlias

from qvl.outputs.values.printed import JSON_NUMBER, Readings, date_readings, number_readings

MAX_COPY_BYTES = 64
END = b"\xff"  # stands for the end of the answer; UTF-8 has no such byte
NO_VALUE = ("", "null", "none", "n/a", "-")
_QUOTE, _BACKSLASH, _NEWLINE = b'"\\\n'
_BEFORE_A_VALUE = b":[,>"  # the last ends the tag of a tool's parameter
# A bare number, or its start. It may have signs, brackets, a currency and marks between its digits.
_OTHER = rb"$\x80-\xff"  # currencies, and the typographic minus, spaces and apostrophe
_BARE = re.compile(
    rb"([-+(%s][-+(%s ]{0,7})?(\d+(([.,' ]|[\x80-\xff]{2,3})\d+)*" % (_OTHER, _OTHER)
    + rb"([.,']|[eE][+-]?\d*|[km],?|[.,]?( ?[-)%%%s]{1,4})? ?[A-Z]{0,3}\)?,?))?" % _OTHER
)
_NONSENSE = re.compile(r"[\ufffd{}|^`\x7f]|[^\w\s]{5}")
_NULLS = (b'"null"', b'"NULL"')  # "Null" is a name
_TAIL = re.compile(rb"[,. ]*\Z")

# "null" is a string that may yet become "null". "bare" is a number without quotes, and "number" one in quotes.
Kind: TypeAlias = Literal["null", "date", "number", "bare"]


class Copy(NamedTuple):
    """A value as the model wrote it, and what stands in the answer in its place."""

    written: bytes  # with any quotes
    output: bytes  # JSON; empty if nothing fits the schema, so that the model has to write the value again
    printed: str = ""  # of a number or a date
    is_date: bool = False
    readings: Mapping[str, str] = {}  # see `Readings.values`; a number that is plain JSON has them too
    outputs: Mapping[str, bytes] = {}  # the JSON for each of the readings that the schema allows
    doubt: str = ""
    is_plain: bool = False  # whether it is a number of JSON's own, and no copy


Piece: TypeAlias = bytes | Copy


class State(NamedTuple):
    """How far the model has come in its JSON."""

    last: int = ord(":")  # the last byte outside strings that is no white space
    in_string: bool = False
    is_escaped: bool = False
    kind: Kind | None = None  # of the value that is being held back
    held: bytes = b""  # that value so far, with any opening quote
    is_strict: bool = False  # whether the next value must be as the grammar has it, since its copy was of no use

    @property
    def awaits_value(self) -> bool:
        """Whether a value may start here. A key may too, which the grammar tells apart."""
        return not self.in_string and not self.kind and self.last in _BEFORE_A_VALUE

    @property
    def may_go_on(self) -> bool:
        """Whether the copy in quotes may still become a number or a date, or say in a few words that there is none."""
        text = codecs.getincrementaldecoder("utf-8")("replace").decode(self.held[1:])
        has_too_many_digits = self.kind == "date" and re.search(r"\d{9}", text)
        return len(self.held) < MAX_COPY_BYTES and not has_too_many_digits and not _NONSENSE.search(text)


def output_of(pieces: list[Piece]) -> bytes:
    return b"".join(each.output if isinstance(each, Copy) else each for each in pieces)


class Translation:
    """The translation of one token.

    `accepts` says whether the grammar allows some bytes after the answer so far. `is_plain` says whether a bare number
    means what it does in JSON.
    """

    def __init__(self, state: State, accepts: Callable[[bytes], bool], is_plain: Callable[[str], bool]) -> None:
        self.state = state
        self.pieces: list[Piece] = []
        self._accepts = accepts
        self._is_plain = is_plain
        self._has_failed = False  # then the rest of the token is dropped, as it follows a value that is not there

    def accepts(self, data: bytes) -> bool:
        """Return whether the grammar allows these bytes after the pieces."""
        return self._accepts(output_of(self.pieces) + data)

    def takes_numbers(self) -> bool:
        """Return whether a number may start here, and not just as the start of free text."""
        first = next((each for each in b"1234567890-" if self.accepts(bytes([each]))), None)
        return first is not None and not self.accepts(bytes([first]) + b"x")

    def _kind_of_string(self) -> Kind | None:
        if not self.accepts(b'"'):
            return "number" if self.takes_numbers() else None
        if self.accepts(b'"2024-02-28"') and not self.accepts(b'"2024-02-30'):
            return "date"
        return "null" if self.accepts(b'"nulx') and not self.accepts(b"{") else None

    def add(self, data: bytes) -> "Translation":
        for byte in data:
            self._add(byte)
        return self

    def _add(self, byte: int) -> None:
        data = bytes([byte])
        if self.state.kind == "bare" and self._goes_on_with(data):
            self.state = self.state._replace(held=self.state.held + data)
            return
        held = self.state.held if self.state.kind == "bare" else b""
        self.end()
        if held and (data.isalnum() or data == b".") and not output_of(self.pieces).endswith(held):
            self.pieces.append(b" ")  # so that the grammar refuses what would join the converted number
        if self._has_failed:
            self.pieces.append(Copy(data, b""))
            return
        state = self.state
        if state.in_string:
            self._add_to_string(byte)
            return
        kind: Kind | None = None
        if state.awaits_value and not state.is_strict:
            is_bare = byte != _QUOTE and _BARE.fullmatch(data) and self.takes_numbers()
            kind = "bare" if is_bare else self._kind_of_string() if byte == _QUOTE else None
        if not data.isspace():
            self.state = State(
                state.last if kind == "bare" else byte, byte == _QUOTE, kind=kind, held=data if kind else b""
            )
        if not kind:
            self.pieces.append(data)

    def _goes_on_with(self, data: bytes) -> bool:
        """Return whether a byte belongs to the bare number. In a list, a comma means what it does in JSON."""
        held = self.state.held
        if held.endswith(b",") and self.state.last in b"[,":
            return False
        return len(held) < MAX_COPY_BYTES and bool(_BARE.fullmatch(held + data))

    def _add_to_string(self, byte: int) -> None:
        state = self.state
        # No JSON string has a new line, so a quote in free text, as before a tool call, misleads only until the next.
        is_over = (byte == _QUOTE and not state.is_escaped) or byte == _NEWLINE
        held = state.held + bytes([byte])
        self.state = state._replace(in_string=not is_over, is_escaped=byte == _BACKSLASH and not state.is_escaped)
        if state.kind == "null" and held in _NULLS and not self.accepts(held + b":"):  # which a key would take
            is_nullable = self.accepts(b"null")
            self._put(Copy(held, b"null") if is_nullable else Copy(held, held, doubt='the model wrote "null"'))
        elif (
            not state.kind
            or byte < ord(" ")
            or (state.kind == "null" and not any(each[:-1].startswith(held) for each in _NULLS))
        ):
            self._put(held)
        elif is_over:
            self._put(self._converted(held, _text_of(held)))
        else:
            self.state = self.state._replace(held=held)

    def _put(self, piece: Piece) -> None:
        self.pieces.append(piece)
        self.state = self.state._replace(kind=None, held=b"")
        if isinstance(piece, Copy) and not piece.output:
            self.state = State(is_strict=True)
            self._has_failed = True

    def end(self) -> "Translation":
        """End a bare number. A comma or a point after it is left out if the grammar bans that."""
        if self.state.kind == "bare":
            held = self.state.held
            number = _TAIL.sub(b"", held)
            self._put(self._converted(number, number.decode(errors="replace")))
            tail = held[len(number) :]
            is_kept = not self._has_failed and self.accepts(tail)
            self.pieces += [tail if is_kept else Copy(tail, b"")] if tail else []
            if not self._has_failed:
                self.state = State(ord(",") if is_kept and b"," in tail else ord("0"))
        return self

    def _converted(self, written: bytes, printed: str) -> Copy:
        """Return a finished copy, with the first JSON that the schema allows: its value, null, or its first digits."""
        is_date = self.state.kind == "date"
        if is_date and not re.fullmatch(r"\d{4}-\d\d-\d\d", printed) and self.accepts(written):  # in another branch
            return Copy(written, written)
        is_plain = self.state.kind == "bare" and bool(JSON_NUMBER.fullmatch(printed)) and self._is_plain(printed)
        readings = date_readings(printed) if is_date else number_readings(printed)
        values = {".": printed} if is_plain else readings.values
        allowed = {key: next(filter(self._is_whole, _spellings(each, is_date)), b"") for key, each in values.items()}
        if outputs := {key: output for key, output in allowed.items() if output}:
            doubt = f"{printed} may be cut off" if re.search(rb"[\d ]-\Z", written) else readings.doubt  # as 100-20 is
            return Copy(
                written, next(iter(outputs.values())), printed, is_date, readings.values, outputs, doubt, is_plain
            )
        shortened = [] if is_date else [each for value in values.values() for each in _with_fewer_decimals(value)]
        output = next(filter(self._is_whole, [*shortened, b"null"] if is_plain else [b"null", *shortened]), b"")
        if output == b"null" and printed.lower() in NO_VALUE:
            return Copy(written, output)
        return Copy(written, output, printed, is_date, doubt=_fault(printed, readings, is_date))

    def _is_whole(self, value: bytes) -> bool:
        """Return whether the grammar allows this value, and not only as the start of a longer one."""
        return any(self.accepts(value + end) for end in (b",", b"}", b"]", b"\n", END))


def _text_of(string: bytes) -> str:
    with contextlib.suppress(ValueError):
        return json.loads(string).encode(errors="replace").decode().strip()
    return string[1:-1].decode(errors="replace")


def _spellings(value: str, is_date: bool) -> Iterator[bytes]:
    """Yield a reading as JSON. An integer has to do without the zeros of 640.00."""
    yield (f'"{value}"' if is_date else value).encode()
    if JSON_NUMBER.fullmatch(value) and re.fullmatch(r"-?\d+\.\d*0", value):
        yield value.rstrip("0").removesuffix(".").encode()


def _with_fewer_decimals(value: str) -> list[bytes]:
    whole, _, decimals = ("" if "e" in value.lower() else value).partition(".")
    return [f"{whole}.{decimals[:count]}".removesuffix(".").encode() for count in reversed(range(len(decimals)))]


def _fault(printed: str, readings: Readings, is_date: bool) -> str:
    if readings.values:
        return f"the model wrote {printed}, which the field's type or bounds do not allow"
    return f'the model wrote "{printed}", which is not {"one whole date" if is_date else "one number"}'
