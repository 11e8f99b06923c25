"""Merges a PEFT LoRA or DoRA adapter into a checkpoint's weights."""

import math
import re
from pathlib import Path
from typing import Any

import numpy as np

from qvl.convert.checkpoint import Checkpoint, CheckpointTensor, read_json
from qvl.convert.names import place_of
from qvl.errors import QvlError

# Options that make an adapter more than an update to the base model's own weights.
_UNMERGEABLE = (
    *("alora_invocation_tokens", "arrow_config", "ensure_weight_tying", "fan_in_fan_out", "layer_replication"),
    *("target_parameters", "trainable_token_indices", "use_bdlora", "use_qalora"),
)
# These values of `init_lora_weights` change the base model's weights too, so the adapter alone is not enough.
_CHANGES_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")
_LORA_PART = re.compile(r"(.*)\.lora_(A|B|embedding_A|embedding_B|magnitude_vector)(?:\.(weight|bias))?")
_SLICE_VALUES = 1 << 22  # values of an update that are computed at a time, which bounds the temporary memory


class Merged(Checkpoint):
    """A checkpoint with a PEFT adapter, whose update is added to each tensor as that tensor is read."""

    def __init__(self, folder: Path, name: str, adapter: Path) -> None:
        super().__init__(folder, name)
        self._adapter = adapter
        self._settings = read_json(adapter / "adapter_config.json")
        self._refuse_unmergeable()
        if not (adapter / "adapter_model.safetensors").exists():
            raise self._merge_error(
                "it has no adapter_model.safetensors; save it again with peft's safe_serialization=True"
            )
        self._keys = {place_of(key): key for key in self.tensors}
        # For each checkpoint tensor that the adapter updates, the update's parts by role: "A", "B" and so on.
        self._updates: dict[str, dict[str, CheckpointTensor]] = {}
        self._modules: dict[str, str] = {}  # PEFT's name for each updated tensor's module
        adapter_tensors = {
            key.removeprefix("base_model.model."): tensor
            for key, tensor in self._list_tensors(adapter / "adapter_model.safetensors").items()
        }
        if not adapter_tensors:
            raise self._merge_error("it holds no tensors")
        if any(re.match(r"(embed_tokens|lm_head)\.", place_of(key)[1]) for key in adapter_tensors):
            self._untie(adapter_tensors)
        for key, tensor in adapter_tensors.items():
            self._register(key, tensor)
        for key, parts in self._updates.items():
            self._check_shapes(key, parts)
        try:
            self._scales = {key: self._scale(module) for key, module in self._modules.items()}
        except (TypeError, ValueError, AttributeError, KeyError, re.error) as error:
            raise self._merge_error(f"its lora_alpha or alpha_pattern is unusable ({error}); save it again") from None

    def _merge_error(self, fault: str) -> QvlError:
        return QvlError(f"cannot merge {self._adapter} into {self.name}: {fault}")

    def _refuse_unmergeable(self) -> None:
        initialization = str(self._settings.get("init_lora_weights")).lower()
        if self._settings.get("peft_type") != "LORA":
            raise self._merge_error(
                f"its type is {self._settings.get('peft_type')}, not LORA; merge it with peft first"
            )
        options = [name for name in _UNMERGEABLE if self._settings.get(name)]
        if options or initialization.startswith(_CHANGES_THE_BASE):
            raise self._merge_error(f"it uses {options[0] if options else initialization}; merge it with peft first")

    def _untie(self, adapter_tensors: dict[str, CheckpointTensor]) -> None:
        """Make tied embeddings and `lm_head` two tensors, since a LoRA update to one must leave the other alone.

        A `base_layer` weight that the adapter saved for either of them replaces both.
        """
        embeddings = self._keys.get((False, "embed_tokens.weight"))
        tied = self.config.get("tie_word_embeddings") or self.text_config.get("tie_word_embeddings")
        if embeddings and (tied or (False, "lm_head.weight") not in self._keys):
            output = self._keys.setdefault((False, "lm_head.weight"), "lm_head.weight")
            self.tensors.setdefault(output, self.tensors[embeddings])
            for key, tensor in adapter_tensors.items():
                if (
                    re.fullmatch(r"(embed_tokens|lm_head)\.base_layer\.weight", place_of(key)[1])
                    and tensor.shape == self.tensors[embeddings].shape
                ):
                    self.tensors[embeddings] = self.tensors[output] = tensor

    def _target(self, name: str) -> str:
        """Return the checkpoint's stored name for a tensor that the adapter names."""
        if place_of(name) not in self._keys:
            raise self._merge_error(f"the model has no {name}; use the base model that the adapter was trained on")
        return self._keys[place_of(name)]

    def _register(self, key: str, tensor: CheckpointTensor) -> None:
        """Record an adapter's tensor as one part of a LoRA update, or as the replacement for a checkpoint's tensor."""
        if part := _LORA_PART.fullmatch(key):
            module, role, kind = part.groups()
            target = self._target(f"{module}.{kind or 'weight'}")
            self._updates.setdefault(target, {})["bias" if kind == "bias" else role] = tensor
            self._modules[target] = module
            return
        # Anything else is a fully fine-tuned tensor.
        target = self._target(re.sub(r"\.(base_layer|modules_to_save)(?=\.)", "", key))
        if tensor.shape != self.tensors[target].shape:
            raise self._merge_error(
                f"its {key} has the shape {tensor.shape}, and the model's {self.tensors[target].shape}; use the base "
                "model that it was trained on, or if it adds tokens, merge it with peft first"
            )
        self.tensors[target] = tensor

    def _check_shapes(self, key: str, parts: dict[str, CheckpointTensor]) -> None:
        """Raise `QvlError` unless the parts form a LoRA, DoRA, embedding or bias update that fits the tensor `key`."""
        shape = self.tensors[key].shape
        shapes = {
            role: (tensor.shape[0], math.prod(tensor.shape[1:])) for role, tensor in parts.items() if tensor.shape
        }
        rows = shape[0]
        columns = math.prod(shape[1:])
        rank = (shapes.get("A") or shapes.get("embedding_A") or (0,))[0]
        linear = {"A": (rank, columns), "B": (rows, rank)}
        forms = (
            linear,
            {**linear, "magnitude_vector": (rows, 1)},
            {"embedding_A": (rank, rows), "embedding_B": (columns, rank)},
        )
        if shapes not in (*forms, {"bias": (rows, 1)}):
            raise self._merge_error(
                f"its parts {shapes} do not fit {key}, {shape}; use the base model that it was trained on"
            )

    def _scale(self, module: str) -> float:
        """Return the factor of a module's update: alpha / rank, or alpha / sqrt(rank) with rsLoRA."""
        parts = self._updates[self._target(f"{module}.weight")]
        rank = (parts.get("A") or parts["embedding_A"]).shape[0]
        alphas = self._settings.get("alpha_pattern") or {}
        matching = (alpha for pattern, alpha in alphas.items() if re.fullmatch(rf"(.*\.)?({pattern})", module))
        alpha: Any = next(matching, self._settings.get("lora_alpha", 8))
        return float(alpha) / (math.sqrt(rank) if self._settings.get("use_rslora") else rank)

    def read(self, key: str) -> np.ndarray:
        """Load the tensor with this stored name. If the adapter updates it, return the merged weights in float32."""
        if key not in self._updates:
            return super().read(key)
        parts = {
            role: self._load(tensor).astype(np.float32).reshape(tensor.shape[0], -1)
            for role, tensor in self._updates[key].items()
        }
        merged = super().read(key).astype(np.float32)
        scale = np.float32(self._scales[key])
        if "bias" in parts:
            return merged + scale * parts["bias"][:, 0]
        up, down = (parts["B"], parts["A"]) if "A" in parts else (parts["embedding_A"].T, parts["embedding_B"].T)
        rows = merged.reshape(len(merged), -1)
        step = max(1, _SLICE_VALUES // rows.shape[1])
        for start in range(0, len(rows), step):
            rows[start : start + step] += scale * up[start : start + step] @ down
        if "magnitude_vector" in parts:  # DoRA learns each row's magnitude separately from its direction
            rows *= parts["magnitude_vector"] / np.linalg.norm(rows, axis=1, keepdims=True)
        return merged
