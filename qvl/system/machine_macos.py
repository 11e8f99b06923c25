"""Reads the facts about cores and memory that psutil lacks on macOS, through sysctl."""

import ctypes
import functools
from typing import Any


@functools.cache
def _system_library() -> Any:
    return ctypes.CDLL(None)


def _sysctl(name: str) -> bytes:
    """Return the raw value of a sysctl, or no bytes if this Mac lacks it."""
    value = ctypes.create_string_buffer(64)
    size = ctypes.c_size_t(len(value))
    failed = _system_library().sysctlbyname(name.encode(), value, ctypes.pointer(size), None, ctypes.c_size_t(0))
    return b"" if failed else value.raw[: size.value]


def _number(name: str) -> int:
    return int.from_bytes(_sysctl(name), "little")


def fast_cores() -> int:
    """Return the number of physical cores that are not efficiency cores, or 0 if the system does not say.

    Performance level 0 is the fastest, but level 1 is not always efficiency cores: an M5 Pro has "Super" and
    "Performance" levels. A level without a name, as on macOS 12, counts only if it is the first.
    """
    cores = 0
    for level in range(_number("hw.nperflevels")):
        name = _sysctl(f"hw.perflevel{level}.name").rstrip(b"\0")
        if level == 0 or name not in (b"Efficiency", b""):
            cores += _number(f"hw.perflevel{level}.physicalcpu")
    return cores


def reclaimable_memory() -> int:
    """Return the bytes that are free or in Activity Monitor's "Cached Files".

    Those are file-backed pages, even ones in use, and purgeable pages.
    """
    counts = ("vm.page_free_count", "vm.page_pageable_external_count", "vm.page_purgeable_count")
    return sum(map(_number, counts)) * _number("vm.pagesize")
