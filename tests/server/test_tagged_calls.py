"""Qwen3.5's form of a tool call, in which each parameter has tags of its own."""

import json

import jsonschema
import pytest

import qvl
from tests.support.checkpoints import TEMPLATE
from tests.support.serving import script, server_in_thread
from tools.client import CHAT, user

TAGGING = "{% if tools %}{{ tools | tojson }} <tool_call><function=name><parameter=name>{% endif %}" + TEMPLATE
PLACE = {"type": "object", "properties": {"x": {"type": "integer"}}, "required": ["x"], "additionalProperties": False}
NULLABLE = {"anyOf": [{"type": "string"}, {"type": "null"}]}
# A parameter's schema, what the model writes, and what that means.
VALUES = [
    ({"type": "string"}, "42", "42"),
    ({"type": "string"}, "None", "None"),
    ({"type": "string"}, "", ""),
    ({"type": "string"}, ' "é"\n\n</tool_call> </parameter>.\n', ' "é"\n\n</tool_call> </parameter>.\n'),
    ({"type": "string", "format": "date"}, "2026-01-31", "2026-01-31"),
    ({"type": "integer"}, "42", 42),
    ({"type": "number"}, "-0.5", -0.5),
    ({"type": "boolean"}, "True", True),
    ({"type": "boolean"}, "false", False),
    ({"enum": ["1", 2, "a b"]}, "1", "1"),
    ({"enum": ["1", 2, "a b"]}, "2", 2),
    (NULLABLE, "None", None),
    (NULLABLE, "7", "7"),
    ({"type": ["string", "number"]}, "7", 7),
    ({}, "[1, 2]", [1, 2]),
    ({}, "NaN", "NaN"),
    ({}, "52e4817", "52e4817"),
    ({}, "52e4", 520000.0),
    ({"type": "array", "items": {"$ref": "#/$defs/place"}}, '[{"x": 1}]', [{"x": 1}]),
    ({"$ref": "#/$defs/word"}, "12", "12"),
    ({"allOf": [{"$ref": "#/$defs/word"}]}, "12", "12"),
]


@pytest.fixture
def model(qwen2):
    return qvl.load(qwen2.model, precision="exact", chat_template=TAGGING)


@pytest.fixture
def ask(model):
    with server_in_thread(model) as server:

        def asked(parameters, strict=False, **more):
            tools = [{"type": "function", "function": {"name": "go", "parameters": parameters, "strict": strict}}]
            status, reply = server.ask(CHAT, {"messages": [user("Hi")], "tools": tools, "seed": 0, **more})
            return reply["choices"][0] if status == 200 else (status, reply["error"]["message"])

        yield asked


def call(**values):
    parameters = "".join(f"<parameter={name}>\n{value}\n</parameter>\n" for name, value in values.items())
    return f"<tool_call>\n<function=go>\n{parameters}</function>\n</tool_call>"


def arguments(choice):
    return [json.loads(each["function"]["arguments"]) for each in choice["message"].get("tool_calls", ())]


@pytest.mark.parametrize(
    "uncompilable", [{}, {"anyOf": [{"required": ["p1"]}]}, {"propertyNames": {"pattern": "(?!x)"}}]
)
def test_values_get_the_types_of_their_schemas(model, ask, monkeypatch, uncompilable):
    schemas, written, meant = ({f"p{n}": each for n, each in enumerate(column)} for column in zip(*VALUES, strict=True))
    parameters = {"properties": schemas, "required": ["p1"], "$defs": {"place": PLACE, "word": {"type": "string"}}}
    parameters |= uncompilable
    script(monkeypatch, model, f"So.\n\n{call(**dict(reversed(written.items())))}\n{call(p1='x')}\n")
    choice = ask(parameters)
    assert (choice["message"]["content"], choice["finish_reason"]) == ("So.\n\n", "tool_calls")
    assert json.dumps(arguments(choice), sort_keys=True) == json.dumps([meant, {"p1": "x"}], sort_keys=True)

    cut = ask(parameters, max_tokens=60)
    assert cut["finish_reason"] == "length" and not arguments(cut) and "<function=go>" in cut["message"]["content"]


@pytest.mark.parametrize(
    ("parameters", "values"),
    [
        (None, {}),
        ({"type": "object"}, {"a": 1, "b": "c"}),
        (PLACE | {"additionalProperties": True}, {"xx": "a", "x": 1, "y": 2}),
        ({"$ref": "#/$defs/a", "$defs": {"a": {"properties": {"zip": {"type": "string"}}}}}, {"zip": "123"}),
        (
            {"properties": {"a": {"anyOf": [{"$ref": "#/properties/a"}] * 9}, "b": {"type": [{}], "enum": 3}}},
            {"a": 1, "b": "c"},
        ),
    ],
)
def test_parameters_that_are_not_plainly_listed(model, ask, monkeypatch, parameters, values):
    script(monkeypatch, model, call(**values))
    assert arguments(ask(parameters)) == [values]


def test_a_value_needs_no_new_line_before_its_end(model, ask, monkeypatch):
    script(monkeypatch, model, call(a="Paris", b="B").replace("Paris\n", "Paris"))
    assert arguments(ask({"type": "object"})) == [{"a": "Paris", "b": "B"}]


def test_earlier_calls_reach_the_template_with_their_arguments_parsed(qwen2):
    shown = "{% for m in messages if m.tool_calls %}{{ m.tool_calls[0].function.arguments | items | list }}{% endfor %}"
    model = qvl.load(qwen2.model, chat_template=shown + TAGGING)

    def rendered(arguments):
        calls = [{"function": {"name": "go", "arguments": arguments}}]
        return model.render([user("Hi"), {"role": "assistant", "tool_calls": calls}, {"role": "tool", "content": "."}])

    assert rendered('{"a": 1}') == rendered({"a": 1}) and "[('a', 1)]" in rendered({"a": 1})
    with pytest.raises(qvl.QvlError, match="message 2"):
        rendered('{"a":')


def test_a_strict_call_follows_its_schema_whatever_the_model_wants(ask):
    digit = {"type": "integer", "minimum": 0, "maximum": 9}
    schemas = {"a": digit, "b": {"type": "string", "pattern": "^[xy]{3}$"}, "c": {"enum": ["u", None]}}
    schemas["e"] = {"anyOf": [{"type": "string", "maxLength": 2}, digit | {"minimum": 5}]}
    schemas["d"] = {"type": "array", "items": {"$ref": "#/properties/a"}, "maxItems": 2}
    parameters = {"type": "object", "properties": schemas, "required": list(schemas), "additionalProperties": False}
    for seed in range(4):
        [given] = arguments(ask(parameters, strict=True, tool_choice="required", parallel_tool_calls=False, seed=seed))
        jsonschema.validate(given, parameters)


@pytest.mark.parametrize(
    "parameters", [{"anyOf": [PLACE, {"required": ["y"]}]}, {"properties": {"a>": {}}}, {"required": 1}]
)
def test_a_schema_that_tags_cannot_follow_is_refused_only_if_strict(ask, parameters):
    assert ask(parameters, strict=True)[0] == 400
    assert ask(parameters, max_tokens=1)["finish_reason"] == "length"
