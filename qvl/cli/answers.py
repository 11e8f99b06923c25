"""The flags that shape an answer, and printing one."""

import argparse
import json
import logging
import re
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from qvl.cli.parser import Parser
from qvl.errors import QvlError
from qvl.files.plain import read_text

if TYPE_CHECKING:
    from qvl.api.stream import Stream
    from qvl.outputs.result import Result

log = logging.getLogger("qvl")

_REASONING = {"on": True, "off": False, "auto": None}


def _bias(text: str) -> tuple[int, float]:
    if found := re.fullmatch(r"(\d+)([+-](?:inf|\d+\.?\d*|\.\d+))", text):
        return int(found[1]), float(found[2])
    raise argparse.ArgumentTypeError(f"write a token id and a signed bias, like 15043+1 or 15043-inf, not {text!r}")


def _variables(text: str) -> dict[str, Any]:
    try:
        if isinstance(variables := json.loads(text), dict):
            return variables
    except (ValueError, RecursionError):
        pass
    raise argparse.ArgumentTypeError(f"""write a JSON object, like '{{"add_vision_id": true}}', not {text!r}""")


def add_sampling_flags(parser: Parser, title: str, max_tokens: str) -> Callable[..., object]:
    """Returns the function that adds a flag to their group."""
    add = parser.add_argument_group(f"{title} (the model's file may have other sampling defaults)").add_argument
    add("-n", "--predict", "--n-predict", dest="max_tokens", type=int, metavar="N", help=max_tokens)
    add("--temp", "--temperature", dest="temperature", type=float, metavar="X", help="0 is greedy (default: 0.2)")
    add("--top-k", type=int, metavar="N", help="0 is off (default: 40)")
    add("--top-p", type=float, metavar="X", help="1 is off (default: 0.95)")
    add("--min-p", type=float, metavar="X", help="0 is off (default: 0.05)")
    add("--repeat-penalty", type=float, metavar="X", help="1 is off (default)")
    add("--repeat-last-n", type=int, metavar="N", help="tokens that penalties look back on; -1 is all (default: 64)")
    add("--presence-penalty", type=float, metavar="X", help="0 is off (default)")
    add("--frequency-penalty", type=float, metavar="X", help="0 is off (default)")
    add("-l", "--logit-bias", type=_bias, action="append", default=[], metavar="ID+X", help="like 15043+1 or 15043-inf")
    add("-s", "--seed", type=int, metavar="N", help="default: a new one each time")
    add("-rea", "--reasoning", choices=_REASONING, default="auto", help="whether a thinking model thinks first")
    add("--reasoning-budget", dest="thinking_budget", type=int, metavar="N", help="most tokens of that; -1 is no limit")
    add("--chat-template-kwargs", type=_variables, metavar="JSON", help="variables for the chat template")
    add(
        "--no-loop-guard",
        dest="loop_guard",
        action="store_false",
        default=None,
        help="let an answer repeat itself without end",
    )
    return add


def add_answer_flags(parser: Parser) -> None:
    add = add_sampling_flags(parser, "answer", "most tokens (default: no limit)")
    add(
        "-r",
        "--stop",
        "--reverse-prompt",
        action="append",
        default=[],
        metavar="TEXT",
        help="end the answer before this",
    )
    add("--ignore-eos", action="store_true", help="never choose a token that ends the answer")
    add("-sp", "--special", dest="show_special", action="store_true", help="show control tokens in the answer")
    add("--prediction-file", metavar="FILE", help="text that the answer will be much like; it only makes it quicker")
    add = parser.add_argument_group("structured output").add_argument
    add("-j", "--json-schema", metavar="SCHEMA", help="answer in JSON that follows it; {} is any JSON")
    add("-jf", "--json-schema-file", metavar="FILE", help="the same, from a file")
    add("--no-show-schema", dest="show_schema", action="store_false", help="keep the schema out of the prompt")
    add("--regex", metavar="PATTERN", help="the whole answer matches it")
    add("--choice", dest="choices", action="append", metavar="TEXT", help="repeat it: the answer is one of these")


def answer_options(flags: argparse.Namespace) -> dict[str, Any]:
    """The keywords for `Model.stream`."""
    from qvl.options.settings import Options

    options = {name: value for name, value in vars(flags).items() if name in Options.__annotations__}
    if getattr(flags, "json_schema_file", None) is not None:
        if flags.json_schema is not None:
            raise QvlError("both --json-schema and --json-schema-file give a schema; leave one out")
        options["json_schema"] = read_text(flags.json_schema_file)
    if getattr(flags, "prediction_file", None) is not None:
        options["prediction"] = read_text(flags.prediction_file)
    options.pop("draft_tokens", None)  # the model is loaded with it
    return options | {
        "logit_bias": dict(flags.logit_bias),
        "stop": options.get("stop") or None,  # or it would replace the model's own
        "thinking": _REASONING[flags.reasoning],
        "max_tokens": -1 if flags.max_tokens == -2 else flags.max_tokens,  # llama.cpp's "until the context is full"
    }


def _text_of(stream: "Stream") -> Iterator[str]:
    """Reasoning goes to stderr, so that stdout holds only the answer."""
    reasoned = False
    for text, _, reasoning in iter(stream._next_piece, None):
        if reasoning and log.isEnabledFor(logging.INFO):
            print(reasoning, end="", file=sys.stderr, flush=True)
            reasoned = True
        if text and reasoned:
            print(end="\n\n", file=sys.stderr, flush=True)
            reasoned = False
        if text:
            yield text
    if reasoned:
        print(file=sys.stderr)


def print_answer(stream: "Stream", pieces: list[str], continues: bool = False) -> None:
    """`pieces` gains what is printed, so an interrupted answer is not lost."""
    try:
        for piece in _text_of(stream):
            # Some templates end in "Assistant:", and leave the space after it to the model.
            pieces.append(piece if pieces or continues else piece.removeprefix(" "))
            sys.stdout.write(pieces[-1])
            sys.stdout.flush()
    finally:
        stream.close()
        if pieces or stream.result:
            print(flush=True)
    if stream.result:
        log.info("%s", _timings(stream.result))


def _timings(result: "Result") -> str:
    from qvl_kernels import ISA

    timings = result.timings
    usage = result.usage
    new = usage.prompt_tokens - usage.cached_tokens

    def rate(tokens: int, seconds: float) -> str:
        return f" at {tokens / seconds:.1f}/s" if tokens and seconds else ""

    stages = [f"pictures {timings.encode:.2f} s"] if timings.encode else []
    stages.append(
        f"prompt {new} tokens{rate(new, timings.prefill)}"
        + (f" ({usage.cached_tokens} more cached)" if usage.cached_tokens else "")
    )
    stages.append(
        f"answer {usage.completion_tokens} tokens{rate(timings.decode_steps + result.accepted, timings.decode)}"
    )
    if result.drafted:
        stages.append(f"{result.accepted} of {result.drafted} guesses right ({result.accepted / result.drafted:.0%})")
    return f"{', '.join(stages)} [{ISA.name}]"
