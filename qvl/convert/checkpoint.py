"""Reads a transformers checkpoint: its JSON files, and its safetensors one tensor at a time, without torch."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors

from qvl.errors import QvlError
from qvl.files.text import read_text

_QUANTIZERS = {"fp8": "FP8", "awq": "AWQ", "gptq": "GPTQ", "bitsandbytes": "bitsandbytes"}
# Tensor names that show a checkpoint to be quantized, even if its config does not say so.
_QUANTIZED_TENSOR_NAMES = {
    r"\.g_idx$": "GPTQ",
    r"\.qweight$": "AWQ or GPTQ",
    r"\.(absmax|SCB|quant_state\..*)$": "bitsandbytes",
}


class CheckpointTensor(NamedTuple):
    """The location, shape and dtype of one tensor in a safetensors file."""

    path: Path
    key: str
    shape: tuple[int, ...]
    dtype: str


class Checkpoint:
    """A folder with an unquantized model that transformers saved. `name` identifies it in error messages."""

    def __init__(self, folder: Path, name: str) -> None:
        self.folder = folder
        self.name = name
        self.config = self.json("config.json")
        if not self.config:
            if (folder / "adapter_config.json").exists():
                raise self.error("it is a PEFT adapter; give its base model as the source, and this folder as --lora")
            raise self.error("it has no config.json; give the folder that transformers saved the model in")
        refuse_quantized(self.config, name)
        if thinker := self.config.get("thinker_config"):  # only Omni's thinker is converted, not its speech output
            self.config = thinker | {"model_type": self.config.get("model_type")}
        names = [path.name for path in folder.iterdir()]
        refuse_rotated(names, name)
        files = [folder / name for name in weight_files(names, lambda name: folder / name)]
        if not files:
            raise self.error("it has no model.safetensors; save the model with transformers' save_pretrained")
        self.tensors = {key: tensor for path in files for key, tensor in self._list_tensors(path).items()}
        for key, tensor in self.tensors.items():
            method = next(
                (method for pattern, method in _QUANTIZED_TENSOR_NAMES.items() if re.search(pattern, key)), None
            )
            if method or tensor.dtype.startswith("F8"):
                raise _quantized_error(name, method or "FP8")

    def error(self, message: str) -> QvlError:
        return QvlError(f"cannot convert {self.name}: {message}")

    def json(self, file: str) -> dict[str, Any]:
        """Return the contents of one of the checkpoint's JSON files, or an empty dict if there is no such file."""
        return read_json(self.folder / file) if (self.folder / file).exists() else {}

    @contextmanager
    def _opened(self, path: Path) -> Iterator[Any]:
        import ml_dtypes  # noqa: F401  (it gives NumPy bfloat16, and takes a third of a second)

        try:
            with safetensors.safe_open(path, framework="numpy") as file:
                yield file
        except (OSError, safetensors.SafetensorError) as error:
            raise self.error(f"{path.name} is missing or damaged ({error}); download it again") from None

    def _list_tensors(self, path: Path) -> dict[str, CheckpointTensor]:
        with self._opened(path) as file:
            slices = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118
            return {
                key: CheckpointTensor(path, key, tuple(view.get_shape()), view.get_dtype())
                for key, view in slices.items()
            }

    def _load(self, tensor: CheckpointTensor) -> np.ndarray:
        if tensor.dtype not in (("I32", "I64") if tensor.key.endswith("d2t") else ("F32", "F16", "BF16")):
            raise self.error(f"tensor {tensor.key} is {tensor.dtype}; use a checkpoint in f32, f16 or bf16")
        with self._opened(tensor.path) as file:
            return np.asarray(file.get_tensor(tensor.key))

    def read(self, key: str) -> np.ndarray:
        """Load the tensor with this stored name."""
        return self._load(self.tensors[key])

    @property
    def text_config(self) -> dict[str, Any]:
        """The language model's settings. Older configs keep them at the top level, and current ones nest them."""
        sections = self.config, self.config.get("text_config") or self.config.get("llm_config") or {}
        return {key: value for section in sections for key, value in section.items() if value is not None}

    @property
    def image_config(self) -> dict[str, Any]:
        """The image processor's settings."""
        config = self.json("processor_config.json").get("image_processor") or self.json("preprocessor_config.json")
        if not (config.get("do_normalize", True) and config.get("do_rescale", True)):
            raise self.error("its pictures are not rescaled and normalized, which an mmproj cannot describe")
        return config


def weight_files(names: Sequence[str], fetch: Callable[[str], Path]) -> list[str]:
    """Return the safetensors files among `names` that transformers would load, ignoring others such as backups.

    `fetch` returns a file's local path. It is called only for the index of a sharded checkpoint.
    """
    single_file = "model.safetensors"
    index = "model.safetensors.index.json"
    if single_file in names:
        return [single_file]
    if index not in names:
        return []
    return sorted({Path(name).name for name in read_json(fetch(index)).get("weight_map", {}).values()})


def read_json(path: Path) -> dict[str, Any]:
    """Return the JSON object in a file, or raise `QvlError` if it holds anything else."""
    try:
        content = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise QvlError(f"{path} is not valid JSON ({error}); download it again") from None
    if not isinstance(content, dict):
        raise QvlError(f"{path} does not hold a JSON object; download it again")
    return content


def _quantized_error(name: str, method: str) -> QvlError:
    return QvlError(
        f"cannot convert {name}: it is already quantized with {method}; convert the original bf16 or f16 model"
    )


def refuse_quantized(config: dict[str, Any], name: str) -> None:
    """Raise `QvlError` if the config says that the weights are already quantized."""
    for section in (config, config.get("text_config") or {}):
        if settings := section.get("quantization_config"):
            method = str(
                settings.get("quant_method") or ("bitsandbytes" if "load_in_4bit" in settings else "another tool")
            )
            if method == "compressed-tensors" and settings.get("format") == "float-quantized":
                method = "FP8 (compressed-tensors)"
            raise _quantized_error(name, _QUANTIZERS.get(method.lower().removeprefix("fbgemm_"), method))


def refuse_rotated(files: Sequence[str], name: str) -> None:
    """Raise `QvlError` if the weights are rotated by a Hadamard transform.

    Only the presence of one file shows this: the config and the tensor names are those of an ordinary model.
    """
    if "hadamard_packing.json" in files:
        raise QvlError(
            f"cannot convert {name}: its weights are rotated by a Hadamard transform (hadamard_packing.json), which "
            "qvl cannot compute; convert a model without that"
        )
