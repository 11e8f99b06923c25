"""`qvl convert`."""

from collections.abc import Sequence
from pathlib import Path

from qvl.cli.model_flags import add_hub_flags
from qvl.cli.parser import Parser
from qvl.errors import QvlError
from qvl.files.plain import exists, user_path

DESCRIPTION = """Turn a safetensors model into GGUF files in llama.cpp's format, and print their paths.

  qvl convert HuggingFaceTB/SmolVLM-256M-Instruct --outtype q8_0"""


def build_parser() -> Parser:
    parser = Parser("qvl convert", DESCRIPTION)
    add = parser.add_argument
    add("source", metavar="SOURCE", help="a folder, or owner/repo on Hugging Face")
    add("--outdir", type=Path, default=Path(), metavar="DIR", help="default: the current folder")
    types = ("auto", "f32", "f16", "bf16", "q8_0")
    add("--outtype", type=str.lower, choices=types, default="auto", help="auto keeps the source's (default)")
    add_hub_flags(parser)
    return parser


def main(arguments: Sequence[str]) -> None:
    flags = build_parser().read(arguments)

    from qvl.convert import convert, download_checkpoint
    from qvl.engine.sources import is_hub_name
    from qvl.files.hub import Repository

    folder = user_path(flags.source)
    if exists(folder) and folder.is_dir():
        name = str(folder.resolve())
    elif is_hub_name(flags.source):
        name, folder = flags.source, download_checkpoint(Repository(flags.source, flags.hf_token, flags.offline))
    else:
        raise QvlError(f"{flags.source} is neither a folder nor owner/repo; give the folder that holds config.json")
    for path in convert(folder, name, user_path(flags.outdir), flags.outtype):
        print(path)
