"""Passages from a folder of pictures and PDFs. The model writes the answers itself, so nobody needs labels."""

import itertools
import random
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from qvl.batch.answering import page_count
from qvl.batch.inputs import list_inputs
from qvl.engine.engine import Engine
from qvl.engine.request import GenerationRequest
from qvl.engine.tasks import Task, as_completed
from qvl.errors import QvlError
from qvl.evaluate.passages import Passage, answer_passage
from qvl.files.plain import exists, user_path
from qvl.inputs.conversation import Conversation
from qvl.inputs.wording import Wording
from qvl.media.formats import RECORDING_SUFFIXES, SUFFIXES
from qvl.media.pictures import Picture
from qvl.media.sources import open_media
from qvl.ocr.extra import check_installed
from qvl.options.budget import TokenBudget
from qvl.system.notices import warn

Item = TypeVar("Item")
ANSWER_TOKENS = 768  # the most in one answer
PICTURE_TOKENS = 2048  # the most in one picture, unless the reader's preset or the user says otherwise


class Page(NamedTuple):
    """A picture, or one page of a document."""

    path: str
    number: int | None

    def __str__(self) -> str:
        return f"{self.path}, page {self.number}" if self.number else self.path


def holds_pictures(name: str) -> bool:
    """Return whether a user's path is a folder, a picture or a document, as opposed to a text.

    A file's name decides, since a text may begin with anything.
    """
    path = user_path(name)
    return exists(path) and (path.is_dir() or path.suffix.lower() in SUFFIXES)


def shuffled(items: Sequence[Item], count: int | None = None) -> list[Item]:
    """Return `count` of the items, or all, in an order that is random but always the same."""
    return random.Random(0).sample(items, min(count or len(items), len(items)))


def pages_in(name: str, count: int | None) -> list[Page]:
    """Return the pages in a folder or a file: all, or `count` that come from as many files as possible."""
    try:
        media = [file for each in list_inputs([name], []) for file in each.files]
    except QvlError:  # it has none
        media = []
    stills = [file for file in media if Path(file).suffix.lower() not in RECORDING_SUFFIXES]
    if not stills:
        raise QvlError(f"{name} has no pictures or PDFs; give a folder of those, or one file of text")
    if len(stills) < len(media):
        warn(f"{len(media) - len(stills)} videos and sounds in {name} are left out")
    files = shuffled(stills, count)
    by_file = [
        [Page(file, n) for n in shuffled(range(1, 1 + (page_count(file) or 0)))] or [Page(file, None)] for file in files
    ]
    return [each for each in itertools.chain(*itertools.zip_longest(*by_file)) if each][:count]


class Asker:
    """Asks a model about pictures: with the user's question, or else to read them, as `qvl ocr` would."""

    def __init__(self, engine: Engine, question: str | None, answer_tokens: int = ANSWER_TOKENS) -> None:
        self._engine = engine
        most = engine.info.vision.max_tokens if engine.info.vision else PICTURE_TOKENS
        self._most_tokens = min(PICTURE_TOKENS, most)
        settings: dict[str, Any] = {"temperature": 0.0, "max_tokens": answer_tokens, "thinking": False}
        self._wording = Wording(question)
        self._reader = None
        if question is None:
            check_installed()
            from qvl.ocr.readers import READERS, reader_for

            self._reader = reader = READERS[reader_for(engine, None)]
            self._wording = Wording(reader.prompt, reader.system)
            settings = {**reader.settings, **settings}
        self._settings = engine.defaults.updated(settings)

    def _conversation(self, page: Page) -> Conversation:
        self._engine.check_medium("image", page.path)
        [picture] = open_media(page.path, pages=page.number and str(page.number))
        if not isinstance(picture, Picture):
            raise QvlError(f"{page} is a video or a sound; give a folder with only pictures and PDFs")
        budget = self._engine.info.budget
        if self._reader:
            from qvl.ocr.asking import at_presets_size

            picture, budget = at_presets_size(self._reader, picture, budget, self._most_tokens)
        elif not budget.is_set:
            budget = TokenBudget(None, self._most_tokens).over(budget)
        return self._engine.conversation(images=[picture], budget=budget, **self._wording.arguments)

    def request(self, page: Page) -> GenerationRequest:
        """Open a page and return the request for its answer. A bad file fails here, before any long work."""
        return self._engine.prepare(self._conversation(page), self._settings)[0]

    def _answering(self, page: Page) -> Task[Passage | None]:
        [result] = yield [self.request(page)]
        if not result.tokens:
            warn(f"the model writes nothing about {page}, which is left out")
            return None
        return answer_passage(str(page), self._engine, self._conversation(page), self._settings, result.tokens)

    def passages(self, pages: Mapping[Item, Page]) -> Iterator[tuple[Item, Passage | None]]:
        """Have the model answer, in batches. Yield each page's key as it ends, with the passage of any answer."""
        for key, passage in as_completed(self._engine, ((key, self._answering(page)) for key, page in pages.items())):
            if isinstance(passage, QvlError):
                raise QvlError(f"{pages[key]}: {passage}")
            yield key, passage
