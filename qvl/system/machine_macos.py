"""What macOS tells of its cores and memory, and psutil does not."""

import ctypes
import functools
from typing import Any


@functools.cache
def _system_library() -> Any:
    return ctypes.CDLL(None)


def _sysctl(name: str) -> bytes:
    """Empty if this Mac has no such value."""
    value = ctypes.create_string_buffer(64)
    size = ctypes.c_size_t(len(value))
    failed = _system_library().sysctlbyname(name.encode(), value, ctypes.pointer(size), None, ctypes.c_size_t(0))
    return b"" if failed else value.raw[: size.value]


def _number(name: str) -> int:
    return int.from_bytes(_sysctl(name), "little")


def fast_cores() -> int:
    """Zero if the system does not say. Level 0 is the fastest, but the next is not always of efficiency cores: an
    M5 Pro has "Super" and "Performance" ones. A level without a name, as on macOS 12, counts only if it is the first.
    """
    cores = 0
    for level in range(_number("hw.nperflevels")):
        name = _sysctl(f"hw.perflevel{level}.name").rstrip(b"\0")
        if level == 0 or name not in (b"Efficiency", b""):
            cores += _number(f"hw.perflevel{level}.physicalcpu")
    return cores


def reclaimable_memory() -> int:
    """Free pages, and Activity Monitor's "Cached Files": those that a file backs, even in use, and purgeable ones."""
    counts = ("vm.page_free_count", "vm.page_pageable_external_count", "vm.page_purgeable_count")
    return sum(map(_number, counts)) * _number("vm.pagesize")
