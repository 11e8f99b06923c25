"""Packs short scoring requests together, so that a list to embed or rerank shares its forward passes.

What is packed depends on the list and the model alone, and not on timing or other callers. So the same list
gives the same rows.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np

from qvl.engine.memory import PREFILL_TOKENS
from qvl.engine.request import ScoringRequest
from qvl.inputs.prompt import Prompt

MAX_PACKED = 16
MAX_PACK_BYTES = 1 << 29  # each text has a block of the KV cache, and in a hybrid model a recurrent state


def _joined(requests: Sequence[ScoringRequest]) -> ScoringRequest:
    if len(requests) == 1:
        return requests[0]
    prompts = [each.prompt for each in requests]
    keys = np.concatenate([each.token_keys for each in prompts])
    positions = np.hstack([each.positions for each in prompts])
    whole = Prompt(keys, positions, [], [], warnings=[text for each in prompts for text in each.warnings])
    return replace(requests[0], prompt=whole, ends=[*accumulate(map(len, prompts))])


def packed(requests: Iterable[ScoringRequest], sequence_bytes: int) -> Iterator[ScoringRequest]:
    """Yield requests with the same rows in the same order. All that are given ask for one row, of the same kind."""
    most = min(MAX_PACKED, MAX_PACK_BYTES // sequence_bytes)
    pack: list[ScoringRequest] = []
    for request in requests:
        tokens = sum(len(each.prompt) for each in (*pack, request))
        if pack and (len(pack) >= most or tokens > PREFILL_TOKENS or pack[0].prompt.spans or request.prompt.spans):
            yield _joined(pack)
            pack = []
        pack.append(request)
    if pack:
        yield _joined(pack)
