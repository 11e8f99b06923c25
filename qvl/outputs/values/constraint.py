"""The constraint of a JSON answer or a tool call, which lets the model leave the grammar to copy a printed value."""

import functools
import re
from typing import NamedTuple

import numpy as np

from qvl.outputs.boundaries import LIKELY, probable
from qvl.outputs.constraints import Constraint
from qvl.outputs.values.copying import END, Copy, Piece, State, Translation, output_of
from qvl.outputs.values.settling import Transcript

# These are always tried in a copy, so that it can end, however unlikely the model finds them.
_ENDINGS = (b'"', b",", b"}", b"]", b"\n", END)


class _Step(NamedTuple):
    """What a token would do."""

    state: State
    pieces: list[Piece]


class CopyingConstraint(Constraint):
    """The matcher is given each value only when it is finished and converted, so the answer is always valid.

    While the model's text is as the grammar has it, the mask is the grammar's. A banned token is allowed too if the
    model finds it likely, and it starts or continues a copy.
    """

    def __init__(self, grammar: Constraint, transcript: Transcript) -> None:
        super().__init__(grammar.matcher.deep_copy(), grammar.opening, grammar.boundaries)
        self.transcript = transcript
        self._state = State()
        self._ahead = b""  # what the matcher has consumed beyond the finished pieces, a token for each byte
        self._accepts = functools.cache(self._grammar_accepts)  # until the next token is taken

    def _byte_tokens(self, data: bytes) -> list[int]:
        """Return a token for each byte. An end token stands for `END`, and for a byte that has no token."""
        token_of, end = self.boundaries.token_of, min(self.boundaries.end_tokens)
        return [end if data[at] == END[0] else token_of.get(data[at : at + 1], end) for at in range(len(data))]

    def _move_to(self, ahead: bytes) -> None:
        """Bring the matcher to these bytes after the finished pieces. The grammar must accept them."""
        if not ahead.startswith(self._ahead):
            self.matcher.rollback(len(self._ahead))
            self._ahead = b""
        if rest := ahead[len(self._ahead) :]:
            self.matcher.consume_tokens(self._byte_tokens(rest))
        self._ahead = ahead

    def _grammar_accepts(self, data: bytes) -> bool:
        if not data.startswith(self._ahead):
            self._move_to(b"")
        rest = data[len(self._ahead) :]
        if self.matcher.is_stopped():
            return rest in (b"", END)
        return self.matcher.validate_tokens(self._byte_tokens(rest)) == len(rest)

    def _is_in_grammar(self) -> bool:
        """Return whether the grammar accepts the held value as it stands. If so, move the matcher to its end."""
        if is_accepted := self._accepts(self._state.held):
            self._move_to(self._state.held)
        return is_accepted

    def _translation(self) -> Translation:
        return Translation(self._state, self._accepts, self.transcript.is_plain)

    def _step(self, data: bytes) -> _Step:
        translation = self._translation()
        if data == END:
            translation.end()
        else:
            translation.add(data)
        return _Step(translation.state, translation.pieces)

    def _may_take(self, data: bytes) -> bool:
        """Return whether a token that the grammar's mask lacks, or the end of the answer, may come next."""
        if data != END and data.startswith(END):  # a control token
            return False
        state, pieces = self._step(data)
        if state.kind in ("date", "number") and not pieces and not state.may_go_on:
            return False
        # A whole number that is out of bounds is no copy: the model chooses among those that are allowed.
        if (
            state.kind == "bare"
            and re.fullmatch(rb"[1-9]\d*", state.held)
            and not self._accepts(output_of(pieces) + state.held)
        ):
            return False
        is_copying = state.kind not in (None, "null") or any(isinstance(each, Copy) for each in pieces)
        return is_copying and self._accepts(output_of(pieces) + END * (data == END))

    def _allowed_here(self, vocabulary: int) -> np.ndarray:
        """Return the tokens that may come next without being tried one by one."""
        state, boundaries = self._state, self.boundaries
        is_in_grammar = self._is_in_grammar()
        allowed = self.allowed(vocabulary) if is_in_grammar else np.zeros(vocabulary, bool)
        if state.kind == "bare":
            if not (is_in_grammar and state.held[-1:].isdigit()) and self._step(b"0").state.held == state.held + b"0":
                allowed[boundaries.digits] = True
        elif not is_in_grammar and state.may_go_on:
            allowed[: len(boundaries.is_text)] = boundaries.is_text
        may_be_grouped = state.kind == "bare" and re.fullmatch(rb"-?[\d.]*\d", state.held)
        for data in _ENDINGS if not is_in_grammar else [b","] if may_be_grouped else []:
            tokens = [*boundaries.end_tokens] if data == END else self._byte_tokens(data)
            allowed[tokens] |= self._may_take(data)
        return allowed

    def masked(self, logits: np.ndarray) -> np.ndarray:
        state, boundaries = self._state, self.boundaries
        allowed = self._allowed_here(len(logits))
        tokens, chances = probable(logits)
        likely = tokens[(chances >= LIKELY) & ~allowed[tokens] & (tokens < len(boundaries.pieces))].tolist()
        for token in likely:
            allowed[token] = self._may_take(END if token in boundaries.end_tokens else boundaries.pieces[token])
        masked = np.where(allowed, logits, -np.inf)
        ends_number = state.kind == "bare" or (not state.kind and boundaries.ends_in_digit(self._previous))
        boundaries.adjust(logits, masked, ends_number)
        if not ends_number:  # `adjust` has seen to the quotes, and <think> is allowed later
            banned = [each for each in likely if not allowed[each] and boundaries.pieces[each][0] not in b'"<']
            boundaries.shorten(logits, masked, banned)
        if state.awaits_value and not self._accepts(b"{"):  # which free text would accept too
            follows_key = self._previous is not None and boundaries.pieces[self._previous].endswith(b":")
            boundaries.open_string(logits, masked, bans_space=follows_key and not self._translation().takes_numbers())
        return masked

    def forced_tokens(self) -> list[int]:
        return super().forced_tokens() if not self._state.kind and self._is_in_grammar() else []

    def count_possible(self, tokens: list[int]) -> int:
        """A copy's draft is not checked. That only costs time, since no token is taken unless it is sampled."""
        is_copy = self._state.kind not in (None, "null") or self._state.awaits_value
        return len(tokens) if is_copy or not self._is_in_grammar() else super().count_possible(tokens)

    def take(self, token: int, data: bytes) -> bytes:
        held = self._state.held
        is_end = token in self.boundaries.end_tokens
        self._record(self._step(END if is_end else data), held + data, None if is_end else token)
        self._previous = token
        # A number that no digit can follow ends an answer that is only this number.
        if self._state.kind == "bare" and self._is_in_grammar() and self.matcher.is_stopped():
            self._record(self._step(END), b"", None)
        return self.transcript.settled()

    def _record(self, step: _Step, written: bytes, token: int | None) -> None:
        """Give the matcher the finished pieces. If they are what the model has `written`, it gets the token itself."""
        output = output_of(step.pieces)
        if token is not None and output == written:
            self._move_to(self._state.held)
            super().take(token, b"")
        else:
            self._move_to(output)
            self._check()
        self._ahead = b""
        self._accepts.cache_clear()
        self._state = step.state
        self.transcript.add(step.pieces)

    def release(self) -> bytes:
        held, self._state = self._state.held, State()
        self.transcript.add([held])
        return self.transcript.rest()

    @property
    def is_complete(self) -> bool:
        return not self._state.kind and self._is_in_grammar() and self.matcher.is_stopped()
