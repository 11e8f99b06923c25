"""The grammars of tool calls against `jsonschema`, and their parser fed a piece at a time."""

import itertools
import json
import random

import jsonschema
import pytest

import qvl
from qvl.outputs.tool_calls import CallDelta, ToolCall, ToolCallParser, call_rules
from qvl.outputs.tool_formats import JsonToolFormat, TaggedToolFormat
from tests.server.test_tagged_calls import PLACE, VALUES

INTEGER, STRING = {"type": "integer"}, {"type": "string"}
EDIT = {"type": "object", "properties": {"old": STRING, "new": STRING, "all": {"type": "boolean"}}}
EDIT |= {"required": ["old", "new"], "additionalProperties": False}
SCHEMA = {
    "type": "object",
    "properties": {
        "path": STRING,
        "offset": INTEGER | {"minimum": 0},
        "limit": INTEGER,
        "edits": {"type": "array", "items": {"$ref": "#/$defs/edit"}, "minItems": 1, "maxItems": 2},
        "then": {"anyOf": [{"$ref": "#"}, {"type": "null"}], "default": None},
        "last": EDIT | {"type": ["object", "null"]},
        "tags": {"type": "object", "properties": {"a": INTEGER}, "additionalProperties": {"type": "boolean"}},
    },
    "required": ["path", "limit"],
    "additionalProperties": False,
    "$defs": {"edit": EDIT},
}
FORMATS = [JsonToolFormat, TaggedToolFormat]


@pytest.fixture(scope="module")
def engine(qwen2):
    return qvl.load(qwen2.model)._engine


def written(form, arguments, **layout):
    if isinstance(form, JsonToolFormat):
        return f"<tool_call>\n{form.head}{json.dumps(arguments, **layout)}}}\n</tool_call>"
    texts = {key: value if isinstance(value, str) else json.dumps(value, **layout) for key, value in arguments.items()}
    parameters = "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in texts.items())
    return f"<tool_call>\n{form.head}{parameters}</function>\n</tool_call>"


def acceptor(engine, form):
    constraint = engine._grammars.compile(call_rules([form], required=True, several=False, otherwise=None))

    def accepts(text):
        tokens = [*engine.tokenizer.encode(text), engine.tokenizer.eos]
        return constraint.count_possible(tokens) == len(tokens)

    return accepts


def arguments_of(rng, depth=0):
    """Most follow `SCHEMA`. The keys of every object are shuffled."""

    def some(values, always=()):
        keys = [key for key in values if rng.random() < (0.95 if key in always else 0.03 if key == "x" else 0.5)]
        return {key: values[key]() for key in rng.sample(keys, len(keys))}

    def edit():
        return some({"old": lambda: 'a"', "new": str, "all": bool, "x": int}, ("old", "new"))

    values = {
        "path": lambda: "a b",
        "offset": lambda: rng.randrange(-1, 20),
        "limit": lambda: rng.choice([5] * 20 + [0.5]),
        "edits": lambda: [edit() for _ in range(rng.choice([0, 3, *[1, 2] * 8]))],
        "then": lambda: arguments_of(rng, depth + 1) if depth < 2 and rng.random() < 0.5 else None,
        "last": lambda: rng.choice([None, edit()]),
        "tags": lambda: some({"a": lambda: rng.choice([1] * 9 + [True]), "ab": bool, "x": int}),
        "x": int,
    }
    return some(values, ("path", "limit"))


@pytest.mark.parametrize("kind", FORMATS)
def test_a_grammar_takes_what_the_schema_does_in_any_order(engine, kind):
    form, rng, valid = kind("edit", SCHEMA), random.Random(0), 0
    accepts, validator = acceptor(engine, form), jsonschema.Draft202012Validator(SCHEMA)
    for _ in range(300):
        arguments = arguments_of(rng)
        layout = rng.choice([{}, {"indent": 2}, {"separators": (",", ":")}])
        assert accepts(written(form, arguments, **layout)) == validator.is_valid(arguments), arguments
        valid += validator.is_valid(arguments)
    assert 100 < valid < 250
    assert not accepts(written(form, {"path": "a", "limit": 1, "offset": 2}).replace("offset", "limit"))


RANGE = {"type": "object", "properties": {"offset": INTEGER, "limit": INTEGER}, "additionalProperties": False}
LATE = {"limit": 1, "offset": 2}
TO_RANGE = {"$ref": "#/$defs/range"}


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (TO_RANGE | {"nullable": True, "type": "object"}, LATE, {"limit": "1"}),
        ({"allOf": [TO_RANGE]}, LATE, 1),
        ({"oneOf": [TO_RANGE, INTEGER]}, LATE, "a"),
        ({"type": "object", "anyOf": [TO_RANGE]}, LATE, 1),
        ({"$ref": "#/$defs/choice/anyOf/0"}, LATE, 1),
        ({"type": "array", "items": TO_RANGE, "nullable": True}, [LATE], [1]),
        ({"type": "array", "items": [RANGE, INTEGER], "minItems": 2, "maxItems": 2}, [{}, 1], ["s", "t"]),
        ({"type": "object", "properties": {"a": RANGE | {"required": ["gone"]}, "b": INTEGER}}, {"b": 1}, {"a": {}}),
        ({"type": "object", "properties": {"a": {"enum": []}, "b": INTEGER}}, {"b": 1}, {"b": "1"}),
    ],
)
def test_schemas_as_generators_write_them(engine, kind, schema, good, bad):
    definitions = {"range": RANGE, "choice": {"anyOf": [RANGE, INTEGER]}}
    form = kind("f", {"type": "object", "properties": {"x": schema}, "$defs": definitions})
    accepts = acceptor(engine, form)
    assert accepts(written(form, {"x": good})) and not accepts(written(form, {"x": bad}))


@pytest.mark.parametrize("kind", FORMATS)
def test_more_parameters_than_a_rule_has_bits(engine, kind):
    names = [f"p{number}" for number in range(70)]
    form = kind("f", {"type": "object", "properties": dict.fromkeys(names, INTEGER), "required": names[-2:]})
    accepts = acceptor(engine, form)
    assert accepts(written(form, dict.fromkeys(names[::-1], 1))) and not accepts(written(form, {"p69": 1}))


def streamed(form, text, size):
    """The text, the pieces of each call's arguments, and the calls."""
    parser, said, pieces = ToolCallParser([form], only_at_start=False), "", []
    for at in range(0, len(text), size):
        content, events = parser.add(text[at : at + size])
        said += content
        for event in events:
            if isinstance(event, CallDelta):
                pieces += [[]] * bool(event.name)
                pieces[-1].append(event.arguments)
            else:
                assert event == ToolCall(form.name, "".join(pieces[-1]))
    return said + parser.finish(), pieces, [json.loads(each.arguments) for each in parser.calls]


@pytest.mark.parametrize(("size", "enforced"), [*itertools.product([1, 3, 10**4], [True, False])])
def test_the_pieces_of_tagged_arguments_add_up(size, enforced):
    values = [
        *VALUES,
        ({}, "1234567 items", "1234567 items"),
        ({}, "  null  ", None),
        ({}, "[1, 2, 3] b", "[1, 2, 3] b"),
    ]
    schemas, texts, meant = ({f"p{n}": each for n, each in enumerate(column)} for column in zip(*values, strict=True))
    schema = {"properties": schemas, "$defs": {"place": PLACE, "word": STRING}}
    form = TaggedToolFormat("go", schema, enforced=enforced)
    said, _, calls = streamed(form, f"So <b>.\n{written(form, texts)}\n{written(form, {})}\n", size)
    assert (said, calls) == ("So <b>.\n", [meant, {}])


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("schema", [STRING, {"type": ["string", "null"]}, {}])
def test_a_long_value_comes_as_it_is_written(kind, schema):
    form, arguments = kind("write", {"properties": {"text": schema}}), {"text": 'print("é\\n</p>")\n' * 50}
    _, [pieces], calls = streamed(form, written(form, arguments), 4)
    assert calls == [arguments] and max(map(len, pieces)) < 20
