"""Reads a request's JSON key by key, in any dialect. Pydantic checks the values, and null counts as absent."""

import codecs
import functools
from collections.abc import Iterator
from typing import Annotated, Any, TypeAlias

from pydantic import Field, TypeAdapter, ValidationError
from pydantic_core import from_json

from qvl.inputs.builder import TOO_LONG
from qvl.server.errors import ApiError
from qvl.server.policy import MAX_JSON_VALUES, MAX_MESSAGES

Json: TypeAlias = dict[str, Any]
Count = Annotated[int, Field(ge=1, le=1 << 40)]
REQUIRED: Any = object()  # in place of a default

_adapter = functools.cache(TypeAdapter)


def list_of(kind: Any, most: int = MAX_MESSAGES) -> Any:
    """Return the type of a list whose check stops at the first bad item, since an error for each would take seconds."""
    return Annotated[list[kind], Field(fail_fast=True, max_length=most)]


def refusal(place: str, advice: str) -> ApiError:
    return ApiError(f"{place or 'the body'}: {advice}", param=place or None)


def parsed_json(data: bytearray) -> Any:
    """Parse a body, and free its bytes. Unlike `json`, this parser makes no text of the whole body first."""
    if sum(map(data.count, b",[{")) > MAX_JSON_VALUES:
        raise ApiError(f"the body has more than {MAX_JSON_VALUES:,} commas and brackets; send less", 413)
    del data[: len(codecs.BOM_UTF8) * data.startswith(codecs.BOM_UTF8)]
    try:
        return from_json(data, allow_inf_nan=False)
    except ValueError as error:
        advice = "send valid Unicode as UTF-8, with no NaN, nested at most 200 deep"
        raise ApiError(f"the body is not JSON ({error}); {advice}") from None
    finally:
        data.clear()


def length_of(value: Any) -> int:
    """Return the characters in a JSON value's strings and keys. Any other value counts as one."""
    if isinstance(value, dict | list):
        return sum(map(length_of, value)) + (length_of([*value.values()]) if isinstance(value, dict) else 0)
    return len(value) if isinstance(value, str) else 1


class Fields:
    """A JSON object in a body. Each key is taken out as it is read, so those that remain have had no effect."""

    def __init__(self, given: Any, place: str, body: "Body") -> None:
        if not isinstance(given, dict):
            raise refusal(place, "give a JSON object")
        self.unread: Json = {key: value for key, value in given.items() if value is not None}
        self.place = place
        self.body = body
        self._children: dict[str, Fields] = {}
        body.objects_read.append(self)

    def at(self, key: str | int) -> str:
        """Return the place of one of its keys, such as "messages.0.role"."""
        return f"{self.place}.{key}" if self.place else str(key)

    def __contains__(self, key: str) -> bool:
        return key in self.unread

    def holds(self, key: str, kind: Any) -> bool:
        """Return whether a key that has several forms has a value of this Python type."""
        return isinstance(self.unread.get(key), kind)

    def take(self, spellings: str, kind: Any = Any, default: Any = None, is_text: bool = True) -> Any:
        """Take out a key, and return its value as `kind`.

        `spellings` lists its names with spaces between them, and a dot reaches into an object. Unless it `is_text`, the
        value does not count towards the limit on a body's text.
        """
        found = {}
        for spelling in spellings.split():
            *outer, key = spelling.split(".")
            owner = functools.reduce(Fields.object, outer, self)
            if (value := owner.unread.pop(key, None)) is not None:
                self.body.count_text(value if is_text else "")
                found[owner.at(key)] = value if kind is Any else _checked(value, kind, owner.at(key))
        if not found and default is REQUIRED:
            raise refusal(self.at(spellings.split()[0]), "this key is required; add it")
        return agreed({place: each for place, each in found.items() if each != ""} or found) if found else default

    def text(self, spellings: str, default: Any = REQUIRED) -> str:
        return self.take(spellings, str, default)

    def skip(self, *keys: str) -> None:
        """Take out keys that only name or describe the object, and so need no warning."""
        for key in keys:
            self.unread.pop(key, None)

    def object(self, key: str) -> "Fields":
        """Return the object under a key. A missing one is empty."""
        if key not in self._children:
            self._children[key] = Fields(self.unread.pop(key, {}), self.at(key), self.body)
        return self._children[key]

    def items(self, key: str, most: int = MAX_MESSAGES) -> Iterator[tuple[str, Any]]:
        """Yield the place and the value of each item in the list under a key. A missing one is empty."""
        if not isinstance(listed := self.unread.pop(key, []), list) or len(listed) > most:
            raise refusal(self.at(key), f"give a list of at most {most:,} items")
        return ((f"{self.at(key)}.{number}", each) for number, each in enumerate(listed))

    def objects(self, key: str, most: int = MAX_MESSAGES) -> Iterator["Fields"]:
        return (Fields(each, place, self.body) for place, each in self.items(key, most))


class Body(Fields):
    """A whole body. It is refused as soon as more than `max_text` characters have been read, untokenized."""

    def __init__(self, given: Any, max_text: int) -> None:
        self.objects_read: list[Fields] = []
        self.without_effect: list[str] = []  # names of what was read, and will have no effect all the same
        self.characters = 0
        self._max_text = max_text
        super().__init__(given, "", self)

    def count_text(self, value: Any) -> None:
        self.characters += length_of(value)
        if self.characters > self._max_text:
            cause = f"the request has more than {self._max_text:,} characters of text"
            raise ApiError(f"{TOO_LONG}: {cause}; shorten it, or raise --ctx-size", code="context_length_exceeded")

    def release(self) -> None:
        """Let go of the objects, which refer to each other, so that their values need not wait for a GC pass."""
        for each in self.objects_read:
            each.unread.clear()


def agreed(found: Json) -> Any:
    """Return the one value that some keys have, which are given by their places, or None if there are none."""
    values = [*found.values()]
    if any(each != values[0] for each in values[1:]):
        first, *others = found
        raise refusal(first, f"it contradicts {' or '.join(others)}; leave one out")
    return values[0] if values else None


def _checked(value: Any, kind: Any, place: str) -> Any:
    if type(value) is kind:
        return value
    try:
        return _adapter(kind).validate_python(value)
    except ValidationError as error:
        # A union has an error for each of its members. The deepest is from the member that came closest to matching.
        deepest = max(error.errors(include_input=False), key=lambda each: len(each["loc"]))
        indices = "".join(f".{each}" for each in deepest["loc"] if isinstance(each, int))
        raise refusal(place + indices, deepest["msg"]) from None
