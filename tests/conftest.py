import functools
import gc
import os
import random
import secrets

import numpy as np
import pytest

import qvl
from qvl.cli import main
from tests.published.table import table_of
from tests.support.checkpoints import converted, picture, write_qwen
from tests.support.command import Outcome
from tests.support.families import write_family
from tests.support.files import ROOT
from tests.support.omni import write_omni


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if (tier := item.path.relative_to(ROOT / "tests").parts[0]) in ("peers", "published"):
            item.add_marker(tier)


def pytest_configure(config):
    """Each of xdist's processes has one core. OpenMP's threads, in torch and llama.cpp, would spin on the others'."""
    if hasattr(config, "workerinput"):
        os.environ.update(OMP_NUM_THREADS="1", OMP_WAIT_POLICY="passive")


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk through all that has been imported


def pytest_xdist_auto_num_workers(config):
    """One published model may take all the memory."""
    return 0 if config.getoption("markexpr") == "published" else None


def pytest_terminal_summary(terminalreporter):
    reports = (each for outcome in ("passed", "failed", "skipped") for each in terminalreporter.stats.get(outcome, ()))
    for line in table_of(reports):
        terminalreporter.write_line(line)


@pytest.fixture(autouse=True)
def repeatable_sampling(monkeypatch):
    """Unseeded answers differ from call to call, but not from run to run: a random model may stop at any token."""
    seeds, default_rng = np.random.SeedSequence(0), np.random.default_rng
    monkeypatch.setattr(
        np.random, "default_rng", lambda seed=None: default_rng(seeds.spawn(1)[0] if seed is None else seed)
    )
    monkeypatch.setattr(secrets, "randbits", random.Random(0).getrandbits)  # a batch draws its seed from this


@pytest.fixture(scope="session")
def qwen25(tmp_path_factory):
    return converted(write_qwen(tmp_path_factory.mktemp("qwen25") / "tiny", "qwen2_5_vl"))


@pytest.fixture(scope="session")
def qwen2(tmp_path_factory):
    return converted(write_qwen(tmp_path_factory.mktemp("qwen2") / "tiny", "qwen2_vl", seed=1))


@pytest.fixture(scope="session")
def generated(tmp_path_factory):
    """The files of one of `tests.support.families.KINDS`."""
    return functools.cache(lambda kind: converted(write_family(tmp_path_factory.mktemp(kind) / "tiny", kind)))


@pytest.fixture(scope="session")
def omni(tmp_path_factory):
    return converted(write_omni(tmp_path_factory.mktemp("omni") / "tiny"))


@pytest.fixture(scope="session")
def qwen3(generated):
    return generated("qwen3_vl")


@pytest.fixture(scope="session", params=["qwen25", "qwen2"])
def family(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def model(qwen2):
    """In exact mode, and untied: a tied random model only repeats its last token."""
    return qvl.load(qwen2.model, qwen2.mmproj, precision="exact")


@pytest.fixture
def png(tmp_path):
    picture(140, 84).save(tmp_path / "x.png")
    return tmp_path / "x.png"


@pytest.fixture
def command(capsys):
    """The command's `main`, in this process."""

    def run(*arguments):
        capsys.readouterr()
        try:
            status = main([str(each) for each in arguments])
        except SystemExit as stop:
            status = stop.code
        return Outcome(status, *capsys.readouterr())

    return run
