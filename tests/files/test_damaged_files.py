"""A damaged or hostile file gets a refusal that names it and the fault."""

import multiprocessing
import os
import struct

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import qvl
from qvl.files.gguf import GgufFile
from qvl.files.header import parse_header
from qvl.text import sandbox
from tests.support.damage import specimens, try_damaged
from tests.support.files import rewritten

SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=300)


def refusal(path, **options):
    with pytest.raises(qvl.QvlError, match=path.name) as caught:
        qvl.load(path, **options).render("Hi")
    message = str(caught.value)
    del caught  # its traceback keeps the file mapped, and Windows lets no one write to a mapped file
    return message


@pytest.fixture
def written(tmp_path):
    def write(data, size=None):
        (tmp_path / "m.gguf").write_bytes(data)
        os.truncate(tmp_path / "m.gguf", size or len(data))
        return tmp_path / "m.gguf"

    return write


def test_downloads_that_went_wrong(qwen2, written):
    whole = qwen2.model.read_bytes()
    assert f"should have {len(whole):,} bytes and has 5,000,000" in refusal(written(whole[:5_000_000]))
    assert "has not finished" in refusal(written(whole[:5_000_000], len(whole)))
    assert "empty" in refusal(written(b""))
    assert "zeros" in refusal(written(b"", 1000))
    assert "web page" in refusal(written(b"\xef\xbb\xbf\n<!DOCTYPE html>"))
    assert "LFS" in refusal(written(b"version https://git-lfs.github.com/spec/v1\n"))


@pytest.mark.parametrize(
    "header",
    [
        struct.pack("<QQ", 2**63, 0),
        struct.pack("<QQ", 10**7, 0),
        struct.pack("<QQ", 0, 10**7),
        struct.pack("<QQQ", 0, 1, 10**9),
        struct.pack("<QQQIIQ", 0, 1, 0, 9, 8, 10**8),
        struct.pack("<QQQIIQ", 0, 1, 0, 9, 0, 10**9),
    ],
    ids=["tensors", "many tensors", "keys", "a long name", "strings", "numbers"],
)
def test_absurd_counts_even_in_a_file_large_enough_for_them(written, header):
    assert "header" in refusal(written(b"GGUF\3\0\0\0" + header, 1 << 30))


@pytest.mark.parametrize("shift", [2**62, -32, 1, 32])
def test_absurd_offsets(qwen2, written, shift):
    entry, offset = (
        b"blk.1.ffn_up.weight" + struct.pack("<IQQI", 2, 512, 768, 0),
        GgufFile(qwen2.model).entries["blk.1.ffn_up.weight"].offset,
    )
    data = qwen2.model.read_bytes().replace(*(entry + struct.pack("<Q", offset + each) for each in (0, shift)))
    assert "offset" in refusal(written(data))


def test_a_shape_that_contradicts_the_metadata(qwen2, tmp_path):
    assert "768 rows" in refusal(rewritten(qwen2.model, tmp_path / "m.gguf", {"qwen2vl.feed_forward_length": 1024}))


def test_parts_of_different_splits(qwen2, qwen25, tmp_path):
    for name, files, count in (("m", qwen2, 15), ("finer", qwen2, 14), ("other", qwen25, 15)):
        rewritten(files.model, tmp_path / f"{name}.gguf", split_max_tensors=count)
    for name in ("finer", "other"):
        (tmp_path / f"{name}-00002-of-00003.gguf").replace(tmp_path / "m-00002-of-00003.gguf")
        assert "split" in refusal(tmp_path / "m-00001-of-00003.gguf").replace(str(tmp_path), "")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("template", "fact"),
    [
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "stopped"),
        ("{{ 9 ** (9 ** 9) }}", "stopped"),
        ("{{ messages[0].role * 10 ** 10 }}", "stopped"),
        ("{% set n = namespace(s='a') %}{% for _ in range(99) %}{% set n.s = n.s ~ n.s %}{% endfor %}", "stopped"),
        ("{{ messages[0].content | center(10 ** 7) }}", "more text"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{{ messages.__class__.__mro__[1].__subclasses__() }}", "unsafe"),
        ("{{ raise_exception('\\x1b[2J' * 9999) }}", "\\x1b[2J"),
        ("{{" + "(" * 9999, "does not compile"),
    ],
    ids=range(9),
)
def test_hostile_templates(qwen2, model, tmp_path, monkeypatch, template, fact):
    usual = model.render("Hi")
    monkeypatch.setattr(sandbox, "MAX_SECONDS", 1)
    message = refusal(rewritten(qwen2.model, tmp_path / "m.gguf", {"tokenizer.chat_template": template}))
    assert fact in message and len(message) < 1000
    assert model.render("Hi") == usual


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_has_its_own_renderer(model):
    def render_many(word):
        assert all(f"{word}{number}<" in model.render(f"{word}{number}") for number in range(100))

    child = multiprocessing.get_context("fork").Process(target=render_many, args=["child"])
    child.start()
    render_many("parent")
    child.join()
    assert child.exitcode == 0


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    made = specimens(tmp_path_factory.mktemp("specimens"))
    for each in made:
        each.use()
    return made


@pytest.mark.slow
@SEEDED
@given(orders=st.binary(min_size=24, max_size=24))
def test_any_damage_is_refused_by_name_or_runs(files, orders):
    message = try_damaged(files, orders)
    assert message is None or ".gguf" in message


@SEEDED
@given(st.integers(0, 3), st.integers(0, 3), st.binary(max_size=200))
def test_any_header_is_refused_or_lies_within_its_file(tensors, keys, rest):
    data = b"GGUF" + struct.pack("<IQQ", 3, tensors, keys) + rest
    try:
        header = parse_header(data, "m.gguf")
    except qvl.QvlError as error:
        assert "m.gguf" in str(error)
    else:
        assert (len(header.tensors), len(header.metadata)) == (tensors, keys)
        assert header.data_start < len(data) + header.alignment
