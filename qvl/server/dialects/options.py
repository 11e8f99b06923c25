"""Reads the generation settings of a body. Every route takes them under the names of all the dialects."""

from typing import Annotated, Any, Literal

from pydantic import Field, StrictBool

from qvl.options.settings import OWN_VARIABLES, SETTINGS
from qvl.outputs.generation import Ending
from qvl.server.dialects.fields import Body, Fields, Json, agreed, list_of, refusal
from qvl.server.dialects.llama_server.requests import logit_bias_of
from qvl.server.policy import MAX_STOP_LENGTH, MAX_STOPS, MAX_TOP_LOGPROBS
from qvl.text.tokenizer import Tokenizer

THINKING_BUDGETS = {"minimal": 64, "low": 256, "medium": 1024}  # tokens, by `reasoning_effort`

_LIMIT_KEYS = ("max_tokens", "max_completion_tokens", "max_output_tokens", "max_new_tokens", "n_predict", "num_predict")
_BUDGET_KEYS = """thinking_budget thinking_token_budget thinking_budget_tokens reasoning_budget_tokens
    thinking.budget_tokens reasoning.max_tokens"""
_Limit = Annotated[int, Field(ge=-2)]  # -1 is no limit, and -2 is until the context is full
_TopLogprobs = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
_Stop = Annotated[str, Field(max_length=MAX_STOP_LENGTH)]
_Stops = _Stop | list_of(_Stop, MAX_STOPS)
_TokenIds = list_of(Annotated[int, Field(ge=0)], 1024)
_ANY_OBJECT = {"type": "object"}
_SAMPLERS = {"e": "penalties", "k": "top_k", "p": "top_p", "m": "min_p", "t": "temperature"}  # in their order
# As in llama.cpp, a sampler that a list leaves out does not run. Its older lists never name the penalties.
_SWITCHED_OFF = {"top_k": 0, "top_p": 1.0, "min_p": 0.0, "temperature": 1.0}


def read_options(body: Body, tokenizer: Tokenizer) -> Json:
    """Return the settings that a body gives, as keywords of `Settings.updated`, which checks most of their values."""
    options = {
        name: body.take(" ".join(option.request_keys), bool if option.kind is bool else Any)
        for name, option in SETTINGS.items()
        if option.request_keys
    }
    samplers = body.take("samplers", list | str, [])
    known = [
        _SAMPLERS.get(each, each) for each in map(str, samplers) if each in _SAMPLERS or each in _SAMPLERS.values()
    ]
    if known != [each for each in _SAMPLERS.values() if each in known]:
        order = ", ".join(_SAMPLERS.values())
        raise refusal("samplers", f"this server always runs {order}, in that order; leave it out")
    options |= {name: value for name, value in _SWITCHED_OFF.items() if samplers and name not in known}
    limits = [body.take(key, _Limit, -1) for key in _LIMIT_KEYS]
    stop = body.take("stop stop_sequences", _Stops, ())
    seed = body.take("seed", int)
    logprobs = body.take("logprobs", StrictBool | _TopLogprobs, False)  # the older routes give a number here
    top = max(body.take(key, _TopLogprobs, 0) for key in ("top_logprobs", "n_probs"))
    skips_special = body.take("skip_special_tokens", bool)
    return options | {
        "max_tokens": min((each for each in limits if each >= 0), default=None),
        "stop": None if stop == () else [*filter(None, [stop] if isinstance(stop, str) else stop)],
        "seed": seed and (seed % 2**64 if seed < -1 else seed),  # only -1 asks for a random one
        "logprobs": logprobs is not False,
        "top_logprobs": max(top, 0 if isinstance(logprobs, bool) else logprobs),
        "logit_bias": logit_bias_of(options["logit_bias"], tokenizer),
        "allowed_token_ids": options["allowed_token_ids"] or None,
        "grammar": options["grammar"] or None,  # llama-server's clients send an empty one
        "show_special": None if skips_special is None else not skips_special,
        "json_schema": _schema(body, options["json_schema"]),
        "prediction": _prediction(body.object("prediction")),
    }


def read_ending(body: Body, tokenizer: Tokenizer) -> Ending:
    """As in vLLM, the token that ends the answer is never shown."""
    tokens = [each for each in body.take("stop_token_ids", _TokenIds, []) if each < len(tokenizer)]
    return Ending(tokens, is_shown=False, keeps_stop=body.take("include_stop_str_in_output", bool, False))


def _prediction(prediction: Fields) -> str | None:
    prediction.skip("type")
    if prediction.holds("content", str):
        return prediction.text("content")
    parts = [*prediction.objects("content")]
    for part in parts:
        part.skip("type")
    return "".join(part.text("text") for part in parts) or None


def _schema(body: Body, own: Any) -> Any:
    """Return the schema that the answer must follow, if any. `own` is the one under a key of `Settings`."""
    formats = [
        body.object("response_format"),
        body.object("text").object("format"),
        body.object("output_config").object("format"),
        body.object("output_format"),
    ]
    found = {"json_schema": own} | {each.place: _schema_in(each) for each in formats}
    if body.take("structured_outputs.json_object", bool):
        found["structured_outputs.json_object"] = _ANY_OBJECT
    if ollamas := body.take("format", Literal["json", "", False] | dict):
        found["format"] = _ANY_OBJECT if ollamas == "json" else ollamas
    return agreed({place: schema for place, schema in found.items() if schema is not None})


def _schema_in(form: Fields) -> Any:
    """Read a `response_format`. Its schema may be under `json_schema.schema`, `json_schema` or `schema`."""
    form.skip("name", "strict")
    kind = form.take("type", Literal["text", "json_object", "json_schema"])
    if kind == "text" or not (kind or "json_schema" in form or "schema" in form):
        return None
    is_named = "json_schema" in form
    named = form.object("json_schema")
    if "schema" not in named and named.unread.keys() & {"type", "properties", "$ref"}:
        named.unread = {"schema": named.unread}
    named.skip("name", "strict")
    schema = form.take("json_schema.schema schema", dict)
    if schema is None and not is_named and kind == "json_schema":
        raise refusal(form.place, 'give "json_schema": {"schema": ...}')
    return _ANY_OBJECT if schema is None else schema


def read_template_options(body: Body, template: str, thinks_unasked: bool | None) -> Json:
    """Return the settings for reasoning, and the variables for the chat template, whose source is `template`.

    An effort is passed to a template that reads it. For any other template it sets a token budget.
    """
    is_reasoning = body.take("reasoning", bool) if body.holds("reasoning", bool) else None
    effort = body.take("reasoning_effort reasoning.effort" + " think" * body.holds("think", str), str)
    keys = "chat_template_kwargs.enable_thinking enable_thinking think reasoning.enabled"
    switches = {"think": body.take(keys + " thinking" * body.holds("thinking", bool), bool), "reasoning": is_reasoning}
    if kind := body.take("thinking.type", str):
        switches["thinking"] = kind != "disabled"
    switch = agreed({key: each for key, each in switches.items() if each is not None})
    budget = body.take(_BUDGET_KEYS)
    if switch is None and effort:
        switch = effort != "none"
    elif switch is None and budget is None:
        switch = thinks_unasked
    anthropics = body.take("output_config.effort", str)  # unlike the others, it does not switch reasoning on
    effort = effort or (switch and anthropics)

    given = body.object("chat_template_kwargs")
    if own := sorted(OWN_VARIABLES & given.unread.keys()):
        raise refusal(given.at(own[0]), "this comes from the request itself; leave it out")
    variables, given.unread = given.unread, {}
    body.count_text(variables)
    if "documents" in template and "documents" in body:
        variables["documents"] = body.take("documents")
    if "reasoning_effort" not in template:
        budget = THINKING_BUDGETS.get(effort or "") if budget is None else budget
    elif effort and effort != "none":
        variables.setdefault("reasoning_effort", effort)
    if switch is not None:
        variables["enable_thinking"] = switch
    return {"chat_template_kwargs": variables, "thinking_budget": budget}
