"""Drafters that are models: a small decoder that reads the text, or a head that reads the target's features."""

from collections.abc import Iterator, Sequence

import numpy as np

from qvl.engine.memory import PREFILL_TOKENS
from qvl.engine.speculative.estimates import Guess
from qvl.engine.speculative.state import NO_TOKEN, Seen, Trail
from qvl.models.decoder import Decoder
from qvl.models.draft_heads import Head
from qvl.models.layers.positions import text_positions
from qvl.models.passes import CausalTransformer, Feed

# Tokens that are read after a pause. Reading them all would cost what the pause had saved.
MOST_BEHIND, MOST_BEHIND_FOR_A_HEAD = 8, 32
_NEGLIGIBLE = 6.0  # below the highest logit


def _likeliest(logits: np.ndarray) -> Guess:
    best = int(logits.argmax())
    rivals = logits[logits > logits[best] - _NEGLIGIBLE]
    return Guess(
        best, 1 / float(np.exp(rivals - logits[best]).sum()) if np.isfinite(logits[best]) and len(rivals) else 0.0
    )


class Drafter:
    model: CausalTransformer

    def new_trail(self) -> Trail:
        return Trail(self.model.new_cache())

    def compile(self) -> None:
        raise NotImplementedError

    def note(self, trail: Trail, keys: list[int], feed: Feed, features: np.ndarray | None) -> None:
        """The target has read this feed, which is the end of `keys`."""

    def catch_up(self, trail: Trail, keys: list[int]) -> Iterator[object]:
        """Steps that read all of a prompt that the trail lacks."""
        raise NotImplementedError

    def guesses(self, trail: Trail, keys: list[int], newest: int) -> Iterator[Guess]:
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

    def _read(self, trail: Trail, slots: list[tuple[int, int]], logits: np.ndarray) -> Iterator[object]:
        embeddings = self.model.embed(np.array([key for _, key in slots]))
        yield from self.model.forward(
            [Feed(trail.cache, embeddings, text_positions(trail.cache.length, len(slots)), len(logits))], logits
        )
        trail.slots += slots

    def catch_up(self, trail: Trail, keys: list[int]) -> Iterator[object]:
        unread = self._text(keys[trail.end :], trail.end)[: max(0, self.model.context_length - trail.cache.length)]
        no_logits = np.empty((0, self.model.vocabulary), np.float32)
        for start in range(0, len(unread), PREFILL_TOKENS):
            yield from self._read(trail, unread[start : start + PREFILL_TOKENS], no_logits)

    def guesses(self, trail: Trail, keys: list[int], newest: int) -> Iterator[Guess]:
        start, logits = max(trail.end, len(keys) - MOST_BEHIND), np.empty((1, self.model.vocabulary), np.float32)
        unread = self._text([*keys[start:], newest], start)
        while unread and trail.cache.length < self.model.context_length:
            for _ in self._read(trail, unread, logits):
                pass
            if trail.end == len(keys) + 1:
                trail.cache.checkpoint()
            yield (guess := _likeliest(logits[0, : self._shared]))
            unread = [(trail.end, guess.token)]


class DraftHead(Drafter):
    """It makes the target keep the features that it reads."""

    model: Head

    def __init__(self, head: Head, target: Decoder) -> None:
        self.model, self._target_width = head, target.width
        target.taps = head.taps

    def compile(self) -> None:
        self.model.compile(len(self.model.taps) * self._target_width)

    def note(self, trail: Trail, keys: list[int], feed: Feed, features: np.ndarray | None) -> None:
        assert features is not None
        features = features.copy()  # not a view of the whole batch's
        del trail.seen[:-MOST_BEHIND_FOR_A_HEAD]
        takes_pictures = self.model.width == self._target_width
        for row, at in enumerate(range(len(keys) - len(features), len(keys))):
            picture = feed.embeddings[row, : self._target_width] if keys[at] < 0 and takes_pictures else None
            trail.seen.append(
                Seen(at, picture, features[row], feed.positions[:, row] if self.model.in_grids else np.full(3, at))
            )

    def _feed(self, trail: Trail, keys: list[int], wanted: int) -> tuple[Feed, list[tuple[int, int]]] | None:
        """Each token's features with the token after it, as far as that is known."""
        rows = [each for each in trail.seen if trail.end <= each.at + 1 < len(keys)]
        if not rows:
            return None
        slots = [(each.at + 1, keys[each.at + 1]) for each in rows]
        pictures = {each.at: each.picture for each in trail.seen}
        embeddings = self.model.embed(np.array([max(key, 0) for _, key in slots]))
        for row, (at, _) in enumerate(slots):
            if (picture := pictures.get(at)) is not None:
                embeddings[row] = picture
        inputs = np.hstack([embeddings, np.stack([each.features for each in rows])])
        return Feed(trail.cache, inputs, np.stack([each.position for each in rows], axis=1), wanted), slots

    def _outputs(self, rows: int) -> tuple[np.ndarray, np.ndarray]:
        return np.empty((rows, len(self.model.tokens)), np.float32), np.empty((rows, self.model.width), np.float32)

    def catch_up(self, trail: Trail, keys: list[int]) -> Iterator[object]:
        if pending := self._feed(trail, keys, wanted=0):
            yield from self.model.forward(pending[:1], *self._outputs(0))
            trail.slots += pending[1]
        # A copy, which lets go of the whole chunk's arrays.
        trail.seen = [each._replace(picture=None, features=each.features.copy()) for each in trail.seen[-1:]]

    def guesses(self, trail: Trail, keys: list[int], newest: int) -> Iterator[Guess]:
        if (
            not trail.seen
            or trail.seen[-1].at + 1 != len(keys)
            or not (pending := self._feed(trail, [*keys, newest], 1))
        ):
            return
        (feed, slots), (logits, features) = pending, self._outputs(1)
        while True:
            for _ in self.model.forward([feed], logits, features):
                pass
            trail.slots += slots
            row, confidence = _likeliest(logits[0])
            yield Guess(token := int(self.model.tokens[row]), confidence)
            inputs = np.hstack([self.model.embed(np.array([token])), features])
            feed, slots = Feed(trail.cache, inputs, feed.positions[:, -1:] + 1), [(trail.end, NO_TOKEN)]
