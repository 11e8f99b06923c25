"""How one answer is generated. The defaults are llama-mtmd-cli's, unless the model's file has its own."""

import dataclasses
import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypedDict

from qvl.errors import QvlError
from qvl.options.checks import checked_integer, checked_number
from qvl.options.schemas import Schema, instruction, plain_schema

log = logging.getLogger("qvl")

_OWN_VARIABLES = {"messages", "tools", "add_generation_prompt"}


class Options(TypedDict, total=False):
    """The keywords of `generate` and `stream`. None means the default."""

    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repeat_penalty: float | None
    repeat_last_n: int | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | None
    seed: int | None
    stop: str | Sequence[str] | None
    ignore_eos: bool | None
    show_special: bool | None
    logprobs: bool | None
    top_logprobs: int | None
    json_schema: Schema | None
    show_schema: bool | None
    regex: str | None
    choices: Sequence[str] | None
    thinking: bool | None
    thinking_budget: int | None
    chat_template_kwargs: Mapping[str, Any] | None
    loop_guard: bool | None
    prediction: str | None
    draft_tokens: int | None


def _number_in(key: Any) -> Any:
    """JSON's keys are strings."""
    return int(key) if isinstance(key, str) and key.isdecimal() and len(key) < 20 else key


@dataclass
class Settings:
    max_tokens: int = -1  # no limit
    temperature: float = 0.2
    top_k: int = 40
    top_p: float = 0.95
    min_p: float = 0.05
    repeat_penalty: float = 1.0
    repeat_last_n: int = 64  # of the answer's tokens; -1 is all
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int = -1  # a new one each time
    stop: Sequence[str] = ()
    ignore_eos: bool = False
    show_special: bool = False
    logprobs: bool = False
    top_logprobs: int = 0
    json_schema: Schema | None = None
    show_schema: bool = True
    regex: str | None = None
    choices: Sequence[str] | None = None
    thinking: bool | None = None  # as the template has it
    thinking_budget: int = -1
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)  # variables for the chat template
    loop_guard: bool | None = None  # on, unless `ignore_eos` asks for an answer without an end
    prediction: str = ""
    draft_tokens: int | None = None  # as many as pay
    stops_until: str = ""  # once the answer has this text, such as the start of a tool call, `stop` no longer holds

    def __post_init__(self) -> None:
        for name in ("max_tokens", "top_k", "repeat_last_n", "seed", "thinking_budget"):
            setattr(self, name, checked_integer(name, getattr(self, name), -1))
        bounds = {"temperature": (0,), "top_p": (0, 1), "min_p": (0, 1), "repeat_penalty": (0.001,)}
        for name in (*bounds, "presence_penalty", "frequency_penalty"):
            setattr(self, name, checked_number(name, getattr(self, name), *bounds.get(name, ())))
        if isinstance(self.stop, str):
            self.stop = [self.stop]
        if not isinstance(self.stop, Sequence) or not all(isinstance(stop, str) and stop for stop in self.stop):
            raise QvlError(f"stop is {self.stop!r}; give a string or a list of strings, none of them empty")
        self.stop = list(self.stop)
        if not isinstance(self.logit_bias, Mapping):
            raise QvlError(f"logit_bias is {self.logit_bias!r}; give a mapping from token ids to numbers")
        self.logit_bias = {
            checked_integer("a token id in logit_bias", _number_in(token), 0): (
                bias if bias == -math.inf else checked_number(f"the bias of token {token}", bias)
            )
            for token, bias in self.logit_bias.items()
        }
        if not isinstance(self.logprobs, bool):
            raise QvlError(f"logprobs is {self.logprobs!r}; give True, and the number of alternatives as top_logprobs")
        self.logprobs |= checked_integer("top_logprobs", self.top_logprobs, 0) > 0
        if not isinstance(self.thinking, bool | None):
            raise QvlError(f"thinking is {self.thinking!r}; give True or False, and a limit as thinking_budget")
        if not isinstance(self.loop_guard, bool | None):
            raise QvlError(f"loop_guard is {self.loop_guard!r}; give True or False")
        if not isinstance(self.prediction, str):
            raise QvlError(f"prediction is a {type(self.prediction).__name__}; give the text that you expect")
        if self.draft_tokens is not None:
            self.draft_tokens = checked_integer("draft_tokens", self.draft_tokens, 0)
        self._check_constraints()

    @property
    def constraints(self) -> list[str]:
        """The names of those that are given."""
        return [name for name in ("json_schema", "regex", "choices") if getattr(self, name) is not None]

    def _check_constraints(self) -> None:
        if len(given := self.constraints) > 1:
            raise QvlError(f"both {given[0]} and {given[1]} are given; an answer can follow only one")
        if given and self.ignore_eos:
            raise QvlError(f"ignore_eos would keep an answer with {given[0]} from ending; leave one out")
        if self.json_schema is not None:
            plain_schema(self.json_schema)
        if self.regex is not None and not isinstance(self.regex, str):
            raise QvlError(f"regex is {self.regex!r}; give the pattern as a string")
        choices = self.choices
        if choices is not None and not (
            isinstance(choices, list | tuple) and choices and all(isinstance(each, str) and each for each in choices)
        ):
            raise QvlError(f"choices is {choices!r}; give a list of at least one string, none of them empty")

    @property
    def instruction(self) -> str:
        """What is added to the last user message."""
        return instruction(self.json_schema) if self.json_schema is not None and self.show_schema else ""

    def updated(self, options: Mapping[str, Any]) -> "Settings":
        if unknown := options.keys() - Options.__annotations__.keys():
            raise QvlError(f"{min(unknown)!r} is no setting; choose from {', '.join(Options.__annotations__)}")
        given = {name: value for name, value in options.items() if value is not None}
        if "chat_template_kwargs" in given:
            given = self._with_template_variables(given.pop("chat_template_kwargs")) | given
        settings = dataclasses.replace(self, **given)
        if given.get("temperature") and settings.top_k == 1 and "top_k" not in given:
            log.warning("the temperature has no effect, since the file's top_k is 1; set top_k and top_p as well")
        return settings

    def _with_template_variables(self, given: Any) -> dict[str, Any]:
        """The settings that `chat_template_kwargs` changes. Its variables join those that are set already."""
        if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
            raise QvlError(f'chat_template_kwargs is {given!r:.60}; give a mapping such as {{"add_vision_id": true}}')
        variables = {name: value for name, value in given.items() if value is not None}
        for name in variables.keys() & _OWN_VARIABLES:
            log.warning("chat_template_kwargs cannot set %s, which comes from the prompt, so it is left out", name)
            del variables[name]
        changes: dict[str, Any] = {}
        if variables.get("reasoning_effort") == "none":  # no template takes it as a level
            del variables["reasoning_effort"]
            changes["thinking"] = False
        if "enable_thinking" in variables:
            changes["thinking"] = variables.pop("enable_thinking")
            if not isinstance(changes["thinking"], bool):
                raise QvlError(f"enable_thinking is {changes['thinking']!r:.60}; give true or false, without quotes")
        return changes | {"chat_template_kwargs": {**self.chat_template_kwargs, **variables}}
