"""Real weights, and true answers."""

import functools
import json
import shutil

import numpy as np
import pytest
from PIL import Image

import qvl
from qvl.engine.sources import from_hub
from qvl.media.sizes import fit_to_tiles
from tests.support.checkpoints import converted
from tests.support.command import run_qvl
from tests.support.files import INVOICE, public_file, rewritten, swap_up_and_down
from tests.support.numbers import log_softmax, relative_error
from tests.support.truth import Transformers

SMOLVLM, SMOLLM = "SmolVLM-256M-Instruct", "SmolLM2-135M-Instruct"
truth_of = functools.cache(Transformers)


def asking(question):
    return [{"type": "image"}, {"type": "text", "text": question}]


@pytest.mark.parametrize(
    ("find_picture", "question", "fact"),
    [
        (lambda: INVOICE, "What is the invoice number?", "4817"),
        (lambda: public_file("test-1.jpeg"), "What is the name of the newspaper?", "New York Times"),
    ],
    ids=["invoice", "newspaper"],
)
def test_the_command_answers_as_transformers_does(published, find_picture, question, fact):
    path, truth = find_picture(), truth_of(published(SMOLVLM))
    answer = run_qvl("-hf", f"HuggingFaceTB/{SMOLVLM}", "--image", path, "-p", question, "--temp", 0, "-n", 32)
    assert fact in answer.out, answer
    tokens = truth.greedy(asking(question), [Image.open(path)], 32, [truth.tokenizer.eos_token_id])
    assert answer.out.strip() == truth.tokenizer.decode(tokens).strip()

    again = run_qvl("-hf", f"HuggingFaceTB/{SMOLVLM}", "-p", "Hello", "-n", 2, HF_HUB_OFFLINE=1)
    assert again.status == 0, again
    assert "converting" not in again.err


def test_smolvlm_logits(published):
    picture = Image.open(INVOICE).crop((0, 0, 800, 150))
    want = truth_of(published(SMOLVLM)).logits(asking("What is this?"), [picture])
    for precision, bound in (("exact", 1e-3), ("fast", 3e-2)):
        error = relative_error(
            qvl.load(f"HuggingFaceTB/{SMOLVLM}", precision=precision).logits("What is this?", [picture]), want
        )
        print(f"relative error, {precision}: {error:.1e}")
        assert error < bound


def test_llama_cpp_reads_our_smolvlm():
    from tools.llama_peer import LlamaCpp

    files = from_hub(f"HuggingFaceTB/{SMOLVLM}", None, True, None, False)
    tokenizer = qvl.load(files[0])._prompts.tokenizer
    with LlamaCpp(*files) as peer:
        prompt = "<|im_start|>User:<__media__>What is the invoice number?<end_of_utterance>\nAssistant:"
        tokens = [peer.read(prompt, [Image.open(INVOICE)]).argmax()]
        for _ in range(14):
            tokens.append(peer.feed(tokens[-1:]).argmax())
    assert b"4817" in b"".join(map(tokenizer.piece, tokens))


def test_an_early_smolvlm_mmproj(tmp_path):
    model, mmproj = from_hub(f"HuggingFaceTB/{SMOLVLM}:f16", None, True, None, False)
    early = rewritten(mmproj, tmp_path / "early.gguf", {"clip.vision.preproc_image_size": None}, swap_up_and_down)
    current, older = (qvl.load(model, each, image_max_tokens=200).logits("Hi", [INVOICE]) for each in (mmproj, early))
    np.testing.assert_array_equal(older, current)


def test_tiles_follow_transformers():
    from transformers.models.idefics3 import image_processing_pil_idefics3 as theirs

    processor = theirs.Idefics3ImageProcessorPil()
    processor.resize = lambda image, size, resample: (size.width, size.height)
    for width, height in np.random.default_rng(0).integers(20, 5000, (5000, 2)).tolist():
        scaled = theirs.get_resize_output_image_size(np.empty((0, height, width)), 2048)
        assert fit_to_tiles((width, height), 2048, 512) == (
            scaled[::-1],
            processor.resize_for_vision_encoder(np.empty((0, *scaled)), 512),
        )


def test_smollm2_three_ways(published):
    from tools.llama_peer import LlamaCpp

    truth, parts = (
        truth_of(published(SMOLLM)),
        [{"type": "text", "text": "What is the capital of France? It has 2,102,650 people."}],
    )
    want, model = truth.logits(parts), qvl.load(f"HuggingFaceTB/{SMOLLM}:f32", precision="exact")
    assert relative_error(model.logits(parts[0]["text"]), want) < 1e-3
    assert model.generate(parts[0]["text"], temperature=0, max_tokens=30).tokens == truth.greedy(parts, [], 30, [2])
    with LlamaCpp(from_hub(f"HuggingFaceTB/{SMOLLM}:f32", None, False, None, False)[0], flash=False) as peer:
        logits = peer.feed(truth.inputs(parts, [])["input_ids"][0].tolist())[0]
    assert np.abs(np.exp(log_softmax(logits)) - np.exp(log_softmax(want[-1]))).max() < 0.005


def test_llama3_rope_scaling(published, tmp_path):
    folder = shutil.copytree(published(SMOLLM), tmp_path / "scaled")
    scaling = {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 128,
    }
    (folder / "config.json").write_text(
        json.dumps(json.loads((folder / "config.json").read_text()) | {"rope_scaling": scaling})
    )
    want = Transformers(folder).logits([{"type": "text", "text": "Hello there."}])
    assert (
        relative_error(qvl.load(converted(folder, "auto").model, precision="exact").logits("Hello there."), want) < 1e-3
    )


def test_smollm2_tokens_equal_its_own_tokenizer(published):
    import tokenizers

    theirs, ours = (
        tokenizers.Tokenizer.from_file(str(published(SMOLLM) / "tokenizer.json")),
        qvl.load(f"HuggingFaceTB/{SMOLLM}:f32"),
    )
    rng, alphabet = np.random.default_rng(0), [*"aeT' .,\n\t019éß中🦙\u0301", "the", "  ", "'s"]
    for _ in range(500):
        text = "".join(rng.choice(alphabet, 30))
        assert ours.tokenize(text) == theirs.encode(text).ids
