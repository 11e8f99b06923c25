"""Embeddings and reranking against the NumPy reference, with the makers' prompts written out."""

import base64

import numpy as np
import pytest

import qvl
from qvl.engine import packing
from qvl.inputs.items import parts_of
from qvl.models.decoder import Decoder
from qvl.retrieval import Reranker, retrieve
from tests.support.checkpoints import IDS, picture
from tests.support.files import rewritten
from tests.support.reference import Reference, sigmoid
from tests.support.serving import openai_client, server_in_thread, until

PICTURE = picture(140, 84)
SEEN = "<|vision_start|><|image_pad|><|vision_end|>"
JUDGE = (
    "Judge whether the Document meets the requirements based on the Query and the Instruct provided. Note that the "
    'answer can only be "yes" or "no".'
)


def last_state(files, system, user, end=""):
    reference = Reference(files.folder)
    text = f"<|im_start|>system\n{system}<|im_end|>\n<|im_start|>user\n{user}<|im_end|>\n<|im_start|>assistant\n{end}"
    return reference.final_states(reference.tokenizer.encode(text).ids, [PICTURE])[-1]


def unit(vector):
    return pytest.approx(vector / np.linalg.norm(vector), abs=1e-5)


def test_embeddings(model, qwen2):
    got = model.embed(["a cat", PICTURE, {"text": "a cat", "image": PICTURE}, ""] * 5)
    for vector, user in zip(got[-4:], ["a cat", SEEN, SEEN + "a cat", "NULL"], strict=True):
        assert vector == unit(last_state(qwen2, "Represent the user's input.", user))
    assert model.embed("a cat", instruction="Find it", dimensions=32) == unit(
        last_state(qwen2, "Find it.", "a cat")[:32]
    )


@pytest.mark.parametrize("kind", ["qwen3_vl", "qwen3_5"])
def test_packed_texts_get_the_vectors_that_they_have_alone(generated, png, monkeypatch, kind):
    model = qvl.load(generated(kind).model, generated(kind).mmproj, precision="exact")
    items = [*(f"Text {'x' * number}" for number in range(18)), png, "A", "b" * 1000, "c", "d"]
    alone, sizes, forward = [*map(model.embed, items)], [], Decoder.forward
    monkeypatch.setattr(Decoder, "forward", lambda *given: sizes.append(len(given[1])) or forward(*given))
    np.testing.assert_array_equal(model.embed(items), alone)
    assert max(sizes) > 10
    sizes.clear()
    monkeypatch.setattr(packing, "MAX_PACK_BYTES", 3 * model._engine.info.sequence_bytes)
    np.testing.assert_array_equal(model.embed(items), alone)
    assert max(sizes) == 3


def test_the_end_token_that_a_file_asks_for(qwen2, tmp_path):
    keys = {"tokenizer.ggml.add_eos_token": True, "tokenizer.ggml.eos_token_id": IDS["<|endoftext|>"]}
    model = qvl.load(rewritten(qwen2.model, tmp_path / "m.gguf", keys), precision="exact")
    assert model.embed("a") == unit(last_state(qwen2, "Represent the user's input.", "a", "<|endoftext|>"))


@pytest.fixture
def reranker(qwen2, tmp_path):
    """A file as llama.cpp's converter writes a reranker's, and its two rows."""
    rows = []

    def edit(tensors):
        rows.extend(tensors.pop("output.weight")[[5, 9]])
        tensors["cls.output.weight"] = np.array(rows)

    keys = {"qwen2vl.pooling_type": 4, "qwen2vl.classifier.output_labels": ["yes", "no"]}
    return qvl.load(rewritten(qwen2.model, tmp_path / "m.gguf", keys, edit), qwen2.mmproj, precision="exact"), rows


def test_reranking(reranker, qwen2):
    model, (yes, no) = reranker
    states = [last_state(qwen2, JUDGE, f"<Instruct>: Go<Query>:cats\n<Document>:{each}") for each in ("a dog", SEEN)]
    want = [sigmoid(each @ (yes - no)) for each in states]
    assert model.rerank("cats", ["a dog", PICTURE], instruction="Go") == pytest.approx(want, abs=1e-5)
    with pytest.raises(qvl.QvlError, match="is a reranker"):
        model.generate("Hi")


def test_a_path_as_a_string_is_not_embedded_as_text(model, png):
    with pytest.raises(qvl.QvlError, match="give a Path"):
        model.embed([str(png)])


def test_the_routes_give_what_the_library_does(reranker, png):
    model, _ = reranker
    image = base64.b64encode(png.read_bytes()).decode()
    with server_in_thread(model, embeds=True) as server:
        client = openai_client(server)
        answer = client.embeddings.create(model="m", input=["a", {"image": image}])
        assert np.array([each.embedding for each in answer.data]) == pytest.approx(model.embed(["a", png]))
        body = {"query": "q", "documents": ["a", {"image": image}, "b"], "top_n": 2}
        results = client.post("/rerank", body=body, cast_to=object)["results"]
    best = sorted(enumerate(model.rerank("q", ["a", png, "b"])), key=lambda each: -each[1])[:2]
    assert [(each["index"], each["relevance_score"]) for each in results] == best


def test_a_long_list_reaches_the_scheduler_a_few_at_a_time(model, monkeypatch):
    engine, queued = model._engine, []
    submit = engine.submit
    monkeypatch.setattr(
        engine, "submit", lambda *given: queued.append(sum(engine._scheduler.counts())) or submit(*given)
    )
    with server_in_thread(model, embeds=True) as server:
        vectors = server.ask("/api/embed", {"input": [*map(str, range(100))]})[1]["embeddings"]
    assert max(queued) <= 2 * engine.info.parallel and vectors[-1] == model.embed("99").tolist()


def test_another_pooling_is_refused_only_for_embeddings(qwen2, tmp_path):
    model = qvl.load(rewritten(qwen2.model, tmp_path / "m.gguf", {"qwen2vl.pooling_type": 1}))
    assert model.generate("Hi", max_tokens=1, ignore_eos=True).tokens
    with pytest.raises(qvl.QvlError, match="the mean of all tokens"):
        model.embed("a")


def test_no_part_of_a_request_is_dropped_in_silence(model, png):
    image = base64.b64encode(png.read_bytes()).decode()
    small = {"type": "image_url", "image_url": f"data:;base64,{image}", "max_pixels": 4000}
    with server_in_thread(model, embeds=True) as server:
        for body in ({"input": [{"content": "x", "image": image}]}, {"input": "x", "images": [image]}):
            assert server.ask("/api/embed", body)[0] == 400
        answer = server.ask("/v1/embeddings", {"input": [{"content": [small]}], "instruct": "?"})[1]
        whole = server.ask("/v1/embeddings", {"input": {"image": image}})[1]
        assert "instruct" in answer["warnings"][0] and answer["usage"]["total_tokens"] < whole["usage"]["total_tokens"]
        assert server.ask("/v1/embeddings", {"input": "x", "normalize": False})[1]["error"]["param"] == "normalize"
        assert server.ask("/embedding", {"content": "x"})[1] == [{"index": 0, "embedding": [model.embed("x").tolist()]}]
    for item in (None, [None], {"image": [None]}):
        with pytest.raises(qvl.QvlError):
            model.embed(item)


def test_a_data_url_and_vllms_messages_are_the_picture(reranker, png):
    model, _ = reranker
    url = "data:image/png;base64," + base64.b64encode(png.read_bytes()).decode()
    parts = [{"type": "text", "text": "a cat"}, {"type": "image_url", "image_url": {"url": url}}]
    messages = [{"role": "system", "content": "Find it"}, {"role": "user", "content": parts}, {"role": "assistant"}]
    with server_in_thread(model, embeds=True) as server:

        def vector(**body):
            return server.ask("/v1/embeddings", body)[1]["data"][0]["embedding"]

        assert vector(input=url) == model.embed(url).tolist() == model.embed(png).tolist()
        assert vector(input="data: 3 rows") == model.embed("data: 3 rows").tolist()
        assert vector(messages=messages) == model.embed({"text": "a cat", "image": png}, instruction="Find it").tolist()
        assert server.ask("/v1/embeddings", {"messages": [messages[1]] * 2})[1]["error"]["param"] == "messages"
        [result] = server.ask("/v1/rerank", {"query": url, "documents": [url]})[1]["results"]
    assert [result["relevance_score"]] == model.rerank(png, [png])


@pytest.mark.parametrize("kind", ["qwen3_vl", "qwen3_5"])
@pytest.mark.parametrize("cache_ram", [2048, 0])
def test_a_query_is_prefilled_once(generated, png, monkeypatch, kind, cache_ram):
    model = qvl.load(generated(kind).model, generated(kind).mmproj, precision="exact", cache_ram=cache_ram)
    engine, query = model._engine, {"text": "Which cat? " * 30, "image": png}
    monkeypatch.setattr(
        engine.runner.decoder, "classifier", np.random.default_rng(0).normal(0, 0.1, (2, engine.runner.decoder.width))
    )
    documents = [*(f"No. {number}" for number in range(40)), png, "", "(a)", " b"]
    reranker = Reranker(engine, parts_of(query))
    unshared = [reranker.request(parts_of(each)) for each in documents]
    want = [reranker.value(engine.logits(each)[0]) for each in unshared]
    before = engine.stats().prefilled_tokens
    done = retrieve(engine, reranker, [*map(parts_of, documents)])
    assert done.values == want and done.tokens == sum(len(each.prompt) for each in unshared)
    times = len(documents) - (done.tokens - engine.stats().prefilled_tokens + before) / len(reranker._prefix())
    assert len(reranker._prefix()) > 300 and times == (1 if cache_ram else 5)


def test_a_client_that_leaves_ends_its_list(model):
    with server_in_thread(model, embeds=True) as server:
        with server.open("/v1/embeddings", {"input": ["word " * 1000] * 2000}):
            until(lambda: model._engine.stats().prefilled_tokens)
        until(lambda: not any(model._engine._scheduler.counts()))
    assert model._engine.stats().prefilled_tokens < 1000 * 1000
