"""What becomes of the keys that no dialect has read.

One that is known to change the answer is refused, since clients discard warnings. One that is known to change nothing
is passed over. Any other gets a warning: clients send keys of their own, which must not be fatal.
"""

import re
from collections.abc import Iterator
from typing import Any

from qvl.server.dialects.fields import Body, refusal
from qvl.system.notices import logged_once

MAX_WARNINGS = 32  # in one response


def _each(keys: str, *values: Any) -> dict[str, tuple[Any, ...]]:
    return dict.fromkeys(keys.split(), values)


# These are for billing, tracing, scheduling, caching or progress reports, or say how Ollama loads a model.
_HARMLESS = _each(
    """user metadata client_metadata store service_tier safety_identifier prompt_cache_key prompt_cache_retention
    prompt_cache_options prompt_cache_breakpoint cache_control include_obfuscation request_id session_id priority uuid
    cache_prompt id_slot n_cache_reuse n_keep keep_alive backend_sampling timings_per_token sse_ping_interval verbose
    inference_geo speed eager_input_streaming spaces_between_special_tokens num_ctx num_batch num_gpu main_gpu
    num_thread num_keep numa low_vram f16_kv use_mmap use_mlock logits_all vocab_only embedding_only truncate shift"""
)
# These only tune a sampler that has a switch of its own below.
_HARMLESS |= _each(
    """mirostat_tau mirostat_eta dynatemp_exponent xtc_threshold dry_base dry_allowed_length dry_penalty_last_n
    dry_sequence_breakers adaptive_decay"""
)
# In the next tables, each key has the values that ask for what this server does anyway. Clients often send defaults.
_WARNED = {
    **_each("post_sampling_probs continuous_usage_stats return_token_ids return_tokens return_documents", False),
    **_each("include_reasoning", True),
    **_each("verbosity", "medium"),
    **_each("truncation", "disabled"),
    **_each("reasoning_format", "auto", "deepseek"),
}
_REFUSED_ANYWHERE = {
    **_each("image images image_url video videos video_url audio audios audio_url input_audio file file_id"),
    **_each("function_call", "none", "auto"),
}
# Among these are the keys that only another route takes.
_REFUSED_AT_TOP = {
    **_each("messages input prompt system instructions suffix context template chat_template documents"),
    **_each("tools functions mcp_servers web_search_options conversation previous_response_id lora prompt_embeds"),
    **_each("logits_processors structural_tag grammar_triggers guided_whitespace_pattern banned_strings"),
    **_each("mirostat dynatemp_range xtc_probability dry_multiplier top_a smoothing_factor n_indent", 0),
    **_each("min_keep", 0, 1),
    **_each("min_length no_repeat_ngram_size max_tokens_per_doc", 0),
    **_each("use_beam_search echo grammar_lazy background raw", False),
    **_each("typical_p typ_p tfs tfs_z length_penalty best_of num_beams n n_cmpl", 1),
    **_each("do_sample normalize use_activation", True),
    **_each("top_n_sigma t_max_predict_ms adaptive_target truncate_prompt_tokens", -1, 0),
    **_each("embd_normalize", 2),
    **_each("modalities", ["text"]),
    **_each("tool_choice", "none", "auto"),
}
# Every key of these objects shapes the prompt or the answer.
_SHAPING = ("structured_outputs", "mm_processor_kwargs", "media_io_kwargs")
_NEUTRAL = _WARNED | _REFUSED_ANYWHERE | _REFUSED_AT_TOP | _each("do_sample_frames do_resize", True)
_NEUTRAL |= _each("disable_any_whitespace disable_additional_properties disable_fallback use_audio_in_video", False)
_INSTEAD = {
    "functions": "use tools",
    "chat_template": "start the server with --chat-template-file",
    "template": "start the server with --chat-template-file, or send a raw prompt",
    "documents": "put them in a message",
    "context": "send the conversation to /api/chat",
    "conversation": "use previous_response_id",
    "background": "use stream",
    "file_id": "send the file itself",
}


def _is_empty(value: Any) -> bool:
    return all(map(_is_empty, value.values())) if isinstance(value, dict) else value in (None, "", [])


def _asks_for_nothing(key: str, value: Any) -> bool:
    is_switch = key == "web_search_options" and value == {}  # OpenAI searches even with no options
    return key in _HARMLESS or (_is_empty(value) and not is_switch) or value in _NEUTRAL.get(key, ())


def _refuse_if_known(place: str, key: str, value: Any) -> None:
    is_known = key in _REFUSED_ANYWHERE or (not place and key in _REFUSED_AT_TOP) or place.startswith(_SHAPING)
    if is_known and not _asks_for_nothing(key, value):
        advice = _INSTEAD.get(key, "leave it out")
        name = f"{place}.{key[:100]}".lstrip(".")
        raise refusal(name, f"it would change the answer, and this route cannot follow it; {advice}")


def _names(place: str, key: str, value: Any, depth: int = 2) -> Iterator[str]:
    """Yield the name of a key that has had no effect, or those of its own keys down to `depth`."""
    if _asks_for_nothing(key, value):
        return
    name = f"{place}.{key[:100]}".lstrip(".")
    if isinstance(value, dict) and depth:
        for inner, each in value.items():
            yield from _names(name, inner, each, depth - 1)
    else:
        yield re.sub(r"\.\d+(?=\.)", "", name)  # the same key in each of many messages gets one warning


def warnings_for(body: Body) -> list[str]:
    """Return a warning for all that had no effect in a body that has been read, and log those that are new."""
    unread = [(each.place, *item) for each in body.objects_read for item in each.unread.items()]
    for each in unread:
        _refuse_if_known(*each)
    names = [*dict.fromkeys([*(name for each in unread for name in _names(*each)), *body.without_effect])]
    warnings = [logged_once(f"the request's {name:.100} has no effect on this server") for name in names[:MAX_WARNINGS]]
    return warnings + [f"{len(names) - MAX_WARNINGS} more of its keys have none"] * (len(names) > MAX_WARNINGS)
