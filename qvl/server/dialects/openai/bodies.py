"""Pydantic models of the JSON request bodies. Unknown keys are ignored, and null counts as absent."""

import json
from typing import TYPE_CHECKING, Annotated, Any, Literal, NoReturn, TypeVar

from pydantic import (
    AliasChoices,
    BaseModel,
    BeforeValidator,
    Field,
    StrictInt,
    ValidationError,
    create_model,
    model_validator,
)

from qvl.options.settings import SETTINGS
from qvl.server.errors import ApiError
from qvl.server.policy import (
    MAX_CHOICES,
    MAX_JSON_VALUES,
    MAX_MESSAGES,
    MAX_STOP_LENGTH,
    MAX_STOPS,
    MAX_TOOLS,
    MAX_TOP_LOGPROBS,
)

Count = Annotated[int, Field(ge=1, le=1 << 40)]
Item = TypeVar("Item")
# A list whose validation stops at the first bad item. An error for each of many items would hold the GIL for seconds.
Many = Annotated[list[Item], Field(fail_fast=True)]
TopLogprobs = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]


def _string_as(expand: Any) -> BeforeValidator:
    """Return a validator that accepts a string as shorthand, and turns it into the full form with `expand`."""
    return BeforeValidator(lambda value: expand(value) if isinstance(value, str) else value)


class JsonObject(BaseModel):
    """The base of all the models here. It drops keys whose value is null, so that their defaults apply."""

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        return {key: value for key, value in given.items() if value is not None} if isinstance(given, dict) else given


class Sizing(JsonObject):
    """The keys that limit how much of a medium the model sees: its pixels, pages and frame rate."""

    min_pixels: Count | None = None
    max_pixels: Count | None = None
    pages: (
        Annotated[str, Field(max_length=1000)] | StrictInt | Annotated[Many[StrictInt], Field(max_length=1000)] | None
    ) = None
    fps: Annotated[float, Field(ge=0.001, le=1000)] | None = None


class Link(Sizing):
    """The URL of a picture, a document, a video or a sound."""

    url: str
    detail: str = "auto"


def _with_url_from(key: str) -> BeforeValidator:
    """Return a validator that makes a `Link` from an object with base64 under `key`, bare or as a data URL."""

    def with_url(given: Any) -> Any:
        if not isinstance(given, dict) or not isinstance(data := given.get(key), str):
            raise ValueError(f'give an object with the content as base64 in "{key}"; this server stores no files')
        return given | {"url": data if data.startswith("data:") else f"data:;base64,{data}"}

    return BeforeValidator(with_url)


# The `Attachment.kind` for each type of media part. With None, the content decides.
MEDIA_KINDS = {"image_url": None, "file": None, "video_url": "video", "audio_url": "audio", "input_audio": "audio"}
Url = Annotated[Link | None, _string_as(lambda url: {"url": url})]


class Content(Sizing):
    """One content part of a message: text or a medium, under the key that its `type` names."""

    type: Literal["text", "image_url", "file", "video_url", "audio_url", "input_audio", "refusal"]
    text: str = ""
    refusal: str = ""
    image_url: Url = None
    video_url: Url = None
    audio_url: Url = None
    file: Annotated[Link | None, _with_url_from("file_data")] = None
    input_audio: Annotated[Link | None, _with_url_from("data")] = None

    @property
    def link(self) -> Link | None:
        """The part's medium, or None if it is text."""
        return getattr(self, self.type) if self.type in MEDIA_KINDS else None

    @model_validator(mode="after")
    def _has_what_its_type_names(self) -> "Content":
        if self.type not in self.model_fields_set:
            raise ValueError(f'a part of type "{self.type}" needs the key "{self.type}"')
        return self


Contents = Annotated[Many[Content], _string_as(lambda text: [{"type": "text", "text": text}])]


class FunctionCallBody(JsonObject):
    """The name and arguments of a tool call in the chat history."""

    name: str
    arguments: Any = "{}"


class ToolCallBody(JsonObject):
    """A tool call that an earlier assistant message made."""

    id: str = ""
    function: FunctionCallBody


class Message(JsonObject):
    """One message of a chat."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Contents = []
    tool_calls: Many[ToolCallBody] = []
    name: str | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None


class Function(JsonObject):
    """The definition of a tool, with a JSON schema for its `parameters`."""

    name: Annotated[str, Field(min_length=1, max_length=256)]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = Field(False, exclude=True)


class Tool(JsonObject):
    """An entry of `tools`, or a `tool_choice` that names one tool."""

    type: Literal["function"] = "function"
    function: Function


class NamedSchema(JsonObject):
    """The `json_schema` object of a `response_format`. Only its `schema` is used."""

    json_schema: dict[str, Any] = Field(alias="schema")


class ResponseFormat(JsonObject):
    """The `response_format` key, which asks for JSON through constrained decoding."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema | None = None
    inline_schema: dict[str, Any] | None = Field(default=None, alias="schema")  # llama.cpp's form


class Prediction(JsonObject):
    """OpenAI's predicted output: text that the answer may repeat, which is a source of draft tokens."""

    content: Contents = []


class StreamOptions(JsonObject):
    """The `stream_options` key."""

    include_usage: bool = False


class TemplateKeywords(JsonObject, extra="allow"):
    """The `chat_template_kwargs` key: variables for the chat template, with any names."""

    enable_thinking: bool | None = None


def _setting_fields() -> dict[str, Any]:
    """Return a pydantic field for each setting that declares request keys. `Settings` checks the values itself."""
    return {
        name: (
            bool | None if option.kind is bool else Any,
            Field(None, validation_alias=AliasChoices(*option.request_keys)),
        )
        for name, option in SETTINGS.items()
        if option.request_keys
    }


if TYPE_CHECKING:
    SettingsBody = JsonObject
else:
    SettingsBody = create_model("SettingsBody", __base__=JsonObject, **_setting_fields())


class Body(SettingsBody):
    """The keys that both routes take: the settings that are passed on unchanged, and these, in OpenAI's own form."""

    model: str = Field("", max_length=1000)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    max_tokens: int | None = Field(None, ge=-1)
    max_completion_tokens: int | None = Field(None, ge=-1)
    seed: int | None = None
    stop: Annotated[
        Many[Annotated[str, Field(max_length=MAX_STOP_LENGTH)]] | None,
        Field(max_length=MAX_STOPS),
        _string_as(lambda stop: [stop]),
    ] = None
    response_format: ResponseFormat = ResponseFormat()
    prediction: Prediction = Prediction()


class ChatBody(Body):
    """The body of `POST /v1/chat/completions`."""

    messages: Many[Message] = Field(min_length=1, max_length=MAX_MESSAGES)
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    tools: Many[Tool] = Field([], max_length=MAX_TOOLS)
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    add_generation_prompt: bool = False
    reasoning_effort: str = ""
    chat_template_kwargs: TemplateKeywords = TemplateKeywords()
    thinking_budget: Any = None
    image_max_tokens: Count | None = None
    image_min_tokens: Count | None = None
    video_max_tokens: Count | None = None
    mm_processor_kwargs: Sizing = Sizing()


class CompletionBody(Body):
    """The body of `POST /v1/completions`."""

    prompt: str | Many[str] | Many[StrictInt] | Many[Many[StrictInt]]
    logprobs: TopLogprobs | None = None
    echo: bool = False
    suffix: Literal[""] = ""
    parse_special: bool = True


# Unsupported keys, with what to use instead. If they were ignored, the answer would seem to have followed them.
_UNSUPPORTED_KEYS = {
    "grammar": "response_format or regex",
    "guided_grammar": "response_format or regex",
    "functions": "tools",
}
SomeBody = TypeVar("SomeBody", bound=Body)


def _no_constant(name: str) -> NoReturn:
    """Reject NaN and Infinity, which Python's JSON parser would accept."""
    raise ValueError(f"{name} is no JSON number")


def read_body(data: bytes | bytearray, kind: type[SomeBody]) -> SomeBody:
    """Parse and validate a JSON body. If it is invalid, raise an `ApiError` that names the key at fault, if any."""
    if sum(map(data.count, b",[{")) > MAX_JSON_VALUES:
        raise ApiError(f"the body has more than {MAX_JSON_VALUES:,} commas and brackets; send less", 413)
    try:
        given = json.loads(data, parse_constant=_no_constant)
    except ValueError as error:
        raise ApiError(f"the body is not JSON ({error})") from None
    for key, instead in _UNSUPPORTED_KEYS.items():
        if isinstance(given, dict) and given.get(key):
            raise ApiError(f"this server does not take {key}; use {instead}", param=key)
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        # A union has an error for each of its members. The deepest is from the member that came closest to matching.
        deepest = max(error.errors(include_input=False), key=lambda each: len(each["loc"]))
        # Pydantic puts the names of union members in the location, and they mean nothing to a client.
        param = ".".join(str(each) for each in deepest["loc"] if "[" not in str(each) and each not in ("str", "Tool"))
        if deepest["type"] == "model_type":
            expected = "Input should be a JSON object"
        else:
            expected = deepest["msg"].removeprefix("Value error, ")
        raise ApiError(f"{param or 'the body'}: {expected}", param=param or None) from None
