"""`Source`, which describes a model on this machine, and the stores that it can come from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Any

from qvl.files.gguf import part_names
from qvl.files.walking import files_under, is_file, is_folder


class Store(StrEnum):
    """A place where models are kept. The value is the name that users see."""

    QVL = "qvl"
    HUGGING_FACE = "Hugging Face"
    OLLAMA = "Ollama"
    LM_STUDIO = "LM Studio"
    LLAMA_CPP = "llama.cpp"


def all_parts(first: Path) -> list[Path]:
    """Return the paths of all the shards of a split GGUF, or the one path of an unsplit one."""
    return [first.with_name(name) for name in part_names(first.name)]


@dataclass(frozen=True)
class Source:
    """A model's files, with what its store says about running it."""

    model: Path  # a GGUF, or the first part of one. In a listing it may be a folder of safetensors.
    projector: Path | None = None
    name: str = ""  # what -m takes to find it
    store: Store | None = None
    fault: str | None = None  # why it cannot run, if the store alone shows that
    alias: str = ""  # owner/repo/file.gguf, for a model that is listed as owner/repo:quant

    # Only Ollama keeps these beside a model.
    adapters: Sequence[Path] = ()
    sampling: Mapping[str, Any] = field(default_factory=dict)  # keywords of `generate`
    messages: Sequence[Mapping[str, str]] = ()  # put at the start of every conversation
    thinks: bool = False  # whether its answers start in <think>, for a file that has no chat template
    go_template: str = ""  # Ollama's chat template, which qvl inspects but never renders

    @property
    def is_safetensors(self) -> bool:
        return is_folder(self.model)

    @property
    def files(self) -> list[Path]:
        """The paths of the model, its projector and its adapters, with every shard. Some may be missing."""
        model = (
            [self.model / name for name in files_under(self.model)] if self.is_safetensors else all_parts(self.model)
        )
        return [*model, *(all_parts(self.projector) if self.projector else ()), *self.adapters]

    @property
    def size(self) -> int:
        """The total bytes of the files that exist."""
        return sum(path.stat().st_size for path in set(self.files) if is_file(path))
