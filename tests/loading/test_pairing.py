"""A projector that is found beside a model."""

import shutil

import qvl
from tests.support.files import rewritten


def test_a_projector_with_another_models_name_gets_a_warning(qwen2, png, tmp_path, caplog):
    caplog.set_level("WARNING", "qvl")
    model = shutil.copy(qwen2.model, tmp_path / "m.gguf")
    shutil.copy(qwen2.mmproj, tmp_path / "eyes.gguf")
    qvl.load(model).render("Hi", [png])
    assert not caplog.text

    (other := tmp_path / "other").mkdir()
    model = shutil.copy(qwen2.model, other / "m.gguf")
    rewritten(qwen2.mmproj, other / "eyes.gguf", {"general.name": "Some Fine-Tune"})
    qvl.load(model).render("Hi", [png])
    assert "'Some Fine-Tune'" in caplog.text and "eyes.gguf" in caplog.text
