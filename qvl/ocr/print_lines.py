"""The lines of print on a page, found in its ink, and the number of words in each. Lengths are the ink's pixels."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from qvl.media.boxes import Box, around, centres, heights, widths

NEIGHBOURS = 8  # the nearest letters, among which those beside a letter are sought
MAX_GAP = 1.3  # between two letters of a line, in heights of the taller
MIN_LETTERS = 3
SPACE = 0.34, 0.6  # the gap that parts two words lies between these, in heights of a letter


@dataclass(frozen=True, eq=False)
class PrintLine:
    """Letters that stand side by side."""

    box: Box
    letters: np.ndarray  # their boxes
    height: float  # of its median letter

    @cached_property
    def is_print(self) -> bool:
        """Whether the letters stand on a baseline, as specks and the grain of a photograph do not."""
        if len(self.letters) < MIN_LETTERS or self.box[2] - self.box[0] < 1.5 * self.height:
            return False
        steps = np.abs(np.diff(self.letters[np.argsort(self.letters[:, 0])][:, 1::2], axis=0)).min(1)  # of top or foot
        return bool(np.mean(steps <= 0.15 * self.height) >= 0.6)

    def count_words(self, mask: np.ndarray) -> int:
        left, top, right, bottom = map(int, self.box)
        gaps = np.diff(np.flatnonzero(mask[top:bottom, left:right].any(0))) - 1
        gaps = gaps[gaps > 0]
        # Typewriter faces have wide gaps between their letters.
        least = max(SPACE[0] * self.height, 2 * np.median(gaps) + 0.5) if gaps.size else 0
        if not (wide := gaps[gaps >= least]).size:
            return 1
        halfway = (np.median(gaps) + np.median(wide)) / 2
        return 1 + int((wide >= min(halfway, SPACE[1] * self.height)).sum())


def groups_of(count: int, first: np.ndarray, second: np.ndarray) -> list[np.ndarray]:
    """Return the groups into which these pairs join the numbers below `count`, each in rising order."""
    _, labels = connected_components(coo_array((np.ones(len(first), bool), (first, second)), (count, count)))
    order = np.argsort(labels, kind="stable")
    return np.split(order, 1 + np.flatnonzero(np.diff(labels[order]))) if count else []


def lines_of(letters: np.ndarray) -> list[PrintLine]:
    """Join letters that stand side by side. Each letter is in one line, which may have no other."""
    if not len(letters):
        return []
    points = centres(letters) * (1, 2.5)  # so that the lines above and below are far away
    _, nearest = KDTree(points).query(points, [*range(1, min(NEIGHBOURS, len(letters)) + 1)])
    first, second = np.repeat(np.arange(len(letters)), nearest.shape[1]), nearest.ravel()
    shared = np.hstack(
        [np.maximum(letters[first, :2], letters[second, :2]), np.minimum(letters[first, 2:], letters[second, 2:])]
    )
    shorter, taller = np.sort([heights(letters[first]), heights(letters[second])], axis=0)
    beside = (heights(shared) >= 0.55 * shorter) & (taller <= 2.3 * shorter) & (-widths(shared) <= MAX_GAP * taller)
    members = (letters[each] for each in groups_of(len(letters), first[beside], second[beside]))
    return [PrintLine(around(each.tolist()), each, float(np.sort(heights(each))[len(each) // 2])) for each in members]
