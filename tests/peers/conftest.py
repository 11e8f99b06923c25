"""Peers are imported inside fixtures and tests, so that the quick tier needs none, and this one fails without them."""

import shutil
import subprocess
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def llama_tool():
    def run(name, *arguments, stderr=False):
        assert shutil.which(name), f"{name} is not on PATH: see docs/testing.md"
        done = subprocess.run(
            [name, *map(str, arguments)], capture_output=True, text=True, errors="replace", stdin=subprocess.DEVNULL
        )
        assert done.returncode == 0, done.stderr[-2000:]
        return done.stdout + done.stderr * stderr

    return run


@pytest.fixture(scope="session")
def published():
    def folder(name):
        from huggingface_hub import snapshot_download

        repository = name if "/" in name else f"HuggingFaceTB/{name}"
        return Path(snapshot_download(repository, allow_patterns=["*.json", "*.jinja", "model.safetensors", "*.txt"]))

    return folder
