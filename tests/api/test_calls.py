"""Tools, conversations, async, timeouts, closing, budgets and open files."""

import asyncio
import io
import json
import subprocess
import sys
import time
from datetime import date
from pathlib import Path
from typing import Literal

import numpy as np
import pydantic
import pytest

import qvl
from tests.support.checkpoints import IDS, picture
from tests.support.serving import script

GREEDY = {"temperature": 0, "max_tokens": 12, "ignore_eos": True}
ENDLESS = {"ignore_eos": True}


def paint(colour: Literal["red", "blue"], twice: bool) -> str:
    """Paint the wall."""
    return colour * (1 + twice)


def test_a_function_is_called_with_its_own_types(model):
    asked = {"tools": [paint], "tool_choice": "paint", "temperature": 0, "max_tokens": 200}
    result = model.generate("Hi", **asked)
    [call] = result.tool_calls
    assert (call.name, result.text, call.arguments.keys()) == ("paint", "", {"colour", "twice"})
    assert paint(**call.arguments) in ("red", "blue", "redred", "blueblue")
    stream = model.stream("Hi", **asked)
    assert list(stream) == [] and stream.result.tool_calls == [call]


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"tools": paint}, "give a list"),
        ({"tools": [lambda: 1]}, "has no name"),
        ({"tools": [paint, {"name": "paint"}]}, "same name"),
        ({"tools": [paint], "tool_choice": "draw"}, "tool_choice is 'draw'"),
        ({"tools": [paint], "raw": True}, "need the chat template"),
        ({"image_min_tokens": 9, "image_max_tokens": 4}, "is above"),
        ({"tools": [{"name": "f", "args": {}}]}, "has 'args'"),
        ({"timeout": "1"}, "timeout"),
    ],
)
def test_wrong_keywords(model, keywords, message):
    with pytest.raises(qvl.QvlError, match=message):
        model.generate("Hi", **keywords)


def test_a_chat_keeps_its_history_and_pictures(model, png):
    letters = GREEDY | {"logit_bias": {IDS[letter]: 30 for letter in "bcdfgjklm"}}
    data = png.read_bytes()
    chat = model.chat("Be brief.", **letters)
    first = chat.send("What?", png)
    png.unlink()
    with pytest.raises(qvl.QvlError):
        chat.send("And this?", png)
    second = "".join(chat.stream("Why?"))
    history = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "What?", "images": [data]},
        {"role": "assistant", "content": first.text},
        {"role": "user", "content": "Why?"},
    ]
    assert second == model.generate(history, **letters).text == chat.messages[-1]["content"]
    assert len(chat.messages) == 5


def test_a_chat_passes_on_what_a_tool_returned(model):
    chat = model.chat(tools=[paint], temperature=0)
    chat.send("Hi", tool_choice="paint", max_tokens=200)
    chat.add_tool_result({"done": True})
    assert chat.send(max_tokens=1).usage.cached_tokens > 100
    assert [each["role"] for each in chat.messages] == ["user", "assistant", "tool", "assistant"]


def test_async_answers_equal_plain_ones(model, png):
    async def ask():
        stream = model.astream("Ho", **GREEDY)
        whole = asyncio.create_task(model.agenerate("Hi", png, **GREEDY))
        return "".join([each async for each in stream]), stream.result.tokens, (await whole).tokens

    plain = model.generate("Ho", **GREEDY)
    assert asyncio.run(ask()) == (plain.text, plain.tokens, model.generate("Hi", png, **GREEDY).tokens)


def test_cancelling_and_timeouts_stop_the_work(model):
    async def cancelled():
        task = asyncio.create_task(model.agenerate("Hi", **ENDLESS))
        while not model._engine.stats().decoded_tokens:
            await asyncio.sleep(0.001)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    asyncio.run(cancelled())
    with pytest.raises(TimeoutError, match="timeout"):
        model.generate("Hi", timeout=0.01, **ENDLESS)
    while model._engine.stats().running:
        time.sleep(0.01)
    assert model._engine.stats().decoded_tokens < model._engine.info.context_size - 100


CLOSING = """
import sys, threading, psutil, qvl
def mapped():
    return [each.path for each in psutil.Process().memory_maps() if each.path.endswith(".gguf")]
with qvl.load(*sys.argv[1:3], threads=2) as model:
    stream = model.stream("Hi", sys.argv[3], ignore_eos=True)
    next(stream)
    assert len(mapped()) == 2
assert mapped() == [] and not [each for each in threading.enumerate() if each.name.startswith("qvl")]
for use in (lambda: list(stream), lambda: model.generate("Hi")):
    try:
        use()
    except qvl.QvlError as error:
        print(error)
print(len(qvl.load(*sys.argv[1:3], threads=2).generate("Hi", max_tokens=3, ignore_eos=True).tokens))
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "darwin", reason="macOS does not list a process's mappings")
def test_closing_releases_the_files_and_the_threads(qwen2, png):
    done = subprocess.run(
        [sys.executable, "-c", CLOSING, qwen2.model, qwen2.mmproj, png], capture_output=True, text=True
    )
    assert done.stdout.splitlines() == ["the model was closed; load it again"] * 2 + ["3"], done.stderr


def test_a_budget_for_one_call_equals_the_model_s(model, qwen2):
    large = picture(420, 280)
    small = qvl.load(qwen2.model, qwen2.mmproj, precision="exact", image_max_tokens=12).generate("Hi", large, **GREEDY)
    result = model.generate("Hi", large, image_max_tokens=12, **GREEDY)
    assert (result.pictures, result.tokens) == (small.pictures, small.tokens)
    assert model.generate("Hi", large, **GREEDY).pictures[0].tokens == 150


def test_open_files_are_pictures(model, png):
    picture(140, 84).save(written := io.BytesIO(), "PNG")
    with png.open("rb") as file:
        answers = [model.generate("Hi", each, **GREEDY).tokens for each in (png, file, written)]
    assert answers[0] == answers[1] == answers[2]
    with pytest.raises(qvl.QvlError, match="keep it open"):
        model.generate("Hi", file)


def test_streams_that_outlive_their_model(model):
    plain, later = model.stream("Hi"), model.astream("Hi")
    model.close()
    for read in (lambda: next(plain), lambda: asyncio.run(anext(later))):
        with pytest.raises(qvl.QvlError, match="was closed"):
            read()


def test_closing_an_async_stream_that_has_not_started(model):
    async def closed_early():
        stream = model.astream("Hi", **GREEDY)
        first = asyncio.create_task(anext(stream, None))
        await asyncio.sleep(0)
        await stream.aclose()
        return await first

    assert asyncio.run(closed_early()) is None and not model._engine.stats().prefilled_tokens


class Wall(pydantic.BaseModel):
    colour: Literal["red"]


def test_a_tool_s_result_is_json_or_refused(model, png):
    chat = model.chat()
    chat.add_tool_result({"a": Wall(colour="red"), "b": np.arange(2000), "c": date(2020, 1, 2)}, png)
    seen, said = chat.messages[0]["content"]
    assert json.loads(said["text"]) == {"a": {"colour": "red"}, "b": [*range(2000)], "c": "2020-01-02"}
    assert seen["image"].size == (140, 84)
    with pytest.raises(qvl.QvlError, match="as `images`"):
        chat.add_tool_result(picture(8, 8))


@pytest.mark.parametrize("schema", [{"inputSchema": Wall.model_json_schema()}, {"parameters": Wall}])
def test_other_spellings_of_a_tool_s_schema(model, monkeypatch, schema):
    script(monkeypatch, model, '<tool_call>\n{"name": "f", "arguments": {"colour": "red"}}\n</tool_call>')
    assert model.generate("Hi", tools=[{"name": "f", **schema}]).tool_calls[0].arguments == {"colour": "red"}


def test_inputs_may_be_any_iterable(model, png):
    class Column:
        """As a pandas column, whose subscripts are not its places."""

        ndim = 1

        def __iter__(self):
            return iter([str(png)] * 2)

    def twice(each):
        return (each for _ in range(2))

    want = model.generate("Hi", [png, png], max_tokens=1).usage.prompt_tokens
    for images in (twice(png), Column(), np.array([png, png]), np.array([str(png)] * 2), {1: png, 2: png}.values()):
        assert model.generate("Hi", images, max_tokens=1).usage.prompt_tokens == want
    assert model.chat().send("Hi", twice(png), max_tokens=1).usage.prompt_tokens == want
    assert [len(each.pictures) for each in model.generate_batch(twice("Hi"), Column(), max_tokens=1)] == [1, 1]
    assert model.embed(twice("Hi")).shape[0] == len(model.score("Hi", twice("Yes"))) == 2
    [document] = model.ocr(Path(png).parent.glob("*.png"), max_tokens=1)
    assert Path(document.source) == Path(png)
    with Path(png).open("rb") as file:
        assert len(model.generate("Hi", file, max_tokens=1).pictures) == 1
