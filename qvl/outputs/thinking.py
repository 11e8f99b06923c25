"""The reasoning that some models write before their answer, between <think> and </think>."""

import math
import re
from typing import NamedTuple

import numpy as np

from qvl.text.markup import encode_markup
from qvl.text.stream import TextStream
from qvl.text.template import ChatTemplate
from qvl.text.tokenizer import Tokenizer

START = "<think>"
END = "</think>"
LAST_TAGS = re.compile(rf"{START}\s*({END}\s*)?\Z")  # with which a template may start an answer


class ThinkingTags(NamedTuple):
    """The tags' tokens. Both are None if the vocabulary has none, and ordinary tokens spell the tags."""

    start: int | None
    end: int | None

    @staticmethod
    def of(tokenizer: Tokenizer, template: ChatTemplate, shown_by: str | None) -> "ThinkingTags | None":
        """None if the model does not think.

        Qwen3's models have the tokens whether they think or not, so only the template tells. Qwen2.5-VL's fine-tunes
        mostly keep its template and its vocabulary, so only an answer tells.
        """
        if shown_by is None or (shown_by == "template" and not template.mentions(START)):
            return None
        if START in tokenizer.added and END in tokenizer.added:
            return ThinkingTags(tokenizer.added[START], tokenizer.added[END])
        return ThinkingTags(None, None)


def last_tag(tokenizer: Tokenizer, keys: np.ndarray) -> str | None:
    """The tag that a prompt ends in, but for white space."""
    tail = b"".join(tokenizer.piece(key, True) if key >= 0 else b"?" for key in keys[-16:].tolist()).rstrip()
    return next((tag for tag in (START, END) if tail.endswith(tag.encode())), None)


def is_unfinished(text: str) -> bool:
    """Whether an answer that begins so is in the middle of its reasoning."""
    return text.lstrip().startswith(START) and END not in text


class ReasoningParser:
    """Takes an answer's tokens until the answer itself begins."""

    def __init__(
        self,
        tags: ThinkingTags,
        tokenizer: Tokenizer,
        begun: bool,
        budget: int,
        constrained: bool,
        call: int | None = None,
    ) -> None:
        """Unless the prompt has `begun` it, the model may or may not think. A negative `budget` is no limit. The token
        that starts a tool `call` ends it too: models do not always close it first."""
        self._tags = tags
        self._tokenizer = tokenizer
        self._constrained = constrained
        self._call = call
        self.begun = begun
        self._left = math.inf if budget < 0 else budget
        self._text = TextStream(())
        self._newlines = ""
        self._said = False
        self._forced: list[int] = []
        self._ended = False
        self._held = b""  # taken, and no part of the reasoning
        self._close_if_spent()

    @property
    def over(self) -> bool:
        return self._ended and not self._forced

    def masked(self, logits: np.ndarray, for_the_answer: np.ndarray) -> np.ndarray:
        """`for_the_answer` are the logits as they would be if the answer began here."""
        if self._forced:
            return np.where(np.arange(len(logits)) == self._forced[0], np.float32(0), -np.inf)
        allowed = (logits if self.begun else for_the_answer).copy()
        if self._tags.start is not None:
            allowed[self._tags.start] = logits[self._tags.start]
        if self.begun and self._constrained:  # it must get as far as the answer
            allowed[[*self._tokenizer.end_tokens]] = -np.inf
        return allowed

    def take(self, token: int) -> str | None:
        """The reasoning that the token adds, without the new lines around it all. None if it is the answer's first."""
        was_forced = bool(self._forced and self._forced.pop(0) == token)
        if not self.begun:
            self._watch_for_start(token)
            self._close_if_spent()
            return None if self._ended else ""
        if token == self._call:
            self._ended = True
            return None
        if self._ended:
            return ""
        data, self._ended = self._until_end(token)
        if self._ended:  # then the gap that the model expects, and that a constraint would forbid
            needs_gap = self._constrained and not self._held.endswith(b"\n")
            self._forced = self._tokenizer.encode("\n\n", continues=True) if needs_gap else []
        if was_forced:
            return ""
        if not self._ended:
            self._left -= 1
            self._close_if_spent()
        text = self._newlines + self._text.add(data)
        text = text if self._said else text.lstrip("\n")
        sure = text.rstrip("\n")
        self._newlines = text[len(sure) :]
        self._said = self._said or bool(sure)
        return sure

    def release(self) -> bytes:
        """The bytes of tokens that it took, but which belong to the answer."""
        held = b"" if self.begun and (self._constrained or not self._ended) else self._held
        self._held = b""
        return held

    def _watch_for_start(self, token: int) -> None:
        self.begun = token == self._tags.start
        self._ended = not self.begun

    def _until_end(self, token: int) -> tuple[bytes, bool]:
        """The bytes that the token adds to the reasoning, and whether it closes it."""
        return (b"", True) if token == self._tags.end else (self._tokenizer.piece(token), False)

    def _close_if_spent(self) -> None:
        if self.begun and self._left <= 0:
            self._forced = encode_markup(f"\n{END}", self._tokenizer, continues=True)


class TextReasoningParser(ReasoningParser):
    """The same where ordinary tokens spell the tags. Bytes that may be the start of a tag are held back."""

    def _watch_for_start(self, token: int) -> None:
        text = self._held + self._tokenizer.piece(token, show_special=True)
        self.begun = text.startswith(START.encode())
        self._ended = not (self.begun or START.encode().startswith(text))
        if not self._ended:
            self._held = text.removeprefix(START.encode())

    def _until_end(self, token: int) -> tuple[bytes, bool]:
        text = self._held + self._tokenizer.piece(token)
        reasoning, tag, self._held = text.partition(END.encode())
        if not tag:
            sure = next(at for at in range(len(text) + 1) if END.encode().startswith(text[at:]))
            reasoning = text[:sure]
            self._held = text[sure:]
        return reasoning, bool(tag)
