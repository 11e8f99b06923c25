"""Runs the Python examples of the README and the manual, and checks the library's types as a user's mypy would."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pydantic
import pytest
from PIL import Image

import qvl
from tests.support.checkpoints import picture
from tests.support.files import rewritten
from tests.support.media import wav_of
from tests.support.serving import server_in_thread

ROOT = Path(__file__).parents[2]
EXAMPLES = {
    page.name: blocks
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    if page.name != "clients.md"  # its examples need particular answers, and have tests of their own
    and (blocks := re.findall(r"(?ms)^```python\n(.*?)^```", page.read_text("utf-8")))
}


@pytest.fixture
def folder(omni, qwen2, tmp_path, monkeypatch):
    """The working folder, with the files that the examples name."""
    monkeypatch.chdir(tmp_path)
    for name, source in {"model": omni.model, "mmproj": omni.mmproj, "small": omni.model}.items():
        shutil.copy(source, f"{name}.gguf")

    def as_reranker(tensors):
        tensors["cls.output.weight"] = np.array(tensors.pop("output.weight")[[5, 9]])

    for name, edit in {"embedding": None, "reranker": as_reranker}.items():
        Path(name).mkdir()
        rewritten(qwen2.model, tmp_path / name / "model.gguf", {}, *filter(None, [edit]))
        shutil.copy(qwen2.mmproj, f"{name}/mmproj.gguf")
    for name in ("pages", "scans"):
        Path(name).mkdir()
    for seed, name in enumerate(["invoice", "page", "pages/1", "pages/2"]):
        picture(112, 84, seed).save(f"{name}.png")
    picture(112, 84).save("report.pdf", save_all=True, append_images=[picture(84, 84)] * 2)
    shutil.copy(ROOT / "docs/images/invoice.png", "scans")
    Path("clip.mp4").write_bytes(wav_of(np.sin(np.arange(16000) / 9) / 2))


@pytest.mark.parametrize("page", EXAMPLES)
def test_the_examples_run(folder, page, capsys):
    """A page's examples share their names. These are the ones that its prose takes for granted."""
    model = qvl.load("model.gguf", "mmproj.gguf")
    names = {"qvl": qvl, "pydantic": pydantic, "model": model, "text": "Teh total is 12."}
    names |= {"page": "page.png", "pages": ["page.png"] * 2, "picture": Image.open("scans/invoice.png").copy()}
    with server_in_thread(model, max_tokens=200) as server:
        for example in EXAMPLES[page]:
            exec(example.replace("http://127.0.0.1:8080", server.url), names)
            assert bool(capsys.readouterr().out) == ("print(" in example)


TYPED = """
from typing import Any, assert_type
import pydantic, qvl

class Invoice(pydantic.BaseModel):
    total: float

async def use(model: qvl.Model) -> None:
    assert_type(model.generate("?", json_schema=Invoice).parsed, Invoice | Any)
    assert_type((await model.agenerate("?", json_schema=Invoice, timeout=1)).parsed, Invoice | Any)
    assert_type(model.chat().send("?", json_schema=Invoice).parsed, Invoice | Any)
    assert_type(model.stream("?", json_schema=Invoice).result, qvl.Result[Invoice] | None)
    plain: qvl.Result = model.generate("?", json_schema={"type": "object"})
    print(plain.parsed["total"])
    model.generate("?", json_schema=Invoice).parsed.totl  # type: ignore[union-attr]
    model.generate("?", max_token=1)  # type: ignore[call-arg]
"""


def test_mypy_knows_the_class_of_parsed(tmp_path):
    (tmp_path / "user.py").write_text(TYPED)
    command = [sys.executable, "-m", "mypy", tmp_path / "user.py"]  # with the project's settings and its cache
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0, done.stdout
