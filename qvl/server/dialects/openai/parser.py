"""Turning a validated body into the engine's requests. Any bad input is found here, before they are submitted."""

import contextlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from qvl.engine.engine import Engine
from qvl.inputs.builder import PromptOptions
from qvl.inputs.messages import text_part
from qvl.inputs.tools import ToolDefinition, ToolOptions
from qvl.media.data_urls import as_url
from qvl.media.sources import Attachment, Opened
from qvl.models.vision.qwen_video import DEFAULT_VIDEO_TOKENS
from qvl.options.budget import TokenBudget
from qvl.options.settings import OWN_VARIABLES, SETTINGS, Settings
from qvl.outputs.generation import Ending
from qvl.server.dialects.llama_server.requests import logit_bias_of
from qvl.server.dialects.openai.bodies import (
    MEDIA_KINDS,
    AllowedToolsChoice,
    Body,
    ChatBody,
    CompletionBody,
    Content,
    Message,
    Tool,
    validated,
)
from qvl.server.dialects.openai.ignored import warnings_for
from qvl.server.dialects.reply import Prepared
from qvl.server.errors import ApiError
from qvl.server.media import MediaLoader
from qvl.server.policy import CHARACTERS_PER_TOKEN, MAX_CHOICES, MIN_TEXT_LIMIT, Policy
from qvl.server.queue import Ticket

LOW_DETAIL_PIXELS = 512 * 512  # OpenAI's meaning of "low"
THINKING_BUDGETS = {"minimal": 64, "low": 256, "medium": 1024}  # tokens, by `reasoning_effort`


@dataclass(frozen=True)
class RequestParser:
    """Builds the engine's requests for a body in OpenAI's form, into which the other dialects translate theirs.

    It loads media and tokenizes, so it runs on a worker thread.
    """

    engine: Engine
    name: str  # the model's name in replies, unless the request gives one
    defaults: Settings
    policy: Policy

    def _question(
        self, body: ChatBody, ticket: Ticket
    ) -> tuple[list[dict[str, Any]], PromptOptions, Settings, ToolOptions]:
        """Return the engine's arguments for a chat, and charge its further answers and its media to `ticket`."""
        tools = self._tools(body)
        self.check_text(body.model_dump(exclude={"messages": {"__all__": {"content": {"__all__": set(MEDIA_KINDS)}}}}))
        logprobs = {"logprobs": body.logprobs, "top_logprobs": body.top_logprobs}
        settings = self._settings(body, logprobs | _thinking(body, self.engine.info.takes_reasoning_effort))
        ticket.take(answers=body.n - 1)  # the ticket already holds one

        files, budgets = self._media(body, ticket)
        messages = [_message(each, files) for each in body.messages]
        if body.add_generation_prompt and messages[-1]["role"] == "assistant":
            messages.append({"role": "assistant", "content": []})
        options = PromptOptions(parse_special=body.parse_special, budgets=budgets).updated_from(settings)
        return messages, options, settings, tools

    def chat(self, body: ChatBody, ignored: list[str], ticket: Ticket) -> Prepared:
        """Build the requests of a chat. `ignored` names the body's keys that have no effect."""
        messages, options, settings, tools = self._question(body, ticket)
        requests = self.engine.prepare(messages, [], options, settings, tools, body.n, _ending(body))
        # The reply strips the space that opens an answer, but constrained decoding leaves that out by itself.
        constrained = tools.tools or settings.constraints
        opening = "" if constrained else self.engine.leading_space(messages, options)
        warnings = warnings_for(ignored + self.overruled(body))
        return Prepared(requests, body.model or self.name, body.stream, warnings, opening, body.return_progress)

    def render(self, body: ChatBody, ticket: Ticket) -> str:
        messages, options, _, tools = self._question(body, ticket)
        return self.engine.render(messages, [], options, tools)

    def count(self, body: ChatBody, ticket: Ticket) -> int:
        messages, options, _, tools = self._question(body, ticket)
        return self.engine.count_tokens(messages, options, tools)

    def item(self, content: Any, ticket: Ticket) -> tuple[list[dict[str, Any]], list[str]]:
        """Return the parts of something to embed or rerank, which is a message's content, and its ignored keys."""
        body, ignored = validated({"messages": [{"role": "user", "content": content}]}, ChatBody)
        [message], options, *_ = self._question(body, ticket)
        parts = [
            {"type": "video", "video": part["image"]} if given.type == "video_url" else part
            for given, part in zip(body.messages[0].content, message["content"], strict=True)
        ]
        has_budget = any(each != self.engine.info.budget for each in options.budgets)
        return parts, ignored + ["limit on a picture's size"] * has_budget

    def completion(
        self, body: CompletionBody, ignored: list[str], ticket: Ticket, media: Sequence[Any] = ()
    ) -> Prepared:
        """Build the requests of raw prompts. `media` are base64, and go at the prompt's markers or before it."""
        self.check_text(body.model_dump())
        sources = body.prompts
        if len(sources) * body.n > MAX_CHOICES or [] in sources:
            raise ApiError(f"give at least one prompt, none empty, and at most {MAX_CHOICES} times n", param="prompt")
        if body.echo and body.logprobs is not None:
            raise ApiError("this server gives no log-probabilities of a prompt; leave out echo", param="echo")
        settings = self._settings(body, {"logprobs": body.logprobs is not None, "top_logprobs": body.logprobs})
        ticket.take(answers=len(sources) * body.n - 1)
        self.check_count(len(media))
        loader = MediaLoader(self.policy, self.engine, ticket)
        opened = [loader.open(Attachment(as_url(str(each)))) for each in media]
        self.check_count(sum(map(len, opened)))
        options = PromptOptions(raw=True, parse_special=body.parse_special)
        answers = (
            self.engine.prepare(each, opened, options, settings, None, body.n, _ending(body)) for each in sources
        )
        requests = [each for own in answers for each in own]
        return Prepared(requests, body.model or self.name, body.stream, warnings_for(ignored), "", body.return_progress)

    def overruled(self, body: ChatBody) -> list[str]:
        """Return the keys that this server implements, but that have no effect in this request."""
        variables = body.chat_template_kwargs.model_dump(exclude_none=True)
        names = [f"chat_template_kwargs.{name}" for name in sorted(OWN_VARIABLES & variables.keys())]
        if body.tools and body.tool_choice == "auto" and self.policy.ignore_tools:
            names.append("tools")
        omits_opening = "add_generation_prompt" in body.model_fields_set and not body.add_generation_prompt
        if omits_opening and body.messages[-1].role != "assistant":
            names.append("add_generation_prompt")
        return names

    def check_text(self, fields: Any) -> None:
        """Reject a body with far more text than the context could hold, before any of it is tokenized."""

        def length(value: Any) -> int:
            if isinstance(value, dict | list):
                return sum(map(length, value)) + (length([*value.values()]) if isinstance(value, dict) else 0)
            return len(value) if isinstance(value, str) else 1

        if length(fields) > (maximum := max(MIN_TEXT_LIMIT, CHARACTERS_PER_TOKEN * self.engine.info.context_size)):
            message = f"the request has more than {maximum:,} characters of text; shorten it, or raise --ctx-size"
            raise ApiError(message, code="context_length_exceeded")

    def _settings(self, body: Body, route_options: dict[str, Any]) -> Settings:
        """Return the body's settings. `route_options` are those that each route spells in its own way."""
        options = {name: value for name, value in body if name in SETTINGS} | route_options
        limits = [each for each in (body.max_tokens, body.max_completion_tokens) if each is not None and each >= 0]
        options["max_tokens"] = min([self.policy.max_tokens, *limits])
        options["prediction"] = "".join(part.text for part in body.prediction.content) or None
        options["logit_bias"] = logit_bias_of(options["logit_bias"], self.engine.tokenizer)
        options["stop"] = body.stop and [*filter(None, body.stop)]
        # -1 asks for a random seed. Any other negative seed wraps around to an unsigned one.
        options["seed"] = body.seed and (body.seed % 2**64 if body.seed < -1 else body.seed)
        if (response_format := body.response_format).type != "text":
            if options["json_schema"] is not None:
                raise ApiError("both response_format and json_schema are given; leave one out", param="json_schema")
            named = response_format.json_schema
            schema = named.json_schema if named and named.json_schema is not None else response_format.inline_schema
            if schema is None and not named and response_format.type == "json_schema":
                raise ApiError('response_format needs "json_schema": {"schema": ...}', param="response_format")
            options["json_schema"] = {"type": "object"} if schema is None else schema
        if "skip_special_tokens" in body.model_fields_set:
            options["show_special"] = not body.skip_special_tokens
        return self.defaults.updated(options)

    def _tools(self, body: ChatBody) -> ToolOptions:
        """Return the tools that `tool_choice` lets the model call."""
        choice = body.tool_choice
        if choice == "none" or (choice == "auto" and self.policy.ignore_tools):
            return ToolOptions()
        names = [tool.function.name for tool in body.tools]
        if len(set(names)) < len(names):
            raise ApiError("two tools have the same name; rename one", param="tools")
        if isinstance(choice, AllowedToolsChoice):
            allowed = {tool.function.name for tool in choice.allowed_tools.tools}
            required = choice.allowed_tools.mode == "required"
        else:
            allowed = {choice.function.name} if isinstance(choice, Tool) else {*names}
            required = choice != "auto"
        tools = [tool for tool in body.tools if tool.function.name in allowed]
        if len(tools) < len(allowed) or (required and not tools):
            raise ApiError("tool_choice asks for a tool that is not in tools; add it", param="tool_choice")
        definitions = [
            ToolDefinition(tool.function.model_dump(exclude_none=True), tool.function.strict) for tool in tools
        ]
        parallel = body.parallel_tool_calls and not isinstance(choice, Tool)
        return ToolOptions(definitions, required, parallel)

    def _media(self, body: ChatBody, ticket: Ticket) -> tuple[Iterator[Opened], list[TokenBudget]]:
        """Open each media part of the messages. Return them in order, with a token budget for each medium.

        A document is one part, but each of its pages is a medium.
        """
        parts = [(part, part.link) for message in body.messages for part in message.content if part.link]
        self.check_count(len(parts))
        loader = MediaLoader(self.policy, self.engine, ticket)
        files = []
        budgets: list[TokenBudget] = []
        rates = _frame_rates(body, sum(part.type == "video_url" for part, _ in parts))
        for part, link in parts:
            budget = self._budget(body, part)
            pages = next(
                (each.pages for each in (link, part, body.mm_processor_kwargs) if each.pages is not None), None
            )
            common_fps = rates.pop(0) if part.type == "video_url" else rates[-1]
            fps = link.fps or part.fps or common_fps
            files.append(loader.open(Attachment(link.url, MEDIA_KINDS[part.type], pages, fps), link.filename))
            budgets += [budget] * len(files[-1])
            self.check_count(len(budgets))
        return iter(files), budgets

    def check_count(self, count: int) -> None:
        if count > self.policy.max_images:
            raise ApiError(
                f"the messages have {count} pictures or pages, above this server's {self.policy.max_images}; start a "
                'new chat, choose "pages", or raise --max-images',
                code="too_many_pictures",
                param="messages",
            )

    def _budget(self, body: ChatBody, part: Content) -> TokenBudget:
        """Return a media part's token budget. The lowest of the maximums applies, including the server's own."""
        vision = self.engine.info.vision
        default = self.engine.info.budget
        if not vision:
            raise ApiError("this server cannot see pictures; start it with the model's --mmproj", param="messages")
        assert part.link
        area = vision.pixels_per_token
        sizings = part.link, part, body.mm_processor_kwargs
        maximums = [max(1, each.max_pixels // area) for each in sizings if each.max_pixels]
        maximums += [
            *filter(None, [body.image_max_tokens, (part.link.detail.lower() == "low") * LOW_DETAIL_PIXELS // area])
        ]
        minimums = [*(-(-each.min_pixels // area) for each in sizings if each.min_pixels), body.image_min_tokens]
        if body.video_max_tokens:
            default = default._replace(video=min(body.video_max_tokens, default.video or DEFAULT_VIDEO_TOKENS))
        if not maximums and not any(minimums):
            return default
        maximum = min([default.max_tokens or max(vision.max_tokens, default.min_tokens or 0), *maximums])
        minimum = next(filter(None, minimums), None)
        return TokenBudget(minimum and min(minimum, maximum), maximum).over(default)


def _frame_rates(body: ChatBody, videos: int) -> list[float | None]:
    """Return the rate that `mm_processor_kwargs` gives each `video_url` part, and then the rate for any other part."""
    given = body.mm_processor_kwargs.fps
    rates: list[float | None] = [*given] if isinstance(given, list) else [given]
    if len(rates) == 1:
        return rates * (videos + 1)
    if len(rates) != videos:
        message = f"mm_processor_kwargs.fps has {len(rates)} rates for {videos} videos; give one, or one for each"
        raise ApiError(message, param="mm_processor_kwargs.fps")
    return [*rates, None]


def _ending(body: Body) -> Ending:
    return Ending(body.stop_token_ids, is_shown=False)  # vLLM never shows the token that ends the answer


def _thinking(body: ChatBody, template_takes_effort: bool) -> dict[str, Any]:
    """Return the settings that control reasoning.

    `reasoning_effort` is passed to a chat template that reads it. For any other template it sets a token budget.
    """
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
    """Convert a message to the engine's form, and take its media from `files`.

    It is built anew from the validated parts, so that nothing in it can name a local file.
    """
    content = [
        {"type": "image", "image": next(files)} if part.link else text_part(part.text or part.refusal)
        for part in message.content
    ]
    calls = [{"id": call.id, "type": "function", "function": call.function.model_dump()} for call in message.tool_calls]
    for call in calls:  # chat templates serialize the arguments themselves, so they need them parsed
        function: Any = call["function"]
        with contextlib.suppress(ValueError, TypeError):
            function["arguments"] = json.loads(function["arguments"] or "{}")
    fields = message.model_dump(include={"role", "name", "tool_call_id", "reasoning_content"}, exclude_none=True)
    return fields | {"content": content} | ({"tool_calls": calls} if calls else {})
