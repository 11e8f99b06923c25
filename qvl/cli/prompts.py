"""The flags that make a prompt, for one answer or for a batch."""

import argparse
import re
from collections.abc import Callable
from typing import Any

from qvl.cli.parser import Parser
from qvl.errors import QvlError
from qvl.files.text import read_text
from qvl.files.walking import is_file
from qvl.inputs.wording import Wording
from qvl.system.notices import warn


def add_prompt_flags(parser: Parser) -> Callable[..., object]:
    """Add the flags that make a prompt. Return the function that adds a flag to their group."""
    add = parser.add_argument_group("prompt").add_argument
    add("-p", "--prompt", action="append", default=[], metavar="TEXT", help="pictures go first, or at each <__media__>")
    add("-f", "--file", metavar="FILE", help="the prompt, from a file")
    add("-sys", "--system-prompt", metavar="TEXT", help="a system message")
    add("-sysf", "--system-prompt-file", metavar="FILE", help="the system message, from a file")
    add("--pages", metavar="RANGES", help="of each PDF or TIFF, like 1-3,7 or 2- (default: all)")
    add("--prefill", metavar="TEXT", help="the start of the answer, for the model to continue")
    add("-e", "--escape", action="store_true", default=True, help=r"read \n, \t and the like in flags' text (default)")
    add("--no-escape", dest="escape", action="store_false", help="leave backslashes as they are")
    add("--raw", action="store_true", help="apply no chat template")
    add("--parse-special", action="store_true", help="let text such as <|im_start|> become control tokens")
    return add


def _unescape(text: str) -> str:
    """Replace backslash escapes: n, r, t, quotes, the backslash itself, and xHH for one byte."""

    def meaning(found: re.Match[bytes]) -> bytes:
        code = found[1]
        if len(code) == 3:
            return bytes.fromhex(code[1:].decode())
        return {b"n": b"\n", b"r": b"\r", b"t": b"\t"}.get(code, code)

    escaped = text.encode(errors="surrogateescape")
    return re.sub(rb"""\\([nrt'"\\]|x[0-9a-fA-F]{2})""", meaning, escaped).decode(errors="surrogateescape")


def _flag_text(text: str | None, flags: argparse.Namespace) -> str | None:
    """Return the text of a flag with its escapes replaced, unless --no-escape is given."""
    return _unescape(text) if text and flags.escape else text


def _from_file(path: str, trimmed: bool) -> str:
    text = read_text(path)
    return text.rstrip() if trimmed else text.removesuffix("\n")


def with_untrimmed_files(wording: Wording, flags: argparse.Namespace) -> Wording:
    """Return the wording with the white space that its files end in, but for the last newline."""
    paths = {"question": flags.file, "system": flags.system_prompt_file}
    # A pipe cannot be read again.
    texts: dict[str, Any] = {name: _from_file(path, False) for name, path in paths.items() if path and is_file(path)}
    return wording._replace(**texts)


def read_wording(flags: argparse.Namespace) -> Wording:
    """Return the question, system message and answer prefix from the flags. Also unescape `flags.stop` in place.

    White space at the end of a file is dropped, except in a raw prompt, where the model goes on from it.
    """
    if flags.prompt and flags.file:
        raise QvlError("both -p and -f give a prompt; leave one out")
    if len(flags.prompt) > 1:
        warn(f"-p was given {len(flags.prompt)} times, and only the last is used")
    question = None
    if flags.prompt:
        question = _flag_text(flags.prompt[-1], flags)
    elif flags.file is not None:
        question = _from_file(flags.file, trimmed=not flags.raw)
    if flags.system_prompt_file:
        system: str | None = _from_file(flags.system_prompt_file, trimmed=True)
    else:
        system = _flag_text(flags.system_prompt, flags)
    if flags.raw and (system or flags.prefill):
        raise QvlError("--raw has no template to place a system prompt or a prefill in; write them into the prompt")
    flags.stop = [_flag_text(stop, flags) for stop in flags.stop]
    return Wording(question, system or None, _flag_text(flags.prefill, flags) or None, flags.raw, flags.parse_special)
