"""The chat in a terminal."""

import contextlib
import logging
import sys
from typing import Any

from qvl.cli.answers import print_answer
from qvl.engine.engine import Engine
from qvl.errors import QvlError
from qvl.files.plain import exists
from qvl.inputs.builder import PromptOptions
from qvl.inputs.messages import read_turns
from qvl.media.pages import Pages
from qvl.media.sources import Attachment, Opened, open_media

log = logging.getLogger("qvl")

HELP = """  /image PATH    add a picture, PDF or TIFF to the next message
  /video PATH    add a video
  /audio PATH    add sound
  /clear         start a new conversation
  /quit, /exit   leave (Ctrl-C stops an answer)"""
_KINDS = {"/image": None, "/pdf": None, "/video": "video", "/audio": "audio"}


class Chat:
    def __init__(
        self, engine: Engine, opening: list[dict[str, Any]], files: list[Opened], pages: Pages, options: dict[str, Any]
    ) -> None:
        self._engine = engine
        self._opening = opening
        self._pages = pages
        self._options = options
        self._messages = list(opening)
        self._waiting = files

    def run(self) -> None:
        self._engine.render("", self._waiting, PromptOptions())  # refuses pictures now if there is no projector
        print(HELP, file=sys.stderr)
        while (line := _read_line()) not in (None, "/quit", "/exit"):
            try:
                self._handle(line or "")
            except QvlError as error:
                log.error("error: %s", error)

    def _handle(self, line: str) -> None:
        command, _, argument = line.partition(" ")
        if command in _KINDS:
            self._add_file(command, argument.strip())
        elif line == "/clear":
            self._messages = list(self._opening)
            self._waiting = []
            log.info("the conversation is cleared")
        elif command.startswith("/") and command[1:].isalpha() and not argument:
            print(HELP, file=sys.stderr)
        elif line or self._waiting:
            self._ask(line)

    def _add_file(self, command: str, typed: str) -> None:
        if not typed:
            raise QvlError(f"{command} needs a path, as in /image page.png")
        # Terminals quote or escape the name of a file that is dropped on them.
        forms = typed, typed.strip("'\""), typed.replace("\\", "")
        name = next(filter(exists, forms), forms[1])
        kind = _KINDS[command]
        self._engine.check_medium(kind or "image", name)
        file = open_media(Attachment(name, kind), pages=self._pages)
        self._engine.render("", [file], PromptOptions())
        self._waiting.append(file)
        log.info("%s goes with your next message", name)

    def _ask(self, text: str) -> None:
        [turn] = read_turns(text, self._waiting)
        content = [
            {"type": "text", "text": part} if isinstance(part, str) else {"type": "image", "image": part}
            for part in turn.parts
        ]
        question = {"role": "user", "content": content}
        pieces: list[str] = []
        result = None
        try:
            request = self._engine.prepare_one([*self._messages, question], **self._options)
            result = print_answer(self._engine.submit(request, stream=True), pieces)
        except KeyboardInterrupt:
            log.info("stopped")
            if not pieces:  # nothing was said, so the pictures go on waiting
                return
        answer = "".join(pieces)
        if self._options["show_special"]:  # they were for the eye; the template writes its own
            answer = self._engine.tokenizer.control_pattern.sub("", answer)
        reply = {"role": "assistant", "content": answer}
        if result and result.reasoning:  # for a template that preserves it
            reply["reasoning_content"] = result.reasoning
        self._messages += [question, reply]
        self._waiting = []


def _read_line() -> str | None:
    """None at the end of input. Line editing is used where it would not write the prompt into a redirected stdout."""
    try:
        if sys.stdout.isatty():
            with contextlib.suppress(ImportError):
                import readline  # noqa: F401
            return input("\n> ").strip()
        print("\n> ", end="", file=sys.stderr, flush=True)
        return input().strip()
    except EOFError:
        print(file=sys.stderr)
        return None
