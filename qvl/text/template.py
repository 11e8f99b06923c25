"""Chat templates, rendered in a Jinja sandbox with the settings and helpers that transformers gives them."""

import json
import re
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

import jinja2
from jinja2.ext import loopcontrols
from jinja2.sandbox import ImmutableSandboxedEnvironment

from qvl.errors import QvlError

CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content + '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
_MARK = "\ufdd1mark\ufdd1"  # finds a message's text in the output

# {"role": ..., "content": [{"type": "text", "text": ...} or {"type": "image"}, ...]}
Message = dict[str, Any]


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)  # Jinja's own filter escapes HTML


class ChatTemplate:
    def __init__(self, source: str, origin: str, bos: str, eos: str) -> None:
        self._origin = origin
        environment = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols])
        environment.filters["tojson"] = _to_json
        environment.globals.update(bos_token=bos, eos_token=eos, raise_exception=_refuse, tools=None, documents=None)
        environment.globals["strftime_now"] = lambda layout: datetime.now().strftime(layout)
        # transformers' `generation` tag only marks text for training.
        source = re.sub(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})", r"\1with\2", source)
        try:
            self._template = environment.from_string(source)
        except (jinja2.TemplateError, RecursionError, SyntaxError) as error:
            raise self.error(f"does not compile ({error})") from None

    def error(self, fault: str) -> QvlError:
        return QvlError(f"{self._origin} {fault}; --chat-template-file replaces it")

    def _render(self, messages: list[Message], add_generation_prompt: bool = True) -> str:
        try:
            return self._template.render(messages=messages, add_generation_prompt=add_generation_prompt)
        except Exception as error:  # a template can raise anything that its expressions can
            raise self.error(f"refused these messages ({error})") from None

    def _try(self, content: Any) -> str:
        try:
            return self._render([{"role": "user", "content": content}])
        except QvlError:
            return ""

    @cached_property
    def _takes_parts(self) -> bool:
        """A text model's template fails on a list of parts, or prints the list."""
        rendered = self._try([{"type": "text", "text": _MARK}])
        return _MARK in rendered

    @cached_property
    def _takes_strings(self) -> bool:
        """Some vision templates loop over a string's characters, and print nothing."""
        return _MARK in self._try(_MARK)

    def _adapt(self, message: Message, marker: str, places_pictures: bool) -> Message:
        parts = [
            part if part["type"] == "text" or places_pictures else {"type": "text", "text": marker}
            for part in message["content"] or [{"type": "text", "text": ""}]  # templates may look at the first part
        ]
        if all(part["type"] == "text" for part in parts) and (self._takes_strings or not self._takes_parts):
            return message | {"content": "".join(part["text"] for part in parts)}
        return message | {"content": parts}

    def render(self, messages: list[Message], marker: str = "") -> str:
        """Each picture appears as `marker`. A final assistant message is left open, to be continued."""
        places_pictures = self._takes_parts and marker in self._try([{"type": "image"}])
        *earlier, last = messages
        # The mark shows where an open message ends, and that the template does not drop the last message's text.
        marked = last | {"content": [*last["content"], {"type": "text", "text": _MARK}]}
        adapted = [self._adapt(message, marker, places_pictures) for message in (*earlier, marked)]
        before, found, _ = self._render(adapted, add_generation_prompt=False).rpartition(_MARK)
        if not found:
            raise self.error(f"leaves out the last message, whose role is {last['role']!r}")
        if last["role"] == "assistant":
            return before
        return self._render([*adapted[:-1], self._adapt(last, marker, places_pictures)])
