"""A model's default sampling: what its store and its file state, or else what its makers advise for thinking."""

import dataclasses
import logging
from typing import Any, NamedTuple

from qvl.errors import QvlError, printable
from qvl.files.gguf import GgufFile
from qvl.loading.stores.source import Source
from qvl.options.settings import Settings
from qvl.outputs.thinking import START, ThinkingTags
from qvl.text.template import ChatTemplate

log = logging.getLogger("qvl")

# The key under `general.sampling` for each setting.
_FILE_KEYS = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repeat_penalty": "penalty_repeat",
    "repeat_last_n": "penalty_last_n",
}
# Qwen's advice for precise work. Its general advice adds a presence penalty, which would alter transcribed text.
_THINKING_ADVICE = {"temperature": 0.6, "top_k": 20, "top_p": 0.95, "min_p": 0.0}
_QWEN38_ADVICE = _THINKING_ADVICE | {"temperature": 1.0}


class Defaults(NamedTuple):
    """A model's default settings, and which of them come from its makers' advice."""

    settings: Settings
    advised: list[str]  # the names of the settings that follow the makers' advice


def _usable_parameters(source: Source) -> dict[str, Any]:
    """Return those of Ollama's parameters that are valid settings here, and warn of the others."""
    usable = {}
    for name, value in source.sampling.items():
        if name == "max_tokens" and value == -2:  # Ollama's "until the context is full", which is the default here
            continue
        try:
            dataclasses.replace(Settings(), **{name: value})
            usable[name] = value
        except QvlError as error:
            log.warning("ignoring a parameter of Ollama's %s: %s", printable(source.name), str(error))
    return usable


def default_sampling(file: GgufFile, source: Source, template: ChatTemplate, tags: ThinkingTags | None) -> Defaults:
    """Work out a model's default sampling settings, and log where they come from.

    Ollama's parameters override the file's `general.sampling` keys. A thinking model gets Qwen's advice only if neither
    states any of the advised settings.
    """
    in_file = {name: file.metadata.get(f"general.sampling.{key}") for name, key in _FILE_KEYS.items()}
    from_ollama = _usable_parameters(source)
    stated = {name: value for name, value in in_file.items() if value is not None} | from_ollama
    advice = {}
    if tags and (tags.start is not None or template.mentions(START)) and not stated.keys() & _THINKING_ADVICE.keys():
        # Only Qwen3.8's template mentions reasoning_effort.
        advice = _QWEN38_ADVICE if template.mentions("reasoning_effort") else _THINKING_ADVICE
    try:
        settings = Settings().updated(stated | advice)
    except QvlError as error:
        raise file.unsupported(f"its sampling defaults are unusable ({error})") from None
    origins = {"Ollama's" if from_ollama else "the file's": stated, "as Qwen advises for thinking, the": advice}
    for origin, values in origins.items():
        if listed := [f"{name} {value:g}" for name, value in values.items() if name != "stop"]:
            log.info("%s sampling defaults: %s", origin, ", ".join(listed))
    return Defaults(settings, [*advice])
