"""Write the logits that transformers gives on the generated checkpoints, for the quick tests to compare with.

    python -m tools.reference_logits

It needs the `peers` extra. Run it again whenever a checkpoint in tests/support/families.py changes.
"""

import tempfile
from pathlib import Path

import numpy as np

from tests.support.checkpoints import case
from tests.support.families import write_family
from tests.support.files import ROOT
from tests.support.truth import Transformers

FOLDER = ROOT / "tests" / "reference_logits"
KINDS = ("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe", "internvl")
CASE = "two pictures"
ROWS = np.s_[::-8]  # the last token's logits and every eighth before them, which keeps the files small


def reference_logits(checkpoint: Path) -> np.ndarray:
    _, pictures, parts = case(CASE)
    return Transformers(checkpoint).logits(parts, pictures)[ROWS]


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for kind in KINDS:
        with tempfile.TemporaryDirectory() as folder:
            np.save(FOLDER / f"{kind}.npy", reference_logits(write_family(Path(folder), kind)))
