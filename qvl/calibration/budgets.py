"""What a calibration may spend: the bytes that some tensors share, and the types that each may take."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from qvl.calibration.sensitivity import candidates_for
from qvl.convert.mixes import MIXES, TYPES, Mix, Type, bits_of, bytes_of, tower_mix
from qvl.convert.plan import PlannedTensor
from qvl.convert.quantize import Output
from qvl.errors import QvlError
from qvl.models.layers.config import DecoderConfig
from qvl.models.normalize import normalized
from qvl.system.progress import readable_size

# A probe sees few tokens, and may miss what other inputs need. So no tensor gets many fewer bits than its mix has.
_MOST_BITS_BELOW = 1.25
_ADDED_BYTES = 2048  # in a file's header, for the keys that quantizing adds
_LADDER = ("Q6_K", "Q5_K_M", "Q5_K_S", "Q4_K_M", "Q4_K_S", "IQ4_XS", "Q3_K_L", "Q3_K_M", "Q3_K_S", "Q2_K", "Q2_K_S")


class Budget(NamedTuple):
    """Tensors whose types are chosen together, and the most bytes that they may take."""

    types: dict[str, list[Type]]
    size: int


def is_in_tower(name: str) -> bool:
    return name.startswith(("v.", "mm.")) and not name.startswith("mm.a.")


def reached(output: Output, has_pictures: bool) -> list[PlannedTensor]:
    """Return the tensors that calibration runs: none of a draft head, for sound, or of a tower without pictures."""
    drafts = () if output.source.is_projector else DecoderConfig(normalized(output.source)).draft_layers
    unreached = ("a.", "mm.a.", "mtp.", "cls.", *(f"blk.{layer}." for layer in drafts))
    tensors = (each for each in output.plan.tensors if not each.name.startswith(unreached))
    return [each for each in tensors if has_pictures or not is_in_tower(each.name)]


def _file_size(output: Output) -> int:
    """Return a bound on the size of an output's file, with its header and its padding."""
    source = output.source
    header = source.size - sum(tensor.data.size for tensor in source.tensors.values())
    return header + _ADDED_BYTES + output.plan.size + 32 * len(output.plan.tensors)


def _budget(
    outputs: Sequence[Output], mix: Mix, has_pictures: bool, spare: int, left_out: Type | None = None
) -> Budget:
    """Return the budget of the outputs' open tensors: what they take now, and `spare` bytes more."""
    tensors = [each for output in outputs for each in reached(output, has_pictures) if each.choice.is_open]
    allowed = [kind for kind in TYPES.values() if bits_of(kind) >= mix.bits - _MOST_BITS_BELOW and kind != left_out]
    types = {each.name: [kind for kind in candidates_for(each) if kind in allowed] for each in tensors}
    return Budget(types, sum(each.size for each in tensors) + spare)


def _within_size(
    flexible: Sequence[Output], fixed: Sequence[Output], size: int, wishes: Mix, has_pictures: bool
) -> tuple[list[Output], Budget]:
    """Return the `flexible` outputs in the largest mix with which all files fit in `size`, and their shared budget.

    That mix names the files' type, and is kept by the tensors that calibration does not reach. `wishes` has the user's
    overrides.
    """
    for name in _LADDER:
        mix = wishes._replace(name=name, file_type=MIXES[name].file_type, default=MIXES[name].default)
        outputs = [
            each.in_mix(tower_mix(mix) if each.source.is_projector and not has_pictures else mix) for each in flexible
        ]
        if (spare := size - sum(map(_file_size, [*outputs, *fixed]))) >= 0:
            break
    budget = _budget(outputs, mix, has_pictures, spare)
    shapes = {tensor.name: tensor.shape for output in outputs for tensor in output.plan.tensors}
    if (short := sum(bytes_of(types[0], shapes[name]) for name, types in budget.types.items()) - budget.size) > 0:
        least = f"{readable_size(size + short)} ({size + short:,} bytes)"
        raise QvlError(f"the smallest types take {least}, and --size is {readable_size(size)}; raise it")
    return outputs, budget


def share_out(
    outputs: Sequence[Output], mixes: Sequence[Mix], size: int | None, flexible: int, has_pictures: bool
) -> tuple[list[Output], list[Budget]]:
    """Return the outputs in their final mixes, and the budgets of their open tensors.

    With a `size` for all the files, the first `flexible` outputs share what the others leave. Each of the others stays
    within what its mix would take without calibration.
    """
    flexible = flexible if size else 0
    budgets = []
    for output, mix in zip(outputs[flexible:], mixes[flexible:], strict=True):
        # IQ4_XS errs least for its size, but prefills more slowly than the mixes that lack it.
        slower = None if mix.name.startswith("IQ") else Type.IQ4_XS
        budgets.append(_budget([output], mix, has_pictures, -_ADDED_BYTES - 32 * len(output.plan.tensors), slower))
    if not size:
        return [*outputs], budgets
    settled, shared = _within_size(outputs[:flexible], outputs[flexible:], size, mixes[0], has_pictures)
    return [*settled, *outputs[flexible:]], [shared, *budgets]


def parse_size(text: str) -> int:
    """Return the bytes in a size such as 1.2G, 1200MB or 1.1GiB. G and GB are powers of 1000, which are the smaller."""
    found = re.fullmatch(r"\s*(\d{1,15}(?:\.\d*|,\d\d?)?|\.\d+)\s*(?:([KMGT])(I?))?B?\s*", text.upper())
    unit = (1024 if found[3] else 1000) ** (1 + "KMGT".index(found[2])) if found and found[2] else 1
    if not found or (size := round(float(found[1].replace(",", ".")) * unit)) < 100_000:  # so small, it lacks its unit
        raise QvlError(f"--size is {text!r}; write a number with its unit, such as 1.2G, 800M or 1.1GiB")
    return size
