"""Threads and memory. Each system is stood in for at its own interface, so these run on all."""

import ctypes
import mmap
import struct
import sys
from types import SimpleNamespace

import psutil
import pytest

from qvl.system import machine, machine_macos, machine_windows

GIB = 1 << 30


@pytest.fixture
def system(tmp_path, monkeypatch):
    """16 CPUs, which are 8 cores."""

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    monkeypatch.setattr(machine, "SYSTEM", "linux")
    for name, path in {"CGROUPS": "cgroup", "OWN_CGROUPS": "own", "CPUS": "cpus", "INTEL_FAST_CPUS": "fast"}.items():
        monkeypatch.setattr(machine, name, tmp_path / path)
    monkeypatch.setattr(machine, "_allowed_cpus", lambda: set(range(16)))
    write({f"cpus/cpu{cpu}/topology/thread_siblings_list": f"{cpu % 8},{cpu % 8 + 8}" for cpu in range(16)})
    return write


def test_threads_follow_cores_and_affinity(system, monkeypatch):
    assert (machine.default_threads(), machine.max_threads()) == (8, 16)
    monkeypatch.setattr(machine, "_allowed_cpus", lambda: {0, 1, 8})
    assert (machine.default_threads(), machine.max_threads()) == (2, 3)


def test_container_limits_version_2(system):
    system({"own": "0::/pod/app", "cgroup/pod/cpu.max": "250000 100000", "cgroup/pod/app/cpu.max": "max 100000"})
    system(
        {
            "cgroup/pod/app/memory.max": "5000\n",
            "cgroup/pod/app/memory.stat": "anon 1000\nfile 3000\n",
            "cgroup/pod/memory.max": "max",
        }
    )
    assert (machine.default_threads(), machine.max_threads(), machine.available_memory()) == (2, 3, 4000)


def test_container_limits_version_1(system):
    system({"own": "3:cpu,cpuacct:/docker/x\n2:memory:/docker/x"})
    system({"cgroup/cpu,cpuacct/cpu.cfs_quota_us": "50000\n", "cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000\n"})
    system({"cgroup/memory/memory.limit_in_bytes": "5000", "cgroup/memory/memory.stat": "total_rss 2000"})
    assert (machine.default_threads(), machine.max_threads(), machine.available_memory()) == (1, 1, 3000)


def test_intel_s_efficiency_cores_on_linux(system, monkeypatch):
    system({f"cpus/cpu{cpu}/topology/thread_siblings_list": f"{cpu & ~1}-{cpu | 1}\n" for cpu in range(8)})
    system({f"cpus/cpu{cpu}/topology/thread_siblings_list": f"{cpu}\n" for cpu in range(8, 16)})
    system({"fast": "0-4,5,6-7\n"})
    assert (machine.default_threads(), machine.max_threads()) == (4, 16)
    assert machine.efficiency_threads() == 8
    monkeypatch.setattr(machine, "_allowed_cpus", lambda: {8, 9, 10})
    assert (machine.default_threads(), machine.efficiency_threads()) == (3, 0)


@pytest.mark.parametrize(
    ("capacities", "threads"),
    [([414] * 4 + [1024] * 4, 4), ([261] * 4 + [861] * 3 + [1024], 4), ([1024] * 6, 6), ([414] * 4, 4)],
)
def test_arm_s_little_cores_on_linux(system, monkeypatch, capacities, threads):
    monkeypatch.setattr(machine, "_allowed_cpus", lambda: set(range(len(capacities))))
    for cpu, capacity in enumerate(capacities):
        system({f"cpus/cpu{cpu}/topology/thread_siblings_list": f"{cpu}\n"})
        system({f"cpus/cpu{cpu}/cpu_capacity": f"{capacity}\n"})
    assert machine.default_threads() == threads


@pytest.fixture
def stand_in(monkeypatch, tmp_path):
    """Another system, on which psutil finds 12 cores, and 2 GiB available of 16."""
    monkeypatch.setattr(machine, "OWN_CGROUPS", tmp_path / "none")
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=2 * GIB, total=16 * GIB))
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 12)
    monkeypatch.delattr(psutil, "RLIMIT_AS", raising=False)
    return lambda name: monkeypatch.setattr(machine, "SYSTEM", name)


@pytest.fixture
def sysctls(stand_in, monkeypatch):
    values = {}

    def sysctlbyname(name, buffer, size, new, new_size):
        if (value := values.get(name.decode())) is None:
            return -1
        data = value.encode() + b"\0" if isinstance(value, str) else struct.pack("<I", value)
        buffer.raw = data
        size.contents.value = len(data)
        return 0

    stand_in("darwin")
    monkeypatch.setattr(machine, "_allowed_cpus", lambda: set(range(18)))
    monkeypatch.setattr(machine_macos, "_system_library", lambda: SimpleNamespace(sysctlbyname=sysctlbyname))
    return values


@pytest.mark.parametrize(
    ("levels", "threads"),
    [
        ([("Performance", 4), ("Efficiency", 6)], 4),
        ([("Super", 6), ("Performance", 12)], 18),
        ([(None, 8), (None, 2)], 8),
        ([], 12),
    ],
)
def test_apple_s_efficiency_cores(sysctls, levels, threads):
    sysctls["hw.nperflevels"] = len(levels) or None
    for level, (name, cores) in enumerate(levels):
        sysctls |= {f"hw.perflevel{level}.name": name, f"hw.perflevel{level}.physicalcpu": cores}
    assert machine.default_threads() == threads


def test_mapped_weights_are_free_memory_on_macos(sysctls):
    assert machine.available_memory() == 2 * GIB
    pages = GIB // 16384
    sysctls |= {"vm.pagesize": 16384, "vm.page_free_count": pages, "vm.page_purgeable_count": 2 * pages}
    sysctls["vm.page_pageable_external_count"] = 5 * pages
    assert machine.available_memory() == 8 * GIB


@pytest.fixture
def windows(stand_in, monkeypatch):
    """A core is its efficiency class, its mask and its group. The records are laid out as in winnt.h and psapi.h."""
    state = SimpleNamespace(cores=[], affinity=range(64), working_set=0, committed=0, private=0)

    def describe(relation, buffer, size):
        records = b"".join(struct.pack("<IIBB20xHQH6x", 0, 48, 0, rank, 1, *place) for rank, *place in state.cores)
        size.contents.value = len(records)
        if buffer is not None:
            buffer.raw = records
        return buffer is not None

    def count(process, buffer, size):
        sizes = [1, state.working_set, 1, 1, 1, 1, state.committed, 1, state.committed, state.private, 1]
        buffer.raw = struct.pack("<II11Q", size, 1, *sizes)
        return True

    stand_in("win32")
    kernel32 = SimpleNamespace(GetLogicalProcessorInformationEx=describe, K32GetProcessMemoryInfo=count)
    monkeypatch.setattr(machine_windows, "_kernel32", lambda: kernel32)
    monkeypatch.setattr(psutil, "Process", lambda: SimpleNamespace(cpu_affinity=lambda: [*state.affinity]))
    return state


INTEL = [(1, 3 << 2 * core, 0) for core in range(6)] + [(0, 1 << cpu, 0) for cpu in range(12, 20)]
AMD_COMPACT = [(int(core < 4), 3 << 2 * core, 0) for core in range(12)]
TWO_GROUPS = [(0, 3 << 2 * core, group) for group in range(2) for core in range(24)]


@pytest.mark.parametrize(
    ("cores", "affinity", "threads"),
    [
        (INTEL, range(20), (6, 20)),
        (INTEL, [0, 1, 2, 12], (2, 4)),
        (INTEL, [12, 13, 14], (3, 3)),
        (AMD_COMPACT, range(24), (12, 24)),
        (TWO_GROUPS, range(48), (48, 96)),
        ([], range(24), (12, 24)),
    ],
)
def test_cores_and_affinity_on_windows(windows, cores, affinity, threads):
    windows.cores = cores
    windows.affinity = affinity
    assert (machine.default_threads(), machine.max_threads()) == threads


@pytest.mark.parametrize(("working_set", "committed", "private", "free"), [(7, 3, 1, 8), (7, 3, 0, 6), (1, 3, 0, 2)])
def test_mapped_weights_are_free_memory_on_windows(windows, working_set, committed, private, free):
    vars(windows).update(working_set=working_set * GIB, committed=committed * GIB, private=private * GIB)
    assert machine.available_memory() == free * GIB


def test_this_machine():
    assert 1 <= machine.default_threads() <= machine.max_threads() <= psutil.cpu_count()
    assert 0 < machine.available_memory() <= psutil.virtual_memory().total


@pytest.mark.skipif(sys.platform == "darwin", reason="macOS has no affinity")
def test_this_process_s_affinity():
    process = psutil.Process()
    before = process.cpu_affinity()
    process.cpu_affinity(before[:1])
    try:
        assert (machine.default_threads(), machine.max_threads()) == (1, 1)
    finally:
        process.cpu_affinity(before)


@pytest.mark.skipif(sys.platform != "win32", reason="calls Windows itself")
def test_windows_itself_tells_of_cores_and_mapped_files(tmp_path):
    assert len(machine_windows._cores()) == psutil.cpu_count(logical=False)
    size = 256 << 20
    (path := tmp_path / "weights").write_bytes(bytes(size))
    before = machine_windows.mapped_memory()
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as weights:
        assert not any(weights[:: mmap.PAGESIZE])
        assert machine_windows.mapped_memory() > before


@pytest.mark.skipif(sys.platform != "darwin", reason="calls macOS itself")
def test_macos_itself_tells_of_its_memory_and_can_yield():
    assert 0 < machine_macos.reclaimable_memory() <= psutil.virtual_memory().total
    assert hasattr(ctypes.CDLL(None), "swtch")
