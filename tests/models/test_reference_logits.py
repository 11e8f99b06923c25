"""Exact mode against the logits that transformers gave, which `tools/reference_logits.py` stores."""

import numpy as np
import pytest

import qvl
from tests.support.checkpoints import case
from tests.support.numbers import relative_error
from tools.reference_logits import CASE, FOLDER, KINDS, ROWS, reference_logits


@pytest.mark.parametrize("kind", KINDS)
def test_exact_mode_gives_the_stored_logits(generated, kind):
    text, pictures, _ = case(CASE)
    model = qvl.load(generated(kind).model, generated(kind).mmproj, precision="exact")
    assert relative_error(model.logits(text, pictures)[ROWS], np.load(FOLDER / f"{kind}.npy")) < 2e-5


@pytest.mark.peers
@pytest.mark.parametrize("kind", KINDS)
def test_transformers_still_gives_them(generated, kind):
    assert relative_error(reference_logits(generated(kind).folder), np.load(FOLDER / f"{kind}.npy")) < 2e-5
