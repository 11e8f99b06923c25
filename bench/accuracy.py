"""What speed costs in answers: the KL divergence from qvl's exact mode, of its fast mode and of llama.cpp.

    python -m bench.accuracy MODEL.gguf [--text FILE] [--chunks 16]

The text, by default Python's language reference, is cut into chunks of 512 tokens, and every position counts. Prefill
feeds a chunk whole. Decoding feeds eight chunks side by side, a token at a time.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

from qvl.engine.engine import Engine
from qvl.files.plain import read_text
from qvl.loading.loader import load_engine
from qvl.models.layers.positions import text_positions
from qvl.models.passes import Feed
from qvl.options.loading import LoadOptions
from qvl.outputs.logprobs import log_softmax
from qvl.system.machine import default_threads
from tools.llama_peer import LlamaCpp

CHUNK = 512
TOGETHER = 8


def qvl_logits(engine: Engine, chunks: np.ndarray, step: int) -> np.ndarray:
    """[chunks, CHUNK, vocabulary], fed `step` tokens at a time."""
    decoder = engine.runner.decoder
    caches = [decoder.new_cache() for _ in chunks]
    logits = np.empty((*chunks.shape, decoder.vocabulary), np.float32)
    for start in range(0, CHUNK, step):
        rows = np.empty((len(chunks) * step, decoder.vocabulary), np.float32)
        feeds = [
            Feed(cache, decoder.embed(chunk[start : start + step]), text_positions(start, step), step)
            for cache, chunk in zip(caches, chunks, strict=True)
        ]
        for _ in decoder.forward(feeds, rows):
            pass
        logits[:, start : start + step] = rows.reshape(len(chunks), step, -1)
    return logits


def llama_logits(peer: LlamaCpp, chunks: np.ndarray, step: int) -> np.ndarray:
    peer.roll_back(0)
    steps = [peer.feed(chunks[:, start : start + step], step) for start in range(0, CHUNK, step)]
    return np.concatenate([rows.reshape(len(chunks), step, -1) for rows in steps], axis=1)


def divergences(base: np.ndarray, *others: np.ndarray) -> list[float]:
    base = log_softmax(base)
    weights = np.exp(base)
    return [(weights * (base - log_softmax(other))).sum(dtype=np.float64) / len(base) for other in others]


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
    tokens = exact.tokenize(read_text(flags.text) if flags.text else "\n".join(topics.values()))
    if len(tokens) < flags.chunks * CHUNK:
        parser.error(f"the text has {len(tokens)} tokens, too few for {flags.chunks} chunks")
    chunks = np.reshape(tokens[: flags.chunks * CHUNK], (-1, CHUNK))

    results = []
    with LlamaCpp(flags.model, threads=flags.threads, context=TOGETHER * CHUNK, sequences=TOGETHER) as peer:
        for first in range(0, len(chunks), TOGETHER):
            group = chunks[first : first + TOGETHER]
            for chunk, *decoded in zip(group, qvl_logits(fast, group, 1), llama_logits(peer, group, 1), strict=True):
                base, prefilled = (qvl_logits(engine, chunk[None], CHUNK)[0] for engine in (exact, fast))
                results.append(divergences(base, prefilled, llama_logits(peer, chunk[None], CHUNK)[0], *decoded))
                means = np.mean(results, axis=0).reshape(2, 2)
                figures = [
                    f"{stage}: qvl {ours:.5f}, llama.cpp {theirs:.5f} ({ours / theirs:.2f}x)"
                    for stage, (ours, theirs) in zip(("prefill", "decoding"), means, strict=True)
                ]
                print(f"{len(results) * CHUNK} tokens", *figures, sep="; ", flush=True)


if __name__ == "__main__":
    main()
