"""Write a model and its mmproj with random weights, in the shapes and tensor types of a published Qwen2.5-VL.

    python -m tools.random_weights OUTDIR [--size 3B|7B] [--vocabulary SOME.gguf]

The model is Q4_K_M, and the mmproj comes as f16 and as Q8_0. They are for timing: their answers mean nothing.
"""

import argparse
import itertools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np

from qvl.convert.mixes import MIXES, Type, choose_types
from qvl.convert.projectors import CLIP_MEAN, CLIP_STD
from qvl.convert.writer import Plan, Planned, write_gguf
from qvl.files.gguf import GgufFile
from qvl.files.plain import replacing
from qvl.text.bpe import BYTE_OF
from qvl.text.template import CHATML
from qvl.text.tokenizer import TokenType


class Shapes(NamedTuple):
    layers: int
    width: int
    hidden: int
    heads: int
    kv_heads: int
    vocabulary: int
    tied: bool


SIZES = {"3B": Shapes(36, 2048, 11008, 16, 2, 151936, True), "7B": Shapes(28, 3584, 18944, 28, 4, 152064, False)}
CONTROLS = (
    *("<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|object_ref_start|>", "<|object_ref_end|>", "<|box_start|>"),
    *("<|box_end|>", "<|quad_start|>", "<|quad_end|>", "<|vision_start|>", "<|vision_end|>", "<|vision_pad|>"),
    *("<|image_pad|>", "<|video_pad|>"),
)
ORDINARY_TOKENS = 151643
DISTINCT_ROWS = 1021  # more would only take longer to make
# The types that the `gguf` package cannot write: where a block keeps its f16 factors, and sizes for them that give
# random codes about unit variance. IQ1_M has its factor in the high nibbles of its last four 16-bit words.
FACTORS = {
    "Q2_K": {80: 1 / 13.5, 82: 1.5 / 13.5},
    "Q3_K": {108: 1 / 43},
    "Q4_K": {0: 1 / 260, 2: 7.5 / 260},
    "Q5_K": {0: 1 / 530, 2: 15.5 / 530},
    "Q6_K": {208: 1 / 1370},
    "IQ4_NL": {0: 1 / 68},
    "IQ4_XS": {0: 1 / 1250},
    "IQ3_S": {0: 1 / 140},
    "IQ3_XXS": {0: 1 / 150},
    **{name: {0: 1 / 56} for name in ("IQ2_S", "IQ2_XS", "IQ2_XXS")},
    "IQ1_S": {0: 1 / 7},
    "IQ1_M": {},
}


def random_blocks(type_name: str, height: int, width: int, rng: np.random.Generator, scale: float = 1.0) -> np.ndarray:
    """uint8 [height, bytes in a row]."""
    kind = Type[type_name]
    if type_name not in FACTORS:
        return gguf.quantize(rng.standard_normal((height, width), np.float32) * np.float32(scale), kind).view(np.uint8)
    values, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = rng.integers(0, 256, (height, width // values, size), np.uint8)
    spread = scale * rng.uniform(0.7, 1.3, (height, width // values, 1))
    for offset, factor in FACTORS[type_name].items():
        blocks[..., offset : offset + 2] = (factor * spread).astype(np.float16).view(np.uint8)
    if type_name == "IQ1_M":
        factor = (spread / 7).astype(np.float16).view(np.uint16)
        blocks[..., 49::2] = blocks[..., 49::2] & 0x0F | (factor >> np.arange(0, 16, 4) & 0xF) << 4
    return blocks.reshape(height, -1)


def typed(shapes: dict[str, tuple[int, ...]], mix: str) -> dict[str, tuple[tuple[int, ...], Type]]:
    choices = choose_types(shapes, MIXES[mix])
    return {name: (shape, choice.stored) for (name, shape), choice in zip(shapes.items(), choices, strict=True)}


def write_random(
    path: Path, architecture: str, metadata: dict, tensors: dict[str, tuple[tuple[int, ...], Type]]
) -> None:
    rng = np.random.default_rng(0)

    def encoded() -> Iterator[np.ndarray]:
        for name, (shape, kind) in tensors.items():
            if len(shape) == 1:
                yield 0.1 * rng.standard_normal(shape, np.float32) + name.endswith("weight")
            else:
                inputs = math.prod(shape[1:])
                rows = random_blocks(kind.name, min(shape[0], DISTINCT_ROWS), inputs, rng, inputs**-0.5)
                yield np.resize(rows, (shape[0], rows.shape[1]))

    plan = Plan(architecture, metadata, [Planned(name, shape, None) for name, (shape, _) in tensors.items()])
    with replacing(path) as temporary:
        for _ in write_gguf(temporary, plan, [kind for _, kind in tensors.values()], encoded()):
            pass


def vocabulary_keys(size: int, source: Path | None) -> dict:
    """Qwen's ids and sizes. Without a source, the ordinary tokens are bytes, then pairs and triples of them."""
    if source:
        file = GgufFile(source)
        tokens, merges = file.texts("tokenizer.ggml.tokens")[:ORDINARY_TOKENS], file.texts("tokenizer.ggml.merges")
    else:
        pairs = [*itertools.product(BYTE_OF, BYTE_OF)]
        triples = itertools.product(map("".join, pairs), BYTE_OF)
        joined = [*itertools.islice(itertools.chain(pairs, triples), ORDINARY_TOKENS - 256)]
        tokens, merges = [*BYTE_OF, *map("".join, joined)], [*map(" ".join, joined)]
    padding = [f"[PAD{token}]" for token in range(len(tokens) + len(CONTROLS), size)]
    types = [TokenType.NORMAL] * len(tokens) + [TokenType.CONTROL] * len(CONTROLS) + [TokenType.UNUSED] * len(padding)
    keys = {"model": "gpt2", "pre": "qwen2", "tokens": [*tokens, *CONTROLS, *padding], "merges": merges}
    keys |= {"token_type": [*map(int, types)], "eos_token_id": 151645, "bos_token_id": 151643, "add_bos_token": False}
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | {"tokenizer.chat_template": CHATML}


def write_model(path: Path, size: Shapes, vocabulary_source: Path | None = None, only: Type | None = None) -> None:
    """Q4_K_M, or else with `only` one type of matrix."""
    layers, width, hidden, heads, kv_heads, vocabulary, tied = size
    kv_width = width // heads * kv_heads
    shapes = {"token_embd.weight": (vocabulary, width)}
    for layer in range(layers):
        block = {
            **dict.fromkeys(("attn_norm.weight", "ffn_norm.weight", "attn_q.bias"), (width,)),
            **dict.fromkeys(("attn_k.bias", "attn_v.bias"), (kv_width,)),
            **dict.fromkeys(("attn_q.weight", "attn_output.weight"), (width, width)),
            **dict.fromkeys(("attn_k.weight", "attn_v.weight"), (kv_width, width)),
            **dict.fromkeys(("ffn_gate.weight", "ffn_up.weight"), (hidden, width)),
            "ffn_down.weight": (width, hidden),
        }
        shapes |= {f"blk.{layer}.{name}": shape for name, shape in block.items()}
    shapes["output_norm.weight"] = (width,)
    tensors = typed(shapes if tied else shapes | {"output.weight": (vocabulary, width)}, "Q4_K_M")
    if only:
        tensors = {name: (shape, only if len(shape) == 2 else kind) for name, (shape, kind) in tensors.items()}
    keys = {
        "block_count": layers,
        "context_length": 128000,
        "embedding_length": width,
        "feed_forward_length": hidden,
        "attention.head_count": heads,
        "attention.head_count_kv": kv_heads,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": 1e6,
        "rope.dimension_sections": [16, 24, 24, 0],
    }
    metadata = {"general.name": "random", "general.file_type": 15} | {
        f"qwen2vl.{key}": value for key, value in keys.items()
    }
    write_random(path, "qwen2vl", metadata | vocabulary_keys(vocabulary, vocabulary_source), tensors)


def write_projector(path: Path, size: str, kind: Type) -> None:
    blocks, width, hidden, output = 32, 1280, 3420, SIZES[size].width
    layers = {"mm.0": (4 * width, 4 * width), "mm.2": (output, 4 * width)}
    shapes = {f"v.patch_embd.weight{frame}": (width, 3, 14, 14) for frame in ("", ".1")} | {
        "v.post_ln.weight": (width,)
    }
    for block in map("v.blk.{}".format, range(blocks)):
        shapes |= {f"{block}.ln1.weight": (width,), f"{block}.ln2.weight": (width,)}
        layers |= {f"{block}.attn_{name}": (width, width) for name in ("q", "k", "v", "out")}
        layers |= {
            f"{block}.ffn_gate": (hidden, width),
            f"{block}.ffn_up": (hidden, width),
            f"{block}.ffn_down": (width, hidden),
        }
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    keys = {
        "embedding_length": width,
        "feed_forward_length": hidden,
        "block_count": blocks,
        "projection_dim": output,
        "attention.head_count": 16,
        "attention.layer_norm_epsilon": 1e-6,
        "patch_size": 14,
        "image_size": 560,
        "image_mean": CLIP_MEAN,
        "image_std": CLIP_STD,
        "n_wa_pattern": 8,
    }
    metadata = {"clip.has_vision_encoder": True, "clip.projector_type": "qwen2.5vl_merger", "clip.use_silu": True}
    tensors = typed(shapes, kind.name)
    write_random(path, "clip", metadata | {f"clip.vision.{key}": value for key, value in keys.items()}, tensors)


def ensure_files(folder: Path, size: str, vocabulary: Path | None = None) -> tuple[Path, Path, Path]:
    """The model, the f16 mmproj and the Q8_0 one. Those that exist are kept."""
    folder.mkdir(parents=True, exist_ok=True)
    model = folder / f"random-{size}-Q4_K_M.gguf"
    projectors = {kind: folder / f"mmproj-random-{size}-{kind.name}.gguf" for kind in (Type.F16, Type.Q8_0)}
    if not model.exists():
        write_model(model, SIZES[size], vocabulary)
    for kind, path in projectors.items():
        if not path.exists():
            write_projector(path, size, kind)
    return model, *projectors.values()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("outdir", type=Path)
    parser.add_argument("--size", choices=SIZES, default="3B")
    parser.add_argument(
        "--vocabulary", type=Path, help="a GGUF with Qwen's vocabulary, to use in place of a made-up one"
    )
    flags = parser.parse_args()
    print(*ensure_files(flags.outdir, flags.size, flags.vocabulary), sep="\n")
