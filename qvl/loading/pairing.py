"""Checks that a model and a projector belong together. A wrong pair would answer fluently, and wrongly."""

import contextlib
import itertools
import logging
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from qvl.errors import QvlError
from qvl.files.gguf import GgufFile, is_later_part
from qvl.files.header import architecture_at
from qvl.models.decoder import Decoder
from qvl.models.families import FAMILIES, architecture_of, load_projector
from qvl.models.normalize import as_projector, normalized, open_model, own_projector
from qvl.models.spec import FAMILY_KEY
from qvl.models.vision.projector import Family, Projector
from qvl.text.tokenizer import ADDED_TYPES, tokenizer_kind
from qvl_kernels import Compute

log = logging.getLogger("qvl")

_MAX_NEIGHBOURS = 32


def check_roles(model: GgufFile, mmproj: GgufFile | None) -> None:
    """Raise an error if a file was given in the wrong role, such as the projector as the model."""
    for file in (model, mmproj):
        if file and file.is_adapter:
            raise file.error("this is a LoRA adapter; give it with --lora, beside the model that it was trained on")
    if model.is_projector:
        if mmproj and not mmproj.is_projector:
            raise QvlError(
                f"the two files are swapped: give {mmproj.path} as the model (-m), and {model.path} as --mmproj"
            )
        raise model.error("this is a projector, not a language model; give it as --mmproj, and the model with -m")
    if mmproj and not mmproj.is_projector:
        what = "the model itself" if mmproj.path.samefile(model.path) else "a language model"
        raise mmproj.error(f"this is {what}, not a projector; give --mmproj the model's mmproj-*.gguf file")


def load_paired(model: GgufFile, mmproj: GgufFile, compute: Compute, strict: bool = False) -> Projector:
    """Load a projector and check that it fits the model. A mismatch of names alone is an error only if `strict`."""
    check_roles(model, mmproj)
    projector = load_projector(mmproj, compute)
    family = projector.family
    width = model.integer(f"{model.architecture}.embedding_length")

    def mismatch(cause: str) -> QvlError:
        return QvlError(
            f"{mmproj.path} does not fit {model.path}: {cause}; use the mmproj that was published with the model"
        )

    if not family.fits(model.architecture):
        raise mismatch(f"it is of another family, {family.name}, and the model is a {model.architecture}")
    if projector.output_width != width:
        raise mismatch(
            f"it is for another size, with embeddings of {projector.output_width} where the model has {width}"
        )
    if projector.deepstack != (wanted := model.integer(f"{model.architecture}.n_deepstack_layers", 0, minimum=0)):
        raise mismatch(f"it gives {projector.deepstack} deepstack features, and the model takes {wanted}")
    tokens = model.texts("tokenizer.ggml.tokens")
    types = model.array("tokenizer.ggml.token_type")
    if family.image_token not in (tokens[each] for each in np.flatnonzero(np.isin(types[: len(tokens)], ADDED_TYPES))):
        raise mismatch(f"the model has no token {family.image_token}, so it was not trained on this family's pictures")

    # Qwen2-VL and Qwen2.5-VL share an architecture, and their 7B and 72B a width. Others' files tell them apart only
    # by hints, so a name alone gives a warning.
    named = _family_by_name(model)
    stated = model.text(FAMILY_KEY, (named or family).name)
    if stated != family.name:
        error = mismatch(f"it is of another family, {family.name}, and the model is a {stated}")
        context = model.integer(f"{model.architecture}.context_length")
        if strict or FAMILY_KEY in model.metadata or (named and context == named.published_context):
            raise error
        log.warning("going by the model's name, %s", error)
    return projector


def _family_by_name(model: GgufFile) -> Family | None:
    """Return the family that a model's `general.name` mentions, if any."""
    name = model.text("general.name", "")
    for family in FAMILIES:
        if family.fits(model.architecture) and family.name_pattern and re.search(family.name_pattern, name, re.I):
            return family
    return None


def name_mismatch(model: GgufFile, mmproj: GgufFile) -> str:
    """Return a clause for a warning if the two files name different models, or else an empty string.

    Models of one family can share a width, so a projector that fits may still have been trained for another.
    """
    names = [file.text("general.name", "") for file in (mmproj, model)]
    first, second = (re.sub(r"[\W_]", "", name.casefold()) for name in names)
    if first in second or second in first:
        return ""
    return f"; it is named {names[0]!r:.80} and the model {names[1]!r:.80}, so check that they belong together"


def check_runs(file: GgufFile, mmproj: GgufFile | None = None) -> Projector | None:
    """Refuse what `load` would refuse of these files, as far as that shows without building the tokenizer."""
    model = normalized(file)
    mmproj = as_projector(mmproj) if mmproj else own_projector(file)
    check_roles(model, mmproj)
    Decoder(model, architecture_of(model), Compute())
    tokenizer_kind(model)
    return load_paired(model, mmproj, Compute()) if mmproj else None


def _neighbours(file: GgufFile) -> Iterator[Path]:
    """Yield the projectors in a model's folder, or the models in a projector's."""
    if file.has_weights:
        for path in sorted(file.path.absolute().parent.glob("*.[gG][gG][uU][fF]")):
            if not is_later_part(path.name) and (architecture_at(path) == "clip") != file.is_projector:
                yield file.path.with_name(path.name)


def fitting_neighbours(file: GgufFile) -> list[GgufFile]:
    """Return the projectors beside a model that fit it, or the models beside a projector that it fits."""
    fitting = []
    for path in itertools.islice(_neighbours(file), _MAX_NEIGHBOURS):
        with contextlib.suppress(QvlError):
            other = open_model(path)
            model, mmproj = (other, file) if file.is_projector else (file, other)
            load_paired(model, mmproj, Compute(), strict=True)
            fitting.append(other)
    return fitting
