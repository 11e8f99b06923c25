"""The flags that `qvl quantize` and `qvl imatrix` share, which say how calibration data is read."""

import argparse
from collections.abc import Callable, Sequence
from typing import Any

from qvl.errors import QvlError
from qvl.files.plain import exists

DATA_HELP = "a text, rows as for `qvl perplexity --jsonl`, or a folder of pictures and PDFs; repeat it for several"


def add_data_flags(add: Callable[..., Any], default_chunks: str) -> None:
    add(
        "--chunks",
        type=int,
        metavar="N",
        help=f"chunks, rows or pages from each; -1 is all (default: {default_chunks})",
    )
    add("-p", "--prompt", metavar="TEXT", help="what to ask about pictures (default: to read them, as `qvl ocr` does)")
    add("--parse-special", action="store_true", help="let a text's control tokens, such as <|im_start|>, be tokens")


def data_arguments(flags: argparse.Namespace, names: Sequence[str], default_chunks: int | None) -> dict[str, Any]:
    """Check the flags, and return the arguments of `Data` after its engine."""
    from qvl.engine.chunks import CHUNK_TOKENS

    if missing := [name for name in names if not exists(name) or not name]:
        raise QvlError(f"there is no file or folder {missing[0]!r} to calibrate on; check the path")
    if flags.chunks is not None and (flags.chunks < -1 or flags.chunks == 0):
        raise QvlError(f"--chunks is {flags.chunks}; give 1 or more, or -1 for all")
    if flags.ctx_size is not None and flags.ctx_size < 3:
        raise QvlError("-c is the size of a text's chunks; give 3 or more")
    return {
        "names": names,
        "chunk_size": flags.ctx_size or CHUNK_TOKENS,
        "count": default_chunks if flags.chunks is None else max(flags.chunks, 0),
        "question": flags.prompt,
        "parse_special": flags.parse_special,
    }
