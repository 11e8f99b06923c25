"""`qvl imatrix`: measure an importance matrix, in llama.cpp's format and with llama-imatrix's flags."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from qvl.cli.calibration_flags import DATA_HELP, add_data_flags, data_arguments
from qvl.cli.llama_flags import Refusals, add_llama_flags
from qvl.cli.model_flags import add_model_flags, load_model
from qvl.cli.parser import Parser, comma_separated
from qvl.errors import QvlError
from qvl.files.plain import exists, user_path

DESCRIPTION = """Measure how large each matrix's inputs are, for the --imatrix of `qvl quantize` and of llama-quantize.

  qvl imatrix -m model-BF16.gguf -f text.txt -o imatrix.gguf
  qvl imatrix -m model-BF16.gguf --mmproj mmproj-BF16.gguf -f pages/ -o imatrix.gguf

For a text, -c is the size of a chunk (default: 512). `qvl quantize --calibration` gives better files."""
_IGNORED = {0: "--no-ppl --ppl", None: "-ofreq --output-frequency --save-frequency -s --seed"}
_UNSUPPORTED: Refusals = [
    ("--output-format", ("gguf",), "qvl writes the GGUF form, which llama-quantize reads"),
    ("--chunk --from-chunk", (0,), "cut the text instead"),
    ("--show-statistics", None, "llama-imatrix shows them for qvl's file too"),
    ("--nextn", None, "draft heads are rounded without importances"),
]


def build_parser() -> Parser:
    parser = Parser("qvl imatrix", DESCRIPTION, "qvl imatrix -m FILE -f FILE [-o FILE] [flags]")
    add = parser.add_argument_group("data and output").add_argument
    add("-f", "--file", action="append", default=[], metavar="FILE", help=DATA_HELP)
    add_data_flags(add, "all")
    add("-o", "--output", "--output-file", default="imatrix.gguf", metavar="FILE", help="default: imatrix.gguf")
    add("--in-file", action="extend", type=comma_separated, default=[], metavar="FILE", help="an imatrix to add to it")
    add("--process-output", action="store_true", help="measure output.weight too")
    add_model_flags(parser)
    add_llama_flags(parser, _IGNORED, _UNSUPPORTED)
    return parser


def _check_target(target: Path) -> None:
    """Refuse, before any long work, a path that cannot be written or that holds anything but an importance matrix."""
    from qvl.convert.imatrix import read_imatrix

    if not target.absolute().parent.is_dir():
        raise QvlError(f"cannot write {target}: there is no such folder; check the path")
    if exists(target) and target.stat().st_size:
        try:
            read_imatrix(target)
        except QvlError:
            raise QvlError(f"{target} is no importance matrix, and would be lost; give -o another name") from None


def main(arguments: Sequence[str]) -> None:
    flags = build_parser().read(arguments)
    if not (flags.file or flags.in_file):
        raise QvlError("give the data to measure on with -f, or importance matrices to merge with --in-file")
    if flags.lora:
        raise QvlError("an importance matrix is for a model's own weights; merge the adapter with `qvl convert --lora`")
    data = data_arguments(flags, flags.file, 0)

    from qvl.calibration.imatrix import measure
    from qvl.calibration.samples import Data
    from qvl.convert.imatrix import Imatrix, read_imatrix
    from qvl.convert.writer import write_files

    _check_target(target := user_path(flags.output))
    imatrix = Imatrix()
    for name in flags.in_file:
        imatrix.add(read_imatrix(user_path(name)))
    if flags.file:
        engine = load_model(argparse.Namespace(**vars(flags) | {"ctx_size": None, "cache_ram": 0}), unquantized=True)
        imatrix.add(measure(Data(engine, **data), flags.process_output))
    write_files({target: imatrix.plan()}, 1)
    print(target)
