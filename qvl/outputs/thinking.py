"""Separates the reasoning that some models write between <think> and </think> from the answer that follows it."""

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
LAST_TAGS = re.compile(rf"{START}\s*({END}\s*)?\Z")  # the tags with which a template may start an answer


class ThinkingTags(NamedTuple):
    """The token ids of <think> and </think>. Both are None if the vocabulary spells the tags with ordinary tokens."""

    start: int | None
    end: int | None

    @staticmethod
    def of(tokenizer: Tokenizer, template: ChatTemplate, shown_by: str | None) -> "ThinkingTags | None":
        """Return a model's thinking tags, or None if the model does not think.

        `shown_by` is where to look. With "template", a model thinks if its chat template has the tag: Qwen3's models
        all have the tokens. With "answer", any answer may start with it: fine-tunes of Qwen2.5-VL mostly keep the plain
        template. With None, the model never thinks.
        """
        if shown_by is None or (shown_by == "template" and not template.mentions(START)):
            return None
        if START in tokenizer.added and END in tokenizer.added:
            return ThinkingTags(tokenizer.added[START], tokenizer.added[END])
        return ThinkingTags(None, None)


def last_tag(tokenizer: Tokenizer, keys: np.ndarray) -> str | None:
    """Return the thinking tag that a prompt ends in, ignoring white space, or None if it ends in neither."""
    tail = b"".join(tokenizer.piece(key, True) if key >= 0 else b"?" for key in keys[-16:].tolist()).rstrip()
    return next((tag for tag in (START, END) if tail.endswith(tag.encode())), None)


def is_unfinished(text: str) -> bool:
    """Return whether this start of an answer opens its reasoning and does not close it."""
    return text.lstrip().startswith(START) and END not in text


class ReasoningParser:
    """Consumes the generated tokens until the answer itself begins, and enforces the thinking budget."""

    def __init__(
        self,
        tags: ThinkingTags,
        tokenizer: Tokenizer,
        begun: bool,
        budget: int,
        constrained: bool,
        call: int | None = None,
    ) -> None:
        """Create the parser for one answer.

        `begun` says that the prompt has opened the reasoning; otherwise the model may or may not think. `budget` is in
        tokens, and a negative one is no limit. `call` is the token that starts a tool call. It ends the reasoning too,
        because models do not always close that first.
        """
        self._tags = tags
        self._tokenizer = tokenizer
        self._constrained = constrained
        self._call_token = call
        self.begun = begun
        self._budget_left = math.inf if budget < 0 else budget
        self._text = TextStream(())
        self._newlines = ""  # trailing newlines, held back until more reasoning follows
        self._has_text = False
        self._forced: list[int] = []  # the tokens that must be sampled next
        self._ended = False
        self._held = b""  # bytes that were consumed, but not returned as reasoning
        self._close_if_spent()

    @property
    def over(self) -> bool:
        """Whether no more reasoning can come, and no forced token is left."""
        return self._ended and not self._forced

    def masked(self, logits: np.ndarray, answer_logits: np.ndarray) -> np.ndarray:
        """Return the logits to sample from while reasoning may still come.

        `answer_logits` are the logits as they would be masked if the answer began here.
        """
        if self._forced:
            return np.where(np.arange(len(logits)) == self._forced[0], np.float32(0), -np.inf)
        allowed = (logits if self.begun else answer_logits).copy()
        if self._tags.start is not None:
            allowed[self._tags.start] = logits[self._tags.start]
        if self.begun and self._constrained:  # ban end tokens, so that the constrained answer is reached
            allowed[[*self._tokenizer.end_tokens]] = -np.inf
        return allowed

    def take(self, token: int) -> str | None:
        """Consume a token, and return the reasoning text that it adds, or None if it is the answer's first token.

        Newlines at the start and end of the whole reasoning are left out.
        """
        was_forced = bool(self._forced and self._forced.pop(0) == token)
        if not self.begun:
            self._watch_for_start(token)
            self._close_if_spent()
            return None if self._ended else ""
        if token == self._call_token:
            self._ended = True
            return None
        if self._ended:
            return ""
        data, self._ended = self._until_end(token)
        if self._ended:  # force the blank line that the model expects, which a constraint would forbid
            needs_gap = self._constrained and not self._held.endswith(b"\n")
            self._forced = self._tokenizer.encode("\n\n", continues=True) if needs_gap else []
        if was_forced:
            return ""
        if not self._ended:
            self._budget_left -= 1
            self._close_if_spent()
        text = self._newlines + self._text.add(data)
        text = text if self._has_text else text.lstrip("\n")
        trimmed = text.rstrip("\n")
        self._newlines = text[len(trimmed) :]
        self._has_text = self._has_text or bool(trimmed)
        return trimmed

    def release(self) -> bytes:
        """Return, once, the bytes that were held back and that belong to the answer."""
        held = b"" if self.begun and (self._constrained or not self._ended) else self._held
        self._held = b""
        return held

    def _watch_for_start(self, token: int) -> None:
        """Decide from the first token whether the answer starts with reasoning."""
        self.begun = token == self._tags.start
        self._ended = not self.begun

    def _until_end(self, token: int) -> tuple[bytes, bool]:
        """Return the bytes that the token adds to the reasoning, and whether it closes the reasoning."""
        return (b"", True) if token == self._tags.end else (self._tokenizer.piece(token), False)

    def _close_if_spent(self) -> None:
        """Force the closing tag if the thinking budget is used up."""
        if self.begun and self._budget_left <= 0:
            self._forced = encode_markup(f"\n{END}", self._tokenizer, continues=True)


class TextReasoningParser(ReasoningParser):
    """A `ReasoningParser` for tags that ordinary tokens spell. Bytes that may be the start of a tag are held back."""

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
            tag_start = next(at for at in range(len(text) + 1) if END.encode().startswith(text[at:]))
            reasoning = text[:tag_start]
            self._held = text[tag_start:]
        return reasoning, bool(tag)
