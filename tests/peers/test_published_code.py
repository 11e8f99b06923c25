"""The comparison of `pytest -m published`, tried on each family's generated weights."""

import pytest

from tests.published.models import TOKENS, divergence, equal_tokens, reference_of
from tests.support.checkpoints import picture


@pytest.mark.parametrize(
    "kind", ["qwen2", "qwen25", "omni", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe", "internvl"]
)
def test_it_agrees_and_notices_another_model(kind, generated, request):
    files = request.getfixturevalue(kind) if kind in ("qwen2", "qwen25", "omni") else generated(kind)
    reference = reference_of(files.folder, "Describe this picture.", picture(150, 100))
    pair = files.model, files.mmproj
    assert 0 < equal_tokens(pair, reference) == len(reference.tokens) <= TOKENS
    assert divergence(pair, reference) < 0.02 < divergence(pair, reference._replace(picture=picture(150, 100, 1)))
