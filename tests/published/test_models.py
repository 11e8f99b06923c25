"""Published weights against transformers. `pytest -m published` prints the README's table."""

import pytest

from qvl.loading.sources import from_hub
from tests.published.models import MODELS, divergence, equal_tokens, gguf_of, published_reference

# These include what the file's rounding costs. They are meant to catch a fault, which gives 1 or more.
MAX_DIVERGENCE = {"Q8_0": 0.02, "other": 0.25}


@pytest.mark.parametrize("name", MODELS)
def test_against_transformers(name, record_property):
    record_property("model", name)
    reference = published_reference(name)
    equal = equal_tokens(from_hub(f"{MODELS[name].checkpoint}:auto"), reference)
    record_property("tokens", f"{equal} of {len(reference.tokens)}")
    assert equal == len(reference.tokens)
    files = gguf_of(name)
    mean = divergence(files, reference)
    record_property("divergence", f"{mean:.4f}, `{files[0].name}`")
    assert mean < MAX_DIVERGENCE["Q8_0" if "Q8_0" in files[0].name else "other"]
