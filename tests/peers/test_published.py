"""Real weights, and true answers."""

import functools
import json
import shutil

import gguf
import numpy as np
import pytest
from PIL import Image

import qvl
from qvl.loading.sources import from_hub
from qvl.media.sizes import fit_to_tiles
from qvl.models.weights import WeightLoader
from tests.support.checkpoints import converted
from tests.support.command import run_qvl
from tests.support.files import INVOICE, public_file, rewritten, swap_up_and_down
from tests.support.numbers import dequantize, log_softmax, relative_error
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


def test_a_schemas_only_number_ends():
    """The model wants a comma after the number, which the schema bans."""
    schema = {"type": "object", "properties": {"number": {"type": "integer"}}, "required": ["number"]}
    schema["additionalProperties"] = False
    model = qvl.load(f"HuggingFaceTB/{SMOLVLM}")
    asked = {"json_schema": schema, "show_schema": False, "temperature": 0, "max_tokens": 40}
    assert model.generate("What is the invoice number?", [INVOICE], **asked).parsed == {"number": 4817}


def test_smolvlm_logits(published):
    picture = Image.open(INVOICE).crop((0, 0, 800, 150))
    want = truth_of(published(SMOLVLM)).logits(asking("What is this?"), [picture])
    for precision, bound in (("exact", 1e-3), ("fast", 3e-2)):
        error = relative_error(
            qvl.load(f"HuggingFaceTB/{SMOLVLM}:auto", precision=precision).logits("What is this?", [picture]), want
        )
        print(f"relative error, {precision}: {error:.1e}")
        assert error < bound


def test_q8_0_products_on_a_towers_real_activations(published, monkeypatch):
    """The yardstick is transformers' tower on the same Q8_0 weights, with int8 inputs that have one scale for 32.

    These are the products of a Q8_0 text model. A tower's own coarser ones are held to a KL divergence in
    `test_docling.py`.
    """
    import torch

    def as_int8(values):
        groups = values.reshape(-1, 32)
        scales = (groups.abs().amax(1, keepdim=True) / 127).clamp(1e-30)
        return ((groups / scales).round() * scales).reshape(values.shape)

    picture, tower = Image.open(INVOICE).resize((512, 512)), Transformers(published(SMOLVLM)).model.model
    pixels = torch.tensor(np.asarray(picture) / 127.5 - 1, dtype=torch.float32).permute(2, 0, 1)[None]
    layers = [
        each
        for part in (tower.vision_model, tower.connector)
        for each in part.modules()
        if isinstance(each, torch.nn.Linear)
    ]
    with torch.no_grad():
        for layer in layers:
            blocks = gguf.quantize(layer.weight.numpy(), gguf.GGMLQuantizationType.Q8_0)
            layer.weight.copy_(torch.tensor(dequantize("Q8_0", blocks)))
        want = tower.connector(tower.vision_model(pixels).last_hidden_state)[0].numpy()
        for layer in layers:
            layer.register_forward_pre_hook(lambda _, inputs: as_int8(inputs[0]))
        yardstick = relative_error(tower.connector(tower.vision_model(pixels).last_hidden_state)[0], want)

    monkeypatch.setattr(WeightLoader, "is_quantized", False)
    projector = qvl.load(f"HuggingFaceTB/{SMOLVLM}:q8_0")._engine.runner.projector
    program, embeddings, _ = projector.program_for(picture)
    program.run()
    print(f"relative error: {relative_error(embeddings, want):.2%}, yardstick {yardstick:.2%}")
    assert relative_error(embeddings, want) < 1.25 * yardstick


def test_llama_cpp_reads_our_smolvlm():
    from tools.llama_peer import LlamaCpp

    files = from_hub(f"HuggingFaceTB/{SMOLVLM}:auto")
    tokenizer = qvl.load(files[0])._engine.tokenizer
    with LlamaCpp(*files) as peer:
        prompt = "<|im_start|>User:<__media__>What is the invoice number?<end_of_utterance>\nAssistant:"
        tokens = [peer.read(prompt, [Image.open(INVOICE)]).argmax()]
        for _ in range(14):
            tokens.append(peer.feed(tokens[-1:]).argmax())
    assert b"4817" in b"".join(map(tokenizer.piece, tokens))


def test_an_early_smolvlm_mmproj(tmp_path):
    model, mmproj = from_hub(f"HuggingFaceTB/{SMOLVLM}:f16")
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
    with LlamaCpp(from_hub(f"HuggingFaceTB/{SMOLLM}:f32")[0], flash=False) as peer:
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
    assert ours.tokenize(".\x04.") == theirs.encode(".\x04.").ids  # the vocabulary lacks this byte
    for _ in range(500):
        text = "".join(rng.choice(alphabet, 30))
        assert ours.tokenize(text) == theirs.encode(text).ids
