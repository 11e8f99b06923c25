"""`qvl bench`: time picture encoding, prefill and decode, and compare each with the machine's roofline."""

import argparse
import logging
import statistics
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from qvl.cli.model_flags import add_model_flags, load_model
from qvl.cli.parser import Parser

if TYPE_CHECKING:
    from PIL import Image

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
    add(
        "--sweep", action="store_true", help="time 1, 2, 4, ... threads up to --threads, and print how the stages scale"
    )
    return parser


def _sweep(flags: argparse.Namespace, picture: "Image.Image") -> None:
    """Print each stage's rate for each count of threads, and its share of that many times one thread's rate."""
    from qvl.evaluate.speed import Stages
    from qvl.loading.checks import checked_threads

    most = checked_threads(flags.threads)
    first: dict[str, float] = {}
    for threads in sorted({most, *(2**power for power in range(most.bit_length()))}):
        engine = load_model(argparse.Namespace(**vars(flags) | {"threads": threads}))
        logging.getLogger("qvl").setLevel(logging.WARNING)
        stages = Stages(engine)
        runs: dict[str, tuple[Any, int, str]] = {
            "encode": (picture, 60, "pictures a minute"),
            "prefill": (flags.n_prompt, flags.n_prompt, "tokens/s"),
            "decode": (flags.n_gen, 1, "tokens/s"),
        }
        cells = []
        for stage, (argument, count, unit) in runs.items():
            if stage != "encode" or stages.has_projector or flags.image:
                _, *seconds = (getattr(stages, stage)(argument) for _ in range(1 + flags.repetitions))
                rate = count / statistics.median(seconds)
                cells.append(f"{stage} {rate:.1f} {unit} ({rate / threads / first.setdefault(stage, rate):.0%})")
        print(f"{threads:3} threads: {', '.join(cells)}", flush=True)
        engine.close()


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
    if flags.sweep:
        print(f"{ISA.name}; each share is of linear scaling from one thread")
        _sweep(flags, picture)
        return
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
