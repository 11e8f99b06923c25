"""Reads the facts about cores and memory that psutil lacks on 64-bit Windows, through kernel32."""

import ctypes
import functools
import struct
from typing import Any, NamedTuple

import psutil

GROUP_SIZE = 64  # CPUs in a processor group, at most
_RELATION_PROCESSOR_CORE = 0
_THIS_PROCESS = ctypes.c_void_p(-1)
# SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX of a core: Size, EfficiencyClass, and GroupMask's Mask and Group.
_CORE = struct.Struct("<4xI xB22x QH")
# PROCESS_MEMORY_COUNTERS_EX2: WorkingSetSize, PagefileUsage and PrivateWorkingSetSize.
_COUNTERS = struct.Struct("<16xQ 32xQ 16xQ 8x")


class Core(NamedTuple):
    """A physical core, with the numbers of its logical CPUs."""

    cpus: frozenset[int]
    efficiency_class: int  # the higher, the faster


@functools.cache
def _kernel32() -> Any:
    return ctypes.CDLL("kernel32")


def _cores() -> list[Core]:
    """Return the machine's physical cores, or an empty list if the query fails."""
    describe = _kernel32().GetLogicalProcessorInformationEx
    size = ctypes.c_uint32(0)
    describe(_RELATION_PROCESSOR_CORE, None, ctypes.pointer(size))  # fails, but sets the buffer size needed
    records = ctypes.create_string_buffer(size.value)
    if not describe(_RELATION_PROCESSOR_CORE, records, ctypes.pointer(size)):
        return []
    cores = []
    offset = 0
    while offset < size.value:
        length, efficiency_class, mask, group = _CORE.unpack_from(records, offset)
        cpus = frozenset(group * GROUP_SIZE + bit for bit in range(GROUP_SIZE) if mask >> bit & 1)
        cores.append(Core(cpus, efficiency_class))
        offset += length
    return cores


def allowed_cpus() -> set[int]:
    """Return the logical CPUs that this process may use.

    An affinity mask covers only one processor group, so on a machine with several groups all CPUs are returned.
    """
    present = {cpu for core in _cores() for cpu in core.cpus}
    return present if max(present, default=0) >= GROUP_SIZE else set(psutil.Process().cpu_affinity())


def fast_cores(allowed: set[int]) -> int:
    """Return the number of performance cores among the `allowed` CPUs, or 0 if the system does not say.

    AMD's compact cores have a lower efficiency class too, but are full cores at a lower clock. They are recognized by
    their two hardware threads, which no efficiency core has.
    """
    cores = [core for core in _cores() if core.cpus & allowed]
    fastest = max((core.efficiency_class for core in cores), default=0)
    return sum(core.efficiency_class == fastest or len(core.cpus) > 1 for core in cores)


def mapped_memory() -> int:
    """Return the bytes of mapped files in this process's working set, which Windows counts as in use."""
    counters = ctypes.create_string_buffer(_COUNTERS.size)
    if not _kernel32().K32GetProcessMemoryInfo(_THIS_PROCESS, counters, len(counters)):
        return 0
    working_set, committed, private = _COUNTERS.unpack(counters.raw)
    # Windows before 22H2 leaves the private part unset. It cannot be more than what is committed.
    return max(0, working_set - (private or committed))
