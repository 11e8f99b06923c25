"""`qvl inspect`: describe a GGUF file, the files that pair with it, and the memory that it needs."""

import argparse
import json
import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from qvl.cli.model_flags import add_hub_flags, named_source
from qvl.cli.parser import Parser
from qvl.errors import printable
from qvl.options.loading import PRECISIONS, LoadOptions
from qvl.system.progress import readable_size

if TYPE_CHECKING:
    from qvl.files.gguf import GgufFile

DESCRIPTION = """Say what a GGUF file is, which projector or model fits it, and how much memory it needs.

  qvl inspect model.gguf -c 16384 --image-size 2480x3508
  qvl inspect -hf owner/repo:Q8_0    (of GGUF files it downloads only the headers)"""


def _parse_size(text: str) -> tuple[int, int]:
    if found := re.fullmatch(r"([1-9]\d{0,6})[xX]([1-9]\d{0,6})", text):
        return int(found[1]), int(found[2])
    raise argparse.ArgumentTypeError(f"write a width and a height, like 1280x720, not {text!r}")


def build_parser() -> Parser:
    parser = Parser("qvl inspect", DESCRIPTION)
    add = parser.add_argument
    add("file", metavar="FILE", nargs="?", help="a model, an mmproj or an adapter; or a name, as -m takes it")
    add("-m", "--model", help=argparse.SUPPRESS)
    add("-hf", "-hfr", "--hf-repo", metavar="OWNER/REPO[:QUANT]", help="a model on Hugging Face")
    add("-hff", "--hf-file", metavar="FILE", help="the repository's model file, in place of QUANT")
    add_hub_flags(parser)
    add("--tensors", action="store_true", help="list every tensor")
    add("--template", action="store_true", help="print the chat template")
    add("--json", action="store_true", help="print all of it as one JSON object")
    add = parser.add_argument_group("for the memory").add_argument
    add("-mm", "--mmproj", metavar="FILE", help="default: one in the same folder that fits")
    add("-c", "--ctx-size", type=int, metavar="N", help="tokens in the conversation (default: 8192)")
    add("--image-size", type=_parse_size, default=(1240, 1754), metavar="WxH", help="default: 1240x1754, A4 at 150 dpi")
    add("--image-max-tokens", type=int, metavar="N")
    add("--image-min-tokens", type=int, metavar="N")
    add("-ctk", "--cache-type-k", metavar="TYPE")
    add("-ctv", "--cache-type-v", metavar="TYPE")
    add("--precision", choices=PRECISIONS, default="fast")
    return parser


def _report_lines(facts: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield the report as (label, value) pairs. The caller skips those whose value is None."""
    parts = f" in {facts['parts']} parts" if facts["parts"] > 1 else ""
    yield "file", f"{facts['path']}, {readable_size(facts['bytes'])}{parts}"
    yield "kind", f"{facts['kind']}, architecture {facts['architecture']}"
    for key in ("name", "family", "quantization", "parameters", "layers", "draft_layers", "width", "heads", "kv_heads"):
        yield key, facts[key]
    yield from ((key, facts[key]) for key in ("recurrent_heads", "experts", "experts_used"))
    yield from ((key, facts[key]) for key in ("patch_size", "context_length", "vocabulary", "tokenizer"))
    types = sorted(facts["types"].items(), key=lambda item: -item[1]["bytes"])
    yield "tensors", ", ".join(f"{each['tensors']} {name} ({readable_size(each['bytes'])})" for name, each in types)
    if facts["kind"] == "model":
        template = facts["chat_template"]
        yield "chat template", f"{len(template):,} characters; --template prints it" if template else "none, so ChatML"
    if fits := facts["fits"]:
        if facts["kind"] == "model":
            yield "projector", f"one for {facts['family']}, with embeddings of {fits['width']}"
        else:
            yield (
                "model",
                f"a {' or '.join(fits['architectures'])} of {facts['family']}, with a width of {fits['width']}",
            )
        yield "fitting files", ", ".join(fits["files"]) or "none in this folder"
    elif facts["kind"] == "model" and not facts["fault"]:
        yield "projector", "none: it reads only text"
    if memory := facts["memory"]:
        yield "memory", f"{readable_size(memory['total'])} for {memory['context']:,} tokens"
        if picture := memory["picture"]:
            sizes = ["x".join(map(str, picture[key])) for key in ("size", "read_at")]
            yield (
                "",
                f"with {memory['mmproj']}; {sizes[0]} pixels are read at {sizes[1]}, as {picture['tokens']} tokens",
            )
            if picture["tokens"] >= memory["context"]:
                yield "", "that picture does not fit this context; raise -c, or lower --image-max-tokens"
        elif facts["fits"]:
            yield "", "without pictures; --mmproj counts them"
        names = {"weights": "mapped weights", "kv_cache": "KV cache", "working": "working", "program": "qvl itself"}
        yield "", ", ".join(f"{name} {readable_size(memory[key])}" for key, name in names.items())
    yield "cannot run", facts["fault"]


def _open_files(flags: argparse.Namespace) -> tuple["GgufFile", "GgufFile | None"]:
    """Return the file to describe, and the projector that comes with it or that --mmproj names."""
    from qvl.files.gguf import GgufFile
    from qvl.loading.pairing import load_paired
    from qvl.loading.sources import HubModel, HubOptions, locate
    from qvl.models.normalize import as_projector, normalized
    from qvl_kernels import Compute

    name = named_source(flags.file or flags.model, flags.hf_repo) or ""
    hub = HubOptions(flags.hf_file, not flags.mmproj, flags.hf_token, flags.offline)
    found = locate(name, hub._replace(unquantized=flags.precision == "exact"))
    if isinstance(found, HubModel) and found.files:
        file, *projectors = found.headers()
    else:  # safetensors have no GGUF header until they are converted
        source = found.fetch() if isinstance(found, HubModel) else found
        file, *projectors = (GgufFile(path) for path in (source.model, source.projector) if path)
    if flags.mmproj:
        projectors = [GgufFile(flags.mmproj)]
        load_paired(normalized(file), as_projector(projectors[0]), Compute())
    return file, next(iter(projectors), None)


def main(arguments: Sequence[str]) -> None:
    parser = build_parser()
    flags = parser.read(arguments)
    if sum(map(bool, (flags.file, flags.model, flags.hf_repo))) != 1:
        parser.error("give one GGUF file, or one repository with -hf")

    from qvl.evaluate.inspection import Workload, inspect
    from qvl.loading.checks import checked_budget, checked_cache_type, positive_or_none
    from qvl_kernels import Compute

    compute = Compute(exact=flags.precision == "exact")
    budget = checked_budget(
        LoadOptions("", image_min_tokens=flags.image_min_tokens, image_max_tokens=flags.image_max_tokens)
    )
    cache_types = (checked_cache_type(each, compute.exact) for each in (flags.cache_type_k, flags.cache_type_v))
    workload = Workload(positive_or_none("--ctx-size", flags.ctx_size), flags.image_size, budget, compute, *cache_types)
    facts = inspect(*_open_files(flags), workload)
    if flags.json:
        print(json.dumps(facts))
        return
    for label, value in _report_lines(facts):
        if value is not None:
            print(f"{label.replace('_', ' '):15}", f"{value:,}" if isinstance(value, int) else printable(value))
    for tensor in facts["tensors"] if flags.tensors else ():
        print(f"{printable(tensor['name']):40} {tensor['type']:8} {' x '.join(map(str, tensor['shape']))}")
    if flags.template and facts["chat_template"]:
        print("", *map(printable, facts["chat_template"].split("\n")), sep="\n")
