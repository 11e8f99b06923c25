"""Checks the values of `LoadOptions`, and fills in their defaults."""

import logging
import os
import sys

from qvl.errors import QvlError
from qvl.inputs.messages import checked_fps
from qvl.options.budget import TokenBudget
from qvl.options.checks import checked_integer, checked_number
from qvl.options.loading import PRUNE_TOLERANCE, LoadOptions
from qvl.options.settings import SETTINGS
from qvl.system import machine
from qvl_kernels import FAST_CACHE_TYPE

log = logging.getLogger("qvl")

CACHE_TYPES = ("f16", "q8_0", "f32")


def checked_cache_bytes(name: str, mebibytes: float | None, default: int) -> int:
    """Return a cache's limit in bytes. As in llama.cpp, -1 means no limit."""
    if mebibytes == -1:
        return sys.maxsize
    return int(checked_number(name, default if mebibytes is None else mebibytes, 0, 2**40) * 2**20)


def positive_or_none(name: str, value: int | None) -> int | None:
    """Return a checked count, or None for the default, which 0 and -1 also ask for, as in llama.cpp."""
    return None if value is None or checked_integer(name, value, -1) < 1 else int(value)


def checked_threads(asked: int | None) -> int:
    threads = positive_or_none("threads", asked) or machine.default_threads()
    maximum = machine.max_threads()
    if threads > maximum:
        log.warning("using %d threads, not %d: this process has no more CPUs", maximum, threads)
    return min(threads, maximum)


def checked_budget(options: LoadOptions) -> TokenBudget:
    names = "image_min_tokens", "image_max_tokens", "video_max_tokens"
    low, high, video = (positive_or_none(name, getattr(options, name)) for name in names)
    return TokenBudget(low, high, video, checked_fps("video_fps", options.video_fps)).over(TokenBudget())


def checked_prune_tolerance(options: LoadOptions) -> int | None:
    """Return the tolerance for patch pruning, or None if that is off."""
    if not isinstance(options.prune_patches, bool):
        raise QvlError(f"prune_patches is {options.prune_patches!r}; give True, and any number as prune_tolerance")
    if options.prune_tolerance is None:
        return PRUNE_TOLERANCE if options.prune_patches else None
    if not options.prune_patches:
        raise QvlError("--prune-tolerance has no effect alone; add --prune-patches (in Python, prune_patches=True)")
    name = "--prune-tolerance (in Python, prune_tolerance)"
    if (tolerance := checked_integer(name, options.prune_tolerance, 0)) >= 255:
        raise QvlError(f"{name} is {tolerance}, which would drop every picture whole; give less than 255")
    return tolerance


def checked_cache_type(asked: str | None, exact: bool) -> str:
    if asked not in (None, *CACHE_TYPES):
        raise QvlError(f"the KV cache cannot be {asked!r}; choose from {', '.join(CACHE_TYPES)}")
    if exact and asked not in (None, "f32"):
        raise QvlError(f"exact precision keeps the KV cache in f32, not {asked}; leave out the cache type")
    return asked or ("f32" if exact else FAST_CACHE_TYPE)


def check_paths(options: LoadOptions) -> None:
    mmproj_is_valid = options.mmproj in (None, False) or isinstance(options.mmproj, str | os.PathLike)
    if not isinstance(options.model, str | os.PathLike) or not mmproj_is_valid:
        raise QvlError("the model and its mmproj must be paths; the model may also be owner/repo")
    if not isinstance(options.draft, str | os.PathLike | None):
        raise QvlError("the draft must be a path, or owner/repo")


def checked_draft_tokens(options: LoadOptions) -> tuple[int | None, int | None]:
    """Return the fixed number of draft tokens, and their maximum. A maximum of 0 switches speculation off."""
    maximum = options.draft_max_tokens
    maximum = None if maximum is None else checked_integer("draft_max_tokens", maximum, 0)
    fixed = 0 if maximum == 0 else options.draft_tokens
    return SETTINGS["draft_tokens"].checked("draft_tokens", fixed), maximum
