"""GBNF against Python's regular expressions. tests/peers/test_gbnf.py has llama.cpp's own cases."""

import itertools
import random
import re

import pytest
from llguidance import LLMatcher

import qvl
from qvl.files.gguf import GgufFile
from qvl.options.settings import Settings
from qvl.outputs.constraints import Grammars, answer_rule
from qvl.outputs.gbnf import as_lark
from qvl.text.tokenizer import Tokenizer
from tests.support.files import public_file


def follows(constraint, tokenizer, text):
    for token in [*tokenizer.encode(text, continues=True, tags=False), tokenizer.eos]:
        if not constraint.allowed(len(tokenizer))[token]:
            return False
        constraint.take(token, b"")
    return True


@pytest.fixture
def matches(model):
    tokenizer = model._engine.tokenizer
    grammars = Grammars(tokenizer)
    return lambda grammar, text: follows(grammars.compile(answer_rule(Settings(grammar=grammar))), tokenizer, text)


@pytest.fixture(params=["root ::= Start\n", 'root ::= Start | "\\x01" root\n'], ids=["one lexeme", "recursive"])
def root(request):
    return request.param


@pytest.mark.parametrize(
    ("body", "right", "wrong"),
    [
        (r"[\u00e9abc]+", "\xe9a", "\ue9ab"),
        (r'"\u0020cafe"', " cafe", "\u20cafe"),
        (r"[\u0400-\u04FF] [^\u0000-\u001F] [\U0001F600-\U0001F64F]", "\u0410a\U0001f600", "\u0410\t\U0001f600"),
        ("[a-z~~] [+--] [<&&|] [a-] [/^]", "~,&-/", "~.&-/"),
        ('"\\[\\]\t\\\\\\"#\\x7f" .', '[]\t\\"#\x7f\n', "[]"),
        ('"a"{0} "bc"{2} "d"{ 1, 2 } "e"{2,}', "bcbcdeee", "bccdee"),
        ('1st start  # "\n1st ::= | "a"\nstart ::= (\n"b" |\n"c"\n)', "c", "a"),
        ('"a"{00} # a comment\r"b"', "b", ""),
        pytest.param('("a" ' * 24 + ")?" * 24, "a" * 24, "a" * 25, id="deep"),
        pytest.param(" | ".join(f'"w{number}"' for number in range(5000)), "w4999", "w5000", id="wide"),
    ],
)
def test_spellings(matches, root, body, right, wrong):
    grammar = f"{root}Start ::= {body}"
    assert matches(grammar, right) and not matches(grammar, wrong)


def test_no_character_keeps_a_grammar_from_being_one_lexeme():
    lark = as_lark('root ::= "' + "".join(rf"\x{code:02x}" for code in range(256)) + '"')
    assert lark.startswith("start: R") and not LLMatcher.validate_grammar(lark)


def drawn(rng, rules, depth=3):
    """Return a random expression in GBNF and as a regex. Its named parts are added to `rules`."""
    if not depth:
        return rng.choice([('"a"', "a"), ('"ab"', "ab"), ("[ab]", "[ab]"), ("[^a]", "[^a]"), ('""', "")])
    (first, one), (second, other) = drawn(rng, rules, depth - 1), drawn(rng, rules, depth - 1)
    joint, repeat = rng.choice([" ", " |"]), rng.choice(["", "", "*", "+", "?", "{2}", "{1,2}"])
    rules.append(f"part{len(rules)} ::= {first}{joint} {second}")
    gbnf = rng.choice([f"part{len(rules) - 1}", f"({first}{joint} {second})"])
    return gbnf + repeat, f"(?:(?:{one}){joint.strip()}(?:{other})){repeat}"


def test_random_grammars(model, root):
    tokenizer, rng = model._engine.tokenizer, random.Random(0)
    grammars = Grammars(tokenizer)
    texts = ["".join(each) for length in range(4) for each in itertools.product("abc", repeat=length)]
    for _ in range(30):
        body, pattern = drawn(rng, rules := [])
        grammar = "\n".join([f"{root}Start ::= {body}", *rules])
        constraint = grammars.compile(answer_rule(Settings(grammar=grammar)))
        found = [text for text in texts if follows(constraint.copy(), tokenizer, text)]
        assert found == [text for text in texts if re.fullmatch(pattern, text)], grammar


def test_a_long_text_in_nested_tags_on_a_real_vocabulary(monkeypatch):
    """The work for a token must not grow with the text, so even llguidance's own limit is enough."""
    monkeypatch.setattr("qvl.outputs.constraints.MAX_PARSER_ITEMS", 50_000)
    tokenizer = Tokenizer(GgufFile(public_file("qwen2-vocab.gguf")))
    grammar = 'root ::= "<" [a-z]+ ">" (root | text)* "</" [a-z]+ ">"\ntext ::= [^<]+'
    constraint = Grammars(tokenizer).compile(answer_rule(Settings(grammar=grammar)))
    assert follows(constraint, tokenizer, f"<p><b>So</b>{' it goes on and on' * 10}</p>")


@pytest.mark.parametrize(
    ("grammar", "cause"),
    [
        ('root ::= "a" <[11]>', "stray <"),
        ('root ::= "a', 'stray "'),
        (r"root ::= [\d]", r"unknown escape \d"),
        ("root ::= word", "no rule word"),
        ('word ::= "a"', "no rule root"),
        ('root ::= ("a"', "not closed"),
        ('root ::= "a")', ") where a rule should begin"),
        ('root ::= "a"{,}', "{,} is no count"),
        ('root ::= "a"{1 2}', "{1 2} is no count"),
        ('root ::= "a"{1,0}', "{1,0} has the larger count first"),
        pytest.param("root ::= " + "(" * 5000, "nested too deeply", id="deep"),
    ],
)
def test_a_fault_is_named(matches, grammar, cause):
    with pytest.raises(qvl.QvlError, match=re.escape(cause)):
        matches(grammar, "a")
