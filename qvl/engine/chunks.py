"""Cuts a text's tokens into chunks for perplexity, as llama-perplexity does."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from qvl.engine.request import ScoringRequest
from qvl.inputs.prompt import Prompt
from qvl.text.tokenizer import Tokenizer

CHUNK_TOKENS = 512


@dataclass(frozen=True)
class Chunks:
    """A text in chunks. Each is prefilled alone, and only its end is scored, since its start has little context."""

    tokens: np.ndarray
    size: int
    stride: int = 0  # if set, chunks overlap: they start this far apart, and this many tokens of each are scored

    @property
    def scored(self) -> int:
        """The number of tokens that are scored in each chunk."""
        return self.stride or self.size - self.size // 2 - 1

    def __len__(self) -> int:
        return max(0, (len(self.tokens) - self.size) // (self.stride or self.size) + 1)

    def __getitem__(self, number: int) -> np.ndarray:
        return self.tokens[number * (self.stride or self.size) :][: self.size]

    def __iter__(self) -> Iterator[np.ndarray]:
        return map(self.__getitem__, range(len(self)))

    def request(self, chunk: np.ndarray, tokenizer: Tokenizer) -> ScoringRequest:
        """Return the request for the logits that each of `chunk[-scored:]` would be sampled from."""
        bos = tokenizer.bos_tokens  # as in llama.cpp, it replaces the chunk's own first token
        return ScoringRequest(Prompt.of_tokens([*bos, *chunk[len(bos) : -1]]), self.size - 1 - self.scored)
