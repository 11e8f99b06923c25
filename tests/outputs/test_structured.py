"""Schemas, patterns and choices on a model that writes noise, so the constraint does all the work. And logprobs."""

import datetime
import decimal
import enum
import json
import re
from typing import Annotated, Literal

import jsonschema
import numpy as np
import pydantic
import pytest

import qvl
from qvl.outputs.boundaries import ValueBoundaries
from qvl.outputs.generation import Generation
from tests.support.checkpoints import IDS
from tests.support.numbers import log_softmax
from tests.support.reference import Reference
from tests.support.serving import script

ENDING = {"logit_bias": {IDS['"']: 6, IDS["]"]: 4, IDS["}"]: 4, IDS[","]: 4}, "temperature": 1, "max_tokens": 2000}
POINT = {
    "type": "object",
    "properties": {"x": {"type": "integer", "minimum": 10, "maximum": 99, "description": "How far <|im_end|>"}},
    "required": ["x"],
    "additionalProperties": False,
}


class Currency(enum.Enum):
    EURO, YEN = "€", "¥"


class Item(pydantic.BaseModel):
    kind: Literal["item"]
    name: str = pydantic.Field(max_length=5)


class Discount(pydantic.BaseModel):
    kind: Literal["discount"]
    share: float = pydantic.Field(ge=0, le=1)


class Invoice(pydantic.BaseModel):
    lines: list[Annotated[Item | Discount, pydantic.Field(discriminator="kind")]] = pydantic.Field(max_length=2)
    currency: Currency
    day: datetime.date | None


def test_a_class_and_its_schema(model):
    seeds = [{"prompt": "Hi", "seed": seed} for seed in range(6)]
    for result in model.generate_batch(seeds, json_schema=Invoice, show_schema=False, **ENDING):
        assert result.finish_reason == "stop" and result.parsed == Invoice.model_validate_json(result.text)
    schema = Invoice.model_json_schema()
    for result in model.generate_batch(seeds, json_schema=schema, show_schema=False, **ENDING):
        jsonschema.validate(result.parsed, schema)
        assert result.parsed == json.loads(result.text)


def test_any_json_a_pattern_and_choices(model):
    for seed in range(4):
        result = model.generate("Hi", json_schema={"type": "object"}, seed=seed, **ENDING)
        assert isinstance(result.parsed, dict) and result.parsed == json.loads(result.text)
        assert re.fullmatch(r"[0-9]{3}/é+", model.generate("Hi", regex=r"^\d{3}/é{1,3}$", seed=seed, **ENDING).text)
    choices = ['say "no"', "a|b\x7f", "e\u0301 😀", "<|im_end|>", "a\\\n"]  # one is not normalized
    assert [model.generate("Hi", choices=[each]).text for each in choices] == choices
    assert len({model.generate("Hi", choices=choices, temperature=5, seed=seed).text for seed in range(9)}) > 1


def test_a_constraint_leaves_the_models_own_answer_alone(model, monkeypatch):
    text = '{\n  "a": [1, -2.5e3, null],\n  "b": "the \\"x\\" é"\n}'
    script(monkeypatch, model, text)
    stream = model.stream("Hi", json_schema={})
    assert "".join(stream) == text and stream.result.parsed == json.loads(text)


def test_decimals_are_numbers(model, monkeypatch):
    script(monkeypatch, model, '{"sum": 1.25}')
    price = {"anyOf": [{"type": "number"}, {"type": "string", "pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}]}
    assert model.generate("Hi", json_schema={"properties": {"sum": price}}).parsed == {"sum": 1.25}
    priced = pydantic.create_model("Priced", sum=(decimal.Decimal, ...), tags=(set[int], set()))
    assert model.generate("Hi", json_schema=priced).parsed.sum == decimal.Decimal("1.25")
    with monkeypatch.context() as patch:
        script(patch, model, '{"sum": "much"}')
        assert '"much"' not in model.generate("Hi", json_schema=priced, max_tokens=20).text


def test_whitespace_is_bounded(model):
    blanks = {IDS[each]: 100 for each in ("Ġ", "Ċ", "ĊĊ", "ĉ")}
    result = model.generate("Hi", json_schema=POINT, logit_bias=blanks, max_tokens=200)
    assert 10 <= result.parsed["x"] <= 99


def test_cut_off_json_is_never_parsed(model, monkeypatch):
    script(monkeypatch, model, "12345")
    for cut in ({"max_tokens": 3}, {"stop": "4"}):
        result = model.generate("Hi", json_schema={"type": "integer"}, **cut)
        assert (result.text, result.parsed, result.finish_reason) == ("123", None, "length")
    assert model.generate("Hi", json_schema={"type": "integer"}).parsed == 12345


def test_a_class_that_refuses_the_answer_keeps_its_text(model, caplog):
    class Never(pydantic.BaseModel):
        @pydantic.model_validator(mode="after")
        def refuse(self):
            raise ValueError("the sums differ")

    result = model.generate("Hi", json_schema=Never)
    assert result.parsed is None and json.loads(result.text) == {} and "the sums differ" in caplog.text


def test_a_validator_that_breaks_costs_a_batch_one_answer(model):
    broken = pydantic.create_model("Broken", a=(Annotated[bool, pydantic.AfterValidator(lambda _: {}["key"])], ...))
    good, bad = model.generate_batch(["Hi", {"json_schema": broken}], max_tokens=200)
    assert good.tokens and "KeyError" in str(bad)


def test_a_schema_cannot_follow_an_answer_that_is_begun(model):
    with pytest.raises(qvl.QvlError, match="already begun"):
        model.stream([{"role": "user", "content": "Hi"}, {"role": "assistant", "content": '{"x":'}], json_schema=POINT)


def test_the_schema_is_shown_as_text_unless_that_is_switched_off(model, png):
    shown = model.render("Hi", [png], json_schema=POINT)
    assert f"Hi\n\nAnswer in JSON that follows this schema:\n{json.dumps(POINT)}<|im_end|>" in shown
    asked = [
        model._engine.prepare_one("Hi", json_schema=POINT, show_schema=show).prompt.token_keys.tolist()
        for show in (True, False)
    ]
    assert asked[1] == model._engine.prepare_one("Hi").prompt.token_keys.tolist() != asked[0]
    assert asked[0].count(IDS["<|im_end|>"]) == asked[1].count(IDS["<|im_end|>"])


def test_a_templates_space_is_no_part_of_a_constrained_answer(qwen2):
    template = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}{{ 'assistant:' * add_generation_prompt }}"
    )
    result = qvl.load(qwen2.model, chat_template=template).generate("Hi", choices=["the end"])
    assert (result.text, result.tokens[0]) == ("the end", IDS["Ġthe"])


@pytest.mark.parametrize(
    ("option", "fact"),
    [
        ({"json_schema": {"type": "strin"}}, "strin"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": {"$ref": "other.json"}}, "does not compile"),
        ({"json_schema": {"$ref": "#"}}, "cannot be followed"),
        ({"json_schema": {"const": "\ud800"}}, "Unicode"),
        ({"json_schema": "{'a': 1}"}, "not JSON"),
        ({"json_schema": {"total": "number"}}, "allows anything"),
        ({"json_schema": [1]}, "give an object"),
        ({"json_schema": int}, "Pydantic"),
        ({"regex": "(?=a)b"}, "look-around"),
        ({"choices": "ab"}, "list"),
        ({"choices": []}, "at least one"),
        ({"choices": ["a"], "regex": "a"}, "only one"),
        ({"regex": "a", "ignore_eos": True}, "ignore_eos"),
        ({"logprobs": 3}, "top_logprobs"),
        ({"temperature": 10**400}, "finite"),
    ],
    ids=lambda value: ascii(value)[:50],
)
def test_what_cannot_be_followed_is_refused_before_any_picture_is_encoded(model, png, option, fact):
    with pytest.raises(qvl.QvlError, match=fact):
        model.stream("Hi", [png], **option)


def test_the_command(command, qwen2, tmp_path):
    (tmp_path / "s.json").write_text(json.dumps(POINT), encoding="utf-16")
    for flags in (["--json-schema", json.dumps(POINT)], ["-jf", tmp_path / "s.json"]):
        status, out, _ = command(*qwen2.flags, "-p", "Hi", *flags)
        assert status == 0
        jsonschema.validate(json.loads(out), POINT)
    assert "How far" in command(*qwen2.flags, "-p", "Hi", *flags, "--print-prompt").out
    assert "How far" not in command(*qwen2.flags, "-p", "Hi", *flags, "--print-prompt", "--no-show-schema").out
    status, _, err = command(*qwen2.flags, "-p", "Hi", *flags, "-n", 2)
    assert status == 1 and "cut off" in err
    assert command(*qwen2.flags, "-p", "Hi", "--choice", " a", "--choice", " b").out in (" a\n", " b\n")
    assert re.fullmatch(r"\d\d\n", command(*qwen2.flags, "-p", "Hi", "--regex", r"\d\d").out)


def test_logprobs_are_the_models_own(qwen2, model):
    options = {"temperature": 2, "seed": 0, "repeat_penalty": 2, "regex": "[a-z]{9}", "top_logprobs": 4}
    result, reference = model.generate("Hi", **options), Reference(qwen2.folder)
    rows = log_softmax(reference.logits(reference.prompt_tokens([{"text": "Hi"}]) + result.tokens[:-1], []))
    assert [each.token for each in result.logprobs] == result.tokens
    assert "".join(each.text for each in result.logprobs) == result.text
    for each, row in zip(result.logprobs, rows[-len(result.tokens) :], strict=True):
        assert [other.token for other in each.top] == np.argsort(-row)[:4].tolist()
        np.testing.assert_allclose(
            [x.logprob for x in (each, *each.top)], [row[x.token] for x in (each, *each.top)], atol=1e-4
        )
    stream = model.stream("Hi", **options)
    assert "".join(stream) == result.text and stream.result.logprobs == result.logprobs
    assert model.generate("Hi", max_tokens=1).logprobs is None


def wanting(monkeypatch, text, second_choice):
    """The model wants this text. Its second choice at each step is far less likely, and yet far ahead of the rest."""
    extend = Generation.extend

    def scripted(answer, logits):
        logits = np.zeros_like(logits)
        logits[IDS[second_choice]] = 10
        logits[IDS[text[len(answer.tokens)]] if len(answer.tokens) < len(text) else IDS["}"]] = 20
        return extend(answer, logits)

    monkeypatch.setattr(Generation, "extend", scripted)


@pytest.mark.parametrize(
    ("kind", "text", "second_choice", "want"),
    [
        ("integer", '{"n":4817,', "0", 4817),
        ("integer", '{"n":737.', "0", 737),
        ("number", '{"n":4817,', ".", 4817),
        ("number", '{"n":48.5,', "0", 48.5),
        ("integer", '{"n":737,"', "0", 737),
        ("integer", '{"n":4,817,"', "0", 4817),
        ("number", '{"n":1,250,000.5,', "0", 1250000.5),
        ("string", '{"n":"48,5"', "0", "48,5"),
    ],
)
def test_a_number_ends_where_the_model_would_end_it(model, monkeypatch, kind, text, second_choice, want):
    wanting(monkeypatch, text, second_choice)
    schema = {"properties": {"n": {"type": kind}}, "required": ["n"], "additionalProperties": False}
    assert model.generate("Hi", json_schema=schema, temperature=0, max_tokens=40).parsed == {"n": want}


@pytest.mark.parametrize("draft_tokens", [0, 3])
def test_a_comma_between_digits_ends_no_number(model, monkeypatch, draft_tokens):
    script(monkeypatch, model, '{"a": 4,817, "b": [1,2, 3], "c": 12,50, "d": "1,000"}')
    properties = {"a": {"type": "integer"}, "b": {"type": "array"}, "c": {"type": "number"}, "d": {"type": "string"}}
    schema = {"properties": properties, "required": [*properties], "additionalProperties": False}
    result = model.generate("Hi", json_schema=schema, draft_tokens=draft_tokens)
    assert result.parsed == {"a": 4817, "b": [1, 2, 3], "c": 12.5, "d": "1,000"}
    assert result.printed["c"] == "12,50"


@pytest.mark.parametrize("pattern", [r"\d+,", r"\d+,?", r"\d+(, a)?,?"])
def test_a_comma_that_ends_an_answer_is_kept(model, monkeypatch, pattern):
    script(monkeypatch, model, "48,")
    assert model.generate("Hi", regex=pattern).text == "48,"


@pytest.mark.parametrize(("pattern", "want"), [(r"\d+", "4817"), (r"\d+\.0", "4817.0")])
def test_a_number_in_a_pattern_ends_too(model, monkeypatch, pattern, want):
    wanting(monkeypatch, "4817,", "0")
    assert model.generate("Hi", regex=pattern, temperature=0, max_tokens=40).text == want


def test_a_banned_token_that_closes_a_string_counts_for_the_allowed_ones():
    pieces = [b"a", b'"', b'"}', b'",', b"1"]
    boundaries = ValueBoundaries(pieces, [])
    logits = np.log([0.1, 0.01, 0.04, 0.8, 0.05])
    for after_number in (False, True):
        masked = np.where([True, True, True, False, True], logits, -np.inf)
        boundaries.adjust(logits, masked, after_number)
        np.testing.assert_allclose(np.exp(masked), [0.1, 0.17, 0.68, 0, 0.05])


@pytest.mark.parametrize(
    "faulty",
    [
        {"type": "string", "pattern": "(a"},
        {"type": "array", "items": {"type": "text"}},
        {"oneOf": [{"type": "string"}, {"type": "string"}]},
        {"$ref": "#/$defs/absent"},
        "string",
    ],
    ids=range(5),
)
def test_a_schema_that_does_not_compile_names_its_property(model, faulty):
    line = {"type": "object", "properties": {"parts": {"items": {"$ref": "#/$defs/Line"}}, "code": faulty}}
    for schema, name in [
        ({"properties": {"a": {"type": "string"}, "line": {"properties": {"code": faulty}}}}, "line.code"),
        ({"properties": {"lines": {"items": {"$ref": "#/$defs/Line"}}}, "$defs": {"Line": line}}, "Line.code"),
    ]:
        with pytest.raises(qvl.QvlError, match=f"property {name} does not compile"):
            model.generate("Hi", json_schema=schema)
