"""What is the same for every item of a run, and the record of that which each row carries."""

import dataclasses
import json
import secrets
from typing import Any, NamedTuple

from qvl.batch.items import digest_of, file_digest
from qvl.engine.model import Model
from qvl.engine.schemas import plain_schema
from qvl.engine.settings import Settings
from qvl.engine.wording import Wording
from qvl.errors import QvlError

_CONSTRAINTS = ("json_schema", "show_schema", "regex", "choices")
_MEANINGS = {"model": "model or adapter", "prompt": "prompt or chat template", "budget": "budget of tokens"}


class Job(NamedTuple):
    loading: dict[str, Any]  # for `qvl.load`
    wording: Wording
    options: dict[str, Any]  # for `Model.generate`
    run: dict[str, Any]


def _stated(**values: Any) -> dict[str, Any]:
    """What is unset is left out, so that a setting which a later release adds makes no old file foreign."""
    return {name: value for name, value in values.items() if value is not None}


def describe_files(model: Model) -> dict[str, str | None]:
    """By their content, wherever they lie."""
    files = model._files
    adapters = [(file_digest(path), scale) for path, scale in files.adapters]
    return {
        "model": digest_of([*map(file_digest, files.model), *adapters]),
        "projector": digest_of([*map(file_digest, files.projector)]) if files.projector else None,
    }


def describe_settings(loading: dict[str, Any], wording: Wording, settings: Settings, per: str) -> dict[str, Any]:
    usual = vars(Settings(stop=[]))
    given = {
        name: value for name, value in vars(dataclasses.replace(settings, seed=-1)).items() if value != usual[name]
    }
    schema = {name: given.pop(name) for name in _CONSTRAINTS if name in given}
    if "json_schema" in schema:
        schema["json_schema"] = json.dumps(plain_schema(schema["json_schema"]))  # the order of its fields counts
    if "logit_bias" in given:
        given["logit_bias"] = {str(token): str(bias) for token, bias in given["logit_bias"].items()}
    words = {name: value for name, value in wording._asdict().items() if value}
    budget = ("image_min_tokens", "image_max_tokens", "video_max_tokens", "video_fps")
    return {
        "prompt": digest_of(words | _stated(template=loading["chat_template"])),
        "schema": digest_of(schema) if schema else None,
        "budget": {name: loading[name] for name in budget if (loading[name] or 0) > 0},
        "sampling": given,
        "precision": "/".join(filter(None, [loading["precision"], loading["cache_type_k"], loading["cache_type_v"]])),
        "per": per,
    }


def settle_run(
    described: dict[str, Any], settings: Settings, stored: dict[str, Any] | None, name: str
) -> dict[str, Any]:
    """With its seed: the one given, the one stored, or a new one. It must be the stored run, if there is one."""
    seed = 0 if not settings.temperature else settings.seed
    run = described | {"seed": seed if seed >= 0 else stored.get("seed") if stored else secrets.randbits(32)}
    for key, value in run.items() if stored else ():
        if stored and stored.get(key) != value:
            digested = key in ("model", "projector", "prompt", "schema")
            values = "" if digested else f" ({json.dumps(stored.get(key))} there, {json.dumps(value)} now)"
            raise QvlError(
                f"{name} holds results from another {_MEANINGS.get(key, key if key != 'per' else '--per')}{values}; "
                "give the earlier command to go on with it, or give -o another name"
            )
    return run
