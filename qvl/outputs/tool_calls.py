"""The grammar and the parser for tool calls, which Qwen's models write between <tool_call> tags.

The formats inside the tags are in `qvl.outputs.tool_formats`.
"""

import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from qvl.text.markup import CALL_END, CALL_START
from qvl.text.stream import TextStream

_OPENING = re.compile(rf"\s*{CALL_START}\s*")
_CLOSING = re.compile(rf"\s*{CALL_END}")


class ToolCall(NamedTuple):
    """One parsed call of a tool."""

    name: str
    arguments: str  # a JSON object, as text


@dataclass(frozen=True)
class ToolFormat:
    """A tool, and the format in which a model writes a call to it."""

    name: str
    schema: Mapping[str, Any]  # the JSON schema of its arguments
    strict: bool = False  # OpenAI's `strict`: the arguments must follow the schema exactly
    enforced: bool = True  # if false, any arguments may be written, and the schema only helps to parse them

    @property
    def head(self) -> str:
        """The text that a call starts with, up to its arguments."""
        raise NotImplementedError

    def rules(self, label: str) -> list[str]:
        """Return the Lark rules for what follows the head: the rule `label`, and others whose names start with it."""
        raise NotImplementedError

    def read(self, text: str) -> tuple[str, str] | None:
        """Parse the text after the head into the arguments as JSON and the rest. Return None if it was cut off."""
        raise NotImplementedError


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _refuse_constant(constant: str) -> None:
    raise ValueError(f"{constant} is not JSON")


def _finite_or_text(number: str) -> float | str:
    return value if math.isfinite(value := float(number)) else number


def from_json(text: str) -> Any:
    """Parse a call's arguments, or one of them, into values that can be written as JSON again.

    A number that no float holds, such as the commit's name 52e4817, stays a string. NaN and Infinity are refused.
    """
    return json.loads(text, parse_constant=_refuse_constant, parse_float=_finite_or_text)


def call_rules(tool_formats: Sequence[ToolFormat], required: bool, several: bool, otherwise: str | None) -> str:
    """Return the grammar of an answer that may call these tools, once or `several` times.

    Unless a call is `required`, the answer may follow the rule `otherwise` instead. Without such a rule, any text may
    come before the calls or in their place.
    """
    calls = f'call ("\\n" "{CALL_START}" call)* "\\n"?' if several else "call"
    if required or otherwise:
        rules = [f'"{CALL_START}" {calls}'] if required else [f'"{CALL_START}" {calls} | other', f"other: {otherwise}"]
    else:
        rules = [f"TEXT | lead {calls}", f'lead[lazy]: TEXT "{CALL_START}"', "TEXT: /(?s:.*)/"]
    bodies = " | ".join(f"{as_json(each.head)} tool_{number}" for number, each in enumerate(tool_formats))
    rules.append(f'call: "\\n"? ({bodies}) "\\n"? "{CALL_END}"')
    for number, tool_format in enumerate(tool_formats):
        rules += tool_format.rules(f"tool_{number}")
    return "\n".join(rules)


class ToolCallParser:
    """Splits an answer that follows `call_rules` into its text, which is streamed, and its calls, parsed at the end.

    `only_at_start` is for an answer that is either calls or JSON, whose strings may hold any text, even a call's tag.
    """

    def __init__(self, tool_formats: Sequence[ToolFormat], only_at_start: bool) -> None:
        self._text_before_calls = TextStream([CALL_START])
        self._answer = ""
        self._emitted = 0  # how many characters of the answer `add` has returned
        self._tool_formats = tool_formats
        self._only_at_start = only_at_start

    def add(self, text: str) -> str:
        """Take more of the answer, and return the text that is now known to be no part of a call."""
        self._answer += text
        if self._only_at_start and not CALL_START.startswith(self._answer[: len(CALL_START)]):
            content = self._answer[self._emitted :]
        else:
            content = self._text_before_calls.add(text.encode())
        self._emitted += len(content)
        return content

    def finish(self) -> tuple[str, list[ToolCall]]:
        """Return the remaining text and the parsed calls. A call that was cut off is returned as text."""
        rest = self._answer[self._emitted :]
        calls = []
        while opening := _OPENING.match(rest):
            tool_format = next((each for each in self._tool_formats if rest.startswith(each.head, opening.end())), None)
            read = tool_format and tool_format.read(rest[opening.end() + len(tool_format.head) :])
            if not (tool_format and read and (closing := _CLOSING.match(read[1]))):
                break
            calls.append(ToolCall(tool_format.name, read[0]))
            rest = read[1][closing.end() :]
        return "" if calls and rest.isspace() else rest, calls
