"""The (width, height) at which a picture is read. The arithmetic is transformers', roundings included."""

import math
from typing import TypeAlias

Size: TypeAlias = tuple[int, int]


def fit_to_grid(size: Size, cell: int, min_cells: float, max_cells: float) -> Size:
    """Qwen's rule: the nearest whole number of cells, scaled if their count is out of bounds."""
    area = size[0] * size[1]
    columns, rows = (round(side / cell) for side in size)
    if columns * rows < min_cells:
        growth = math.sqrt(min_cells * cell * cell / area)
        columns, rows = (math.ceil(side * growth / cell) for side in size)
    if columns * rows > max_cells:
        shrinkage = math.sqrt(area / (max_cells * cell * cell))
        # A thin strip keeps one cell across, so its length must be capped by itself; transformers overshoots there.
        columns, rows = (max(1, min(math.floor(side / shrinkage / cell), int(max_cells))) for side in size)
    return columns * cell, rows * cell


def fit_to_tiles(size: Size, longest_side: int, tile: int) -> tuple[Size, Size]:
    """Idefics3's rule, in two steps: the longer side becomes `longest_side`, then both are stretched to whole tiles."""

    def with_longer_side(size: Size, length: int, multiple: int) -> Size:
        aspect = size[0] / size[1]
        shorter = int(length / aspect if aspect >= 1 else length * aspect)
        shorter = max(1, math.ceil(shorter / multiple) * multiple)
        return (length, shorter) if aspect >= 1 else (shorter, length)

    scaled = with_longer_side(size, longest_side, 2)
    width, height = with_longer_side(scaled, math.ceil(longest_side / tile) * tile, tile)
    return scaled, (max(width, tile), max(height, tile))


def closest_grid(size: Size, tile: int, min_tiles: int, max_tiles: int) -> Size:
    """InternVL's rule: the columns and rows nearest in shape. Of equals, the largest that the picture half fills."""
    grids = [(x, y) for x in range(1, max_tiles + 1) for y in range(1, max_tiles // x + 1) if x * y >= min_tiles]
    best = (1, 1)
    min_gap = math.inf
    for grid in sorted(grids, key=math.prod):
        gap = abs(size[0] / size[1] - grid[0] / grid[1])
        if gap < min_gap or (gap == min_gap and 2 * math.prod(size) > math.prod(grid) * tile**2):
            best = grid
            min_gap = gap
    return best
