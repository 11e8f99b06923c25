"""What it takes to go on with results that an earlier release began.

A run's record has digests, from which nothing can be read back. So qvl tries what that release would have
recorded for the same command.
"""

import contextlib
import os
from collections.abc import Callable, Sequence
from typing import Any

from qvl.batch.fields import Json, named_types, record_of, schema_of_fields, simple_schema
from qvl.batch.items import Input
from qvl.batch.job import BASE_SETTINGS
from qvl.batch.results import Results
from qvl.convert.cached import conversions_of
from qvl.engine.engine import Engine
from qvl.errors import QvlError
from qvl.files.names import parse_hub_name
from qvl.files.plain import exists


def began_unquantized(engine: Engine, digest: str | None, results: Results) -> bool:
    """Return whether the run may be from before a repository's safetensors were quantized by default."""
    name = parse_hub_name(str(engine.info.options.model))
    is_default = name and not name.quant and engine.info.files.model[0].is_relative_to(conversions_of(""))
    return bool(is_default and results.run and results.run.get("model") != digest)


def unadvised_options(engine: Engine, options: dict[str, Any], results: Results) -> dict[str, Any]:
    """Return the sampling defaults of a run from before qvl followed the advice of a model's makers, or nothing."""
    plain = {name: BASE_SETTINGS[name] for name in engine.info.advised_settings if options.get(name) is None}
    return plain if results.run and not plain.keys() & results.run.get("sampling", {}).keys() else {}


def schemas_of_fields(fields: str, is_recorded: Callable[[Json], bool]) -> tuple[Json, Json]:
    """Return the schema whose digest goes in the run's record, and the one to ask with.

    They differ for results that c86d94b began: it took all in brackets for choices, and asked for dates in ISO's form.
    """
    with contextlib.suppress(QvlError):
        properties = {name: simple_schema(name, kind) for name, kind in named_types(fields)}
        dates = {name: each | {"description": "YYYY-MM-DD"} for name, each in properties.items() if "format" in each}
        if is_recorded(recorded := record_of(properties | dates)):
            return recorded, record_of(properties)
    schema = schema_of_fields(fields)
    return schema, schema


def migrate_backslashes(inputs: Sequence[Input], results: Results) -> None:
    """Migrate earlier results from Windows, which have backslashes in their paths and in ids made from paths."""
    by_id = {each.id: each for each in inputs}
    changes = {}
    for old_id, entries in results.entries.items():
        given = by_id.get(old_id) or by_id.get(old_id.replace("\\", "/"))
        if not given or (given.id != old_id and given.id in results.entries):
            continue
        stale = [each for each in entries if each.source != given.files == tuple(map(_forward_slashed, each.source))]
        for entry, row in zip(stale, results.rows(stale), strict=True):
            changes[entry] = row | {"source": given.source, "id": given.id}
    results.replace(changes)


def _forward_slashed(path: str) -> str:
    """Replace backslashes with slashes, unless this is not Windows and they are part of an existing file's name."""
    return path if os.sep == "/" and exists(path) else path.replace("\\", "/")
