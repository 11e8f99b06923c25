"""The passages that `qvl perplexity` scores: chunks of a text, or answers about pictures."""

import functools
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from qvl.engine.chunks import Chunks
from qvl.engine.engine import Engine
from qvl.engine.request import ScoringRequest
from qvl.errors import QvlError
from qvl.files.plain import exists, user_path
from qvl.files.text import json_rows
from qvl.inputs.conversation import Conversation
from qvl.inputs.tokens import Tokens
from qvl.media.sources import open_media
from qvl.options.settings import Settings
from qvl.text.markup import encode_markup, quote
from qvl.text.tokenizer import Tokenizer

_PICTURE_KEYS = ("image", "images", "picture", "pictures")


class Passage(NamedTuple):
    """A run of tokens to score, with a function that asks any engine for their logits."""

    name: str
    before: Sequence[int]  # the context just before it, which a diagnosis quotes
    tokens: Sequence[int]  # the tokens that are scored
    request: Callable[[Engine], ScoringRequest]

    def rows(self, engine: Engine) -> Iterator[np.ndarray]:
        """Yield the logits that predict each of the tokens."""
        return engine.logit_rows(self.request(engine))


def text_chunks(
    parts: Iterable[str],
    name: str,
    tokenizer: Tokenizer,
    size: int,
    stride: int,
    max_chunks: int,
    parse_special: bool = False,
) -> Chunks:
    """Tokenize a streamed text, and cut it into at most `max_chunks` chunks of `size` tokens (0 means no limit).

    The tokens are kept in a memory-mapped temporary file, so that the text may have any size.
    """

    def with_special(text: str, continues: bool) -> list[int]:
        return encode_markup(quote(text, tokenizer, True), tokenizer, continues)

    max_tokens = size + (max_chunks - 1) * (stride or size) if max_chunks else np.inf
    count = 0
    with tempfile.TemporaryFile() as spool:
        count += spool.write(np.array(tokenizer.bos_tokens, np.int32).tobytes()) // 4
        for tokens in tokenizer.encode_pieces(parts, with_special if parse_special else None):
            count += spool.write(np.array(tokens, np.int32).tobytes()) // 4
            if count >= max_tokens:
                break
        if count < size:
            raise QvlError(f"{name} has {count} tokens, too few for a chunk of {size}; give more text, or lower -c")
        spool.flush()
        return Chunks(np.memmap(spool, np.int32, "r", shape=int(min(count, max_tokens))), size, stride)


def text_passages(chunks: Chunks, numbers: Iterable[int] | None = None) -> Iterator[Passage]:
    """Yield a passage for each chunk, or for those with these indices."""

    def request(chunk: np.ndarray, engine: Engine) -> ScoringRequest:
        return chunks.request(chunk, engine.tokenizer)

    for number in range(len(chunks)) if numbers is None else numbers:
        before, scored = (each.tolist() for each in np.split(chunks[number], [-chunks.scored]))
        yield Passage(f"chunk {number + 1}", before, scored, functools.partial(request, chunks[number]))


def answer_passage(
    place: str, engine: Engine, conversation: Conversation, settings: Settings, answer: str | Tokens
) -> Passage:
    """Return the passage that scores an answer. Any model that scores it must have `engine`'s vocabulary."""
    [(tokens, _)] = engine.prepare_continuations(conversation, settings, [answer])

    def request(engine: Engine) -> ScoringRequest:
        [(_, scoring)] = engine.prepare_continuations(conversation, settings, [tokens])
        return scoring

    return Passage(place, [], tokens, request)


class Question(NamedTuple):
    """One row of a `--jsonl` file: pictures, a prompt, and the answer to score."""

    place: str  # the file and line, for messages
    pictures: list[str | Path]
    prompt: str
    answer: str

    @staticmethod
    def of_row(place: str, row: dict[str, Any], folder: Path) -> "Question":
        """Validate a JSON row and return its question. Picture paths are relative to `folder`."""
        keys = [key for key in _PICTURE_KEYS if key in row]
        if len(keys) != 1:
            raise QvlError(f'{place} needs one key "image": a path, a list of paths, or null for no picture')
        named = row[keys[0]]
        names = [] if named is None else named if isinstance(named, list) else [named]
        if not all(isinstance(name, str) for name in names):
            raise QvlError(f'{place} has a picture that is no path; give "image" as a string')
        pictures = [name if name.startswith("data:") else folder / user_path(name) for name in names]
        for picture in pictures:
            if isinstance(picture, Path) and not exists(picture):
                raise QvlError(f"{place} names {picture}, which does not exist; paths count from that file's folder")
        if not isinstance(row.get("prompt"), str) or not isinstance(row.get("answer"), str) or not row["answer"]:
            raise QvlError(f'{place} needs a "prompt" and an "answer", both strings, and the answer not empty')
        return Question(place, pictures, row["prompt"], row["answer"])

    def passage(self, engine: Engine) -> Passage:
        """Open the pictures, and return the passage that scores the answer."""
        try:
            pictures = [medium for each in self.pictures for medium in open_media(each)]
            return answer_passage(
                self.place, engine, engine.conversation(self.prompt, pictures), Settings(), self.answer
            )
        except QvlError as error:
            raise QvlError(f"{self.place}: {error}") from None


def questions(path: str) -> Iterator[Question]:
    """Yield the questions of a JSONL file."""
    return (Question.of_row(place, row, user_path(path).parent) for place, row in json_rows(path))
