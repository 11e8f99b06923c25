"""Measure what fast mode costs on real pages: the mean KL divergence from exact mode, over Granite-Docling's answers.

    python -m bench.pages FOLDER [--tokens 512]

FOLDER holds PDFs, of which the first pages are read. The answers are fast mode's own. The text model is always the
checkpoint's, in exact mode, so that each figure is the cost of the vision tower's arithmetic alone: it compares one
projector file in two precisions.
"""

import argparse
import sys
from pathlib import Path

import numpy as np

from bench.divergence import divergences
from qvl.engine.engine import Engine
from qvl.engine.request import ScoringRequest
from qvl.loading.loader import load_engine
from qvl.loading.sources import from_hub
from qvl.options.loading import LoadOptions

GRANITE = "ibm-granite/granite-docling-258M"
PROMPT = "Convert this page to docling."
TOWERS = (("q8_0", "fast"), ("auto", "fast"), ("auto", "fastest"))  # the projector's type, and its precision


def with_tower(quant: str, precision: str) -> Engine:
    """Return an engine with the exact text model, and the projector of this type in this precision."""
    model, mmproj = from_hub(f"{GRANITE}:auto")[0], from_hub(f"{GRANITE}:{quant}")[1]
    engine, donor = (load_engine(LoadOptions(model, mmproj, precision=each)) for each in ("exact", precision))
    engine.runner.projector = donor.runner.projector
    return engine


def answer_logits(engine: Engine, page: Path, answer: list[int]) -> np.ndarray:
    """Return the logits from which each token of the answer would be sampled."""
    prompt = engine.prepare_one(PROMPT, [page], pages="1").prompt
    request = ScoringRequest(prompt.followed_by(answer[:-1]), len(prompt) - 1)
    return np.stack([*engine.logit_rows(request)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tokens", type=int, default=512, help="the most in an answer")
    parser.add_argument("--all", action="store_true", help="also the 16-bit tower, as it is and in fastest mode")
    flags = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    towers = TOWERS if flags.all else TOWERS[:1]
    writer = load_engine(LoadOptions(*from_hub(f"{GRANITE}:q8_0")))
    bases = {quant: with_tower(quant, "exact") for quant, _ in towers}
    engines = {tower: with_tower(*tower) for tower in towers}

    counts, results = [], []
    for page in sorted(flags.folder.rglob("*.pdf")):
        request = writer.prepare_one(PROMPT, [page], pages="1", temperature=0, max_tokens=flags.tokens)
        answer = writer.submit(request).result().tokens
        exact = {quant: answer_logits(engine, page, answer) for quant, engine in bases.items()}
        counts.append(len(answer))
        results.append(
            [divergences(exact[q], answer_logits(each, page, answer))[0] for (q, _), each in engines.items()]
        )
        print(page.name, f"{len(answer)} tokens:", *(f"{each:.5f}" for each in results[-1]))
    for (quant, precision), mean in zip(towers, np.average(results, axis=0, weights=counts), strict=True):
        print(f"{quant} tower, {precision}: mean KL {mean:.5f} over {sum(counts)} tokens")


if __name__ == "__main__":
    main()
