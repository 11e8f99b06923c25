"""Maps transformers' tensor names, both older and current, to GGUF's.

A tensor's stored name is its key in the checkpoint. Its short name is that key without the prefixes that differ between
versions of transformers, such as `model.language_model.`.
"""

import functools
import re
from collections.abc import Iterable, Mapping

from qvl.convert.checkpoint import Checkpoint
from qvl.convert.plan import PlannedTensor

_VISION = re.compile(
    r"(?:model\.|thinker\.)?"
    r"(?:(?:visual|vision_model|vision_tower|connector|multi_modal_projector)\.|(?=mlp1|audio_tower))(.*)"
)
_SPEECH = ("talker.", "token2wav.")  # Omni's speech output, which is not converted
_NUMBER = re.compile(r"(?:(?<=layers\.|blocks\.)|(?<=layer\.)|(?<=experts\.))\d+")
_TEXT_PREFIX = re.compile(r"^(?:thinker\.|model\.|language_model\.|text_model\.)*")


def place_of(key: str) -> tuple[bool, str]:
    """Return (whether the tensor belongs in the mmproj, its short name) for a stored name."""
    found = _VISION.fullmatch(key)
    return (True, found[1]) if found else (False, _TEXT_PREFIX.sub("", key, 1))


def split_towers(checkpoint: Checkpoint) -> tuple[dict[str, str], dict[str, str]]:
    """Return the language model's tensors and the mmproj's, each as a mapping from short names to stored names."""
    towers: tuple[dict[str, str], dict[str, str]] = {}, {}
    for key in checkpoint.tensors:
        if not key.endswith("rotary_emb.inv_freq") and not key.startswith(_SPEECH):
            is_vision, short = place_of(key)
            towers[is_vision][short] = key
    return towers


def renamed(checkpoint: Checkpoint, stored_names: Mapping[str, str], names: Mapping[str, str]) -> list[PlannedTensor]:
    """Plan the tensors in `stored_names` under their GGUF names, in block order.

    `names` maps the short names of modules, and of parameters outside any module, with {} for a block's or an expert's
    number. A tensor that it does not cover is an error, and is never dropped silently.
    """
    planned = []
    for short, key in stored_names.items():
        pattern = _NUMBER.sub("{}", short)
        module, _, kind = pattern.rpartition(".")
        if pattern not in names and module not in names:
            raise checkpoint.error(f"qvl does not know its tensor {key}; if that is an adapter's, give it with --lora")
        name = (names.get(pattern) or f"{names[module]}.{kind}").format(*_NUMBER.findall(short))
        planned.append(PlannedTensor(name, checkpoint.tensors[key].shape, functools.partial(checkpoint.read, key)))
    return in_block_order(planned)


def in_block_order(tensors: Iterable[PlannedTensor]) -> list[PlannedTensor]:
    """Sort tensors by name, comparing numbers by value, so that blk.2 comes before blk.10."""
    return sorted(tensors, key=lambda tensor: re.sub(r"\d+", lambda number: number[0].zfill(5), tensor.name))


def in_blocks(source: str, target: str, names: Mapping[str, str]) -> dict[str, str]:
    """Prefix a name map so that it applies in every block: `source.{}.old` becomes `target.{}.new`."""
    return {f"{source}.{{}}.{old}": f"{target}.{{}}.{new}" for old, new in names.items()}


def rename_mtp_layers(stored_names: dict[str, str], layers: int) -> dict[str, str]:
    """Rename the multi-token prediction (`mtp.`) tensors as extra layers after the model's last one."""

    def renumbered(found: re.Match[str]) -> str:
        return f"layers.{layers + int(found[1] or 0)}."

    return {re.sub(r"^mtp\.(?:layers\.(\d+)\.)?", renumbered, short): key for short, key in stored_names.items()}
