"""Plans a copy of a GGUF file with other tensor types, as llama-quantize does."""

import functools
import math
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from gguf import GGUFValueType

from qvl.convert.folding import folds_of
from qvl.convert.imatrix import Imatrix
from qvl.convert.mixes import Mix, Type, is_quantized
from qvl.convert.plan import GgufPlan, PlannedTensor
from qvl.errors import QvlError
from qvl.files.gguf import GgufFile, part_name
from qvl.files.header import StoredValue, architecture_at
from qvl.files.plain import exists
from qvl.models.decoder import Decoder
from qvl.models.families import architecture_of, load_projector
from qvl.models.normalize import normalized
from qvl.models.spec import EAGLE3
from qvl.system.notices import note
from qvl_kernels import Compute

Value = TypeVar("Value")
_NOT_COPIED = ("general.architecture", "general.alignment", "split.")


def without_layers(named: Mapping[str, Value], layers: Collection[int]) -> dict[str, Value]:
    """Leave out what is named after these layers' tensors, and renumber the later layers."""
    kept = {}
    for name, value in named.items():
        if not (found := re.fullmatch(r"blk\.(\d+)(\..*)", name)):
            kept[name] = value
        elif (layer := int(found[1])) not in layers:
            kept[f"blk.{layer - sum(each < layer for each in layers)}{found[2]}"] = value
    return kept


def pruned(source: GgufFile, layers: Collection[int]) -> GgufFile:
    """Return a view of a language model without these layers."""
    key = f"{source.architecture}.block_count"
    if source.is_projector or any(".ssm_" in name or ".nextn." in name for name in source.tensor_names):
        raise source.error("only a language model whose layers are all alike can lose some; leave out --prune-layers")
    count = source.integer(key)
    if not set(layers) < set(range(count)):
        raise source.error(f"its layers are 0 to {count - 1}; give --prune-layers some of those")
    return source.view(source.metadata | {key: count - len(layers)}, without_layers(source.tensors, layers))


def _check_runs(source: GgufFile) -> None:
    """Refuse a file that qvl cannot run, since it may have tensors that need other quantization rules."""
    if source.is_adapter:
        raise source.error("this is a LoRA adapter, which is used as it is; quantize the model")
    if source.tensor_names and source.text("general.architecture", "") == EAGLE3:
        raise source.error("this is an EAGLE-3 head; convert its checkpoint again, with that type as --outtype")
    if not source.tensor_names:
        raise source.error("it holds no tensors; give a model or an mmproj")
    file = normalized(source)
    if source.is_projector:
        load_projector(file, Compute())
    else:
        Decoder(file, architecture_of(file), Compute())


@dataclass(frozen=True)
class Output:
    """A file to be written from `source`. Tensors keep their names, and fused tensors stay fused."""

    source: GgufFile
    target: Path
    plan: GgufPlan
    keeps_split: bool = False  # otherwise a split source becomes one file

    @staticmethod
    def copy_of(source: GgufFile, target: Path) -> "Output":
        """Plan a copy in which every tensor keeps its type."""
        _check_runs(source)
        tensors = []
        for name in source.tensor_names:
            shape, type_name, data = source.tensor(name)
            kind = Type[type_name]
            tensors.append(PlannedTensor(name, shape, functools.partial(np.asarray, data), kind).in_type(kind))
        metadata: dict[str, Any] = {
            key: value for key, value in source.stored_metadata().items() if not key.startswith(_NOT_COPIED)
        }
        if (key := f"{source.architecture}.block_count") in metadata:  # a pruned view has its own
            metadata[key] = metadata[key]._replace(value=source.integer(key))
        return Output(source, target, GgufPlan(source.architecture, metadata, tensors))

    def check_unquantized(self) -> None:
        for name, tensor in self.source.tensors.items():
            if is_quantized(Type[tensor.type_name]):
                raise self.source.error(
                    f"it is already quantized ({name} is {tensor.type_name}), and a second rounding adds to the first; "
                    "start from the F16 or BF16 file, or give --allow-requantize"
                )

    def in_mix(self, mix: Mix) -> "Output":
        return replace(self, plan=self.plan.in_mix(mix))

    def with_keys(self, metadata: Mapping[str, Any]) -> "Output":
        return replace(self, plan=replace(self.plan, metadata={**self.plan.metadata, **metadata}))

    def with_imatrix(self, imatrix: Imatrix, path: Path) -> "Output":
        """Have the quantized tensors rounded by the importance of their columns, and fold a tower's norms."""
        tensors = {tensor.name: tensor for tensor in self.plan.tensors}
        means = {}
        for name in tensors.keys() & imatrix.entries.keys():
            *experts, _, width = (1, *tensors[name].shape)
            if imatrix.entries[name].sums.size != math.prod(experts) * width:
                raise QvlError(f"{path} does not fit {name} of {self.source.path}; give this model's importance matrix")
            means[name] = imatrix.entries[name].means().reshape(-1, width)
        quantized = [name for name, tensor in tensors.items() if is_quantized(tensor.choice.stored)]
        if not (guided := [name for name in quantized if name in means]):
            if quantized:
                note(f"{path} has no entry for any tensor of {self.source.path}, which is rounded without it")
            return self
        if missing := [name for name in quantized if name not in means and ".blk." in f".{name}"]:
            note(f"{path} has no entry for {len(missing)} tensors, such as {missing[0]}; they are rounded without it")

        for first, fold in folds_of(self.source).items():
            if first in guided:
                for name, factors in fold.factors(self.source, means[first][0]).items():
                    tensors[name] = tensors[name]._replace(factors=factors)
        for name in guided:
            folded = tensors[name].factors
            importances = means[name] if folded is None else means[name] / np.square(folded)
            importances = importances / importances.max(axis=1, keepdims=True)
            tensors[name] = tensors[name]._replace(importances=importances.astype(np.float32))
        return replace(self, plan=self.plan.updated(tensors.values())).with_keys(imatrix.credit(path))

    def files(self) -> dict[Path, GgufPlan]:
        """Return the plan of each file to be written: the one target, or its shards."""
        parts = self.source.names_by_part
        if not self.keeps_split or len(parts) == 1:
            return {self.target: self.plan}
        tensors = {tensor.name: tensor for tensor in self.plan.tensors}
        files = {}
        for number, names in enumerate(parts):
            keys = {"no": number, "count": len(parts)}
            split: dict[str, Any] = {f"split.{k}": StoredValue(n, GGUFValueType.UINT16, None) for k, n in keys.items()}
            split["split.tensors.count"] = np.int32(len(tensors))
            shared = GgufPlan("") if number else self.plan
            path = self.target.with_name(part_name(self.target.name.removesuffix(".gguf"), number + 1, len(parts)))
            files[path] = GgufPlan(shared.architecture, shared.metadata | split, [tensors[name] for name in names])
        return files


def check_targets(outputs: Sequence[Output], inputs: Sequence[Path]) -> None:
    """Refuse to overwrite an input, or a file of another kind.

    For example, `qvl quantize *.gguf Q8_0` must not replace a projector with its model.
    """
    inputs = [*inputs, *(path for output in outputs for path in output.source.paths)]
    for target, plan in (each for output in outputs for each in output.files().items()):
        if not exists(target):
            continue
        if target.is_dir():
            raise QvlError(f"{target} is a folder; give the name of a file to write")
        if any(exists(path) and target.samefile(path) for path in inputs):
            raise QvlError(f"{target} is the input itself, which would be lost; give another name for the output")
        if plan.architecture and target.stat().st_size and architecture_at(target) != plan.architecture:
            raise QvlError(f"{target} is another kind of file, which would be lost; give another name")
