"""Rewrites the keys that vLLM, llama-server and Ollama have added to OpenAI's requests into this server's own.

A key whose value cannot be used, or that contradicts another, stays as it is. It is then reported as ignored.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

from qvl.inputs.messages import in_call_order, text_part
from qvl.media.data_urls import as_url
from qvl.options.settings import SETTINGS
from qvl.server.policy import MAX_CHOICES

Json: TypeAlias = dict[str, Any]

# Keys that are only another name for one of our integers.
_SYNONYMS: dict[str, str] = {
    "n_predict": "max_tokens",
    "n_cmpl": "n",
    "thinking_token_budget": "thinking_budget",
    "thinking_budget_tokens": "thinking_budget",
    "reasoning_budget_tokens": "thinking_budget",
}
_STRUCTURED_OUTPUTS = {"json": ("json_schema", dict | str), "regex": ("regex", str), "choice": ("choices", list)}
_CONSTRAINT_KEYS = [key for name in ("json_schema", "regex", "choices") for key in SETTINGS[name].request_keys]


def _object(value: Any) -> Json:
    return value if isinstance(value, dict) else {}


def _put(target: Json, key: str, value: Any) -> bool:
    """Set a key unless it already has another value, and return whether it now has this one."""
    if target.get(key) is None:
        target[key] = value
    return bool(target[key] == value)


def _put_inside(body: Json, outer: str, key: str, value: Any) -> bool:
    """Do as `_put`, in the object under `outer`."""
    _put(body, outer, {})
    return isinstance(body[outer], dict) and _put(body[outer], key, value)


def _is_unconstrained(body: Json) -> bool:
    has_format = _object(body.get("response_format")).get("type") not in (None, "text")
    return not has_format and all(body.get(key) is None for key in _CONSTRAINT_KEYS)


def _synonyms(body: Json) -> None:
    for other, own in _SYNONYMS.items():
        if (
            type(value := body.get(other)) is int
            and (1 <= value <= MAX_CHOICES if own == "n" else value >= -1)
            and _put(body, own, value)
        ):
            del body[other]


def _structured_outputs(body: Json) -> None:
    """vLLM's constraints on the answer."""
    given = _object(body.get("structured_outputs"))
    if given.get("json_object") is True and _put(given, "json", {"type": "object"}):
        del given["json_object"]
    for other, (own, kind) in _STRUCTURED_OUTPUTS.items():
        value = given.get(other)
        is_usable = isinstance(value, kind) and value not in ("", [])
        if isinstance(value, list) and not all(each and isinstance(each, str) for each in value):
            is_usable = False
        if is_usable and _is_unconstrained(body):
            body[own] = given.pop(other)


def _response_format(body: Json) -> None:
    """Forms of `response_format` in which the schema, or the type, is not where OpenAI has it."""
    given = _object(body.get("response_format"))
    named = given.get("json_schema")
    if isinstance(named, dict) and named.get("schema") is None and named.keys() & {"type", "properties", "$ref"}:
        given["json_schema"] = {"schema": named}
    if given.get("type") is None and (named or given.get("schema")) and _is_unconstrained(body):
        given["type"] = "json_schema"


def _thinking(body: Json) -> None:
    """The switches of Qwen's own API and of Ollama, and the effort as OpenAI's Responses API has it."""
    for key in ("enable_thinking", "think"):
        if isinstance(body.get(key), bool) and _put_inside(body, "chat_template_kwargs", "enable_thinking", body[key]):
            del body[key]
    reasoning = _object(body.get("reasoning"))
    if isinstance(reasoning.get("effort"), str) and _put(body, "reasoning_effort", reasoning["effort"]):
        del reasoning["effort"]


def _last_message(body: Json) -> None:
    """vLLM's key for continuing a final assistant message, which is this server's default."""
    continues = body.get("continue_final_message")
    if continues is True and not body.get("add_generation_prompt"):
        del body["continue_final_message"]
    if continues is False and _put(body, "add_generation_prompt", True):
        del body["continue_final_message"]


def _media_options(body: Json) -> None:
    """vLLM's frame rate for the video loader, and transformers' `size`, whose edges are counts of pixels for Qwen."""
    video = _object(_object(body.get("media_io_kwargs")).get("video"))
    fps = video.get("fps")
    if isinstance(fps, int | float) and 0.001 <= fps <= 1000 and _put_inside(body, "mm_processor_kwargs", "fps", fps):
        del video["fps"]
    options = _object(body.get("mm_processor_kwargs"))
    size = _object(options.get("size"))
    for other, own in (("shortest_edge", "min_pixels"), ("longest_edge", "max_pixels")):
        # A value this small is a length, as the processors of other families mean it.
        if type(size.get(other)) is int and 3000 < size[other] < 1 << 40 and _put(options, own, size[other]):
            del size[other]


def _messages(body: Json) -> None:
    """Ollama's `images`, which become parts before the text, and vLLM's name for earlier reasoning."""
    for message in map(_object, body["messages"] if isinstance(body.get("messages"), list) else []):
        if isinstance(message.get("reasoning"), str) and _put(message, "reasoning_content", message["reasoning"]):
            del message["reasoning"]
        images = message.get("images")
        content = message.get("content") or []
        content = [text_part(content)] if isinstance(content, str) else content
        if isinstance(images, list) and all(isinstance(each, str) for each in images) and isinstance(content, list):
            urls = [as_url(each) for each in message.pop("images") if each]
            message["content"] = [*({"type": "image_url", "image_url": url} for url in urls), *content]


def _tool_results(body: Json) -> None:
    """Put the results of tools in their final order now, since the media's budgets go by their places."""
    if isinstance(messages := body.get("messages"), list):
        body["messages"] = [messages[number] for number in in_call_order(messages)]


_REWRITES: list[Callable[[Json], None]] = [_synonyms, _response_format, _structured_outputs]
_CHAT_REWRITES: list[Callable[[Json], None]] = [_thinking, _last_message, _media_options, _messages, _tool_results]


def respell(body: Json, is_chat: bool) -> None:
    """Rewrite a request's parsed JSON in place."""
    for rewrite in _REWRITES + _CHAT_REWRITES * is_chat:
        rewrite(body)
