"""Measure the KL divergence of qvl's fast mode, and of llama.cpp, from qvl's exact mode.

    python -m bench.accuracy MODEL.gguf [--text FILE] [--chunks 16]

The text, by default Python's language reference, is cut into chunks of 512 tokens, and every position counts. Prefill
feeds a chunk whole. Decoding feeds eight chunks side by side, a token at a time.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

from bench.divergence import divergences
from qvl.engine.engine import Engine
from qvl.engine.steps import finish
from qvl.files.text import read_text
from qvl.loading.loader import load_engine
from qvl.models.layers.positions import text_positions
from qvl.models.passes import Feed
from qvl.options.loading import LoadOptions
from qvl.system.machine import default_threads
from tools.llama_peer import LlamaCpp

CHUNK_TOKENS = 512
DECODE_BATCH = 8


def qvl_logits(engine: Engine, chunks: np.ndarray, step: int) -> np.ndarray:
    """Return logits of shape [chunks, CHUNK_TOKENS, vocabulary], feeding `step` tokens of each chunk at a time."""
    decoder = engine.runner.decoder
    caches = [decoder.new_cache() for _ in chunks]
    logits = np.empty((*chunks.shape, decoder.vocabulary), np.float32)
    for start in range(0, CHUNK_TOKENS, step):
        feeds = [
            Feed(cache, decoder.embed(chunk[start : start + step]), text_positions(start, step), step)
            for cache, chunk in zip(caches, chunks, strict=True)
        ]
        rows = finish(decoder.forward(feeds)).logits
        logits[:, start : start + step] = rows.reshape(len(chunks), step, -1)
    return logits


def llama_logits(peer: LlamaCpp, chunks: np.ndarray, step: int) -> np.ndarray:
    """Return llama.cpp's logits, in the same shape as `qvl_logits`."""
    peer.roll_back(0)
    steps = [peer.feed(chunks[:, start : start + step], step) for start in range(0, CHUNK_TOKENS, step)]
    return np.concatenate([rows.reshape(len(chunks), step, -1) for rows in steps], axis=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--text", type=Path)
    parser.add_argument("--chunks", type=int, default=16)
    parser.add_argument("--threads", type=int, default=default_threads())
    flags = parser.parse_args()
    exact, fast = (
        load_engine(LoadOptions(flags.model, precision=each, threads=flags.threads)) for each in ("exact", "fast")
    )
    tokens = exact.tokenizer.encode(read_text(flags.text) if flags.text else "\n".join(topics.values()))
    if len(tokens) < flags.chunks * CHUNK_TOKENS:
        parser.error(f"the text has {len(tokens)} tokens, too few for {flags.chunks} chunks")
    chunks = np.reshape(tokens[: flags.chunks * CHUNK_TOKENS], (-1, CHUNK_TOKENS))

    results = []
    with LlamaCpp(
        flags.model, threads=flags.threads, context=DECODE_BATCH * CHUNK_TOKENS, sequences=DECODE_BATCH
    ) as peer:
        for first in range(0, len(chunks), DECODE_BATCH):
            group = chunks[first : first + DECODE_BATCH]
            for chunk, *decoded in zip(group, qvl_logits(fast, group, 1), llama_logits(peer, group, 1), strict=True):
                base, prefilled = (qvl_logits(engine, chunk[None], CHUNK_TOKENS)[0] for engine in (exact, fast))
                results.append(divergences(base, prefilled, llama_logits(peer, chunk[None], CHUNK_TOKENS)[0], *decoded))
                means = np.mean(results, axis=0).reshape(2, 2)
                figures = [
                    f"{stage}: qvl {ours:.5f}, llama.cpp {theirs:.5f} ({ours / theirs:.2f}x)"
                    for stage, (ours, theirs) in zip(("prefill", "decoding"), means, strict=True)
                ]
                print(f"{len(results) * CHUNK_TOKENS} tokens", *figures, sep="; ", flush=True)


if __name__ == "__main__":
    main()
