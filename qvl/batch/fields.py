"""`--fields`: a short way to write a JSON schema, as in "date:date, total:number, items:[name, price:number]"."""

import re
from collections.abc import Iterator
from typing import Any, TypeAlias

from qvl.errors import QvlError

Json: TypeAlias = dict[str, Any]

PROMPT = "Read these fields from the document. Give null for a field that it does not have."  # unless -p gives one
_TYPES: dict[str, Json] = {
    "text": {"type": ["string", "null"]},
    "number": {"type": ["number", "null"]},
    "integer": {"type": ["integer", "null"]},
    "date": {"type": ["string", "null"], "format": "date"},
    "boolean": {"type": ["boolean", "null"]},
    "list": {"type": "array", "items": {"type": "string"}},
}
_SPELLINGS = {"": "text", "string": "text", "str": "text", "float": "number", "int": "integer", "bool": "boolean"}
_SEPARATOR = "[,;\n\uff0c\u3001]"
_COLON = "[:=\uff1a]"
_TYPED = rf"(?i){_COLON}\s*({'|'.join(filter(None, [*_TYPES, *_SPELLINGS]))})\b"


def _outside_brackets(text: str) -> str:
    """Return the text with "#" for each character inside brackets, where a comma or a colon separates nothing."""
    while (hidden := re.sub(r"\([^()\[\]]*\)|\[[^()\[\]]*\]", lambda found: "#" * len(found[0]), text)) != text:
        text = hidden
    return text


def named_types(fields: str) -> Iterator[tuple[str, str]]:
    """Yield each field's name, and what follows its colon."""
    for found in re.finditer(f"(?:(?!{_SEPARATOR}).)+", outside := _outside_brackets(fields)):
        colon = re.compile(_COLON).search(outside, *found.span())
        end = colon.start() if colon else found.end()
        name, kind = fields[found.start() : end].strip(), fields[end + 1 : found.end()].strip()
        if "|" in outside[found.start() : end]:
            raise QvlError(f"--fields has the values {name} without a name; write them like currency:EUR|USD")
        if colon or name:
            yield name, kind


def simple_schema(name: str, kind: str) -> Json:
    """Return the schema of a type's name, or of a list of choices."""
    listed = re.fullmatch(r"(?:enum)?\s*(\([^()]*\)|\[[^\[\]]*\])", kind, re.IGNORECASE)
    values = [each.strip(" '\"") for each in (re.split("[|,]", listed[1][1:-1]) if listed else kind.split("|"))]
    values = [*dict.fromkeys(each for each in values if each and each != "null")]
    first = values[0].lower() if values else ""
    if len(values) < 2 and not listed and (schema := _TYPES.get(_SPELLINGS.get(first, first))):
        return schema
    if len(values) > 1 or "|" in kind:
        return {"enum": [*values, None]}
    raise QvlError(
        f"--fields gives {name} the type {kind!r}; choose from {', '.join(_TYPES)}, list its values, as in EUR|USD, "
        "or the fields of its line items, as in [name, amount:number]"
    )


def _are_line_items(name: str, listed: str) -> bool:
    """Return whether square brackets hold fields, and not choices such as [EUR|USD], [EUR, USD] or ['paid', 'due']."""
    outside = _outside_brackets(listed)
    if re.search(_COLON, outside):
        return True
    if "|" in outside or listed.lstrip()[:1] in "'\"":
        return False
    if re.search(r"(?i)[^su]s\Z|item|line|list", name) or listed.strip() in (*_TYPES, *_SPELLINGS):
        return True
    if listed.isupper() or not re.search(r"[^\W\d]", listed):
        return False
    raise QvlError(
        f"--fields has {name}:[{listed}]; write choices like a|b, or give a line item's field a type, like [a:text, b]"
    )


def _schema_of(name: str, kind: str) -> Json:
    """Return the schema of a type, which may be line items, and may have a description in round brackets after it."""
    if (found := re.fullmatch(r"(?is)(?:list)?\s*\((.*)\)", kind)) and re.search(_TYPED, found[1]):
        kind = f"[{found[1]}]"
    opening = (at for at, each in enumerate(kind) if each == "(" and not _outside_brackets(kind[at:]).strip("#"))
    at = next(opening, 0)
    typed, described = kind[:at].strip(), kind[at + 1 : -1].strip()
    # In "net (EUR)|net (USD)", the brackets belong to a choice.
    if at and typed.lower() != "enum" and not ("|" in _outside_brackets(typed) and "(" in typed):
        return _schema_of(name, typed) | {"description": described}
    if (listed := re.fullmatch(r"(?i:list)?\s*\[(.*)\]", kind, re.DOTALL)) and _are_line_items(name, listed[1]):
        if [*named_types(listed[1])] in ([(each, "")] for each in (*_TYPES, *_SPELLINGS)):
            return {"type": "array", "items": simple_schema(name, listed[1].strip())}
        return {"type": ["array", "null"], "items": schema_of_fields(listed[1])}
    return simple_schema(name, kind)


def record_of(properties: Json) -> Json:
    return {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}


def schema_of_fields(fields: str) -> Json:
    """Return the schema. A value may be null, or the model would have to invent one that a document lacks."""
    if re.search(r"[\[\]]", _outside_brackets(fields)):
        raise QvlError(
            '--fields has a bracket without its partner; write line items like "items:[name, amount:number]"'
        )
    properties = {}
    for name, kind in named_types(fields):
        if not kind and (found := re.fullmatch(r"(?s)(.+?)\s*([(\[].*[)\]])", name)) and re.search(_TYPED, found[2]):
            name, kind = found.groups()  # line items without their colon
        if not name or name in properties:
            raise QvlError(f"--fields has {f'{name} twice' if name else 'a field with no name'}; name each field once")
        properties[name] = _schema_of(name, kind)
    if not properties:
        raise QvlError('--fields names no field; write them like "number, date:date, total:number"')
    return record_of(properties)
