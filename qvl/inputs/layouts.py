"""Chooses the size at which each medium of a prompt is read."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import chain

from qvl.media.pdf import PIXELS_PER_POINT
from qvl.media.pictures import Picture
from qvl.media.sizes import Size
from qvl.media.sound import Sound
from qvl.media.sources import Medium
from qvl.media.video import Video
from qvl.models.vision.projector import MediaLayout, Projector
from qvl.options.budget import TokenBudget
from qvl.system.notices import logged

SCAN_CONTEXT_SHARE = 0.75  # scans get more than 144 DPI only if that leaves the rest of the context for the answer
# A long picture or a page above A3 gets a warning if it is shrunk to less than `LEGIBLE_SCALE`, which is 72 DPI.
LEGIBLE_SCALE = 0.5
LONG_ASPECT = 3
A3_PIXELS = 842 * 1191 * PIXELS_PER_POINT**2
_SCANS_DO_NOT_FIT = (
    "scanned pages are read at 144 dpi, below their own resolution, to fit in the context; give fewer pages, or raise "
    "--ctx-size"
)


def legibility_warnings(medium: Medium, read_at: Size) -> list[str]:
    """Return the warning for a picture or page that is too long or too large to be read whole at this size."""
    if not isinstance(medium, Picture):
        return []
    scan_size = medium.scan_size()  # a scan counts as a picture: programs give it any size of page
    scale = min(read / own for read, own in zip(read_at, min(medium.size, scan_size or medium.size), strict=True))
    is_long = max(medium.size) > LONG_ASPECT * min(medium.size)
    is_large_pdf_page = medium.points and not scan_size and math.prod(medium.size) > 1.1 * A3_PIXELS
    if scale >= LEGIBLE_SCALE or not (is_long or is_large_pdf_page):
        return []
    return [
        f"{medium.name} is very {'long' if is_long else 'large'}, and is read at {scale:.0%} of its size, so small "
        "print may be lost; cut it into pieces, or raise --image-max-tokens"
    ]


@dataclass(frozen=True)
class MediaPlanner:
    """Lays media out with a projector, within their token budgets and the context."""

    projector: Projector
    context_size: int
    prune_tolerance: int | None  # for patch pruning; None is off

    def plan(
        self, media: Sequence[Medium], budgets: Sequence[TokenBudget], count_text: Callable[[], int]
    ) -> tuple[list[MediaLayout], list[str]]:
        """Return each medium's layout, and warnings of detail that is lost.

        `count_text` tokenizes the rest of the prompt, and is called only if a scan could be read at more detail.
        """
        layouts = [*map(self._layout, media, budgets)]
        warnings = []
        if sum(each.tokens for each in layouts) <= self.context_size:  # or it is not worth looking into any page
            sharper = [*map(self._at_scan_resolution, media, budgets, layouts)]
            if any(one is not other for one, other in zip(sharper, layouts, strict=True)):
                if count_text() + sum(each.tokens for each in sharper) <= SCAN_CONTEXT_SHARE * self.context_size:
                    layouts = sharper
                else:
                    warnings.append(_SCANS_DO_NOT_FIT)
            warnings += chain(*map(legibility_warnings, media, (each.size for each in layouts)))
        return self._pruned(media, layouts), logged(*warnings)

    def _layout(self, medium: Medium, budget: TokenBudget) -> MediaLayout:
        if isinstance(medium, Sound):
            return self.projector.layout_audio(medium)
        if isinstance(medium, Video):
            return self.projector.layout_video(medium, budget)
        return self.projector.layout_image(medium, budget)

    def _at_scan_resolution(self, medium: Medium, budget: TokenBudget, layout: MediaLayout) -> MediaLayout:
        """Return the layout that a PDF page's scan would have as a picture, if that has more tokens than `layout`."""
        if isinstance(medium, Picture) and not layout.shrunk and (size := medium.scan_size()):
            if size[0] < 1.02 * medium.size[0]:  # scanners' 144 DPI, give or take their rounding
                return layout
            sharper = self.projector.layout_image(replace(medium, size=size), budget)
            if sharper.tokens > layout.tokens:
                return replace(sharper, shrunk=False)  # it is larger than the page's own `size`
        return layout

    def _pruned(self, media: Sequence[Medium], layouts: list[MediaLayout]) -> list[MediaLayout]:
        """Apply any patch pruning to the pictures. Once the context is full, the rest are not worth decoding."""
        if self.prune_tolerance is None:
            return layouts
        pruned = []
        tokens = 0
        for medium, layout in zip(media, layouts, strict=True):
            if isinstance(medium, Picture) and tokens <= self.context_size:
                layout = self.projector.pruned(medium, layout, self.prune_tolerance)
            pruned.append(layout)
            tokens += layout.tokens
        return pruned
