"""`Conversation`: what the library, the command and every dialect of the server ask a model about."""

import contextlib
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any, Literal, NamedTuple, TypeAlias

from qvl.inputs.tools import ToolOptions
from qvl.media.sources import Attachment

Role: TypeAlias = Literal["system", "user", "assistant", "tool"]
Part: TypeAlias = str | Attachment

# The role for each name that a message may give.
ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
}


class Call(NamedTuple):
    """A call of a tool in an earlier turn."""

    name: str
    arguments: Any  # a mapping, or else whatever was given in its place
    id: str = ""

    @staticmethod
    def of(name: str, arguments: Any, id: str = "", parse: Callable[[str], Any] = json.loads) -> "Call":
        """Return a call whose arguments may be JSON text. Chat templates write them themselves, so they are parsed."""
        if arguments and isinstance(arguments, str):
            with contextlib.suppress(ValueError, RecursionError):
                arguments = parse(arguments)
        return Call(name, arguments or {}, id)


@dataclass(frozen=True)
class Turn:
    """One message."""

    role: Role
    parts: Sequence[Part] = ()
    reasoning: str | None = None
    calls: Sequence[Call] = ()
    call_id: str | None = None  # of the call that a tool's message answers
    name: str | None = None  # of that tool, or of the speaker
    extras: Mapping[str, Any] = field(default_factory=dict)  # other keys for the chat template

    @property
    def attachments(self) -> list[Attachment]:
        return [part for part in self.parts if not isinstance(part, str)]

    @property
    def plain_text(self) -> str | None:
        """The turn's text, or None if it also has media, reasoning or calls."""
        if self.attachments or self.reasoning or self.calls:
            return None
        return "".join(part for part in self.parts if isinstance(part, str))

    def with_attachments(self, change: Callable[[Attachment], Attachment]) -> "Turn":
        """Return a copy in which each attachment is changed, as by opening it."""
        return replace(self, parts=[part if isinstance(part, str) else change(part) for part in self.parts])


@dataclass(frozen=True)
class Conversation:
    """The turns so far, and the tools that the next may call. A final assistant turn is continued."""

    turns: Sequence[Turn] = ()
    tools: ToolOptions = field(default_factory=ToolOptions)
    raw: bool = False  # whether its one turn, or `tokens`, is the whole prompt, with no chat template
    parse_special: bool = False  # whether control-token text becomes control tokens
    tokens: Sequence[int] | None = None  # a raw prompt's token ids, in place of turns

    @property
    def continued(self) -> Turn | None:
        """The final assistant turn, if there is one."""
        return self.turns[-1] if self.turns and self.turns[-1].role == "assistant" else None

    @property
    def has_begun_answer(self) -> bool:
        return self.continued is not None and any(self.continued.parts)


def joined(parts: Iterable[Part]) -> list[Part]:
    """Return the parts with each run of texts as one, and with no empty text."""
    result: list[Any] = []
    for is_text, group in groupby(parts, lambda part: isinstance(part, str)):
        run = [*group]
        result += filter(None, ["".join(map(str, run))]) if is_text else run
    return result


def in_call_order(turns: Iterable[Turn]) -> list[Turn]:
    """Return the turns with the results of tools in the order of their calls.

    The APIs pair a result with its call by an id, or in Ollama by the tool's name, but a prompt has only their order.
    """
    ordered: list[Turn] = []
    for role, run in groupby(turns, lambda turn: turn.role):
        following = [*run]
        if role == "tool" and ordered:
            calls = ordered[-1].calls
            by_id = all(turn.call_id for turn in following)
            places = {call.id if by_id else call.name: place for place, call in enumerate(calls)}
            if len(places) == len(calls):
                with contextlib.suppress(KeyError):  # a result that answers none of the calls
                    following = sorted(following, key=lambda turn: places[(turn.call_id if by_id else turn.name) or ""])
        ordered += following
    return ordered
