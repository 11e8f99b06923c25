"""llama.cpp's forward pass of an EAGLE-3 head or an MTP block, fed by hand as its own speculation feeds it."""

import ctypes
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import llama_cpp as lc
import numpy as np

from tools.llama_peer import LlamaCpp, check

_FLOATS = ctypes.POINTER(ctypes.c_float)


class LlamaHead(LlamaCpp):
    def __init__(self, model: Path, mtp: bool = False) -> None:
        super().__init__(model, flash=False, mtp=mtp)
        self._mtp = mtp
        self._width = lc.llama_model_n_embd(self._model)
        self._head = self._context
        if mtp:
            options = lc.llama_context_default_params()
            options.n_ctx = 512
            options.ctx_type = lc.LLAMA_CONTEXT_TYPE_MTP
            options.ctx_other = self._context
            self._head = lc.llama_init_from_model(self._model, options)
            check(not self._head)
        for context in (self._context, self._head):
            lc.llama_set_embeddings_nextn(context, True, False)

    def __exit__(self, *given: object) -> None:
        if self._head != self._context:
            lc.llama_free(self._head)
        super().__exit__(*given)

    def _rows(self, context: Any, count: int) -> np.ndarray:
        return np.ctypeslib.as_array(lc.llama_get_embeddings_nextn(context), (count, self._width)).copy()

    def _process(self, kind: int, tokens: Sequence[int] | None, features: np.ndarray, first: int) -> np.ndarray:
        batch = lc.llama_batch_ext_init(self._head)
        features = np.ascontiguousarray(features, np.float32)
        for at, row in enumerate(features):
            embedding = lc.llama_embd(row.ctypes.data_as(_FLOATS), 1, len(row))
            if tokens is None:
                check(lc.llama_batch_ext_add_embd(batch, 0, embedding) < 0)
            else:
                check(lc.llama_batch_ext_add_token(batch, 0, tokens[at]) < 0)
                attach = lc.llama_batch_ext_set_embd_state if self._mtp else lc.llama_batch_ext_set_embd_token
                check(not attach(batch, at, embedding))
            lc.llama_batch_ext_set_pos(batch, at, (lc.llama_pos * 4)(*[first + at] * 4))
            lc.llama_batch_ext_set_output_logits(batch, at, True)
        check(lc.llama_process(self._head, kind, batch))
        lc.llama_batch_ext_free(batch)
        return self._rows(self._head, len(features))

    def features_of(self, tokens: Sequence[int]) -> np.ndarray:
        """What the target gives its MTP block."""
        self.feed(tokens, len(tokens))
        return self._rows(self._context, len(tokens))

    def fused(self, features: np.ndarray) -> np.ndarray:
        """EAGLE-3's three, as one."""
        return self._process(lc.LLAMA_PROCESS_TYPE_ENCODE, None, features, 0)

    def guess(self, tokens: Sequence[int], features: np.ndarray, further: Sequence[int]) -> np.ndarray:
        """The logits after these pairs, and after each `further` token with the head's own features."""
        rows = []
        first = 0
        for new in (tokens, *([each] for each in further)):
            features = self._process(lc.LLAMA_PROCESS_TYPE_DECODE, new, features, first)[-1:]
            first = first + len(new)
            rows.append(np.ctypeslib.as_array(lc.llama_get_logits_ith(self._head, -1), (self.vocabulary,)).copy())
        return np.array(rows)
