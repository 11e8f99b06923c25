"""Applies a model's chat template, adapting the messages to the form that the template expects."""

from collections.abc import Mapping
from functools import cached_property
from itertools import takewhile
from typing import Any

from qvl.errors import QvlError
from qvl.system.notices import logged_once
from qvl.text import sandbox
from qvl.text.markup import CALL_START

CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content + '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
THINKING_CHATML = CHATML + "{% if add_generation_prompt %}{{ '<think>\n' }}{% endif %}"
# Maps OpenAI's and Ollama's levels of `reasoning_effort` to the nearest of Qwen3.8's.
_NEAREST_EFFORTS = {"high": "xhigh", "max": "xhigh", "minimal": "low"}
_SENTINEL = "\ufdd1mark\ufdd1"  # put in a message to find where its text appears in the rendered output

# {"role": ..., "content": [{"type": "text", "text": ...} or {"type": "image", "video" or "audio"}, ...]}
Message = dict[str, Any]


def text_part(text: str) -> dict[str, Any]:
    return {"type": "text", "text": text}


class ChatTemplate:
    """A Jinja chat template. What it supports is found out by rendering probe messages.

    `origin` names the template in error messages, and `bos` and `eos` are the texts of those tokens.
    """

    def __init__(self, source: str, origin: str, bos: str, eos: str) -> None:
        self.source = source
        self._origin = origin
        self._tokens = {"bos_token": bos, "eos_token": eos}
        if fault := self._try_render(None).get("error"):
            raise self.error(f"does not compile ({fault})")

    def mentions(self, text: str) -> bool:
        """Return whether the template's source contains `text`."""
        return text in self.source

    def error(self, fault: str) -> QvlError:
        return QvlError(f"{self._origin} {fault}; --chat-template-file replaces it")

    def _try_render(self, messages: list[Message] | None, /, **extra_variables: Any) -> dict[str, str]:
        """Render in the sandbox, and return {"text": ...} or {"error": ...}. Without messages, only compile.

        A template that exceeds the sandbox's limits raises `QvlError`.
        """
        variables = messages and {
            "messages": messages,
            "add_generation_prompt": True,
            **self._tokens,
            **extra_variables,
        }
        result = sandbox.render(self.source, variables or None)
        if "excess" in result:
            verb = "writes" if result["excess"] == "text" else "takes"
            raise self.error(f"{verb} far more {result['excess']} than a template should, and was stopped")
        return result

    def _render(self, messages: list[Message], /, **extra_variables: Any) -> str:
        result = self._try_render(messages, **extra_variables)
        if "error" in result:
            raise self.error(f"refused these messages ({result['error']})")
        return result["text"]

    def _probe(self, content: Any) -> str:
        """Render one user message with this content, and return the text, or an empty string if the template fails."""
        return self._try_render([{"role": "user", "content": content}]).get("text", "")

    @cached_property
    def _takes_parts(self) -> bool:
        """Whether content may be a list of parts. A text model's template fails on one, or prints the list itself."""
        rendered = self._probe([text_part(_SENTINEL)])
        return _SENTINEL in rendered

    @cached_property
    def _takes_strings(self) -> bool:
        """Whether content may be a string. Some vision templates loop over its characters and print nothing."""
        return _SENTINEL in self._probe(_SENTINEL)

    @cached_property
    def _shows_late_system_messages(self) -> bool:
        """Whether a system message after the first message is rendered.

        Qwen3-VL's template drops it silently, and Qwen3.5's raises an error.
        """
        turns = zip(("user", "assistant", "system", "user"), ("?", "!", _SENTINEL, "?"), strict=True)
        messages = [{"role": role, "content": [text_part(text)]} for role, text in turns]
        return _SENTINEL in self._try_render([self._adapt(each, {}) for each in messages]).get("text", "")

    @property
    def _probe_message(self) -> Message:
        return self._adapt({"role": "user", "content": [text_part("?")]}, {})

    @cached_property
    def _tool_probe(self) -> str:
        tool = {"type": "function", "function": {"name": "f", "description": _SENTINEL, "parameters": {}}}
        return self._try_render([self._probe_message], tools=[tool]).get("text", "")

    @property
    def takes_tools(self) -> bool:
        """Whether the template renders tool definitions, and asks for tool calls in a format that qvl parses."""
        return _SENTINEL in self._tool_probe and CALL_START in self._tool_probe

    @property
    def uses_tagged_tool_calls(self) -> bool:
        """Whether tool calls use Qwen3.5's `<parameter=...>` tags instead of JSON."""
        return self.takes_tools and "<parameter=" in self._tool_probe

    def _adapt(self, message: Message, unplaced: Mapping[str, str]) -> Message:
        """Return a message with its content in the form that the template takes: a string or a list of parts.

        `unplaced` has the markers for the kinds of media that the template does not render. Those parts become text.
        """
        parts = [
            text_part(unplaced[part["type"]]) if part["type"] in unplaced else part
            for part in message["content"] or [text_part("")]  # templates may look at the first part
        ]
        if all(part["type"] == "text" for part in parts) and (self._takes_strings or not self._takes_parts):
            return message | {"content": "".join(part["text"] for part in parts)}
        return message | {"content": parts}

    def adapt_variables(self, variables: Mapping[str, Any]) -> dict[str, Any]:
        """Return a caller's template variables, replacing a rejected `reasoning_effort` with the nearest level."""
        effort = variables.get("reasoning_effort")
        if (
            isinstance(effort, str)
            and effort in _NEAREST_EFFORTS
            and "error" in self._try_render([self._probe_message], **variables)
        ):
            return {**variables, "reasoning_effort": _NEAREST_EFFORTS[effort]}
        return dict(variables)

    def render(
        self, messages: list[Message], markers: Mapping[str, str], variables: Mapping[str, Any], continues: bool
    ) -> str:
        """Render messages as prompt text, in which each picture, video or audio part appears as its kind's marker.

        If `continues` is set, a final assistant message is left open, so that generation continues it.
        """
        unplaced = {
            kind: marker
            for kind, marker in markers.items()
            if not (self._takes_parts and marker in self._probe([{"type": kind}]))
        }
        leading = [*takewhile(lambda message: message["role"] == "system", messages)]
        if len(leading) > 1 and not self._shows_late_system_messages:  # such as a system and a developer message
            content = [part for each in leading for part in (text_part("\n\n"), *each["content"])][1:]
            messages = [leading[0] | {"content": content}, *messages[len(leading) :]]
        if any(message["role"] == "system" for message in messages[1:]) and not self._shows_late_system_messages:
            logged_once("the chat template has no place for a system message after the first, so it is the user's")
            later = [each | {"role": "user"} if each["role"] == "system" else each for each in messages[1:]]
            messages = [messages[0], *later]
        *earlier, last = messages
        # The sentinel shows where an open message ends, and that the template does not drop the last message's text.
        marked = last | {"content": [*last["content"], text_part(_SENTINEL)]}
        adapted = [self._adapt(message, unplaced) for message in (*earlier, marked)]
        before, found, _ = self._render(adapted, add_generation_prompt=False, **variables).rpartition(_SENTINEL)
        if not found:
            raise self.error(f"leaves out the last message, whose role is {last['role']!r}")
        if last["role"] == "assistant" and continues:
            return before
        return self._render([*adapted[:-1], self._adapt(last, unplaced)], **variables)
