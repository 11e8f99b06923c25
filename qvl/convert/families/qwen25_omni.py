"""Converts Qwen2.5-Omni checkpoints. The mmproj holds both the vision tower and the audio tower."""

import numpy as np

from qvl.convert.checkpoint import Checkpoint
from qvl.convert.families.qwen25_vl import plan_windowed_tower
from qvl.convert.names import in_blocks, renamed
from qvl.convert.plan import GgufPlan, PlannedTensor
from qvl.convert.spec import FamilyConverter
from qvl.models.families.qwen25_omni import POSITIONS_PER_SECOND, QWEN25_OMNI, WINDOW_FRAMES

_AUDIO_PREFIX = "audio_tower."
_AUDIO_NAMES = {"conv1": "a.conv1d.1", "conv2": "a.conv1d.2", "ln_post": "a.post_ln", "proj": "mm.a.fc"} | in_blocks(
    "layers",
    "a.blk",
    {"self_attn_layer_norm": "ln1", "final_layer_norm": "ln2", "fc1": "ffn_up", "fc2": "ffn_down"}
    | {f"self_attn.{name}_proj": f"attn_{name}" for name in ("q", "k", "v", "out")},
)


def _sinusoids(count: int, width: int) -> PlannedTensor:
    """Plan the audio tower's sinusoidal position embeddings.

    transformers computes them at run time, but llama.cpp reads them from the file.
    """
    angles = np.arange(count)[:, None] * np.geomspace(1, 1e-4, width // 2)
    return PlannedTensor("a.position_embd.weight", (count, width), lambda: np.hstack([np.sin(angles), np.cos(angles)]))


def _plan_projector(checkpoint: Checkpoint, stored_names: dict[str, str]) -> GgufPlan:
    config = checkpoint.config | (checkpoint.config.get("audio_config") or {})
    fixed_settings = {
        "n_window": WINDOW_FRAMES // 2,
        "activation_function": "gelu",
        "position_id_per_seconds": POSITIONS_PER_SECOND,
    }
    for key, value in fixed_settings.items():
        if config.get(key, value) != value:
            raise checkpoint.error(f"it has {key} {config[key]}, and an mmproj can only describe {value}")
    audio = {
        short.removeprefix(_AUDIO_PREFIX): key for short, key in stored_names.items() if short.startswith(_AUDIO_PREFIX)
    }
    plan = plan_windowed_tower(
        checkpoint, {short: key for short, key in stored_names.items() if not short.startswith(_AUDIO_PREFIX)}
    )
    audio.pop("audio_bos_eos_token.weight", None)  # no forward pass uses it
    # The convolutions' biases are stored as columns, [width, 1].
    tensors = [
        tensor.part(tensor.name, np.s_[:, None]) if "conv1d" in tensor.name and len(tensor.shape) == 1 else tensor
        for tensor in renamed(checkpoint, audio, _AUDIO_NAMES)
    ]
    shapes = {tensor.name: tensor.shape for tensor in tensors}
    width, mel_bins, _ = shapes["a.conv1d.1.weight"]
    keys = {
        "embedding_length": width,
        "feed_forward_length": shapes["a.blk.0.ffn_up.weight"][0],
        "block_count": sum(name.endswith("ln1.weight") for name in shapes),
        "projection_dim": shapes["mm.a.fc.weight"][0],
        "attention.head_count": config.get("encoder_attention_heads", 20),
        "attention.layer_norm_epsilon": 1e-5,
        "num_mel_bins": mel_bins,
    }
    metadata = {"clip.projector_type": "qwen2.5o", "clip.has_audio_encoder": True}
    metadata |= {f"clip.audio.{key}": value for key, value in keys.items()}
    positions = _sinusoids(config.get("max_source_positions", 1500), width)
    return GgufPlan("clip", plan.metadata | metadata, [*plan.tensors, *tensors, positions])


CONVERTER = FamilyConverter(QWEN25_OMNI, _plan_projector)
