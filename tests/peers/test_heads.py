"""The forward passes of EAGLE-3 and of Qwen3.5's MTP block, against plain torch and against llama.cpp."""

import json

import numpy as np
import pytest

import qvl
from qvl.engine.sequence import SequenceState
from qvl.engine.speculative import drafters
from qvl.engine.steps import finish
from qvl.outputs.result import Timings
from tests.peers.test_families import EXACT, check_gap
from tests.peers.test_qwen import FAST, truth_of
from tests.support.checkpoints import case
from tests.support.drafts import converted_head, write_eagle3
from tests.support.numbers import relative_error
from tests.support.prompts import built

NEWEST, DEPTH = 77, 3


def ours(monkeypatch, files, draft, name, precision="exact"):
    """Through the engine: the logits of each guess after a prompt and `NEWEST`, and those guesses."""
    text, pictures, _ = case(name)
    model, rows, likeliest = (
        qvl.load(files.model, files.mmproj, draft=draft, precision=precision),
        [],
        drafters._likeliest,
    )
    runner, prompt = model._engine.runner, built(model, text, pictures)
    conversation = SequenceState(runner.decoder.new_cache(), draft_state=runner.drafter.new_draft_state())
    with monkeypatch.context() as patch:
        patch.setattr("qvl.engine.runner.PREFILL_TOKENS", 40)  # so that pairs span the chunks
        patch.setattr(drafters, "_likeliest", lambda logits: rows.append(logits.copy()) or likeliest(logits))
        finish(runner.prefill(conversation, prompt, Timings()))
        guesses = runner.drafter.draft_tokens(conversation.draft_state, conversation.token_keys, NEWEST)
        tokens = [next(guesses).token for _ in range(DEPTH)]
    return np.array(rows), tokens


def target_run(files, name):
    """transformers' tokens, embeddings, positions, and the input of each layer followed by the final norm's output."""
    import torch

    truth, (_, pictures, parts), seen, hooks = truth_of(files.folder), case(name), [], []
    language, inputs = truth.model.model.language_model, truth.inputs(parts, pictures)
    hooks += [
        each.register_forward_pre_hook(lambda _, given: seen.append(given[0].clone())) for each in language.layers
    ]
    hooks.append(language.norm.register_forward_hook(lambda *given: seen.append(given[2])))
    hooks.append(language.rotary_emb.register_forward_pre_hook(lambda _, given: positions.append(given[1][-3:, 0])))
    positions = []
    with torch.no_grad():
        truth.model(**inputs)
    for hook in hooks:
        hook.remove()
    return inputs["input_ids"][0], positions[0], seen


def theirs(head, embed, embeddings, features, positions, tokens):
    """Without a cache: each guess reads everything anew."""
    import torch

    rows, embeddings = [], embeddings[:, 1:]
    with torch.no_grad():
        for token in (NEWEST, *tokens[:-1]):
            embeddings = torch.cat([embeddings, embed(torch.tensor([[token]]))], 1)
            logits, own = head(embeddings, features, positions)
            rows.append(logits[0, -1].numpy())
            features, positions = (
                torch.cat([features, own[:, -1:]], 1),
                torch.cat([positions, positions[:, -1:] + 1], 1),
            )
    return np.array(rows)


HEADS = {
    "Qwen3-VL": ("qwen3", {}),
    "Qwen2.5-VL": ("qwen25", {}),
    "own embeddings, counted positions, normed residual": (
        "qwen3",
        {"own_embeddings": True, "rope_scaling": None, "norm_before_residual": True},
    ),
}


@pytest.mark.parametrize("name", ["no picture", "two pictures"])
@pytest.mark.parametrize("variant", HEADS)
def test_eagle3_agrees_with_torch(request, monkeypatch, tmp_path, variant, name):
    import safetensors.torch
    import torch

    from tests.support.torch_heads import Eagle3

    files = request.getfixturevalue(HEADS[variant][0])
    folder = write_eagle3(tmp_path / "head", files, **HEADS[variant][1])
    tensors, head = (
        safetensors.torch.load_file(folder / "model.safetensors"),
        Eagle3(json.loads((folder / "config.json").read_text())),
    )
    table = tensors.pop("embed_tokens.weight", truth_of(files.folder).model.get_input_embeddings().weight)
    head.load_state_dict({key: each for key, each in tensors.items() if key != "t2d"})
    ids, positions, entering = target_run(files, name)
    embeddings = torch.where(
        (ids == truth_of(files.folder).model.config.image_token_id)[:, None], entering[0], table[ids]
    )
    positions = positions if head.config["rope_scaling"] else torch.arange(len(ids)).expand(3, -1)
    features = head.fc(torch.cat([entering[each] for each in (0, 2, 1)], -1))

    for precision, bound in (("exact", EXACT), ("fast", FAST)):
        got, tokens = ours(monkeypatch, files, converted_head(folder), name, precision)
        want = theirs(head, table.__getitem__, embeddings, features, positions, tokens)
        print(f"relative error, {precision}: {relative_error(got, want):.1e}")
        assert relative_error(got, want) < bound
        assert tokens == [row + int(head.d2t[row]) for row in got.argmax(1)]


@pytest.mark.parametrize("name", ["no picture", "two pictures"])
@pytest.mark.parametrize("kind", ["qwen3_5", "qwen3_5_moe"])
def test_mtp_agrees_with_torch(generated, monkeypatch, kind, name):
    import safetensors.torch

    from tests.support.torch_heads import MultiTokenPrediction

    files, target = generated(kind), truth_of(generated(kind).folder).model
    head = MultiTokenPrediction(target, safetensors.torch.load_file(files.folder / "model.safetensors"))
    (_, positions, entering), (got, tokens) = target_run(files, name), ours(monkeypatch, files, None, name)
    want = theirs(head, target.get_input_embeddings(), entering[0], entering[-1], positions, tokens)
    print(f"relative error: {relative_error(got, want):.1e}")
    assert relative_error(got, want) < EXACT


def test_llama_cpp_agrees_on_our_eagle3_file(qwen3, monkeypatch, tmp_path):
    from tools.llama_head import LlamaHead

    path = converted_head(write_eagle3(tmp_path / "head", qwen3, own_embeddings=True), target=qwen3)
    (ids, _, entering), (got, tokens) = target_run(qwen3, "no picture"), ours(monkeypatch, qwen3, path, "no picture")
    with LlamaHead(path) as peer:
        features = peer.fused(np.hstack([entering[each][0] for each in (0, 2, 1)]))
        want = peer.draft_logits([*ids[1:].tolist(), NEWEST], features, tokens[:-1])
    check_gap(got, want[:, np.isfinite(want[0])])
    assert want.argmax(1).tolist() == tokens


@pytest.mark.parametrize("kind", ["qwen3_5", "qwen3_5_moe"])
def test_llama_cpp_agrees_on_our_mtp_block(generated, monkeypatch, kind):
    from tools.llama_head import LlamaHead

    files = generated(kind)
    (ids, _, entering), (got, tokens) = target_run(files, "no picture"), ours(monkeypatch, files, None, "no picture")
    with LlamaHead(files.model, mtp=True) as peer:
        np.testing.assert_allclose(peer.features_of(ids.tolist()), entering[-1][0], atol=0.05)
        check_gap(got, peer.draft_logits([*ids[1:].tolist(), NEWEST], entering[-1][0].numpy(), tokens[:-1]))
