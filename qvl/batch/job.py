"""The settings that all items of a run share, and the `run` record of them that each row carries.

A run can be resumed only if its record matches the one in the results file.
"""

import dataclasses
import json
import math
import secrets
from collections.abc import Callable
from typing import Any, NamedTuple

from qvl.batch.items import Item, digest_of, file_digest
from qvl.batch.results import Results, Row
from qvl.convert.cached import conversions_of
from qvl.engine.engine import Engine, Task
from qvl.errors import QvlError
from qvl.files.names import parse_hub_name
from qvl.inputs.wording import Wording
from qvl.loading.checks import checked_prune_tolerance
from qvl.media.sources import MediaSource
from qvl.options.loading import LoadOptions
from qvl.options.schemas import plain_schema
from qvl.options.settings import Settings

_CONSTRAINTS = ("json_schema", "show_schema", "as_printed", "regex", "choices")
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


class Job(NamedTuple):
    """All that is needed to load an engine and answer any item of a run, here or on a Ray worker."""

    loading: dict[str, Any]  # keywords of `LoadOptions`
    wording: Wording
    options: dict[str, Any]  # generation settings, as keywords of `Engine.prepare_one`
    run: dict[str, Any]  # the run record, from `settle_run`
    # Makes the task that asks about one item's media, and returns the fields of its row. Ray pickles it.
    task: "Callable[[Engine, Job, Item, list[MediaSource]], Task[Row]]"


def _without_none(**values: Any) -> dict[str, Any]:
    """Return the values that are not None, so that a setting added by a later release leaves old digests valid."""
    return {name: value for name, value in values.items() if value is not None}


def describe_files(engine: Engine) -> dict[str, str | None]:
    """Return the run record's digests of the model and projector. They depend on file content, not on paths."""
    files = engine.info.files
    adapters = [(file_digest(path), scale) for path, scale in files.adapters]
    preamble = [(turn.role, turn.parts) for turn in engine.info.preamble]  # opening messages from Ollama's store
    digests = {
        "model": digest_of([*map(file_digest, files.model), *adapters, *preamble]),
        "projector": digest_of([*map(file_digest, files.projector)]) if files.projector else None,
    }
    if changed := [each.path for each in files.stamps if each.outdated]:
        raise QvlError(f"{changed[0]} was replaced while the run started; give the same command again")
    return digests


def is_default_conversion(name: str, engine: Engine) -> bool:
    """Return whether the engine runs a conversion of the repository `name`, which names no quant."""
    parsed = parse_hub_name(name)
    return bool(parsed and not parsed.quant and engine.info.files.model[0].is_relative_to(conversions_of("")))


def describe_settings(loading: dict[str, Any], wording: Wording, settings: Settings, per: str) -> dict[str, Any]:
    """Return the run record's fields for the settings that affect answers, except the seed.

    Speculative decoding changes no answer, so its settings are left out. So is the locale, which a later run can apply.
    """
    default = vars(Settings())
    non_default = {
        name: value
        for name, value in vars(
            dataclasses.replace(settings, seed=-1, prediction="", draft_tokens=None, locale=None)
        ).items()
        if value != default[name]
    }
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


def options_for_resume(engine: Engine, options: dict[str, Any], results: Results) -> dict[str, Any]:
    """Return the options with which to resume stored results.

    A run that began before qvl followed the model makers' advice on sampling keeps the defaults that it began with.
    """
    plain = {name: getattr(Settings(), name) for name in engine.info.advised_settings if options.get(name) is None}
    return options | plain if results.run and not plain.keys() & results.run.get("sampling", {}).keys() else options


def _only_raises_max_tokens(old: dict[str, Any], new: dict[str, Any]) -> bool:
    """Return whether the new sampling settings differ from the old only by a higher `max_tokens`."""
    before, now = (each.get("max_tokens", math.inf) for each in (old, new))
    return now > before and old | {"max_tokens": 0} == new | {"max_tokens": 0}


def settle_run(described: dict[str, Any], settings: Settings, results: Results, retry: bool) -> dict[str, Any]:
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
