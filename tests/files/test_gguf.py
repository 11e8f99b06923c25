import gguf
import numpy as np
import pytest

import qvl
from qvl.files.gguf import GgufFile
from qvl.files.plain import replacing
from qvl.files.text import decode_text
from tests.support.checkpoints import converted
from tests.support.files import rewritten


def test_the_reader_equals_the_gguf_package(qwen25):
    files = converted(qwen25.folder, "q8_0")
    for path in (files.model, files.mmproj):
        ours, theirs = GgufFile(path), gguf.GGUFReader(path)
        metadata = {
            key: value.tolist() if isinstance(value, np.ndarray) else value for key, value in ours.metadata.items()
        }
        assert metadata == {
            name: field.contents() for name, field in theirs.fields.items() if not name.startswith("GGUF.")
        }
        assert ours.tensor_names == [tensor.name for tensor in theirs.tensors]
        for tensor in theirs.tensors:
            shape, type_name, data = ours.tensor(tensor.name)
            assert (shape[::-1], type_name, data.tobytes()) == (
                tuple(tensor.shape),
                tensor.tensor_type.name,
                tensor.data.tobytes(),
            )


def test_version_2_and_split_files(qwen25, tmp_path):
    data = qwen25.model.read_bytes()
    (tmp_path / "v2.gguf").write_bytes(data[:4] + b"\2" + data[5:])
    rewritten(qwen25.model, tmp_path / "m.gguf", split_max_tensors=15, small_first_shard=True)
    want = qvl.load(qwen25.model).logits("Hi")
    for name in ("v2.gguf", "m-00001-of-00004.gguf"):
        np.testing.assert_array_equal(qvl.load(tmp_path / name).logits("Hi"), want)


def test_weights_stay_mapped(qwen25):
    blocks = qvl.load(qwen25.model)._engine.runner.decoder.blocks[0].feed_forward.up.blocks
    assert not blocks.flags.owndata and not blocks.flags.writeable


def test_a_file_cut_anywhere_is_refused(qwen25, tmp_path):
    data = qwen25.model.read_bytes()
    for size in [*range(0, 60), *range(60, 9000, 97), len(data) - 1]:
        (tmp_path / f"cut{size}.gguf").write_bytes(data[:size])
        with pytest.raises(qvl.QvlError, match=f"cut{size}"):
            qvl.load(tmp_path / f"cut{size}.gguf")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_text_as_editors_save_it(encoding, newline):
    assert decode_text(f"Décris{newline}中".encode(encoding), "file") == "Décris\n中"


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        *((f"file\n{name}.png\n", "cp1252") for name in ("café", "año", "Größe", "O\u2019Brien €5")),
        ("Vad är fakturans totalbelopp, och när förfaller den?", "cp1252"),
        ("Какова общая сумма счёта? Ответь кратко.", "cp1251"),
        ("Jaka jest łączna kwota faktury? Proszę podać walutę.", "cp1250"),
        ("Ποιο είναι το συνολικό ποσό του τιμολογίου;", "cp1253"),
        ("请问总金额是多少", "gbk"),
        ("この画像を説明してください。", "cp932"),
        ("a,b\n" * 400_000 + "café", "cp1252"),
    ],
    ids=range(11),
)
def test_a_code_page_is_detected_and_named(text, encoding, caplog):
    assert decode_text(text.encode(encoding), "file") == text and "file is read as" in caplog.text


@pytest.mark.parametrize("text", ["id,price\n1,£5\n2,£12.50\n", "a naïve guess", "½ cup", "5 µg/m³"])
def test_a_code_page_that_cannot_be_told_is_refused(text):
    with pytest.raises(qvl.QvlError, match="cannot be told; save it as UTF-8"):
        decode_text(text.encode("cp1252"), "file")


@pytest.mark.parametrize(
    "text",
    [
        "",
        "id,file\n1,a.png\n",
        "é",
        "\x1b[31m错误\x1b[0m",
        "\x1b[31mred",
        "~{abcd~}",
        "%PDF-1.4 means?",
        "a +ZeVnLIqe- b",
        "# coding: gbk\né",
    ],
)
def test_utf_8_is_never_taken_for_something_else(text, caplog):
    assert decode_text(text.encode(), "file") == text and not caplog.text


def test_a_picture_is_no_text(png):
    with pytest.raises(qvl.QvlError, match="not text"):
        decode_text(png.read_bytes(), "file")


def test_a_failed_write_leaves_the_old_file(tmp_path):
    (tmp_path / "file").write_text("old")
    with pytest.raises(KeyboardInterrupt), replacing(tmp_path / "file") as temporary:
        temporary.write_text("half")
        raise KeyboardInterrupt
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("file", "old")]
