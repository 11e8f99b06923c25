"""Quantizes a GGUF file: writes a copy of it with other tensor types, as llama-quantize does."""

import functools
from pathlib import Path

import numpy as np

from qvl.convert.mixes import Mix, Type
from qvl.convert.writer import GgufPlan, PlannedTensor, write_plan
from qvl.errors import QvlError
from qvl.files.gguf import GgufFile
from qvl.files.header import architecture_at
from qvl.files.plain import check_disk, exists, replacing
from qvl.models.decoder import Decoder
from qvl.models.families import architecture_of, load_projector
from qvl.models.normalize import normalized
from qvl.models.spec import EAGLE3
from qvl.system.progress import run_with_progress
from qvl_kernels import FORMATS, Compute

_NOT_COPIED = ("general.architecture", "general.alignment", "split.")


def _plan(source: GgufFile, requantize: bool) -> GgufPlan:
    """Plan a copy of `source`, after checking that it can be quantized."""
    if source.is_adapter:
        raise source.error("this is a LoRA adapter, which is used as it is; quantize the model")
    if source.architecture == EAGLE3:
        raise source.error("this is an EAGLE-3 head; convert its checkpoint again, with that type as --outtype")
    if not source.tensor_names:
        raise source.error("it holds no tensors; give a model or an mmproj")
    file = normalized(source)
    # Loading the file checks that qvl can run it. Any other file may have tensors that need other quantization rules.
    if source.is_projector:
        load_projector(file, Compute())
    else:
        Decoder(file, architecture_of(file), Compute())
    tensors = []
    for name in source.tensor_names:
        shape, type_name, data = source.tensor(name)
        if FORMATS[type_name].block_values > 1 and not requantize:
            raise source.error(
                f"it is already quantized ({name} is {type_name}), and a second rounding adds to the first; start from "
                "the F16 or BF16 file, or give --allow-requantize"
            )
        tensors.append(PlannedTensor(name, shape, functools.partial(np.asarray, data), Type[type_name]))
    metadata = {key: value for key, value in source.stored_metadata().items() if not key.startswith(_NOT_COPIED)}
    return GgufPlan(source.architecture, metadata, tensors)


def _check_replaceable(target: Path, source: GgufFile) -> None:
    """Refuse to overwrite the input, or a file of another kind.

    For example, `qvl quantize *.gguf Q8_0` must not replace a projector with its model.
    """
    if any(target.samefile(path) for path in source.paths):
        raise QvlError(f"{target} is the input itself, which would be lost; give another name for the output")
    if target.is_file() and target.stat().st_size and architecture_at(target) != source.architecture:
        raise QvlError(f"{target} is another kind of file, which would be lost; give another name")


def quantize(source: GgufFile, target: Path, mix: Mix, threads: int, requantize: bool = False) -> None:
    """Write `source` to `target` with the tensor types of `mix`. `requantize` allows an already quantized source.

    A split source becomes one file. Tensors keep their names, and fused tensors stay fused.
    """
    plan = _plan(source, requantize)
    try:
        if exists(target):
            _check_replaceable(target, source)
        check_disk(target, plan.bytes_in(mix), "free some space, or choose another folder")
        with replacing(target) as temporary:
            plan.report(mix)
            run_with_progress(target.name, write_plan(temporary, plan, mix, threads))
    except OSError as error:
        raise QvlError(
            f"cannot write {target}: {error.strerror or error}; check the folder and its free space"
        ) from None
