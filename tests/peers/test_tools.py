"""`qvl quantize` and `qvl perplexity` against llama.cpp's tools, and every tensor type against llama.cpp."""

import json
import re
import textwrap
from pathlib import Path
from pydoc_data.topics import topics

import gguf
import numpy as np
import pytest

import qvl
from qvl.convert.mixes import MIXES
from qvl.loading.sources import from_hub
from qvl_kernels import FORMATS
from tests.support.checkpoints import converted, picture, write_qwen
from tests.support.numbers import dequantize, log_softmax, relative_error

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text").write_text(topics["assignment"][:4000], "utf-8")
    return "-f", tmp_path / "text", "-c", 128, "--chunks", 3


def figure(name, output):
    return float(re.search(rf"{name} *(-?[\d.]+)", output)[1])


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    """With enough layers for the mixes to differ, and down projections whose rows are no multiple of 256."""
    shape = {"hidden_size": 256, "num_attention_heads": 2, "num_key_value_heads": 1, "intermediate_size": 96}
    return converted(write_qwen(tmp_path_factory.mktemp("deep"), "qwen2_vl", num_hidden_layers=17, **shape))


@pytest.mark.parametrize("name", [name for name in MIXES if "Q" in name and name != "Q2_K_S"])  # it needs an imatrix
def test_the_types_and_errors_of_llama_quantize(deep, llama_tool, command, tmp_path, name):
    llama_tool("llama-quantize", deep.model, tmp_path / "theirs.gguf", name)
    assert command("quantize", deep.model, tmp_path / "ours.gguf", name).status == 0
    source, ours, theirs = (
        {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
        for path in (deep.model, tmp_path / "ours.gguf", tmp_path / "theirs.gguf")
    )
    for key, tensor in source.items():
        assert ours[key].tensor_type == theirs[key].tensor_type, key
        errors = [
            relative_error(gguf.dequantize(each[key].data, each[key].tensor_type), tensor.data)
            for each in (ours, theirs)
        ]
        assert errors[0] <= 1.005 * errors[1], key


def types_in(path):
    return {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}


@pytest.mark.parametrize("name", ["Q2_K", "Q2_K_S", "Q3_K_M", "IQ4_XS", "Q4_0"])
def test_the_types_of_llama_quantize_with_an_imatrix_and_few_value_heads(llama_tool, command, text, tmp_path, name):
    shape = {"hidden_size": 512, "num_key_value_heads": 1, "intermediate_size": 256, "num_hidden_layers": 9}
    model = converted(write_qwen(tmp_path / "model", "qwen2_vl", **shape)).model
    assert command("imatrix", "-m", model, *text, "-o", tmp_path / "i.gguf").status == 0
    flags = (
        "--imatrix",
        tmp_path / "i.gguf",
        "--tensor-type",
        r"blk\.3\.ffn_up=q5_1",
        "--output-tensor-type",
        "q8_0",
        model,
    )
    llama_tool("llama-quantize", *flags, tmp_path / "theirs.gguf", name)
    assert command("quantize", *flags, tmp_path / "ours.gguf", name).status == 0
    assert types_in(tmp_path / "ours.gguf") == types_in(tmp_path / "theirs.gguf")


@pytest.mark.parametrize("kind", ["qwen3", "qwen3_5_moe"])
def test_importance_matrices_go_both_ways(generated, llama_tool, command, text, tmp_path, kind):
    model = generated(kind).model
    paths = [tmp_path / name for name in ("ours.gguf", "exact.gguf", "theirs.gguf", "theirs.dat")]
    whole = "-m", model, *text[:-2], "--process-output"  # of a part of the text, qvl would take other chunks
    assert command("imatrix", *whole, "-o", paths[0]).status == 0
    assert command("imatrix", *whole, "--precision", "exact", "-o", paths[1]).status == 0
    llama_tool("llama-imatrix", *whole, "-ctk", "f32", "-ctv", "f32", "-fa", "off", "-o", paths[2])
    llama_tool("llama-imatrix", "-m", model, "--in-file", paths[2], "--output-format", "dat", "-o", paths[3])
    ours, exact, theirs = (
        {each.name: np.atleast_2d(each.data) for each in gguf.GGUFReader(path).tensors} for path in paths[:3]
    )
    for name in [name for name in theirs if name.endswith((".in_sum2", ".counts")) and "_shexp" not in name]:
        if not name.startswith("output."):  # qvl measures the head on the scored tokens alone
            assert relative_error(exact[name], theirs[name]) < 0.005, name
            # In 16 bits, a token whose router scores nearly tie may go to another expert, so the experts are summed.
            assert relative_error(ours[name].sum(axis=0), theirs[name].sum(axis=0)) < 0.02, name

    files = []
    for path in paths[2:]:
        assert command("quantize", "--imatrix", path, model, tmp_path / "q.gguf", "Q3_K_M").status == 0
        files.append(
            {
                each.name: dequantize(each.tensor_type.name, each.data)
                for each in gguf.GGUFReader(tmp_path / "q.gguf").tensors
            }
        )
    assert max(relative_error(files[0][name], files[1][name]) for name in files[0]) < 0.02
    # Q2_K_S needs an entry for every tensor, and neither tool measures Qwen3.5's MTP block.
    llama_tool(
        "llama-quantize", "--imatrix", paths[0], model, tmp_path / "q.gguf", "Q2_K_S" if kind == "qwen3" else "Q2_K"
    )


def test_calibration_beats_llama_quantize_on_real_weights(llama_tool, command, tmp_path):
    name = "Q4_K_M"
    model = from_hub(f"{SMOLLM}:auto")[0]
    (tmp_path / "calibration").write_text("\n".join(sorted(topics.values()))[:20000], "utf-8")
    (tmp_path / "test").write_text(Path(textwrap.__file__).read_text("utf-8")[:5000], "utf-8")
    calibration = tmp_path / "calibration", "--chunks", 6
    assert command("imatrix", "-m", model, "-f", *calibration, "-o", tmp_path / "i.gguf").status == 0
    llama_tool("llama-quantize", "--imatrix", tmp_path / "i.gguf", model, tmp_path / "theirs.gguf", name)
    assert command("quantize", model, tmp_path / "ours.gguf", name, "--calibration", *calibration).status == 0
    ours, theirs = (
        json.loads(command("perplexity", "-m", path, "--base-model", model, "-f", tmp_path / "test", "--json").out)
        | {"size": path.stat().st_size}
        for path in (tmp_path / "ours.gguf", tmp_path / "theirs.gguf")
    )
    assert ours["size"] <= theirs["size"] and ours["kl_divergence"] < 0.85 * theirs["kl_divergence"]


@pytest.mark.parametrize("how", ["Q4_K_M", "calibrated"])
def test_llama_cpp_runs_our_quantized_pair(qwen25, command, png, tmp_path, how):
    from tools.llama_peer import LlamaCpp

    files, pictures = [tmp_path / "m.gguf", tmp_path / "mmproj-m.gguf"], [picture(224, 112)]
    flags = ["Q4_K_M", "--mmproj-type", "Q4_K_M"]
    if how == "calibrated":
        flags = ["--size", "8M", "--calibration", png, "-p", "Hi"]
    assert command("quantize", qwen25.model, files[0], "--mmproj", qwen25.mmproj, *flags).status == 0
    model = qvl.load(*files, precision="exact")
    prompt = model.render("Hi", pictures).replace("<|vision_start|><|image_pad|><|vision_end|>", "<__media__>")
    with LlamaCpp(*files) as peer:
        assert relative_error(peer.read(prompt, pictures), model.logits("Hi", pictures, last=1)[0]) < 0.06


@pytest.mark.parametrize("name", [name for name, each in FORMATS.items() if each.block_values > 1])
def test_llama_cpp_reads_each_type_as_we_do(name):
    """Our grids come from the `gguf` package, so it cannot be their only witness."""
    import ctypes

    from llama_cpp import _ggml

    from qvl_kernels import Compute, Matrix, Program, look_up
    from tools.random_weights import random_blocks

    blocks, program = random_blocks(name, 64, 2048, np.random.default_rng(0)), Program(Compute())
    ours, theirs = look_up(program, Matrix(name, blocks), np.arange(64)), np.empty((64, 2048), np.float32)
    program.run()
    dequantize = getattr(_ggml.libggml, f"dequantize_row_{name.lower().replace('_k', '_K')}")
    dequantize(ctypes.c_void_p(blocks.ctypes.data), ctypes.c_void_p(theirs.ctypes.data), ctypes.c_int64(theirs.size))
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-6)


@pytest.mark.parametrize("which", ["SmolLM2", "Qwen2.5-VL"])
def test_perplexity(qwen25, llama_tool, command, text, which):
    path = from_hub(f"{SMOLLM}:f32")[0] if which == "SmolLM2" else qwen25.model
    outputs = (
        command("perplexity", "-m", path, *text).out,
        llama_tool("llama-perplexity", "-m", path, *text, stderr=True),
    )
    for name in ("Final estimate: PPL =", r"\+/-", r"\[1\]"):
        ours, theirs = (figure(name, each) for each in outputs)
        print(f"{name} qvl {ours}, llama.cpp {theirs}")
        assert ours == pytest.approx(theirs, 0.005)


def test_base_files_go_both_ways(qwen2, llama_tool, command, text, tmp_path):
    other = tmp_path / "other.gguf"  # in F32, so that both engines compute the same
    assert command("quantize", "--allow-requantize", converted(qwen2.folder, "q4_0").model, other, "F32").status == 0
    engines = (
        lambda *flags: command("perplexity", *flags, "--precision", "exact").out,
        lambda *flags: llama_tool("llama-perplexity", *flags),
    )
    reports = []
    for write in engines:
        write("-m", qwen2.model, *text, "--kl-divergence-base", tmp_path / "base")
        reports += [
            read("-m", other, "-c", 128, "--kl-divergence-base", tmp_path / "base", "--kl-divergence")
            for read in engines
        ]
    number = r" *-?\d+\.\d+"
    ours, theirs = (re.sub(number, "", report[report.index("chunk  ") :]).strip() for report in reports[:2])
    assert ours == theirs
    for name in (r"Mean    KLD:", r"99.0%   KLD:", r"Mean PPL\(base\) *:", "RMS Δp    :", "Same top p:"):
        figures = [figure(name, report) for report in reports]
        assert figures == pytest.approx([figures[0]] * 4, 0.02), name


def test_answers_are_scored_as_transformers_would(published, command, tmp_path):
    """SmolVLM's template leaves the space before an answer to the model."""
    from PIL import Image

    from tests.support.files import INVOICE
    from tests.support.truth import Transformers

    truth, image = Transformers(published("SmolVLM-256M-Instruct")), Image.open(INVOICE).crop((0, 0, 800, 150))
    inputs = truth.inputs([{"type": "image"}, {"type": "text", "text": "What is the invoice number?"}], [image])
    answer = truth.torch.tensor([truth.tokenizer.encode(" No. 4817.", add_special_tokens=False)])
    tokens = truth.torch.cat([inputs["input_ids"], answer], 1)
    with truth.torch.no_grad():
        logits = truth.model(input_ids=tokens, pixel_values=inputs["pixel_values"]).logits[0, -answer.shape[1] - 1 : -1]
    want = np.take_along_axis(log_softmax(logits.numpy()), answer.numpy().T, 1)
    image.save(tmp_path / "x.png")
    (tmp_path / "rows").write_text(
        json.dumps({"image": "x.png", "prompt": "What is the invoice number?", "answer": "No. 4817."})
    )
    flags = (
        "-hf",
        "HuggingFaceTB/SmolVLM-256M-Instruct",
        "--jsonl",
        tmp_path / "rows",
        "--precision",
        "exact",
        "--json",
    )
    assert json.loads(command("perplexity", *flags).out)["perplexity"] == pytest.approx(np.exp(-want.mean()), 1e-3)
