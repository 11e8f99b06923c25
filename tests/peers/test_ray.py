"""`qvl batch --ray`, on a cluster of two nodes on this machine."""

import contextlib
import os

import psutil
import pytest

from tests.support.command import run_qvl
from tests.support.media import pdf_of
from tests.support.piles import lines_in, rows_in, running, wait_for_lines, write_pile
from tests.support.scans import paper, scan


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


def test_ocr_gives_the_same_documents(cluster, command, qwen2, tmp_path):
    (tmp_path / "a.pdf").write_bytes(pdf_of([scan("1"), paper(), scan("2").rotate(180), scan("1")]))
    arguments = ["ocr", tmp_path / "a.pdf", *qwen2.flags, "--precision", "exact", "-n", 12, "--image-max-tokens", 20]
    command(*arguments, "-o", tmp_path / "local")
    done = run_qvl(*arguments, "-o", tmp_path / "ray", "--ray", cluster.address)
    assert "on Ray" in done.err and "4 answered" in done.err
    rows = rows_in(tmp_path / "ray" / "results.jsonl")
    assert (
        rows == rows_in(tmp_path / "local" / "results.jsonl") and sum("same_as" in each for each in rows.values()) == 1
    )
    assert (tmp_path / "ray" / "a.md").read_bytes() == (tmp_path / "local" / "a.md").read_bytes()
