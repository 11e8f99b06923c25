"""What a calibration may spend: the bytes that some tensors share, and the types that each may take."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from qvl.calibration.sensitivity import candidates_for
from qvl.convert.mixes import TYPES, Mix, Type, bits_of, bytes_of, tower_mix
from qvl.convert.plan import PlannedTensor
from qvl.convert.quantize import Output
from qvl.errors import QvlError
from qvl.files.header import StoredValue
from qvl.models.layers.config import DecoderConfig
from qvl.models.normalize import normalized
from qvl.system.progress import readable_size

# A probe sees few tokens, and may miss what other inputs need. So no tensor gets many fewer bits than its mix has.
_MOST_BITS_BELOW = 1.25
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


def _added_bytes(output: Output) -> int:
    """Return a bound on what the new keys, the padding and the shards' own headers add to a file."""
    new = [f"{key}{value}" for key, value in output.plan.metadata.items() if not isinstance(value, StoredValue)]
    return (
        sum(256 + len(each.encode()) + 4 * each.count(",") for each in new)
        + 32 * len(output.plan.tensors)
        + 256 * len(output.files())
    )


def _file_size(output: Output) -> int:
    """Return a bound on the size of an output's files."""
    header = output.source.size - sum(tensor.data.size for tensor in output.source.tensors.values())
    return header + _added_bytes(output) + output.plan.size


def _in_mix(output: Output, mix: Mix, has_pictures: bool) -> Output:
    """Return an output in a mix, except that a tower which calibration does not reach keeps 8 bits."""
    if not output.source.is_projector:
        return output.in_mix(mix)
    lowered, kept = output.in_mix(mix), output.in_mix(tower_mix(mix))
    plan = replace(kept.plan.updated(reached(lowered, has_pictures)), metadata=lowered.plan.metadata)
    return replace(output, plan=plan) if has_pictures else kept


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

    That mix names the files' type, and a draft head keeps it. `wishes` has the user's overrides.
    """
    for name in _LADDER:
        mix = wishes.changed_to(name)
        outputs = [_in_mix(each, mix, has_pictures) for each in flexible]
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
        # IQ4_XS errs least for its size, but prefills slowly. Below 4 bits, what it saves is worth that.
        slower = None if mix.name.startswith("IQ") or mix.bits < 4 else Type.IQ4_XS
        budgets.append(_budget([output], mix, has_pictures, -_added_bytes(output), slower))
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
