from pydoc_data.topics import topics

import pytest

from tests.support.checkpoints import picture


@pytest.fixture(autouse=True)
def short_answers(monkeypatch):
    monkeypatch.setattr("qvl.calibration.samples.ANSWER_TOKENS", 24)


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text(topics["assignment"][:2400], "utf-8")
    return tmp_path / "text.txt"


@pytest.fixture
def pages(tmp_path):
    (tmp_path / "pages").mkdir()
    for seed in range(3):
        picture(256, 192, seed).save(tmp_path / "pages" / f"{seed}.png")
    return tmp_path / "pages"
