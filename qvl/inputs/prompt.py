"""A prompt as the decoder meets it: a position for every token, and the places where the embeddings of media go."""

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
    """The tokens that one view fills."""

    start: int
    key: int  # see `Prompt.keys`
    view: View
    medium: Medium
    layout: MediaLayout
    number: int  # among the reading's views, from 1

    @property
    def end(self) -> int:
        return self.start + self.view.rows * self.view.columns


@dataclass(frozen=True)
class Prompt:
    keys: np.ndarray  # int64: a token's id, or in a span a negative hash of the view. Equal keys mean equal embeddings.
    positions: np.ndarray  # [3, tokens]
    spans: list[Span]
    pictures: list[PictureSize]
    boundaries: Sequence[int] = ()  # how many tokens there are up to the end of each medium and of each turn
    canvases: Sequence[Canvas] = ()  # the pictures that boxes in the answer may be on
    begun: str = ""  # the text that the answer continues

    def __len__(self) -> int:
        return len(self.keys)

    @staticmethod
    def of_tokens(tokens: Sequence[int] | np.ndarray) -> "Prompt":
        return Prompt(np.array(tokens, np.int64), text_positions(0, len(tokens)), [], [])

    def decoded(self) -> "Prompt":
        """With every view's content ready, so that the generation loop will not wait for it."""

        def ready(span: Span) -> Span:
            content = span.view.content()
            return span._replace(view=span.view._replace(content=lambda: content))

        return replace(self, spans=[*map(ready, self.spans)])

    def followed_by(self, tokens: Sequence[int]) -> "Prompt":
        positions = np.hstack([self.positions, text_positions(int(self.positions.max()) + 1, len(tokens))])
        return replace(self, keys=np.append(self.keys, np.array(tokens, np.int64)), positions=positions)


class PlacedMedium(NamedTuple):
    medium: Medium
    layout: MediaLayout
    placeholder: int  # the token that stands for each of its views


def _size_of(medium: Picture | Video, layout: MediaLayout) -> PictureSize:
    facts = medium.size, layout.size, layout.tokens
    if isinstance(medium, Video):
        return VideoSize(*facts, len(layout.frames))
    return PageSize(*facts, medium.page) if medium.page else PictureSize(*facts)


def lay_out(tokens: list[int], placed: Sequence[PlacedMedium], end_tokens: Container[int], in_grids: bool) -> Prompt:
    """`tokens` has a placeholder for each view. Unless they lie `in_grids`, a view's tokens count on like text."""
    keys: list[int] = []
    positions = []
    spans = []
    taken = 0
    position = 0

    def add(new_keys: list[int], new_positions: np.ndarray | None = None) -> None:
        nonlocal position
        positions.append(text_positions(position, len(new_keys)) if new_positions is None else new_positions)
        position = int(positions[-1].max(initial=position - 1)) + 1
        keys.extend(new_keys)

    for medium, layout, placeholder in placed:
        times = [view.time for view in layout.views]
        digest = hashlib.sha256(repr((layout.size, layout.frames, times)).encode() + medium.digest)
        for number, view in enumerate(layout.views, 1):
            at = tokens.index(placeholder, taken)
            add(tokens[taken:at])
            if number == 1 or view.time is None:
                origin = position
            digest.update(b"next view")
            key = -1 - (int.from_bytes(digest.digest()[:8]) >> 1)
            spans.append(Span(len(keys), key, view, medium, layout, number))
            in_grid = in_grids and not isinstance(medium, Sound)
            grid = grid_positions(origin, view.rows, view.columns, view.time or 0) if in_grid else None
            add([key] * (view.rows * view.columns), grid)
            taken = at + 1
    add(tokens[taken:])
    sizes = [_size_of(each, read) for each, read, _ in placed if not isinstance(each, Sound)]
    boundaries = [span.end for span in spans if span.number == len(span.layout.views)]
    boundaries += [length for length, key in enumerate(keys, 1) if key in end_tokens]
    return Prompt(np.array(keys, np.int64), np.concatenate(positions, axis=1), spans, sizes, boundaries)
