"""`qvl.load`."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from qvl.api.model import Model
from qvl.loading.loader import load_engine
from qvl.options.loading import LoadOptions, PathName


def load(
    model: PathName,
    mmproj: PathName | Literal[False] | None = None,
    *,
    threads: int | None = None,
    ctx_size: int | None = None,
    precision: Literal["fast", "fastest", "exact"] = "fast",
    image_max_tokens: int | None = None,
    image_min_tokens: int | None = None,
    cache_type_k: str | None = None,
    cache_type_v: str | None = None,
    chat_template: str | None = None,
    hf_file: str | None = None,
    hf_token: str | None = None,
    offline: bool = False,
    lora: PathName | Sequence[PathName] | Mapping[Any, float] | None = None,
    parallel: int | None = None,
    cache_ram: float | None = None,
    vision_cache_ram: float | None = None,
    video_max_tokens: int | None = None,
    video_fps: float | None = None,
    draft: PathName | None = None,
    draft_tokens: int | None = None,
    draft_max_tokens: int | None = None,
    prune_patches: bool = False,
    prune_tolerance: int | None = None,
) -> Model:
    """Load a model, and return it ready to use. The weights are memory-mapped, not copied.

    Args:
        model: A GGUF file, `"owner/repo[:quant]"` on Hugging Face, or a name that `qvl models` lists, such as Ollama's.
        mmproj: The projector's file, or False for none. By default the model brings its own: the repository's, the one
            inside its file, or the only one beside it that fits.
        threads: How many threads compute. The default is the cores that this process may use.
        ctx_size: The most tokens in a prompt and its answer. The default is what the model was trained for.
        precision: "fast"; "fastest", which also multiplies 8-bit and 16-bit weights in coarse int8; or "exact", which
            is float32 throughout and slow.
        image_max_tokens: Larger pictures are shrunk to this many tokens. The default is 4,096, or the file's if fewer.
        image_min_tokens: Smaller pictures are enlarged to this many tokens.
        cache_type_k: The type of the KV cache's keys: "f16", "q8_0" or "f32". The default has 16 bits, or 32 if exact.
        cache_type_v: The same, for its values.
        chat_template: Jinja source to use in place of the file's template, or "chatml".
        hf_file: The model's file in the repository, in place of a quant.
        hf_token: The token for a private repository. The default is `HF_TOKEN`.
        offline: Use only files that are already downloaded.
        lora: A GGUF adapter's path, a list of them, or a mapping from paths to scales.
        parallel: The most requests that are batched together. The default is 16.
        cache_ram: MiB for the prefix cache. The default is 2,048; 0 is none, and -1 is no limit.
        vision_cache_ram: MiB for encoded pictures. The default is 256; 0 is none, and -1 is no limit.
        video_max_tokens: The most tokens for one video. The default is 8,192.
        video_fps: How many frames are sampled from each second of video. The default is 2.
        draft: A small model or an EAGLE-3 head for speculative decoding, as a path or a repository.
        draft_tokens: A fixed number of draft tokens in each step. By default qvl drafts as many as pay off.
        draft_max_tokens: The most draft tokens in a step. 0 switches speculative decoding off.
        prune_patches: Leave out the parts of a picture that repeat their neighbours, such as blank paper. This is
            faster and changes answers. Only Qwen3-VL and Qwen3.5 have it.
        prune_tolerance: How much, from 0 to 254, a pruned pixel may differ from its neighbour. The default is 12.

    Raises:
        QvlError: An argument is wrong, a file is missing or damaged, or the files do not belong together.
    """
    return Model(load_engine(LoadOptions(**locals())))
