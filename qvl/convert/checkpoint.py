"""A transformers folder: its JSON files, and its safetensors read one at a time without torch."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16, which safetensors then reads)
import numpy as np
import safetensors

from qvl.errors import QvlError
from qvl.files.plain import read_text

_QUANTIZERS = {"fp8": "FP8", "awq": "AWQ", "gptq": "GPTQ", "bitsandbytes": "bitsandbytes"}
_TELLTALE_TENSORS = {
    r"\.g_idx$": "GPTQ",
    r"\.qweight$": "AWQ or GPTQ",
    r"\.(absmax|SCB|quant_state\..*)$": "bitsandbytes",
}


class CheckpointTensor(NamedTuple):
    path: Path
    key: str
    shape: tuple[int, ...]
    dtype: str


class Checkpoint:
    def __init__(self, folder: Path, name: str) -> None:
        """`name` stands in messages."""
        self.folder = folder
        self.name = name
        self.config = self.json("config.json")
        if not self.config:
            if (folder / "adapter_config.json").exists():
                raise self.error("it is a PEFT adapter; give its base model as the source, and this folder as --lora")
            raise self.error("it has no config.json; give the folder that transformers saved the model in")
        refuse_quantized(self.config, name)
        if thinker := self.config.get("thinker_config"):  # the part of Omni that reads and writes
            self.config = thinker | {"model_type": self.config.get("model_type")}
        names = [path.name for path in folder.iterdir()]
        refuse_rotated(names, name)
        files = [folder / name for name in weight_files(names, lambda name: folder / name)]
        if not files:
            raise self.error("it has no model.safetensors; save the model with transformers' save_pretrained")
        self.tensors = {key: stored for path in files for key, stored in self._list(path).items()}
        for key, stored in self.tensors.items():
            method = next((method for pattern, method in _TELLTALE_TENSORS.items() if re.search(pattern, key)), None)
            if method or stored.dtype.startswith("F8"):
                raise _quantized(name, method or "FP8")

    def error(self, message: str) -> QvlError:
        return QvlError(f"cannot convert {self.name}: {message}")

    def json(self, file: str) -> dict[str, Any]:
        """Empty if there is no such file."""
        return read_json(self.folder / file) if (self.folder / file).exists() else {}

    @contextmanager
    def _opened(self, path: Path) -> Iterator[Any]:
        try:
            with safetensors.safe_open(path, framework="numpy") as file:
                yield file
        except (OSError, safetensors.SafetensorError) as error:
            raise self.error(f"{path.name} is missing or damaged ({error}); download it again") from None

    def _list(self, path: Path) -> dict[str, CheckpointTensor]:
        with self._opened(path) as file:
            pieces = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118
            return {
                key: CheckpointTensor(path, key, tuple(each.get_shape()), each.get_dtype())
                for key, each in pieces.items()
            }

    def _load(self, stored: CheckpointTensor) -> np.ndarray:
        if stored.dtype not in (("I32", "I64") if stored.key.endswith("d2t") else ("F32", "F16", "BF16")):
            raise self.error(f"tensor {stored.key} is {stored.dtype}; use a checkpoint in f32, f16 or bf16")
        with self._opened(stored.path) as file:
            return np.asarray(file.get_tensor(stored.key))

    def read(self, key: str) -> np.ndarray:
        return self._load(self.tensors[key])

    @property
    def text_config(self) -> dict[str, Any]:
        """Older configs keep the language model's settings at the top, current ones under a key of their own."""
        layers = self.config, self.config.get("text_config") or self.config.get("llm_config") or {}
        return {key: value for layer in layers for key, value in layer.items() if value is not None}

    @property
    def image_config(self) -> dict[str, Any]:
        config = self.json("processor_config.json").get("image_processor") or self.json("preprocessor_config.json")
        if not (config.get("do_normalize", True) and config.get("do_rescale", True)):
            raise self.error("its pictures are not rescaled and normalized, which an mmproj cannot describe")
        return config


def weight_files(names: Sequence[str], fetch: Callable[[str], Path]) -> list[str]:
    """The ones that transformers would read. Any others, such as a backup, are no part of the model."""
    whole = "model.safetensors"
    index = "model.safetensors.index.json"
    if whole in names:
        return [whole]
    return (
        sorted({Path(name).name for name in read_json(fetch(index)).get("weight_map", {}).values()})
        if index in names
        else []
    )


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise QvlError(f"{path} is not valid JSON ({error}); download it again") from None
    if not isinstance(content, dict):
        raise QvlError(f"{path} does not hold a JSON object; download it again")
    return content


def _quantized(name: str, method: str) -> QvlError:
    return QvlError(
        f"cannot convert {name}: it is already quantized with {method}; convert the original bf16 or f16 model"
    )


def refuse_quantized(config: dict[str, Any], name: str) -> None:
    for each in (config, config.get("text_config") or {}):
        if settings := each.get("quantization_config"):
            method = str(
                settings.get("quant_method") or ("bitsandbytes" if "load_in_4bit" in settings else "another tool")
            )
            if method == "compressed-tensors" and settings.get("format") == "float-quantized":
                method = "FP8 (compressed-tensors)"
            raise _quantized(name, _QUANTIZERS.get(method.lower().removeprefix("fbgemm_"), method))


def refuse_rotated(files: Sequence[str], name: str) -> None:
    """Only this file shows it: the config and the tensors' names are those of an ordinary model."""
    if "hadamard_packing.json" in files:
        raise QvlError(
            f"cannot convert {name}: its weights are rotated by a Hadamard transform (hadamard_packing.json), which "
            "qvl cannot compute; convert a model without that"
        )
