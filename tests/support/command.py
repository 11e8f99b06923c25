"""Running the real command."""

import os
import subprocess
import sys
from typing import NamedTuple

COMMAND = [sys.executable, "-m", "qvl"]


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


def run_qvl(*arguments, stdin=b"", **environment):
    """In a process of its own."""
    environment = os.environ | {name: str(value) for name, value in environment.items()}
    done = subprocess.run(
        [*COMMAND, *map(str, arguments)], input=stdin, capture_output=True, env=environment, timeout=900
    )
    return Outcome(done.returncode, *(each.decode().replace(os.linesep, "\n") for each in (done.stdout, done.stderr)))
