"""Builds pypdf's objects from plain values."""

import zlib
from typing import Any

from pypdf import PdfWriter
from pypdf.generic import ArrayObject, DictionaryObject, NameObject, NumberObject, PdfObject, StreamObject


def as_pdf(value: Any) -> Any:
    """Convert dicts, lists, integers and names to pypdf's objects."""
    if isinstance(value, PdfObject):
        return value
    if isinstance(value, dict):
        return DictionaryObject({NameObject(f"/{key}"): as_pdf(each) for key, each in value.items()})
    if isinstance(value, list):
        return ArrayObject(map(as_pdf, value))
    return NameObject(value) if isinstance(value, str) else NumberObject(value)


def added(writer: PdfWriter, entries: dict[str, Any], data: bytes | None = None) -> PdfObject:
    """Add a dictionary, or a stream with `data`, to the file, and return the reference to it."""
    new = as_pdf(entries)
    if data is not None:
        new = StreamObject()
        new.set_data(data if "Filter" in entries else zlib.compress(data))
        new.update(as_pdf({"Filter": "/FlateDecode"} | entries))
    return writer._add_object(new)  # noqa: SLF001 (pypdf has no public way to add an object)


def copied(value: PdfObject | None) -> DictionaryObject:
    """Return a copy of a dictionary that other pages may share, or an empty one."""
    found = None if value is None else value.get_object()
    return DictionaryObject(found if isinstance(found, dict) else {})
