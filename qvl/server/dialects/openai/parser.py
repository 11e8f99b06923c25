"""From a checked body to the engine's requests. All that can be wrong with one is found here."""

import contextlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from qvl.api.model import Model
from qvl.engine.request import Request
from qvl.errors import QvlError
from qvl.inputs.builder import PromptOptions
from qvl.inputs.tools import with_tools_as_text
from qvl.media.sources import Attachment, Opened
from qvl.models.vision.projector import TokenBudget
from qvl.models.vision.qwen_video import DEFAULT_VIDEO_TOKENS
from qvl.options.schemas import plain_schema
from qvl.options.settings import Options, Settings
from qvl.outputs.constraints import answer_rule, json_rule
from qvl.outputs.tool_calls import ToolCallParser, ToolFormat, call_rules
from qvl.outputs.tool_formats import JsonToolFormat, TaggedToolFormat
from qvl.server.dialects.openai.bodies import (
    MEDIA_KINDS,
    Body,
    ChatBody,
    CompletionBody,
    Content,
    Function,
    Message,
    Tool,
)
from qvl.server.dialects.openai.replies import ChatReply, CompletionReply, Reply
from qvl.server.errors import ApiError
from qvl.server.media import MediaLoader
from qvl.server.policy import CHARACTERS_PER_TOKEN, MAX_CHOICES, MIN_TEXT_LIMIT, Policy
from qvl.server.queue import Ticket
from qvl.text.markup import CALL_START

LOW_DETAIL_PIXELS = 512 * 512  # OpenAI's meaning of "low"
THINKING_BUDGETS = {"minimal": 64, "low": 256, "medium": 1024}  # tokens, by `reasoning_effort`
_NO_ARGUMENTS = {"type": "object", "additionalProperties": False}


@dataclass(frozen=True)
class RequestParser:
    model: Model
    name: str
    defaults: Settings
    policy: Policy

    def chat(self, body: ChatBody, ticket: Ticket) -> Reply:
        prompts = self.model._prompts
        tools = self._tools(body)
        self._check_text(body.model_dump(exclude={"messages": {"__all__": {"content": {"__all__": set(MEDIA_KINDS)}}}}))
        logprobs = {"logprobs": body.logprobs, "top_logprobs": body.top_logprobs}
        settings = self._settings(body, logprobs | _thinking(body, prompts.template.mentions("reasoning_effort")))
        rules = own_rule = answer_rule(settings[0])
        if tool_formats := [self._tool_format(tool.function) for tool in tools]:
            several = body.parallel_tool_calls and not isinstance(body.tool_choice, Tool)
            rules = call_rules(tool_formats, body.tool_choice != "auto", several, own_rule)
            settings = [replace(each, stops_until=CALL_START) for each in settings]
        ticket.take(answers=body.n - 1)

        files, budgets = self._media(body, ticket)
        messages = [_message(each, files) for each in body.messages]
        if body.add_generation_prompt and messages[-1]["role"] == "assistant":
            messages.append({"role": "assistant", "content": []})
        shown = [tool.model_dump(exclude_none=True) for tool in tools]
        has_calls = any(each.tool_calls or each.role == "tool" for each in body.messages)
        if (shown or has_calls) and not prompts.template.takes_tools:
            messages = with_tools_as_text(messages, shown)
            shown = []

        form = PromptOptions(tools=shown, budgets=budgets)
        requests = self.model._requests(messages, [], form, settings, rules)
        readers = [ToolCallParser(tool_formats, only_at_start=bool(own_rule)) if tools else None for _ in requests]
        opening = "" if rules else prompts.answer_opening(messages, form)  # a constraint leaves it out by itself
        return ChatReply(body, self.name, requests, readers, opening)

    def completion(self, body: CompletionBody, ticket: Ticket) -> Reply:
        self._check_text(body.model_dump())
        given: Any = body.prompt
        sources = [given] if isinstance(given, str) or not given or isinstance(given[0], int) else given
        if len(sources) * body.n > MAX_CHOICES or given == [] or [] in sources:
            raise ApiError(f"give at least one prompt, none empty, and at most {MAX_CHOICES} times n", param="prompt")
        if body.echo and body.logprobs is not None:
            raise ApiError("this server gives no log-probabilities of a prompt; leave out echo", param="echo")
        settings = self._settings(body, {"logprobs": body.logprobs is not None, "top_logprobs": body.logprobs})
        ticket.take(answers=len(sources) * body.n - 1)
        form = PromptOptions(raw=True, parse_special=body.parse_special)
        rule = answer_rule(settings[0])
        requests: list[Request] = []
        echoes = []
        for source in sources:
            requests += self.model._requests(source, [], form, settings, rule)
            echoes += body.n * [(source if isinstance(source, str) else self.model.detokenize(source)) * body.echo]
        return CompletionReply(body, self.name, requests, echoes)

    def _check_text(self, fields: Any) -> None:
        def length(value: Any) -> int:
            if isinstance(value, dict | list):
                return sum(map(length, value)) + (length([*value.values()]) if isinstance(value, dict) else 0)
            return len(value) if isinstance(value, str) else 1

        if length(fields) > (maximum := max(MIN_TEXT_LIMIT, CHARACTERS_PER_TOKEN * self.model._prompts.context_size)):
            message = f"the request has more than {maximum:,} characters of text; shorten it, or raise --ctx-size"
            raise ApiError(message, code="context_length_exceeded")

    def _settings(self, body: Body, own: dict[str, Any]) -> list[Settings]:
        """One for each of the `n` answers. `own` are the options that each route spells in its own way."""
        options = {name: value for name, value in body if name in Options.__annotations__} | own
        asked = [each for each in (body.max_tokens, body.max_completion_tokens) if each is not None and each >= 0]
        options["max_tokens"] = min([self.policy.max_tokens, *asked])
        options["prediction"] = "".join(part.text for part in body.prediction.content)
        options["stop"] = body.stop and [*filter(None, body.stop)]
        options["seed"] = body.seed and (body.seed % 2**64 if body.seed < -1 else body.seed)
        if (form := body.response_format).type != "text":
            if body.json_schema is not None:
                raise ApiError("both response_format and json_schema are given; leave one out", param="json_schema")
            schema = form.json_schema.json_schema if form.json_schema else form.inline_schema
            if schema is None and form.type == "json_schema":
                raise ApiError('response_format needs "json_schema": {"schema": ...}', param="response_format")
            options["json_schema"] = {"type": "object"} if schema is None else schema
        first = self.defaults.updated(options)
        return [replace(first, seed=first.seed + number) if first.seed >= 0 else first for number in range(body.n)]

    def _tools(self, body: ChatBody) -> Sequence[Tool]:
        """Those that the model may call."""
        choice = body.tool_choice
        if choice == "none" or (choice == "auto" and self.policy.ignore_tools):
            return []
        names = [tool.function.name for tool in body.tools]
        if len(set(names)) < len(names):
            raise ApiError("two tools have the same name; rename one", param="tools")
        tools = [tool for tool in body.tools if isinstance(choice, str) or choice.function.name == tool.function.name]
        if not tools and choice != "auto":
            raise ApiError("tool_choice asks for a tool that is not in tools; add it", param="tool_choice")
        return tools

    def _tool_format(self, function: Function) -> ToolFormat:
        """Clients attach tools of their own to plain chat, so only a strict one's schema has to compile."""
        form = TaggedToolFormat if self.model._prompts.template.tags_parameters else JsonToolFormat
        try:
            schema = plain_schema(function.parameters or _NO_ARGUMENTS) | {"type": "object"}
            self.model._grammars.compile(json_rule(schema))  # so that no form meets a malformed one
            tool_format = form(function.name, schema, bool(function.strict))
            if form is TaggedToolFormat:
                self.model._grammars.compile("\n".join(["tool", *tool_format.rules("tool")]))
        except QvlError as error:
            if function.strict:
                raise ApiError(f"tool {function.name}: {error}", param="tools") from None
            return form(function.name, function.parameters or {}, enforced=False)
        return tool_format

    def _media(self, body: ChatBody, ticket: Ticket) -> tuple[Iterator[Opened], list[TokenBudget]]:
        """What each part holds, and a budget for each medium."""
        parts = [(part, part.link) for message in body.messages for part in message.content if part.link]
        self._check_count(len(parts))
        loader = MediaLoader(self.policy, self.model._runner.memory, ticket)
        files = []
        budgets: list[TokenBudget] = []
        for part, link in parts:
            budget = self._budget(body, part)
            pages = part.pages if link.pages is None else link.pages
            fps = link.fps or part.fps or body.mm_processor_kwargs.fps
            files.append(loader.open(Attachment(link.url, MEDIA_KINDS[part.type], pages, fps)))
            budgets += [budget] * len(files[-1])
            self._check_count(len(budgets))
        return iter(files), budgets

    def _check_count(self, count: int) -> None:
        if count > self.policy.max_images:
            raise ApiError(
                f"the messages have {count} pictures or pages, above this server's {self.policy.max_images}; start a "
                'new chat, choose "pages", or raise --max-images',
                param="messages",
            )

    def _budget(self, body: ChatBody, part: Content) -> TokenBudget:
        """The lowest of the maximums holds, the server's among them."""
        projector = self.model._prompts.projector
        own = self.model._prompts.budget
        if not projector:
            raise ApiError("this server cannot see pictures; start it with the model's --mmproj", param="messages")
        assert part.link
        area = projector.tower.patch**2 * projector.patches_per_token
        sizings = part.link, part, body.mm_processor_kwargs
        maximums = [max(1, each.max_pixels // area) for each in sizings if each.max_pixels]
        maximums += [*filter(None, [body.image_max_tokens, (part.link.detail == "low") * LOW_DETAIL_PIXELS // area])]
        minimums = [*(-(-each.min_pixels // area) for each in sizings if each.min_pixels), body.image_min_tokens]
        if body.video_max_tokens:
            own = own._replace(video=min(body.video_max_tokens, own.video or DEFAULT_VIDEO_TOKENS))
        if not maximums and not any(minimums):
            return own
        maximum = min([own.max_tokens or max(int(projector.max_tokens), own.min_tokens or 0), *maximums])
        minimum = next(filter(None, minimums), own.min_tokens)
        return own._replace(min_tokens=minimum and min(minimum, maximum), max_tokens=maximum)


def _thinking(body: ChatBody, template_takes_effort: bool) -> dict[str, Any]:
    """`reasoning_effort` goes to a template that reads it. For any other it sets a budget of tokens."""
    effort = body.reasoning_effort
    variables = body.chat_template_kwargs.model_dump(exclude_none=True)
    budget = None if template_takes_effort else THINKING_BUDGETS.get(effort)
    if effort:
        variables.setdefault("enable_thinking", effort != "none")
    if effort not in ("", "none") and template_takes_effort:
        variables.setdefault("reasoning_effort", effort)
    return {
        "chat_template_kwargs": variables,
        "thinking_budget": budget if body.thinking_budget is None else body.thinking_budget,
    }


def _message(message: Message, files: Iterator[Opened]) -> dict[str, Any]:
    """Built anew from the checked parts, so that nothing in it can name a file."""
    content = [
        {"type": "image", "image": next(files)} if part.link else {"type": "text", "text": part.text or part.refusal}
        for part in message.content
    ]
    calls = [{"id": call.id, "type": "function", "function": call.function.model_dump()} for call in message.tool_calls]
    for call in calls:  # templates write the arguments as JSON themselves
        function: Any = call["function"]
        with contextlib.suppress(ValueError, TypeError):
            function["arguments"] = json.loads(function["arguments"] or "{}")
    others = message.model_dump(include={"role", "name", "tool_call_id", "reasoning_content"}, exclude_none=True)
    return others | {"content": content} | ({"tool_calls": calls} if calls else {})
