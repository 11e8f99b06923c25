"""Scoring passages with a model, and beside it a base model or its saved logits."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from qvl.engine.engine import Engine
from qvl.errors import QvlError
from qvl.evaluate.base_file import LOGPROB_RANGE, BaseFile
from qvl.evaluate.diagnosis import Diagnosis
from qvl.evaluate.passages import Passage
from qvl.evaluate.tally import Tally
from qvl.outputs.logprobs import log_softmax


@dataclass
class Evaluation:
    engine: Engine
    base: Engine | BaseFile | None = None
    diagnose: bool = False
    save: Callable[[np.ndarray], None] | None = None  # gets the model's log-probabilities

    def __post_init__(self) -> None:
        base_engine = self.base if isinstance(self.base, Engine) else None
        self.tally = Tally(-LOGPROB_RANGE) if isinstance(self.base, BaseFile) else Tally()
        self.diagnosis = Diagnosis(self.engine, base_engine) if self.diagnose else None
        self._saved = self.base.rows() if isinstance(self.base, BaseFile) else itertools.repeat(None)
        name = self.engine.info.name
        tokens = self.engine.tokenizer.tokens
        if base_engine and base_engine.tokenizer.tokens != tokens:
            other = base_engine.info.name
            raise QvlError(f"{name} and {other} have different vocabularies; compare two files of one model")
        if isinstance(self.base, BaseFile) and self.base.vocabulary != len(tokens):
            raise QvlError(
                f"{self.base.path} is for a vocabulary of {self.base.vocabulary}, and {name} has {len(tokens)} tokens; "
                "write it with the base of this model"
            )

    def _rows(self, passage: Passage, engine: Engine) -> Iterator[np.ndarray]:
        return map(log_softmax, self.diagnosis.rows(passage, engine) if self.diagnosis else passage.rows(engine))

    def add(self, passage: Passage) -> None:
        count = len(passage.tokens)
        base_rows = (
            self._rows(passage, self.base) if isinstance(self.base, Engine) else itertools.islice(self._saved, count)
        )
        try:
            # The base goes first, so that a diagnosis has its layers even if the model's hold a NaN.
            for at, (base_row, row) in enumerate(zip(base_rows, self._rows(passage, self.engine), strict=True)):
                badness = self.tally.add(passage.tokens[at], row, base_row)
                if self.save:
                    self.save(row)
                if self.diagnosis:
                    self.diagnosis.add_token(passage, at, row, badness)
        finally:
            if self.diagnosis:
                self.diagnosis.end_passage()
