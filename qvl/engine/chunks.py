"""How likely a model finds a text. Long ones are cut into chunks as llama-perplexity cuts them."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from qvl.engine.runner import ModelRunner
from qvl.inputs.prompt import Prompt
from qvl.text.tokenizer import Tokenizer

CHUNK_TOKENS = 512


@dataclass(frozen=True)
class Chunks:
    """Each is read by itself, and only its end is scored, since the first tokens have little to go on."""

    tokens: np.ndarray
    size: int
    stride: int = 0  # if set, chunks overlap: they start this far apart, and this many tokens of each are scored

    @property
    def scored(self) -> int:
        return self.stride or self.size - self.size // 2 - 1

    def __len__(self) -> int:
        return max(0, (len(self.tokens) - self.size) // (self.stride or self.size) + 1)

    def __iter__(self) -> Iterator[np.ndarray]:
        return (self.tokens[number * (self.stride or self.size) :][: self.size] for number in range(len(self)))

    def rows(self, runner: ModelRunner, tokenizer: Tokenizer, chunk: np.ndarray) -> Iterator[np.ndarray]:
        """The logits from which each of `chunk[-scored:]` would be chosen."""
        first = tokenizer.opening  # takes the place of the chunk's own first token
        return runner.logit_rows(Prompt.of_tokens([*first, *chunk[len(first) : -1]]), self.size - 1 - self.scored)
