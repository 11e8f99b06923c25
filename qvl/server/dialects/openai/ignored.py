"""Warns a client of each key that this server does not implement, unless it could not have changed the answer."""

from collections.abc import Iterator
from typing import Any

from qvl.system.notices import logged_once

MAX_WARNINGS = 32  # in one response

# These are for billing, tracing, scheduling, caching or progress reports, in OpenAI's API, vLLM or llama-server.
_HARMLESS = frozenset(
    """user metadata store service_tier safety_identifier prompt_cache_key prompt_cache_retention prompt_cache_options
    prompt_cache_breakpoint cache_control include_obfuscation request_id session_id priority uuid cache_prompt id_slot
    n_cache_reuse n_keep keep_alive backend_sampling timings_per_token sse_ping_interval verbose
    inference_geo speed
    """.split()  # noqa: SIM905
)
# These only tune a sampler that has a switch of its own below.
_HARMLESS |= frozenset(
    """mirostat_tau mirostat_eta dynatemp_exponent xtc_threshold dry_base dry_allowed_length dry_penalty_last_n
    dry_sequence_breakers adaptive_decay""".split()  # noqa: SIM905
)
# The values that ask for what this server does anyway. Clients often send every key with its default.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("mirostat", "dynatemp_range", "xtc_probability", "dry_multiplier", "min_tokens"), (0,)),
    **dict.fromkeys(("min_keep", "n_probs", "n_indent"), (0,)),
    **dict.fromkeys(("typical_p", "typ_p", "tfs_z", "length_penalty", "best_of"), (1,)),
    **dict.fromkeys(("top_n_sigma", "t_max_predict_ms", "adaptive_target"), (-1, 0)),
    **dict.fromkeys(("use_beam_search", "include_stop_str_in_output", "echo", "post_sampling_probs"), (False,)),
    **dict.fromkeys(("continuous_usage_stats", "return_token_ids", "return_tokens", "json_object"), (False,)),
    **dict.fromkeys(("include_reasoning", "do_sample_frames", "do_resize"), (True,)),
    "spaces_between_special_tokens": (True, False),  # they are never added, as with vLLM's fast tokenizers
    "modalities": (["text"],),
    "verbosity": ("medium",),
    "truncation": ("disabled",),
    "function_call": ("none", "auto"),
    "reasoning_format": ("auto", "deepseek"),
}


def ignored_names(key: str, value: Any, depth: int = 2) -> Iterator[str]:
    """Yield a key that is not implemented, if it may change the answer. An object yields its own keys, with dots."""
    if key in _HARMLESS or value in (None, "", [], *_NEUTRAL.get(key, ())):
        return
    if isinstance(value, dict) and depth and (value or key != "web_search_options"):
        for inner, each in value.items():
            yield from (f"{key}.{name}" for name in ignored_names(inner, each, depth - 1))
    else:
        yield key


def warnings_for(names: list[str]) -> list[str]:
    """Return a warning for each name, and log those that are new."""
    unique = [*dict.fromkeys(name[:100].encode(errors="replace").decode() for name in names)]
    warnings = [logged_once(f"the request's {name} has no effect on this server") for name in unique[:MAX_WARNINGS]]
    return warnings + [f"{len(unique) - MAX_WARNINGS} more of its keys have none"] * (len(unique) > MAX_WARNINGS)
