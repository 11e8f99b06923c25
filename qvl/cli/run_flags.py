"""The flags that `qvl batch` and `qvl ocr` share: the inputs, and how much of them is read, and where."""

import argparse
import importlib.util
from collections.abc import Callable

from qvl.cli.parser import Parser
from qvl.errors import QvlError
from qvl.media.pages import page_ranges

SOME_FAILED = 3  # the exit status when any item failed


def add_run_flags(parser: Parser, output: str, output_help: str) -> Callable[..., object]:
    """Add the flags, with `output` as the kind of thing that -o names. Return the function that adds to their group."""
    add = parser.add_argument_group("inputs and the run").add_argument
    add(
        "inputs",
        nargs="*",
        metavar="INPUTS",
        help="folders, files, patterns like 'scans/**/*.pdf', CSV or JSONL manifests",
    )
    add("-o", "--output", required=True, metavar=output, help=output_help)
    add("--limit", type=int, metavar="N", help="read at most N more pages or documents in this run")
    add("--dry-run", action="store_true", help="count the pages and time a few of them; write nothing")
    add("--retry-failed", action="store_true", help="redo the items that failed")
    add("--ray", nargs="?", const="", metavar="ADDRESS", help="run on a Ray cluster (default: one on this machine)")
    return add


def check_run_flags(flags: argparse.Namespace) -> None:
    page_ranges(flags.pages)
    if flags.limit is not None and flags.limit < 0:
        raise QvlError(f"--limit is {flags.limit}; give 0 or more, or leave it out to read everything")
    if flags.ray is not None and not importlib.util.find_spec("ray"):
        raise QvlError('--ray needs qvl\'s `ray` extra; run `pip install "ray[data]"`')
