"""Declares an option once, as a dataclass field. Its check, its flags and its request keys come from that."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from qvl.options.checks import checked_integer, checked_number


class Option(NamedTuple):
    """All that is declared about one option."""

    default: Any
    kind: type | None  # int, float, bool or str; None for a value with a structure of its own
    help: str
    flags: Sequence[str]
    group: str  # the section of `--help` that lists the flags
    metavar: str
    minimum: float
    maximum: float
    request_keys: Sequence[str]  # the keys of a request's JSON body that the server passes on unchanged

    def checked(self, name: str, value: Any) -> Any:
        """Return a number as its declared type, or raise an error if it is out of bounds. Other values pass."""
        if value is None and self.default is None:
            return None
        if self.kind is int:
            return checked_integer(name, value, int(self.minimum))
        if self.kind is float:
            return checked_number(name, value, self.minimum, self.maximum)
        return value


def option(
    default: Any,
    kind: type | None,
    help: str,
    flags: str = "",
    *,
    group: str = "",
    metavar: str = "",
    minimum: float = -math.inf,
    maximum: float = math.inf,
    keys: str = "",
) -> Any:
    """Return a dataclass field for an option. `flags` and `keys` list their spellings with spaces between them."""
    metavar = metavar or ("N" if kind is int else "X" if kind is float else "")
    declared = Option(default, kind, help, flags.split(), group, metavar, minimum, maximum, keys.split())
    if isinstance(default, dict):
        return dataclasses.field(default_factory=dict, metadata={"option": declared})
    return dataclasses.field(default=default, metadata={"option": declared})


def options_of(declaring_class: type) -> dict[str, Option]:
    """Return the options of `Settings` or `LoadOptions` by name, in the order of their declaration."""
    return {each.name: each.metadata["option"] for each in dataclasses.fields(declaring_class) if each.metadata}
