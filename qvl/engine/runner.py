"""Feeds prompts and tokens to the decoder, encodes pictures as their turn comes, and reuses the last conversation."""

import logging
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from qvl.engine.machine import available_memory
from qvl.engine.prompt import Prompt, Span
from qvl.engine.result import Timings
from qvl.errors import QvlError
from qvl.models.cache import KvCache
from qvl.models.decoder import Decoder, Feed
from qvl.models.positions import text_positions
from qvl.models.vision import Projector
from qvl.progress import follow, readable_size
from qvl_kernels import Program, ceil_div
from qvl_kernels.sampling import compiled_sampler

log = logging.getLogger("qvl")

PREFILL_TOKENS = 1024  # in one forward call: enough to hide the unpacking of weights
LOGIT_ROWS = 256  # in one forward call, when every token's are wanted: 150 MB with Qwen's vocabulary
# A shorter shared start, such as a system prompt, is processed again. That costs little, and unrelated calls then
# cannot change each other's rounding.
LEAST_REUSE = 64


@dataclass
class Conversation:
    """What the decoder has read of one sequence."""

    cache: KvCache
    keys: list[int] = field(default_factory=list)  # see `Prompt.keys`; one for each token in the cache
    position: int = 0  # of the next token
    prompt_length: int = 0
    prompt_logits: np.ndarray | None = None  # after that many tokens: asking again needs no forward call

    def keep_start_of(self, prompt: Prompt) -> None:
        """Forget all but what `prompt` can build on."""
        count = min(len(self.keys), len(prompt))
        shared = int(np.argmin(np.append(prompt.keys[:count] == self.keys[:count], False)))
        if not shared == self.prompt_length == len(prompt):
            continues = shared >= self.prompt_length or shared >= LEAST_REUSE or (prompt.keys[:shared] < 0).any()
            shared = min(shared, len(prompt) - 1) if continues else 0
            self.prompt_length, self.prompt_logits = 0, None
        self.cache.roll_back(shared)
        del self.keys[shared:]


class Runner:
    def __init__(self, decoder: Decoder, projector: Projector | None, model_name: str, projector_name: str) -> None:
        self.decoder, self.projector = decoder, projector
        self._model_name, self._projector_name = model_name, projector_name
        self._idle: list[Conversation] = []  # the last one, unless a call is using it
        self._compiled: list[Decoder | Projector] = []

    def compile(self, with_projector: bool) -> None:
        """Kernels compile when first needed. Doing it beforehand keeps that out of the timings."""
        compiled_sampler()
        for part in (self.decoder, self.projector if with_projector else None):
            if part and part not in self._compiled:
                part.compile()
                self._compiled.append(part)

    def take_conversation(self, prompt: Prompt) -> Conversation:
        try:
            conversation = self._idle.pop()
        except IndexError:
            conversation = Conversation(self.decoder.new_cache())
        conversation.keep_start_of(prompt)
        return conversation

    def give_back(self, conversation: Conversation) -> None:
        self._idle = [conversation]

    def prefill(self, conversation: Conversation, prompt: Prompt, timings: Timings) -> np.ndarray:
        """The logits of the token that follows the prompt."""
        if conversation.prompt_logits is None:
            self._check_memory(conversation, prompt, 1)
            self.compile(with_projector=bool(prompt.spans))
            logits = np.empty((1, self.decoder.vocabulary), np.float32)
            for start, end, embeddings in self._chunks(prompt, len(conversation.keys), PREFILL_TOKENS, timings):
                began = time.perf_counter()
                feed = Feed(conversation.cache, embeddings, prompt.positions[:, start:end])
                follow(f"reading tokens {start + 1}-{end} of {len(prompt)}", self.decoder.forward([feed], logits))
                conversation.keys += prompt.keys[start:end].tolist()
                timings.prefill += time.perf_counter() - began
            conversation.prompt_logits, conversation.prompt_length = self._finite(logits)[0], len(prompt)
        conversation.position = int(prompt.positions.max()) + 1
        return conversation.prompt_logits

    def has_room(self, conversation: Conversation) -> bool:
        """Whether memory allows one more token."""
        needed = conversation.cache.bytes_to_hold(len(conversation.keys) + 1)
        return not needed or 2 * needed <= available_memory()

    def step(self, conversation: Conversation, token: int) -> np.ndarray:
        """The logits of the token that follows this one."""
        logits = np.empty((1, self.decoder.vocabulary), np.float32)
        feed = Feed(conversation.cache, self.decoder.embed(np.array([token])), text_positions(conversation.position, 1))
        for _ in self.decoder.forward([feed], logits):
            pass
        conversation.keys.append(token)
        conversation.position += 1
        return self._finite(logits)[0]

    def all_logits(self, prompt: Prompt) -> np.ndarray:
        conversation = Conversation(self.decoder.new_cache())
        self._check_memory(conversation, prompt, len(prompt) + LOGIT_ROWS)
        logits = np.empty((len(prompt), self.decoder.vocabulary), np.float32)
        for start, end, embeddings in self._chunks(prompt, 0, LOGIT_ROWS, Timings()):
            feed = Feed(conversation.cache, embeddings, prompt.positions[:, start:end], wanted=end - start)
            follow(
                f"reading tokens {start + 1}-{end} of {len(prompt)}", self.decoder.forward([feed], logits[start:end])
            )
            self._finite(logits[start:end])
        return logits

    def _chunks(self, prompt: Prompt, first: int, most: int, timings: Timings) -> Iterator[tuple[int, int, np.ndarray]]:
        """(start, end, embeddings) for even shares of the tokens from `first` on."""
        count = ceil_div(len(prompt) - first, most)
        encoded: dict[int, np.ndarray] = {}  # by start: a view that may reach into the next chunk
        for start, end in pairwise(first + (len(prompt) - first) * each // count for each in range(count + 1)):
            embeddings = self.decoder.embed(prompt.keys[start:end].clip(0))
            for span in prompt.spans:
                low, high = max(start, span.start), min(end, span.end)
                if low < high:
                    if span.start not in encoded:
                        encoded = {span.start: self.encode(span, timings)}
                    embeddings[low - start : high - start] = encoded[span.start][low - span.start : high - span.start]
            yield start, end, embeddings

    def encode(self, span: Span, timings: Timings) -> np.ndarray:
        assert self.projector is not None
        began, picture, reading = time.perf_counter(), span.picture, span.reading
        number = reading.views.index(span.view) + 1
        if number == 1:
            sizes = (picture.name, *picture.pixels.size, *reading.size, reading.tokens)
            if reading.shrunk:
                log.warning("%s is shrunk from %dx%d to %dx%d (%d tokens); see --image-max-tokens", *sizes)
            else:
                log.info("%s, %dx%d, is read at %dx%d (%d tokens)", *sizes)
        self.decoder.release_scratch()
        program = Program(self.projector.compute)
        embeddings = self.projector.encode(program, span.view.pixels())
        tile = f", tile {number} of {len(reading.views)}" if len(reading.views) > 1 else ""
        follow(f"encoding {picture.name}{tile}", program.steps())
        if not np.isfinite(embeddings).all():
            raise QvlError(
                f"{self._projector_name} gave NaN or infinity for {picture.name}; the file is probably damaged, "
                "so download or convert it again"
            )
        timings.encode += time.perf_counter() - began
        return embeddings.copy()  # the original would hold on to a far larger block of scratch

    def _finite(self, logits: np.ndarray) -> np.ndarray:
        if not np.isfinite(logits).all():
            raise QvlError(
                f"{self._model_name} gave NaN or infinite logits; if --precision exact gives them too, the file is "
                "damaged, so download or convert it again"
            )
        return logits

    def _check_memory(self, conversation: Conversation, prompt: Prompt, logit_rows: int) -> None:
        cache, logits = conversation.cache.bytes_to_hold(len(prompt) + 1), 4 * logit_rows * self.decoder.vocabulary
        working = self.decoder.working_bytes(min(len(prompt), PREFILL_TOKENS))
        for span in prompt.spans:
            if self.projector and span.end > len(conversation.keys):
                patches = (span.end - span.start) * self.projector.patches_per_token
                working = max(working, self.projector.tower.working_bytes(patches))
        if cache + logits + working > (available := available_memory()):
            raise QvlError(
                f"{self._model_name} needs {readable_size(cache + logits + working)} of memory for this prompt of "
                f"{len(prompt)} tokens, and {readable_size(available)} is free; shorten the prompt, lower "
                "--image-max-tokens, or close other programs"
            )
