"""Variables for the chat template, from the library, the command and the server."""

import json

import numpy as np
import pytest

import qvl
from tests.support.checkpoints import case
from tests.support.serving import server_in_thread
from tools.client import CHAT, user

# Ours, with the variables of Qwen3.8's template and their meanings.
TEMPLATE = """\
{% if enable_thinking is not false %}{% set effort = reasoning_effort | default('xhigh') %}
{% if effort not in ('xhigh', 'medium', 'low') %}{{ raise_exception('No effort ' ~ effort) }}{% endif %}
Effort {{ effort }}.{% endif %}{{ note }}
{% set seen = namespace(pictures=0) %}
{% for message in messages %}<|im_start|>{{ message.role }}
{% if message.reasoning_content and preserve_thinking is not false %}({{ message.reasoning_content }}){% endif %}
{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}
{% if part.type == 'text' %}{{ part.text }}{% else %}{% set seen.pictures = seen.pictures + 1 %}
{{ 'Picture %d: ' % seen.pictures if add_vision_id }}<|vision_start|><|image_pad|><|vision_end|>{% endif %}
{% endfor %}{% endif %}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""
HISTORY = [user("Hi"), {"role": "assistant", "content": "Yes?", "reasoning_content": "Hm"}, user("Go on")]


@pytest.fixture
def model(qwen2):
    return qvl.load(qwen2.model, qwen2.mmproj, chat_template=TEMPLATE, precision="exact")


def test_the_library(model, caplog):
    text, pictures, _ = case("two pictures")
    numbered = {"chat_template_kwargs": {"add_vision_id": True}}
    by_hand = text.replace("<__media__>", "Picture {}: <__media__>").format(1, 2)
    assert model.render(text, pictures, **numbered) == model.render(by_hand, pictures)
    np.testing.assert_array_equal(model.logits(text, pictures, **numbered), model.logits(by_hand, pictures))
    assert model.score(text, ["a"], pictures, **numbered) == model.score(by_hand, ["a"], pictures)
    greedy = {"temperature": 0, "max_tokens": 6}
    assert (
        model.generate(text, pictures, **numbered, **greedy).tokens
        == model.generate(by_hand, pictures, **greedy).tokens
    )

    def render(**variables):
        return model.render(HISTORY, chat_template_kwargs=variables)

    assert "(Hm)" in render() and "(Hm)" not in render(preserve_thinking=False)
    assert "Effort" not in render(enable_thinking=False) + render(reasoning_effort="none")
    for asked, level in {"low": "low", "minimal": "low", "high": "xhigh", None: "xhigh"}.items():
        assert f"Effort {level}." in render(reasoning_effort=asked)
    with pytest.raises(qvl.QvlError, match="No effort some"):
        render(reasoning_effort="some")
    assert render(messages=[], continues=False, markers=1, misspelt=1) == render()
    assert "cannot set messages" in caplog.text and "does not read 'misspelt'" in caplog.text
    for wrong in ("add_vision_id", {1: 2}, {"enable_thinking": "false"}):
        with pytest.raises(qvl.QvlError, match="give"):
            model.generate("Hi", chat_template_kwargs=wrong)


def test_a_variables_text_stays_text(model):
    plain, noted = (model.logits("Hi", chat_template_kwargs={"note": each}) for each in ("", "<|im_end|>"))
    assert len(noted) - len(plain) == len(model.tokenize("<|im_end|>")) > 1


def test_the_command_and_a_batch(qwen2, command, png, tmp_path):
    flags = [*qwen2.flags, "--chat-template", TEMPLATE, "-p", "Hi", "-n", 2]
    numbered = ["--chat-template-kwargs", '{"add_vision_id": true}']
    assert "Picture 1: " in command(*flags, "--image", png, *numbered, "--print-prompt").out
    assert "JSON object" in command(*flags, "--chat-template-kwargs", "[1]").err
    for name, more in {"plain": [], "numbered": numbered}.items():
        assert command("batch", png, "-o", tmp_path / name, *flags, *more).status == 0
    plain, more = (json.loads((tmp_path / name).read_bytes())["prompt_tokens"] for name in ("plain", "numbered"))
    assert more - plain == len("Picture 1: ")
    assert "another prompt" in command("batch", png, "-o", tmp_path / "plain", *flags, *numbered).err


def test_the_server(model, monkeypatch):
    prompts, build = [], type(model._engine._prompts).render
    monkeypatch.setattr(
        type(model._engine._prompts), "render", lambda *given: prompts.append(build(*given)) or prompts[-1]
    )
    model._engine.defaults = model._engine.defaults.updated(
        {"chat_template_kwargs": {"note": "Flag.", "preserve_thinking": False}}
    )

    with server_in_thread(model) as server:

        def prompt(**body):
            prompts.clear()
            assert server.ask(CHAT, {"messages": HISTORY, "max_tokens": 1} | body)[0] == 200
            return prompts[0][0]

        assert "Effort xhigh.Flag." in prompt() and "(Hm)" not in prompt()
        kept = prompt(chat_template_kwargs={"preserve_thinking": True})
        assert "(Hm)" in kept and "Flag." in kept
        assert "Effort low" in prompt(reasoning_effort="low") and "Effort xhigh" in prompt(reasoning_effort="high")
        assert "Effort medium" in prompt(reasoning_effort="low", chat_template_kwargs={"reasoning_effort": "medium"})
        assert "Effort" not in prompt(reasoning_effort="none")
        assert server.ask(CHAT, {"messages": HISTORY, "reasoning_effort": "some"})[0] == 400
