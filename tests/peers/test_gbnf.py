"""GBNF against the grammars and the test cases in llama.cpp's source."""

import ast
import re

import pytest

import qvl
from tests.outputs.test_gbnf import matches  # noqa: F401
from tests.support.llama_converter import llama_source

CPP_TOKEN = r'R"""\((?s:(.*?))\)"""|("(?:\\.|[^"\\])*")|//.*|[{},]|(token\()|\);'


def cases():
    """Yield (grammar, texts that match, texts that do not) from each call that has only string literals."""
    calls = (llama_source() / "tests/test-grammar-integration.cpp").read_text("utf-8").split("    test_grammar(")[1:]
    for call in calls:
        lists = [[]]
        for token in re.finditer(CPP_TOKEN, call):
            if token[0] == ");" or token[3]:
                break
            if token[0] == "{":
                lists.append([])
            elif token[1] is not None or token[2]:
                lists[-1].append(token[1] if token[2] is None else ast.literal_eval(token[2]))
        if len(lists) == 3 and not token[3]:
            yield lists[0][1], lists[1], lists[2]


@pytest.mark.parametrize("recursive", [False, True])
def test_llama_cpps_cases(matches, recursive):  # noqa: F811
    count = 0
    for grammar, passing, failing in cases():
        if 'a ::= "x" a' in grammar:  # it forces text without end, which is an error here
            with pytest.raises(qvl.QvlError, match="cannot be followed"):
                matches(grammar, "xx")
            continue
        if recursive:
            grammar = 'root ::= inner | "\\x01" root\n' + re.sub(r"\broot\b", "inner", grammar)
        assert [text for text in passing + failing if matches(grammar, text)] == passing, grammar
        count += 1
    assert count >= 15


@pytest.mark.parametrize(
    ("name", "right", "wrong"),
    [
        ("arithmetic", "a+b = 3\n(x1)*2 = y\n", "a+b = 3"),
        ("c", "int main(int a){int returned = 1;iffy = 2;/* a ** b */return a;}", "int main(){return;}"),
        ("json", '{"a": ["\xe9\\n/", 2.5, true]}', '{"a": 02}'),
        ("json_arr", '[\n{"a": 1},\n2]', "[1]"),
        ("list", "- a\n- b\n", "- a"),
        ("chess", "1. e4 e5\n2. O-O-O Nxf3+\n", "1. e9 e5\n"),
    ],
)
def test_llama_cpps_grammars(matches, name, right, wrong):  # noqa: F811
    grammar = (llama_source() / f"grammars/{name}.gbnf").read_text("utf-8")
    assert matches(grammar, right) and not matches(grammar, wrong)
