"""Helpers for the dialects that translate their bodies into OpenAI's chat form, which then validates the values.

A key that a dialect does not know is passed on. So qvl's own settings work in each, and the rest get a warning.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from qvl.media.data_urls import as_url
from qvl.server.dialects.reply import Json
from qvl.server.errors import ApiError
from qvl.server.policy import MAX_MESSAGES


def refusal(place: str, advice: str) -> ApiError:
    return ApiError(f"{place}: {advice}", param=place)


def listed(value: Any, place: str) -> Iterator[tuple[str, Any]]:
    """Yield each item of a list with its place, for errors. Null is an empty list."""
    if not isinstance(value, list | None) or len(value or ()) > MAX_MESSAGES:
        raise refusal(place, f"give a list of at most {MAX_MESSAGES:,} items")
    return ((f"{place}.{number}", each) for number, each in enumerate(value or ()))


def taken_object(given: Json, key: str) -> Json:
    """Remove a key whose value is an object, and return that without its nulls. A missing one is empty."""
    if not isinstance(value := given.pop(key, None), dict | None):
        raise refusal(key, "give a JSON object")
    return {name: each for name, each in (value or {}).items() if each is not None}


def renamed(given: Json, **names: str) -> Json:
    """Return a body with some keys under OpenAI's names. `names` maps each to its new name."""
    return {names.get(key, key): value for key, value in given.items() if value is not None}


def without(given: Json, *keys: str) -> Json:
    return {key: value for key, value in given.items() if key not in keys}


def merged(given: Json, translated: Json) -> Json:
    """Return a body's remaining keys, and the translated ones that are set. A key that is replaced is reported."""
    translated = {key: value for key, value in translated.items() if value not in (None, "", [], {})}
    replaced = [key for key, value in translated.items() if given.get(key) not in (None, value)]
    return given | translated | {f"own {key}": True for key in replaced}


def as_paragraphs(parts: list[Json]) -> list[Json]:
    """End each text that another follows with a line break, since a chat template joins them with nothing."""
    for before, part in pairwise(parts):
        if before["type"] == part["type"] == "text" and not before["text"].endswith("\n"):
            before["text"] += "\n"
    return parts


def offered(tools: list[Json], function_types: tuple[str | None, ...]) -> tuple[list[Json], Json]:
    """Return the tools that are functions, and a key to report for each other type, such as a provider's web search."""
    functions = [each for each in tools if each.get("type") in function_types]
    return functions, {
        f"tool of the type {each.get('type')}": True for each in tools if each.get("type") not in function_types
    }


def objects(value: Any, place: str) -> list[Json]:
    for at, each in listed(value, place):
        if not isinstance(each, dict):
            raise refusal(at, "give a JSON object")
    return value or []


def media_part(source: str, **options: Any) -> Json:
    """Return the part for a picture or a document, from its URL or its bare base64."""
    return {"type": "image_url", "image_url": {"url": as_url(source), **options}}


def schema_format(schema: Any, **more: Any) -> Json:
    return {"type": "json_schema", "json_schema": {"schema": schema, **more}}
