"""The few samples that probes run on. Each probe runs them through the rest of the network, so they must be short."""

from collections.abc import Sequence

import numpy as np

from qvl.calibration.samples import Sample, Size
from qvl.models.vision.projector import Projector
from qvl.models.vision.tiles import TiledProjector

TEXTS = 4  # a sample with pictures counts as two
TOKENS = 192  # the most that are scored of a text, and half of those of an answer about pictures
VIEWS = 3
PATCHES = 32  # on a side of each view
_UNSCORED = 16  # at the start of a text, where every model is unsure


def chosen(sizes: Sequence[Size], numbers: Sequence[int]) -> list[int]:
    """Return those of the samples' `numbers` to hold out, with both pictures and text if there are both."""
    texts = [number for number in numbers if not sizes[number].picture_tokens]
    pictures = [number for number in numbers if sizes[number].picture_tokens][: TEXTS // (4 if texts else 2)]
    return [*pictures, *texts[: TEXTS - 2 * len(pictures)]]


def shortened(sample: Sample) -> Sample:
    has_pictures = (sample.tokens < 0).any()
    first = sample.first_scored if has_pictures else min(sample.first_scored, _UNSCORED)
    end = first + TOKENS * (2 if has_pictures else 1)
    return Sample(sample.embeddings[:end], sample.tokens[:end], sample.positions[:, :end], first, ())


def chosen_views(views: Sequence[np.ndarray], projector: Projector) -> list[np.ndarray]:
    """Return a few tiles, or the middles of a few pictures, from the half that has more on them."""

    def middle(view: np.ndarray) -> np.ndarray:
        side = PATCHES * projector.tower.patch
        top, left = (max(0, (length - side) // 2) for length in view.shape[:2])
        return view[top : top + side, left : left + side]

    views = views if isinstance(projector, TiledProjector) else [*map(middle, views)]
    busy = sorted(views, key=lambda view: -view[::8, ::8].std())[: max(VIEWS, len(views) // 2)]
    return busy[:: max(1, len(busy) // VIEWS)][:VIEWS]
