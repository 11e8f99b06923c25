"""What an engine tells its callers about the model, and about its own load."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from qvl.files.stamps import Stamp
from qvl.inputs.conversation import Turn
from qvl.models.vision.projector import Family
from qvl.options.budget import TokenBudget
from qvl.options.loading import LoadOptions


class ModelFiles(NamedTuple):
    """The files that a model was loaded from. A split GGUF has a path for each part."""

    model: Sequence[Path]
    projector: Sequence[Path]
    adapters: Sequence[tuple[Path, float]]  # each with its scale
    stamps: Sequence[Stamp]  # of all the files that are memory-mapped, a draft model's included
    others: Sequence[Path]  # the draft model, and the projectors that lie beside the model

    @property
    def mentioned(self) -> set[Path]:
        """Every path that one of the engine's errors may mention."""
        adapters = (path for path, _ in self.adapters)
        return {*self.model, *self.projector, *adapters, *self.others, *(stamp.path for stamp in self.stamps)}


class VisionInfo(NamedTuple):
    """The facts about a projector: its family, and how to turn a limit in pixels into a `TokenBudget`."""

    family: Family
    pixels_per_token: int
    max_tokens: int  # of one picture, unless a budget says otherwise


class ModelFacts(NamedTuple):
    """What servers tell their clients about a model."""

    architecture: str
    parameters: int
    file_type: str  # see `quantization_name`
    bytes: int
    modified: float  # by `time.time`
    chat_template: str
    thinks: bool
    media: Sequence[str]  # the kinds that it takes: "image", "video" and "audio"


@dataclass(frozen=True)
class ModelInfo:
    """The facts about a loaded model. They never change."""

    name: str  # the model's path, for messages
    titles: Sequence[str]  # what else it is called: in its file, by its store, and as a file
    options: LoadOptions = field(repr=False)  # those that it was loaded with; they may hold a token
    facts: ModelFacts
    files: ModelFiles
    context_size: int
    parallel: int  # the most requests that run at once
    sequence_bytes: int  # that the cache of the shortest sequence takes
    budget: TokenBudget  # for media whose request gives none
    vision: VisionInfo | None  # None if no projector is loaded
    preamble: Sequence[Turn]  # the messages from Ollama's store that open every conversation
    advised_settings: Sequence[str]  # the names of the default settings that follow the advice of the model's makers


class EngineStats(NamedTuple):
    """A snapshot of an engine's load and counters."""

    running: int
    waiting: int
    encoded_views: int
    prefilled_tokens: int
    decoded_tokens: int
    prefix_cache_bytes: int
    vision_cache_bytes: int
