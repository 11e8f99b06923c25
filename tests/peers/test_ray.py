"""`qvl batch --ray`, on a cluster of two nodes on this machine."""

import contextlib
import os

import psutil
import pytest

from tests.support.piles import lines_in, rows_in, running, wait_for_lines, write_pile


@pytest.fixture
def cluster(monkeypatch):
    for name in ("RAY_USAGE_STATS_ENABLED", "RAY_ENABLE_AUTO_CONNECT"):
        monkeypatch.setenv(name, "0")
    from ray.cluster_utils import Cluster

    node = {"num_cpus": 1, "object_store_memory": 100 << 20}
    made = Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False})
    made.add_node(**node)
    made.wait_for_nodes()
    yield made
    made.shutdown()


def engines():
    found = []
    for each in psutil.Process(os.getpid()).children(recursive=True):
        with contextlib.suppress(psutil.Error):
            found += [each] * ("Reader" in " ".join(each.cmdline()[:1]))
    return found


def test_two_nodes_give_the_same_rows_through_kills(cluster, command, qwen2, tmp_path):
    arguments = [write_pile(tmp_path / "pile", 80), *qwen2.flags, "--precision", "exact", "-p", "Read it.", "-n", 12]
    arguments += ["--temp", 1, "--seed", 3, "--parallel", 4]
    command("batch", *arguments, "-o", tmp_path / "local")
    want, path = rows_in(tmp_path / "local"), tmp_path / "ray"

    with running(*arguments, "-o", path, "--ray", cluster.address) as process:
        wait_for_lines(process, path, 8)
        assert len({each.ppid() for each in engines()}) == 2  # one under each node
    assert lines_in(path) < len(want) - 40

    with running(*arguments, "-o", path, "--ray", cluster.address) as process:
        wait_for_lines(process, path, lines_in(path) + 8)
        engines()[0].kill()
        assert lines_in(path) < len(want) and process.wait() == 3
    assert rows_in(path) == want
