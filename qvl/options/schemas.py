"""Normalizes the JSON schemas that callers give (a mapping, JSON text or a Pydantic class), and parses the answers."""

import json
import logging
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from qvl.errors import QvlError

log = logging.getLogger("qvl")

Schema: TypeAlias = Mapping[str, Any] | str | type
# The Pydantic class of a structured answer. Before Python 3.13 only type checkers know of a default.
if TYPE_CHECKING:
    import typing_extensions

    Parsed = typing_extensions.TypeVar("Parsed", default=Any)
else:
    Parsed = TypeVar("Parsed")

_DECIMAL_PATTERN = "^(?!^[-+.]*$)"  # how Pydantic's patterns for a Decimal start; llguidance has no look-ahead
SCHEMA_MAPS = ("properties", "patternProperties", "$defs", "definitions")  # each maps names to schemas
SUBSCHEMAS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")  # each holds schemas
_ANNOTATIONS = {"$schema", "$id", "$comment", "title", "description"}
_KEYWORDS = {"type", "$ref", "enum", "const", "required", "pattern", "not", *SUBSCHEMAS, *SCHEMA_MAPS}


def plain_schema(schema: Schema) -> dict[str, Any]:
    """Return a schema as a plain dict, or raise `QvlError` if it is not a schema.

    Parts that llguidance cannot enforce are rewritten where that changes no parsed value.
    """
    is_class = isinstance(schema, type) and hasattr(schema, "model_json_schema")
    try:
        given = _schema_of_class(schema) if is_class else schema
        plain = json.loads(given if isinstance(given, str) else json.dumps(given, default=dict))
        if isinstance(plain, dict) and plain.keys() - _ANNOTATIONS and not plain.keys() & _KEYWORDS:
            raise QvlError(f'json_schema has no "type", so it allows anything; give a schema, not {str(given)[:60]}')
        if isinstance(plain, dict):
            return rewritten(plain, lambda part: _narrowed(part, closed=is_class))
    except (ValueError, TypeError, RuntimeError) as error:
        raise QvlError(f"json_schema is not JSON ({error}); give a JSON schema, or a Pydantic class") from None
    raise QvlError(f'json_schema is {str(schema)[:60]}; give an object such as {{"type": "object"}}, or {{}} for any')


def _schema_of_class(model: Any) -> dict[str, Any]:
    """Return the JSON schema of a Pydantic class."""
    from pydantic.json_schema import GenerateJsonSchema

    class Generator(GenerateJsonSchema):
        def decimal_schema(self, schema: Any) -> dict[str, Any]:
            """Allow a Decimal only as a number, because its other form would allow any string at all."""
            given = super().decimal_schema(schema)
            return next((each for each in given.get("anyOf", ()) if each.get("type") == "number"), given)

    return model.model_json_schema(schema_generator=Generator)


def rewritten(schema: Any, change: Callable[[dict[str, Any]], dict[str, Any]]) -> Any:
    """Return a copy of a schema in which `change` has been applied at every depth, from the outside in."""
    if isinstance(schema, list):
        return [rewritten(each, change) for each in schema]
    if not isinstance(schema, dict):
        return schema
    result = change(dict(schema))
    for key, value in result.items():
        if key in SUBSCHEMAS:
            result[key] = rewritten(value, change)
        elif key in SCHEMA_MAPS and isinstance(value, dict):
            result[key] = {name: rewritten(each, change) for name, each in value.items()}
    return result


def _narrowed(result: dict[str, Any], closed: bool) -> dict[str, Any]:
    """Remove a Decimal's string form from one part of a schema.

    `closed` is for a Pydantic class, which would discard a set's repeats and any keys that it does not list. It drops
    `uniqueItems`, and forbids additional properties unless the schema says otherwise.
    """
    if isinstance(branches := result.get("anyOf"), list):  # a Decimal may always be written as a number
        patterns = [str(each.get("pattern")) if isinstance(each, dict) else "" for each in branches]
        kept = [
            each for each, pattern in zip(branches, patterns, strict=True) if not pattern.startswith(_DECIMAL_PATTERN)
        ]
        result["anyOf"] = kept or branches
    if closed:
        result.pop("uniqueItems", None)
    if closed and "properties" in result:
        result.setdefault("additionalProperties", False)
    return result


def listed_values(schema: Schema) -> set[str]:
    """Return the values that a schema's `enum` and `const` list, at any depth, as JSON."""
    values: set[str] = set()

    def collect(part: dict[str, Any]) -> dict[str, Any]:
        values.update(map(json.dumps, [part["const"]] if "const" in part else part.get("enum", ())))
        return part

    rewritten(plain_schema(schema), collect)
    return values


def _as_text(part: dict[str, Any]) -> dict[str, Any]:
    """Make one part of a schema a plain string, if it is a number or a date."""
    types = part.get("type")
    if part.get("format") == "date":
        del part["format"]
    elif isinstance(types, list | str) and not part.keys() & {"enum", "const"}:
        names = [
            "string" if each in ("number", "integer") else each
            for each in ([types] if isinstance(types, str) else types)
        ]
        part["type"] = names[0] if isinstance(types, str) else names
    return part


def instruction(schema: Schema, as_printed: bool) -> str:
    """Return the text that shows the schema to the model in the prompt.

    Constrained decoding alone would force field names on the model whose meaning it never saw. With `as_printed`,
    numbers and dates are shown as strings, since a model that is asked for text copies, and does not convert.
    """
    plain = rewritten(plain_schema(schema), _as_text) if as_printed else plain_schema(schema)
    if plain in ({}, {"type": "object"}):
        return "Answer in JSON."
    shown = json.dumps(plain, ensure_ascii=False)
    # A model that converts 03/04/2025 itself would guess in silence.
    advice = "\nCopy a document's dates as they are printed." * ('"format": "date"' in shown)
    return f"Answer in JSON that follows this schema:\n{shown}{advice}"


def parsed(text: str, schema: Schema) -> Any:
    """Return a complete answer's value, or None with a warning if it is refused, as by a Pydantic validator."""
    try:
        return schema.model_validate_json(text) if isinstance(schema, type) else json.loads(text)  # type: ignore[attr-defined]
    except (ValueError, RecursionError) as error:
        log.warning("the answer follows the schema, and still cannot be parsed: %s", error)
        return None
