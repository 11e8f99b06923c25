"""Pydantic models of the JSON request bodies. Unknown keys are collected for a warning, and null counts as absent."""

import functools
import json
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, NoReturn, TypeVar

from pydantic import (
    AliasChoices,
    BaseModel,
    BeforeValidator,
    Discriminator,
    Field,
    StrictInt,
    Tag,
    ValidationError,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    create_model,
    model_validator,
)
from pydantic_core import PydanticUseDefault

from qvl.options.settings import SETTINGS
from qvl.server.dialects.openai.ignored import ignored_names
from qvl.server.dialects.openai.spellings import respell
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
Fps = Annotated[float, Field(ge=0.001, le=1000)]
Item = TypeVar("Item")
# A list whose validation stops at the first bad item. An error for each of many items would hold the GIL for seconds.
Many = Annotated[list[Item], Field(fail_fast=True)]
TopLogprobs = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]


def _string_as(expand: Any) -> BeforeValidator:
    """Return a validator that accepts a string as shorthand, and turns it into the full form with `expand`."""
    return BeforeValidator(lambda value: expand(value) if isinstance(value, str) else value)


def _valid_or_ignored(value: Any, validate: ValidatorFunctionWrapHandler, info: ValidationInfo) -> Any:
    """Validate a key whose bad value does not fail the request, but is reported as having no effect."""
    try:
        return validate(value)
    except ValidationError:
        if info.context is not None:
            info.context.extend(ignored_names(str(info.field_name), value))
        raise PydanticUseDefault from None


_OR_IGNORED = WrapValidator(_valid_or_ignored)


@functools.cache
def _spellings(kind: type[BaseModel]) -> list[list[str]]:
    """Return the keys of each of a model's fields. If a request has several of them, the first counts."""
    aliases = {name: field.validation_alias for name, field in kind.model_fields.items()}
    return [
        [*map(str, alias.choices)] if isinstance(alias, AliasChoices) else [str(alias or name)]
        for name, alias in aliases.items()
    ]


class JsonObject(BaseModel):
    """The base of all the models here. It drops keys whose value is null, so that their defaults apply.

    The names of keys that have no effect are added to the validation's context, which is a list.
    """

    prefix: ClassVar[str] = ""  # what comes before a key's name in a warning
    labels: ClassVar[tuple[str, ...]] = ()  # keys that only name or describe the object, and need no warning

    @model_validator(mode="before")
    @classmethod
    def _sort_keys(cls, given: Any, info: ValidationInfo) -> Any:
        if not isinstance(given, dict):
            return given
        given = {key: value for key, value in given.items() if value is not None}
        if info.context is not None:
            for key in cls._unused(given):
                info.context.extend(cls.prefix + name for name in ignored_names(key, given[key]))
        return given

    @classmethod
    def _unused(cls, given: dict[str, Any]) -> list[str]:
        """Return the keys that no field reads, and any second spelling of a field that has another value."""
        used = {*cls.labels}
        for spellings in _spellings(cls):
            present = [key for key in spellings if key in given]
            used.update(key for key in present if key == present[0] or given[key] == given[present[0]])
        return [key for key in given if key not in used]


class Sizing(JsonObject):
    """The keys that limit how much of a medium the model sees: its pixels, pages and frame rate."""

    min_pixels: Count | None = None
    max_pixels: Count | None = None
    pages: (
        Annotated[str, Field(max_length=1000)] | StrictInt | Annotated[Many[StrictInt], Field(max_length=1000)] | None
    ) = None
    fps: Fps | None = None


class ProcessorKeywords(Sizing):
    """vLLM's `mm_processor_kwargs`, which hold for all the media of a request. `fps` may have a rate for each video."""

    prefix = "mm_processor_kwargs."

    fps: Fps | Annotated[Many[Fps], Field(min_length=1)] | None = None  # type: ignore[assignment]


class Link(Sizing):
    """The URL of a picture, a document, a video or a sound."""

    prefix = "messages.content."
    labels = ("data", "file_data", "file_id", "format")

    url: str
    detail: str = "auto"
    filename: Annotated[str, _OR_IGNORED] = ""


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

    prefix = "messages.content."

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

    @classmethod
    def _unused(cls, given: dict[str, Any]) -> list[str]:
        """A part is only what its `type` names, whatever else it holds."""
        others = [key for key in ("text", *MEDIA_KINDS) if key in given and key != given.get("type")]
        return super()._unused(given) + others

    @model_validator(mode="after")
    def _has_what_its_type_names(self) -> "Content":
        if self.type not in self.model_fields_set:
            raise ValueError(f'a part of type "{self.type}" needs the key "{self.type}"')
        return self


Contents = Annotated[Many[Content], _string_as(lambda text: [{"type": "text", "text": text}])]


class FunctionCallBody(JsonObject):
    """The name and arguments of a tool call in the chat history."""

    labels = ("parsed_arguments",)  # OpenAI's client adds it
    prefix = "messages.tool_calls.function."

    name: str
    arguments: Any = "{}"


class ToolCallBody(JsonObject):
    """A tool call that an earlier assistant message made."""

    prefix = "messages.tool_calls."
    labels = ("type", "index")

    id: str = ""
    function: FunctionCallBody


class Message(JsonObject):
    """One message of a chat."""

    prefix = "messages."
    labels = ("id", "parsed", "annotations")

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Contents = []
    tool_calls: Many[ToolCallBody] = []
    name: str | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None


class Function(JsonObject):
    """The definition of a tool, with a JSON schema for its `parameters`."""

    prefix = "tools.function."

    name: Annotated[str, Field(min_length=1, max_length=256)]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = Field(False, exclude=True)


class Tool(JsonObject):
    """An entry of `tools`, or a `tool_choice` that names one tool."""

    prefix = "tools."

    type: Literal["function"] = "function"
    function: Function


class AllowedTools(JsonObject):
    """Those of the `tools` that the model may call, and whether it must."""

    prefix = "tool_choice.allowed_tools."

    mode: Literal["auto", "required"] = "auto"
    tools: Many[Tool] = Field(max_length=MAX_TOOLS)


class AllowedToolsChoice(JsonObject):
    """A `tool_choice` that names several tools."""

    prefix = "tool_choice."

    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


def _kind_of_choice(given: Any) -> str:
    """Return the tag of a `tool_choice`'s form. The brackets keep it out of an error's location."""
    kind = given.get("type") if isinstance(given, dict) else getattr(given, "type", None)
    return "[mode]" if isinstance(given, str) else "[several]" if kind == "allowed_tools" else "[one]"


ToolChoice = Annotated[
    Annotated[Literal["none", "auto", "required"], Tag("[mode]")]
    | Annotated[Tool, Tag("[one]")]
    | Annotated[AllowedToolsChoice, Tag("[several]")],
    Discriminator(_kind_of_choice),
]


class NamedSchema(JsonObject):
    """The `json_schema` object of a `response_format`. Without a `schema`, any JSON object will do."""

    prefix = "response_format.json_schema."
    labels = ("name", "strict")

    json_schema: dict[str, Any] | None = Field(None, alias="schema")


class ResponseFormat(JsonObject):
    """The `response_format` key, which asks for JSON through constrained decoding."""

    prefix = "response_format."
    labels = ("name", "strict")

    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema | None = None
    inline_schema: dict[str, Any] | None = Field(default=None, alias="schema")  # llama.cpp's form

    @classmethod
    def _unused(cls, given: dict[str, Any]) -> list[str]:
        """The type "text" asks for no JSON, whatever schema is beside it."""
        schemas = [key for key in ("json_schema", "schema") if key in given and given.get("type", "text") == "text"]
        return super()._unused(given) + schemas


class Prediction(JsonObject):
    """OpenAI's predicted output: text that the answer may repeat, which is a source of draft tokens."""

    prefix = "prediction."
    labels = ("type",)

    content: Contents = []


class StreamOptions(JsonObject):
    """The `stream_options` key."""

    prefix = "stream_options."

    include_usage: bool = False


class TemplateKeywords(BaseModel, extra="allow"):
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
    return_progress: Annotated[bool, _OR_IGNORED] = False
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
    skip_special_tokens: Annotated[bool, _OR_IGNORED] = True
    stop_token_ids: Annotated[Many[int], Field(max_length=1024), _OR_IGNORED] = Field([])


class ChatBody(Body):
    """The body of `POST /v1/chat/completions`."""

    messages: Many[Message] = Field(min_length=1, max_length=MAX_MESSAGES)
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    tools: Many[Tool] = Field([], max_length=MAX_TOOLS)
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    add_generation_prompt: bool = False
    reasoning_effort: str = ""
    chat_template_kwargs: TemplateKeywords = TemplateKeywords()
    thinking_budget: Any = None
    image_max_tokens: Count | None = None
    image_min_tokens: Count | None = None
    video_max_tokens: Count | None = None
    mm_processor_kwargs: ProcessorKeywords = ProcessorKeywords()
    parse_special: Annotated[bool, _OR_IGNORED] = False


class CompletionBody(Body):
    """The body of `POST /v1/completions`."""

    prompt: str | Many[str] | Many[StrictInt] | Many[Many[StrictInt]]
    logprobs: TopLogprobs | None = None
    echo: bool = False
    suffix: Literal[""] = ""
    parse_special: bool = True

    @property
    def prompts(self) -> list[Any]:
        """Each prompt, as a text or a list of tokens."""
        prompt = self.prompt
        return [prompt] if isinstance(prompt, str) or not prompt or isinstance(prompt[0], int) else prompt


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


def json_object(data: bytes | bytearray) -> dict[str, Any]:
    """Parse a request's body, in any dialect."""
    if sum(map(data.count, b",[{")) > MAX_JSON_VALUES:
        raise ApiError(f"the body has more than {MAX_JSON_VALUES:,} commas and brackets; send less", 413)
    try:
        given = json.loads(data, parse_constant=_no_constant)
    except ValueError as error:
        raise ApiError(f"the body is not JSON ({error})") from None
    if not isinstance(given, dict):
        raise ApiError("the body: Input should be a JSON object")
    return given


def validated(given: dict[str, Any], kind: type[SomeBody]) -> tuple[SomeBody, list[str]]:
    """Validate a body. Return it with the names of its keys that have no effect.

    If it is invalid, raise an `ApiError` that names the key at fault, if any.
    """
    for key, instead in _UNSUPPORTED_KEYS.items():
        if given.get(key):
            raise ApiError(f"this server does not take {key}; use {instead}", param=key)
    respell(given, is_chat=kind is ChatBody)
    ignored: list[str] = []
    try:
        return kind.model_validate(given, context=ignored), ignored
    except ValidationError as error:
        # A union has an error for each of its members. The deepest is from the member that came closest to matching.
        deepest = max(error.errors(include_input=False), key=lambda each: len(each["loc"]))
        # Pydantic puts the names of union members in the location, and they mean nothing to a client.
        param = ".".join(
            str(each) for each in deepest["loc"] if "[" not in str(each) and each not in ("str", "constrained-float")
        )
        if deepest["type"] == "model_type":
            expected = "Input should be a JSON object"
        else:
            expected = deepest["msg"].removeprefix("Value error, ")
        raise ApiError(f"{param or 'the body'}: {expected}", param=param or None) from None
