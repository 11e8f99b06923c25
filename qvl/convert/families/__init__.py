"""The registry of converters. Each family has one module here, with its tensor names and rewrites."""

from typing import Any

from qvl.convert.families import internvl, qwen2_vl, qwen3_vl, qwen25_omni, qwen25_vl, qwen35, smolvlm
from qvl.convert.families.text_only import TEXT_CONVERSIONS
from qvl.convert.spec import FamilyConverter
from qvl.errors import QvlError
from qvl.models.spec import Architecture

CONVERTERS = [each.CONVERTER for each in (qwen2_vl, qwen25_vl, qwen25_omni, qwen3_vl, qwen35, internvl, smolvlm)]
DECODER_CONVERSIONS = TEXT_CONVERSIONS | {
    architecture: conversion for each in CONVERTERS for architecture, conversion in each.decoders.items()
}
_BY_MODEL_TYPE = {model_type: each for each in CONVERTERS for model_type in each.family.model_types}
_TEXT_ONLY = {model_type: each for each in DECODER_CONVERSIONS for model_type in each.model_types}


def identify(config: dict[str, Any], name: str) -> tuple[Architecture, FamilyConverter | None]:
    """Return a checkpoint's decoder and its family's converter, from its config.json. A text model has no converter."""
    model_type = str(config.get("model_type"))
    if model_type in _TEXT_ONLY:
        return _TEXT_ONLY[model_type], None
    if model_type not in _BY_MODEL_TYPE:
        known = ", ".join([*_BY_MODEL_TYPE, *_TEXT_ONLY])
        raise QvlError(f"cannot convert {name}: its model type is {model_type!r}, and qvl converts {known}")
    converter = _BY_MODEL_TYPE[model_type]
    if architecture := converter.family.model_types[model_type]:
        return architecture, converter

    # The config names the language model. transformers assumes Qwen2 if it does not.
    inner = (config.get("text_config") or config.get("llm_config") or {}).get("model_type", "qwen2")
    for architecture in converter.family.architectures:
        if inner in architecture.model_types:
            return architecture, converter
    raise QvlError(f"cannot convert {name}: its language model is {inner!r}; choose one that is built on Qwen")
