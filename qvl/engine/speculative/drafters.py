"""Drafters that are models: a small draft model that is fed the text, or a head that is fed the target's features."""

from collections.abc import Generator, Iterator, Sequence

import numpy as np

from qvl.engine.memory import PREFILL_TOKENS
from qvl.engine.speculative.estimates import DraftToken
from qvl.engine.speculative.state import NO_TOKEN, DraftState, TargetToken
from qvl.engine.steps import finish
from qvl.models.decoder import Decoder
from qvl.models.draft_heads import SpeculativeHead
from qvl.models.layers.positions import text_positions
from qvl.models.passes import CausalTransformer, Feed

# The most tokens that a drafter catches up on after a pause. Processing them all would cost what the pause saved.
MAX_CATCH_UP = 8
MAX_HEAD_CATCH_UP = 32
_NEGLIGIBLE_LOGIT_GAP = 6.0  # logits this far below the highest are left out of the softmax


def _likeliest(logits: np.ndarray) -> DraftToken:
    """Return the argmax of the logits, with its softmax probability as the confidence (0 if that is not finite)."""
    best = int(logits.argmax())
    candidates = logits[logits > logits[best] - _NEGLIGIBLE_LOGIT_GAP]
    if not np.isfinite(logits[best]) or not len(candidates):
        return DraftToken(best, 0.0)
    return DraftToken(best, 1 / float(np.exp(candidates - logits[best]).sum()))


class Drafter:
    """A model that proposes draft tokens for the target model.

    It is shared by all sequences, each of which has its own `DraftState`. In every method, `keys` are the tokens that
    the target has processed so far (see `Prompt.token_keys`).
    """

    model: CausalTransformer

    def new_draft_state(self) -> DraftState:
        return DraftState(self.model.new_cache())

    def compile(self, sizes: Sequence[int]) -> None:
        """Compile the drafter's kernels ahead of its first use."""
        raise NotImplementedError

    def note(self, draft_state: DraftState, keys: list[int], feed: Feed, features: np.ndarray | None) -> None:
        """Record a forward pass of the target: its `feed`, which is the end of `keys`, and the features it gave."""

    def catch_up(self, draft_state: DraftState, keys: list[int]) -> Iterator[object]:
        """Prefill the drafter's KV cache with the prompt tokens that it lacks, yielding between steps."""
        raise NotImplementedError

    def draft_tokens(self, draft_state: DraftState, keys: list[int], newest: int) -> Iterator[DraftToken]:
        """Yield draft tokens to follow `newest`, the target's next input token. Each costs one forward pass."""
        raise NotImplementedError


class DraftModel(Drafter):
    """A small language model with the target's vocabulary. It is fed the text only, and skips pictures."""

    model: Decoder

    def __init__(self, decoder: Decoder, target_vocabulary: int) -> None:
        self.model = decoder
        self._shared_vocabulary = min(decoder.vocabulary, target_vocabulary)

    def compile(self, sizes: Sequence[int]) -> None:
        self.model.compile(sizes)

    def _text_slots(self, keys: Sequence[int], start: int) -> list[tuple[int, int]]:
        """Return (index, token) for the keys that are text tokens of both models. The first key has index `start`."""
        return [(at, key) for at, key in enumerate(keys, start) if 0 <= key < self._shared_vocabulary]

    def _forward(
        self, draft_state: DraftState, slots: list[tuple[int, int]], rows: int
    ) -> Generator[object, None, np.ndarray]:
        """Run the draft model on these slots, and return the logits for the last `rows` of them."""
        embeddings = self.model.embed([key for _, key in slots])
        positions = text_positions(draft_state.cache.length, len(slots))
        outputs = yield from self.model.forward([Feed(draft_state.cache, embeddings, positions, rows)])
        draft_state.slots += slots
        return outputs.logits

    def catch_up(self, draft_state: DraftState, keys: list[int]) -> Iterator[object]:
        room = max(0, self.model.context_length - draft_state.cache.length)
        pending = self._text_slots(keys[draft_state.end :], draft_state.end)[:room]
        for start in range(0, len(pending), PREFILL_TOKENS):
            yield from self._forward(draft_state, pending[start : start + PREFILL_TOKENS], rows=0)

    def draft_tokens(self, draft_state: DraftState, keys: list[int], newest: int) -> Iterator[DraftToken]:
        start = max(draft_state.end, len(keys) - MAX_CATCH_UP)
        pending = self._text_slots([*keys[start:], newest], start)
        while pending and draft_state.cache.length < self.model.context_length:
            logits = finish(self._forward(draft_state, pending, rows=1))
            if draft_state.end == len(keys) + 1:  # only draft tokens follow, so a rollback may return here
                draft_state.cache.checkpoint()
            yield (draft_token := _likeliest(logits[0, : self._shared_vocabulary]))
            pending = [(draft_state.end, draft_token.token)]


class DraftHead(Drafter):
    """An EAGLE-3 head or MTP block, which drafts from the target's hidden states (its features).

    Creating one sets the target's `taps`, so that the target outputs the features that the head needs.
    """

    model: SpeculativeHead

    def __init__(self, head: SpeculativeHead, target: Decoder) -> None:
        self.model = head
        self._target_width = target.width
        target.taps = head.taps

    def compile(self, sizes: Sequence[int]) -> None:
        self.model.compile(len(self.model.taps) * self._target_width, sizes)

    def note(self, draft_state: DraftState, keys: list[int], feed: Feed, features: np.ndarray | None) -> None:
        assert features is not None
        features = features.copy()  # the next pass overwrites them
        del draft_state.seen[:-MAX_HEAD_CATCH_UP]
        takes_pictures = self.model.width == self._target_width
        for row, at in enumerate(range(len(keys) - len(features), len(keys))):
            picture = feed.embeddings[row, : self._target_width] if keys[at] < 0 and takes_pictures else None
            position = feed.positions[:, row] if self.model.uses_mrope else np.full(3, at)
            draft_state.seen.append(TargetToken(at, picture, features[row], position))

    def _feed(
        self, draft_state: DraftState, keys: list[int], logit_rows: int
    ) -> tuple[Feed, list[tuple[int, int]]] | None:
        """Return the head's next input and the slots that it fills, or None if there is nothing new.

        Each row pairs one token's features with the embedding of the token after it, as far as that is known.
        """
        rows = [each for each in draft_state.seen if draft_state.end <= each.at + 1 < len(keys)]
        if not rows:
            return None
        slots = [(each.at + 1, keys[each.at + 1]) for each in rows]
        pictures = {each.at: each.picture for each in draft_state.seen}
        embeddings = self.model.embed([max(key, 0) for _, key in slots])
        for row, (at, _) in enumerate(slots):
            if (picture := pictures.get(at)) is not None:
                embeddings[row] = picture
        inputs = np.hstack([embeddings, np.stack([each.features for each in rows])])
        return Feed(draft_state.cache, inputs, np.stack([each.position for each in rows], axis=1), logit_rows), slots

    def catch_up(self, draft_state: DraftState, keys: list[int]) -> Iterator[object]:
        if pending := self._feed(draft_state, keys, logit_rows=0):
            yield from self.model.forward(pending[:1], with_features=True)
            draft_state.slots += pending[1]
        # Only the last token is still needed. Copying its features frees the whole prefill chunk's arrays.
        draft_state.seen = [
            each._replace(picture=None, features=each.features.copy()) for each in draft_state.seen[-1:]
        ]

    def draft_tokens(self, draft_state: DraftState, keys: list[int], newest: int) -> Iterator[DraftToken]:
        if (
            not draft_state.seen
            or draft_state.seen[-1].at + 1 != len(keys)
            or not (pending := self._feed(draft_state, [*keys, newest], 1))
        ):
            return
        feed, slots = pending
        while True:
            logits, features, *_ = finish(self.model.forward([feed], with_features=True))
            assert features is not None
            draft_state.slots += slots
            row, confidence = _likeliest(logits[0])
            yield DraftToken(token := int(self.model.tokens[row]), confidence)
            # To draft further, the head's own features stand in for the target's.
            inputs = np.hstack([self.model.embed([token]), features])
            feed = Feed(draft_state.cache, inputs, feed.positions[:, -1:] + 1)
            slots = [(draft_state.end, NO_TOKEN)]
