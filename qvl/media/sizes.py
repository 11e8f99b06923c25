"""The families' rules for the (width, height) that a picture is resized to before the vision tower.

The arithmetic is that of transformers, including its rounding.
"""

import math
from typing import TypeAlias

Size: TypeAlias = tuple[int, int]


def fit_to_grid(size: Size, cell: int, min_cells: float, max_cells: float) -> Size:
    """Return the size by Qwen's rule (`smart_resize`): the nearest whole number of cells of `cell` pixels a side.

    The picture is scaled up or down if the count of cells is out of bounds.
    """
    area = size[0] * size[1]
    columns, rows = (round(side / cell) for side in size)
    if columns * rows < min_cells:
        growth = math.sqrt(min_cells * cell * cell / area)
        columns, rows = (math.ceil(side * growth / cell) for side in size)
    if columns * rows > max_cells:
        shrinkage = math.sqrt(area / (max_cells * cell * cell))
        # A thin strip stays one cell wide, so its length needs its own cap. transformers exceeds the maximum there.
        columns, rows = (max(1, min(math.floor(side / shrinkage / cell), int(max_cells))) for side in size)
    return columns * cell, rows * cell


def fit_to_tiles(size: Size, longest_side: int, tile: int) -> tuple[Size, Size]:
    """Return the two sizes that Idefics3 (SmolVLM) resizes to, one after the other.

    First the longer side becomes `longest_side`. Then both sides are stretched to whole tiles.
    """

    def with_longer_side(size: Size, length: int, multiple: int) -> Size:
        aspect = size[0] / size[1]
        shorter = int(length / aspect if aspect >= 1 else length * aspect)
        shorter = max(1, math.ceil(shorter / multiple) * multiple)
        return (length, shorter) if aspect >= 1 else (shorter, length)

    scaled = with_longer_side(size, longest_side, 2)
    width, height = with_longer_side(scaled, math.ceil(longest_side / tile) * tile, tile)
    return scaled, (max(width, tile), max(height, tile))


def closest_grid(size: Size, tile: int, min_tiles: int, max_tiles: int) -> Size:
    """Return the (columns, rows) of tiles by InternVL's rule: the grid whose aspect ratio is nearest the picture's.

    A tie goes to the largest grid of which the picture's area fills more than half.
    """
    grids = [(x, y) for x in range(1, max_tiles + 1) for y in range(1, max_tiles // x + 1) if x * y >= min_tiles]
    best = (1, 1)
    min_gap = math.inf
    for grid in sorted(grids, key=math.prod):
        gap = abs(size[0] / size[1] - grid[0] / grid[1])
        if gap < min_gap or (gap == min_gap and 2 * math.prod(size) > math.prod(grid) * tile**2):
            best = grid
            min_gap = gap
    return best
