"""Our end of the process that renders templates. One serves every model, and it ends when its input closes."""

import atexit
import contextlib
import json
import os
import subprocess
import sys
import threading
from pathlib import Path
from typing import Any

from qvl.errors import QvlError

MOST_SECONDS, MOST_BYTES = 4, 512 << 20
MOST_ADDED = 256 << 10  # characters that a template may write, beyond a multiple of what it is given


class Renderer:
    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()

    def _running(self) -> subprocess.Popen[bytes]:
        if not self._process or self._process.poll() is not None:
            self.stop()
            program = Path(__file__).with_name("template_process.py")
            self._process = subprocess.Popen(
                [sys.executable, "-P", program, str(MOST_SECONDS), str(MOST_BYTES)],
                bufsize=0,  # so that a forked child inherits no half-written request
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, map(str, sys.path)))},
            )
        return self._process

    def start(self) -> None:
        """So that it gets ready while other work goes on."""
        with self._lock, contextlib.suppress(OSError):
            self._running()

    def stop(self) -> None:
        if process := self._process:
            self._process = None
            with process:
                process.kill()

    def forget(self) -> None:
        """In a forked child, which must not share its parent's process."""
        if process := self._process:
            process.returncode = 0
            process.__exit__(None, None, None)
        self._process, self._lock = None, threading.Lock()

    def _exchange(self, request: bytes) -> bytes:
        """Empty if the process ended."""
        process, answer, rest = self._running(), bytearray(), memoryview(request)
        assert process.stdin and process.stdout
        with contextlib.suppress(BrokenPipeError):
            while rest:
                rest = rest[process.stdin.write(rest) :]
        while not answer.endswith(b"\n"):
            if not (more := process.stdout.read(1 << 16)):
                return b""
            answer += more
        return bytes(answer)

    def render(self, source: str, variables: dict[str, Any] | None) -> dict[str, str]:
        """One of {"text": ...}, {"error": what the template raised} and {"excess": "time", "memory" or "text"}."""
        longest = MOST_ADDED + 16 * len(json.dumps(variables))
        request = json.dumps({"source": source, "variables": variables, "longest": longest}).encode() + b"\n"
        with self._lock:
            answer = b""
            try:
                answer = self._exchange(request)
            except OSError as error:
                raise QvlError(f"cannot run {sys.executable} to render the chat template: {error.strerror}") from None
            finally:
                if not answer:  # after Ctrl-C, too: a late answer must not be taken for the next one's
                    self.stop()
        return json.loads(answer) if answer else {"excess": "time"}


RENDERER = Renderer()
atexit.register(RENDERER.stop)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=RENDERER.forget)
