"""Detects GGUF keys that ask for arithmetic which qvl lacks. Ignoring one would silently give wrong answers."""

import re
from typing import Any, NamedTuple

import numpy as np

from qvl.files.gguf import GgufFile, describe_value


class Feature(NamedTuple):
    """A model feature that qvl does not support, and that a GGUF key turns on."""

    description: str
    off_values: tuple[Any, ...] = ()  # the values, or whole lists of them, with which the key changes nothing


# A name that ends in a dot stands for every key that starts with it. ARCH stands for the file's architecture.
UNSUPPORTED = {
    "prism.hadamard.": Feature("weights that are rotated by a Hadamard transform"),
    "ARCH.attention.causal": Feature("bidirectional attention, as embedding models do", (True,)),
    "ARCH.attention.clamp_kqv": Feature("clamped queries, keys and values", (0,)),
    "ARCH.attention.max_alibi_bias": Feature("ALiBi positions", (0,)),
    "ARCH.attention.rope_pattern": Feature("layers without RoPE", (1,)),
    "ARCH.attention.scale": Feature("its own scale of attention scores", (0,)),
    "ARCH.attn_logit_softcapping": Feature("soft-capped attention scores", (0,)),
    "ARCH.classifier.": Feature("a classifier of other labels than yes and no, in that order", (["yes", "no"],)),
    "ARCH.classifier_free_guidance": Feature("classifier-free guidance", (0,)),
    "ARCH.decision.": Feature("a decision head"),
    "ARCH.deepstack_mapping": Feature("deepstack features at layers of its own choice"),
    "ARCH.embedding_scale": Feature("scaled embeddings", (0, 1)),
    "ARCH.expert_gating_func": Feature("routing of experts by another function than softmax", (0, 1)),
    "ARCH.expert_group_count": Feature("experts in groups", (0, 1)),
    "ARCH.expert_weights_norm": Feature("experts' weights that are not normalized", (True,)),
    "ARCH.expert_weights_scale": Feature("scaled experts' weights", (0, 1)),
    "ARCH.final_logit_softcapping": Feature("soft-capped logits", (0,)),
    "ARCH.hidden_activation": Feature("another activation than SiLU", ("silu", "swiglu", "swish")),
    "ARCH.logit_scale": Feature("scaled logits", (0, 1)),
    "ARCH.norm_before_fc": Feature("a norm before the draft's first layer", (False,)),
    "ARCH.residual_scale": Feature("scaled residuals", (0, 1)),
    "ARCH.rope.freq_base_spatial": Feature("another RoPE base for rows and columns"),
    "ARCH.rope.section_order": Feature("another order of M-RoPE's sections", ("tyxz",)),
    "ARCH.ssm.v_head_reordered": Feature("DeltaNet's value heads in transformers' order", (True,)),
    "clip.vision.rope.freq_base": Feature("another RoPE base in its tower", (10000,)),
    "clip.vision.wa_layer_indexes": Feature("a list of windowed layers"),
    "tokenizer.ggml.normalizer.lowercase": Feature("a tokenizer that lowercases text", (False,)),
    "tokenizer.ggml.normalizer.strip_accents": Feature("a tokenizer that strips accents", (False,)),
    "tokenizer.ggml.suppress_tokens": Feature("a list of tokens that must never be sampled"),
}
# The keys under a language model's architecture that qvl follows, or that only repeat what the tensors show.
_UNDERSTOOD = re.compile(
    r"""vocab_size | context_length | embedding_length | block_count | nextn_predict_layers | n_deepstack_layers
    | full_attention_interval | tensor_data_layout | pooling_type | \w+_token_id
    | (expert_(shared_)?)?feed_forward_length | expert_(used_|group_used_)?count
    | attention\.(head_count(_kv)? | (key|value)_length | layer_norm(_rms)?_epsilon | recurrent_layers)
    | rope\.(dimension_(count|sections) | freq_base | scale_linear | scaling\..*)
    | ssm\.(conv_kernel | inner_size | state_size | time_step_rank | group_count)""",
    re.VERBOSE,
)


def _feature_of(key: str, architecture: str) -> Feature | None:
    """Return the unsupported feature that a key controls, or None."""
    names = {key, re.sub(rf"^{re.escape(architecture)}\.", "ARCH.", key)}
    for listed, feature in UNSUPPORTED.items():
        if any(name.startswith(listed) if listed.endswith(".") else name == listed for name in names):
            return feature
    return None


def refuse_unsupported(file: GgufFile) -> None:
    """Raise an error if the file's metadata turns on a feature in `UNSUPPORTED`."""
    architecture = file.architecture
    for key, value in file.metadata.items():
        if feature := _feature_of(key, architecture):
            plain = value.tolist() if isinstance(value, np.ndarray) else value
            values = plain if type(plain) is list else [plain]
            off = feature.off_values
            are_scalars = all(isinstance(each, int | float | str) for each in values)
            if not (are_scalars and (values in off or all(each in off for each in values))):
                raise file.error(
                    f"it uses {feature.description} ({key} is {describe_value(value)}), which qvl cannot compute; "
                    "use a model without that"
                )


def unknown_keys(file: GgufFile) -> list[str]:
    """Return the keys under a language model's architecture that qvl does not know, and that may matter."""
    prefix = f"{file.architecture}."
    return [
        key
        for key in file.metadata
        if key.startswith(prefix)
        and not _UNDERSTOOD.fullmatch(key.removeprefix(prefix))
        and not _feature_of(key, file.architecture)
    ]
