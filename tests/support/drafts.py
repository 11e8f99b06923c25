"""Small EAGLE-3 checkpoints with random weights, in AngelSlim's layout, and a drafter that knows the answer."""

import json

import numpy as np
import safetensors.numpy

from qvl.convert import convert
from qvl.engine.speculative import drafters
from qvl.files.gguf import GgufFile
from tests.support.checkpoints import VOCABULARY, random_tensors, write_json

DRAFT_VOCABULARY = 96


def write_eagle3(folder, target, own_embeddings=False, **changes):
    """For the `Generated` target. Its toy depth would make the usual layers 2, 2 and 1."""
    theirs = json.loads((target.folder / "config.json").read_text())
    theirs |= theirs.get("text_config", {})
    config = {
        "model_type": "llama",
        "architectures": ["Eagle3LlamaForCausalLM"],
        "num_hidden_layers": 1,
        "intermediate_size": 320,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 128,
        "rms_norm_eps": 1e-6,
        "draft_vocab_size": DRAFT_VOCABULARY,
        "tie_word_embeddings": True,
        "aux_hidden_states_layer_ids": [-1, 1, 0],
        **{key: theirs.get(key) for key in ("hidden_size", "vocab_size", "rope_theta", "rope_scaling")},
    } | changes
    width = config["hidden_size"]
    shapes = {"self_attn.o_proj": (config["hidden_size"], 512)}
    shapes |= {f"self_attn.{name}_proj": (rows, 2 * width) for name, rows in zip("qkv", (512, 256, 256), strict=True)}
    shapes |= {"mlp.gate_proj": (320, width), "mlp.up_proj": (320, width), "mlp.down_proj": (width, 320)}
    shapes = {f"midlayer.{name}": shape for name, shape in shapes.items()}
    shapes |= {"fc": (width, 3 * theirs["hidden_size"]), "lm_head": (DRAFT_VOCABULARY, width)}
    shapes |= {"embed_tokens": (VOCABULARY, width)} if own_embeddings else {}
    norms = ["norm", *(f"midlayer.{name}" for name in ("input_layernorm", "hidden_norm", "post_attention_layernorm"))]
    tensors = random_tensors(
        {name: (shape, False) for name, shape in shapes.items()}, dict.fromkeys(norms, (width, False)), 60
    )
    tokens = np.sort(np.random.default_rng(0).choice(256, DRAFT_VOCABULARY, replace=False))
    tensors |= {"d2t": tokens - np.arange(DRAFT_VOCABULARY), "t2d": np.isin(np.arange(VOCABULARY), tokens)}
    write_json(folder, {"config.json": config})
    safetensors.numpy.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def converted_head(folder, outtype="f32", target=None):
    return convert(folder, folder.name, folder / "gguf", outtype, target=target and GgufFile(target.model))[0]


def make_mostly_right(monkeypatch, model, prompt_tokens, answer):
    """Random weights guess nothing. The drafter still runs, but three in four of its guesses become the truth."""
    drafter = model._engine.runner.drafter
    own = drafter.draft_tokens

    def guesses(draft_state, keys, newest):
        for at, guess in enumerate(own(draft_state, keys, newest), len(keys) + 1 - prompt_tokens):
            yield drafters.DraftToken(answer[at], 0.9) if at % 4 and at < len(answer) else guess

    monkeypatch.setattr(drafter, "draft_tokens", guesses)
