"""A checkpoint with a PEFT adapter merged into it, as each tensor is read."""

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
_CHANGES_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")
_PART = re.compile(r"(.*)\.lora_(A|B|embedding_A|embedding_B|magnitude_vector)(?:\.(weight|bias))?")
_SLICE_VALUES = 1 << 22


class Merged(Checkpoint):
    def __init__(self, folder: Path, name: str, adapter: Path) -> None:
        super().__init__(folder, name)
        self._adapter = adapter
        self._settings = read_json(adapter / "adapter_config.json")
        self._refuse_unmergeable()
        if not (adapter / "adapter_model.safetensors").exists():
            raise self._misfit("it has no adapter_model.safetensors; save it again with peft's safe_serialization=True")
        self._keys = {place_of(key): key for key in self.tensors}
        self._updates: dict[str, dict[str, CheckpointTensor]] = {}  # by the tensor that they change: "A", "B" and so on
        self._modules: dict[str, str] = {}  # PEFT's name for that tensor's module
        stored = {
            key.removeprefix("base_model.model."): each
            for key, each in self._list(adapter / "adapter_model.safetensors").items()
        }
        if not stored:
            raise self._misfit("it holds no tensors")
        if any(re.match(r"(embed_tokens|lm_head)\.", place_of(key)[1]) for key in stored):
            self._untie(stored)
        for key, each in stored.items():
            self._take(key, each)
        for key, parts in self._updates.items():
            self._check(key, parts)
        try:
            self._scales = {key: self._scale(module) for key, module in self._modules.items()}
        except (TypeError, ValueError, AttributeError, KeyError, re.error) as error:
            raise self._misfit(f"its lora_alpha or alpha_pattern is unusable ({error}); save it again") from None

    def _misfit(self, fault: str) -> QvlError:
        return QvlError(f"cannot merge {self._adapter} into {self.name}: {fault}")

    def _refuse_unmergeable(self) -> None:
        start = str(self._settings.get("init_lora_weights")).lower()
        if self._settings.get("peft_type") != "LORA":
            raise self._misfit(f"its type is {self._settings.get('peft_type')}, not LORA; merge it with peft first")
        options = [name for name in _UNMERGEABLE if self._settings.get(name)]
        if options or start.startswith(_CHANGES_THE_BASE):
            raise self._misfit(f"it uses {options[0] if options else start}; merge it with peft first")

    def _untie(self, stored: dict[str, CheckpointTensor]) -> None:
        """An update to one of a tied pair leaves the other alone. A saved `base_layer` is both."""
        embeddings = self._keys.get((False, "embed_tokens.weight"))
        tied = self.config.get("tie_word_embeddings") or self.text_config.get("tie_word_embeddings")
        if embeddings and (tied or (False, "lm_head.weight") not in self._keys):
            output = self._keys.setdefault((False, "lm_head.weight"), "lm_head.weight")
            self.tensors.setdefault(output, self.tensors[embeddings])
            for key, each in stored.items():
                if (
                    re.fullmatch(r"(embed_tokens|lm_head)\.base_layer\.weight", place_of(key)[1])
                    and each.shape == self.tensors[embeddings].shape
                ):
                    self.tensors[embeddings] = self.tensors[output] = each

    def _target(self, name: str) -> str:
        if place_of(name) not in self._keys:
            raise self._misfit(f"the model has no {name}; use the base model that the adapter was trained on")
        return self._keys[place_of(name)]

    def _take(self, key: str, stored: CheckpointTensor) -> None:
        if part := _PART.fullmatch(key):
            module, role, kind = part.groups()
            target = self._target(f"{module}.{kind or 'weight'}")
            self._updates.setdefault(target, {})["bias" if kind == "bias" else role] = stored
            self._modules[target] = module
            return
        target = self._target(re.sub(r"\.(base_layer|modules_to_save)(?=\.)", "", key))  # a whole tensor, retrained
        if stored.shape != self.tensors[target].shape:
            raise self._misfit(
                f"its {key} has the shape {stored.shape}, and the model's {self.tensors[target].shape}; use the base "
                "model that it was trained on, or if it adds tokens, merge it with peft first"
            )
        self.tensors[target] = stored

    def _check(self, key: str, parts: dict[str, CheckpointTensor]) -> None:
        shape = self.tensors[key].shape
        shapes = {role: (each.shape[0], math.prod(each.shape[1:])) for role, each in parts.items() if each.shape}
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
            raise self._misfit(
                f"its parts {shapes} do not fit {key}, {shape}; use the base model that it was trained on"
            )

    def _scale(self, module: str) -> float:
        parts = self._updates[self._target(f"{module}.weight")]
        rank = (parts.get("A") or parts["embedding_A"]).shape[0]
        alphas = self._settings.get("alpha_pattern") or {}
        matching = (alpha for pattern, alpha in alphas.items() if re.fullmatch(rf"(.*\.)?({pattern})", module))
        alpha: Any = next(matching, self._settings.get("lora_alpha", 8))
        return float(alpha) / (math.sqrt(rank) if self._settings.get("use_rslora") else rank)

    def read(self, key: str) -> np.ndarray:
        if key not in self._updates:
            return super().read(key)
        parts = {
            role: self._load(each).astype(np.float32).reshape(each.shape[0], -1)
            for role, each in self._updates[key].items()
        }
        merged = super().read(key).astype(np.float32)
        scale = np.float32(self._scales[key])
        if "bias" in parts:
            return merged + scale * parts["bias"][:, 0]
        up, down = (parts["B"], parts["A"]) if "A" in parts else (parts["embedding_A"].T, parts["embedding_B"].T)
        rows = merged.reshape(len(merged), -1)
        for start in range(0, len(rows), step := max(1, _SLICE_VALUES // rows.shape[1])):
            rows[start : start + step] += scale * up[start : start + step] @ down
        if "magnitude_vector" in parts:  # DoRA learns each row's length apart from its direction
            rows *= parts["magnitude_vector"] / np.linalg.norm(rows, axis=1, keepdims=True)
        return merged
