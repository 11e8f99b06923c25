"""Asks the model to read a page or a part of one, as its preset says, and turns the answer into blocks."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from qvl.batch.answering import answer_fields
from qvl.batch.items import Item
from qvl.batch.job import Job
from qvl.engine.engine import Engine
from qvl.engine.request import GenerationRequest
from qvl.errors import QvlError
from qvl.inputs.layouts import legibility_warnings
from qvl.media.boxes import Box
from qvl.media.pictures import Picture
from qvl.ocr.blocks import Block, Kind
from qvl.ocr.readers import READERS, Layout, Reader
from qvl.ocr.sheet import fitted
from qvl.options.budget import TokenBudget
from qvl.outputs.generation import Ending
from qvl.outputs.result import Result
from qvl.system.notices import logged


def _without_loop(answer: str) -> str:
    """Return an answer that ends in exact repeats with only the first of them."""
    tail = answer[-200:]
    period = len(answer) - len(tail) - answer.rfind(tail, 0, -1)
    end = len(answer)
    while end > period and answer[end - 1] == answer[end - 1 - period]:
        end -= 1
    return answer[:end] if len(answer) - end >= 2 * period else answer


def without_repeats(blocks: Sequence[Block]) -> list[Block]:
    firsts = {each.text or each.box: each for each in blocks[::-1]}
    return [each for each in blocks if firsts[each.text or each.box] is each]


def parsed(reader: Reader, answer: str, read_at: Any, has_looped: bool) -> list[Block]:
    """Return an answer's blocks, without a loop's repeats. A table stays although it is empty."""
    try:
        blocks = reader.parse(_without_loop(answer) if has_looped else answer, tuple(read_at))
    except Exception as error:  # a parser may raise anything on what a model writes
        raise QvlError(f"the answer cannot be parsed ({error!r}); try another --reader or --temp") from None
    blocks = [each for each in blocks if each.text or each.kind in ("figure", "table")]
    return without_repeats(blocks) if has_looped else blocks


def at_presets_size(
    reader: Reader, picture: Picture, budget: TokenBudget, most_tokens: int | None
) -> tuple[Picture, TokenBudget]:
    """Return a picture and its budget at the preset's resolution, unless the user's `budget` is set."""
    if budget.is_set:
        return picture, budget
    if reader.longest_side:
        size = fitted(picture, reader.longest_side)
        warnings = [*picture.warnings(), *logged(*legibility_warnings(picture, size))]
        picture = replace(picture, size=size, scan_size=lambda: None, warnings=warnings.copy)
    return picture, TokenBudget(*(reader.tokens or (None, most_tokens))).over(budget)


@dataclass(frozen=True)
class Asker:
    """The model, as it is asked about one page."""

    engine: Engine
    job: Job
    item: Item

    @property
    def reader(self) -> Reader:
        return READERS[self.job.run["reader"]]

    @property
    def has_presets_prompt(self) -> bool:
        return self.job.wording.question == self.reader.prompt and not self.item.input.prompt

    @property
    def can_begin(self) -> bool:
        """Whether an answer can be begun with a paragraph's box, which keeps the model to the print."""
        return bool(self.reader.paragraph) and self.has_presets_prompt

    @property
    def layout(self) -> Layout | None:
        """How the reader finds a page's layout before it reads, if it does."""
        return self.reader.layout if self.has_presets_prompt else None

    def _opening(self, paragraph: Box | None) -> str:
        return self.reader.paragraph(paragraph) if self.reader.paragraph and paragraph else ""

    def request(
        self,
        picture: Picture,
        most_tokens: int | None = None,
        paragraph: Box | None = None,
        kind: Kind | None = None,
        **settings: Any,
    ) -> GenerationRequest:
        """Return the request for one reading of an upright picture, in at most `most_tokens`.

        With a `paragraph`, the answer is begun with a text block at that box, and ends with it. `kind` is that of a
        part's print, and None for a page.
        """
        reader, job = self.reader, self.job
        picture, budget = at_presets_size(reader, picture, self.engine.info.budget, most_tokens)
        wording = job.wording._replace(question=self.item.input.prompt or job.wording.question)
        if self.layout and kind:
            question, penalties = self.layout.questions.get(kind, self.layout.questions["text"])
            wording, settings = wording._replace(question=question), {**penalties, **settings}
        elif self.layout:
            picture = replace(picture, size=self.layout.size, scan_size=lambda: None)
        if paragraph:
            wording = wording._replace(prefill=self._opening(paragraph), parse_special=True)
            settings |= {"stop": ["\n"]}
        conversation = self.engine.conversation(images=[picture], budget=budget, **wording.arguments)
        chosen = self.engine.defaults.updated({**job.options, "seed": self.item.seed(job.run["seed"]), **settings})
        ending = Ending(box_pattern=reader.box_pattern)
        [request] = self.engine.prepare(conversation, chosen, ending=ending)
        return request

    def is_cut_off(self, result: Result) -> bool:
        """Return whether an answer reached a limit that the user has lowered. One that fills the preset's runs on."""
        limit = self.job.options["max_tokens"]
        return result.finish_reason == "length" and len(result.tokens) == limit < self.reader.settings["max_tokens"]

    def text(self, result: Result, paragraph: Box | None = None) -> str:
        return self._opening(paragraph) + str(answer_fields(self.engine, self.job, result)["text"])

    def blocks(self, result: Result, paragraph: Box | None = None) -> list[Block]:
        return parsed(
            self.reader, self.text(result, paragraph), result.pictures[0].read_at, result.finish_reason != "stop"
        )

    @staticmethod
    def confidence(result: Result) -> float:
        """Return the mean log-probability of an answer's words, or minus infinity if it has hardly any."""
        scores: dict[int, float] = {}  # by token, since a loop is very sure of its repeats
        is_in_tag = False  # tags say nothing of the page
        for token in result.logprobs or ():
            if marks := re.findall("[<>]", token.text):
                is_in_tag = marks[-1] == "<"
            elif not is_in_tag and token.text.strip().isalpha():
                scores.setdefault(token.token, token.logprob)
        return fmean(scores.values()) if len(scores) >= 3 else -math.inf
