"""`qvl convert`: convert a safetensors checkpoint, from a folder or Hugging Face, to GGUF files."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from qvl.cli.model_flags import add_hub_flags
from qvl.cli.parser import Parser
from qvl.cli.quantize_flags import TYPES
from qvl.errors import QvlError
from qvl.files.names import parse_hub_name
from qvl.files.plain import exists, user_path

DESCRIPTION = """Turn a safetensors model into GGUF files in llama.cpp's format, and print their paths.

  qvl convert HuggingFaceTB/SmolVLM-256M-Instruct --outtype q8_0"""


def _parse_outtype(name: str) -> str:
    from qvl.convert.mixes import mix_named

    try:
        return "auto" if name.lower() == "auto" else mix_named(name).name
    except QvlError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def build_parser() -> Parser:
    parser = Parser("qvl convert", DESCRIPTION)
    add = parser.add_argument
    add("source", metavar="SOURCE", help="a folder, or owner/repo on Hugging Face")
    add("--outdir", type=Path, default=Path(), metavar="DIR", help="default: the current folder")
    add(
        "--outtype",
        type=_parse_outtype,
        default="auto",
        metavar="TYPE",
        help=f"auto keeps the source's (default); or {TYPES}",
    )
    add("--lora", metavar="DIR", help="a PEFT adapter to merge into the weights")
    add(
        "--target",
        metavar="FILE",
        help="for an EAGLE-3 head: the GGUF model that it drafts for, which llama.cpp needs",
    )
    add("-t", "--threads", type=int, metavar="N", help="default: the cores that this process may use")
    add_hub_flags(parser)
    return parser


def main(arguments: Sequence[str]) -> None:
    flags = build_parser().read(arguments)

    from qvl.convert import convert, download_checkpoint
    from qvl.files.gguf import GgufFile
    from qvl.files.hub import Repository
    from qvl.loading.checks import checked_threads

    folder = user_path(flags.source)
    threads = checked_threads(flags.threads)
    adapter = None if flags.lora is None else user_path(flags.lora)
    if adapter and not exists(adapter / "adapter_config.json"):
        raise QvlError(f"{adapter} has no adapter_config.json; give --lora the folder that PEFT saved the adapter in")
    target = None if flags.target is None else GgufFile(flags.target)
    if exists(folder) and folder.is_dir():
        name = str(folder.resolve())
    elif not exists(folder) and (parsed := parse_hub_name(flags.source)) and not (parsed.quant or parsed.file):
        name = parsed.repository
        folder = download_checkpoint(Repository(name, flags.hf_token, flags.offline))
    else:
        raise QvlError(f"{flags.source} is neither a folder nor owner/repo; give the folder that holds config.json")
    for path in convert(folder, name, user_path(flags.outdir), flags.outtype, adapter, threads, target):
        print(path)
