"""Helpers for the dialects that translate their bodies into OpenAI's chat form, which then validates the values.

A key that a dialect does not know is passed on. So qvl's own settings work in each, and the rest get a warning.
"""

from collections.abc import Iterator
from typing import Any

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


def media_part(source: str, **options: Any) -> Json:
    """Return the part for a picture or a document, from its URL or its bare base64."""
    url = source if ":" in source[:8] else f"data:;base64,{source}"
    return {"type": "image_url", "image_url": {"url": url, **options}}


def schema_format(schema: Any) -> Json:
    return {"type": "json_schema", "json_schema": {"schema": schema}}
