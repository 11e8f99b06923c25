"""Chat templates: fitting messages to what each one expects."""

import logging
from collections.abc import Mapping
from functools import cached_property, lru_cache
from typing import Any

from qvl.errors import QvlError
from qvl.text import sandbox
from qvl.text.markup import CALL_START

log = logging.getLogger("qvl")

CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content + '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
THINKING_CHATML = CHATML + "{% if add_generation_prompt %}{{ '<think>\n' }}{% endif %}"
_NEAREST_EFFORTS = {"high": "xhigh", "max": "xhigh", "minimal": "low"}  # from OpenAI's and Ollama's to Qwen3.8's
_MARK = "\ufdd1mark\ufdd1"  # finds a message's text in the output

# {"role": ..., "content": [{"type": "text", "text": ...} or {"type": "image", "video" or "audio"}, ...]}
Message = dict[str, Any]


@lru_cache(64)
def _warn_once(message: str) -> None:
    log.warning("%s", message)


class ChatTemplate:
    def __init__(self, source: str, origin: str, bos: str, eos: str) -> None:
        self._source = source
        self._origin = origin
        self._tokens = {"bos_token": bos, "eos_token": eos}
        if fault := self._ask(None).get("error"):
            raise self.error(f"does not compile ({fault})")

    def mentions(self, text: str) -> bool:
        return text in self._source

    def error(self, fault: str) -> QvlError:
        return QvlError(f"{self._origin} {fault}; --chat-template-file replaces it")

    def _ask(self, messages: list[Message] | None, /, **others: Any) -> dict[str, str]:
        variables = messages and {"messages": messages, "add_generation_prompt": True, **self._tokens, **others}
        answer = sandbox.render(self._source, variables or None)
        if "excess" in answer:
            verb = "writes" if answer["excess"] == "text" else "takes"
            raise self.error(f"{verb} far more {answer['excess']} than a template should, and was stopped")
        return answer

    def _render(self, messages: list[Message], /, **others: Any) -> str:
        answer = self._ask(messages, **others)
        if "error" in answer:
            raise self.error(f"refused these messages ({answer['error']})")
        return answer["text"]

    def _try(self, content: Any) -> str:
        return self._ask([{"role": "user", "content": content}]).get("text", "")

    @cached_property
    def _takes_parts(self) -> bool:
        """A text model's template fails on a list of parts, or prints the list."""
        rendered = self._try([{"type": "text", "text": _MARK}])
        return _MARK in rendered

    @cached_property
    def _takes_strings(self) -> bool:
        """Some vision templates loop over a string's characters, and print nothing."""
        return _MARK in self._try(_MARK)

    @cached_property
    def _shows_late_system_messages(self) -> bool:
        """Qwen3-VL's drops them without a word, and Qwen3.5's refuses them."""
        turns = zip(("user", "assistant", "system", "user"), ("?", "!", _MARK, "?"), strict=True)
        messages = [{"role": role, "content": [{"type": "text", "text": text}]} for role, text in turns]
        return _MARK in self._ask([self._adapt(each, {}) for each in messages]).get("text", "")

    @property
    def _question(self) -> Message:
        return self._adapt({"role": "user", "content": [{"type": "text", "text": "?"}]}, {})

    @cached_property
    def _with_a_tool(self) -> str:
        tool = {"type": "function", "function": {"name": "f", "description": _MARK, "parameters": {}}}
        return self._ask([self._question], tools=[tool]).get("text", "")

    @property
    def takes_tools(self) -> bool:
        """Whether it shows them, and asks for calls in a form that qvl reads."""
        return _MARK in self._with_a_tool and CALL_START in self._with_a_tool

    @property
    def tags_parameters(self) -> bool:
        """Whether that form is Qwen3.5's, and not JSON."""
        return self.takes_tools and "<parameter=" in self._with_a_tool

    def _adapt(self, message: Message, unplaced: Mapping[str, str]) -> Message:
        """`unplaced` has the markers of the kinds of media that the template does not write itself."""
        parts = [
            {"type": "text", "text": unplaced[part["type"]]} if part["type"] in unplaced else part
            for part in message["content"] or [{"type": "text", "text": ""}]  # templates may look at the first part
        ]
        if all(part["type"] == "text" for part in parts) and (self._takes_strings or not self._takes_parts):
            return message | {"content": "".join(part["text"] for part in parts)}
        return message | {"content": parts}

    def fitted(self, variables: Mapping[str, Any]) -> dict[str, Any]:
        """A caller's variables, with a `reasoning_effort` that the template refuses changed to its nearest level."""
        for name in variables:
            if not self.mentions(name):
                _warn_once(f"the chat template does not read {name!r:.60}, so it has no effect")
        effort = variables.get("reasoning_effort")
        if (
            isinstance(effort, str)
            and effort in _NEAREST_EFFORTS
            and "error" in self._ask([self._question], **variables)
        ):
            return {**variables, "reasoning_effort": _NEAREST_EFFORTS[effort]}
        return dict(variables)

    def render(
        self, messages: list[Message], markers: Mapping[str, str], variables: Mapping[str, Any], continues: bool
    ) -> str:
        """Each medium appears as its kind's marker. A final assistant message stays open if the answer `continues`."""
        unplaced = {
            kind: marker
            for kind, marker in markers.items()
            if not (self._takes_parts and marker in self._try([{"type": kind}]))
        }
        while [each["role"] for each in messages[:2]] == ["system"] * 2 and not self._shows_late_system_messages:
            first, second, *rest = messages  # such as a system and a developer message
            gap = {"type": "text", "text": "\n\n"}
            messages = [first | {"content": [*first["content"], gap, *second["content"]]}, *rest]
        *earlier, last = messages
        # The mark shows where an open message ends, and that the template does not drop the last message's text.
        marked = last | {"content": [*last["content"], {"type": "text", "text": _MARK}]}
        adapted = [self._adapt(message, unplaced) for message in (*earlier, marked)]
        if any(message["role"] == "system" for message in messages[1:]) and not self._shows_late_system_messages:
            raise self.error("has no place for a system message after the first message; move it to the start")
        before, found, _ = self._render(adapted, add_generation_prompt=False, **variables).rpartition(_MARK)
        if not found:
            raise self.error(f"leaves out the last message, whose role is {last['role']!r}")
        if last["role"] == "assistant" and continues:
            return before
        return self._render([*adapted[:-1], self._adapt(last, unplaced)], **variables)
