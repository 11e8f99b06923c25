"""A tokenized prompt as the decoder takes it: a position for each token, and the spans that media embeddings fill."""

import hashlib
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from qvl.media.pictures import Picture
from qvl.media.sound import Sound
from qvl.media.sources import Medium
from qvl.media.video import Video
from qvl.models.layers.positions import grid_positions, text_positions
from qvl.models.vision.projector import MediaLayout, View
from qvl.outputs.grounding import Canvas
from qvl.outputs.result import PageSize, PictureSize, VideoSize


class Span(NamedTuple):
    """The run of prompt tokens that one view's embeddings fill."""

    start: int
    key: int  # see `Prompt.token_keys`
    view: View
    medium: Medium
    layout: MediaLayout
    number: int  # among the layout's views, from 1

    @property
    def end(self) -> int:
        return self.start + self.view.tokens


@dataclass(frozen=True)
class Prompt:
    """A tokenized prompt with its positions and media, ready for prefill.

    `token_keys` (int64) has one entry for each token: its id, or inside a span a negative hash of the view. Equal keys
    mean equal embeddings, so the prefix cache compares keys.
    """

    token_keys: np.ndarray
    positions: np.ndarray  # [3, tokens]
    spans: list[Span]
    pictures: list[PictureSize]
    boundaries: Sequence[int] = ()  # the token counts at the end of each medium and of each turn
    canvases: Sequence[Canvas] = ()  # the pictures that boxes in the answer may be on
    begun: str = ""  # the text that the answer continues
    warnings: Sequence[str] = ()  # other than those of its media

    def __len__(self) -> int:
        return len(self.token_keys)

    @staticmethod
    def of_tokens(tokens: Sequence[int] | np.ndarray) -> "Prompt":
        """Return a text-only prompt of these token ids."""
        return Prompt(np.array(tokens, np.int64), text_positions(0, len(tokens)), [], [])

    def decoded(self) -> "Prompt":
        """Return a copy with every view's content already decoded, so that the generation loop will not wait for it.

        The copy keeps the content only until its first use. After a preemption it is decoded again.
        """

        def ready(span: Span) -> Span:
            decode = span.view.content
            unused = [decode()]
            return span._replace(view=span.view._replace(content=lambda: unused.pop() if unused else decode()))

        return replace(self, spans=[*map(ready, self.spans)])

    def media(self) -> list[Medium]:
        return [span.medium for span in self.spans if span.number == 1]

    def all_warnings(self) -> list[str]:
        """Return its own warnings and its media's, each once. Call this after prefill, which decodes the frames."""
        of_media = (text for medium in self.media() for text in medium.warnings())
        return [*dict.fromkeys([*self.warnings, *of_media])]

    def prefix(self, length: int) -> "Prompt":
        """Return its first `length` tokens, which must not end inside a medium."""
        spans = [span for span in self.spans if span.end <= length]
        boundaries = [each for each in self.boundaries if each <= length]
        return Prompt(self.token_keys[:length], self.positions[:, :length], spans, [], boundaries)

    def followed_by(self, tokens: Sequence[int]) -> "Prompt":
        """Return a copy with these text tokens appended."""
        positions = np.hstack([self.positions, text_positions(int(self.positions.max()) + 1, len(tokens))])
        return replace(self, token_keys=np.append(self.token_keys, np.array(tokens, np.int64)), positions=positions)


class PlacedMedium(NamedTuple):
    """A medium in a prompt, with its layout and its placeholder token."""

    medium: Medium
    layout: MediaLayout
    placeholder: int  # the token that stands for each of its views


def _size_of(medium: Picture | Video, layout: MediaLayout) -> PictureSize:
    fields = medium.size, layout.size, layout.tokens
    if isinstance(medium, Video):
        return VideoSize(*fields, len(layout.frames))
    return PageSize(*fields, medium.page) if medium.page else PictureSize(*fields)


def lay_out(tokens: list[int], placed: Sequence[PlacedMedium], end_tokens: Container[int], uses_mrope: bool) -> Prompt:
    """Build a prompt from `tokens`, expanding the one placeholder that each view has there into a span.

    With `uses_mrope`, a picture's or video's tokens get grid positions (M-RoPE). Otherwise they count on like text.
    """
    token_keys: list[int] = []
    positions = []
    spans = []
    consumed = 0
    position = 0

    def add(new_keys: list[int], new_positions: np.ndarray | None = None, kept: np.ndarray | None = None) -> None:
        """Append tokens. Of a pruned picture's positions only those `kept` are used, but the next follows them all."""
        nonlocal position
        new_positions = text_positions(position, len(new_keys)) if new_positions is None else new_positions
        position = int(new_positions.max(initial=position - 1)) + 1
        positions.append(new_positions if kept is None else new_positions[:, kept])
        token_keys.extend(new_keys)

    for medium, layout, placeholder in placed:
        times = [view.time for view in layout.views]
        digest = hashlib.sha256(repr((layout.size, layout.frames, times)).encode() + medium.digest)
        for number, view in enumerate(layout.views, 1):
            at = tokens.index(placeholder, consumed)
            add(tokens[consumed:at])
            if number == 1 or view.time is None:  # views with a time share the first view's origin
                origin = position
            digest.update(b"next view" + (b"" if view.kept is None else view.kept.tobytes()))
            key = -1 - (int.from_bytes(digest.digest()[:8]) >> 1)
            spans.append(Span(len(token_keys), key, view, medium, layout, number))
            in_grid = uses_mrope and not isinstance(medium, Sound)
            grid = grid_positions(origin, view.rows, view.columns, view.time or 0) if in_grid else None
            add([key] * view.tokens, grid, view.kept)
            consumed = at + 1
    add(tokens[consumed:])
    sizes = [_size_of(medium, layout) for medium, layout, _ in placed if not isinstance(medium, Sound)]
    boundaries = [span.end for span in spans if span.number == len(span.layout.views)]
    boundaries += [length for length, key in enumerate(token_keys, 1) if key in end_tokens]
    return Prompt(np.array(token_keys, np.int64), np.concatenate(positions, axis=1), spans, sizes, boundaries)
