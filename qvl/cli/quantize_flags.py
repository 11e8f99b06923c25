"""The flags of `qvl quantize`, which include llama-quantize's, and what their values mean."""

import argparse
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from qvl.cli.calibration_flags import DATA_HELP, add_data_flags
from qvl.cli.parser import Parser
from qvl.errors import QvlError
from qvl.files.text import read_text
from qvl.system.notices import warn

if TYPE_CHECKING:
    from qvl.convert.mixes import Mix, Type
    from qvl.files.gguf import GgufFile

TYPES = (
    "Q8_0, Q6_K, Q5_K_M, Q5_K_S, Q5_1, Q5_0, Q4_K_M, Q4_K_S, Q4_1, Q4_0, IQ4_NL, IQ4_XS, Q3_K_L, Q3_K_M, Q3_K_S, Q2_K, "
    "Q2_K_S, BF16, F16 or F32"
)
DESCRIPTION = f"""Write a model or an mmproj in smaller types. With --calibration, it stays much closer to the original.

  qvl quantize model-BF16.gguf model-Q4_K_M.gguf Q4_K_M
  qvl quantize model-BF16.gguf model-Q4_K_M.gguf Q4_K_M --calibration text.txt
  qvl quantize model-BF16.gguf out.gguf --size 1.2G --mmproj mmproj-BF16.gguf --calibration pages/

IN is a GGUF in F32, F16 or BF16, the first part of a split one, or a name that -m takes. TYPE is COPY, or one of
{TYPES.replace(" Q3_K_L", chr(10) + "Q3_K_L")}."""
_CALIBRATION_ONLY = (
    "size",
    "fixed_types",
    "work_dir",
    "chunks",
    "prompt",
    "parse_special",
    "ctx_size",
    "image_max_tokens",
)


def build_parser() -> Parser:
    parser = Parser("qvl quantize", DESCRIPTION, "qvl quantize IN OUT (TYPE | --size SIZE) [flags]")
    add = parser.add_argument
    add("words", nargs="*", help=argparse.SUPPRESS)
    add("-t", "--threads", type=int, metavar="N", help="default: the cores that this process may use")
    add("-mm", "--mmproj", metavar="FILE", help="the model's projector, to write as mmproj-OUT")
    add("--mmproj-type", metavar="TYPE", help="its type (default: Q8_0, or its share of --size)")
    add("--dry-run", action="store_true", help="say the sizes and the time to expect, and write nothing")
    add("--allow-requantize", action="store_true", help="take an input that is already quantized")

    add = parser.add_argument_group("calibration").add_argument
    add("--calibration", action="append", default=[], metavar="DATA", help=DATA_HELP)
    add("--size", metavar="SIZE", help="in place of TYPE: the most that all files may take, such as 1.2G or 800MiB")
    add("--fixed-types", action="store_true", help="keep the tensor types of TYPE, and only round better")
    add("--work-dir", metavar="DIR", help="keep the measurements here, so that another size takes little time")
    add_data_flags(add, "36, or 16 pages")
    add("-c", "--ctx-size", type=int, metavar="N", help="the tokens in a chunk of text (default: 512)")
    add("--image-max-tokens", type=int, metavar="N", help="for one picture (default: 2048, or the reader's)")

    add = parser.add_argument_group("as in llama-quantize").add_argument
    several: dict[str, Any] = {"action": "append", "default": []}
    add("--imatrix", metavar="FILE", help="an importance matrix, from `qvl imatrix` or llama-imatrix")
    add("--include-weights", **several, metavar="TEXT", help="use it only for tensors with this in their names")
    add("--exclude-weights", **several, metavar="TEXT", help="do not use it for those")
    add("--tensor-type", **several, metavar="REGEX=TYPE", help="the type of some tensors, such as attn_v=q8_0")
    add("--tensor-type-file", **several, metavar="FILE", help="a list of those")
    add("--output-tensor-type", metavar="TYPE", help="the type of the LM head")
    add("--token-embedding-type", metavar="TYPE", help="the type of the embeddings")
    add("--leave-output-tensor", action="store_true", help="keep output.weight as it is")
    add("--pure", action="store_true", help="give all matrices the same type")
    add("--prune-layers", metavar="N,N", help="leave out these layers")
    add("--keep-split", action="store_true", help="write the same shards as the input has")
    add("--override-kv", **several, metavar="KEY=TYPE:VALUE", help="set a metadata key: int, float, bool or str")
    add("--max-buffer-size", help=argparse.SUPPRESS)  # qvl never holds more than a few slices
    return parser


def _is_type(word: str) -> bool:
    """Return whether a word is meant as a type, even as one that qvl does not write."""
    return bool(re.fullmatch(r"\d+|COPY|B?F\d\d|[IT]?Q\d(_[A-Z0-9]{1,3}){0,2}|MXFP4\w*", word.upper()))


def read_flags(parser: Parser, arguments: Sequence[str]) -> argparse.Namespace:
    """Parse and check the flags. The words among them become `source`, `target` and `type`, which may be None."""
    flags = parser.read(arguments)
    words = [*flags.words]
    if len(words) > 1 and _is_type(words[1]):  # llama-quantize lets OUT be left out
        words.insert(1, None)
    if not (2 if flags.size else 3) <= len(words) <= 4 or not all(each.isdecimal() for each in words[3:]):
        parser.error("give IN, OUT, and a TYPE or --size")
    flags.source, flags.target, flags.type, threads = [*words, None, None][:4]
    flags.threads = flags.threads or (threads and int(threads))
    if "" in (flags.source, flags.target, flags.mmproj, flags.imatrix, flags.work_dir):
        raise QvlError("a file's name is empty; check the arguments, and any shell variable in them")
    for name in () if flags.calibration else _CALIBRATION_ONLY:
        if getattr(flags, name) not in (None, False):
            raise QvlError(f"--{name.replace('_', '-')} needs --calibration, with a text or a folder of pictures")
    conflicts = [("size", "type"), ("size", "pure"), ("size", "fixed_types"), ("calibration", "imatrix")]
    for pair in [*conflicts, ("include_weights", "exclude_weights"), ("prune_layers", "keep_split")]:
        if all(getattr(flags, name) for name in pair):
            first, second = ("TYPE" if name == "type" else f"--{name.replace('_', '-')}" for name in pair)
            raise QvlError(f"{first} and {second} do not go together; leave one out")
    for name, needed in {"include_weights": "imatrix", "exclude_weights": "imatrix", "mmproj_type": "mmproj"}.items():
        if getattr(flags, name) and not getattr(flags, needed):
            raise QvlError(f"--{name.replace('_', '-')} needs --{needed}")
    return flags


def _tensor_type(text: str, sources: Sequence["GgufFile"]) -> tuple[str, "Type"]:
    """Return a --tensor-type's pattern and type. One that is meant for a model leaves its towers alone."""
    from qvl.convert.mixes import type_named

    given, _, name = text.lower().rpartition("=")
    if not given:
        raise QvlError(f"--tensor-type is {text!r}; write a part of a name and a type, such as attn_v=q8_0")
    is_for_towers = sources[0].is_projector or re.match(r"\^?(v|a|mm)\\?\.", given)
    pattern = f"^{given}" if is_for_towers and not sources[0].is_projector else given
    pattern = pattern if is_for_towers else rf"^(?!(?:v|a|mm)\.).*(?:{given})"
    try:
        if not any(re.search(pattern, tensor) for source in sources for tensor in source.tensors):
            warn(f"no tensor's name has {given}, so that --tensor-type changes nothing")
    except re.error as error:
        raise QvlError(f"{given} is no regular expression ({error.msg}); correct that --tensor-type") from None
    return pattern, type_named(name)


def with_overrides(mix: "Mix", flags: argparse.Namespace, sources: Sequence["GgufFile"]) -> "Mix":
    """Return the mix with what the flags ask for single tensors, in llama-quantize's order of precedence."""
    from qvl.convert.mixes import Type, type_named

    overrides = []
    if flags.leave_output_tensor and "output.weight" in sources[0]:
        overrides.append((r"^output\.weight", Type[sources[0].tensor("output.weight").type_name]))
    named = {r"^token_embd\.weight": flags.token_embedding_type, r"^output\.weight": flags.output_tensor_type}
    overrides += [(pattern, type_named(name)) for pattern, name in named.items() if name]
    listed = [word for path in flags.tensor_type_file for word in read_text(path).split()]
    overrides += [_tensor_type(each, sources) for each in (*flags.tensor_type, *listed)]
    tied = type_named(flags.output_tensor_type) if flags.output_tensor_type else None
    return mix._replace(overrides=tuple(overrides), tied_output=tied, pure=flags.pure, has_imatrix=bool(flags.imatrix))


def pruned_layers(text: str | None) -> set[int]:
    if text is not None and not re.fullmatch(r"\s*\d{1,9}(\s*,\s*\d{1,9})*\s*", text):
        raise QvlError(f"--prune-layers is {text!r}; write numbers with commas, such as 20,21")
    return {*map(int, text.split(","))} if text else set()


def metadata_overrides(texts: list[str]) -> dict[str, Any]:
    """Return the keys and values of --override-kv."""
    import numpy as np

    def integer(text: str) -> Any:
        return int(np.uint32(int(text))) if int(text) >= 0 else np.int32(int(text))

    readers = {"int": integer, "float": float, "str": str, "bool": {"true": True, "false": False}.__getitem__}
    metadata = {}
    for text in texts:
        key, _, typed = text.partition("=")
        kind, colon, value = typed.partition(":")
        try:
            metadata[key] = readers[kind if key and colon else ""](value)
        except (KeyError, ValueError, OverflowError):
            raise QvlError(f"--override-kv is {text!r}; write KEY=int:1, float:0.5, bool:true or str:TEXT") from None
        if key.startswith(("general.architecture", "general.alignment", "split.")):
            raise QvlError(f"{key} describes how the file is laid out, and cannot be overridden")
    return metadata
