"""`qvl bench`: time picture encoding, prefill and decode, and compare each with the machine's roofline."""

import logging
import statistics
from collections.abc import Callable, Sequence

from qvl.cli.model_flags import add_model_flags, load_model
from qvl.cli.parser import Parser

DESCRIPTION = """Time picture encoding, prefill and decoding, each as a share of what this machine allows.

  qvl bench -m model.gguf --mmproj mmproj.gguf --image page.png"""


def build_parser() -> Parser:
    parser = Parser("qvl bench", DESCRIPTION, "qvl bench (-m FILE [--mmproj FILE] | -hf OWNER/REPO) [flags]")
    add_model_flags(parser)
    add = parser.add_argument_group("benchmark").add_argument
    add("--image", metavar="FILE", help="default: noise, 924x616")
    add("-p", "--n-prompt", type=int, default=512, metavar="N", help="tokens to prefill (default: 512)")
    add("-n", "--n-gen", type=int, default=32, metavar="N", help="tokens to decode after them (default: 32)")
    add("-r", "--repetitions", type=int, default=3, metavar="N", help="the median is shown (default: 3)")
    return parser


def main(arguments: Sequence[str]) -> None:
    flags = build_parser().read(arguments)

    from qvl.evaluate.speed import Stages, noise
    from qvl.media.sources import open_picture
    from qvl.options.checks import checked_integer
    from qvl_kernels import ISA
    from qvl_kernels.roofline import measure_roofline

    for name in ("n_prompt", "n_gen", "repetitions"):
        checked_integer("--" + name.replace("_", "-"), getattr(flags, name), 1)
    picture = open_picture(flags.image, pages=1).pixels() if flags.image else noise((924, 616))
    stages = Stages(load_model(flags))
    logging.getLogger("qvl").setLevel(logging.WARNING)
    print(f"{ISA.name}, {stages.threads} threads")

    def measure(stage: str, argument: object, describe: Callable[[float], str]) -> None:
        """Time the `Stages` method named `stage`, and print its median time and its profile."""
        run = getattr(stages, stage)
        run(argument)  # a warm-up run, which pages in the weights
        # The roofline drifts on a shared machine, so it is measured before and after.
        before = measure_roofline(stages.threads)
        seconds = statistics.median(run(argument) for _ in range(flags.repetitions))
        limits = before.or_better(measure_roofline(stages.threads))
        print(f"{stage} {describe(seconds)}")
        print(stages.break_down(stage, argument).report(seconds, limits), flush=True)

    if stages.has_projector or flags.image:
        measure("encode", picture, lambda seconds: f"{picture.width}x{picture.height}: {seconds:.2f} s")
    measure("prefill", flags.n_prompt, lambda seconds: f"{flags.n_prompt}: {flags.n_prompt / seconds:.1f} tokens/s")
    measure("decode", flags.n_gen, lambda seconds: f"{flags.n_gen}: {1 / seconds:.1f} tokens/s")
