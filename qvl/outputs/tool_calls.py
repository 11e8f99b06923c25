"""Tool calls, which Qwen's models write between <tool_call> tags. `qvl.outputs.tool_formats` has the forms within those."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from qvl.text.markup import CALL_END, CALL_START
from qvl.text.stream import TextStream

_OPENING = re.compile(rf"\s*{CALL_START}\s*")
_CLOSING = re.compile(rf"\s*{CALL_END}")


class ToolCall(NamedTuple):
    name: str
    arguments: str  # JSON


@dataclass(frozen=True)
class ToolFormat:
    """A tool, and the form in which a model writes a call to it."""

    name: str
    schema: Mapping[str, Any]  # of its arguments
    strict: bool = False
    enforced: bool = True  # else any arguments may be written, and the schema only helps to read them

    @property
    def head(self) -> str:
        """How a call starts."""
        raise NotImplementedError

    def rules(self, label: str) -> list[str]:
        """The grammar of what follows its head: the rule `label`, and others whose names start with that."""
        raise NotImplementedError

    def read(self, text: str) -> tuple[str, str] | None:
        """From the text after its head: the arguments as JSON, and the rest. None if they were cut off."""
        raise NotImplementedError


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def call_rules(tool_formats: Sequence[ToolFormat], required: bool, several: bool, otherwise: str | None) -> str:
    """A grammar for an answer that may call these tools. Unless a call is `required`, the answer may follow the rule
    `otherwise`, or if there is none say anything before or in place of one.
    """
    calls = f'call ("\\n" "{CALL_START}" call)* "\\n"?' if several else "call"
    if required or otherwise:
        rules = [f'"{CALL_START}" {calls}'] if required else [f'"{CALL_START}" {calls} | other', f"other: {otherwise}"]
    else:
        rules = [f"TEXT | lead {calls}", f'lead[lazy]: TEXT "{CALL_START}"', "TEXT: /(?s:.*)/"]
    bodies = " | ".join(f"{as_json(each.head)} tool_{number}" for number, each in enumerate(tool_formats))
    rules.append(f'call: "\\n"? ({bodies}) "\\n"? "{CALL_END}"')
    return "\n".join(
        [*rules, *(rule for number, each in enumerate(tool_formats) for rule in each.rules(f"tool_{number}"))]
    )


class ToolCallParser:
    """Parts an answer that follows `call_rules` into its text, as it comes, and its calls, at the end."""

    def __init__(self, tool_formats: Sequence[ToolFormat], only_at_start: bool) -> None:
        """`only_at_start` is for an answer that is either calls or JSON, whose strings may hold any text."""
        self._before = TextStream([CALL_START])
        self._whole = ""
        self._given = 0
        self._tool_formats = tool_formats
        self._only_at_start = only_at_start

    def add(self, text: str) -> str:
        """The text that is now sure to be no part of a call."""
        self._whole += text
        if self._only_at_start and not CALL_START.startswith(self._whole[: len(CALL_START)]):
            sure = self._whole[self._given :]
        else:
            sure = self._before.add(text.encode())
        self._given += len(sure)
        return sure

    def finish(self) -> tuple[str, list[ToolCall]]:
        """A call that was cut off is no call, and comes as text."""
        rest = self._whole[self._given :]
        calls = []
        while opening := _OPENING.match(rest):
            tool_format = next((each for each in self._tool_formats if rest.startswith(each.head, opening.end())), None)
            read = tool_format and tool_format.read(rest[opening.end() + len(tool_format.head) :])
            if not (tool_format and read and (closing := _CLOSING.match(read[1]))):
                break
            calls.append(ToolCall(tool_format.name, read[0]))
            rest = read[1][closing.end() :]
        return "" if calls and rest.isspace() else rest, calls
