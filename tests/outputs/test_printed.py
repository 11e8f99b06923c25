"""Numbers and dates are copied as they are printed, and converted. Babel's formatting is the reference."""

import contextlib
import datetime
import json
import re
from decimal import Decimal

import jsonschema
import numpy as np
import pytest
from babel import Locale
from babel.dates import format_date
from babel.numbers import format_currency
from hypothesis import given, settings
from hypothesis import strategies as st

import qvl
from qvl.options.settings import Settings
from qvl.outputs.constraints import Grammars, answer_rule
from qvl.outputs.generation import Generation
from qvl.outputs.values.constraint import CopyingConstraint
from qvl.outputs.values.conventions import Conventions
from qvl.outputs.values.printed import date_readings, number_readings
from qvl.outputs.values.settling import Transcript
from qvl_kernels import Compute
from qvl_kernels.sampling import Samplers
from tests.support.checkpoints import IDS
from tests.support.serving import openai_client, script, server_in_thread

NUMBER, INTEGER, TEXT = ({"type": [each, "null"]} for each in ("number", "integer", "string"))
DATE = TEXT | {"format": "date"}
LOCALES = [
    "en_US",
    "en_GB",
    "en_IN",
    "de_DE",
    "de_CH",
    "de_AT",
    "fr_FR",
    "fr_CH",
    "es_ES",
    "it_IT",
    "nl_NL",
    "pt_BR",
    "sv_SE",
    "pl_PL",
    "ru_RU",
    "ja_JP",
    "zh_CN",
]


def record(**properties):
    return {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}


def settled(printed, read, locale=None):
    readings = read(printed).values
    choice = Conventions(locale=locale).choice(printed, readings)
    assert not choice.doubt
    return readings[choice.convention]


@pytest.mark.parametrize("locale", LOCALES)
def test_what_a_locale_prints_is_read_back(locale):
    for amount in map(Decimal, ["0.05", "73.25", "-640", "3915.6", "12045", "-1234567.89"]):
        for currency in ("EUR", "USD", "CHF"):
            for style in ("standard", "accounting"):
                printed = format_currency(amount, currency, locale=locale, format_type=style)
                assert Decimal(settled(printed, number_readings)) == amount, printed
    for day in (datetime.date(2025, 3, 4), datetime.date(2026, 11, 27), datetime.date(2024, 8, 1)):
        for style in ("short", "medium", "long", "full"):
            printed = format_date(day, style, Locale.parse(locale))
            assert settled(printed, date_readings, locale) == day.isoformat(), printed


@pytest.mark.parametrize(
    ("printed", "want"),
    [
        *{"Fr. 12.-": 12, "12,\u2013 €": 12, "Rs.500": 500, "No. 4817": 4817, "INV-4817": 4817, "007": 7}.items(),
        *{
            "640,00-": -640,
            "100 EUR-": -100,
            "△120": -120,
            "¥120-": 120,
            "S/.250": 250,
            "1.250,-": 1250,
            "(19%)": 19,
            "(net) 5": 5,
            ".5": 0.5,
            "5,763,67": 5763.67,
            "3 pcs": 3,
        }.items(),
        *dict.fromkeys(["2 x 5", "1,23,4", "631 98", "12.03.2025", "many", ""]).items(),
    ],
)
def test_numbers_as_people_print_them(printed, want):
    assert [*{*map(float, number_readings(printed).values.values())}] == [want] * (want is not None)


@pytest.mark.parametrize(
    "printed",
    [
        "March 2026",
        "31.02.2025",
        "2025-13-04",
        "today",
        "1.2.2025 - 28.2.2025",
        "14:22",
        "1 - 31 March 2025",
        "March 2025, net 30",
    ],
)
def test_what_is_not_one_whole_date_is_none(printed):
    assert not date_readings(printed).values


@pytest.fixture
def ask(model, monkeypatch):
    """Returns the result of a model that wants to write `text`, after checking that its stream and text agree."""

    def answer(text, schema, *images, **options):
        with monkeypatch.context() as patch:
            script(patch, model, text)
            stream = model.stream("Hi", images, json_schema=schema, show_schema=False, max_tokens=300, **options)
            assert json.loads("".join(stream)) == stream.result.parsed == json.loads(stream.result.text)
        jsonschema.validate(stream.result.parsed, schema, format_checker=jsonschema.FormatChecker())
        return stream.result

    return answer


@pytest.mark.parametrize("draft_tokens", [0, 3])
@pytest.mark.parametrize(
    ("kind", "printed", "want"),
    [
        (DATE, "27.11.2025", "2025-11-27"),
        (DATE, "19 March 2026", "2026-03-19"),
        (DATE, "08/23/2025", "2025-08-23"),
        (DATE, "2025-03-04", "2025-03-04"),
        (NUMBER, "73,25 EUR", 73.25),
        (NUMBER, "3 915,60", 3915.6),
        (NUMBER, "12.045,00", 12045),
        (NUMBER, "($640.00)", -640),
        (NUMBER, "-1\u2019250.50 €", -1250.5),
        (INTEGER, "4,817", 4817),
        (INTEGER, "737.00", 737),
        ({"type": "number", "minimum": 1000, "maximum": 2000}, "1,250", 1250),
    ],
)
def test_a_value_is_copied_in_quotes_or_bare(ask, kind, printed, want, draft_tokens):
    for written in [f'"{printed}"'] + [printed] * (kind != DATE):
        result = ask(f'{{"a": {written}, "b": {written}}}', record(a=kind, b=kind), draft_tokens=draft_tokens)
        assert result.parsed == {"a": want, "b": want} and result.printed == {"a": printed, "b": printed}
        assert not result.check and not result.warnings and result.confidence["b"] > 0.99
        assert ask(written, kind).parsed == want


def test_plain_json_means_what_it_always_did(ask, png):
    text = '{"a": [1,250, 1.250, 3.142, -2.5e3], "b": "1,000", "c": {"type": "null"}}'
    for schema in ({}, record(a={"items": NUMBER}, b=TEXT, c={})):
        result = ask(text, schema)
        assert result.text == text and not result.check
    assert ask('{"a": 3.142}', record(a=NUMBER), locale="en_US").text == '{"a": 3.142}'
    # It may have been copied from a picture, or from a German page.
    for result in (ask('{"a": 3.142}', record(a=NUMBER), png), ask('{"a": 3.142}', record(a=NUMBER), locale="de")):
        assert result.parsed == {"a": 3.142} and "3142" in result.check["a"]
    assert ask('{"a": 1.250}', record(a=NUMBER), locale="de").parsed == {"a": 1250}


@pytest.mark.parametrize(
    ("other", "locale", "day", "amount"),
    [
        ("x", None, None, None),
        ("$5", None, None, None),
        ("08.00 - 12.00, see 4.10 and 4.11", "de_DE", "2025-04-03", 1250),
        ("x", "en-us", "2025-03-04", 1.25),
        ("x", "en_GB", "2025-04-03", 1.25),
        ("x", "fr_FR.UTF-8", "2025-04-03", 1250),
        ("73,25 EUR", None, "2025-04-03", 1250),
        ("due 04/23/2025", None, "2025-03-04", 1.25),
        ("due 23/04/2025", None, "2025-04-03", None),
        ("due 04/23/2025", "de_DE", "2025-03-04", 1.25),
        ("04/23/2025 or 23/04/2025", None, None, None),
    ],
)
def test_the_rest_of_the_document_settles_what_is_ambiguous_and_then_the_locale(ask, other, locale, day, amount):
    text = f'{{"day": "03/04/2025", "amount": "1.250", "other": "{other}"}}'
    result = ask(text, record(day=DATE, amount=NUMBER, other=TEXT), locale=locale)
    for name, want in {"day": day, "amount": amount}.items():
        if want:
            assert result.parsed[name] == want and name not in result.check
        else:
            assert "ambiguous" in result.check[name] and f"{name}: {result.check[name]}" in result.warnings


@pytest.mark.parametrize("locale", ["en", "UK", "german", "xx_YY", "", 5])
def test_a_locale_that_says_too_little_is_refused(model, locale):
    with pytest.raises(qvl.QvlError, match="such as en_US"):
        model.generate("Hi", json_schema=DATE, locale=locale)


def test_what_cannot_be_converted_is_never_invented_in_silence(ask):
    text = '{"a": "31.02.2025", "b": "2 x 5", "c": "2.5", "d": "1.2 Mio", "e": "null", "f": "NULL", "g": "N/A"}'
    result = ask(text, record(a=DATE, b=NUMBER, c=INTEGER, d=NUMBER, e=TEXT, f=DATE, g=NUMBER))
    assert result.parsed == dict.fromkeys("abcefg") | {"d": 1.2} and [*result.check] == [*"abcd"]
    assert result.printed["a"] == "31.02.2025"
    result = ask(
        '{"a": "May""2025-05-01", "b": "-5"5}', record(a=DATE | {"type": "string"}, b={"type": "number", "minimum": 0})
    )
    assert result.parsed == {"a": "2025-05-01", "b": 5} and "May" in result.check["a"] and "-5" in result.check["b"]


@pytest.mark.parametrize(
    ("kind", "printed", "locale"),
    [
        *((NUMBER, each, None) for each in ("£1.2m", "450.00 CR", "Credit (640.00)", "kr-500")),
        (DATE, "03.04.2025", "en_US"),
        (DATE, f"{datetime.date.today().year % 100 - 1}/03/04", None),
        (DATE, "27.11.2568", None),
    ],
)
def test_what_may_mean_something_else_is_named(ask, kind, printed, locale):
    assert printed in ask(f'"{printed}"', kind, locale=locale).check[""]


def test_a_plain_number_that_the_schema_refuses_is_not_read_as_another(ask):
    assert ask("3.142", {"type": "number", "multipleOf": 0.01}).parsed == 3.14
    assert ask("1.500", {"type": "integer"}).parsed == 1
    assert ask("[120, 45, 300]", {"type": "array", "items": {"type": "integer"}, "maxItems": 2}).parsed == [120, 45]
    assert ask("[120,45,300]", {"type": "array", "items": {"type": "integer"}, "maxItems": 2}).parsed == [120, 45]
    assert ask("100-20", NUMBER).check and ask("15k", NUMBER).check
    assert ask("[$5.00, $3.00]", {"type": "array", "items": NUMBER}).parsed == [5, 3]


def test_a_pattern_allows_only_itself(model):
    commas = {IDS[","]: 100, IDS["6"]: 50}
    assert model.generate("Hi", regex=r"\d{4}-\d\d", max_tokens=8, logit_bias=commas).text == "6666-66"
    code = record(a={"type": "string", "pattern": r"^\d{4}$"})
    result = model.generate("Hi", json_schema=code, logit_bias=commas | {IDS['"']: 40, IDS["}"]: 40, IDS[":"]: 40})
    assert result.parsed == {"a": "6666"} and "," not in model.detokenize(result.tokens)


def test_one_token_is_enough_for_a_rating(model):
    result = model.generate(
        "Hi", json_schema={"type": "integer", "minimum": 1, "maximum": 5}, max_tokens=1, logit_bias={IDS["4"]: 99}
    )
    assert (result.parsed, result.finish_reason) == (4, "stop")


def test_a_tools_arguments_are_converted_and_the_text_before_them_is_not(model, monkeypatch):
    def pay(amount: float, day: datetime.date):
        """Pay."""

    call = '<tool_call>\n{"name": "pay", "arguments": {"amount": 1.250,50, "day": "27.11.2025"}}\n</tool_call>'
    script(monkeypatch, model, f'A 5" nail: 1.250, or [12,50]\n{call}')
    result = model.generate("Hi", tools=[pay], locale="de_DE")
    assert result.text.strip() == 'A 5" nail: 1.250, or [12,50]'
    assert result.tool_calls[0].arguments == {"amount": 1250.5, "day": "2025-11-27"}


def test_the_server(model, qwen2, monkeypatch):
    script(monkeypatch, model, '{"day": "03/04/2025", "total": "12.045"}')
    form = {"type": "json_schema", "json_schema": {"name": "a", "schema": record(day=DATE, total=NUMBER)}}
    with server_in_thread(model) as server:
        asked = {"model": "", "messages": [{"role": "user", "content": "Hi"}], "response_format": form}
        create = openai_client(server).chat.completions.create
        assert len(create(**asked).warnings) == 2
        chunks = create(**asked, stream=True, extra_body={"locale": "de_DE"})
        text = "".join(each.choices[0].delta.content or "" for each in chunks if each.choices)
    assert json.loads(text) == {"day": "2025-04-03", "total": 12045}


class JoinedTokens:
    """A vocabulary that, like Qwen's, joins quotes and signs to their neighbours."""

    def __init__(self):
        joined = [
            ' "',
            '":',
            '":"',
            '",',
            '"}',
            '".',
            ' "$',
            ' "(',
            ')"',
            ')",',
            "),",
            " -$",
            " EUR",
            "null",
            " null",
            '","',
            "},",
        ]
        self.pieces = [bytes([each]) for each in range(255)] + [each.encode() for each in joined] + [b""]
        self.end_tokens = {len(self.pieces) - 1}
        self.check_unicode = str

    def __len__(self):
        return len(self.pieces)

    def piece(self, token, show_special=False):
        return self.pieces[token]

    def encode(self, text, continues=False):
        longest_first = sorted(filter(None, self.pieces), key=len, reverse=True)
        return [*map(self.pieces.index, re.findall(b"|".join(map(re.escape, longest_first)), text.encode()))]


VOCABULARY = JoinedTokens()
GRAMMARS = Grammars(VOCABULARY)
SAMPLERS = Samplers(Compute(), len(VOCABULARY))


def generated(schema, logits_after, **options):
    """Return the text and the finish reason of a model whose logits are a function of what it has written."""
    chosen = Settings(json_schema=schema, max_tokens=600, loop_guard=False, **options)
    constraint = CopyingConstraint(GRAMMARS.compile(answer_rule(chosen)), Transcript(chosen, "", True))
    generation = Generation(VOCABULARY, chosen, constraint, None, 1000)
    while not generation.finish_reason:
        written = b"".join(map(VOCABULARY.piece, generation.tokens)).decode(errors="replace")
        sampling = generation.extend(logits_after(written).astype(np.float32))
        with contextlib.suppress(StopIteration):
            sampling.send(*SAMPLERS.sample([next(sampling)]))
    if generation.finish_reason == "stop":
        assert generation.transcript.values().keys() <= generation.confidence().keys()
    return "".join(each.text for each in generation.deltas), generation.finish_reason


@pytest.mark.parametrize(
    ("kind", "wanted", "want"),
    [
        (TEXT, ['{"a": 1.250 EUR', '{"a": "1.250 EUR"}'], "1.250 EUR"),
        (TEXT, ['{"a": -$5', '{"a": "-$5"}'], "-$5"),
        (DATE, ['{"a": 27.11.2025', '{"a": "27.11.2025"}'], "2025-11-27"),
        (NUMBER, ['{"a": "($640.00)", "b"', '{"a": "($640.00)"}'], -640),
        (NUMBER, ['{"a": ($640.00), "b"'], -640),
        (NUMBER, ['{"a": -$5.50}'], -5.5),
        (NUMBER, ['{"a":"$5,50"}'], 5.5),
        ({"anyOf": [DATE, {"const": "2025"}]}, ['{"a": "2025"}'], "2025"),
        (TEXT | {"pattern": r"^\d{4}-(0[1-9]|1[0-2])(-\d\d)?$"}, ['{"a": "2025-03"}'], "2025-03"),
        (DATE | {"type": "string"}, ['{"a": "2023-02-29"}"2023-02-28"}'], "2023-02-28"),
        (TEXT, ['{\n  "a": "Null"\n}'], "Null"),
        (TEXT, ['{"a": "x (y)", "b"', '{"a": "x (y)"}'], "x (y)"),
    ],
)
def test_a_joined_token_derails_no_value(kind, wanted, want):
    """The model goes on with the first text that fits what it has written. Its second choice is always `".`."""

    def logits_after(written):
        rest = next((each[len(written) :] for each in wanted if each.startswith(written)), "")
        logits = np.zeros(len(VOCABULARY))
        logits[VOCABULARY.encode('".')] = 8
        logits[VOCABULARY.encode("}")] = 4
        logits[VOCABULARY.encode(rest or "}")[0]] = 20
        return logits

    assert json.loads(generated(record(a=kind), logits_after, temperature=0)[0]) == {"a": want}


SCHEMAS = [
    record(a=NUMBER, b=DATE, c=INTEGER, d=TEXT),
    record(a={"type": "number", "minimum": 0, "maximum": 50}, b={"type": "string", "format": "date"}),
    {"type": "array", "items": {"type": "integer", "multipleOf": 5}, "maxItems": 3},
    {"type": "array", "items": {"anyOf": [DATE, {"enum": ["x", 7]}]}, "maxItems": 3},
    {"type": "number", "exclusiveMaximum": 0},
    {"enum": [1, 12, "null", None]},
]
FRAGMENTS = [*"0123456789\",. -()$€/}]\n\\'e", ' "', '",', '"}', ')",', "),", "null", " EUR", '"null"', "2025", '","']


@pytest.mark.slow
@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(st.sampled_from(SCHEMAS), st.lists(st.sampled_from(FRAGMENTS), min_size=20, max_size=80), st.integers(0, 99))
def test_whatever_the_model_wants_the_answer_is_valid(schema, fragments, seed):
    wanted = iter(VOCABULARY.encode("".join(fragments)))
    random = np.random.default_rng(seed)

    def logits_after(_):
        logits = random.normal(size=len(VOCABULARY))
        logits[[*VOCABULARY.encode('"]}1'), *VOCABULARY.end_tokens]] += 3
        logits[next(wanted, 0)] += 12
        return logits

    text, finish_reason = generated(schema, logits_after, temperature=0)
    assert finish_reason == "stop"
    jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())
