"""What needs no peer of the newer families' checks. Their answers are held to transformers' in the second tier."""

import dataclasses
import json
import re

import gguf
import numpy as np
import pytest
import safetensors.numpy

import qvl
from qvl.engine import runner
from tests.support.checkpoints import TEMPLATE, case, converted, picture, write_json
from tests.support.families import TILE, WITH_PICTURES, write_family
from tests.support.files import rewritten
from tests.support.numbers import log_softmax, relative_error
from tests.support.serving import server_in_thread
from tools.client import CHAT, user

FAMILIES = WITH_PICTURES[:5]


def exact_logits(model, mmproj=None):
    return qvl.load(model, mmproj, precision="exact").logits("What is it?", [picture(200, 90)] if mmproj else [])


@pytest.mark.slow
@pytest.mark.parametrize("kind", FAMILIES)
def test_exact_answers_do_not_depend_on_pieces_caches_or_the_batch(generated, monkeypatch, kind):
    (text, pictures, _), files = case("two pictures"), generated(kind)
    model = qvl.load(files.model, files.mmproj, precision="exact")
    whole = model.logits(text, pictures)
    for rows in (1, 7):
        monkeypatch.setattr(runner, "LOGIT_ROWS", rows)
        np.testing.assert_array_equal(model.logits(text, pictures), whole)
    alone = qvl.load(files.model, files.mmproj, precision="exact", cache_ram=0, vision_cache_ram=0)
    requests = [{"prompt": each, "images": pictures[: len(each) % 3]} for each in ("a", "ab", "abc", "abcd")]
    options = {"max_tokens": 8, "seed": 0, "logprobs": True}
    want = [alone.generate(**each, **options).logprobs for each in requests]
    assert [each.logprobs for each in model.generate_batch(requests, **options)] == want


@pytest.mark.slow
@pytest.mark.parametrize("kind", FAMILIES)
def test_the_tools_and_the_server_take_each_family(generated, command, tmp_path, kind):
    source, files = generated(kind), (tmp_path / "m.gguf", tmp_path / "mmproj.gguf")
    for each in zip((source.model, source.mmproj), files, strict=True):
        assert command("quantize", *each, "Q8_0").status == 0
    floats = []
    for original, path in zip((source.model, source.mmproj), files, strict=True):
        values = {each.name: gguf.dequantize(each.data, each.tensor_type) for each in gguf.GGUFReader(path).tensors}
        assert all(relative_error(values[each.name], each.data) < 0.01 for each in gguf.GGUFReader(original).tensors)
        floats.append(rewritten(original, tmp_path / f"floats-{path.stem}", edit=lambda all: all.update(values)))  # noqa: B023
    assert files[0].stat().st_size < 0.3 * source.model.stat().st_size
    assert relative_error(exact_logits(*files), exact_logits(*floats)) < 1e-5

    facts = [json.loads(command("inspect", each, "--json").out) for each in files]
    assert [each["fits"]["files"] for each in facts] == [[str(files[1])], [str(files[0])]]
    assert (facts[0]["layers"], facts[0]["experts"]) == (6 if "3_5" in kind else 4, 12 if "moe" in kind else None)
    assert facts[0]["family"] == facts[1]["family"] and command("inspect", files[1]).status == 0

    (text := tmp_path / "text.txt").write_text("Is there a thing in the theatre? " * 12)
    status, out, _ = command(
        "perplexity", "-m", source.model, "-f", text, "-c", 64, "--precision", "exact", "--diagnose"
    )
    tokens, model = qvl.load(source.model).tokenize(text.read_text()), qvl.load(source.model, precision="exact")
    chunks = np.reshape(tokens[: len(tokens) // 64 * 64], (-1, 64)).tolist()
    losses = [-log_softmax(model.logits(chunk))[range(32, 63), chunk[33:]] for chunk in chunks]
    assert status == 0 and float(re.search(r"PPL = ([\d.]+)", out)[1]) == pytest.approx(np.exp(np.mean(losses)), 1e-4)

    model = qvl.load(source.model, source.mmproj, precision="exact")
    with server_in_thread(model) as server:
        asked = {"max_tokens": 6, "temperature": 0}
        _, reply = server.ask(CHAT, {"messages": [user(picture(256, 160), "Hi")], **asked})
    assert reply["choices"][0]["message"]["content"] == model.generate("Hi", [picture(256, 160)], **asked).text


@pytest.mark.parametrize("kind", ["qwen3_5", "qwen3_5_moe"])
def test_files_with_and_without_the_block_for_multi_token_prediction(generated, tmp_path, kind):
    model, name = generated(kind).model, kind.replace("_", "")

    def keeping(pattern):
        return lambda tensors: [tensors.pop(each) for each in list(tensors) if re.match(pattern, each)]

    keys = {f"{name}.block_count": 6, f"{name}.nextn_predict_layers": None}
    without = rewritten(model, tmp_path / "a.gguf", keys, keeping(r"blk\.6\."))
    assert without.stat().st_size < 0.9 * model.stat().st_size
    np.testing.assert_array_equal(exact_logits(without), exact_logits(model))
    with pytest.raises(qvl.QvlError, match="only a model's block for multi-token prediction"):
        qvl.load(rewritten(model, tmp_path / "mtp.gguf", edit=keeping(r"blk\.[0-5]\.")))


def test_experts_with_gate_and_up_in_one_tensor(generated, tmp_path):
    def fuse(tensors):
        for name in [name for name in tensors if "gate_exps" in name]:
            halves = tensors.pop(name), tensors.pop(name.replace("gate", "up"))
            tensors[name.replace("gate", "gate_up")] = np.concatenate(halves, axis=1)

    model = generated("qwen3_5_moe").model
    np.testing.assert_array_equal(exact_logits(rewritten(model, tmp_path / "m.gguf", edit=fuse)), exact_logits(model))


def test_internvl_in_its_makers_layout_converts_to_the_same_model(generated, tmp_path):
    folder, files = write_family(tmp_path / "original", "internvl"), generated("internvl")
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    for name in [name for name in tensors if "attention.q_proj" in name]:
        parts = [tensors.pop(name.replace("q_proj", f"{each}_proj")) for each in "qkv"]
        tensors[name.replace("attention.q_proj", "attn.qkv")] = np.concatenate(parts)
    names = {"vision_tower": "vision_model", "layer.": "layers.", "cls_token": "class_embedding", "lambda_": "ls"}
    names |= {"position_embeddings": "position_embedding", "patch_embeddings.projection": "patch_embedding"}
    names |= {"layernorm_before": "norm1", "layernorm_after": "norm2", "attention.projection_layers": "attn.proj"}
    names |= {
        f"multi_modal_projector.{old}": f"mlp1.{new}"
        for old, new in (("layer_norm", 0), ("linear_1", 1), ("linear_2", 3))
    }
    for old, new in names.items():
        tensors = {name.replace(old, new): values for name, values in tensors.items()}
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config |= {"model_type": "internvl_chat", "llm_config": config.pop("text_config"), "max_dynamic_patch": 12}
    text_only = "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}{% endfor %}"
    template = (
        f"<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n{text_only}{{{{ '<|im_start|>assistant\n' }}}}"
    )
    write_json(
        folder,
        {"config.json": config, "preprocessor_config.json": {}, "chat_template.json": {"chat_template": template}},
    )
    original = converted(folder)
    np.testing.assert_array_equal(
        exact_logits(original.model, original.mmproj), exact_logits(files.model, files.mmproj)
    )

    write_json(folder, {"config.json": config | {"llm_config": {"model_type": "internlm2"}}})
    with pytest.raises(qvl.QvlError, match="built on Qwen"):
        converted(folder)


@pytest.mark.parametrize(
    ("budget", "size", "tiles"),
    [
        ({}, (1000, 750), (4, 3)),
        ({}, (40, 40), (1, 1)),
        ({"image_max_tokens": 9 * 7}, (1000, 750), (3, 2)),
        ({"image_max_tokens": 9 * 3 - 1}, (1000, 300), (1, 1)),
        ({"image_min_tokens": 9 * 4}, (40, 40), (2, 2)),
        ({"image_min_tokens": 9 * 17}, (40, 40), (4, 4)),
    ],
)
def test_internvl_keeps_its_tiles_within_a_budget(generated, budget, size, tiles):
    model = qvl.load(generated("internvl").model, generated("internvl").mmproj, **budget)
    [read], count = model.generate("Hi", [picture(*size)], max_tokens=1).pictures, tiles[0] * tiles[1]
    assert dataclasses.astuple(read)[1:] == ((TILE * tiles[0], TILE * tiles[1]), 9 * (count + (count > 1)))


@pytest.mark.parametrize(
    ("kind", "keys", "edit", "fact"),
    [
        ("qwen3_moe", {"qwen3moe.expert_used_count": 13}, None, "expert_used_count is 13"),
        ("qwen3_moe", {"qwen3moe.expert_count": 16}, None, "ffn_gate_exps"),
        ("qwen3_5", {"qwen35.ssm.group_count": 4}, None, "cannot share 4"),
        ("qwen3_5", {"qwen35.ssm.state_size": 100}, None, "size is 100"),
        ("qwen3_5", {"qwen35.nextn_predict_layers": None}, None, "nextn"),
        ("qwen3_5", {}, lambda all: all.pop("blk.1.ssm_dt.bias"), "ssm_dt.bias"),
        ("qwen3_5", {}, lambda all: np.negative(all["blk.0.ssm_a"], all["blk.0.ssm_a"]), "ssm_a"),
        ("qwen3_5_moe", {}, lambda all: all.pop("blk.2.ffn_gate_shexp.weight"), "ffn_gate_shexp"),
    ],
)
def test_damaged_files_are_refused(generated, tmp_path, kind, keys, edit, fact):
    with pytest.raises(qvl.QvlError, match=fact):
        qvl.load(rewritten(generated(kind).model, tmp_path / "m.gguf", keys, edit))


def test_files_that_do_not_fit_are_refused(qwen3, qwen2, generated, tmp_path):
    without_norm = rewritten(qwen3.model, tmp_path / "a.gguf", edit=lambda all: all.pop("blk.1.attn_k_norm.weight"))
    shallower = rewritten(qwen3.model, tmp_path / "b.gguf", {"qwen3vl.n_deepstack_layers": 2})
    for model, mmproj, fact in (
        (without_norm, None, "attn_k_norm"),
        (shallower, qwen3.mmproj, "3 deepstack features"),
        (qwen3.model, qwen2.mmproj, "another family"),
        (qwen2.model, qwen3.mmproj, "another family"),
        (generated("qwen3_5").model, qwen3.mmproj, "another family"),
        (qwen3.model, generated("qwen3_5").mmproj, "another family"),
        (generated("qwen2").model, generated("internvl").mmproj, "no token <IMG_CONTEXT>"),
    ):
        with pytest.raises(qvl.QvlError, match=fact):
            qvl.load(model, mmproj)


def test_a_late_system_message_is_never_dropped(qwen3):
    messages = [{"role": role, "content": role * 2} for role in ("user", "developer", "user")]
    assert "developerdeveloper" in qvl.load(qwen3.model).render(messages)
    dropping = TEMPLATE.replace(
        "in messages %}", "in messages if message.role != 'system' or message is sameas messages[0] %}"
    )
    refusing = "{{ raise_exception('No.') if messages[1:] | selectattr('role', 'eq', 'system') | list }}" + TEMPLATE
    for template in (dropping, refusing):
        model = qvl.load(qwen3.model, chat_template=template)
        assert "<|im_start|>user\ndeveloperdeveloper<|im_end|>" in model.render(messages)
        assert "system\nBe brief.\n\ndeveloperdeveloper<" in model.render(
            [{"role": "system", "content": "Be brief."}, *messages[1:]]
        )


def test_a_checkpoint_without_its_processor_gets_its_familys_normalization(generated, tmp_path):
    (write_family(tmp_path / "tuned", "qwen3_5") / "preprocessor_config.json").unlink()
    files = converted(tmp_path / "tuned"), generated("qwen3_5")
    logits = [qvl.load(each.model, each.mmproj, image_min_tokens=4).logits("Hi", [picture(96, 64)]) for each in files]
    np.testing.assert_array_equal(*logits)
