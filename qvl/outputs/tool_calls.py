"""The grammar and the parser for tool calls, which Qwen's models write between <tool_call> tags.

The formats inside the tags are in `qvl.outputs.tool_formats`.
"""

import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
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


class CallDelta(NamedTuple):
    """What a token added to a call that is being streamed. The first has the tool's name, and the others ""."""

    name: str
    arguments: str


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

    def read(self, text: str) -> tuple[str, str | None]:
        """Parse the text after the head into the arguments as JSON, and the rest, which is None until they have ended.

        Until then only the start of the JSON is returned, as far as no further text can change it.
        """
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
    """Splits an answer that follows `call_rules` into its text and its calls, as it is written.

    `only_at_start` is for an answer that is either calls or JSON, whose strings may hold any text, even a call's tag.
    """

    def __init__(self, tool_formats: Sequence[ToolFormat], only_at_start: bool) -> None:
        self._tool_formats = tool_formats
        self._only_at_start = only_at_start
        self._text_before_calls = TextStream([CALL_START])
        self._held = ""  # what follows the text that has been returned, and the calls that have ended
        self._returned: int | None = None  # characters of the open call's arguments; None before its name
        self._is_all_text = False
        self.calls: list[ToolCall] = []

    def add(self, text: str) -> tuple[str, list[CallDelta | ToolCall]]:
        """Take more of the answer. Return the text that is now known to be no call, and what the calls have gained."""
        self._held += text
        if self._only_at_start and not self.calls and not CALL_START.startswith(self._held[: len(CALL_START)]):
            self._is_all_text = True
        content = self._held if self._is_all_text else self._text_before_calls.add(text.encode())
        self._held = self._held[len(content) :]
        return content, [*self._read_calls()]

    def _read_calls(self) -> Iterator[CallDelta | ToolCall]:
        while opening := _OPENING.match(self._held):
            start = opening.end()
            if not (
                form := next((each for each in self._tool_formats if self._held.startswith(each.head, start)), None)
            ):
                return
            arguments, rest = form.read(self._held[start + len(form.head) :])
            if any(delta := CallDelta(form.name * (self._returned is None), arguments[self._returned :])):
                yield delta
            self._returned = len(arguments)
            if rest is None or not (closing := _CLOSING.match(rest)):
                return
            self._held = rest[closing.end() :]
            self._returned = None
            self.calls.append(ToolCall(form.name, arguments))
            yield self.calls[-1]

    def finish(self) -> str:
        """Return the text that was held back, which includes a call that was cut off."""
        return "" if self.calls and self._held.isspace() else self._held
