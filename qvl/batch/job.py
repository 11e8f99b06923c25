"""The settings that all items of a run share, and the `run` record of them that each row carries.

A run can be resumed only if its record matches the one in the results file.
"""

import json
import math
import secrets
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from qvl.batch.items import Item, digest_of
from qvl.batch.results import Results, Row
from qvl.convert.cached import model_digest
from qvl.engine.engine import Engine
from qvl.engine.tasks import Task
from qvl.errors import QvlError
from qvl.files.stamps import file_digest
from qvl.inputs.conversation import joined
from qvl.inputs.wording import Wording
from qvl.loading.checks import checked_prune_tolerance
from qvl.media.sources import MediaSource
from qvl.options.loading import LoadOptions
from qvl.options.schemas import plain_schema
from qvl.options.settings import CONSTRAINTS, Settings

_CONSTRAINTS = (*CONSTRAINTS, "show_schema", "as_printed")
# The seed has a key of its own, speculative decoding changes no answer, and a later run can apply a locale.
_UNRECORDED = ("seed", "prediction", "draft_tokens", "locale")
# A record leaves out the settings that have these values, or None. They are part of the format, and not qvl's defaults,
# which may change.
BASE_SETTINGS: dict[str, Any] = {
    **{"max_tokens": -1, "thinking_budget": -1, "temperature": 0.2, "top_k": 40, "top_p": 0.95, "min_p": 0.05},
    **{"repeat_penalty": 1, "repeat_last_n": 64, "presence_penalty": 0, "frequency_penalty": 0, "top_logprobs": 0},
    **{"min_tokens": 0, "bad_words": [], "logit_bias": {}, "stop": [], "chat_template_kwargs": {}, "show_schema": True},
    **dict.fromkeys(("ignore_eos", "show_special", "logprobs", "as_printed"), False),
}
# What error messages call the keys of the run record.
_MEANINGS = {
    "model": "model or adapter",
    "prompt": "prompt or chat template",
    "budget": "budget of tokens or patch pruning (--prune-patches)",
    "per": "--per",
    "reader": "command or --reader",
    "rotate": "--rotate",
    "text_layer": "--text-layer",
}
_DIGESTED = ("model", "projector", "prompt", "schema")  # keys whose values are digests, and not worth showing
# Makes the task that asks about one item's media, and returns the fields of its row. Ray pickles it.
ItemTask: TypeAlias = "Callable[[Engine, Job, Item, list[MediaSource]], Task[Row]]"


class Job(NamedTuple):
    """All that is needed to load an engine and answer any item of a run, here or on a Ray worker."""

    loading: dict[str, Any]  # keywords of `LoadOptions`
    wording: Wording
    options: dict[str, Any]  # generation settings, as keywords of `Engine.prepare_one`
    run: dict[str, Any]  # the run record, which each row carries
    task: ItemTask


def _without_none(**values: Any) -> dict[str, Any]:
    """Return the values that are not None, so that a setting added by a later release leaves old digests valid."""
    return {name: value for name, value in values.items() if value is not None}


def describe_files(engine: Engine) -> dict[str, str | None]:
    """Return the run record's digests of the model and projector. They depend on file content, not on paths."""
    files = engine.info.files
    adapters = [(file_digest(path), scale) for path, scale in files.adapters]
    preamble = [(turn.role, joined(turn.parts)) for turn in engine.info.preamble]  # from Ollama's store
    digests = {
        "model": digest_of([*map(model_digest, files.model), *adapters, *preamble]),
        "projector": digest_of([*map(model_digest, files.projector)]) if files.projector else None,
    }
    if changed := [each.path for each in files.stamps if each.outdated]:
        raise QvlError(f"{changed[0]} was replaced while the run started; give the same command again")
    return digests


def describe_settings(loading: dict[str, Any], wording: Wording, settings: Settings, per: str) -> dict[str, Any]:
    """Return the run record's fields for the settings that affect answers."""
    resolved = {name: value for name, value in vars(settings).items() if name not in _UNRECORDED}
    non_default = {name: value for name, value in resolved.items() if value != BASE_SETTINGS.get(name)}
    variables = non_default.pop("chat_template_kwargs", None)
    schema = {name: non_default.pop(name) for name in _CONSTRAINTS if name in non_default}
    if "json_schema" in schema:
        schema["json_schema"] = json.dumps(plain_schema(schema["json_schema"]))  # as text, so field order counts
    if "logit_bias" in non_default:
        non_default["logit_bias"] = {str(token): str(bias) for token, bias in non_default["logit_bias"].items()}
    words = {name: value for name, value in wording._asdict().items() if value}
    budget_names = ("image_min_tokens", "image_max_tokens", "video_max_tokens", "video_fps")
    pruning = _without_none(prune_tolerance=checked_prune_tolerance(LoadOptions(**loading)))
    return {
        "prompt": digest_of(words | _without_none(template=loading["chat_template"], variables=variables)),
        "schema": digest_of(schema) if schema else None,
        "budget": {name: loading[name] for name in budget_names if (loading[name] or 0) > 0} | pruning,
        "sampling": non_default,
        "precision": "/".join(filter(None, [loading["precision"], loading["cache_type_k"], loading["cache_type_v"]])),
        "per": per,
    }


def _only_raises_max_tokens(old: dict[str, Any], new: dict[str, Any]) -> bool:
    """Return whether the new sampling settings differ from the old only by a higher `max_tokens`."""
    before, now = (each.get("max_tokens", math.inf) for each in (old, new))
    return now > before and old | {"max_tokens": 0} == new | {"max_tokens": 0}


def _settled_run(described: dict[str, Any], settings: Settings, results: Results, retry: bool) -> dict[str, Any]:
    """Return the run record with its seed: the one given, the one stored, or a new one.

    Raise an error if the results are from a different run. A `retry` may raise `max_tokens`, which changes no answer
    that ended by itself. The stored answers that were cut off are then marked as failures, so that they are redone.
    """
    stored = results.run
    seed = settings.seed if settings.temperature else 0
    if not stored:
        return described | {"seed": seed if seed >= 0 else secrets.randbits(32)}
    run = described | {"seed": seed if seed >= 0 else stored.get("seed")}
    longer = retry and _only_raises_max_tokens(stored.get("sampling", {}), described["sampling"])
    for key in dict.fromkeys(["reader", *run, *stored]):  # another reader would be the cause of other differences
        if stored.get(key) != (value := run.get(key)) and not (longer and key == "sampling"):
            values = "" if key in _DIGESTED else f" ({json.dumps(stored.get(key))} there, {json.dumps(value)} now)"
            raise QvlError(
                f"{results.path} holds results from another {_MEANINGS.get(key, key)}{values}; give the earlier "
                "command to go on with it, or give -o another name"
            )
    if longer:
        entries = results.all_entries()
        cut_off = {"error": "the answer was cut off under a lower -n"}
        rows = (
            row | {"run": run} | (cut_off if row.get("finish_reason") == "length" else {})
            for row in results.rows(entries)
        )
        results.replace(dict(zip(entries, rows, strict=True)))
    return run


def new_job(
    engine: Engine,
    results: Results,
    wording: Wording,
    options: dict[str, Any],
    task: ItemTask,
    retry: bool,
    per: str = "page",
    **recorded: Any,
) -> Job:
    """Return the job of a new or a resumed run. What would fail for every item fails here, once.

    `recorded` has more of the run's record: at least the digests from `describe_files`.
    """
    engine.prepare_one(**wording._replace(question="?").arguments, **options)
    loading = vars(engine.info.options)
    settings = engine.defaults.updated(options)
    described = describe_settings(loading, wording, settings, per) | recorded
    return Job(loading, wording, options, _settled_run(described, settings, results, retry), task)
