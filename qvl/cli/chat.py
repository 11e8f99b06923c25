"""The chat in a terminal."""

import contextlib
import logging
import sys
from typing import Any

from qvl.cli.answers import print_answer
from qvl.engine.messages import read_turns
from qvl.engine.model import Model
from qvl.errors import QvlError
from qvl.files.plain import exists
from qvl.media.pictures import Picture, open_picture

log = logging.getLogger("qvl")

HELP = """  /image PATH    add a picture to the next message
  /clear         start a new conversation
  /quit, /exit   leave (Ctrl-C stops an answer)"""


class Chat:
    def __init__(
        self, model: Model, opening: list[dict[str, Any]], pictures: list[Picture], options: dict[str, Any]
    ) -> None:
        self._model, self._opening, self._options = model, opening, options
        self._messages, self._waiting = list(opening), pictures

    def run(self) -> None:
        self._model.render("", self._waiting)  # refuses pictures now if there is no projector
        print(HELP, file=sys.stderr)
        while (line := _read_line()) not in (None, "/quit", "/exit"):
            try:
                self._handle(line or "")
            except QvlError as error:
                log.error("error: %s", error)

    def _handle(self, line: str) -> None:
        command, _, argument = line.partition(" ")
        if command == "/image":
            self._add_picture(argument.strip())
        elif line == "/clear":
            self._messages, self._waiting = list(self._opening), []
            log.info("the conversation is cleared")
        elif command == "/audio":
            raise QvlError("this model takes no sound; /image adds a picture")
        elif command.startswith("/") and command[1:].isalpha() and not argument:
            print(HELP, file=sys.stderr)
        elif line or self._waiting:
            self._ask(line)

    def _add_picture(self, typed: str) -> None:
        if not typed:
            raise QvlError("/image needs a path, as in /image page.png")
        # Terminals quote or escape the name of a file that is dropped on them.
        forms = typed, typed.strip("'\""), typed.replace("\\", "")
        picture = open_picture(next(filter(exists, forms), forms[1]))
        self._model.render("", [picture])
        self._waiting.append(picture)
        log.info("%s goes with your next message", picture.name)

    def _ask(self, text: str) -> None:
        [turn] = read_turns(text, self._waiting)
        content = [
            {"type": "text", "text": part} if isinstance(part, str) else {"type": "image", "image": part}
            for part in turn.parts
        ]
        question = {"role": "user", "content": content}
        pieces: list[str] = []
        try:
            print_answer(self._model.stream([*self._messages, question], **self._options), pieces)
        except KeyboardInterrupt:
            log.info("stopped")
            if not pieces:  # nothing was said, so the pictures go on waiting
                return
        answer = "".join(pieces)
        if self._options["show_special"]:  # they were for the eye; the template writes its own
            answer = self._model._prompts.tokenizer.control_pattern.sub("", answer)
        self._messages += [question, {"role": "assistant", "content": answer}]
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
