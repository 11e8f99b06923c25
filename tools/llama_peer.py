"""Drives llama.cpp through `llama-cpp-python`'s C bindings, so that tests can compare answers and `bench/` speed."""

import ctypes
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Self

import llama_cpp as lc
import numpy as np
from llama_cpp import mtmd_cpp as mtmd
from PIL import Image

_SILENCE = lc.llama_log_callback(lambda level, text, data: None)


def check(status: int) -> None:
    if status:
        raise RuntimeError(f"llama.cpp returned {status}")


class Row(NamedTuple):
    """One token of a batch."""

    token: int
    position: int
    sequence: int
    wanted: bool = True  # whether its logits are computed


class LlamaCpp:
    """A model, its context and optionally its projector, loaded in llama.cpp."""

    def __init__(
        self,
        model: Path,
        mmproj: Path | None = None,
        threads: int = 2,
        context: int = 2048,
        flash: bool = True,
        repack: bool = True,
        batch: int = 512,
        sequences: int = 1,
        mtp: bool = False,
    ) -> None:
        lc.llama_log_set(_SILENCE, None)
        mtmd.mtmd_helper_log_set(_SILENCE, None)
        lc.llama_backend_init()
        attention = lc.LLAMA_FLASH_ATTN_TYPE_ENABLED if flash else lc.LLAMA_FLASH_ATTN_TYPE_DISABLED
        options = lc.llama_model_default_params()
        options.use_extra_bufts = repack
        options.load_mtp = mtp
        self._model = lc.llama_model_load_from_file(str(model).encode(), options)
        check(not self._model)
        options = lc.llama_context_default_params()
        options.n_ctx = context
        options.n_batch = context
        options.n_ubatch = batch
        options.flash_attn_type = attention
        options.n_seq_max = sequences
        options.n_threads = options.n_threads_batch = threads
        self._context = lc.llama_init_from_model(self._model, options)
        self._projector = None
        self._batch = batch
        if mmproj:
            options = mtmd.mtmd_context_params_default()
            options.use_gpu = False
            options.n_threads = threads
            options.flash_attn_type = attention
            options.warmup = False
            self._projector = mtmd.mtmd_init_from_file(str(mmproj).encode(), self._model, options)
            check(not self._projector)
        self.vocabulary = lc.llama_vocab_n_tokens(lc.llama_model_get_vocab(self._model))
        self.position = 0
        self.encode_seconds = 0.0

    def __enter__(self) -> "LlamaCpp":
        return self

    def __exit__(self, *_: object) -> None:
        if self._projector:
            mtmd.mtmd_free(self._projector)
        lc.llama_free(self._context)
        lc.llama_model_free(self._model)

    def adapt(self, path: Path) -> None:
        """Apply a LoRA adapter at scale 1."""
        adapter = lc.llama_adapter_lora_init(self._model, str(path).encode())
        check(not adapter)
        check(lc.llama_set_adapters_lora(self._context, (type(adapter) * 1)(adapter), 1, (ctypes.c_float * 1)(1)))

    def roll_back(self, position: int) -> None:
        """Truncate the KV cache to `position`. A recurrent model can go back only to 0, and ignores other positions."""
        memory = lc.llama_get_memory(self._context)
        if not position:
            lc.llama_memory_clear(memory, False)
        elif lc.llama_model_is_hybrid(self._model):
            return
        else:
            lc.llama_memory_seq_rm(memory, -1, position, -1)
        self.position = position

    def copy_cache_of(self, other: Self) -> None:
        size = lc.llama_state_seq_get_size(other._context, 0)
        state = (ctypes.c_uint8 * size)()
        check(not lc.llama_state_seq_get_data(other._context, state, size, 0))
        self.roll_back(0)
        check(not lc.llama_state_seq_set_data(self._context, state, size, 0))
        self.position = other.position

    def _logits(self, row: int) -> np.ndarray:
        return np.ctypeslib.as_array(lc.llama_get_logits_ith(self._context, row), (self.vocabulary,)).copy()

    def decode(self, rows: Sequence[Row]) -> np.ndarray:
        """Decode one batch, and return the logits of the rows that want them."""
        batch = lc.llama_batch_init(len(rows), 0, 1)
        batch.n_tokens = len(rows)
        for at, row in enumerate(rows):
            batch.token[at], batch.pos[at], batch.seq_id[at][0], batch.logits[at] = row
            batch.n_seq_id[at] = 1
        check(lc.llama_decode(self._context, batch))
        lc.llama_batch_free(batch)
        return np.stack([self._logits(at) for at, row in enumerate(rows) if row.wanted])

    def feed(self, tokens: Sequence[int] | np.ndarray, wanted: int = 1) -> np.ndarray:
        """Decode `tokens`, of one sequence or [sequences, tokens]. Return the logits of each one's last `wanted`."""
        tokens = np.atleast_2d(tokens)
        count = tokens.shape[1]
        rows = [
            Row(token, self.position + at, sequence, at >= count - wanted)
            for (sequence, at), token in np.ndenumerate(tokens)
        ]
        self.position += count
        return self.decode(rows)

    def _chunks(self, text: str, pictures: Sequence[Image.Image]) -> int:
        """Tokenize a prompt with pictures, and return mtmd's input chunks, which the caller must free."""
        bitmaps = (mtmd.mtmd_bitmap_p_ctypes * len(pictures))()
        for at, picture in enumerate(pictures):
            pixels = picture.convert("RGB").tobytes()
            bitmaps[at] = mtmd.mtmd_bitmap_init(*picture.size, (ctypes.c_uint8 * len(pixels)).from_buffer_copy(pixels))
        encoded = text.encode()
        chunks = mtmd.mtmd_input_chunks_init()
        prompt = mtmd.mtmd_input_text(encoded, len(encoded), False, True)
        check(mtmd.mtmd_tokenize(self._projector, chunks, ctypes.byref(prompt), bitmaps, len(pictures)))
        for bitmap in bitmaps:
            mtmd.mtmd_bitmap_free(bitmap)
        return chunks

    def read(self, text: str, pictures: Sequence[Image.Image], sequence: int = 0) -> np.ndarray:
        """Prefill a templated prompt with `<__media__>` for each picture, and return the logits.

        Sequence 0 clears the KV cache first. For `feed`, all sequences must end at the same position.
        """
        if not sequence:
            self.roll_back(0)
        chunks = self._chunks(text, pictures)
        position = ctypes.c_int()
        self.encode_seconds = 0.0
        for at in range(mtmd.mtmd_input_chunks_size(chunks)):
            chunk = mtmd.mtmd_input_chunks_get(chunks, at)
            subject = (self._projector, self._context, chunk)
            place = (position.value, sequence, self._batch)
            if mtmd.mtmd_input_chunk_get_type(chunk) != mtmd.MTMD_INPUT_CHUNK_TYPE_IMAGE:
                check(mtmd.mtmd_helper_eval_chunk_single(*subject, *place, True, ctypes.byref(position)))
                continue
            began = time.perf_counter()
            check(mtmd.mtmd_encode_chunk(self._projector, chunk))
            self.encode_seconds += time.perf_counter() - began
            embeddings = mtmd.mtmd_get_output_embd(self._projector)
            no_callback = mtmd.mtmd_helper_post_decode_callback()
            check(
                mtmd.mtmd_helper_decode_image_chunk(
                    *subject, embeddings, *place, ctypes.byref(position), no_callback, None
                )
            )
        mtmd.mtmd_input_chunks_free(chunks)
        self.position = position.value
        return self._logits(-1)
