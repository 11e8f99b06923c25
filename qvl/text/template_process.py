"""The program that renders chat templates, with the settings and helpers that transformers gives them.

A template is code from a stranger's file. Jinja's sandbox keeps it from the system, but not from looping or allocating
without end, so it runs here, under limits. Each line of input is a JSON request, and gets a line of JSON back.
It imports nothing of qvl's, so that it starts quickly.
"""

import contextlib
import faulthandler
import functools
import json
import re
import signal
import sys
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.ext import loopcontrols
from jinja2.sandbox import ImmutableSandboxedEnvironment


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)  # Jinja's own filter escapes HTML


@functools.lru_cache(8)
def _compiled(source: str) -> jinja2.Template:
    environment = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols])
    environment.filters["tojson"] = _to_json
    environment.globals.update(raise_exception=_refuse, tools=None, documents=None)
    environment.globals["strftime_now"] = lambda layout: datetime.now().strftime(layout)
    # transformers' `generation` tag only marks text for training.
    return environment.from_string(re.sub(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})", r"\1with\2", source))


def _answer(source: str, variables: dict[str, Any] | None, longest: int) -> dict[str, str]:
    """Without variables, the template is only compiled."""
    try:
        template = _compiled(source)
        text = template.render(variables) if variables else ""
    except MemoryError:
        return {"excess": "memory"}
    except Exception as error:  # a template can raise anything that its expressions can
        return {"error": str(error)[:300]}
    return {"text": text} if len(text) <= longest else {"excess": "text"}


def serve(most_seconds: int, most_bytes: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    with contextlib.suppress(ImportError, OSError, ValueError):  # not every system has this limit
        import resource

        resource.setrlimit(resource.RLIMIT_AS, (most_bytes, most_bytes))
    for line in sys.stdin.buffer:
        faulthandler.dump_traceback_later(most_seconds, exit=True)  # it needs no GIL, so it ends even one long call
        answer = _answer(**json.loads(line))
        faulthandler.cancel_dump_traceback_later()
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    serve(*map(int, sys.argv[1:]))
