"""Finds the property for which a JSON schema does not compile. llguidance gives only the reason."""

import time
from collections.abc import Callable, Iterator
from typing import Any

from qvl.options.schemas import SCHEMA_MAPS, SUBSCHEMAS

MAX_SECONDS = 2  # a huge schema is searched for only this long


def _named_parts(schema: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Yield each property and definition with the names that lead to it, after the parts that it holds."""
    if isinstance(schema, list):
        for each in schema:
            yield from _named_parts(each, path)
    elif isinstance(schema, dict):
        for key, value in schema.items():
            if key in SUBSCHEMAS:
                yield from _named_parts(value, path)
            elif key in SCHEMA_MAPS and isinstance(value, dict):
                for name, part in value.items():
                    yield from _named_parts(part, (*path, name))
                    yield (*path, name), part


def _leads_somewhere(reference: Any, root: Any) -> bool:
    """Return whether a `$ref` points to a part of the schema."""
    if not (isinstance(reference, str) and reference.startswith("#")):
        return False
    for step in reference.split("/")[1:]:
        root = root.get(step) if isinstance(root, dict) else None
    return root is not None


def _without_references(part: Any, root: dict[str, Any]) -> Any:
    """Return a part that can be compiled alone. A valid reference becomes a constant: its target is tried by itself."""
    if isinstance(part, list):
        return [_without_references(each, root) for each in part]
    if not isinstance(part, dict):
        return part
    if _leads_somewhere(part.get("$ref"), root):
        return {"const": part["$ref"]}
    return {key: _without_references(value, root) for key, value in part.items()}


def faulty_property(schema: dict[str, Any], fault: str, fault_of: Callable[[Any], str]) -> str:
    """Return the dotted name of the innermost property that alone gives the schema's `fault`, or "" if none does."""
    deadline = time.monotonic() + MAX_SECONDS
    for path, part in _named_parts(schema, ()):
        if (own := fault_of(_without_references(part, schema))) and fault.startswith(own):
            return ".".join(path)
        if time.monotonic() > deadline:
            break
    return ""
