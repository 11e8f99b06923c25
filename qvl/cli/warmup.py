"""`qvl warmup`: download a model and compile its kernels ahead of time."""

from collections.abc import Sequence

from qvl.cli.model_flags import add_model_flags, load_model
from qvl.cli.parser import Parser

DESCRIPTION = """Fetch a model and compile the kernels that it needs, so that its first answer waits for neither.
Give the model flags that you will run with, on the kind of CPU that you will run on.

  QVL_CACHE=/opt/qvl qvl warmup -m model.gguf --mmproj mmproj.gguf"""


def build_parser() -> Parser:
    parser = Parser("qvl warmup", DESCRIPTION, "qvl warmup (-m FILE [--mmproj FILE] | -hf OWNER/REPO) [flags]")
    add_model_flags(parser)
    return parser


def main(arguments: Sequence[str]) -> None:
    load_model(build_parser().read(arguments)).warm_up(with_grammars=False)

    from qvl_kernels import ISA, cache_folder

    print(f"the {ISA.name} kernels are ready, in {cache_folder()}")
