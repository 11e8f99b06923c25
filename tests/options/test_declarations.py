"""Each option is declared once. What cannot be generated from that declaration is held to it here."""

import dataclasses
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

import qvl
from qvl.cli.answers import answer_options
from qvl.cli.model_flags import model_arguments
from qvl.cli.run import build_parser
from qvl.options.fields import options_of
from qvl.options.loading import LoadOptions
from qvl.options.settings import SETTINGS, Options, Settings
from qvl.server.dialects.fields import Body
from qvl.server.dialects.options import read_options

DOCS = Path(__file__).parents[2] / "docs"


def table_rows(page, heading):
    """The rows of the first table under a heading, as (the names in the first cell, the second cell)."""
    section = (DOCS / page).read_text("utf-8").split(f"## {heading}")[1]
    rows = [line.split("|") for line in re.search(r"(?m)(^\|.*\n)+", section)[0].splitlines()[2:]]
    return [(re.findall(r"`(\w+)", row[1]), row[2].strip()) for row in rows]


def documented(docstring):
    return set(re.findall(r"(?m)^    \*{0,2}(\w+): ", inspect.cleandoc(docstring)))


def test_the_keywords_of_load_are_the_load_options():
    keywords = {name: each.default for name, each in inspect.signature(qvl.load).parameters.items()}
    declared = {name: option.default for name, option in options_of(LoadOptions).items()}
    assert keywords == {"model": inspect.Parameter.empty, **declared}
    assert {name for names, _ in table_rows("library.md", "`qvl.load") for name in names} == keywords.keys()
    assert model_arguments(build_parser().read(["-m", "m.gguf"])).keys() == keywords.keys()


def test_the_keywords_of_generate_are_the_settings():
    assert list(Options.__annotations__) == list(SETTINGS)
    assert documented(qvl.Model.generate.__doc__) >= SETTINGS.keys()
    assert {name for names, _ in table_rows("library.md", "Settings") for name in names} == SETTINGS.keys()


def test_the_manual_has_the_declared_defaults():
    checked = []
    for names, cell in table_rows("library.md", "Settings"):
        if re.fullmatch(r"([\d.]+|`True`|`False`)(, [\d.]+)*", cell):
            values = [float({"`True`": 1, "`False`": 0}.get(each, each)) for each in cell.split(", ")]
            assert values == [SETTINGS[name].default for name in names]
            checked += names
    assert {"temperature", "top_k", "repeat_last_n", "ignore_eos"} <= set(checked)


def test_the_request_keys_are_in_the_manual():
    listed = {*re.findall(r"`(\w+)", (DOCS / "server.md").read_text("utf-8").split("| Keys |")[1].split("\n\n")[0])}
    assert {name for name, option in SETTINGS.items() if option.request_keys} <= listed


@pytest.mark.parametrize("name", [name for name, option in SETTINGS.items() if option.kind in (int, float)])
def test_every_spelling_of_a_number_reaches_its_setting(name):
    option = SETTINGS[name]
    value = 7 if option.kind is int else 0.25
    for flag in option.flags:
        options = answer_options(build_parser().read(["-m", "m.gguf", flag, str(value)]))
        assert getattr(Settings().updated(options), name) == value
    for key in option.request_keys:
        assert read_options(Body({key: value}, 100), None)[name] == value
    with pytest.raises(qvl.QvlError, match=name):
        Settings().updated({name: "7"})


METHODS = [each for name, each in vars(qvl.Model).items() if not name.startswith("_")]


@pytest.mark.parametrize("function", [qvl.load, *METHODS, qvl.Result.draw])
def test_an_exported_function_documents_every_argument(function):
    assert inspect.signature(function).parameters.keys() - {"self"} <= documented(function.__doc__)


def test_the_result_documents_every_field():
    assert {each.name for each in dataclasses.fields(qvl.Result)} <= documented(qvl.Result.__doc__)


def test_the_options_need_no_numpy():
    program = "import sys, qvl.options.loading, qvl.options.settings; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
