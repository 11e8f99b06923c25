"""These also run on `tokenizers` 1.0: see tests/peers/test_install.py."""

import io

import numpy as np
import pytest
import sentencepiece

import qvl
from qvl.convert.checkpoint import Checkpoint
from qvl.convert.plan import GgufPlan
from qvl.convert.vocabulary import vocabulary_metadata
from qvl.convert.writer import write_header
from qvl.files.gguf import GgufFile
from qvl.text.stream import TextStream
from qvl.text.tokenizer import Tokenizer
from tests.support.checkpoints import IDS, write_qwen
from tests.support.files import ROOT, public_file
from tests.support.reference import Reference
from tools.random_weights import vocabulary_keys, write_random


def random_texts(count):
    rng, alphabet = np.random.default_rng(0), [*"aehistT' .,\n\t019éß中🦙", " the", "  ", "'s"]
    return ["".join(rng.choice(alphabet, 20)) for _ in range(count)]


@pytest.fixture(params=[0, 10**9], ids=["whole vocabulary", "part of it"])
def either_way(request, monkeypatch):
    monkeypatch.setattr("qvl.text.bpe.PARTIAL_BYTES", request.param)


@pytest.mark.parametrize(
    ("vocabulary", "vectors"), [("qwen2-vocab", "ggml-vocab-qwen2"), ("ggml-vocab-llama-spm",) * 2]
)
def test_llama_cpp_vectors(either_way, vocabulary, vectors):
    tokenizer = Tokenizer(GgufFile(public_file(f"{vocabulary}.gguf")))
    texts = public_file(f"{vectors}.gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    lines = public_file(f"{vectors}.gguf.out").read_text().splitlines()
    assert len(texts) == len(lines) == 46
    for text, line in zip(texts, lines, strict=True):
        tokens = tokenizer.encode(text)
        assert tokens == [int(token) for token in line.split()], text
        assert b"".join(map(tokenizer.piece, tokens)).decode() in (text, " " + text)


def test_bpe_equals_the_checkpoints_own(either_way, qwen2, model):
    theirs = Reference(qwen2.folder).tokenizer
    for text in random_texts(200):
        assert model.tokenize(text) == list(theirs.encode(text).ids)


def test_text_is_normalized_to_nfc(either_way, model):
    assert model.tokenize("Cafe\u0301") == model.tokenize("Caf\xe9") == [IDS[each] for each in ("C", "a", "f", "Ã©")]


def test_control_text_stays_text_and_added_words_do_not(model):
    assert model.tokenize("<|im_end|>") == [IDS[each] for each in "<|im_end|>"]
    assert model.tokenize("a<tool_call>") == [IDS["a"], IDS["<tool_call>"]]


def test_a_lone_surrogate_is_refused(model):
    with pytest.raises(qvl.QvlError, match="not valid Unicode"):
        model.tokenize("caf\udce9")


def test_spm_equals_the_checkpoints_own(tmp_path):
    folder, trained = write_qwen(tmp_path / "spm"), io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter((ROOT / "qvl" / "files" / "gguf.py").read_text().splitlines()),
        model_writer=trained,
        model_type="bpe",
        vocab_size=500,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer.model").write_bytes(trained.getvalue())
    metadata = vocabulary_metadata(Checkpoint(folder, "spm"), 512, "llama")
    write_header(tmp_path / "spm.gguf", GgufPlan("llama", metadata))
    ours, theirs = (
        Tokenizer(GgufFile(tmp_path / "spm.gguf")),
        sentencepiece.SentencePieceProcessor(model_proto=trained.getvalue()),
    )
    for text in random_texts(200):
        assert ours.encode(text) == theirs.encode(text)
        assert b"".join(map(ours.piece, ours.encode(text))).decode() == " " + text


def streamed(data, stops=()):
    stream = TextStream(stops)
    return [*filter(None, [*(stream.add(bytes([byte])) for byte in data), stream.add(b"", last=True)])]


def test_streams_never_split_a_character():
    assert streamed("é🦙a".encode()) == ["é", "🦙", "a"]
    assert streamed(b"a\xf0\x9f") == ["a", "\ufffd"]


def test_streams_hold_back_only_what_may_be_a_stop_string():
    assert streamed(b"aENxENDb", ["END"]) == ["a", "ENx"]
    assert streamed(b"aEN", ["END"]) == ["a", "EN"]
    assert "".join(streamed(b"aaab", ["aab", "zz"])) == "a"


def test_the_benchmark_s_made_up_vocabulary(tmp_path):
    write_random(path := tmp_path / "vocabulary.gguf", "qwen2", vocabulary_keys(151936, None), {})
    tokenizer = Tokenizer(GgufFile(path))
    assert len(set(tokenizer.tokens)) == 151936 and tokenizer.tokens[151645] == "<|im_end|>"
    tokens = tokenizer.encode("Describe")
    assert len(tokens) < len("Describe") and "".join(tokenizer.tokens[each] for each in tokens) == "Describe"
