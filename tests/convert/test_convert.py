import json
import shutil
import tracemalloc

import gguf
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import qvl
from qvl.files.gguf import GgufFile
from tests.support.checkpoints import IDS, MERGES, ORDINARY, TEMPLATE, VOCABULARY, converted, write_json, write_qwen
from tests.support.files import keys_of


@pytest.fixture
def folder(qwen25, tmp_path):
    return shutil.copytree(qwen25.folder, tmp_path / "tiny", ignore=shutil.ignore_patterns("gguf"))


def change_json(folder, name, **changes):
    write_json(folder, {name: json.loads((folder / name).read_text()) | changes})


def change_tensors(folder, change):
    tensors = safetensors.numpy.load((folder / "model.safetensors").read_bytes())
    safetensors.numpy.save_file(change(tensors), folder / "model.safetensors")


def test_the_command_prints_what_it_wrote(command, folder, tmp_path):
    change_tensors(folder, lambda tensors: {name: each.astype(ml_dtypes.bfloat16) for name, each in tensors.items()})
    status, out, _ = command("convert", folder, "--outdir", tmp_path / "new" / "out")
    names = ["tiny-BF16.gguf", "mmproj-tiny-BF16.gguf"]
    assert (status, out.splitlines()) == (0, [str(tmp_path / "new" / "out" / name) for name in names])
    assert {path.name for path in (tmp_path / "new" / "out").iterdir()} == set(names)
    want = safetensors.numpy.load_file(folder / "model.safetensors")["model.layers.1.mlp.up_proj.weight"]
    assert GgufFile(out.splitlines()[0]).tensor("blk.1.ffn_up.weight").data.tobytes() == want.tobytes()


@pytest.mark.parametrize(
    ("outtype", "patch", "down", "others"),
    [("f16", "F16", "F16", "F16"), ("bf16", "F32", "BF16", "BF16"), ("q8_0", "F32", "F16", "Q8_0")],
)
def test_tensor_types_are_those_of_published_files(folder, outtype, patch, down, others):
    types = {
        tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(converted(folder, outtype).mmproj).tensors
    }
    names = ("v.patch_embd.weight.1", "v.blk.0.ffn_down.weight", "mm.0.weight", "v.blk.0.ln1.weight", "mm.0.bias")
    assert [types[name] for name in names] == [patch, down, others, "F32", "F32"]
    assert len(types) == 7 + 4 * 16


def test_current_names_and_config_give_the_same_files(qwen25, folder):
    def current(name):
        return f"model.{name}" if name.startswith("visual") else name.replace("model.", "model.language_model.")

    change_tensors(folder, lambda tensors: {current(name): each for name, each in tensors.items()})
    text = json.loads((folder / "config.json").read_text())
    text["rope_parameters"] = {
        "rope_type": "default",
        "rope_theta": text.pop("rope_theta"),
        "mrope_section": text.pop("rope_scaling")["mrope_section"],
    }
    top = {key: text.pop(key) for key in ("model_type", "vision_config", "tie_word_embeddings")}
    images = {"image_processor": {"size": {"shortest_edge": 3136, "longest_edge": 12845056}}}
    write_json(
        folder,
        {
            "config.json": top | {"text_config": text | {"model_type": "qwen2_5_vl_text"}},
            "processor_config.json": images,
        },
    )
    (folder / "preprocessor_config.json").unlink()
    files = converted(folder)
    assert (files.model.read_bytes(), files.mmproj.read_bytes()) == (
        qwen25.model.read_bytes(),
        qwen25.mmproj.read_bytes(),
    )


def test_the_template_is_found_wherever_it_is_kept(folder):
    def found():
        return GgufFile(converted(folder).model).metadata["tokenizer.chat_template"]

    change_json(folder, "tokenizer_config.json", chat_template=[{"name": "default", "template": "tokenizer"}])
    change_json(folder, "chat_template.json", chat_template="processor")
    (folder / "chat_template.jinja").write_text("jinja")
    for want, name in (
        ("jinja", "chat_template.jinja"),
        ("processor", "chat_template.json"),
        ("tokenizer", "tokenizer_config.json"),
    ):
        assert found() == want
        (folder / name).unlink()


def test_added_tokens_pixel_limits_and_sampling_defaults_are_kept(folder):
    change_json(folder, "tokenizer_config.json", added_tokens_decoder={"285": {"content": "<new>", "special": False}})
    change_json(folder, "preprocessor_config.json", min_pixels=7840, max_pixels=78400)
    write_json(
        folder,
        {
            "generation_config.json": {
                "temperature": 0.5,
                "top_k": 1,
                "top_p": 0.25,
                "repetition_penalty": 1.5,
                "eos_token_id": [IDS["x"]],
            }
        },
    )
    files = converted(folder)
    model = qvl.load(files.model, files.mmproj)
    assert model.tokenize("<new>") == [285]
    assert (model._engine.runner.projector.min_tokens, model._engine.runner.projector.max_tokens) == (10, 100)
    defaults = model._engine.defaults
    assert (defaults.temperature, defaults.top_k, defaults.top_p, defaults.repeat_penalty) == (0.5, 1, 0.25, 1.5)
    assert model.generate("Hi", logit_bias={IDS["x"]: 99}, max_tokens=3).finish_reason == "stop"


def test_a_tokenizer_in_vocab_and_merges_files(qwen25, folder):
    (folder / "tokenizer.json").unlink()
    write_json(
        folder,
        {
            "vocab.json": {text: IDS[text] for text in ORDINARY},
            "added_tokens.json": dict(list(IDS.items())[len(ORDINARY) :]),
        },
    )
    (folder / "merges.txt").write_text("\n".join(["#version: 0.2", *MERGES, ""]), "utf-8")
    assert converted(folder).model.read_bytes() == qwen25.model.read_bytes()


@pytest.mark.parametrize(
    ("changes", "fact"),
    [
        *(
            ({"quantization_config": {"quant_method": name.lower()}}, name)
            for name in ("FP8", "AWQ", "GPTQ", "bitsandbytes")
        ),
        ({"model_type": "gemma3"}, "gemma3"),
        ({"rope_scaling": {"type": "longrope", "factor": 2}}, "longrope"),
        ({"tie_word_embeddings": False}, "lm_head"),
    ],
    ids=str,
)
def test_what_cannot_be_converted_is_refused_by_name(command, folder, tmp_path, changes, fact):
    change_json(folder, "config.json", **changes)
    status, out, err = command("convert", folder, "--outdir", tmp_path / "out")
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert fact in err and str(folder) in err
    assert not (tmp_path / "out").exists()


def test_only_the_weights_that_transformers_reads_count(qwen25, folder):
    safetensors.numpy.save_file({"model.norm.weight": np.zeros(512, np.float32)}, folder / "model_old.safetensors")
    write_json(folder, {"model.safetensors.index.json": {"weight_map": {"model.norm.weight": "gone.safetensors"}}})
    assert converted(folder).model.read_bytes() == qwen25.model.read_bytes()


def test_a_checkpoint_that_does_not_sample_stays_greedy(folder):
    write_json(folder, {"generation_config.json": {"do_sample": False, "temperature": 1.0}})
    assert qvl.load(converted(folder).model)._engine.defaults.temperature == 0


def test_damaged_checkpoints(folder):
    change_tensors(
        folder, lambda tensors: tensors | {"model.layers.0.mlp.up_proj.lora_A.weight": np.zeros((2, 2), np.float32)}
    )
    with pytest.raises(qvl.QvlError, match="lora_A"):
        converted(folder)
    (folder / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:-9])
    with pytest.raises(qvl.QvlError, match=r"model\.safetensors is missing or damaged"):
        converted(folder)


def test_a_failure_in_the_second_file_leaves_neither(folder):
    change_tensors(
        folder, lambda tensors: tensors | {"visual.merger.mlp.2.weight": tensors["visual.merger.mlp.2.weight"] * 1e7}
    )
    with pytest.raises(qvl.QvlError, match="--outtype bf16"):
        converted(folder, "f16")
    assert not list((folder / "gguf").iterdir())


def test_one_tensor_is_in_memory_at_a_time(tmp_path):
    folder = write_qwen(tmp_path / "deep", num_hidden_layers=24)
    tracemalloc.start()
    converted(folder, "f16")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < (folder / "model.safetensors").stat().st_size / 5


def test_an_added_token_without_an_embedding_is_left_out_unless_the_template_writes_it(folder):
    write_json(folder, {"added_tokens.json": {"<end_of_utterance>": VOCABULARY}})
    assert qvl.load(converted(folder).model).logits("Hi").shape[1] == VOCABULARY
    write_json(folder, {"chat_template.json": {"chat_template": TEMPLATE + "<end_of_utterance>"}})
    with pytest.raises(qvl.QvlError, match="<end_of_utterance>"):
        converted(folder)


@pytest.mark.parametrize(
    ("front", "want"),
    [
        (
            "license: other\nlicense_name: qwen\nlicense_link: https://example.org/L\nbase_model:\n- Qwen/Base\n- /a/b",
            {"license": "other", "license.name": "qwen", "license.link": "https://example.org/L", "base_model.count": 1}
            | {"base_model.0.name": "Base", "base_model.0.organization": "Qwen"}
            | {"base_model.0.repo_url": "https://huggingface.co/Qwen/Base"},
        ),
        ("license: [mit, cc0-1.0]", {"license": "mit,cc0-1.0"}),
        ("license: [", {}),
    ],
)
def test_the_licence_and_the_base_model_come_from_the_card(qwen2, command, tmp_path, front, want):
    folder = shutil.copytree(qwen2.folder, tmp_path / "tiny", ignore=lambda *_: ["gguf"])
    (folder / "README.md").write_bytes(f"---\n{front}\n---\n# Tiny".replace("\n", "\r\n").encode())
    status, out, err = command("convert", folder, "--outdir", tmp_path)
    assert status == 0 and ("cannot be read" in err) == (not want)
    for path in out.split():
        keys = {key.removeprefix("general."): value for key, value in keys_of(gguf.GGUFReader(path)).items()}
        assert {key: value for key, value in keys.items() if key.startswith(("license", "base_model"))} == want
