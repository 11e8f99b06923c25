"""`qvl bench`."""

import logging
import statistics
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from qvl.cli.model_flags import add_model_flags, load_model
from qvl.cli.parser import Parser

if TYPE_CHECKING:
    from qvl.evaluate.speed import Breakdown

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


def print_breakdown(breakdown: "Breakdown") -> None:
    shares = breakdown.by_kernel | {"outside kernels": breakdown.seconds - sum(breakdown.by_kernel.values())}
    for name, seconds in sorted(shares.items(), key=lambda share: -share[1]):
        if seconds >= 0.002 * breakdown.seconds:
            print(f"    {seconds / breakdown.seconds:6.1%}  {name}", flush=True)


def main(arguments: Sequence[str]) -> None:
    flags = build_parser().read(arguments)

    from qvl.engine.checks import checked_integer
    from qvl.evaluate.speed import Stages, break_down, noise
    from qvl.media.pictures import open_picture
    from qvl_kernels import ISA
    from qvl_kernels.limits import measure_limits

    for name in ("n_prompt", "n_gen", "repetitions"):
        checked_integer("--" + name.replace("_", "-"), getattr(flags, name), 1)
    picture = open_picture(flags.image).pixels if flags.image else noise((924, 616))
    stages = Stages(load_model(flags))
    logging.getLogger("qvl").setLevel(logging.WARNING)
    limits = measure_limits(stages.threads)
    print(
        f"{ISA.name}, {stages.threads} threads: reads {limits.read / 1e9:.1f} GB/s, int8 {limits.int8 / 1e9:.0f} GOP/s, "
        f"{'bf16' if ISA.has_bf16_dot else 'f32'} {limits.floats / 1e9:.0f} GFLOP/s"
    )

    def measure(stage: Callable[[], float]) -> tuple[float, "Breakdown"]:
        stage()  # maps the weights
        return statistics.median(stage() for _ in range(flags.repetitions)), break_down(stage, limits)

    if stages.sees or flags.image:
        seconds, breakdown = measure(lambda: stages.encode(picture))
        print(
            f"encode {picture.width}x{picture.height}: {seconds:.2f} s, {breakdown.seconds_at_peak / seconds:.0%} of peak"
        )
        print_breakdown(breakdown)
    seconds, breakdown = measure(lambda: stages.prefill(flags.n_prompt))
    print(
        f"prefill {flags.n_prompt}: {flags.n_prompt / seconds:.1f} tokens/s, {breakdown.seconds_at_peak / seconds:.0%} of peak"
    )
    print_breakdown(breakdown)
    seconds, breakdown = measure(lambda: stages.decode(flags.n_gen))
    print(
        f"decode {flags.n_gen}: {1 / seconds:.1f} tokens/s, {stages.decode_bytes() / seconds / limits.read:.0%} of the read rate"
    )
    print_breakdown(breakdown)
