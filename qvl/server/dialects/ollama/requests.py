"""Translates the bodies of `/api/chat` and `/api/generate` into OpenAI's forms."""

import re
from typing import Any

from qvl.inputs.messages import MEDIA_MARKER
from qvl.server.dialects.reply import Json
from qvl.server.dialects.translation import listed, refusal, renamed, schema_format, taken_object

_PICTURE = r"\[img-(\d{1,9})\]"  # a picture's place in a raw prompt
# The options that say how Ollama loads a model. This server's is loaded already, and a prompt is never truncated.
_LOADING_OPTIONS = """num_ctx num_batch num_gpu main_gpu num_thread num_keep numa low_vram f16_kv use_mmap use_mlock
    logits_all vocab_only embedding_only""".split()  # noqa: SIM905


def _common(given: Json) -> Json:
    """Translate the keys that both routes have. Unlike OpenAI's, they stream by default."""
    options = {key: value for key, value in taken_object(given, "options").items() if key not in _LOADING_OPTIONS}
    if isinstance(limit := options.pop("num_predict", None), int | float):
        options["max_tokens"] = max(limit, -1)  # -2 is "until the context is full"
    if answer_format := given.pop("format", None):
        if answer_format != "json" and not isinstance(answer_format, dict):
            raise refusal("format", 'give "json" or a JSON schema')
        options["response_format"] = schema_format(None if answer_format == "json" else answer_format)
    if isinstance(given.get("think"), str):
        options["reasoning_effort"] = given.pop("think")
    return {"stream": True} | renamed(given) | options | {"n": 1}


def _message(message: Any, place: str) -> Json:
    if not isinstance(message, dict):
        raise refusal(place, "give an object with a role and content")
    message = renamed(message, thinking="reasoning_content", tool_name="name")
    for _, call in listed(message.get("tool_calls"), f"{place}.tool_calls"):
        if isinstance(call, dict) and isinstance(call.get("function"), dict):
            call["function"].pop("index", None)
    return message


def chat_as_chat(given: Json) -> Json:
    return _common(given) | {"messages": [_message(each, at) for at, each in listed(given.get("messages"), "messages")]}


def generate_as_chat(given: Json) -> Json:
    if given.pop("suffix", None):
        raise refusal("suffix", "this server cannot fill in the middle; leave it out")
    if given.pop("context", None):
        raise refusal("context", "this server keeps no context; send the conversation to /api/chat")
    system = given.pop("system", None)
    user = {"role": "user", "content": given.pop("prompt", None), "images": given.pop("images", None)}
    given.pop("raw", None)
    return _common(given) | {"messages": [*([{"role": "system", "content": system}] if system else []), user]}


def generate_as_completion(given: Json) -> tuple[Json, list[Any]]:
    """Translate a `raw` request, and return it with its pictures, which go at `[img-0]` and so on, or else first."""
    images = [each for _, each in listed(given.pop("images", None), "images")]
    body = _common(given) | {"raw": None, "think": None}
    wants_logprobs = body.pop("logprobs", False)
    top = body.pop("top_logprobs", 0)
    if images and isinstance(prompt := body.get("prompt"), str):
        if numbers := [int(each) for each in re.findall(_PICTURE, prompt)]:
            if {*numbers} != {*range(len(images))}:
                raise refusal("prompt", f"name each of the {len(images)} images, from [img-0] on, or none")
            images = [images[each] for each in numbers]
        body["prompt"] = re.sub(_PICTURE, MEDIA_MARKER, prompt)
    return body | {"logprobs": top if wants_logprobs else None}, images
