"""The options for loading a model: the keywords of `qvl.load`, and the flags of every command that runs a model."""

import functools
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, get_args

from qvl.options.fields import option

PathName: TypeAlias = str | os.PathLike[str]
Precision: TypeAlias = Literal["fast", "fastest", "exact"]
PRECISIONS = get_args(Precision)

PARALLEL = 16
CACHE_RAM = 2048  # MiB
VISION_CACHE_RAM = 256  # MiB
PRUNE_TOLERANCE = 12  # of 255; just under the 5% grey with which tables are often shaded

_model = functools.partial(option, group="model")
_hub = functools.partial(option, group="hub")
_speculation = functools.partial(option, group="speculation")


@dataclass(frozen=True)
class LoadOptions:
    """What to load, and how. None asks for the default. `load_engine` checks the values.

    The options without flags here have flags that need code of their own, in `qvl/cli/model_flags.py`.
    """

    model: PathName
    mmproj: PathName | Literal[False] | None = option(None, None, "the projector")
    lora: PathName | Sequence[PathName] | Mapping[Any, float] | None = option(None, None, "LoRA adapters")
    draft: PathName | None = option(None, None, "a draft model or an EAGLE-3 head")
    hf_file: str | None = _model(
        None, str, "the repository's model file, in place of QUANT", "-hff --hf-file", metavar="FILE"
    )
    hf_token: str | None = _hub(
        None, str, "for private repositories (default: HF_TOKEN)", "-hft --hf-token", metavar="TOKEN"
    )
    offline: bool = _hub(False, bool, "use only what is already downloaded", "--offline")
    threads: int | None = _model(None, int, "default: the cores that this process may use", "-t --threads")
    ctx_size: int | None = _model(None, int, "the context size in tokens (default: the model's)", "-c --ctx-size")
    precision: Precision = _model(
        "fast",
        str,
        "fastest speeds up 8-bit and 16-bit weights by rounding them further; exact is f32 throughout, and slow",
        "--precision",
    )
    cache_type_k: str | None = _model(
        None, str, "for the KV cache's keys: f16, q8_0 or f32 (default: 16 bits)", "-ctk --cache-type-k", metavar="TYPE"
    )
    cache_type_v: str | None = _model(None, str, "the same, for its values", "-ctv --cache-type-v", metavar="TYPE")
    parallel: int | None = _model(None, int, f"the most requests in a batch (default: {PARALLEL})", "-np --parallel")
    cache_ram: float | None = _model(
        None, float, f"for the prefix cache (default: {CACHE_RAM})", "-cram --cache-ram", metavar="MIB"
    )
    vision_cache_ram: float | None = _model(
        None, float, f"for encoded pictures (default: {VISION_CACHE_RAM})", "--vision-cache-ram", metavar="MIB"
    )
    image_max_tokens: int | None = _model(
        None, int, "for one picture (default: 4096, or the file's if fewer)", "--image-max-tokens"
    )
    image_min_tokens: int | None = _model(None, int, "smaller pictures are enlarged", "--image-min-tokens")
    prune_patches: bool = _model(
        False, bool, "skip a picture's blank areas, which changes answers (Qwen3-VL and Qwen3.5)", "--prune-patches"
    )
    prune_tolerance: int | None = _model(
        None,
        int,
        f"how much, of 255, a skipped pixel may differ from its neighbour (default: {PRUNE_TOLERANCE})",
        "--prune-tolerance",
    )
    video_max_tokens: int | None = _model(None, int, "for one video (default: 8192)", "--video-max-tokens")
    video_fps: float | None = _model(None, float, "frames sampled from each second (default: 2)", "--video-fps")
    chat_template: str | None = _model(
        None, str, "in place of the file's own: a template's text, or chatml", "--chat-template", metavar="JINJA"
    )
    draft_max_tokens: int | None = _speculation(
        None,
        int,
        "the most draft tokens in a step; 0 is none (default: 15, in Qwen3.5 5)",
        "--draft-max --draft --draft-n --spec-draft-n-max",
    )
    draft_tokens: int | None = _speculation(
        None, int, "a fixed number of draft tokens (default: as many as pay off)", "--draft-tokens"
    )
    # Whether a repository of safetensors, named without a quant, keeps its checkpoint's type. Exact mode always does.
    unquantized: bool = False
