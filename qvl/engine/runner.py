"""Feeds prompts and tokens to the decoder, encodes pictures as their turn comes, and reuses the last conversation."""

import logging
import time
from collections.abc import Iterator, Sequence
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


class NotFinite(QvlError):
    pass


def _even_bounds(start: int, end: int, most: int) -> list[int]:
    count = ceil_div(end - start, most)
    return [start + (end - start) * each // count for each in range(count + 1)]


def working_bytes(decoder: Decoder, projector: Projector | None, tokens: int, view_tokens: int) -> int:
    """The scratch of reading so many tokens, of which the largest view of a picture has `view_tokens`."""
    encoding = (
        projector.tower.working_bytes(view_tokens * projector.patches_per_token) if projector and view_tokens else 0
    )
    return max(encoding, decoder.working_bytes(min(tokens, PREFILL_TOKENS)))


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
            [logits] = self._read(conversation, prompt, len(prompt) - 1, timings)
            conversation.prompt_logits, conversation.prompt_length = logits[0], len(prompt)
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

    def last_logits(self, prompt: Prompt, count: int) -> np.ndarray:
        """Those after each of the prompt's last `count` tokens."""
        self._check_memory(Conversation(self.decoder.new_cache()), prompt, count + 2 * min(count, LOGIT_ROWS))
        logits = np.empty((count, self.decoder.vocabulary), np.float32)
        for number, row in enumerate(self.logit_rows(prompt, len(prompt) - count)):
            logits[number] = row
        return logits

    def logit_rows(self, prompt: Prompt, first: int) -> Iterator[np.ndarray]:
        """The logits after each token from `first` on. Nothing is reused or kept."""
        conversation = Conversation(self.decoder.new_cache())
        self._check_memory(conversation, prompt, 3 * min(len(prompt) - first, LOGIT_ROWS))
        for logits in self._read(conversation, prompt, first, Timings()):
            yield from logits

    def continuation_rows(self, prompt: Prompt, tokens: Sequence[int]) -> Iterator[np.ndarray]:
        """The logits from which each of these tokens would be chosen. The prompt stays cached."""
        conversation, longer = self.take_conversation(prompt), prompt.followed_by(tokens[:-1])
        try:
            self._check_memory(conversation, longer, 3 * min(len(tokens), LOGIT_ROWS))
            yield self.prefill(conversation, prompt, Timings())
            for logits in self._read(conversation, longer, len(prompt), Timings()) if len(tokens) > 1 else ():
                yield from logits
        finally:
            self.give_back(conversation)

    def _read(self, conversation: Conversation, prompt: Prompt, first: int, timings: Timings) -> Iterator[np.ndarray]:
        """Feed what the conversation lacks of the prompt. Yields the logits from token `first` on, in blocks."""
        wanted = _even_bounds(first, len(prompt), LOGIT_ROWS)
        bounds = _even_bounds(len(conversation.keys), wanted[1], PREFILL_TOKENS) + wanted[2:]
        for start, end, embeddings in self._embedded(prompt, bounds, timings):
            began, rows = time.perf_counter(), max(0, end - max(start, first))
            logits = np.empty((rows, self.decoder.vocabulary), np.float32)
            feed = Feed(conversation.cache, embeddings, prompt.positions[:, start:end], rows)
            follow(f"reading tokens {start + 1}-{end} of {len(prompt)}", self.decoder.forward([feed], logits))
            conversation.keys += prompt.keys[start:end].tolist()
            timings.prefill += time.perf_counter() - began
            if rows:
                yield self._finite(logits)

    def _embedded(self, prompt: Prompt, bounds: list[int], timings: Timings) -> Iterator[tuple[int, int, np.ndarray]]:
        """(start, end, embeddings) for the tokens between each two bounds."""
        encoded: dict[int, np.ndarray] = {}  # by start: a view that may reach into the next chunk
        for start, end in pairwise(bounds):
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
            sizes = (picture.name, *picture.size, *reading.size, reading.tokens)
            if reading.shrunk:
                log.warning("%s is shrunk from %dx%d to %dx%d (%d tokens); see --image-max-tokens", *sizes)
            else:
                log.info("%s, %dx%d, is read at %dx%d (%d tokens)", *sizes)
        self.decoder.release_scratch()
        program = Program(self.projector.compute)
        embeddings = self.projector.encode(program, span.view.pixels())
        program.show("projector", embeddings)
        tile = f", tile {number} of {len(reading.views)}" if len(reading.views) > 1 else ""
        follow(f"encoding {picture.name}{tile}", program.steps())
        if not np.isfinite(embeddings).all():
            raise NotFinite(
                f"{self._projector_name} gave NaN or infinity for {picture.name}; the file is probably damaged, "
                "so download or convert it again"
            )
        timings.encode += time.perf_counter() - began
        return embeddings.copy()  # the original would hold on to a far larger block of scratch

    def _finite(self, logits: np.ndarray) -> np.ndarray:
        if not np.isfinite(logits).all():
            raise NotFinite(
                f"{self._model_name} gave NaN or infinite logits; if --precision exact gives them too, the file is "
                "damaged, so download or convert it again (`qvl perplexity --diagnose` finds the layer)"
            )
        return logits

    def _check_memory(self, conversation: Conversation, prompt: Prompt, logit_rows: int) -> None:
        cache, logits = conversation.cache.bytes_to_hold(len(prompt) + 1), 4 * logit_rows * self.decoder.vocabulary
        views = [span.end - span.start for span in prompt.spans if span.end > len(conversation.keys)]
        working = working_bytes(self.decoder, self.projector, len(prompt), max(views, default=0))
        if cache + logits + working > (available := available_memory()):
            raise QvlError(
                f"{self._model_name} needs {readable_size(cache + logits + working)} of memory for this prompt of "
                f"{len(prompt)} tokens, and {readable_size(available)} is free; shorten the prompt, lower "
                "--image-max-tokens, or close other programs"
            )
