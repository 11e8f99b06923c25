"""What is the same for every item of a run, and the record of that which each row carries."""

import dataclasses
import json
import math
import secrets
from typing import Any, NamedTuple

from qvl.batch.items import digest_of, file_digest
from qvl.batch.results import Results
from qvl.engine.engine import Engine
from qvl.errors import QvlError
from qvl.inputs.wording import Wording
from qvl.options.schemas import plain_schema
from qvl.options.settings import Settings

_CONSTRAINTS = ("json_schema", "show_schema", "regex", "choices")
_MEANINGS = {
    "model": "model or adapter",
    "prompt": "prompt or chat template",
    "budget": "budget of tokens",
    "per": "--per",
}
_DIGESTED = ("model", "projector", "prompt", "schema")


class Job(NamedTuple):
    loading: dict[str, Any]  # for `LoadOptions`
    wording: Wording
    options: dict[str, Any]  # for `Model.generate`
    run: dict[str, Any]


def _stated(**values: Any) -> dict[str, Any]:
    """What is unset is left out, so that a setting which a later release adds makes no old file foreign."""
    return {name: value for name, value in values.items() if value is not None}


def describe_files(engine: Engine) -> dict[str, str | None]:
    """By their content, wherever they lie."""
    files = engine.info.files
    adapters = [(file_digest(path), scale) for path, scale in files.adapters]
    preamble = [(turn.role, turn.parts) for turn in engine.info.preamble]  # from Ollama's store
    return {
        "model": digest_of([*map(file_digest, files.model), *adapters, *preamble]),
        "projector": digest_of([*map(file_digest, files.projector)]) if files.projector else None,
    }


def describe_settings(loading: dict[str, Any], wording: Wording, settings: Settings, per: str) -> dict[str, Any]:
    """Guesses change no answer, so they are no part of it."""
    default = vars(Settings())
    given = {
        name: value
        for name, value in vars(dataclasses.replace(settings, seed=-1, prediction="", draft_tokens=None)).items()
        if value != default[name]
    }
    variables = given.pop("chat_template_kwargs", None)
    schema = {name: given.pop(name) for name in _CONSTRAINTS if name in given}
    if "json_schema" in schema:
        schema["json_schema"] = json.dumps(plain_schema(schema["json_schema"]))  # the order of its fields counts
    if "logit_bias" in given:
        given["logit_bias"] = {str(token): str(bias) for token, bias in given["logit_bias"].items()}
    words = {name: value for name, value in wording._asdict().items() if value}
    budget = ("image_min_tokens", "image_max_tokens", "video_max_tokens", "video_fps")
    return {
        "prompt": digest_of(words | _stated(template=loading["chat_template"], variables=variables)),
        "schema": digest_of(schema) if schema else None,
        "budget": {name: loading[name] for name in budget if (loading[name] or 0) > 0},
        "sampling": given,
        "precision": "/".join(filter(None, [loading["precision"], loading["cache_type_k"], loading["cache_type_v"]])),
        "per": per,
    }


def without_advice(engine: Engine, options: dict[str, Any], results: Results) -> dict[str, Any]:
    """The options with which to go on from stored results.

    A run that began before qvl followed the makers' advice on sampling keeps the defaults that it began with.
    """
    plain = {name: getattr(Settings(), name) for name in engine.info.advised_settings if options.get(name) is None}
    return options | plain if results.run and not plain.keys() & results.run.get("sampling", {}).keys() else options


def _raises_the_limit(old: dict[str, Any], new: dict[str, Any]) -> bool:
    """Of two samplings, whether the new one only allows longer answers."""
    before, now = (each.get("max_tokens", math.inf) for each in (old, new))
    return now > before and old | {"max_tokens": 0} == new | {"max_tokens": 0}


def settle_run(described: dict[str, Any], settings: Settings, results: Results, retry: bool) -> dict[str, Any]:
    """With its seed: the one given, the one stored, or a new one. It must be the stored run, if there is one.

    A `retry` may raise the limit on tokens, which changes no answer that ended by itself. The others become failures.
    """
    stored = results.run
    seed = settings.seed if settings.temperature else 0
    if not stored:
        return described | {"seed": seed if seed >= 0 else secrets.randbits(32)}
    run = described | {"seed": seed if seed >= 0 else stored.get("seed")}
    longer = retry and _raises_the_limit(stored.get("sampling", {}), described["sampling"])
    for key, value in run.items():
        if stored.get(key) != value and not (longer and key == "sampling"):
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
