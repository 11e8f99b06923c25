"""The three-way check for embeddings and reranking, on our files and on those of llama.cpp's converter.

llama-server has prompts of its own, so it is given the makers' as raw text. Its reranking route takes none.
"""

import functools
import json

import numpy as np
import pytest

import qvl
from tests.support.checkpoints import IDS, converted, picture, write_json
from tests.support.llama_converter import run_converter
from tests.support.published_form import as_published
from tests.support.serving import llama_server
from tests.support.truth import Transformers
from tools.client import data_url

# llama.cpp before its pull request 25781 interpolates the tower's position embeddings without aligning the corners.
# So llama-server gets only the picture that has their table's size, and needs no interpolation.
PICTURE, OBLONG = picture(192, 192), picture(160, 96)
SEEN = "<|vision_start|><|image_pad|><|vision_end|>"
JUDGE = (
    "Judge whether the Document meets the requirements based on the Query and the Instruct provided. Note that the "
    'answer can only be "yes" or "no".'
)


def chat(system, user):
    return f"<|im_start|>system\n{system}<|im_end|>\n<|im_start|>user\n{user}<|im_end|>\n<|im_start|>assistant\n"


@pytest.fixture(scope="module")
def written(generated, tmp_path_factory):
    """A checkpoint with what its published namesake adds, and the files of both converters."""

    @functools.cache
    def files(kind, name):
        folder = as_published(generated(kind).folder, tmp_path_factory.mktemp("retrieval") / name)
        tokenizer = json.loads((folder / "tokenizer.json").read_text("utf-8"))
        if "Embedding" in name:
            end = "<|endoftext|>"
            single = [{"Sequence": {"id": "A", "type_id": 0}}, {"SpecialToken": {"id": end, "type_id": 0}}]
            template = {"type": "TemplateProcessing", "single": single, "pair": single}
            template["special_tokens"] = {end: {"id": end, "ids": [IDS[end]], "tokens": [end]}}
            tokenizer["post_processor"] = {"type": "Sequence", "processors": [template]}
            write_json(
                folder, {"modules.json": [{"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"}]}
            )
            write_json(folder / "1_Pooling", {"config.json": {"pooling_mode_lasttoken": True}})
        else:  # three merges give way to those for "yes" and "no"
            model = tokenizer["model"]
            for old, new in {"a n": "y e", "s t": "ye s", "i n": "n o"}.items():
                model["merges"][model["merges"].index(old)] = new
                model["vocab"][new.replace(" ", "")] = model["vocab"].pop(old.replace(" ", ""))
        write_json(folder, {"tokenizer.json": tokenizer})
        theirs = [folder.parent / "model.gguf", *[folder.parent / "mmproj-model.gguf"] * ("vl" in kind)]
        calls = [[folder, "--outtype", "f32", "--outfile", each, *["--mmproj"] * n] for n, each in enumerate(theirs)]
        run_converter("convert_hf_to_gguf.py", *calls, pre="qwen2")
        ours = converted(folder)
        return Transformers(folder), [ours.model, ours.mmproj][: len(theirs)], theirs

    return files


def outputs(truth, text, shown=PICTURE):
    with truth.torch.no_grad():
        inputs = truth.inputs_of(text, [shown] * text.count(SEEN))
        return truth.model.model(**inputs).last_hidden_state[0, -1].numpy(), truth.model(**inputs).logits[0, -1].numpy()


def check(name, files, run, want, exact, fast):
    for precision, bound in (("exact", exact), ("fast", fast)):
        error = np.linalg.norm(np.subtract(run(qvl.load(*files, precision=precision)), want), axis=-1).max()
        print(f"{name}, {precision}: {error:.1e}")
        assert error < bound


@pytest.mark.parametrize("kind", ["qwen3_vl", "qwen3"])
def test_embeddings(written, kind):
    truth, ours, theirs = written(kind, "Qwen3-VL-Embedding" if "vl" in kind else "Qwen3-Embedding")
    items, prompts = ["a cat"], ["Instruct: Find it\nQuery:a cat"]
    if "vl" in kind:
        items += [PICTURE, {"text": "a cat", "image": PICTURE}]
        prompts = [chat("Find it.", each) for each in ("a cat", SEEN, SEEN + "a cat")]
    assert truth.tokenizer("a")["input_ids"][-1] == IDS["<|endoftext|>"]
    want = [outputs(truth, each)[0] for each in prompts]
    if "vl" in kind:
        items.append(OBLONG)
        want.append(outputs(truth, chat("Find it.", SEEN), OBLONG)[0])
    want /= np.linalg.norm(want, axis=1, keepdims=True)
    for name, files in (("our files", ours), ("llama.cpp's files", theirs)):
        check(name, files, lambda model: model.embed(items, instruction="Find it"), want, 2e-5, 3e-2)

    flags = ["-m", ours[0], "--embeddings", *(["--mmproj", ours[1], "--image-min-tokens", 4] if ours[1:] else [])]
    with llama_server(*flags) as server:
        marker, data = server.ask("/props")[1]["media_marker"], data_url(PICTURE).partition(",")[2]
        for prompt, vector in zip(prompts, want[: len(prompts)], strict=True):
            item = {"prompt_string": prompt.replace(SEEN, marker), "multimodal_data": [data]}
            [got] = server.ask("/v1/embeddings", {"input": item if SEEN in prompt else prompt})[1]["data"]
            print(f"llama-server: {np.linalg.norm(got['embedding'] - vector):.1e}")
            assert np.linalg.norm(got["embedding"] - vector) < 1e-2


def probability_of_yes(truth, text):
    yes, no = outputs(truth, text)[1][truth.tokenizer.convert_tokens_to_ids(["yes", "no"])]
    return 1 / (1 + np.exp(no - yes))


@pytest.mark.parametrize("kind", ["qwen3_vl", "qwen3"])
def test_reranking(written, kind):
    truth, ours, theirs = written(kind, "Qwen3-VL-Reranker" if "vl" in kind else "Qwen3-Reranker")
    texts = ["a dog", "Cats purr."]
    task = "Given a web search query, retrieve relevant passages that answer the query"
    prompts = [chat(JUDGE, f"<Instruct>: {task}\n<Query>: cats\n<Document>: {each}") for each in texts]
    want = as_text = [probability_of_yes(truth, each + "<think>\n\n</think>\n\n") for each in prompts]
    documents = texts
    if "vl" in kind:
        documents = [*texts, PICTURE]
        task = "Given a search query, retrieve relevant candidates that answer the query."
        prompts = [chat(JUDGE, f"<Instruct>: {task}<Query>:cats\n<Document>:{each}") for each in (*texts, SEEN)]
        want = [probability_of_yes(truth, each) for each in prompts]
    for name, files in (("our files", ours), ("llama.cpp's files", theirs)):
        check(name, files, lambda model: model.rerank("cats", documents), want, 2e-5, 3e-2)

    with llama_server("-m", theirs[0], "--rerank") as server:
        results = server.ask("/v1/rerank", {"query": "cats", "documents": texts})[1]["results"]
    assert {each["index"]: each["relevance_score"] for each in results} == pytest.approx(
        dict(enumerate(as_text)), abs=2e-3
    )
