import pytest

from qvl.engine import machine


@pytest.fixture
def system(tmp_path, monkeypatch):
    """16 CPUs, which are 8 cores."""

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    for name, path in {"CGROUPS": "cgroup", "OWN_CGROUPS": "own", "CPUS": "cpus"}.items():
        monkeypatch.setattr(machine, name, tmp_path / path)
    monkeypatch.setattr(machine, "_allowed_cpus", lambda: set(range(16)))
    write({f"cpus/cpu{cpu}/topology/thread_siblings_list": f"{cpu % 8},{cpu % 8 + 8}" for cpu in range(16)})
    return write


def test_threads_follow_cores_and_affinity(system, monkeypatch):
    assert (machine.default_threads(), machine.most_threads()) == (8, 16)
    monkeypatch.setattr(machine, "_allowed_cpus", lambda: {0, 1, 8})
    assert (machine.default_threads(), machine.most_threads()) == (2, 3)


def test_container_limits_version_2(system):
    system({"own": "0::/pod/app", "cgroup/pod/cpu.max": "250000 100000", "cgroup/pod/app/cpu.max": "max 100000"})
    system(
        {
            "cgroup/pod/app/memory.max": "5000\n",
            "cgroup/pod/app/memory.stat": "anon 1000\nfile 3000\n",
            "cgroup/pod/memory.max": "max",
        }
    )
    assert (machine.default_threads(), machine.most_threads(), machine.available_memory()) == (2, 3, 4000)


def test_container_limits_version_1(system):
    system({"own": "3:cpu,cpuacct:/docker/x\n2:memory:/docker/x"})
    system({"cgroup/cpu,cpuacct/cpu.cfs_quota_us": "50000\n", "cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000\n"})
    system({"cgroup/memory/memory.limit_in_bytes": "5000", "cgroup/memory/memory.stat": "total_rss 2000"})
    assert (machine.default_threads(), machine.most_threads(), machine.available_memory()) == (1, 1, 3000)
