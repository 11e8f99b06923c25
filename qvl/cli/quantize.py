"""`qvl quantize`: rewrite a model or a projector in smaller tensor types."""

from collections.abc import Sequence

from qvl.cli.parser import Parser
from qvl.errors import QvlError
from qvl.files.plain import user_path

TYPES = "Q8_0, Q6_K, Q5_K_M, Q5_K_S, Q5_1, Q5_0, Q4_K_M, Q4_K_S, Q4_1, Q4_0, BF16, F16 or F32"
DESCRIPTION = """Write a model or an mmproj in smaller types, mixed as llama-quantize mixes them.

  qvl quantize model-BF16.gguf model-Q4_K_M.gguf Q4_K_M"""


def build_parser() -> Parser:
    parser = Parser("qvl quantize", DESCRIPTION)
    add = parser.add_argument
    add(
        "source",
        metavar="IN",
        help="a GGUF in F32, F16 or BF16; of a split one, the first part; or a name that -m takes",
    )
    add("target", metavar="OUT")
    add("type", metavar="TYPE", help=TYPES)
    add("positional_threads", metavar="THREADS", type=int, nargs="?", help="the same as --threads")
    add("-t", "--threads", type=int, metavar="N", help="default: the cores that this process may use")
    add("--allow-requantize", action="store_true", help="take an input that is already quantized")
    return parser


def main(arguments: Sequence[str]) -> None:
    flags = build_parser().read(arguments)

    from qvl.convert.mixes import MIXES, mix_named
    from qvl.convert.quantize import quantize
    from qvl.files.gguf import GgufFile
    from qvl.loading.checks import checked_threads
    from qvl.loading.sources import HubOptions, find_model

    if flags.target.upper() in {*MIXES, *(name.removesuffix("_M") for name in MIXES)}:
        raise QvlError(f"{flags.target} stands where the output belongs; write `qvl quantize IN OUT {flags.target}`")
    mix = mix_named(flags.type)
    threads = checked_threads(flags.threads or flags.positional_threads)
    source = find_model(flags.source, HubOptions(with_projector=False, unquantized=True))
    quantize(GgufFile(source.model), user_path(flags.target), mix, threads, flags.allow_requantize)
    print(user_path(flags.target))
