"""Packs short scoring requests together, so that a list to embed or rerank shares its forward passes.

What is packed depends on the list and the model alone, and not on timing or other callers.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np

from qvl.engine.memory import PREFILL_TOKENS
from qvl.engine.request import ScoringRequest

MAX_PACKED = 16
MAX_PACK_BYTES = 1 << 29  # each text has a block of the KV cache, and in a hybrid model a recurrent state


def _joined(requests: Sequence[ScoringRequest]) -> ScoringRequest:
    if len(requests) == 1:
        return requests[0]
    first, *others = requests
    start = first.prefix_length
    keys = [first.prompt.token_keys, *(each.prompt.token_keys[start:] for each in others)]
    positions = np.hstack([first.prompt.positions, *(each.prompt.positions[:, start:] for each in others)])
    warnings = [text for each in requests for text in each.prompt.warnings]
    whole = replace(first.prompt, token_keys=np.concatenate(keys), positions=positions, warnings=warnings)
    return replace(first, prompt=whole, ends=[*accumulate(map(len, keys))])


def _fit_together(requests: Sequence[ScoringRequest]) -> bool:
    """Return whether the requests have the same prefix, and after it only texts that fit in one forward pass."""
    start = requests[0].prefix_length
    return (
        all(each.cached_prefix is requests[0].cached_prefix for each in requests)
        and not any(span.end > start for each in requests for span in each.prompt.spans)
        and sum(len(each.prompt) - start for each in requests) <= PREFILL_TOKENS
    )


def packed(requests: Iterable[ScoringRequest], sequence_bytes: int) -> Iterator[ScoringRequest]:
    """Yield requests with the same rows in the same order. All that are given ask for one row, of the same kind."""
    most = min(MAX_PACKED, MAX_PACK_BYTES // sequence_bytes)
    pack: list[ScoringRequest] = []
    for request in requests:
        if pack and (len(pack) >= most or not _fit_together([*pack, request])):
            yield _joined(pack)
            pack = []
        pack.append(request)
    if pack:
        yield _joined(pack)
