"""The guard against runaway loops."""

import pytest

from qvl.outputs.loops import LoopGuard
from tests.support.serving import script, server_in_thread


def stopped_after(model, text):
    """In characters, which for this vocabulary are about tokens."""
    guard, tokens = LoopGuard(model._engine.tokenizer), model.tokenize(text)
    return next((len(model.detokenize(tokens[:at])) for at, each in enumerate(tokens, 1) if guard.trips_at(each)), None)


@pytest.mark.parametrize(
    ("unit", "within"),
    [
        (".", 400),
        ("\n", 800),
        ("the ", 1600),
        ("I cannot read it. ", 450),
        ("A paragraph, which goes on for a while, about nothing much.\n\n", 520),
        ("0", 1030),
        ("| 0 | 0 |\n", 2020),
        ('{"item": "Oak desk", "price": "420.00", "unit": "piece"}, ', 9000),
    ],
)
def test_loops_are_stopped(model, unit, within):
    assert 7 * len(unit) < stopped_after(model, "Here: " + unit * (12_000 // len(unit))) <= within + 10


@pytest.mark.parametrize(
    "row",
    ["| - | - | - |\n", "<tr><td></td><td></td></tr>", "Coffee\n", "0,0,0\n", "n/a & n/a \\\\ ", '{"paid": true}, '],
)
def test_a_table_of_200_identical_rows_survives(model, row):
    assert stopped_after(model, 3 * ("Table:" + row * 200 + "Total: none.")) is None


def test_a_long_table_whose_rows_differ_survives(model):
    assert stopped_after(model, "".join(f"| {number} | 0 | 0 |\n" for number in range(2000))) is None


def test_the_finish_reason_and_the_switch(model, monkeypatch, command, qwen2):
    script(monkeypatch, model, text := "go on " * 100)
    result = model.generate("?")
    assert (result.finish_reason, len(result.tokens)) == ("loop", 400) and text.startswith(result.text)
    assert model.generate("?", loop_guard=False).text == text
    assert model.generate("?", ignore_eos=True, max_tokens=450).finish_reason == "length"
    assert "repeated itself" in command("-m", qwen2.model, "-p", "?").err
    assert command("-m", qwen2.model, "-p", "?", "--no-loop-guard").out == text + "\n"

    with server_in_thread(model) as client:
        body = {"messages": [{"role": "user", "content": "?"}]}
        for route, asked in (("chat/completions", body), ("completions", {"prompt": "?"})):
            [choice] = client.ask(f"/v1/{route}", asked)[1]["choices"]
            assert (choice["finish_reason"], choice["finish_cause"]) == ("length", "loop")
        [choice] = client.ask("/v1/chat/completions", body | {"loop_guard": False})[1]["choices"]
        assert choice["finish_reason"] == "stop" and "finish_cause" not in choice
