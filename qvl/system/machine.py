"""Finds the cores and memory that this process may use, including container (cgroup) limits."""

import contextlib
import ctypes
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

from qvl.system import machine_macos, machine_windows

SYSTEM: str = sys.platform
CGROUPS = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")
CPUS = Path("/sys/devices/system/cpu")
INTEL_FAST_CPUS = Path("/sys/devices/cpu_core/cpus")  # lists the P-cores, and exists only on a hybrid CPU
# Arm's little cores are rated below this share of the largest `cpu_capacity`, and its middle cores above it.
LITTLE_SHARE = 0.6


def _read(path: Path) -> str:
    """Return a file's text, or "" if it cannot be read."""
    try:
        return path.read_text()
    except OSError:
        return ""


def _cgroup_folders(controller: str) -> Iterator[Path]:
    """Yield the folders of this process's cgroup and its ancestors, since the limits of all of them apply."""
    for line in _read(OWN_CGROUPS).splitlines():
        _, controllers, own = line.split(":", 2)
        if not controllers or controller in controllers.split(","):  # cgroup v2 lists no controllers
            inner = Path(own.lstrip("/"))
            yield from (CGROUPS / controllers / each for each in (inner, *inner.parents))


def _cpu_quota() -> float:
    """Return the tightest cgroup CPU quota, in CPUs, or infinity if there is none."""
    quotas = [math.inf]
    for folder in _cgroup_folders("cpu"):
        allowed = (
            _read(folder / "cpu.max") or f"{_read(folder / 'cpu.cfs_quota_us')} {_read(folder / 'cpu.cfs_period_us')}"
        )
        with contextlib.suppress(ValueError):  # "max", or no such files
            quota, period = map(int, allowed.split())
            quotas.append(quota / period if quota > 0 else math.inf)
    return min(quotas)


def _allowed_cpus() -> set[int]:
    if SYSTEM == "win32":
        return machine_windows.allowed_cpus()
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def max_threads() -> int:
    """Return the number of threads that can run at once, given the CPU affinity and the cgroup quota."""
    return math.ceil(min(len(_allowed_cpus()), _cpu_quota()))


def _listed_cpus(text: str) -> set[int]:
    """Parse a Linux CPU list, such as 0-3,8."""
    ranges = [part.split("-") for part in text.strip().split(",") if part]
    return {cpu for ends in ranges for cpu in range(int(ends[0]), int(ends[-1]) + 1)}


def _fast_linux_cpus(allowed: set[int]) -> set[int]:
    """Return the allowed CPUs that are not efficiency cores, or all of them if there are no others."""
    if fast := allowed & _listed_cpus(_read(INTEL_FAST_CPUS)):
        return fast
    capacities = {cpu: int(_read(CPUS / f"cpu{cpu}/cpu_capacity") or 0) for cpu in allowed}
    minimum = LITTLE_SHARE * max(capacities.values())
    return {cpu for cpu, capacity in capacities.items() if capacity >= minimum}


def _fast_cores(allowed: set[int]) -> int:
    """Return the number of physical performance cores, or 0 if the system does not say.

    If the process may use only efficiency cores, those are counted.
    """
    if SYSTEM == "darwin":
        return machine_macos.fast_cores()
    if SYSTEM == "win32":
        return machine_windows.fast_cores(allowed)
    siblings = {_read(CPUS / f"cpu{cpu}/topology/thread_siblings_list") for cpu in _fast_linux_cpus(allowed)}
    return len(siblings) if all(siblings) else 0


def default_threads() -> int:
    """Return the default thread count: one for each performance core.

    A core's second hardware thread (SMT) would find its vector units busy. An efficiency core would make the others
    wait at each of a token's hundreds of barriers.
    """
    allowed = _allowed_cpus()
    cores = _fast_cores(allowed) or psutil.cpu_count(logical=False) or max_threads()
    return max(1, int(min(cores, len(allowed), _cpu_quota())))


def efficiency_threads() -> int:
    """Return how many physical cores the process may use beyond those of `default_threads`."""
    allowed = _allowed_cpus()
    if SYSTEM == "linux":
        cores = len({_read(CPUS / f"cpu{cpu}/topology/thread_siblings_list") for cpu in allowed})
    else:  # with a narrower affinity, nothing says which cores it has
        cores = psutil.cpu_count(logical=False) or 0 if len(allowed) == psutil.cpu_count() else 0
    return max(0, int(min(cores, _cpu_quota())) - default_threads())


def _system_memory() -> int:
    """Return the system's available bytes, counting mapped pages in use, which psutil does only on Linux."""
    memory = psutil.virtual_memory()
    if SYSTEM == "darwin":
        return max(memory.available, machine_macos.reclaimable_memory())
    if SYSTEM == "win32":
        return min(memory.available + machine_windows.mapped_memory(), memory.total)
    return memory.available


def available_memory() -> int:
    """Return the bytes that can be allocated, within the cgroup and address-space limits.

    Cached file pages, such as mapped weights, count as free, because they can be read again.
    """
    available = [_system_memory()]
    for folder in _cgroup_folders("memory"):
        limit = (_read(folder / "memory.max") or _read(folder / "memory.limit_in_bytes")).strip()
        if limit.isdigit():
            used = dict(line.split() for line in _read(folder / "memory.stat").splitlines())
            available.append(int(limit) - int(used.get("anon") or used.get("total_rss") or 0))
    if hasattr(psutil, "RLIMIT_AS") and (space := psutil.Process().rlimit(psutil.RLIMIT_AS)[0]) > 0:
        available.append(space - psutil.Process().memory_info().vms)
    return max(0, min(available))


def return_freed_memory() -> None:
    """Give freed heap memory back to the system.

    glibc otherwise keeps what was freed after loading a vocabulary, compiling and encoding: 30 MiB and more.
    """
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
