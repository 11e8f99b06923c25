"""`--fields`: a short way to write the JSON schema of a flat record, as in "number, date:date, total:number"."""

import re
from typing import Any

from qvl.errors import QvlError

PROMPT = "Read these fields from the document. Give null for a field that it does not have."  # unless -p gives one
_TYPES: dict[str, dict[str, Any]] = {
    "text": {"type": ["string", "null"]},
    "number": {"type": ["number", "null"]},
    "integer": {"type": ["integer", "null"]},
    "date": {"type": ["string", "null"], "format": "date", "description": "YYYY-MM-DD"},
    "boolean": {"type": ["boolean", "null"]},
    "list": {"type": "array", "items": {"type": "string"}},
}
_SPELLINGS = {"": "text", "string": "text", "str": "text", "float": "number", "int": "integer", "bool": "boolean"}
_BRACKETS = r"\([^()]*\)|\[[^\[\]]*\]"  # a comma or a colon inside them separates nothing


def _schema_of(name: str, kind: str) -> dict[str, Any]:
    listed = re.fullmatch(rf"(?:enum)?\s*({_BRACKETS})", kind, re.IGNORECASE)
    values = [each.strip(" '\"") for each in (re.split("[|,]", listed[1][1:-1]) if listed else kind.split("|"))]
    values = [*dict.fromkeys(each for each in values if each and each != "null")]
    first = values[0].lower() if values else ""
    if len(values) < 2 and not listed and (schema := _TYPES.get(_SPELLINGS.get(first, first))):
        return schema
    if len(values) > 1 or "|" in kind:
        return {"enum": [*values, None]}
    raise QvlError(
        f"--fields gives {name} the type {kind!r}; choose from {', '.join(_TYPES)}, or list its values, as in EUR|USD"
    )


def schema_of_fields(fields: str) -> dict[str, Any]:
    """Return the schema. A value may be null, or the model would have to invent one that a document lacks."""
    properties = {}
    for field in filter(str.strip, re.findall(f"(?:{_BRACKETS}|[^,;\n\uff0c\u3001])+", fields)):
        parts = re.match(f"((?:{_BRACKETS}|[^:=\uff1a])*).?(.*)", field, re.DOTALL)
        assert parts
        name, kind = (each.strip() for each in parts.groups())
        if "|" in re.sub(_BRACKETS, "", name):
            raise QvlError(f"--fields has the values {name} without a name; write them like currency:EUR|USD")
        if not name or name in properties:
            raise QvlError(f"--fields has {f'{name} twice' if name else 'a field with no name'}; name each field once")
        properties[name] = _schema_of(name, kind)
    if not properties:
        raise QvlError('--fields names no field; write them like "number, date:date, total:number"')
    return {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}
