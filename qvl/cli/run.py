"""`qvl` without a subcommand: answer once, or chat. The flags are llama-mtmd-cli's."""

import argparse
import contextlib
import dataclasses
import json
import logging
import os
import stat
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import qvl
from qvl.cli import SUBCOMMANDS
from qvl.cli.answers import add_answer_flags, answer_options, print_answer
from qvl.cli.model_flags import add_model_flags, load_model
from qvl.cli.parser import Parser, comma_separated
from qvl.cli.prompts import add_prompt_flags, read_wording
from qvl.errors import QvlError
from qvl.files.plain import exists, user_path
from qvl.files.text import decode_text
from qvl.system.notices import note

if TYPE_CHECKING:
    from qvl.media.sources import Medium
    from qvl.outputs.result import Result

log = logging.getLogger("qvl")

DESCRIPTION = """Ask a vision-language model about pictures, documents, video or sound.
With -p, -f or piped input it answers once; otherwise it chats.

  qvl -m model.gguf --mmproj mmproj.gguf --image page.png -p "What is the total?"
  qvl -hf ggml-org/Qwen2.5-VL-7B-Instruct-GGUF
  qvl -m qwen3-vl:8b    (a model that Ollama has pulled)"""
_MEDIA_FLAGS = (
    (("--image", "--pdf"), None, "a picture, PDF or TIFF; repeat it, or use commas, for several"),
    (("--video",), "video", "a video, without its sound"),
    (("--audio",), "audio", "sound, or a video's sound, for Qwen2.5-Omni"),
)


def build_parser() -> Parser:
    others = "".join(f"\n  qvl {name:11} {summary}" for name, summary in SUBCOMMANDS.items())
    epilog = (
        f"llama.cpp's GPU and tuning flags (-ngl, --mlock, ...) are accepted and ignored.\n\nother commands:{others}"
    )
    parser = Parser(
        "qvl", DESCRIPTION, "qvl (-m FILE [--mmproj FILE] | -hf OWNER/REPO) [--image FILE] [-p TEXT] [flags]", epilog
    )
    parser.add_argument("--version", action="version", version=f"qvl {qvl.__version__}")
    add_model_flags(parser)
    add = add_prompt_flags(parser)
    for names, kind, help_text in _MEDIA_FLAGS:
        add(
            *names,
            dest="media",
            action="append",
            default=[],
            type=lambda value, kind=kind: (kind, value),
            metavar="FILE",
            help=help_text,
        )
    add("--boxes", action="store_true", help="print the answer's boxes and points as JSON, in the picture's own pixels")
    add("--draw", metavar="FILE", help="save a copy of the picture with the boxes and points drawn on it")
    add("--print-prompt", action="store_true", help="print the prompt as the template renders it, and stop")
    add("--verbose-prompt", action="store_true", help="write that prompt to stderr, then answer")
    add_answer_flags(parser)
    return parser


def _question(given: str | None, flags: argparse.Namespace) -> str | None:
    """Return the prompt, from the flags (`given`) or from piped input. Return None to start a chat instead."""
    if given is not None:
        if not flags.log_disable and _stdin_has_input():
            note("piped input is not read when -p or -f gives the prompt", logging.INFO)
        if flags.file is not None and not given and not flags.media:
            raise QvlError(f"{flags.file} is empty; write the prompt in it")
        return given
    if sys.stdin is not None and sys.stdin.isatty():
        if flags.raw or flags.print_prompt or flags.prefill or flags.boxes or flags.draw:
            raise QvlError("--raw, --prefill, --print-prompt, --boxes and --draw need a prompt; give one with -p or -f")
        return None
    piped = decode_text(sys.stdin.buffer.read(), "the piped input").removesuffix("\n") if sys.stdin else ""
    if not piped and not flags.media and (flags.model or flags.hf_repo):
        raise QvlError("the piped input is empty; give a prompt with -p, or run in a terminal to chat")
    return piped


def _stdin_has_input() -> bool:
    """Return whether stdin is a pipe, or a file that is not empty."""
    with contextlib.suppress(OSError, ValueError, AttributeError):
        status = os.fstat(sys.stdin.fileno())
        return stat.S_ISFIFO(status.st_mode) or (stat.S_ISREG(status.st_mode) and status.st_size > 0)
    return False


def _drawing_path(flags: argparse.Namespace, names: list[str], media: list["Medium"]) -> Path | None:
    """Check --boxes and --draw against the media, and return the path to save the drawing at, if any."""
    from qvl.media.drawing import check_drawing_path

    if (flags.boxes or flags.draw) and [each.kind for each in media if each.kind != "audio"] != ["image"]:
        raise QvlError("--boxes and --draw are for one picture or one page; see --image and --pages")
    if not flags.draw:
        return None
    path = check_drawing_path(user_path(flags.draw))
    if exists(path) and any(exists(name) and path.samefile(user_path(name)) for name in names):
        raise QvlError(f"{path} is the picture itself, which would be lost; give --draw another name")
    return path


def _show_grounding(result: "Result", picture: "Medium", as_json: bool, drawing: Path | None) -> None:
    """Print the answer's boxes and points as JSON, draw them on a copy of the picture, or both."""
    from qvl.media.drawing import save_drawing

    if as_json:
        marks = [*map(dataclasses.asdict, result.boxes), *map(dataclasses.asdict, result.points)]
        print(json.dumps([{key: each[key] for key in each if key != "picture"} for each in marks], ensure_ascii=False))
    if drawing:
        save_drawing(result.draw(picture), drawing)
    if not result.boxes and not result.points:
        log.warning("the answer has no boxes or points; ask for them, as in 'Locate each table, with bbox_2d in JSON'")


def main(arguments: Sequence[str]) -> None:
    if not arguments:
        from qvl.cli.welcome import welcome

        print(welcome())
        return
    flags = build_parser().read(arguments)
    wording = read_wording(flags)
    wording = wording._replace(question=_question(wording.question, flags))

    from qvl.media.pages import page_ranges
    from qvl.media.sources import Attachment, open_media
    from qvl.options.settings import Settings

    # Check the media and the settings first, so that a mistake is found before a model is downloaded.
    page_ranges(flags.pages)
    given = [Attachment(name, kind) for kind, value in flags.media for name in comma_separated(value)]
    files = [open_media(each, pages=flags.pages) for each in given]
    media = [medium for file in files for medium in file]
    drawing = _drawing_path(flags, [each.source for each in given], media)
    options = answer_options(flags)
    settings = Settings().updated(options)
    engine = load_model(flags)
    if flags.boxes or drawing:
        engine.check_grounding()
    if wording.question is None:
        from qvl.cli.chat import Chat

        Chat(engine, wording, files, flags.pages, engine.defaults.updated(options)).run()
        return

    conversation = engine.conversation(images=files, **wording.arguments)
    if flags.print_prompt or flags.verbose_prompt:
        rendered = engine.render(conversation, settings)
        print(rendered, file=sys.stdout if flags.print_prompt else sys.stderr)
    if flags.print_prompt:
        return
    [request] = engine.prepare(conversation, engine.defaults.updated(options))
    constrained = bool(settings.constraints)
    continues = flags.raw or bool(flags.prefill) or constrained
    with contextlib.redirect_stdout(sys.stderr if flags.boxes else sys.stdout):
        result = print_answer(engine.submit(request, stream=True), [], continues)
    if flags.boxes or drawing:
        _show_grounding(result, next(each for each in media if each.kind == "image"), flags.boxes, drawing)
    if constrained and result.finish_reason != "stop":
        raise QvlError("the answer was cut off, so it lacks the form asked for; see -n, --ctx-size and --stop")
