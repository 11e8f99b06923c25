"""Which tensor gets which type in a file of a given name, such as Q4_K_M. The rules are llama-quantize's."""

import re
from typing import NamedTuple

import gguf
from gguf import GGMLQuantizationType as Type

from qvl.errors import QvlError


class Mix(NamedTuple):
    name: str
    file_type: int  # `general.file_type`
    default: Type

    @property
    def bits(self) -> float:
        values, size = gguf.GGML_QUANT_SIZES[self.default]
        return 8 * size / values


_NAMES = "F32 F16 BF16 Q8_0 Q6_K Q5_K_M Q5_K_S Q5_1 Q5_0 Q4_K_M Q4_K_S Q4_1 Q4_0"
MIXES = {
    name: Mix(name, gguf.LlamaFileType["ALL_F32" if name == "F32" else f"MOSTLY_{name}"].value, Type[name[:4]])
    for name in _NAMES.split()
}
_FALLBACKS = {Type.Q4_K: Type.Q5_0, Type.Q5_K: Type.Q5_1, Type.Q6_K: Type.Q8_0}  # with blocks of 32, and no coarser
_NEVER_ROUNDED = re.compile(r"position_embd|pos_embed|ffn_gate_inp|ssm_conv1d")
_PROJECTOR_OUTPUT = re.compile(r"mm\..*|v\.deepstack\..*")


def mix_named(name: str) -> Mix:
    """As in llama-quantize, a number names one too, and Q4_K stands for Q4_K_M."""
    for mix in MIXES.values():
        if name.upper() in (mix.name, mix.name.removesuffix("_M"), str(mix.file_type)):
            return mix
    raise QvlError(f"qvl does not write the type {name!r}; choose from {', '.join(MIXES)}")


def tower_mix(mix: Mix) -> Mix:
    """The mix of the tower that goes with a language model. A tower is small and sensitive, so it keeps 8 bits."""
    return max(mix, MIXES["Q8_0"], key=lambda each: each.bits)


class Choice(NamedTuple):
    wanted: Type
    stored: Type  # another, if rows are no multiple of the wanted type's block


def choose_types(shapes: dict[str, tuple[int, ...]], mix: Mix) -> list[Choice]:
    is_language_model = "token_embd.weight" in shapes
    blocks = r"blk\.(\d+)\." if is_language_model else r".*blk\.(\d+)\."
    layers = 1 + max((int(found[1]) for name in shapes if (found := re.match(blocks, name))), default=0)
    output = "output.weight" if "output.weight" in shapes else "token_embd.weight"
    choices = []
    for name, shape in shapes.items():
        if name == "d2t":  # token ids
            wanted = Type.I64
        elif len(shape) == 1 or not re.search(r"\.weight(\.1)?$", name) or _NEVER_ROUNDED.search(name):
            wanted = Type.F32
        elif name.startswith("a.conv1d."):  # llama.cpp convolves sound in no other type
            wanted = Type.F16
        elif len(shape) > 2 and "_exps." not in name:  # convolutions
            wanted = Type.F16 if mix.default == Type.F16 else Type.F32
        elif is_language_model and name.startswith("v."):  # a tower within the model's file, as Ollama stores it
            wanted = tower_mix(mix).default
        elif name == output or _PROJECTOR_OUTPUT.fullmatch(name):
            wanted = mix.default if mix.bits > 8 else Type.Q6_K
        else:
            wanted = _in_block(name, layers, mix)
        candidates = (wanted, _FALLBACKS.get(wanted, wanted), Type.F16)
        choices.append(
            Choice(wanted, next(each for each in candidates if shape[-1] % gguf.GGML_QUANT_SIZES[each][0] == 0))
        )
    return choices


def _in_block(name: str, layers: int, mix: Mix) -> Type:
    """The values' and the down projections are the most sensitive, above all in the first and last layers."""
    found = re.search(r"blk\.(\d+)\.(attn_v\.|attn_qkv(?:_gate)?\.|ffn_down)", name)
    if not found:
        return mix.default
    layer = int(found[1])
    is_values = found[2] != "ffn_down"
    eighth = layers // 8
    if mix.name.endswith("_K_M") and (layer < eighth or layer >= 7 * layers // 8 or (layer - eighth) % 3 == 2):
        return Type.Q6_K
    if mix.name == "Q4_K_S" and layer < (4 if is_values else eighth):
        return Type.Q5_K
    return Type.Q5_K if is_values and layers == 80 and mix.default == Type.Q4_K else mix.default  # there they are small
