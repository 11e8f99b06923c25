"""Feeds prompts and tokens to the decoder, and encodes pictures as their turn comes."""

import logging
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from qvl.engine.memory import DECODING_BYTES_PER_PIXEL, PREFILL_TOKENS, MemoryManager, working_bytes
from qvl.engine.sequence import SequenceState
from qvl.engine.speculative.drafters import Drafter
from qvl.engine.steps import Steps, aside, finish, timed
from qvl.errors import QvlError
from qvl.inputs.prompt import Prompt, Span
from qvl.media.pictures import Picture
from qvl.media.sound import RATE, Sound
from qvl.models.cache.recurrent import MIN_GAP
from qvl.models.decoder import Decoder
from qvl.models.layers.positions import text_positions
from qvl.models.passes import Feed
from qvl.models.vision.projector import Projector
from qvl.outputs.result import Timings
from qvl.system.machine import return_freed_memory
from qvl.system.progress import with_progress
from qvl_kernels import Program, ceil_div
from qvl_kernels.sampling import compiled_sampler

sizes_log = logging.getLogger("qvl.sizes")  # a batch silences it: its rows have the sizes

LOGIT_ROWS = 256  # in one forward call, when every token's are wanted: 150 MB with Qwen's vocabulary


class NotFinite(QvlError):
    pass


def _even_bounds(start: int, end: int, maximum: int) -> list[int]:
    count = ceil_div(end - start, maximum)
    return [start + (end - start) * each // count for each in range(count + 1)]


def _announce(span: Span) -> None:
    medium = span.medium
    layout = span.layout
    if isinstance(medium, Sound):
        sizes_log.info("%s has %.1f seconds of sound (%d tokens)", medium.name, medium.length / RATE, layout.tokens)
        return
    frames = f"{len(layout.frames)} frames, " if layout.frames else ""
    sizes = (medium.name, *medium.size, *layout.size, frames, layout.tokens, medium.kind)
    if layout.shrunk:
        sizes_log.warning("%s is shrunk from %dx%d to %dx%d (%s%d tokens); see --%s-max-tokens", *sizes)
    else:
        sizes_log.info("%s, %dx%d, is read at %dx%d (%s%d tokens)", *sizes[:-1])


class ModelRunner:
    def __init__(
        self,
        decoder: Decoder,
        projector: Projector | None,
        drafter: Drafter | None,
        memory: MemoryManager,
        model_name: str,
        projector_name: str,
    ) -> None:
        self.decoder = decoder
        self.projector = projector
        self.drafter = drafter
        self.memory = memory
        self._model_name = model_name
        self._projector_name = projector_name
        self.view_width = (1 + decoder.deepstack) * decoder.width
        self._compiled: list[Decoder | Projector | Drafter] = []
        self.done: Counter[str] = Counter()  # "views" encoded, and tokens "prefilled" and "decoded"

    def compile(self, with_projector: bool) -> None:
        """Kernels compile when first needed. Doing it beforehand keeps that out of the timings, and out of the loop."""
        compiled_sampler()
        for part in (self.decoder, self.drafter, self.projector if with_projector else None):
            if part and part not in self._compiled:
                part.compile()
                self._compiled.append(part)
                return_freed_memory()

    def compile_for(self, prompt: Prompt) -> None:
        if not self._compiled:  # a first prompt that cannot fit is refused without that wait
            self._check_memory(SequenceState(self.decoder.new_cache()), prompt, 1)
        self.compile(with_projector=bool(prompt.spans))

    def views_to_encode(self, sequence: SequenceState, prompt: Prompt) -> list[Span]:
        unread = [span for span in prompt.spans if span.end > len(sequence.keys)]
        return [span for span in unread if self.memory.views.get(span.key) is None]

    def prefill_bytes(self, sequence: SequenceState, prompt: Prompt, logit_rows: int = 1) -> int:
        """Views that are cached count too, since they may be gone when their turn comes."""
        read = len(sequence.keys)
        unread = [span for span in prompt.spans if span.end > read]
        largest = max((span.end - span.start for span in unread), default=0)
        sizes = [span.medium.size for span in unread if isinstance(span.medium, Picture)]
        decoding = DECODING_BYTES_PER_PIXEL * max(map(math.prod, sizes), default=0)
        return (
            sequence.cache.bytes_to_hold(len(prompt) + 1, self._checkpoint_hints(sequence, prompt))
            + (sequence.draft_state.cache.bytes_to_hold(len(prompt) + 1) if sequence.draft_state else 0)
            + 4 * largest * self.view_width
            + 4 * logit_rows * self.decoder.vocabulary
            + max(decoding, working_bytes(self.decoder, self.projector, len(prompt) - read, largest))
        )

    def _checkpoint_hints(self, sequence: SequenceState, prompt: Prompt) -> list[int]:
        """Where a later prompt may part from this one: at its seams, or anywhere in a long text."""
        if not self.memory.prefixes.max_bytes:
            return []
        shunned = [range(span.start, span.end) for span in prompt.spans]
        shunned += [
            range(boundary - MIN_GAP, boundary) for boundary in prompt.boundaries
        ]  # or the seam would get no checkpoint
        regular = range(len(sequence.keys), len(prompt), PREFILL_TOKENS)
        return sorted({*prompt.boundaries, *(mark for mark in regular if not any(mark in each for each in shunned))})

    def cache_prefix(self, sequence: SequenceState) -> None:
        self.memory.prefixes.insert(sequence)
        self.memory.trim()

    def prefill(self, sequence: SequenceState, prompt: Prompt, timings: Timings) -> Steps[np.ndarray]:
        """The logits of the token that follows the prompt."""
        if sequence.prompt_logits is None or sequence.prompt_length != len(prompt):
            for logits in self._prefill_chunks(
                sequence, prompt, len(prompt) - 1, timings, self._checkpoint_hints(sequence, prompt)
            ):
                if logits is None:
                    yield
                else:
                    sequence.prompt_logits = logits[0]
                    sequence.prompt_length = len(prompt)
            self.cache_prefix(sequence)
        else:  # the draft's cache may not have reached as far back
            yield from timed(self._catch_up(sequence))
        sequence.position = int(prompt.positions.max()) + 1
        assert sequence.prompt_logits is not None
        return sequence.prompt_logits

    def decode(self, sequences: Sequence[SequenceState], tokens: Sequence[Sequence[int]]) -> list[np.ndarray]:
        """Give each conversation its token, and any guesses after that, which it may `rollback`.

        Returns each one's logits, a row for each token. They may not be `finite`.
        """
        embeddings = self.decoder.embed(np.concatenate(tokens))
        ends = np.cumsum([*map(len, tokens)])
        feeds = [
            Feed(each.cache, rows, text_positions(each.position, len(rows)), len(rows), speculative=len(rows) > 1)
            for each, rows in zip(sequences, np.split(embeddings, ends[:-1]), strict=True)
        ]
        logits = np.empty((len(embeddings), self.decoder.vocabulary), np.float32)
        features = self._features_for(sequences, len(embeddings))
        for _ in self.decoder.forward(feeds, logits, features):
            pass
        for sequence, own, feed, end in zip(sequences, tokens, feeds, ends, strict=True):
            sequence.keys += own
            sequence.position += len(own)
            self._note(sequence, feed, None if features is None else features[end - len(own) : end])
        self.done["decoded"] += len(sequences)
        return np.split(logits, ends[:-1])

    def _note(self, sequence: SequenceState, feed: Feed, features: np.ndarray | None) -> None:
        if self.drafter and sequence.draft_state:
            with sequence.drafting():
                self.drafter.note(sequence.draft_state, sequence.keys, feed, features)

    def _catch_up(self, sequence: SequenceState) -> Iterator[object]:
        if self.drafter and sequence.draft_state:
            with sequence.drafting():
                yield from self.drafter.catch_up(sequence.draft_state, sequence.keys)
                sequence.draft_state.settle(sequence.keys)

    def _features_for(self, sequences: Sequence[SequenceState], tokens: int) -> np.ndarray | None:
        needed = self.decoder.taps and any(each.draft_state for each in sequences)
        return np.empty((tokens, len(self.decoder.taps) * self.decoder.width), np.float32) if needed else None

    def finite(self, logits: np.ndarray) -> np.ndarray:
        if not np.isfinite(logits).all():
            raise NotFinite(
                f"{self._model_name} gave NaN or infinite logits; if --precision exact gives them too, the file is "
                "damaged, so download or convert it again (`qvl perplexity --diagnose` finds the layer)"
            )
        return logits

    def last_logits(self, prompt: Prompt, count: int) -> np.ndarray:
        """Those after each of the prompt's last `count` tokens."""
        self._check_memory(SequenceState(self.decoder.new_cache()), prompt, count + 2 * min(count, LOGIT_ROWS))
        logits = np.empty((count, self.decoder.vocabulary), np.float32)
        for number, row in enumerate(self.logit_rows(prompt, len(prompt) - count)):
            logits[number] = row
        return logits

    def logit_rows(self, prompt: Prompt, first: int) -> Iterator[np.ndarray]:
        """The logits after each token from `first` on. No prefix is reused or kept."""
        sequence = SequenceState(self.decoder.new_cache())
        self._check_memory(sequence, prompt, 3 * min(len(prompt) - first, LOGIT_ROWS))
        yield from self._rows(sequence, prompt, first)

    def continuation_rows(self, prompt: Prompt, tokens: Sequence[int]) -> Iterator[np.ndarray]:
        """The logits from which each of these tokens would be chosen. The prompt stays cached."""
        sequence = self.memory.prefixes.match(prompt)
        longer = prompt.followed_by(tokens[:-1])
        self._check_memory(sequence, longer, 3 * min(len(tokens), LOGIT_ROWS))
        yield finish(self.prefill(sequence, prompt, Timings()))
        if len(tokens) > 1:
            yield from self._rows(sequence, longer, len(prompt))

    def _check_memory(self, sequence: SequenceState, prompt: Prompt, logit_rows: int) -> None:
        needed = self.prefill_bytes(sequence, prompt, logit_rows)
        if needed > self.memory.obtainable or not self.memory.free(needed):
            raise self.memory.refusal(needed, len(prompt))

    def _rows(self, sequence: SequenceState, prompt: Prompt, first: int) -> Iterator[np.ndarray]:
        for logits in self._prefill_chunks(sequence, prompt, first, Timings()):
            yield from () if logits is None else logits

    def _prefill_chunks(
        self,
        sequence: SequenceState,
        prompt: Prompt,
        first: int,
        timings: Timings,
        checkpoint_hints: Sequence[int] = (),
    ) -> Iterator[np.ndarray | None]:
        """Feed what the conversation lacks of the prompt. Yields None between steps, and in blocks the logits from
        token `first` on."""
        wanted = _even_bounds(first, len(prompt), LOGIT_ROWS)
        bounds = _even_bounds(len(sequence.keys), wanted[1], PREFILL_TOKENS) + wanted[2:]
        latest: dict[int, np.ndarray] = {}  # by its key: a view that may reach into the next chunk
        for start, end in pairwise(bounds):
            embeddings = self.decoder.embed(prompt.keys[start:end].clip(0))
            for span in prompt.spans:
                low, high = max(start, span.start), min(end, span.end)
                if low < high:
                    if span.key not in latest:
                        latest = {span.key: (yield from self._view(span, timings))}
                    embeddings = np.pad(embeddings, ((0, 0), (0, self.view_width - embeddings.shape[1])))
                    embeddings[low - start : high - start] = latest[span.key][low - span.start : high - span.start]

            rows = max(0, end - max(start, first))
            logits = np.empty((rows, self.decoder.vocabulary), np.float32)
            feed = Feed(sequence.cache, embeddings, prompt.positions[:, start:end], rows, checkpoint_hints)
            description = f"reading tokens {start + 1}-{end} of {len(prompt)}"
            features = self._features_for([sequence], end - start)
            timings.prefill += yield from timed(
                with_progress(description, self.decoder.forward([feed], logits, features))
            )
            sequence.keys += prompt.keys[start:end].tolist()
            self._note(sequence, feed, features)
            timings.prefill += yield from timed(self._catch_up(sequence))
            self.done["prefilled"] += end - start
            if rows:
                yield self.finite(logits)

    def _view(self, span: Span, timings: Timings) -> Steps[np.ndarray]:
        if (embeddings := self.memory.views.get(span.key)) is None:
            embeddings = np.empty((span.end - span.start, self.view_width), np.float32)
            timings.encode += yield from timed(self.encode(span, embeddings))
            self.memory.views.insert(span.key, embeddings)
            self.memory.trim()
        return embeddings

    def encode(self, span: Span, embeddings: np.ndarray) -> Iterator[object]:
        """Steps that fill `embeddings`."""
        assert self.projector is not None
        if span.number == 1:
            _announce(span)
        self.decoder.release_scratch()
        program = Program(self.projector.compute)
        output = self.projector.encode(program, (yield from aside(span.view.content)))
        program.show("projector", output)
        yield None
        part = f", part {span.number} of {len(span.layout.views)}" if len(span.layout.views) > 1 else ""
        yield from with_progress(f"encoding {span.medium.name}{part}", program.steps())
        if not np.isfinite(output).all():
            raise NotFinite(
                f"{self._projector_name} gave NaN or infinity for {span.medium.name}; the file is probably damaged, "
                "so download or convert it again"
            )
        embeddings[:] = output
        del program, output
        return_freed_memory()
        self.done["views"] += 1
