"""Small GGUF files of every kind, damaged as a string of bytes dictates. For the property tests and the fuzzer."""

import contextlib
import gc
import io
import logging
import struct
import time
from unittest import mock

import numpy as np

import qvl
from qvl.cli import main
from qvl.files.header import parse_header, stored_metadata
from qvl.text.template import CHATML
from tests.support.adapters import as_gguf, write_peft
from tests.support.checkpoints import converted, picture, write_qwen
from tests.support.families import write_family
from tests.support.files import rewritten
from tests.support.reference import Reference
from tools.random_weights import typed, write_random

CODES = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
NUMBERS = (0, 1, 2, 3, 7, 31, 32, 33, 127, 128, 255, 256, 513, 65535, 2**31 - 1, 2**31, 2**32 - 1, 2**63, -1)
FLOATS = (0, 1, -1, 0.5, 1e-45, 1e-20, 1e20, 3e38, np.inf, np.nan)
TEXTS = (
    b"",
    b"llama",
    b"gpt2",
    b"clip",
    b"qwen2vl",
    b"idefics3",
    b"yarn",
    b"linear",
    b"adapter",
    b"\xff",
    b"{{",
    b"<image>",
)
# Keys that the loader reads, and that these files lack.
OPTIONAL_KEYS = [
    *(
        f"ARCH.rope.scaling.{key}"
        for key in ("type", "factor", "original_context_length", "attn_factor", "yarn_beta_fast")
    ),
    *("ARCH.rope.dimension_count", "ARCH.rope.scale_linear", "ARCH.attention.key_length", "general.alignment"),
    *(f"general.sampling.{key}" for key in ("temp", "top_k", "top_p", "penalty_repeat", "penalty_last_n")),
    *(f"tokenizer.ggml.{key}" for key in ("add_bos_token", "bos_token_id", "eot_token_id", "add_space_prefix")),
    *(
        "clip.vision.fullatt_block_indexes",
        "clip.use_gelu",
        "split.count",
        "split.no",
    ),
]


def _smolvlm_like(folder):
    """With a SentencePiece vocabulary."""
    tokens = ["<unk>", "<s>", "</s>", "<image>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "H", "i", "Hi"]
    vocabulary = {
        "model": "llama",
        "tokens": tokens,
        "scores": [0.0] * 264,
        "token_type": [2, 3, 3, 3, *[6] * 256, 1, 1, 1, 1],
    }
    keys = {
        "block_count": 1,
        "context_length": 512,
        "embedding_length": 128,
        "attention.head_count": 1,
        "attention.layer_norm_rms_epsilon": 1e-6,
    }
    metadata = {f"llama.{key}": value for key, value in keys.items()} | {"tokenizer.chat_template": CHATML}
    metadata |= {f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()}
    matrices = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_up", "ffn_down")
    shapes = {f"blk.0.{name}.weight": (128, 128) for name in matrices} | {"token_embd.weight": (264, 128)}
    shapes["blk.0.ffn_gate.weight"] = (128, 128)
    shapes |= {f"{name}_norm.weight": (128,) for name in ("blk.0.attn", "blk.0.ffn", "output")}
    write_random(folder / "llama.gguf", "llama", metadata, typed(shapes, "Q8_0"))

    keys = {
        "embedding_length": 160,
        "patch_size": 4,
        "image_size": 16,
        "preproc_image_size": 32,
        "block_count": 1,
        "attention.head_count": 2,
        "attention.layer_norm_epsilon": 1e-6,
        "projector.scale_factor": 2,
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
    }
    shapes = {f"v.blk.0.{name.removesuffix('put')}.weight": (160, 160) for name in matrices}
    shapes |= dict.fromkeys(
        ("v.blk.0.ln1.weight", "v.blk.0.ln2.weight", "v.post_ln.weight", "v.patch_embd.bias"), (160,)
    )
    shapes |= {
        "v.patch_embd.weight": (160, 3, 4, 4),
        "v.position_embd.weight": (16, 160),
        "mm.model.fc.weight": (128, 640),
    }
    metadata = {"clip.projector_type": "idefics3"} | {f"clip.vision.{key}": value for key, value in keys.items()}
    write_random(folder / "idefics3.gguf", "clip", metadata, typed(shapes, "Q8_0"))
    return {"model": folder / "llama.gguf", "mmproj": folder / "idefics3.gguf"}


def _string(text):
    return struct.pack("<Q", len(text)) + text


def _encoded(value, kind, element=None):
    if kind == 9:
        return struct.pack("<IQ", element, len(value)) + b"".join(_encoded(each, element) for each in value)
    if kind == 8:
        return _string(value)
    with np.errstate(all="ignore"):
        return np.array(value if kind in (6, 12) else int(value) % 2**64).astype("<" + CODES[kind]).tobytes()


class Specimen:
    """One file of a set that loads."""

    def __init__(self, path, files):
        self.path = path
        self.files = files
        self.whole = path.read_bytes()
        self.header = parse_header(self.whole, "")
        self.keys = stored_metadata(self.whole, "")
        architecture = self.header.metadata.get("general.architecture", "")
        self.names = [*self.keys, *(key.replace("ARCH", architecture) for key in OPTIONAL_KEYS)]

    def damaged(self, orders):
        """Orders that begin like a GGUF are a whole header, to take the place of the file's own."""
        if (header := orders.getvalue()[orders.tell() :]).startswith(b"GGUF"):
            return header + bytes(-len(header) % 32) + self.whole[self.header.data_start :]

        def byte():
            return (orders.read(1) or b"\0")[0]

        def pick(choices):
            return choices[(byte() if len(choices) <= 256 else byte() << 8 | byte()) % len(choices)]

        def scalar(kind):
            if kind == 8:
                return pick(TEXTS) if byte() % 2 else orders.read(byte() % 64)
            return pick(FLOATS if kind in (6, 12) else NUMBERS) if byte() % 2 else byte()

        keys = {key: tuple(stored) for key, stored in self.keys.items()}
        tensors = [[name.encode(), [*entry.shape[::-1]], *entry[1:]] for name, entry in self.header.tensors.items()]
        patches = []
        cut = None
        for _ in range(1 + byte() % 3):
            action = byte() % 12
            key = pick(self.names)
            tensor = pick(tensors)
            value, kind, element = keys.get(key) or (None, pick([4, 6, 8]), None)
            if action == 0:
                keys.pop(key, None)
            elif action == 1:  # of another type
                kind = pick([*CODES, 8, 9, 9, 9])
                element = pick([*CODES, 8])
                keys[key] = [scalar(element) for _ in range(byte() % 5)] if kind == 9 else scalar(kind), kind, element
            elif action <= 5 and kind == 9:
                value = [*value, scalar(element)]
                at = pick(range(len(value)))
                keys[key] = pick([value, value[:at], [*value[:at], value[-1], *value[at + 1 : -1]]]), kind, element
            elif action <= 5:
                keys[key] = scalar(kind), kind, None
            elif action == 6:
                tensor[1] = pick(
                    [
                        tensor[1][::-1],
                        [*tensor[1], 1],
                        tensor[1][:-1],
                        [scalar(10), *tensor[1][1:]],
                        [*tensor[1][:-1], scalar(10)],
                    ]
                )
            elif action == 7:
                tensor[2] = byte() % 42
            elif action == 8:
                tensor[3] = pick([scalar(10), tensor[3] + 32, tensor[3] - 32, tensor[3] + 1])
            elif action == 9:
                tensor[0] = pick([scalar(8), pick(tensors)[0], tensor[0].replace(b"weight", b"bias")])
            elif action == 10:
                patches.append((pick(range(self.header.data_start)), orders.read(1 + byte() % 8)))
            else:
                cut = pick(range(2 * self.header.data_start))

        data = bytearray(b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(keys)))
        for key, (value, kind, element) in keys.items():
            data += _string(key.encode()) + _encoded(kind, 4) + _encoded(value, kind, element)
        for name, sizes, type_id, offset in tensors:
            data += _string(name) + _encoded(len(sizes), 4) + b"".join(_encoded(size, 10) for size in sizes)
            data += _encoded(type_id, 4) + _encoded(offset, 10)
        data += bytes(-len(data) % 32) + self.whole[self.header.data_start :]
        for at, patch in patches:
            data[at : at + len(patch)] = patch
        return data[:cut]

    def _write(self, data):
        """An earlier model may still have the file mapped. Windows deletes it only once that model has gone."""
        for _ in range(50):
            with contextlib.suppress(PermissionError):
                self.path.unlink()
                break
            gc.collect()
            time.sleep(0.1)
        self.path.write_bytes(data)

    def use(self):
        model = qvl.load(**self.files, threads=1)
        model.generate("Hi", [picture(30, 30)], max_tokens=2, seed=0)

    # pytest keeps every record of the log, and the error in a warning would keep its model.
    @mock.patch.object(logging.getLogger("qvl"), "propagate", False)
    def try_damaged(self, orders):
        """Returns the refusal, if there is one. Any other exception is a fault."""
        self._write(self.damaged(orders))
        try:
            with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
                main(["inspect", str(self.path)])
            self.use()
        except qvl.QvlError as error:
            return str(error)
        finally:
            self._write(self.whole)


def specimens(folder):
    shape = {
        "hidden_size": 128,
        "intermediate_size": 64,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
    }
    checkpoint = write_qwen(folder / "qwen", vision_config={"depth": 2}, **shape)
    qwen = converted(checkpoint, "q8_0")
    modules = ["model.layers.0.mlp.up_proj", "model.embed_tokens"]
    adapter = as_gguf(write_peft(folder / "peft", Reference(checkpoint), modules)[0], folder / "adapter.gguf")
    rewritten(converted(checkpoint).model, folder / "split.gguf", split_max_tensors=8)
    parts = sorted(folder.glob("split-*"))
    pair = {"model": qwen.model, "mmproj": qwen.mmproj}
    hybrid, tiled = (converted(write_family(folder / kind, kind), "q8_0") for kind in ("qwen3_5_moe", "internvl"))
    return [
        Specimen(hybrid.model, {"model": hybrid.model, "mmproj": hybrid.mmproj}),
        Specimen(tiled.mmproj, {"model": tiled.model, "mmproj": tiled.mmproj}),
        *(Specimen(path, files) for files in (pair, _smolvlm_like(folder)) for path in files.values()),
        Specimen(adapter, pair | {"lora": adapter}),
        *(Specimen(path, pair | {"model": parts[0]}) for path in parts),
    ]


def try_damaged(specimens, data):
    orders = io.BytesIO(data)
    return specimens[int.from_bytes(orders.read(1)) % len(specimens)].try_damaged(orders)
