"""Quantization mixes, such as Q4_K_M: which type each tensor of a file gets. The rules are llama-quantize's."""

import re
from typing import NamedTuple

import gguf
from gguf import GGMLQuantizationType as Type

from qvl.errors import QvlError


class Mix(NamedTuple):
    """A named quantization mix: a default tensor type, from which `choose_types` makes exceptions."""

    name: str
    file_type: int  # `general.file_type`
    default: Type

    @property
    def bits(self) -> float:
        """The bits per weight of the default type."""
        values, size = gguf.GGML_QUANT_SIZES[self.default]
        return 8 * size / values


_NAMES = "F32 F16 BF16 Q8_0 Q6_K Q5_K_M Q5_K_S Q5_1 Q5_0 Q4_K_M Q4_K_S Q4_1 Q4_0"
MIXES = {
    name: Mix(name, gguf.LlamaFileType["ALL_F32" if name == "F32" else f"MOSTLY_{name}"].value, Type[name[:4]])
    for name in _NAMES.split()
}
# Rows that are no multiple of a K-quant's 256 values fall back to a type with blocks of 32 that is no coarser.
_FALLBACKS = {Type.Q4_K: Type.Q5_0, Type.Q5_K: Type.Q5_1, Type.Q6_K: Type.Q8_0}
_ALWAYS_F32 = re.compile(r"position_embd|pos_embed|ffn_gate_inp|ssm_conv1d")
_PROJECTOR_OUTPUT = re.compile(r"mm\..*|v\.deepstack\..*")


def mix_named(name: str) -> Mix:
    """Return the mix with this name. As in llama-quantize, its file type number also works, and Q4_K means Q4_K_M."""
    for mix in MIXES.values():
        if name.upper() in (mix.name, mix.name.removesuffix("_M"), str(mix.file_type)):
            return mix
    raise QvlError(f"qvl does not write the type {name!r}; choose from {', '.join(MIXES)}")


def tower_mix(mix: Mix) -> Mix:
    """Return the vision tower's mix, given the language model's.

    A tower is small and sensitive, so it keeps at least 8 bits.
    """
    return max(mix, MIXES["Q8_0"], key=lambda each: each.bits)


class Choice(NamedTuple):
    """The type that a mix asks for in one tensor, and the type that the tensor is stored in."""

    wanted: Type
    stored: Type  # a fallback if the row length is no multiple of the wanted type's block size


def choose_types(shapes: dict[str, tuple[int, ...]], mix: Mix) -> list[Choice]:
    """Choose a type for each tensor of one file, in order. `shapes` has all its tensors, by GGUF name."""
    is_language_model = "token_embd.weight" in shapes
    block_pattern = r"blk\.(\d+)\." if is_language_model else r".*blk\.(\d+)\."
    layers = 1 + max((int(found[1]) for name in shapes if (found := re.match(block_pattern, name))), default=0)
    output = "output.weight" if "output.weight" in shapes else "token_embd.weight"
    choices = []
    for name, shape in shapes.items():
        if name == "d2t":  # token ids
            wanted = Type.I64
        elif len(shape) == 1 or not re.search(r"\.weight(\.1)?$", name) or _ALWAYS_F32.search(name):
            wanted = Type.F32
        elif name.startswith("a.conv1d."):  # llama.cpp runs the audio convolutions only in F16
            wanted = Type.F16
        elif len(shape) > 2 and "_exps." not in name:  # convolutions
            wanted = Type.F16 if mix.default == Type.F16 else Type.F32
        elif is_language_model and name.startswith("v."):  # a tower within the model's file, as Ollama stores it
            wanted = tower_mix(mix).default
        elif name == output or _PROJECTOR_OUTPUT.fullmatch(name):
            wanted = mix.default if mix.bits > 8 else Type.Q6_K
        else:
            wanted = _layer_tensor_type(name, layers, mix)
        candidates = (wanted, _FALLBACKS.get(wanted, wanted), Type.F16)
        stored = next(each for each in candidates if shape[-1] % gguf.GGML_QUANT_SIZES[each][0] == 0)
        choices.append(Choice(wanted, stored))
    return choices


def _layer_tensor_type(name: str, layers: int, mix: Mix) -> Type:
    """Return the type for a matrix that no special rule covers.

    The attention value and feed-forward down projections are the most sensitive, above all in the first and last
    layers, so some mixes give them more bits.
    """
    found = re.search(r"blk\.(\d+)\.(attn_v\.|attn_qkv(?:_gate)?\.|ffn_down)", name)
    if not found:
        return mix.default
    layer = int(found[1])
    is_value_projection = found[2] != "ffn_down"
    eighth = layers // 8
    if mix.name.endswith("_K_M") and (layer < eighth or layer >= 7 * layers // 8 or (layer - eighth) % 3 == 2):
        return Type.Q6_K
    if mix.name == "Q4_K_S" and layer < (4 if is_value_projection else eighth):
        return Type.Q5_K
    # In models with 80 layers the value projections are relatively small, so extra bits cost little.
    return Type.Q5_K if is_value_projection and layers == 80 and mix.default == Type.Q4_K else mix.default
