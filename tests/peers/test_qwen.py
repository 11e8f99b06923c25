"""The three-way check. transformers is the truth; llama.cpp agreeing with it proves that our files have the real
format; and qvl must agree with it on those files."""

import functools
import shutil

import gguf
import numpy as np
import pytest
import safetensors.numpy

import qvl
from qvl.convert.checkpoint import Checkpoint
from qvl.convert.language import DECODER_NAMES
from qvl.convert.names import renamed, split_towers
from tests.support.checkpoints import CASES, IDS, TEMPLATE, case, converted, picture, write_qwen
from tests.support.numbers import log_softmax, relative_error
from tests.support.reference import Reference
from tests.support.truth import Transformers

EXACT, FAST = 1e-3, 3e-2
ENDS = IDS["<|im_end|>"], IDS["<|endoftext|>"]
truth_of = functools.cache(Transformers)


def llama_cpp(*files):
    from tools.llama_peer import LlamaCpp

    return LlamaCpp(*files)


def with_markers(prompt):
    return prompt.replace("<|vision_start|><|image_pad|><|vision_end|>", "<__media__>")


@pytest.mark.parametrize("name", CASES)
def test_qvl_agrees_with_transformers(family, name):
    text, pictures, parts = case(name)
    truth = truth_of(family.folder)
    want = truth.logits(parts, pictures)
    exact, fast = (qvl.load(family.model, family.mmproj, precision=each) for each in ("exact", "fast"))
    errors = [relative_error(model.logits(text, pictures), want) for model in (exact, fast)]
    print(f"relative error: exact {errors[0]:.1e}, fast {errors[1]:.1e}")
    assert errors[0] < EXACT
    assert errors[1] < FAST
    assert exact.generate(text, pictures, temperature=0, max_tokens=24).tokens == truth.greedy(
        parts, pictures, 24, ENDS
    )


@pytest.mark.parametrize("name", CASES)
def test_the_numpy_reference_agrees_with_transformers(family, name):
    _, pictures, parts = case(name)
    reference = Reference(family.folder)
    assert (
        relative_error(
            reference.logits(reference.prompt_tokens(parts), pictures), truth_of(family.folder).logits(parts, pictures)
        )
        < 1e-5
    )


@pytest.mark.parametrize("name", ["one picture", "two pictures", "ragged windows"])  # it resizes in its own way
def test_llama_cpp_agrees_with_transformers_on_our_files(family, name):
    _, pictures, parts = case(name)
    truth = truth_of(family.folder)
    want = truth.greedy(parts, pictures, 8, ENDS)
    with llama_cpp(family.model, family.mmproj) as peer:
        logits = peer.read(with_markers(truth.prompt(parts)), pictures)
        gap = np.abs(log_softmax(logits) - log_softmax(truth.logits(parts, pictures)[-1])).max()
        print(f"largest gap in log-probability: {gap:.4f}")
        assert gap < 0.02
        assert [logits.argmax(), *(peer.feed([token]).argmax() for token in want[:-1])] == want


def dequantized_copy(files, quantized, folder):
    """The checkpoint, with the weights that a quantized GGUF really holds."""
    shutil.copytree(files.folder, folder, ignore=shutil.ignore_patterns("gguf"))
    checkpoint, tensors = Checkpoint(folder, "copy"), safetensors.numpy.load_file(folder / "model.safetensors")
    keys = {
        tensor.name: tensor.read.args[0] for tensor in renamed(checkpoint, split_towers(checkpoint)[0], DECODER_NAMES)
    }
    for tensor in gguf.GGUFReader(quantized).tensors:
        tensors[keys[tensor.name]] = gguf.dequantize(tensor.data, tensor.tensor_type)
    safetensors.numpy.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.mark.parametrize(
    ("kind", "types"),
    [("Q4_K_M", {"Q4_K", "Q6_K"}), ("Q8_0", {"Q8_0"}), ("Q5_K_M", {"Q5_K", "Q6_K"}), ("Q5_0", {"Q5_0", "Q6_K"})],
)
def test_files_from_llama_quantize(family, llama_tool, tmp_path, kind, types):
    quantized = tmp_path / f"{kind}.gguf"
    llama_tool("llama-quantize", family.model, quantized, kind)
    assert {tensor.tensor_type.name for tensor in gguf.GGUFReader(quantized).tensors} == types | {"F32"}
    truth = Transformers(dequantized_copy(family, quantized, tmp_path / "copy"))
    exact, fast = (qvl.load(quantized, family.mmproj, precision=each) for each in ("exact", "fast"))
    text, pictures, parts = case("ragged windows")
    want = truth.logits(parts, pictures)
    assert relative_error(exact.logits(text, pictures), want) < EXACT

    # llama.cpp gives logits for text alone, so fast mode is compared on the tokens after the picture.
    after = text + " Then say what is in the other corner, and what it is for."
    parts = [{"type": "image"}, {"type": "text", "text": after}]
    want, tokens = truth.logits(parts, pictures)[-64:], truth.inputs(parts, pictures)["input_ids"][0, -64:].tolist()
    with llama_cpp(quantized, family.mmproj) as peer:
        peer.read(with_markers(truth.prompt(parts)).removesuffix(truth.tokenizer.decode(tokens)), pictures)
        theirs = relative_error(peer.feed(tokens, 64), want)
    ours = relative_error(fast.logits(after, pictures)[-64:], want)
    print(f"relative error on {kind}: qvl {ours:.2%}, llama.cpp {theirs:.2%}")
    assert ours < 1.25 * theirs


def test_files_from_llama_gguf_split(qwen25, llama_tool, tmp_path):
    llama_tool("llama-gguf-split", "--split-max-tensors", 15, "--no-tensor-first-split", qwen25.model, tmp_path / "m")
    first = min(tmp_path.glob("m-*"))
    llama_tool("llama-gguf-split", "--merge", first, tmp_path / "merged.gguf")
    for path in (first, tmp_path / "merged.gguf"):
        np.testing.assert_array_equal(qvl.load(path).logits("Hello"), qvl.load(qwen25.model).logits("Hello"))


def test_llama_mtmd_cli_gives_the_same_answer(qwen2, llama_tool, command, png):
    """The same line of flags. The biases keep the answer to ASCII."""
    biases = [
        flag for text, token in IDS.items() if text.isascii() and text.isalpha() for flag in ("-l", f"{token}+20")
    ]
    flags = [*qwen2.flags, "--image", png, "--jinja", "-p", "What is it?", "--temp", 0, "-n", 12, *biases]
    assert command(*flags, "--precision", "exact").out.strip() == llama_tool("llama-mtmd-cli", *flags).strip()


def test_the_layout_that_transformers_saves_today(family, tmp_path):
    import transformers

    truth, folder = truth_of(family.folder), tmp_path / "saved"
    truth.model.save_pretrained(folder, save_original_format=False, max_shard_size="10MB")
    tokenizer = transformers.AutoTokenizer.from_pretrained(family.folder, chat_template=TEMPLATE)
    tokenizer.save_pretrained(folder)
    transformers.Qwen2VLImageProcessorPil.from_pretrained(family.folder).save_pretrained(folder)
    assert "model.language_model.layers" in (folder / "model.safetensors.index.json").read_text()
    text, pictures, _ = case("resized")
    older, current = (
        qvl.load(files.model, files.mmproj).logits(text, pictures) for files in (family, converted(folder))
    )
    np.testing.assert_array_equal(current, older)


@pytest.mark.parametrize(
    "scaling",
    [
        {"type": "linear", "factor": 4.0},
        {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048},
        {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048, "beta_fast": 8.0, "beta_slow": 2.0},
    ],
    ids=str,
)
def test_rope_scaling(qwen25, tmp_path, scaling):
    files = converted(write_qwen(tmp_path / "scaled", rope_scaling=scaling | {"mrope_section": [16, 24, 24]}))
    text, pictures, parts = case("one picture")
    want = Transformers(files.folder).logits(parts, pictures)
    assert relative_error(qvl.load(files.model, files.mmproj, precision="exact").logits(text, pictures), want) < 2e-5
    assert relative_error(truth_of(qwen25.folder).logits(parts, pictures), want) > EXACT


def test_sizes_follow_transformers():
    from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

    from qvl.media.sizes import fit_to_grid

    rng = np.random.default_rng(0)
    for width, height in [(70, 70), (98, 13), *rng.integers(30, 5000, (20000, 2)).tolist()]:
        for least, most in ((4, 4096), (256, 1280)):
            assert fit_to_grid((width, height), 28, least, most)[::-1] == smart_resize(
                height, width, 28, least * 784, most * 784
            )


def test_a_shrunk_picture_over_several_prefill_chunks(qwen25, tmp_path):
    folder = shutil.copytree(qwen25.folder, tmp_path / "limited")
    settings = folder / "preprocessor_config.json"
    settings.write_text(settings.read_text().replace("12845056", str(1100 * 784)))
    files, pictures, parts = (
        converted(folder),
        [picture(1500, 1100)],
        [{"type": "image"}, {"type": "text", "text": "Hi"}],
    )
    want = Transformers(folder).logits(parts, pictures)
    for precision, bound in (("exact", EXACT), ("fast", FAST)):
        assert (
            relative_error(qvl.load(files.model, files.mmproj, precision=precision).logits("Hi", pictures), want)
            < bound
        )
