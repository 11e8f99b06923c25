"""The keys of vLLM, llama-server, Ollama and OpenAI: each is honoured, or named in a warning."""

import base64
import io
import re
from urllib.parse import quote

import pytest

import qvl
from tests.server.test_routes import LETTERS, TOOLS
from tests.support.checkpoints import IDS, picture
from tests.support.media import frames_of, pdf_of, video_of
from tests.support.serving import openai_client, server_in_thread
from tools.client import CHAT, data_url, user

HI = {"messages": [user("Hi")]} | LETTERS
PHOTO = picture(84, 56)


@pytest.fixture(scope="module")
def model(qwen2):
    return qvl.load(qwen2.model, qwen2.mmproj, precision="exact")


@pytest.fixture(scope="module")
def server(model):
    with server_in_thread(model) as client:
        yield client


@pytest.fixture
def ask(server):
    """Gives the text, the log-probabilities and the prompt's length, of a request that must get no warning."""

    def ask(*parts, **keys):
        status, answer = server.ask(
            CHAT, HI | {"logprobs": True} | ({"messages": [user(*parts)]} if parts else {}) | keys
        )
        assert status == 200 and "warnings" not in answer, answer
        [choice] = answer["choices"]
        return choice["message"]["content"], choice["logprobs"], answer["usage"]["prompt_tokens"]

    return ask


def base64_of(image, kind="PNG"):
    image.save(file := io.BytesIO(), kind)
    return base64.b64encode(file.getvalue()).decode()


def part(kind, url, **more):
    return {"type": kind, kind: {"url": url} | more}


CLIP = "data:video/mp4;base64," + base64.b64encode(video_of(frames_of(16, (56, 56)), 2)).decode()
BEGUN = [user("Hi"), {"role": "assistant", "content": "It"}]
CURRENCY = {"type": "string", "enum": ["EUR", "USD"]}


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"n_predict": 3, "max_tokens": None}, {"max_tokens": 3}),
        ({"structured_outputs": {"choice": ["paid", "unpaid"]}}, {"choices": ["paid", "unpaid"]}),
        ({"structured_outputs": {"regex": "[x-z]{3}"}}, {"regex": "[x-z]{3}"}),
        ({"structured_outputs": {"json": CURRENCY}}, {"json_schema": CURRENCY}),
        ({"structured_outputs": {"json_object": True}}, {"response_format": {"type": "json_object"}}),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"name": "x"}}},
            {"json_schema": {"type": "object"}},
        ),
        ({"response_format": {"type": "json_schema", "json_schema": CURRENCY}}, {"json_schema": CURRENCY}),
        ({"response_format": {"json_schema": {"name": "x"}, "schema": CURRENCY}}, {"json_schema": CURRENCY}),
        ({"response_format": {"schema": CURRENCY}}, {"json_schema": CURRENCY}),
        ({"messages": BEGUN, "continue_final_message": False}, {"messages": BEGUN, "add_generation_prompt": True}),
        ({"messages": BEGUN, "continue_final_message": True, "add_generation_prompt": False}, {"messages": BEGUN}),
        (
            {"messages": [{"role": "user", "content": "Hi", "images": [base64_of(PHOTO)]}]},
            {"messages": [user(PHOTO, "Hi")]},
        ),
    ],
    ids=range(12),
)
def test_another_spelling_gives_the_same_answer(ask, theirs, ours):
    assert ask(**theirs) == ask(**ours) != ask()


def test_the_library_takes_a_messages_images_too(model, png):
    for given, image in ((base64_of(PHOTO), PHOTO), (base64_of(PHOTO, "JPEG"), None), (str(png), png)):
        got = model.logits([{"role": "user", "content": "Hi", "images": [given]}])
        assert (got == model.logits("Hi", [image or base64.b64decode(given)])).all()


def test_base64_as_clients_spell_it(ask):
    plain = base64_of(PHOTO, "JPEG")
    assert {"+", "/"} <= set(plain)
    spellings = [
        plain.replace("+", "-").replace("/", "_").rstrip("="),
        quote(plain, safe=""),
        re.sub("(.{76})", r"\1\r\n", plain),
    ]
    want = ask(part("image_url", f"data:image/jpeg;base64,{plain}"))
    assert [ask(part("image_url", f"data:image/jpeg;base64,{each}")) for each in spellings] == [want] * 3


def test_a_video_as_jpeg_frames(ask, model):
    frames = [base64_of(each, "JPEG") for each in frames_of(6, (56, 56))]
    video = {"type": "video", "video": [*map(base64.b64decode, frames)]}
    want = model.generate("", [video], logprobs=True, **LETTERS)
    url = "data:video/jpeg;base64," + ",".join(frames)
    assert [each["logprob"] for each in ask(part("video_url", url))[1]["content"]] == [
        each.logprob for each in want.logprobs
    ]
    assert model.generate("", [url], logprobs=True, **LETTERS).logprobs == want.logprobs


def test_options_for_all_media(ask, server):
    video = part("video_url", CLIP)
    slow, fast = (part("video_url", CLIP, fps=fps) for fps in (0.5, 1))
    assert (
        ask(video, PHOTO, video, mm_processor_kwargs={"fps": [0.5, 1]})
        == ask(slow, PHOTO, fast)
        != ask(fast, PHOTO, slow)
    )
    assert (
        ask(video, mm_processor_kwargs={"fps": [1]}) == ask(video, media_io_kwargs={"video": {"fps": 1}}) == ask(fast)
    )
    body = HI | {"messages": [user(video)], "mm_processor_kwargs": {"fps": [1, 2]}}
    assert "2 rates for 1 videos" in server.ask(CHAT, body)[1]["error"]["message"]
    large = picture(280, 280)
    assert ask(large, mm_processor_kwargs={"size": {"longest_edge": 9 * 784}}) == ask(large, image_max_tokens=9)
    pdf = "data:;base64," + base64.b64encode(pdf_of([large, PHOTO])).decode()
    assert ask(part("image_url", pdf), mm_processor_kwargs={"pages": 2}) == ask(PHOTO)


def test_special_tokens_and_stop_tokens(ask):
    forced = {"logit_bias": {IDS["<|vision_end|>"]: 100}, "max_tokens": 2}
    assert (ask(**forced)[0], ask(**forced, skip_special_tokens=False)[0]) == ("", "<|vision_end|>" * 2)
    assert ask(logit_bias={IDS["<|im_end|>"]: 100}, skip_special_tokens=False)[0] == ""
    text = ask()[0]
    assert ask(stop_token_ids=[IDS[text[-1]]])[0] == text.partition(text[-1])[0] != text


def test_allowed_tools(server):
    def calls(mode, *names):
        allowed = {"mode": mode, "tools": [{"type": "function", "function": {"name": name}} for name in names]}
        choice = {"type": "allowed_tools", "allowed_tools": allowed}
        ending = {"logit_bias": {IDS['"']: 20, IDS["}"]: 30, IDS["<|im_end|>"]: 50}, "max_tokens": 200}
        answer = client.chat.completions.create(model="", **HI | ending, tools=TOOLS, tool_choice=choice)
        return [call.function.name for call in answer.choices[0].message.tool_calls or ()]

    with openai_client(server) as client:
        assert (calls("required", "move"), calls("required", "note"), calls("auto", "note")) == (["move"], ["note"], [])
        with pytest.raises(Exception, match="not in tools"):
            calls("auto", "other")


def test_usage_is_null_until_the_last_chunk(server):
    *chunks, last = server.chunks(HI | {"stream_options": {"include_usage": True}})
    assert [each["usage"] for each in chunks] == [None] * len(chunks) and last["usage"]["completion_tokens"] == 12
    assert not any("usage" in each for each in server.chunks(HI))


@pytest.mark.parametrize(
    ("keys", "name"),
    [
        ({"mirostat": 2}, "mirostat"),
        ({"min_tokens": 5}, "min_tokens"),
        ({"bad_words": ["a"]}, "bad_words"),
        ({"web_search_options": {}}, "web_search_options"),
        ({"temprature": 1}, "temprature"),
        ({"n_predict": "many"}, "n_predict"),
        ({"stop_token_ids": 5}, "stop_token_ids"),
        ({"n_cmpl": 0}, "n_cmpl"),
        ({"structured_outputs": {"choice": [1, 2]}}, "structured_outputs.choice"),
        ({"n_predict": 40}, "n_predict"),
        ({"repeat_penalty": 1, "repetition_penalty": 2}, "repetition_penalty"),
        ({"structured_outputs": {"grammar": "root ::= x"}}, "structured_outputs.grammar"),
        ({"mm_processor_kwargs": {"num_frames": 4}}, "mm_processor_kwargs.num_frames"),
        ({"response_format": {"type": "text", "schema": {"type": "string"}}}, "response_format.schema"),
        ({"add_generation_prompt": False}, "add_generation_prompt"),
        ({"chat_template_kwargs": {"tools": [1]}}, "chat_template_kwargs.tools"),
        ({"chat_template_kwargs": {"unheard_of": 1}}, "unheard_of"),
        ({"messages": [user("Hi") | {"videos": ["a"]}]}, "messages.videos"),
        ({"messages": [user({"type": "text", "text": "Hi", "image_url": data_url(PHOTO)})]}, "content.image_url"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_key_without_effect_is_named(server, ask, keys, name):
    _, answer = server.ask(CHAT, HI | keys)
    [warning] = answer["warnings"]
    assert name in warning and answer["choices"][0]["message"]["content"] == ask()[0]
    assert [*server.chunks(HI | keys)][-1]["warnings"] == [warning]


def test_a_key_is_logged_once_and_warnings_are_few(server, caplog):
    answers = [server.ask("/v1/completions", {"prompt": "a", "max_tokens": 1, "only_here": 1})[1] for _ in range(2)]
    assert all("only_here" in each["warnings"][0] for each in answers) and caplog.text.count("only_here") == 1
    warnings = server.ask(CHAT, HI | {f"{number}{'k' * 999}": 1 for number in range(100)})[1]["warnings"]
    assert len(warnings) == 33 and max(map(len, warnings)) < 200


def test_defaults_and_bookkeeping_get_no_warning(ask):
    keys = {"user": "u", "store": True, "metadata": {"a": "b"}, "cache_prompt": True, "mirostat": 0, "mirostat_tau": 5}
    assert (
        ask(**keys, typical_p=1.0, bad_words=[], modalities=["text"], repeat_penalty=1, repetition_penalty=1) == ask()
    )


def test_a_cameras_frames_and_a_mediums_warning(server, ask):
    assert ask(*frames_of(40, (56, 56)))[2] > 40 * 4
    pdf = "data:;base64," + base64.b64encode(pdf_of([PHOTO])).decode()
    _, answer = server.ask(CHAT, HI | {"messages": [user(part("image_url", pdf, pages="1,3"))]})
    assert answer["warnings"] == ["picture 1 ends at page 1, so page 3 is left out"]
