"""The generation settings. The defaults are llama-mtmd-cli's, unless the model's file has its own."""

import dataclasses
import functools
import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypedDict

from qvl.errors import QvlError
from qvl.options.checks import checked_integer, checked_number
from qvl.options.fields import option, options_of
from qvl.options.locales import check_locale
from qvl.options.schemas import Parsed, Schema, instruction, plain_schema

log = logging.getLogger("qvl")

OWN_VARIABLES = {"messages", "tools", "add_generation_prompt"}
CONSTRAINTS = ("json_schema", "regex", "choices", "grammar")  # the settings for constrained decoding


class Options(TypedDict, Generic[Parsed], total=False):
    """The options of `Settings` as keywords of `generate` and `stream`, for type checkers. None means the default."""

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
    min_tokens: int | None
    allowed_token_ids: Sequence[int] | None
    bad_words: Sequence[str] | None
    ignore_eos: bool | None
    show_special: bool | None
    logprobs: bool | None
    top_logprobs: int | None
    json_schema: type[Parsed] | Mapping[str, Any] | str | None
    show_schema: bool | None
    as_printed: bool | None
    locale: str | None
    regex: str | None
    choices: Sequence[str] | None
    grammar: str | None
    thinking: bool | None
    thinking_budget: int | None
    chat_template_kwargs: Mapping[str, Any] | None
    loop_guard: bool | None
    prediction: str | None
    draft_tokens: int | None


def _number_in(key: Any) -> Any:
    """Return a token id that came as a key of a JSON object, and so as a string, as an integer."""
    return int(key) if isinstance(key, str) and key.isdecimal() and len(key) < 20 else key


def _checked_texts(name: str, given: Any) -> list[str]:
    texts = [given] if isinstance(given, str) else given
    if not isinstance(texts, Sequence) or not all(isinstance(each, str) and each for each in texts):
        raise QvlError(f"{name} is {given!r}; give a string or a list of strings, none of them empty")
    return list(texts)


_sampling = functools.partial(option, group="sampling")
_answer = functools.partial(option, group="answer")
_structured = functools.partial(option, group="structured output")


@dataclass
class Settings:
    """The checked settings of one answer.

    The names of these fields are part of a batch's `run` record: see `BASE_SETTINGS` in `qvl/batch/job.py`.
    An option with no `keys` may still reach the server in a dialect's own form; see `qvl/server/dialects/options.py`.
    """

    max_tokens: int = _sampling(
        -1, int, "the most tokens in an answer (default: no limit)", "-n --predict --n-predict", minimum=-1
    )
    temperature: float = _sampling(0.2, float, "0 is greedy", "--temp --temperature", minimum=0, keys="temperature")
    top_k: int = _sampling(40, int, "0 is off", "--top-k", minimum=-1, keys="top_k")
    top_p: float = _sampling(0.95, float, "1 is off", "--top-p", minimum=0, maximum=1, keys="top_p")
    min_p: float = _sampling(0.05, float, "0 is off", "--min-p", minimum=0, maximum=1, keys="min_p")
    repeat_penalty: float = _sampling(
        1.0, float, "1 is off", "--repeat-penalty", minimum=0.001, keys="repeat_penalty repetition_penalty"
    )
    repeat_last_n: int = _sampling(
        64,
        int,
        "the answer's tokens that penalties look back on; -1 is all",
        "--repeat-last-n",
        minimum=-1,
        keys="repeat_last_n",
    )
    presence_penalty: float = _sampling(0.0, float, "0 is off", "--presence-penalty", keys="presence_penalty")
    frequency_penalty: float = _sampling(0.0, float, "0 is off", "--frequency-penalty", keys="frequency_penalty")
    logit_bias: Mapping[int, float] = _sampling(
        {}, None, "like 15043+1 or 15043-inf", "-l --logit-bias", metavar="ID+X", keys="logit_bias"
    )
    seed: int = _sampling(-1, int, "default: a new one each time", "-s --seed", minimum=-1)
    stop: Sequence[str] = _answer((), None, "end the answer before this", "-r --stop --reverse-prompt", metavar="TEXT")
    min_tokens: int = option(0, int, "the fewest tokens in an answer", minimum=0, keys="min_tokens")
    allowed_token_ids: Sequence[int] | None = option(
        None, None, "the only tokens in an answer", keys="allowed_token_ids"
    )
    bad_words: Sequence[str] = option((), None, "words that an answer must not have", keys="bad_words")
    ignore_eos: bool = _answer(
        False, bool, "never sample a token that ends the answer", "--ignore-eos", keys="ignore_eos"
    )
    show_special: bool = _answer(False, bool, "show control tokens in the answer", "-sp --special")
    logprobs: bool = option(False, bool, "give each token's log-probability")
    top_logprobs: int = option(0, int, "also give this many of the likeliest tokens", minimum=0)
    json_schema: Schema | None = _structured(
        None,
        None,
        "answer in JSON that follows it; {} is any JSON",
        "-j --json-schema",
        metavar="SCHEMA",
        keys="json_schema guided_json structured_outputs.json",
    )
    show_schema: bool = _structured(
        True, bool, "keep the schema out of the prompt", "--no-show-schema", keys="show_schema"
    )
    as_printed: bool = _structured(
        False, bool, "ask for numbers and dates as the page prints them", "--as-printed", keys="as_printed"
    )
    locale: str | None = _structured(
        None, str, "settles 03/04/2025 and 1.250, like en_GB or de_DE", "--locale", metavar="NAME", keys="locale"
    )
    regex: str | None = _structured(
        None,
        str,
        "the whole answer matches it",
        "--regex",
        metavar="PATTERN",
        keys="regex guided_regex structured_outputs.regex",
    )
    choices: Sequence[str] | None = _structured(
        None,
        None,
        "repeat it: the answer is one of these",
        "--choice",
        metavar="TEXT",
        keys="choices guided_choice structured_outputs.choice",
    )
    grammar: str | None = _structured(
        None,
        str,
        "the whole answer follows it",
        "--grammar",
        metavar="GBNF",
        keys="grammar guided_grammar structured_outputs.grammar",
    )
    thinking: bool | None = _sampling(None, None, "whether a thinking model reasons first", "-rea --reasoning")
    thinking_budget: int = _sampling(
        -1, int, "the most tokens of reasoning (default: no limit)", "--reasoning-budget", minimum=-1
    )
    chat_template_kwargs: Mapping[str, Any] = _sampling(
        {}, None, "variables for the chat template", "--chat-template-kwargs", metavar="JSON"
    )
    # None means on, unless `ignore_eos` asks for an answer without an end.
    loop_guard: bool | None = _sampling(
        None, bool, "let an answer repeat itself without end", "--no-loop-guard", keys="loop_guard"
    )
    prediction: str = option("", str, "text that the answer will be much like")
    draft_tokens: int | None = option(None, int, "a fixed number of draft tokens in each step", minimum=0)

    def __post_init__(self) -> None:
        for name, declared in SETTINGS.items():
            setattr(self, name, declared.checked(name, getattr(self, name)))
        self.stop = _checked_texts("stop", self.stop)
        self.bad_words = _checked_texts("bad_words", self.bad_words)
        if (allowed := self.allowed_token_ids) is not None:
            if not isinstance(allowed, list | tuple) or not allowed:
                raise QvlError(f"allowed_token_ids is {allowed!r:.60}; give a list of at least one token id")
            self.allowed_token_ids = [checked_integer("a token in allowed_token_ids", each, 0) for each in allowed]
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
        self.logprobs |= self.top_logprobs > 0
        if not isinstance(self.thinking, bool | None):
            raise QvlError(f"thinking is {self.thinking!r}; give True or False, and a limit as thinking_budget")
        if not isinstance(self.loop_guard, bool | None):
            raise QvlError(f"loop_guard is {self.loop_guard!r}; give True or False")
        if not isinstance(self.prediction, str):
            raise QvlError(f"prediction is a {type(self.prediction).__name__}; give the text that you expect")
        check_locale(self.locale)
        self._check_constraints()

    @property
    def constraints(self) -> list[str]:
        """The names of the settings for constrained decoding that are given."""
        return [name for name in CONSTRAINTS if getattr(self, name) is not None]

    def _check_constraints(self) -> None:
        if len(given := self.constraints) > 1:
            raise QvlError(f"both {given[0]} and {given[1]} are given; an answer can follow only one")
        if given and self.ignore_eos:
            raise QvlError(f"ignore_eos would keep an answer with {given[0]} from ending; leave one out")
        if given and self.bad_words:
            raise QvlError(f"bad_words could leave an answer with {given[0]} no way to go on; leave one out")
        if self.json_schema is not None:
            plain_schema(self.json_schema)
        if self.regex is not None and not isinstance(self.regex, str):
            raise QvlError(f"regex is {self.regex!r}; give the pattern as a string")
        if not isinstance(self.grammar, str | None):
            raise QvlError(f"grammar is {self.grammar!r}; give the rules as a string")
        choices = self.choices
        if choices is not None and not (
            isinstance(choices, list | tuple) and choices and all(isinstance(each, str) and each for each in choices)
        ):
            raise QvlError(f"choices is {choices!r}; give a list of at least one string, none of them empty")

    @property
    def instruction(self) -> str:
        """The text that shows the schema to the model. It is added to the last user message."""
        is_shown = self.json_schema is not None and self.show_schema
        return instruction(self.json_schema or {}, self.as_printed) if is_shown else ""

    def updated(self, options: Mapping[str, Any]) -> "Settings":
        """Return a checked copy with these options. One whose value is None keeps its present value."""
        if unknown := options.keys() - SETTINGS.keys():
            raise QvlError(f"{min(unknown)!r} is no setting; choose from {', '.join(SETTINGS)}")
        given = {name: value for name, value in options.items() if value is not None}
        if "chat_template_kwargs" in given:
            given = self._with_template_variables(given.pop("chat_template_kwargs")) | given
        settings = dataclasses.replace(self, **given)
        if given.get("temperature") and settings.top_k == 1 and "top_k" not in given:
            log.warning("the temperature has no effect, since the file's top_k is 1; set top_k and top_p as well")
        return settings

    def _with_template_variables(self, given: Any) -> dict[str, Any]:
        """Return the settings that `chat_template_kwargs` changes. Its variables join those that are already set."""
        if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
            raise QvlError(f'chat_template_kwargs is {given!r:.60}; give a mapping such as {{"add_vision_id": true}}')
        variables = {name: value for name, value in given.items() if value is not None}
        for name in variables.keys() & OWN_VARIABLES:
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


SETTINGS = options_of(Settings)
