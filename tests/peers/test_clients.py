"""The real clients of each dialect, against a server in this process whose model reads from a script."""

import base64
import io

import pydantic
import pytest

import qvl
from tests.support.checkpoints import picture
from tests.support.serving import recipe, script, server_in_thread

PICTURE = picture(64, 64)
PICTURE.save(_file := io.BytesIO(), "PNG")
BASE64 = base64.b64encode(_file.getvalue()).decode()
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
CALL = 'Looking.\n<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
THOUGHT = "<think>\nHmm.</think>\n\nYes."


class Place(pydantic.BaseModel):
    city: str


@pytest.fixture
def served(qwen2):
    model = qvl.load(qwen2.model, qwen2.mmproj, precision="exact", ctx_size=2000)
    with server_in_thread(model, api_keys=["secret"]) as server:
        yield model, server.url


def solo(model):
    return model.generate("What?", PICTURE, max_tokens=8, temperature=0)


def test_openais_responses(served, monkeypatch):
    import openai

    model, url = served
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="secret", max_retries=0, _strict_response_validation=True)
    parts = [
        {"type": "input_image", "image_url": f"data:image/png;base64,{BASE64}"},
        {"type": "input_text", "text": "What?"},
    ]
    asked = {"model": "m", "input": [{"role": "user", "content": parts}], "max_output_tokens": 8, "temperature": 0}
    want, first = solo(model), client.responses.create(**asked)
    assert (first.output_text, first.status, first.usage.input_tokens) == (
        want.text,
        "incomplete",
        want.usage.prompt_tokens,
    )
    events = [*client.responses.create(**asked, stream=True)]
    assert "".join(each.delta for each in events if each.type == "response.output_text.delta") == want.text
    assert [each.sequence_number for each in events] == [*range(len(events))] and events[
        -1
    ].type == "response.incomplete"

    history = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What?"}]}]
    history += [{"role": "assistant", "content": want.text}, {"role": "user", "content": "And?"}]
    second = client.responses.create(**asked | {"input": "And?"}, previous_response_id=first.id)
    assert second.output_text == model.generate(history, PICTURE, max_tokens=8, temperature=0).text
    assert client.responses.retrieve(second.id) == second
    client.responses.delete(first.id)
    with pytest.raises(openai.NotFoundError, match="whole conversation"):
        client.responses.create(model="m", input="?", previous_response_id=first.id)

    script(monkeypatch, model, CALL)
    with client.responses.stream(
        model="m", input="?", tools=[{"type": "function", "name": "weather", "parameters": SCHEMA}]
    ) as stream:
        text, call = stream.get_final_response().output
    assert (text.content[0].text.strip(), call.name, call.arguments) == ("Looking.", "weather", '{"city": "Oslo"}')
    monkeypatch.undo()
    script(monkeypatch, model, '{"city": "Oslo"}')
    assert client.responses.parse(model="m", input="?", text_format=Place).output_parsed == Place(city="Oslo")
    monkeypatch.undo()
    script(monkeypatch, model, THOUGHT)
    with client.responses.stream(model="m", input="?") as stream:
        done = stream.get_final_response()
    assert (done.output[0].content[0].text, done.output_text) == ("Hmm.", "Yes.")
    assert done.usage.output_tokens > done.usage.output_tokens_details.reasoning_tokens > 0


@pytest.mark.parametrize("streams", [False, True])
def test_pydantic_ai_at_its_default_route(served, monkeypatch, streams):
    from pydantic_ai import Agent, BinaryContent

    from tests.support.scans import script_pages

    model, url = served
    monkeypatch.setenv("OPENAI_BASE_URL", f"{url}/v1")
    monkeypatch.setenv("OPENAI_API_KEY", "secret")
    answers = iter([CALL, '<tool_call>\n{"name": "final_result", "arguments": {"city": "Bergen"}}\n</tool_call>'])
    asked = script_pages(monkeypatch, lambda _: next(answers).removeprefix("Looking.\n"))
    agent = Agent("openai:any", output_type=Place, instructions="Be brief.")

    @agent.tool_plain
    def weather(city: str) -> str:
        return f"Rain in {city}"

    question = ["Where?", BinaryContent(base64.b64decode(BASE64), media_type="image/png")]
    output = agent.run_stream_sync(question).get_output() if streams else agent.run_sync(question).output
    keys = asked[1].prompt.token_keys
    assert (
        output == Place(city="Bergen") and "Rain in Oslo" in model.detokenize(keys[keys >= 0]) and asked[1].prompt.spans
    )


def test_langchain(model, monkeypatch):
    from langchain_core.exceptions import ContextOverflowError
    from langchain_openai import OpenAIEmbeddings

    names, want = {}, ("rate", {"currency": "USD"})
    script(monkeypatch, model, '<tool_call>\n{"name": "rate", "arguments": {"currency": "USD"}}\n</tool_call>')
    with server_in_thread(model, embeds=True) as server:
        exec(recipe("LangChain", "python", server), names)
        assert [(each["name"], each["args"]) for each in names["answer"].tool_calls] == [want]
        for uses_responses in (False, True):
            chat = names["chat"].model_copy(update={"use_responses_api": uses_responses})
            first, *chunks = chat.bind_tools([names["rate"]]).stream("?")
            assert [(each["name"], each["args"]) for each in sum(chunks, first).tool_calls] == [want]
            with pytest.raises(ContextOverflowError):
                chat.invoke("1" * 9000)
        monkeypatch.undo()
        script(monkeypatch, model, '{"city": "Oslo"}')
        shown = {"role": "user", "content": [{"type": "image", "base64": BASE64, "mime_type": "image/png"}]}
        assert names["chat"].with_structured_output(Place).invoke([shown]) == Place(city="Oslo")
        embedder = OpenAIEmbeddings(base_url=f"{server.url}/v1", api_key="unused", check_embedding_ctx_length=False)
        assert embedder.embed_query("a") == model.embed("a").tolist()


def test_anthropic(served, monkeypatch):
    import anthropic

    model, url = served
    client = anthropic.Anthropic(base_url=url, api_key="secret", max_retries=0, _strict_response_validation=True)
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": BASE64}}
    asked = {"model": "m", "messages": [{"role": "user", "content": [image, {"type": "text", "text": "What?"}]}]}
    want = solo(model)
    whole = client.messages.create(**asked, max_tokens=8, extra_body={"temperature": 0})
    with client.messages.stream(**asked, max_tokens=8, extra_body={"temperature": 0}) as stream:
        streamed = stream.get_final_message()
    for message in (whole, streamed):
        assert (message.content[0].text, message.stop_reason, message.usage.output_tokens) == (
            want.text,
            "max_tokens",
            8,
        )
        assert message.usage.input_tokens + message.usage.cache_read_input_tokens == want.usage.prompt_tokens
    assert client.messages.count_tokens(**asked).input_tokens == want.usage.prompt_tokens
    long = {"model": "m", "messages": [{"role": "user", "content": "x" * 3000}]}
    assert client.messages.count_tokens(**long).input_tokens > 2000
    with pytest.raises(anthropic.BadRequestError) as refused:
        client.messages.create(**long, max_tokens=1)
    assert refused.value.body["type"] == "error" and "no room" in refused.value.body["error"]["message"]
    with pytest.raises(anthropic.AuthenticationError):
        client.with_options(api_key="wrong").messages.create(**asked, max_tokens=1)

    asked |= {"max_tokens": 200}
    script(monkeypatch, model, CALL)
    tools = [{"name": "weather", "input_schema": SCHEMA}]
    with client.messages.stream(**asked, tools=tools) as stream:
        message = stream.get_final_message()
    assert (message.stop_reason, message.content[1].input) == ("tool_use", {"city": "Oslo"})
    result = {"type": "tool_result", "tool_use_id": message.content[1].id, "content": [image]}
    turns = [
        *asked["messages"],
        {"role": "assistant", "content": message.content},
        {"role": "user", "content": [result]},
    ]
    stopped = client.messages.create(**asked | {"messages": turns}, tools=tools, stop_sequences=["king"])
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == ("Loo", "stop_sequence", "king")
    monkeypatch.undo()
    script(monkeypatch, model, THOUGHT)
    thinking, text = client.messages.create(**asked, thinking={"type": "enabled", "budget_tokens": 100}).content
    assert (thinking.thinking, text.text) == ("Hmm.", "Yes.")
    monkeypatch.undo()
    script(monkeypatch, model, '{"city": "Oslo"}')
    assert client.messages.parse(**asked, output_format=Place).parsed_output == Place(city="Oslo")


def test_ollama(served, monkeypatch):
    import ollama

    model, url = served
    client = ollama.Client(url, headers={"Authorization": "Bearer secret"})
    want, options = solo(model), {"num_predict": 8, "temperature": 0, "num_ctx": 4096}
    messages = [{"role": "user", "content": "What?", "images": [base64.b64decode(BASE64)]}]
    whole = client.chat("m", messages, options=options)
    assert (whole.message.content, whole.done_reason, whole.prompt_eval_count) == (
        want.text,
        "length",
        want.usage.prompt_tokens,
    )
    chunks = [*client.generate("m", "What?", images=[BASE64], options=options, stream=True)]
    assert "".join(each.response for each in chunks) == want.text and [each.done for each in chunks[-2:]] == [
        False,
        True,
    ]
    raw = model.render("What?", PICTURE).replace("<|vision_start|><|image_pad|><|vision_end|>", "[img-0]")
    assert client.generate("m", raw, images=[BASE64], raw=True, options=options).response == want.text
    assert (
        client.generate("m").done_reason == "load"
        and client.list().models[0].model == client.ps().models[0].model == "tiny"
    )
    assert "vision" in client.show("m").capabilities and client.show("m").modelinfo["qwen2vl.context_length"] == 2000
    assert client.show("m").details.quantization_level == "F32"
    with pytest.raises(ollama.ResponseError, match="no room"):
        client.generate("m", "x" * 3000)

    def weather(city: str) -> str:
        """Tell the weather."""

    script(monkeypatch, model, CALL)
    message = client.chat("m", messages, tools=[weather]).message
    assert message.tool_calls[0].function.arguments == {"city": "Oslo"}
    turns = [*messages, message, {"role": "tool", "tool_name": "weather", "content": "Rain"}]
    assert any(each.message.tool_calls for each in client.chat("m", turns, tools=[weather], stream=True))
    monkeypatch.undo()
    script(monkeypatch, model, THOUGHT)
    message = client.chat("m", messages, think=True).message
    assert (message.thinking, message.content) == ("Hmm.", "Yes.")
    monkeypatch.undo()
    script(monkeypatch, model, '{"town": "Oslo"}')
    assert client.chat("m", messages, format=SCHEMA, options={"num_predict": 9}).message.content.startswith('{"city"')


def test_ollamas_embeddings_and_its_command(model, monkeypatch, llama_tool):
    import ollama

    with server_in_thread(model, embeds=True) as server:
        client = ollama.Client(server.url)
        assert client.embed("m", ["a", "b"], dimensions=8).embeddings == model.embed(["a", "b"], dimensions=8).tolist()
        assert client.embeddings("m", "a").embedding == model.embed("a").tolist()
        monkeypatch.setenv("OLLAMA_HOST", server.url)
        script(monkeypatch, model, "Yes.")
        assert llama_tool("ollama", "run", "tiny", "Hi").strip() == "Yes."
        assert "Forever" in llama_tool("ollama", "ps")
