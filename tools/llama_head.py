"""Runs an EAGLE-3 head or an MTP block in llama.cpp, with the inputs that its own speculative decoding would give."""

import ctypes
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import llama_cpp as lc
import numpy as np

from tools.llama_peer import LlamaCpp, check

_FLOATS = ctypes.POINTER(ctypes.c_float)


class LlamaHead(LlamaCpp):
    """An EAGLE-3 head loaded in llama.cpp or, with `mtp`, a model with its multi-token prediction block."""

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
        """Run the head on `features`, and `tokens` if given, from position `first`. Return its output features."""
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
        """Return the hidden states that the target model gives its MTP block for these tokens."""
        self.feed(tokens, len(tokens))
        return self._rows(self._context, len(tokens))

    def fused(self, features: np.ndarray) -> np.ndarray:
        """Return EAGLE-3's features from three layers, fused into one row for each token."""
        return self._process(lc.LLAMA_PROCESS_TYPE_ENCODE, None, features, 0)

    def draft_logits(self, tokens: Sequence[int], features: np.ndarray, further: Sequence[int]) -> np.ndarray:
        """Return the draft logits after the (token, features) pairs, and then after each `further` token.

        Each further token is paired with the head's own output features, as in drafting.
        """
        rows = []
        first = 0
        for new in (tokens, *([each] for each in further)):
            features = self._process(lc.LLAMA_PROCESS_TYPE_DECODE, new, features, first)[-1:]
            first = first + len(new)
            rows.append(np.ctypeslib.as_array(lc.llama_get_logits_ith(self._head, -1), (self.vocabulary,)).copy())
        return np.array(rows)
