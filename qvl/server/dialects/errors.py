"""The JSON body of an error, in the form of the dialect that its route belongs to."""

from typing import Any

_OPENAI_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _OPENAI_TYPES | {404: "not_found_error", 413: "request_too_large", 503: "overloaded_error"}
_LLAMA_SERVER_PATHS = ("/props", "/tokenize", "/detokenize", "/apply-template", "/completion", "/completions")


def error_body(path: str, message: str, status: int, code: str | None, param: str | None) -> dict[str, Any]:
    if path.startswith("/api/"):
        return {"error": message}
    if path.startswith("/v1/messages"):
        kind = _ANTHROPIC_TYPES.get(status, "api_error" if status >= 500 else "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": message}}
    kind = _OPENAI_TYPES.get(status, "server_error" if status >= 500 else "invalid_request_error")
    if path in _LLAMA_SERVER_PATHS:
        kind = "exceed_context_size_error" if code == "context_length_exceeded" else kind
        return {"error": {"code": status, "message": message, "type": kind}}
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}
