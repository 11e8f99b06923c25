"""Scores passages with a model, and compares it with a base model or with a base model's saved logits."""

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
    """One run of `qvl perplexity`. `add` scores passages, and the results gather in `tally` and `diagnosis`."""

    engine: Engine
    base: Engine | BaseFile | None = None
    diagnose: bool = False
    save: Callable[[np.ndarray], None] | None = None  # called with the model's log-probabilities for each token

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

    def _logprobs(self, passage: Passage, engine: Engine) -> Iterator[np.ndarray]:
        return map(log_softmax, self.diagnosis.rows(passage, engine) if self.diagnosis else passage.rows(engine))

    def add(self, passage: Passage) -> None:
        """Score one passage with the model and, if there is one, the base."""
        count = len(passage.tokens)
        base_rows = (
            self._logprobs(passage, self.base)
            if isinstance(self.base, Engine)
            else itertools.islice(self._saved, count)
        )
        try:
            # The base runs first, so that a diagnosis has its activations even if the model fails with a NaN.
            for index, (base_row, row) in enumerate(zip(base_rows, self._logprobs(passage, self.engine), strict=True)):
                badness = self.tally.add(passage.tokens[index], row, base_row)
                if self.save:
                    self.save(row)
                if self.diagnosis:
                    self.diagnosis.add_token(passage, index, row, badness)
        finally:
            if self.diagnosis:
                self.diagnosis.end_passage()
