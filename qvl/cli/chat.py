"""The interactive chat in a terminal, which `qvl` starts when it is given no prompt."""

import contextlib
import logging
import sys

from qvl.cli.answers import print_answer
from qvl.engine.engine import Engine
from qvl.errors import QvlError
from qvl.files.plain import exists
from qvl.inputs.conversation import Conversation, Turn
from qvl.inputs.messages import read_turns
from qvl.inputs.wording import Wording
from qvl.media.pages import Pages
from qvl.media.sources import Attachment, Opened, open_media
from qvl.options.settings import Settings

log = logging.getLogger("qvl")

HELP = """  /image PATH    add a picture, PDF or TIFF to the next message
  /video PATH    add a video
  /audio PATH    add sound
  /clear         start a new conversation
  /quit, /exit   leave (Ctrl-C stops an answer)"""
# The kind of medium that each command attaches. None leaves the kind to be detected from the file.
_MEDIA_COMMANDS = {"/image": None, "/pdf": None, "/video": "video", "/audio": "audio"}


class Chat:
    """A conversation in the terminal.

    It starts with any system prompt of `wording`, and `/clear` returns to that. `files` go with the first question.
    """

    def __init__(self, engine: Engine, wording: Wording, files: list[Opened], pages: Pages, settings: Settings) -> None:
        self._engine = engine
        self._opening = [Turn("system", [wording.system])] if wording.system else []
        self._parse_special = wording.parse_special
        self._pages = pages
        self._settings = settings
        self._turns = list(self._opening)
        self._attachments = files

    def _check_media(self, files: list[Opened]) -> None:
        """Refuse media now if the model or its chat template cannot take them."""
        self._engine.render(self._engine.conversation("", files))

    def run(self) -> None:
        """Read and handle lines until the user quits or the input ends."""
        self._check_media(self._attachments)
        print(HELP, file=sys.stderr)
        while (line := _read_line()) not in (None, "/quit", "/exit"):
            try:
                self._handle(line or "")
            except QvlError as error:
                log.error("error: %s", error)

    def _handle(self, line: str) -> None:
        command, _, argument = line.partition(" ")
        if command in _MEDIA_COMMANDS:
            self._add_file(command, argument.strip())
        elif line == "/clear":
            self._turns = list(self._opening)
            self._attachments = []
            log.info("the conversation is cleared")
        elif command.startswith("/") and command[1:].isalpha() and not argument:
            print(HELP, file=sys.stderr)
        elif line or self._attachments:
            self._ask(line)

    def _add_file(self, command: str, typed: str) -> None:
        """Attach a file to the next message, after checking that the model can take it."""
        if not typed:
            raise QvlError(f"{command} needs a path, as in /image page.png")
        # Terminals quote or escape the name of a file that is dropped on them.
        spellings = typed, typed.strip("'\""), typed.replace("\\", "")
        name = next(filter(exists, spellings), spellings[1])
        kind = _MEDIA_COMMANDS[command]
        self._engine.check_medium(kind or "image", name)
        file = open_media(Attachment(name, kind), pages=self._pages)
        self._check_media([file])
        self._attachments.append(file)
        log.info("%s goes with your next message", name)

    def _ask(self, text: str) -> None:
        """Send a message with its attachments, print the answer, and add both to the conversation."""
        turns = [*self._turns, *read_turns(text, self._attachments)]
        printed: list[str] = []
        result = None
        try:
            [request] = self._engine.prepare(Conversation(turns, parse_special=self._parse_special), self._settings)
            result = print_answer(self._engine.submit(request, stream=True), printed)
        except KeyboardInterrupt:
            log.info("stopped")
            if not printed:  # the turn is dropped, and its attachments stay for the next message
                return
        answer = "".join(printed)
        if self._settings.show_special:  # control tokens were only for display; the template adds its own
            answer = self._engine.tokenizer.control_pattern.sub("", answer)
        reasoning = result.reasoning if result else ""  # some chat templates keep that of earlier turns
        self._turns = [*turns, Turn("assistant", [answer], reasoning or None)]
        self._attachments = []


def _read_line() -> str | None:
    """Prompt for a line and return it, or None at the end of input.

    Line editing is used only if stdout is a terminal, since it would write the prompt into a redirected stdout.
    """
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
