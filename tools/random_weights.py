"""Write a model and its mmproj with random weights, in the shapes and tensor types of a published Qwen.

    python -m tools.random_weights OUTDIR [--size 3B] [--vocabulary SOME.gguf]

The model is Q4_K_M, and the mmproj comes as f16 and as Q8_0. They are for timing: their answers mean nothing.
"""

import argparse
import itertools
import math
from collections.abc import Iterator
from pathlib import Path

import gguf
import numpy as np

from qvl.convert.mixes import MIXES, Type, choose_types
from qvl.convert.plan import GgufPlan, PlannedTensor
from qvl.convert.writer import write_gguf
from qvl.files.gguf import GgufFile
from qvl.files.plain import replacing
from qvl.text.bpe import BYTE_OF
from qvl.text.template import CHATML
from qvl.text.tokenizer import TokenType
from tools.shapes import SIZES, Shapes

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
    """Return a random matrix in a GGUF type, as uint8 [height, bytes in a row], with a deviation of about `scale`."""
    kind = Type[type_name]
    if type_name == "NVFP4":  # the package cannot write it either. Its scales are E4M3: 8 codes to an octave, 56 for 1.
        blocks = rng.integers(0, 256, (height, width // 64, 36), np.uint8)
        blocks[..., :4] = np.clip(56 + 8 * math.log2(scale / 3) + rng.uniform(-4, 4, blocks[..., :4].shape), 1, 126)
        return blocks.reshape(height, -1)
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
    """Return each tensor's shape with the type that the quantization `mix` gives it."""
    choices = choose_types(shapes, MIXES[mix])
    return {name: (shape, choice.stored) for (name, shape), choice in zip(shapes.items(), choices, strict=True)}


def write_random(
    path: Path, architecture: str, metadata: dict, tensors: dict[str, tuple[tuple[int, ...], Type]]
) -> None:
    """Write a GGUF file with the given tensors, filled with random values."""
    rng = np.random.default_rng(0)

    def encoded() -> Iterator[np.ndarray]:
        for name, (shape, kind) in tensors.items():
            if len(shape) == 1:
                values = 0.1 * rng.standard_normal(shape, np.float32) + (
                    name.endswith("weight") and "shexp" not in name
                )
                yield -abs(values) if name.endswith("ssm_a") else values
            else:
                inputs = shape[-1] if "_exps" in name else math.prod(shape[1:])
                height = math.prod(shape) // inputs
                rows = random_blocks(kind.name, min(height, DISTINCT_ROWS), inputs, rng, inputs**-0.5)
                yield np.resize(rows, (height, rows.shape[1]))

    planned = [PlannedTensor(name, shape, None).in_type(kind) for name, (shape, kind) in tensors.items()]
    with replacing(path) as temporary:
        for _ in write_gguf(temporary, GgufPlan(architecture, metadata, planned), encoded()):
            pass


def vocabulary_keys(size: int, source: Path | None) -> dict:
    """Return tokenizer metadata with Qwen's token ids and sizes.

    Without a `source`, the ordinary tokens are bytes, then pairs and triples of them.
    """
    if source:
        file = GgufFile(source)
        tokens = file.texts("tokenizer.ggml.tokens")[:ORDINARY_TOKENS]
        merges = file.texts("tokenizer.ggml.merges")
    else:
        # tokenizers 1.0 indexes the merges among its first 512 tokens with 16 bits, and panics if they are 65,535 or
        # more. So only half of the bytes begin a pair, and the first 256 pairs begin no triple.
        pairs = [*itertools.product([*BYTE_OF][:128], BYTE_OF)]
        triples = itertools.product(map("".join, pairs[256:]), BYTE_OF)
        joined = [*itertools.islice(itertools.chain(pairs, triples), ORDINARY_TOKENS - 256)]
        tokens = [*BYTE_OF, *map("".join, joined)]
        merges = [*map(" ".join, joined)]
    padding = [f"[PAD{token}]" for token in range(len(tokens) + len(CONTROLS), size)]
    types = [TokenType.NORMAL] * len(tokens) + [TokenType.CONTROL] * len(CONTROLS) + [TokenType.UNUSED] * len(padding)
    keys = {"model": "gpt2", "pre": "qwen2", "tokens": [*tokens, *CONTROLS, *padding], "merges": merges}
    keys |= {"token_type": [*map(int, types)], "eos_token_id": 151645, "bos_token_id": 151643, "add_bos_token": False}
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | {"tokenizer.chat_template": CHATML}


def write_model(path: Path, size: Shapes, vocabulary_source: Path | None = None, only: Type | None = None) -> None:
    """Write a random model as Q4_K_M, or with all its matrices of the type `only`."""
    tensors = typed(size.tensors(), "Q4_K_M")
    if only:
        tensors = {name: (shape, kind if kind == Type.F32 else only) for name, (shape, kind) in tensors.items()}
    metadata = {"general.name": "random", "general.file_type": 15}
    metadata |= {f"{size.architecture}.{key}": value for key, value in size.keys().items()}
    write_random(path, size.architecture, metadata | vocabulary_keys(size.vocabulary, vocabulary_source), tensors)


def write_projector(path: Path, size: str, kind: Type) -> None:
    tower = SIZES[size].tower
    output = SIZES[size].width
    write_random(path, "clip", tower.keys(output), typed(tower.tensors(output), kind.name))


def ensure_files(folder: Path, size: str, vocabulary: Path | None = None) -> tuple[Path, Path, Path]:
    """Return the paths of the model, the f16 mmproj and the Q8_0 mmproj, writing any that do not exist."""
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
