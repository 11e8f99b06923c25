"""The calibration data: chunks of text, rows of questions and answers, and pictures that the model answers about."""

import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np
from PIL import Image

from qvl.batch.items import digest_of
from qvl.calibration.store import Arrays
from qvl.engine.engine import Engine
from qvl.engine.runner import EarlierTiles
from qvl.engine.steps import Progress, finish
from qvl.errors import QvlError
from qvl.evaluate.passages import Passage, Question, questions, text_chunks, text_passages
from qvl.evaluate.pictures import ANSWER_TOKENS, Asker, Page, holds_pictures, pages_in, shuffled
from qvl.files.stamps import file_digest
from qvl.files.text import json_rows, text_pieces
from qvl.inputs.prompt import Prompt
from qvl.outputs.result import Timings

Source: TypeAlias = Passage | Question | Page
CHUNKS = 36  # of each text or file of rows, by default
PAGES = 16  # of each folder, by default
_ROW_SUFFIXES = (".jsonl", ".ndjson", ".json")
TOWER_PATCHES = 40_000  # about as many as a tower's statistics need, out of all the pictures' patches


class Sample(NamedTuple):
    """One sequence, as the decoder takes it."""

    embeddings: np.ndarray  # [tokens, width], and any deepstack features in further columns
    tokens: np.ndarray  # negative in a picture
    positions: np.ndarray
    first_scored: int  # the logits from this token on are those that count
    views: Sequence[np.ndarray]  # some of its pictures or tiles, as the tower takes them

    def arrays(self) -> Arrays:
        views = {f"view {number}": view for number, view in enumerate(self.views)}
        return {name: np.asarray(getattr(self, name)) for name in self._fields[:-1]} | views

    @staticmethod
    def of_arrays(arrays: Arrays) -> "Sample":
        views = [arrays[f"view {number}"] for number in range(len(arrays) - 4)]
        return Sample(arrays["embeddings"], arrays["tokens"], arrays["positions"], int(arrays["first_scored"]), views)


class Size(NamedTuple):
    """What a source amounts to, before anything has run."""

    tokens: int  # with the longest answer that the model may write
    picture_tokens: int
    to_write: int  # the tokens of that answer


def _is_corpus(name: str) -> bool:
    """Return whether a file of rows holds plain texts, as data sets often do, and not questions."""
    for _, row in json_rows(name):
        return "text" in row and "answer" not in row
    raise QvlError(f"{name} has no rows; write one JSON object to a line")


def _text_of(name: str) -> Iterator[str]:
    """Yield a text file's contents in parts, or those of a corpus's rows."""
    if not name.lower().endswith(_ROW_SUFFIXES):
        yield from text_pieces(name)
        return
    for place, row in json_rows(name):
        if not isinstance(row.get("text"), str):
            raise QvlError(f'{place} has no "text", though the first row has; give every row one')
        yield row["text"] + "\n\n"


class Data:
    """The sources that a calibration draws its samples from. All are checked when this is built."""

    def __init__(
        self,
        engine: Engine,
        names: Sequence[str],
        chunk_size: int,
        count: int | None = None,
        question: str | None = None,
        parse_special: bool = False,
        needs_answers: bool = True,
    ) -> None:
        """Take `count` chunks, rows or pages, evenly at random, from each of the named files and folders.

        None takes the default numbers, and 0 takes all. `question` is asked about the pictures in a folder. If only
        a tower is calibrated, nothing `needs_answers`.
        """
        self.engine = engine
        self.names = [Path(name).resolve().name for name in names]
        self.question = question
        self._answer_tokens = ANSWER_TOKENS if needs_answers else 1
        self.sources: list[Source] = []
        chunks = CHUNKS if count is None else count
        for name in names:
            if holds_pictures(name):
                self.sources += pages_in(name, PAGES if count is None else count or None)
            elif name.lower().endswith(_ROW_SUFFIXES) and not _is_corpus(name):
                self.sources += shuffled([*questions(name)], chunks)
            else:
                text = text_chunks(_text_of(name), name, engine.tokenizer, chunk_size, 0, 0, parse_special)
                self.sources += text_passages(text, shuffled(range(len(text)), chunks))
        self.sources = shuffled(self.sources)
        self.sizes = [*map(self._size_of, self.sources)]
        self.has_pictures = any(size.picture_tokens for size in self.sizes)

    @functools.cached_property
    def _asker(self) -> Asker:
        return Asker(self.engine, self.question, self._answer_tokens)

    def _passage(self, source: Passage | Question) -> Passage:
        return source.passage(self.engine) if isinstance(source, Question) else source

    def _size_of(self, source: Source) -> Size:
        if isinstance(source, Page):
            prompt, to_write = self._asker.request(source).prompt, self._answer_tokens
        else:
            prompt, to_write = self._passage(source).request(self.engine).prompt, 0
        picture_tokens = sum(span.view.tokens for span in prompt.spans)
        return Size(len(prompt) + (to_write or 1), picture_tokens, to_write)  # a request lacks the last token

    def digest(self) -> str:
        """Return a digest of all that the samples depend on, except for the model."""

        def content(source: Source) -> object:
            if isinstance(source, Page):
                return file_digest(source.path), source.number
            return digest_of(self._passage(source).request(self.engine).prompt.token_keys.tolist())

        return digest_of([[*map(content, self.sources)], self.sizes, self.question])

    def samples(self, numbers: Sequence[int]) -> Iterator[tuple[int, Sample | None]]:
        """Yield the samples of these sources, each with its number. A page without an answer gives None."""
        pages = {}
        for number in numbers:
            if isinstance(source := self.sources[number], Page):
                pages[number] = source
            else:
                yield number, self._sample(number, self._passage(source))
        for number, passage in self._asker.passages(pages) if pages else ():
            yield number, passage and self._sample(number, passage)

    def _sample(self, number: int, passage: Passage) -> Sample:
        request = passage.request(self.engine)
        prompt = request.prompt.followed_by(passage.tokens[-1:])
        steps = self.engine.runner.embeddings(prompt, 0, len(prompt), Timings(), EarlierTiles(), Progress())
        views = [each for each in self._views(number, prompt) if isinstance(each, Image.Image)]
        return Sample(finish(steps), prompt.token_keys, prompt.positions, request.first_row, [*map(np.asarray, views)])

    def _views(self, number: int, prompt: Prompt) -> list[object]:
        """Return this source's share of the views that together have about `TOWER_PATCHES` patches."""
        if not (prompt.spans and (projector := self.engine.runner.projector)):
            return []
        share = TOWER_PATCHES / projector.patches_per_token / sum(size.picture_tokens for size in self.sizes)
        # Counting in views of this source's size, so that a share of less than one view takes every so many sources.
        per_token = share * len(prompt.spans) / self.sizes[number].picture_tokens
        before = sum(size.picture_tokens for size in self.sizes[:number])
        first, end = np.ceil(per_token * np.array([before, before + self.sizes[number].picture_tokens])).astype(int)
        chosen = np.random.default_rng(number).permutation(len(prompt.spans))[: end - first]
        return [prompt.spans[each].view.content() for each in chosen]
