"""The model runner: it runs the prefill and decode steps that the scheduler chooses, and the vision tower for them."""

import hashlib
import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise, starmap

import numpy as np
from PIL import Image

from qvl.engine.memory import IMAGE_DECODE_BYTES_PER_PIXEL, PREFILL_TOKENS, MemoryManager, working_bytes
from qvl.engine.request import GenerationRequest, Request, ScoringRequest
from qvl.engine.sequence import SequenceState
from qvl.engine.speculative.drafters import Drafter
from qvl.engine.steps import Progress, Steps, finish, in_background, silently, timed
from qvl.errors import QvlError
from qvl.inputs.prompt import Prompt, Span
from qvl.media.pictures import Picture
from qvl.media.sound import RATE, Sound
from qvl.models.cache.recurrent import MIN_GAP
from qvl.models.decoder import Decoder
from qvl.models.layers.positions import text_positions
from qvl.models.passes import ALL_SIZES, USUAL_SIZES, Feed, Outputs
from qvl.models.vision.projector import Encoding, Projector
from qvl.outputs.result import Timings
from qvl.system.machine import return_freed_memory
from qvl.system.notices import note
from qvl.system.progress import with_progress
from qvl_kernels import ceil_div
from qvl_kernels.sampling import Samplers

sizes_log = logging.getLogger("qvl.sizes")  # a batch silences this logger, because its rows hold the sizes

LOGIT_ROWS = 256  # the most rows of logits in one forward pass: 150 MB with Qwen's vocabulary


class NotFinite(QvlError):
    """The model or its projector produced NaN or infinity."""


@dataclass
class EarlierTiles:
    """What a picture's earlier tiles leave for its next."""

    # By a hash of their pixels, so that identical tiles, such as blank ones, are encoded once.
    embeddings: dict[bytes, np.ndarray] = field(default_factory=dict)
    encoding: Encoding | None = None
    latest: dict[int, np.ndarray] = field(default_factory=dict)  # the last view by its key, for the next chunk


def _even_bounds(start: int, end: int, maximum: int) -> list[int]:
    """Return the bounds that cut `start` to `end` into the fewest even chunks of at most `maximum`."""
    count = ceil_div(end - start, maximum)
    return [start + (end - start) * each // count for each in range(count + 1)]


def _log_size(span: Span) -> None:
    """Log the size at which a medium is encoded, with a warning if it was shrunk."""
    medium = span.medium
    layout = span.layout
    if isinstance(medium, Sound):
        sizes_log.info("%s has %.1f seconds of sound (%d tokens)", medium.name, medium.length / RATE, layout.tokens)
        return
    detail = f"{len(layout.frames)} frames, " if layout.frames else ""
    if span.view.kept is not None:
        detail = f"pruned from {span.view.rows * span.view.columns} to "
    sizes = (medium.name, *medium.size, *layout.size, detail, layout.tokens, medium.kind)
    if layout.shrunk:
        sizes_log.warning("%s is shrunk from %dx%d to %dx%d (%s%d tokens); see --%s-max-tokens", *sizes)
    else:
        sizes_log.info("%s, %dx%d, is read at %dx%d (%s%d tokens)", *sizes[:-1])


class ModelRunner:
    """Turns prompts and tokens into forward passes of the decoder. A picture is encoded when prefill reaches it."""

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
        self.samplers = Samplers(decoder.compute, decoder.vocabulary)
        self._model_name = model_name
        self._projector_name = projector_name
        self.view_width = (1 + decoder.deepstack) * decoder.width
        self._compiled: set[object] = set()  # the projector, and the sizes of passes
        self.done: Counter[str] = Counter()  # "views" encoded, and tokens "prefilled" and "decoded"

    def compile(self, with_projector: bool, sizes: tuple[int, ...] = ALL_SIZES) -> None:
        """Compile the kernels for passes of these sizes. Any others compile on first use, which holds up a step."""
        self.samplers.program().compile()
        before = len(self._compiled)
        if sizes not in self._compiled:
            self.decoder.compile(sizes)
            if self.drafter:
                self.drafter.compile(sizes)
            self._compiled.add(sizes)
        if with_projector and self.projector and self.projector not in self._compiled:
            self.projector.compile()
            self._compiled.add(self.projector)
        if len(self._compiled) > before:
            return_freed_memory()

    def compile_for(self, prompt: Prompt) -> None:
        if not self._compiled:  # a first prompt that cannot fit is refused without that wait
            needed = self.prefill_bytes(SequenceState(self.decoder.new_cache()), prompt)
            if needed > self.memory.obtainable or not self.memory.free(needed):
                raise self.memory.refusal(needed, len(prompt))
        self.compile(bool(prompt.spans), USUAL_SIZES)

    def new_sequence(self, request: Request) -> SequenceState:
        """Return the sequence that a request starts from, with as much of its prompt as the prefix cache holds."""
        if isinstance(request, ScoringRequest):
            if request.cached_prefix is None:
                return SequenceState(self.decoder.new_cache())
            return self.memory.prefixes.match(request.cached_prefix)
        assert isinstance(request, GenerationRequest)
        sequence = self.memory.prefixes.match(request.prompt_so_far())
        drafter = self.drafter if request.generation.settings.draft_tokens != 0 else None
        sequence.draft_state = (sequence.draft_state or drafter.new_draft_state()) if drafter else None
        return sequence

    def request_bytes(self, sequence: SequenceState, request: Request) -> int:
        """Return the memory that a request's prefill needs beyond what `sequence` already holds."""
        if isinstance(request, ScoringRequest):
            block = min(request.rows, LOGIT_ROWS)
            own_caches = len(request.ends) * self.decoder.new_cache().bytes_to_hold(1)
            kept = request.rows if request.keeps_rows and not request.blocks_sent else block
            return self.prefill_bytes(sequence, request.prompt, 2 * block + kept) + own_caches
        assert isinstance(request, GenerationRequest)
        return self.prefill_bytes(sequence, request.prompt_so_far())

    def views_to_encode(self, sequence: SequenceState, prompt: Prompt) -> list[Span]:
        """Return the prompt's views that are in neither the sequence nor the vision cache."""
        uncached = [span for span in prompt.spans if span.end > len(sequence.token_keys)]
        return [span for span in uncached if self.memory.views.get(span.key) is None]

    def prefill_bytes(self, sequence: SequenceState, prompt: Prompt, logit_rows: int = 1) -> int:
        """Return the memory that prefill may take. Cached views count too, since they may be evicted before use."""
        cached = len(sequence.token_keys)
        uncached = [span for span in prompt.spans if span.end > cached]
        largest = max((span.end - span.start for span in uncached), default=0)
        pixels = [each.medium.decoded_pixels(each.layout.size) for each in uncached if isinstance(each.medium, Picture)]
        image_decode_bytes = IMAGE_DECODE_BYTES_PER_PIXEL * max(pixels, default=0)
        return (
            sequence.cache.bytes_to_hold(len(prompt) + 1, self._checkpoint_hints(sequence, prompt))
            + (sequence.draft_state.cache.bytes_to_hold(len(prompt) + 1) if sequence.draft_state else 0)
            + 4 * largest * self.view_width
            + 4 * logit_rows * self.decoder.vocabulary
            + max(image_decode_bytes, working_bytes(self.decoder, self.projector, len(prompt) - cached, largest))
        )

    def _checkpoint_hints(self, sequence: SequenceState, prompt: Prompt) -> list[int]:
        """Return the positions at which a recurrent state is worth saving, because a later prompt may diverge there.

        They are the prompt's boundaries, and regular positions in a long text.
        """
        if not self.memory.prefixes.max_bytes:
            return []
        avoided = [range(span.start, span.end) for span in prompt.spans]
        # A checkpoint just before a boundary would leave the boundary itself without one.
        avoided += [range(boundary - MIN_GAP, boundary) for boundary in prompt.boundaries]
        regular = range(len(sequence.token_keys), len(prompt), PREFILL_TOKENS)
        return sorted({*prompt.boundaries, *(mark for mark in regular if not any(mark in each for each in avoided))})

    def cache_prefix(self, sequence: SequenceState) -> None:
        """Put a sequence, as it is now, in the prefix cache."""
        self.memory.prefixes.insert(sequence)
        self.memory.trim()

    def prefill(
        self, sequence: SequenceState, prompt: Prompt, timings: Timings, progress: Progress | None = None
    ) -> Steps[np.ndarray]:
        """Prefill what the sequence lacks of the prompt, in steps. Return the logits for the first answer token."""
        if sequence.prompt_logits is None or sequence.prompt_length != len(prompt):
            for logits in self._prefill_chunks(
                sequence, prompt, len(prompt) - 1, timings, self._checkpoint_hints(sequence, prompt), progress=progress
            ):
                if logits is None:
                    yield
                else:
                    sequence.prompt_logits = logits[0]
                    sequence.prompt_length = len(prompt)
            self.cache_prefix(sequence)
        else:  # the whole prompt is cached, but the drafter's own cache may lag behind
            yield from timed(self._catch_up(sequence))
        sequence.position = int(prompt.positions.max()) + 1
        assert sequence.prompt_logits is not None
        return sequence.prompt_logits

    def decode(self, sequences: Sequence[SequenceState], tokens: Sequence[Sequence[int]]) -> list[Iterable[np.ndarray]]:
        """Run one batched decode step. Each sequence gets its last token, followed by any draft tokens.

        Return each sequence's logits, with a row for each token, which last until the next pass. Reading a row that is
        not finite raises `NotFinite`.
        """
        embeddings = self.decoder.embed([token for own in tokens for token in own])
        parts = [*starmap(slice, pairwise(accumulate(map(len, tokens), initial=0)))]
        feeds = [
            Feed(each.cache, embeddings[part], text_positions(each.position, len(own)), len(own), (), len(own) > 1)
            for each, own, part in zip(sequences, tokens, parts, strict=True)
        ]
        logits, features, _, not_finite = finish(self.decoder.forward(feeds, self._needs_features(sequences)))
        for sequence, own, feed, part in zip(sequences, tokens, feeds, parts, strict=True):
            sequence.token_keys += own
            sequence.position += len(own)
            self._inform_drafter(sequence, feed, None if features is None else features[part])
        self.done["decoded"] += len(sequences)
        is_finite = not not_finite.any()
        return [logits[part] if is_finite else map(self.finite, logits[part]) for part in parts]

    def _inform_drafter(self, sequence: SequenceState, feed: Feed, features: np.ndarray | None) -> None:
        """Show the drafter what the decoder has just processed."""
        if self.drafter and sequence.draft_state:
            with sequence.drafting():
                self.drafter.note(sequence.draft_state, sequence.token_keys, feed, features)

    def _catch_up(self, sequence: SequenceState) -> Iterator[object]:
        """Bring the drafter's own KV cache up to the end of the sequence, in steps."""
        if self.drafter and sequence.draft_state:
            with sequence.drafting():
                yield from self.drafter.catch_up(sequence.draft_state, sequence.token_keys)
                sequence.draft_state.settle(sequence.token_keys)

    def _needs_features(self, sequences: Sequence[SequenceState]) -> bool:
        """Return whether a draft head reads the hidden states of any of the sequences."""
        return bool(self.decoder.taps) and any(each.draft_state for each in sequences)

    def finite(self, logits: np.ndarray) -> np.ndarray:
        """Return the logits, or raise `NotFinite`."""
        if not np.isfinite(logits).all():
            raise NotFinite(
                f"{self._model_name} gave NaN or infinite logits; if --precision exact gives them too, the file is "
                "damaged, so download or convert it again (`qvl perplexity --diagnose` finds the layer)"
            )
        return logits

    def score(self, sequence: SequenceState, request: ScoringRequest) -> Iterator[np.ndarray | None]:
        """Prefill a scoring request. Yield None between steps, and its logits in blocks of rows."""
        first_row = request.first_row
        if request.cached_prefix is not None:
            last = yield from self.prefill(sequence, request.cached_prefix, Timings())
            if first_row < request.prefix_length:
                yield last[None]
                first_row += 1
        if request.ends:
            yield from self._score_packed(sequence, request)
        elif first_row < len(request.prompt):
            yield from self._prefill_chunks(sequence, request.prompt, first_row, Timings(), (), request.final_states)

    def _score_packed(self, prefix: SequenceState, request: ScoringRequest) -> Iterator[np.ndarray | None]:
        """Prefill the texts of a packed request in one pass, each with its own fork of the prefix's cache."""
        start = request.prefix_length
        embeddings = self.decoder.embed(request.prompt.token_keys[start:])
        positions = request.prompt.positions[:, start:]
        parts = starmap(slice, pairwise([0, *(end - start for end in request.ends)]))
        feeds = [Feed(prefix.cache.fork(start), embeddings[part], positions[:, part]) for part in parts]
        outputs = yield from silently(self.decoder.forward(feeds))
        del feeds
        self.done["prefilled"] += len(embeddings)
        yield self._rows_of(outputs, request.final_states)

    def _rows_of(self, outputs: Outputs, final_states: bool) -> np.ndarray:
        """Return a prefill's logits or final states to keep, or raise `NotFinite`."""
        rows = outputs.final_states if final_states else outputs.logits
        if final_states or outputs.not_finite.any():
            self.finite(rows)
        return rows.copy() if outputs.are_shared else rows

    def _prefill_chunks(
        self,
        sequence: SequenceState,
        prompt: Prompt,
        first: int,
        timings: Timings,
        checkpoint_hints: Sequence[int] = (),
        final_states: bool = False,
        progress: Progress | None = None,
    ) -> Iterator[np.ndarray | None]:
        """Run chunked prefill over what the sequence lacks of the prompt.

        Yield None between steps, and blocks of the logits or `final_states` after each token from number `first` on.
        """
        progress = progress or Progress()
        to_encode = {span.key: span.view.tokens for span in self.views_to_encode(sequence, prompt)}
        progress.start(len(prompt) - len(sequence.token_keys) + sum(to_encode.values()))
        wanted = _even_bounds(first, len(prompt), LOGIT_ROWS)
        bounds = _even_bounds(len(sequence.token_keys), wanted[1], PREFILL_TOKENS) + wanted[2:]
        tiles = EarlierTiles()
        for start, end in pairwise(bounds):
            embeddings = yield from self.embeddings(prompt, start, end, timings, tiles, progress)
            tiles.encoding = None  # its scratch memory must not add to the decoder's
            rows = max(0, end - max(start, first))
            feed = Feed(sequence.cache, embeddings, prompt.positions[:, start:end], rows, checkpoint_hints)
            block: list[np.ndarray] = []
            steps = self._prefill_chunk(sequence, feed, prompt.token_keys[start:end], final_states, block)
            description = f"reading tokens {start + 1}-{end} of {len(prompt)}"
            timings.prefill += yield from timed(progress.counting(with_progress(description, steps), end - start))
            timings.prefill += yield from timed(self._catch_up(sequence))
            self.done["prefilled"] += end - start
            if rows:
                yield block.pop()

    def embeddings(
        self, prompt: Prompt, start: int, end: int, timings: Timings, tiles: EarlierTiles, progress: Progress
    ) -> Steps[np.ndarray]:
        """Return the decoder's input for a chunk of a prompt, encoding the views that lie in it."""
        embeddings = self.decoder.embed(prompt.token_keys[start:end].clip(0))
        for span in prompt.spans:
            low, high = max(start, span.start), min(end, span.end)
            if low < high:
                if span.key not in tiles.latest:
                    tiles.latest = {span.key: (yield from self._view_embeddings(span, timings, tiles, progress))}
                embeddings = np.pad(embeddings, ((0, 0), (0, self.view_width - embeddings.shape[1])))
                embeddings[low - start : high - start] = tiles.latest[span.key][low - span.start : high - span.start]
        return embeddings

    def _prefill_chunk(
        self, sequence: SequenceState, feed: Feed, keys: np.ndarray, final_states: bool, block: list[np.ndarray]
    ) -> Iterator[float]:
        """Run the forward pass of one chunk, in steps, and put its logits or `final_states` in `block`."""
        outputs = yield from self.decoder.forward([feed], self._needs_features([sequence]))
        block.append(self._rows_of(outputs, final_states))
        sequence.token_keys += keys.tolist()
        self._inform_drafter(sequence, feed, outputs.features)

    def _view_embeddings(
        self, span: Span, timings: Timings, tiles: EarlierTiles, progress: Progress
    ) -> Steps[np.ndarray]:
        """Return a view's embeddings from the vision cache, or encode and cache them."""
        if (embeddings := self.memory.views.get(span.key)) is None:
            embeddings = np.empty((span.end - span.start, self.view_width), np.float32)
            timings.encode += yield from timed(progress.counting(self.encode(span, embeddings, tiles), len(embeddings)))
            self.memory.views.insert(span.key, embeddings)
            self.memory.trim()
        return embeddings

    def encode(self, span: Span, embeddings: np.ndarray, tiles: EarlierTiles) -> Iterator[object]:
        """Write one view's embeddings to `embeddings`, in steps."""
        if span.number == 1:
            tiles.embeddings.clear()
            tiles.encoding = None
            _log_size(span)
        content = yield from in_background(span.view.content)
        first = embeddings
        if isinstance(content, Image.Image) and len(span.layout.views) > 1:
            first = tiles.embeddings.setdefault(hashlib.sha256(content.tobytes()).digest(), embeddings)
        if first is embeddings:
            yield from self._run_projector(span, content, embeddings, tiles)
        else:
            embeddings[:] = first
        if span.number == len(span.layout.views):
            tiles.encoding = None
            return_freed_memory()

    def _run_projector(
        self, span: Span, content: object, embeddings: np.ndarray, tiles: EarlierTiles
    ) -> Iterator[object]:
        """Run the vision tower and the projector on a view's decoded content, in steps."""
        assert self.projector is not None
        if not self.done["views"] and self.projector.would_gain_from_quantizing:
            note(
                f"{self._projector_name} has float weights; a Q8_0 projector (see `qvl quantize`) or --precision "
                "fastest would encode pictures in about 60% of the time, with coarser rounding",
                logging.INFO,
            )
        self.decoder.release_scratch()
        program, output, pixels = encoding = self.projector.program_for(content, tiles.encoding)
        tiles.encoding = None if pixels is None else encoding
        yield None
        part = f", part {span.number} of {len(span.layout.views)}" if len(span.layout.views) > 1 else ""
        yield from with_progress(f"encoding {span.medium.name}{part}", program.steps())
        if not np.isfinite(output).all():
            raise NotFinite(
                f"{self._projector_name} gave NaN or infinity for {span.medium.name}; the file is probably damaged, "
                "so download or convert it again"
            )
        embeddings[:] = output
        self.done["views"] += 1
