"""Quantization mixes, such as Q4_K_M: which type each tensor of a file gets. The rules are llama-quantize's."""

import math
import re
from typing import NamedTuple

import gguf
from gguf import GGMLQuantizationType as Type

from qvl.errors import QvlError


def bits_of(kind: Type) -> float:
    """Return the bits for each weight in a type."""
    values, size = gguf.GGML_QUANT_SIZES[kind]
    return 8 * size / values


def is_quantized(kind: Type) -> bool:
    return bits_of(kind) < 16


def fits(kind: Type, width: int) -> bool:
    """Return whether a row of this width is a whole number of the type's blocks."""
    return width % gguf.GGML_QUANT_SIZES[kind][0] == 0


def bytes_of(kind: Type, shape: tuple[int, ...]) -> int:
    return math.prod(gguf.quant_shape_to_byte_shape(shape, kind))


class Mix(NamedTuple):
    """A named quantization mix: a default tensor type, from which `choose_types` makes exceptions."""

    name: str
    file_type: int  # `general.file_type`
    default: Type
    # What the user may add, as with llama-quantize.
    overrides: tuple[tuple[str, Type], ...] = ()  # the first regular expression found in a matrix's name gives its type
    tied_output: Type | None = None  # for embeddings that are the output matrix too, and that no override names
    pure: bool = False  # no exceptions but the overrides
    has_imatrix: bool = False

    @property
    def bits(self) -> float:
        """The bits per weight of the default type."""
        return bits_of(self.default)

    def changed_to(self, name: str) -> "Mix":
        """Return the mix of that name, with what the user has added to this one."""
        return self._replace(name=name, file_type=MIXES[name].file_type, default=MIXES[name].default)


_NAMES = """F32 F16 BF16 Q8_0 Q6_K Q5_K_M Q5_K_S Q5_1 Q5_0 Q4_K_M Q4_K_S Q4_1 Q4_0 IQ4_NL IQ4_XS Q3_K_L Q3_K_M Q3_K_S
    Q2_K Q2_K_S"""
MIXES = {
    name: Mix(
        name,
        gguf.LlamaFileType["ALL_F32" if name == "F32" else f"MOSTLY_{name}"].value,
        Type[re.sub("_K_.", "_K", name)],
    )
    for name in _NAMES.split()
}
TYPES = {mix.default.name: mix.default for mix in MIXES.values()}  # the tensor types that qvl writes
# Rows that are no multiple of 256 values fall back to a type with blocks of 32 that is no coarser.
_FALLBACKS = {Type.Q2_K: Type.Q4_0, Type.Q3_K: Type.Q4_0, Type.IQ4_XS: Type.IQ4_NL}
_FALLBACKS |= {Type.Q4_K: Type.Q5_0, Type.Q5_K: Type.Q5_1, Type.Q6_K: Type.Q8_0}
_ALWAYS_F32 = re.compile(r"position_embd|pos_embed|ffn_gate_inp|ssm_conv1d")
_PROJECTOR_OUTPUT = re.compile(r"mm\..*|v\.deepstack\..*")


def mix_named(name: str) -> Mix:
    """Return the mix with this name. As in llama-quantize, its file type number also works, and Q4_K means Q4_K_M."""
    for mix in MIXES.values():
        if name.upper() in (mix.name, mix.name.removesuffix("_M"), str(mix.file_type)):
            return mix
    raise QvlError(f"qvl does not write the type {name!r}; choose from {', '.join(MIXES)}")


def type_named(name: str) -> Type:
    """Return the tensor type with this name, in any letter case."""
    if name.upper() not in TYPES:
        raise QvlError(f"qvl does not write tensors of the type {name!r}; choose from {', '.join(TYPES)}")
    return TYPES[name.upper()]


def tower_mix(mix: Mix) -> Mix:
    """Return the vision tower's mix, given the language model's.

    A tower is small and sensitive, so it keeps at least 8 bits.
    """
    return mix if mix.bits > 8 else mix.changed_to("Q8_0")


class Choice(NamedTuple):
    """The type that a mix asks for in one tensor, and the type that the tensor is stored in."""

    wanted: Type
    stored: Type  # a fallback if the row length is no multiple of the wanted type's block size
    is_open: bool = False  # whether calibration may choose another


def choose_types(shapes: dict[str, tuple[int, ...]], mix: Mix) -> list[Choice]:
    """Choose a type for each tensor of one file, in order. `shapes` has all its tensors, by GGUF name."""
    is_language_model = "token_embd.weight" in shapes
    block_pattern = r"blk\.(\d+)\." if is_language_model else r".*blk\.(\d+)\."
    layers = 1 + max((int(found[1]) for name in shapes if (found := re.match(block_pattern, name))), default=0)
    output = "output.weight" if "output.weight" in shapes else "token_embd.weight"
    has_small_values = _heads_per_value(shapes) >= 4
    choices = []
    for name, shape in shapes.items():
        is_open = False
        if name == "d2t":  # token ids
            wanted = Type.I64
        elif len(shape) == 1 or not re.search(r"\.weight(\.1)?$", name) or _ALWAYS_F32.search(name):
            wanted = Type.F32
        elif name.startswith("a.conv1d."):  # llama.cpp runs the audio convolutions only in F16
            wanted = Type.F16
        elif len(shape) > 2 and "_exps." not in name:  # convolutions
            wanted = Type.F16 if mix.default == Type.F16 else Type.F32
        elif asked := [kind for pattern, kind in mix.overrides if re.search(pattern, name)]:
            wanted = asked[0]
        elif name == output and mix.tied_output is not None:
            wanted = mix.tied_output
        elif is_language_model and name.startswith("v."):  # a tower within the model's file, as Ollama stores it
            wanted = tower_mix(mix).default
        elif mix.pure or mix.bits > 8:
            wanted = mix.default
        else:
            is_output = name == output or _PROJECTOR_OUTPUT.fullmatch(name)
            wanted = Type.Q6_K if is_output else _layer_tensor_type(name, layers, has_small_values, mix)
            is_open = fits(Type.Q8_0, shape[-1])
        stored = next(each for each in (wanted, _FALLBACKS.get(wanted, wanted), Type.F16) if fits(each, shape[-1]))
        choices.append(Choice(wanted, stored, is_open))
    return choices


def _heads_per_value(shapes: dict[str, tuple[int, ...]]) -> float:
    """Return how many of a language model's query heads share a value head."""
    for name, shape in shapes.items():
        if name.endswith(".attn_output.weight"):
            if value := shapes.get(name.replace("_output.", "_v.")):
                return shape[-1] / value[0]
            if fused := shapes.get(name.replace("_output.", "_qkv.")):
                return 2 * shape[-1] / max(1, fused[0] - shape[-1])
    return 1


def _layer_tensor_type(name: str, layers: int, has_small_values: bool, mix: Mix) -> Type:
    """Return the type for a matrix that no special rule covers.

    The attention value and feed-forward down projections are the most sensitive, above all in the first and last
    layers, so some mixes give them more bits.
    """
    found = re.search(r"blk\.(\d+)\.(attn_v\.|attn_qkv(?:_gate)?\.|ffn_down|attn_output\.)", name)
    if not found:
        return mix.default
    if found[2] == "attn_output.":
        return {"Q2_K": Type.Q3_K, "Q3_K_M": Type.Q4_K, "Q3_K_L": Type.Q5_K}.get(mix.name, mix.default)
    layer = int(found[1])
    eighth = layers // 8
    is_sensitive = layer < eighth or layer >= 7 * layers // 8 or (layer - eighth) % 3 == 2
    if mix.name in ("Q4_K_M", "Q5_K_M") and is_sensitive:
        return Type.Q6_K
    if found[2] == "ffn_down":
        return _down_type(layer, layers, mix)
    kind = _value_type(layer, has_small_values, mix)
    # In models with 80 layers the value projections are relatively small, so extra bits cost little.
    return Type.Q5_K if layers == 80 and kind in (Type.Q3_K, Type.Q4_K) else kind


def _value_type(layer: int, is_small: bool, mix: Mix) -> Type:
    match mix.name:
        case "Q2_K" | "Q2_K_S" if is_small:
            return Type.Q4_K
        case "Q2_K":
            return Type.Q3_K
        case "Q3_K_M":
            return Type.Q5_K if layer < 2 else Type.Q4_K
        case "Q3_K_L":
            return Type.Q5_K
        case "IQ4_NL" | "IQ4_XS" if is_small:
            return Type.Q5_K
        case "Q4_K_S" if layer < 4:
            return Type.Q5_K
    return mix.default


def _down_type(layer: int, layers: int, mix: Mix) -> Type:
    in_all_layers = {"Q2_K": Type.Q3_K, "Q3_K_M": Type.Q4_K, "Q3_K_L": Type.Q5_K}
    in_first_eighth = {"Q2_K_S": Type.Q4_K, "Q4_K_S": Type.Q5_K}
    if mix.has_imatrix:
        in_first_eighth |= {"Q4_0": Type.Q4_1, "Q5_0": Type.Q5_1}
    else:
        in_first_eighth |= {"IQ4_NL": Type.Q5_K, "IQ4_XS": Type.Q5_K}
    if mix.name == "Q3_K_M" and layer < layers // 16:
        return Type.Q5_K
    return (in_all_layers | (in_first_eighth if layer < layers // 8 else {})).get(mix.name, mix.default)
