"""JSON schemas as callers give them: a mapping, its JSON text, or a Pydantic class."""

import json
import logging
from collections.abc import Mapping
from typing import Any, TypeAlias

from qvl.errors import QvlError

log = logging.getLogger("qvl")

Schema: TypeAlias = Mapping[str, Any] | str | type

_DECIMAL = "^(?!^[-+.]*$)"  # how Pydantic's patterns for a Decimal start; llguidance has no look-ahead
_NAME_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")  # their keys are names, not keywords
_HOLD_SCHEMAS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")
_REMARKS = {"$schema", "$id", "$comment", "title", "description"}
_KEYWORDS = {"type", "$ref", "enum", "const", "required", "pattern", "not", *_HOLD_SCHEMAS, *_NAME_SCHEMAS}


def plain_schema(schema: Schema) -> dict[str, Any]:
    """One that llguidance can follow, where a rewriting that changes no parsed value makes it so."""
    is_class = isinstance(schema, type) and hasattr(schema, "model_json_schema")
    try:
        given = _schema_of_class(schema) if is_class else schema
        plain = json.loads(given if isinstance(given, str) else json.dumps(given, default=dict))
        if isinstance(plain, dict) and plain.keys() - _REMARKS and not plain.keys() & _KEYWORDS:
            raise QvlError(f'json_schema has no "type", so it allows anything; give a schema, not {str(given)[:60]}')
        if isinstance(plain, dict):
            return _narrowed(plain, closed=is_class)
    except (ValueError, TypeError, RuntimeError) as error:
        raise QvlError(f"json_schema is not JSON ({error}); give a JSON schema, or a Pydantic class") from None
    raise QvlError(f'json_schema is {str(schema)[:60]}; give an object such as {{"type": "object"}}, or {{}} for any')


def _schema_of_class(model: Any) -> dict[str, Any]:
    from pydantic.json_schema import GenerateJsonSchema

    class Generator(GenerateJsonSchema):
        def decimal_schema(self, schema: Any) -> dict[str, Any]:
            """As a number only: its other form is any string at all."""
            given = super().decimal_schema(schema)
            return next((each for each in given.get("anyOf", ()) if each.get("type") == "number"), given)

    return model.model_json_schema(schema_generator=Generator)


def _narrowed(schema: Any, closed: bool) -> Any:
    """`closed` is for a class, which would throw away a set's repeats, and keys that it does not list."""
    if isinstance(schema, list):
        return [_narrowed(each, closed) for each in schema]
    if not isinstance(schema, dict):
        return schema
    result = dict(schema)
    if isinstance(branches := result.get("anyOf"), list):  # a Decimal may always be written as a number
        patterns = [str(each.get("pattern")) if isinstance(each, dict) else "" for each in branches]
        kept = [each for each, pattern in zip(branches, patterns, strict=True) if not pattern.startswith(_DECIMAL)]
        result["anyOf"] = kept or branches
    for key, value in result.items():
        if key in _HOLD_SCHEMAS:
            result[key] = _narrowed(value, closed)
        elif key in _NAME_SCHEMAS and isinstance(value, dict):
            result[key] = {name: _narrowed(each, closed) for name, each in value.items()}
    if closed:
        result.pop("uniqueItems", None)
    if closed and "properties" in result:
        result.setdefault("additionalProperties", False)
    return result


def instruction(schema: Schema) -> str:
    """What the model is told. A constraint alone would force names on it whose meaning it never saw."""
    plain = plain_schema(schema)
    if plain in ({}, {"type": "object"}):
        return "Answer in JSON."
    return f"Answer in JSON that follows this schema:\n{json.dumps(plain, ensure_ascii=False)}"


def parsed(text: str, schema: Schema) -> Any:
    """A whole answer's value. None if a check that no schema can state refuses it."""
    try:
        return schema.model_validate_json(text) if isinstance(schema, type) else json.loads(text)  # type: ignore[attr-defined]
    except (ValueError, RecursionError) as error:
        log.warning("the answer follows the schema, and still cannot be parsed: %s", error)
        return None
