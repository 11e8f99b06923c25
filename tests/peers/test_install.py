"""What a user gets from pip, in an empty environment outside the checkout."""

import os
import subprocess
import sys
import zipfile

import pytest

from tests.support.files import INVOICE, ROOT


def run(*arguments, folder, **environment):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | environment
    done = subprocess.run([*map(str, arguments)], cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_a_fresh_install_answers_about_a_picture(tmp_path, source):
    run(sys.executable, "-m", "venv", "env", folder=tmp_path)
    programs = tmp_path / "env" / ("Scripts" if sys.platform == "win32" else "bin")
    if source == "wheel":
        run(sys.executable, "-m", "build", "--outdir", tmp_path, ROOT, folder=tmp_path)
    requirement = next(tmp_path.glob("*.whl")) if source == "wheel" else f"git+{ROOT.as_uri()}"
    run(programs / "python", "-m", "pip", "install", "--no-compile", requirement, folder=tmp_path)
    installed = dict(
        line.split("==")
        for line in run(programs / "python", "-m", "pip", "list", "--format=freeze", folder=tmp_path).split()
    )
    assert "torch" not in installed
    assert int(installed["tokenizers"].split(".")[0]) >= 1  # this environment's own is held below 1 by transformers

    question = ["--image", INVOICE, "-p", "What is the invoice number?", "--temp", 0, "-n", 32]
    assert "4817" in run(programs / "qvl", "-hf", "HuggingFaceTB/SmolVLM-256M-Instruct", *question, folder=tmp_path)
    assert "fastapi" not in installed
    if source == "wheel":
        assert {"qvl/server/page/chat.js", "qvl/ocr/orientation.npz"} < {*zipfile.ZipFile(requirement).namelist()}
        run(programs / "python", "-m", "pip", "install", "pytest", "pytest-xdist", folder=tmp_path)
        run(
            programs / "python",
            "-m",
            "pytest",
            "-q",
            "-n0",
            "-p",
            "no:cacheprovider",
            "tests/text/test_tokenizer.py",
            folder=ROOT,
        )
