"""The same requests to llama-server and to qvl, on one model's files, and llama-server's own list of flags."""

import re

import pytest

import qvl
from qvl.cli.llama_flags import SERVER_VARIABLES, _Ignore
from qvl.cli.serve import build_parser
from tests.support.checkpoints import IDS, picture
from tests.support.serving import llama_server, server_in_thread
from tools.client import data_url

MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "What is é?"}]
# Only letters, since the two servers mend broken UTF-8 in different ways.
GREEDY = {"temperature": 0, "n_predict": 12, "logit_bias": [[IDS[letter], 30] for letter in "bcdfgjklm"]}
ENDING = ("content", "stop", "stop_type", "stopping_word", "tokens_predicted", "tokens_evaluated", "truncated", "index")


@pytest.fixture(scope="module")
def servers(qwen2):
    model = qvl.load(qwen2.model, qwen2.mmproj, precision="exact", ctx_size=512)
    flags = "-c", 512, "-np", 1, "-ctk", "f32", "-ctv", "f32", "-fa", "off", "--image-min-tokens", 4
    with llama_server(*qwen2.flags, *flags) as theirs, server_in_thread(model) as ours:
        yield theirs, ours


def answers(servers, route, body=None):
    (status, theirs), (own_status, ours) = (each.ask(route, body) for each in servers)
    assert own_status == status, (theirs, ours)
    return theirs, ours


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("/tokenize", {"content": "the é<|im_end|>中"}),
        ("/tokenize", {"content": "the é<|im_end|>中", "with_pieces": True, "add_special": True}),
        ("/tokenize", {"content": "a<|im_end|>", "parse_special": False}),
        ("/tokenize", {"content": ["the", 7, " is"]}),
        ("/tokenize", {}),
        ("/detokenize", {"tokens": [70, IDS["<|im_end|>"], IDS["Ġthe"]]}),
        ("/detokenize", {}),
        ("/apply-template", {"messages": MESSAGES}),
        ("/apply-template", {"messages": [*MESSAGES, {"role": "assistant", "content": "It is"}]}),
        ("/health", None),
    ],
)
def test_equal_bodies(servers, route, body):
    theirs, ours = answers(servers, route, body)
    assert ours == theirs


@pytest.mark.parametrize(
    "body",
    [
        {"prompt": "<|im_start|>the answer is", "return_tokens": True},
        {"prompt": [70, 71, 72]},
        {"prompt": ["the", 70, " is"]},
        {"prompt": "a", "stop": [*"cfkl"], "n_predict": 60},
        {"prompt": "a", "logit_bias": [[IDS["<|im_end|>"], 100]]},
        {"prompt": "a", "logit_bias": [["b", 40], ["c", 50], ["c", False]]},
        {"prompt": ["a", "b"]},
    ],
)
def test_completions(servers, body):
    for theirs, ours in zip(
        *(each if isinstance(each, list) else [each] for each in answers(servers, "/completion", GREEDY | body)),
        strict=True,
    ):
        keys = (*ENDING, "tokens", "prompt")
        assert {key: ours[key] for key in keys} == {key: theirs[key] for key in keys}
        assert theirs["timings"].keys() <= ours["timings"].keys()


def test_a_completion_with_a_picture_and_probabilities(servers):
    data = data_url(picture(112, 84)).partition(",")[2]
    theirs, ours = (
        each.ask("/completion", GREEDY | {"n_predict": 1, "n_probs": 3, "prompt": prompt})[1]
        for each in servers
        for prompt in [{"prompt_string": f"See {each.ask('/props')[1]['media_marker']}!", "multimodal_data": [data]}]
    )
    assert [ours[key] for key in ENDING] == [theirs[key] for key in ENDING]
    [want], [got] = theirs["completion_probabilities"], ours["completion_probabilities"]
    assert got.keys() == want.keys() and got["logprob"] == pytest.approx(want["logprob"], abs=0.02)
    assert [each["id"] for each in got["top_logprobs"]] == [each["id"] for each in want["top_logprobs"]]


def test_a_streamed_completion(servers):
    theirs, ours = ([*each.chunks(GREEDY | {"prompt": "a"}, "/completion")] for each in servers)
    assert [each["content"] for each in ours] == [each["content"] for each in theirs]
    assert [each["tokens"] for each in ours] == [each["tokens"] for each in theirs]
    assert [ours[-1][key] for key in ENDING] == [theirs[-1][key] for key in ENDING]


def test_openais_routes_without_their_prefix(servers):
    theirs, ours = answers(servers, "/chat/completions", GREEDY | {"messages": MESSAGES})
    assert ours["choices"][0]["message"]["content"] == theirs["choices"][0]["message"]["content"]
    assert ours["usage"]["total_tokens"] == theirs["usage"]["total_tokens"]
    theirs, ours = answers(servers, "/models")
    assert ours["object"] == theirs["object"] and len(ours["data"]) == len(theirs["data"])


def test_props(servers):
    theirs, ours = answers(servers, "/props")
    assert ours.keys() <= theirs.keys() and theirs["modalities"].items() <= ours["modalities"].items()
    assert [ours[key] for key in ("chat_template", "eos_token")] == [theirs["chat_template"], theirs["eos_token"]]
    theirs, ours = theirs["default_generation_settings"], ours["default_generation_settings"]
    assert ours["n_ctx"] == theirs["n_ctx"] and ours["params"].keys() - {"stop"} <= theirs["params"].keys()


@pytest.mark.parametrize("prompt", ["x" * 600, [10**6]])
def test_errors(servers, prompt):
    theirs, ours = answers(servers, "/completion", {"prompt": prompt})
    assert [ours["error"][key] for key in ("code", "type")] == [theirs["error"][key] for key in ("code", "type")]


def test_every_flag_is_honoured_noted_or_refused(llama_tool):
    parser = build_parser()
    entries = [each for each in re.split(r"\n(?=-)", llama_tool("llama-server", "--help")) if re.match(r"--?\w", each)]
    assert len(entries) > 200
    for entry in entries:
        flags = re.match(r"(--?[\w.-]+,\s+)*--?[\w.-]+", entry)[0].replace(",", " ").split()
        assert all(map(parser._action_of, flags)), flags
        variable = re.search(r"env: (LLAMA\w+)", entry)
        if variable and not isinstance(parser._action_of(flags[0]), _Ignore):
            assert variable[1] in SERVER_VARIABLES.values()
