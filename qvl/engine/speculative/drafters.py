"""Drafters that are models: a small decoder that reads the text, or a head that reads the target's features."""

from collections.abc import Iterator, Sequence

import numpy as np

from qvl.engine.memory import PREFILL_TOKENS
from qvl.engine.speculative.estimates import DraftToken
from qvl.engine.speculative.state import NO_TOKEN, DraftState, TargetToken
from qvl.models.decoder import Decoder
from qvl.models.draft_heads import SpeculativeHead
from qvl.models.layers.positions import text_positions
from qvl.models.passes import CausalTransformer, Feed

# Tokens that are read after a pause. Reading them all would cost what the pause had saved.
MAX_BEHIND = 8
MAX_BEHIND_FOR_A_HEAD = 32
_NEGLIGIBLE = 6.0  # below the highest logit


def _likeliest(logits: np.ndarray) -> DraftToken:
    best = int(logits.argmax())
    rivals = logits[logits > logits[best] - _NEGLIGIBLE]
    return DraftToken(
        best, 1 / float(np.exp(rivals - logits[best]).sum()) if np.isfinite(logits[best]) and len(rivals) else 0.0
    )


class Drafter:
    model: CausalTransformer

    def new_draft_state(self) -> DraftState:
        return DraftState(self.model.new_cache())

    def compile(self) -> None:
        raise NotImplementedError

    def note(self, draft_state: DraftState, keys: list[int], feed: Feed, features: np.ndarray | None) -> None:
        """The target has read this feed, which is the end of `keys`."""

    def catch_up(self, draft_state: DraftState, keys: list[int]) -> Iterator[object]:
        """Steps that read all of a prompt that the trail lacks."""
        raise NotImplementedError

    def draft_tokens(self, draft_state: DraftState, keys: list[int], newest: int) -> Iterator[DraftToken]:
        """For what follows `newest`, the token that the target will read next. Each costs a forward call."""
        raise NotImplementedError


class DraftModel(Drafter):
    """A small language model with the same vocabulary. It reads the text, and passes over pictures."""

    model: Decoder

    def __init__(self, decoder: Decoder, target_vocabulary: int) -> None:
        self.model = decoder
        self._shared = min(decoder.vocabulary, target_vocabulary)

    def compile(self) -> None:
        self.model.compile()

    def _text(self, keys: Sequence[int], start: int) -> list[tuple[int, int]]:
        return [(at, key) for at, key in enumerate(keys, start) if 0 <= key < self._shared]

    def _read(self, draft_state: DraftState, slots: list[tuple[int, int]], logits: np.ndarray) -> Iterator[object]:
        embeddings = self.model.embed(np.array([key for _, key in slots]))
        yield from self.model.forward(
            [Feed(draft_state.cache, embeddings, text_positions(draft_state.cache.length, len(slots)), len(logits))],
            logits,
        )
        draft_state.slots += slots

    def catch_up(self, draft_state: DraftState, keys: list[int]) -> Iterator[object]:
        unread = self._text(keys[draft_state.end :], draft_state.end)[
            : max(0, self.model.context_length - draft_state.cache.length)
        ]
        no_logits = np.empty((0, self.model.vocabulary), np.float32)
        for start in range(0, len(unread), PREFILL_TOKENS):
            yield from self._read(draft_state, unread[start : start + PREFILL_TOKENS], no_logits)

    def draft_tokens(self, draft_state: DraftState, keys: list[int], newest: int) -> Iterator[DraftToken]:
        start = max(draft_state.end, len(keys) - MAX_BEHIND)
        logits = np.empty((1, self.model.vocabulary), np.float32)
        unread = self._text([*keys[start:], newest], start)
        while unread and draft_state.cache.length < self.model.context_length:
            for _ in self._read(draft_state, unread, logits):
                pass
            if draft_state.end == len(keys) + 1:
                draft_state.cache.checkpoint()
            yield (draft_token := _likeliest(logits[0, : self._shared]))
            unread = [(draft_state.end, draft_token.token)]


class DraftHead(Drafter):
    """It makes the target keep the features that it reads."""

    model: SpeculativeHead

    def __init__(self, head: SpeculativeHead, target: Decoder) -> None:
        self.model = head
        self._target_width = target.width
        target.taps = head.taps

    def compile(self) -> None:
        self.model.compile(len(self.model.taps) * self._target_width)

    def note(self, draft_state: DraftState, keys: list[int], feed: Feed, features: np.ndarray | None) -> None:
        assert features is not None
        features = features.copy()  # not a view of the whole batch's
        del draft_state.seen[:-MAX_BEHIND_FOR_A_HEAD]
        takes_pictures = self.model.width == self._target_width
        for row, at in enumerate(range(len(keys) - len(features), len(keys))):
            picture = feed.embeddings[row, : self._target_width] if keys[at] < 0 and takes_pictures else None
            draft_state.seen.append(
                TargetToken(
                    at, picture, features[row], feed.positions[:, row] if self.model.in_grids else np.full(3, at)
                )
            )

    def _feed(
        self, draft_state: DraftState, keys: list[int], logit_rows: int
    ) -> tuple[Feed, list[tuple[int, int]]] | None:
        """Each token's features with the token after it, as far as that is known."""
        rows = [each for each in draft_state.seen if draft_state.end <= each.at + 1 < len(keys)]
        if not rows:
            return None
        slots = [(each.at + 1, keys[each.at + 1]) for each in rows]
        pictures = {each.at: each.picture for each in draft_state.seen}
        embeddings = self.model.embed(np.array([max(key, 0) for _, key in slots]))
        for row, (at, _) in enumerate(slots):
            if (picture := pictures.get(at)) is not None:
                embeddings[row] = picture
        inputs = np.hstack([embeddings, np.stack([each.features for each in rows])])
        return Feed(draft_state.cache, inputs, np.stack([each.position for each in rows], axis=1), logit_rows), slots

    def _outputs(self, rows: int) -> tuple[np.ndarray, np.ndarray]:
        return np.empty((rows, len(self.model.tokens)), np.float32), np.empty((rows, self.model.width), np.float32)

    def catch_up(self, draft_state: DraftState, keys: list[int]) -> Iterator[object]:
        if pending := self._feed(draft_state, keys, logit_rows=0):
            yield from self.model.forward(pending[:1], *self._outputs(0))
            draft_state.slots += pending[1]
        # A copy, which lets go of the whole chunk's arrays.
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
        (feed, slots) = pending
        (logits, features) = self._outputs(1)
        while True:
            for _ in self.model.forward([feed], logits, features):
                pass
            draft_state.slots += slots
            row, confidence = _likeliest(logits[0])
            yield DraftToken(token := int(self.model.tokens[row]), confidence)
            inputs = np.hstack([self.model.embed(np.array([token])), features])
            feed = Feed(draft_state.cache, inputs, feed.positions[:, -1:] + 1)
            slots = [(draft_state.end, NO_TOKEN)]
