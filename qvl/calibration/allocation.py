"""Chooses a type for each tensor, so that the summed cost is least within a budget of bytes."""

import heapq
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from qvl.convert.mixes import Type


class Option(NamedTuple):
    """One way to store a tensor."""

    size: int
    cost: float
    kind: Type


def allocate(options: Mapping[str, Sequence[Option]], budget: int) -> dict[str, Type]:
    """Start from each tensor's smallest option, and keep taking the step that saves the most for its bytes and fits."""
    chosen = {name: min(each) for name, each in options.items()}
    left = budget - sum(option.size for option in chosen.values())
    steps: list[tuple[float, str, Option, Option]] = []

    def offer_steps(name: str) -> None:
        old = chosen[name]
        for new in options[name]:
            if new.size > old.size and new.cost < old.cost:
                heapq.heappush(steps, ((new.cost - old.cost) / (new.size - old.size), name, old, new))

    for name in options:
        offer_steps(name)
    while steps:
        _, name, old, new = heapq.heappop(steps)
        if old is chosen[name] and new.size - old.size <= left:
            left -= new.size - old.size
            chosen[name] = new
            offer_steps(name)
    return {name: option.kind for name, option in chosen.items()}
