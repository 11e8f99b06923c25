"""Renders Jinja chat templates, with the settings and helpers that transformers gives them.

A template is untrusted code from a model file. Jinja's sandbox keeps it from the system, but not from looping or
allocating without end, so it runs in a worker process.
"""

import functools
import json
import re
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.ext import loopcontrols
from jinja2.sandbox import ImmutableSandboxedEnvironment

from qvl.errors import QvlError
from qvl.system.workers import Stopped, Workers

MAX_SECONDS = 4
MAX_BYTES = 512 << 20
MAX_ADDED = 256 << 10  # characters that a template may output beyond a multiple of its input's length
RENDERER = Workers(1, MAX_BYTES, __name__, "renders the chat template")


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)  # Jinja's own filter escapes HTML


@functools.lru_cache(8)
def _compiled(source: str) -> jinja2.Template:
    environment = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols])
    environment.filters["tojson"] = _to_json
    environment.globals.update(raise_exception=_raise_exception, tools=None, documents=None)
    environment.globals["strftime_now"] = lambda layout: datetime.now().strftime(layout)
    # transformers' `generation` tag only marks text for training, so it becomes a `with` block, which does nothing.
    return environment.from_string(re.sub(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})", r"\1with\2", source))


def _render_in_worker(source: str, variables_json: str) -> dict[str, str]:
    """Do the work of `render` inside the worker process."""
    variables = json.loads(variables_json)
    max_length = MAX_ADDED + 16 * len(variables_json)
    try:
        template = _compiled(source)
        text = template.render(variables) if variables else ""
    except MemoryError:
        return {"excess": "memory"}
    except Exception as error:  # a template can raise anything that its expressions can
        return {"error": str(error)[:300]}
    return {"text": text} if len(text) <= max_length else {"excess": "text"}


def render(source: str, variables: dict[str, Any] | None) -> dict[str, str]:
    """Render a template under limits of time, memory and output length. Without variables, only compile it.

    Return one of {"text": ...}, {"error": what the template raised} and {"excess": "time", "memory" or "text"}.
    """
    try:
        return RENDERER.call(MAX_SECONDS, _render_in_worker, source, json.dumps(variables))
    except Stopped as stopped:
        if stopped.cause == "crash":
            raise QvlError(
                "the process that renders the chat template ended before it answered; try again, and if it happens "
                "each time, replace the template with --chat-template-file"
            ) from None
        return {"excess": stopped.cause}
