"""The published models, and their comparison with transformers on one picture."""

import functools
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
import pytest
from PIL import Image

import qvl
from bench.divergence import divergences
from qvl.engine.request import ScoringRequest
from qvl.loading.sources import from_hub
from qvl.ocr.readers import READERS
from tests.support.files import ROOT
from tests.support.truth import Transformers

TOKENS = 48


class Published(NamedTuple):
    checkpoint: str
    billions: float  # of weights that transformers loads
    gguf: str = ""  # the repository that people run; by default qvl's own conversion, which is Q8_0
    reader: str = ""  # its preset, if it reads pages


MODELS = {
    "Qwen3.5": Published("Qwen/Qwen3.5-0.8B", 0.9, "unsloth/Qwen3.5-0.8B-GGUF"),
    "Qwen3.5 MoE": Published("Qwen/Qwen3.5-35B-A3B", 36, "unsloth/Qwen3.5-35B-A3B-GGUF"),
    "Qwen3-VL": Published("Qwen/Qwen3-VL-2B-Instruct", 2.2, "Qwen/Qwen3-VL-2B-Instruct-GGUF"),
    "Qwen3-VL MoE": Published("Qwen/Qwen3-VL-30B-A3B-Instruct", 31, "Qwen/Qwen3-VL-30B-A3B-Instruct-GGUF"),
    "Qwen2.5-VL": Published("Qwen/Qwen2.5-VL-3B-Instruct", 3.8, "ggml-org/Qwen2.5-VL-3B-Instruct-GGUF"),
    "Qwen2.5-Omni": Published("Qwen/Qwen2.5-Omni-3B", 4.7, "ggml-org/Qwen2.5-Omni-3B-GGUF"),
    "Qwen2-VL": Published("Qwen/Qwen2-VL-2B-Instruct", 2.3, "ggml-org/Qwen2-VL-2B-Instruct-GGUF"),
    "InternVL": Published("OpenGVLab/InternVL3-1B-hf", 1),
    "SmolVLM": Published("HuggingFaceTB/SmolVLM-256M-Instruct", 0.3),
    "Granite-Docling": Published("ibm-granite/granite-docling-258M", 0.3, reader="docling"),
    "LightOnOCR": Published(
        "lightonai/LightOnOCR-3-0.8B", 0.9, "mradermacher/LightOnOCR-3-0.8B-GGUF:Q8_0", "lightonocr"
    ),
    "olmOCR": Published("allenai/olmOCR-2-7B-1025", 8.3, reader="olmocr"),
}


class Reference(NamedTuple):
    """transformers' greedy answer, and the logits from which it took each token."""

    question: str
    picture: Image.Image
    prompt_tokens: int
    tokens: list[int]
    logits: np.ndarray


def reference_of(folder, question, picture):
    truth = Transformers(folder)
    inputs = truth.inputs([{"type": "image"}, {"type": "text", "text": question}], [picture])
    # A checkpoint's own settings may have a penalty, or ask for sampling.
    greedy = {"do_sample": False, "repetition_penalty": 1.0, "max_new_tokens": TOKENS, "use_cache": True}
    answer = truth.model.generate(**inputs, **greedy, output_logits=True, return_dict_in_generate=True)
    start = inputs["input_ids"].shape[1]
    logits = np.stack([np.asarray(each[0]) for each in answer.logits])
    return Reference(question, picture, start, answer.sequences[0, start:].tolist(), logits)


def logits_of(model, reference):
    """Return qvl's logits for each token of the reference's answer, given those before it."""
    prompt = model._engine.prepare_one(reference.question, [reference.picture]).prompt
    assert len(prompt) == reference.prompt_tokens, "the prompts differ"
    request = ScoringRequest(prompt.followed_by(reference.tokens[:-1]), len(prompt) - 1)
    return np.stack([*model._engine.logit_rows(request)])


def equal_tokens(files, reference):
    """Return how many of the reference's tokens exact mode would have chosen too."""
    with qvl.load(*files, precision="exact") as model:
        return int((logits_of(model, reference).argmax(1) == reference.tokens).sum())


def divergence(files, reference):
    """Return the mean KL divergence of the default fast path from transformers."""
    with qvl.load(*files) as model:
        ours = logits_of(model, reference)
    width = min(ours.shape[1], reference.logits.shape[1])  # a converter may leave out the vocabulary's padding
    return float(divergences(reference.logits[:, :width], ours[:, :width])[0])


@functools.cache
def checkpoint_of(name):
    """Download a checkpoint, or skip the test. Only a failure to get it counts as not run."""
    import httpx2
    from huggingface_hub import snapshot_download

    model = MODELS[name]
    needed, there = 4 * model.billions + 2, (psutil.virtual_memory().total + psutil.swap_memory().total) / 1e9
    if needed > there:
        pytest.skip(f"transformers needs {needed:.0f} GB of memory")
    try:
        return Path(
            snapshot_download(model.checkpoint, allow_patterns=["*.json", "*.jinja", "model*.safetensors", "*.txt"])
        )
    except (OSError, httpx2.HTTPError):
        pytest.skip(f"{model.checkpoint} could not be downloaded")


def gguf_of(name):
    """Download the usual GGUF files. A repository that answers, and that qvl then refuses, is a failure."""
    import httpx2
    from huggingface_hub import model_info

    model = MODELS[name]
    try:
        model_info((model.gguf or model.checkpoint).partition(":")[0])
    except (OSError, httpx2.HTTPError):
        pytest.skip(f"{model.gguf or model.checkpoint} could not be downloaded")
    return from_hub(model.gguf or model.checkpoint)


@functools.lru_cache(1)
def published_reference(name):
    """A reader gets a page, and any other model a photograph that comes with Matplotlib."""
    from matplotlib.cbook import get_sample_data

    if reader := MODELS[name].reader:
        page = Image.open(ROOT / "docs/images/ocr.png").convert("RGB")
        question, picture = READERS[reader].prompt, page.crop((0, 0, page.width // 2, page.height))
    else:
        question, picture = "Describe this picture.", Image.open(get_sample_data("grace_hopper.jpg")).convert("RGB")
    return reference_of(checkpoint_of(name), question, picture)
