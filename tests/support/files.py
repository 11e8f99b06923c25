"""Changed copies of GGUF files, read and written by the `gguf` package."""

import os
from pathlib import Path

import gguf
import numpy as np
import pytest

ROOT = Path(__file__).parents[2]
INVOICE = ROOT / "docs" / "images" / "invoice.png"


def public_file(name):
    """Outside test data, which is not in the repository: see docs/testing.md."""
    folder = Path(os.environ.get("QVL_TEST_DATA") or ROOT.parent / "shared" / "public")
    if not (folder / name).exists():
        pytest.skip(f"{name} is not in QVL_TEST_DATA")
    return folder / name


def rewritten(source, target, keys=None, edit=None, **writer_options):
    """`keys` sets metadata, or with None removes it. `edit` changes the dictionary of tensors, all F32, in place."""
    reader = gguf.GGUFReader(source)
    stored = {name: field for name, field in reader.fields.items() if not name.startswith("GGUF.")}
    keys = keys or {}
    writer = gguf.GGUFWriter(
        target, keys.get("general.architecture") or stored["general.architecture"].contents(), **writer_options
    )
    for name, field in stored.items():
        if name not in keys and name != "general.architecture":
            writer.add_key_value(name, field.contents(), *field.types)
    for name, value in keys.items():
        if value is not None and name != "general.architecture":
            writer.add_key_value(name, value, gguf.GGUFValueType.get_type(value))
    tensors = {tensor.name: np.array(tensor.data) for tensor in reader.tensors}
    if edit:
        edit(tensors)
    return _finished(writer, tensors, target)


def _finished(writer, tensors, path):
    """A tensor is an array, or the bytes of another type and that type."""
    for name, tensor in tensors.items():
        data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, np.ascontiguousarray(data), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def keys_of(reader):
    return {name: field.contents() for name, field in reader.fields.items() if not name.startswith("GGUF.")}


def write_gguf(path, architecture, keys, tensors):
    """Keys that are None or empty are left out."""
    writer = gguf.GGUFWriter(path, architecture)
    for name, value in keys.items():
        if value is not None and value != [] and name != "general.architecture":
            writer.add_key_value(name, value, gguf.GGUFValueType.get_type(value))
    return _finished(writer, tensors, path)


def merge(tensors, merged, *parts, axis=0):
    """Join these matrices of each block that has them all, with their biases, as llama.cpp's converter can."""
    for name in [name for name in tensors if f".{parts[0]}." in name]:
        names = [name.replace(parts[0], part) for part in parts]
        if all(each in tensors for each in names):
            tensors[name.replace(parts[0], merged)] = np.concatenate([tensors.pop(each) for each in names], axis)


def swap_up_and_down(tensors):
    for name in [name for name in tensors if "ffn_up" in name]:
        other = name.replace("ffn_up", "ffn_down")
        tensors[name], tensors[other] = tensors[other], tensors[name]


def add_dummy_positions(tensors):
    tensors["v.position_embd.weight"] = np.ones((10, 10), np.float32)
