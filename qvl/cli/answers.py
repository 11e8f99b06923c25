"""The flags for sampling and structured output, and the printing of a streamed answer."""

import argparse
import json
import logging
import re
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from qvl.cli.option_flags import add_option_flags
from qvl.cli.parser import Parser
from qvl.errors import QvlError
from qvl.files.text import read_text
from qvl.options.settings import SETTINGS, Settings

if TYPE_CHECKING:
    from qvl.engine.handle import Handle
    from qvl.outputs.result import Result

log = logging.getLogger("qvl")

_REASONING = {"on": True, "off": False, "auto": None}


def _parse_logit_bias(text: str) -> tuple[int, float]:
    if found := re.fullmatch(r"(\d+)([+-](?:inf|\d+\.?\d*|\.\d+))", text):
        return int(found[1]), float(found[2])
    raise argparse.ArgumentTypeError(f"write a token id and a signed bias, like 15043+1 or 15043-inf, not {text!r}")


def _parse_template_variables(text: str) -> dict[str, Any]:
    try:
        if isinstance(variables := json.loads(text), dict):
            return variables
    except (ValueError, RecursionError):
        pass
    raise argparse.ArgumentTypeError(f"""write a JSON object, like '{{"add_vision_id": true}}', not {text!r}""")


def add_sampling_flags(parser: Parser, title: str, max_tokens_help: str) -> Callable[..., object]:
    """Add the flags that answers, batches and the server share. Return the function that adds a flag to their group."""
    add = parser.add_argument_group(f"{title} (the model's file may have other sampling defaults)").add_argument
    add_option_flags(
        add,
        Settings,
        "sampling",
        max_tokens={"help": max_tokens_help},
        logit_bias={"type": _parse_logit_bias, "action": "append", "default": []},
        thinking={"choices": _REASONING, "default": "auto"},
        chat_template_kwargs={"type": _parse_template_variables},
    )
    return add


def add_answer_flags(parser: Parser, title: str = "answer", max_tokens_help: str = SETTINGS["max_tokens"].help) -> None:
    """Add the sampling flags, and those for stop strings and structured output."""
    add = add_sampling_flags(parser, title, max_tokens_help)
    add_option_flags(add, Settings, "answer", stop={"action": "append", "default": []})
    add("--prediction-file", metavar="FILE", help="the expected answer, to draft tokens from; it affects only speed")
    add = parser.add_argument_group("structured output").add_argument
    add_option_flags(add, Settings, "structured output", choices={"action": "append"})
    add("--grammar-file", metavar="FILE", help="the rules for --grammar, from a file")
    add("-jf", "--json-schema-file", metavar="FILE", help="a schema for --json-schema, from a file")


def answer_options(flags: argparse.Namespace) -> dict[str, Any]:
    """Return the generation settings that the flags give, as keywords of `Model.generate`."""
    options = {name: value for name, value in vars(flags).items() if name in SETTINGS}
    for name in ("json_schema", "grammar", "prediction"):
        if (path := getattr(flags, f"{name}_file", None)) is not None:
            if options.get(name) is not None:
                flag = "--" + name.replace("_", "-")
                raise QvlError(f"both {flag} and {flag}-file are given; leave one out")
            options[name] = read_text(path)
    options.pop("draft_tokens", None)  # it is passed as a load option instead
    return options | {
        "logit_bias": dict(flags.logit_bias),
        "stop": options.get("stop") or None,  # an empty list would replace the model's own stop strings
        "thinking": _REASONING[flags.thinking],
        "max_tokens": -1 if flags.max_tokens == -2 else flags.max_tokens,  # llama.cpp's "until the context is full"
    }


def print_answer(handle: "Handle", printed: list[str], continues: bool = False) -> "Result":
    """Print an answer as it streams. Reasoning goes to stderr, so that stdout holds only the answer.

    Each text delta is also appended to `printed`, so that an interrupted answer is not lost. A leading space is
    dropped, unless the answer `continues` earlier text.
    """
    from qvl.outputs.events import Finished, TokenDelta

    result = None
    in_reasoning = False
    try:
        for event in handle:
            if isinstance(event, Finished):
                result = event.result
            if not isinstance(event, TokenDelta):
                continue
            if event.reasoning and log.isEnabledFor(logging.INFO):
                print(event.reasoning, end="", file=sys.stderr, flush=True)
                in_reasoning = True
            if event.text:
                if in_reasoning:
                    print(end="\n\n", file=sys.stderr, flush=True)
                    in_reasoning = False
                # Some templates end in "Assistant:", and leave the space after it to the model.
                printed.append(event.text if printed or continues else event.text.removeprefix(" "))
                sys.stdout.write(printed[-1])
                sys.stdout.flush()
        if in_reasoning:
            print(file=sys.stderr)
    finally:
        handle.cancel()
        if printed or result:
            print(flush=True)
    assert result
    log.info("%s", _timings_line(result))
    return result


def _timings_line(result: "Result") -> str:
    """Return the line that follows an answer: encoding time, prefill and decode speed, and draft acceptance."""
    from qvl_kernels import ISA

    timings = result.timings
    usage = result.usage
    prefilled = usage.prompt_tokens - usage.cached_tokens

    def rate(tokens: int, seconds: float) -> str:
        return f" at {tokens / seconds:.1f}/s" if tokens and seconds else ""

    stages = [f"pictures {timings.encode:.2f} s"] if timings.encode else []
    stages.append(
        f"prompt {prefilled} tokens{rate(prefilled, timings.prefill)}"
        + (f" ({usage.cached_tokens} more cached)" if usage.cached_tokens else "")
    )
    stages.append(
        f"answer {usage.completion_tokens} tokens{rate(timings.decode_steps + result.accepted, timings.decode)}"
    )
    if result.drafted:
        stages.append(f"{result.accepted} of {result.drafted} guesses right ({result.accepted / result.drafted:.0%})")
    return f"{', '.join(stages)} [{ISA.name}]"
