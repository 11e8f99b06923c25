"""Errors with their HTTP status. Clients retry a request after a 5xx, so bad input must never get one."""

import json
import logging
from typing import Any

from fastapi import Response

from qvl.engine.memory import NoMemory
from qvl.engine.runner import NotFinite
from qvl.engine.scheduler import LoopDied
from qvl.engine.tasks import Unexpected
from qvl.errors import QvlError
from qvl.inputs.builder import TOO_LONG, TooLong
from qvl.inputs.tools import BadTool
from qvl.server.dialects.errors import error_body
from qvl.system.workers import WorkerKilled

log = logging.getLogger("qvl")

# The HTTP status and error code of engine errors. Any other `QvlError` is bad input, and gets a 400.
_ENGINE_ERRORS = {
    TooLong: (400, "context_length_exceeded"),
    NoMemory: (413, "out_of_memory"),
    NotFinite: (500, "not_finite"),
    Unexpected: (500, None),
    LoopDied: (503, "loop_died"),
    WorkerKilled: (503, "worker_killed"),
}


class ApiError(QvlError):
    """An error to send to the client, with its HTTP status, OpenAI error code, and the request key at fault."""

    def __init__(self, message: str, status: int = 400, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.param = param

    @staticmethod
    def of(error: BaseException) -> "ApiError":
        """Convert any exception to an `ApiError`. An unexpected one is logged, and becomes a 500."""
        if isinstance(error, ApiError):
            return error
        if isinstance(error, BadTool):
            return ApiError(str(error), param="tools")
        if isinstance(error, QvlError):
            return ApiError(str(error), *_ENGINE_ERRORS.get(type(error), (400, None)))
        if isinstance(error, MemoryError):
            return ApiError("the server is short of memory; try again later", 429, "out_of_memory")
        log.error("a request failed", exc_info=error)
        return ApiError(f"the request failed with {type(error).__name__}; see the server's log, and report it", 500)

    def body(self, path: str) -> dict[str, Any]:
        """Return the error in the dialect of the route at `path`. Agents compact a prompt that is "too long"."""
        is_too_long = self.code == "too_many_pictures" or (self.status, self.code) == _ENGINE_ERRORS[NoMemory]
        return error_body(path, f"{TOO_LONG}: " * is_too_long + str(self), self.status, self.code, self.param)

    def response(self, path: str) -> Response:
        headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "5"}}.get(self.status)
        return json_response(self.body(path), self.status, headers)


def json_response(body: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    """Return a JSON response in ASCII, so that any text from a client, even a lone surrogate, can be sent back."""
    return Response(json.dumps(body), status, headers, "application/json")
