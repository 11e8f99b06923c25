"""How likely a model finds a text. Long ones are cut into chunks as llama-perplexity cuts them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from qvl.engine.prompt import Prompt
from qvl.engine.runner import Runner
from qvl.text.tokenizer import Tokenizer

CHUNK_TOKENS = 512


def log_softmax(logits: np.ndarray) -> np.ndarray:
    """Along the last axis."""
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def log_probability(rows: Iterable[np.ndarray], tokens: Iterable[int]) -> float:
    """Of all the tokens, each under its row of logits."""
    return sum(float(log_softmax(row)[token]) for row, token in zip(rows, tokens, strict=True))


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

    def rows(self, runner: Runner, tokenizer: Tokenizer, chunk: np.ndarray) -> Iterator[np.ndarray]:
        """The logits from which each of `chunk[-scored:]` would be chosen."""
        first = tokenizer.opening  # takes the place of the chunk's own first token
        return runner.logit_rows(Prompt.of_tokens([*first, *chunk[len(first) : -1]]), self.size - 1 - self.scored)
