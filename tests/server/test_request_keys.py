"""The keys of vLLM, llama-server, Ollama and OpenAI: each is obeyed, refused, or named in a warning."""

import base64
import io
import re
from urllib.parse import quote

import pytest

import qvl
from qvl.server import preparing
from tests.server.test_routes import LETTERS, TOOLS
from tests.support.checkpoints import IDS, TEMPLATE, picture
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
        ({"temprature": 1}, "temprature"),
        ({"verbosity": "low"}, "verbosity"),
        ({"response_format": {"type": "text", "schema": {"type": "string"}}}, "response_format.schema"),
        ({"chat_template_kwargs": {"unheard_of": 1}}, "unheard_of"),
        ({"messages": [user("Hi") | {"mood": "calm"}]}, "messages.mood"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_key_without_effect_is_named(server, ask, keys, name):
    _, answer = server.ask(CHAT, HI | keys)
    [warning] = answer["warnings"]
    assert name in warning and answer["choices"][0]["message"]["content"] == ask()[0]
    assert [*server.chunks(HI | keys)][-1]["warnings"] == [warning]


@pytest.mark.parametrize(
    ("keys", "name"),
    [
        ({"mirostat": 2}, "mirostat"),
        ({"samplers": ["temperature", "top_k"]}, "samplers"),
        ({"web_search_options": {}}, "web_search_options"),
        ({"chat_template": "{{ 1 }}"}, "chat_template"),
        ({"documents": [{"text": "a"}]}, "documents"),
        ({"system": "Be brief."}, "system"),
        ({"truncate_prompt_tokens": 5}, "truncate_prompt_tokens"),
        ({"n_predict": "many"}, "n_predict"),
        ({"stop_token_ids": 5}, "stop_token_ids"),
        ({"n_cmpl": 0}, "n_cmpl"),
        ({"allowed_token_ids": [10**30]}, "allowed_token_ids"),
        ({"min_tokens": 2, "regex": "a"}, "min_tokens"),
        ({"bad_words": ["a"], "regex": "a|b"}, "bad_words"),
        ({"structured_outputs": {"choice": [1, 2]}}, "choices"),
        ({"structured_outputs": {"structural_tag": "{}"}}, "structured_outputs.structural_tag"),
        ({"repeat_penalty": 1, "repetition_penalty": 2}, "repetition_penalty"),
        ({"mm_processor_kwargs": {"num_frames": 4}}, "mm_processor_kwargs.num_frames"),
        ({"add_generation_prompt": False}, "add_generation_prompt"),
        ({"chat_template_kwargs": {"tools": [1]}}, "chat_template_kwargs.tools"),
        ({"messages": [user("Hi") | {"videos": ["a"]}]}, "messages.0.videos"),
        ({"messages": [user({"type": "text", "text": "Hi", "image_url": data_url(PHOTO)})]}, "content.0.image_url"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_key_that_would_change_the_answer_is_refused(server, keys, name):
    status, answer = server.ask(CHAT, HI | keys)
    assert status == 400 and name in answer["error"]["message"]


@pytest.mark.parametrize("keys", [{"template": "{{ .Prompt }}"}, {"options": {"mirostat": 1}}, {"tools": TOOLS}])
def test_ollamas_keys_are_refused_too(server, keys):
    status, answer = server.ask("/api/generate", {"prompt": "Hi"} | keys)
    assert status == 400 and "cannot follow" in answer["error"]


def test_keys_that_restrict_the_answer(ask):
    text = ask()[0]
    assert set(ask(allowed_token_ids=[IDS["x"], IDS["y"]])[0]) <= {"x", "y"}
    without = ask(bad_words=[text[1:4]])[0]
    assert text[1:4] not in without and without.startswith(text[:3])
    ending = {"logit_bias": LETTERS["logit_bias"] | {IDS["<|im_end|>"]: 100}}
    assert (ask(**ending)[0], ask(**ending, min_tokens=5)[0]) == ("", text[:5])
    assert ask(stop=text[0], min_tokens=12)[0] == text[:11] + text[11] * (text[11] != text[0])
    assert ask(stop=text[3:5], include_stop_str_in_output=True)[0] == text[: text.index(text[3:5]) + 2]
    assert ask(n_predict=40)[0] == text  # the lowest limit holds


@pytest.mark.parametrize(
    ("grammar", "pattern"),
    [
        ('root ::= "yes" | "no"', "yes|no"),
        ('root ::= start "\\u00e9." .\nstart ::= "a" # "', "(?s)a\xe9\\.."),
        ('root ::= word "b."\nword ::= [a-c]{0,3}  # its last letter is in the class too', r"[a-c]{0,3}b\."),
        ('root ::= "(" root ")" | "b" | "c"', r"(\(*)[bc]\)*"),
        ('root ::= "(" root ")" | word "b."\nword ::= [a-c]{0,3}', r"\(*[a-c]{0,3}b\.\)*"),
        ('start: "x" /[0-9]{2}/', r"x\d\d"),
    ],
)
def test_a_grammar(ask, grammar, pattern):
    text = ask(grammar=grammar)[0]
    assert re.fullmatch(pattern, text) and ask(structured_outputs={"grammar": grammar})[0] == text


def test_documents_reach_a_template_that_reads_them(qwen2):
    with server_in_thread(qvl.load(qwen2.model, chat_template="{{ documents }}" + TEMPLATE)) as server:
        assert "Rain" in server.ask("/apply-template", HI | {"documents": [{"text": "Rain"}]})[1]["prompt"]


def test_a_request_may_ask_for_more_than_the_default_limit(server, monkeypatch):
    monkeypatch.setattr(preparing, "DEFAULT_MAX_TOKENS", 3)
    limits = [server.ask(CHAT, HI | {"max_tokens": each})[1]["usage"]["completion_tokens"] for each in (None, -1, 9)]
    assert limits == [3, 3, 9]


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


@pytest.mark.parametrize(
    "keys",
    [
        {"samplers": "edkypmxt", "min_keep": 1, "best_of": 1, "mm_processor_kwargs": {"use_audio_in_video": False}},
        {"samplers": ["dry", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"], "reasoning": False},
        {"messages": [user({"type": "text", "text": "Hi", "image_url": {"url": ""}}) | {"function_call": {}}]},
    ],
)
def test_defaults_that_clients_send_are_taken(server, keys):
    assert server.ask(CHAT, HI | keys)[0] == 200
