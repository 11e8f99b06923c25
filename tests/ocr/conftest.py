from pathlib import Path

import pytest

from tests.support.scans import ANSWER, script_pages


@pytest.fixture
def asked(monkeypatch):
    return script_pages(monkeypatch, ANSWER)


@pytest.fixture
def ocr(command, qwen3, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("scans/2025").mkdir(parents=True)
    flags = [*qwen3.flags, "--image-max-tokens", 20]
    return lambda *more, inputs=("scans",): command("ocr", *inputs, "-o", "out", *flags, *more)
