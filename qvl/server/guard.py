"""Access control: checks of the Host and Origin headers, and of the API key.

A page on any site can make a browser call a loopback server, so binding to loopback is not enough.
"""

import hmac
import ipaddress
import re

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from qvl.server.errors import ApiError
from qvl.server.policy import Policy

_OWN_NAMES = ("localhost", "host.docker.internal")  # always allowed: no stranger's DNS answers for these
# A Host header: an IPv6 address in brackets (group 1), or a name or IPv4 address (group 2), and an optional port.
_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([\w.-]+?)\.?)(?::\d*)?")


def _is_ip_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True


class Guard:
    """ASGI middleware that rejects a bad Host, Origin or API key. The `open_paths` need no key."""

    def __init__(self, app: ASGIApp, policy: Policy, open_paths: frozenset[str]) -> None:
        self._app = app
        self._policy = policy
        self._open_paths = open_paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            if scope["type"] == "http":
                headers = Headers(scope=scope)
                self._check_host_and_origin(headers.get("host", "").lower(), headers.get("origin"))
                if scope["path"] not in self._open_paths:
                    self._check_key(headers)
        except ApiError as error:
            await error.response(scope["path"])(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    def _check_host_and_origin(self, host: str, origin: str | None) -> None:
        """Reject requests that another site's page has made.

        A site that points its own name at this machine (DNS rebinding) shows in Host. Any other shows in Origin.
        """
        name = found[1] or found[2] if (found := _HOST.fullmatch(host)) else ""
        if not (_is_ip_address(name) or name in _OWN_NAMES or {name, "*"} & {*self._policy.hosts}):
            raise ApiError(f"this server is not called {host!r}; start it with --allow-host NAME", 403, "bad_host")
        allowed = {f"http://{host}", f"https://{host}", *self._policy.origins}
        if origin is not None and not {origin.lower(), "*"} & allowed:
            raise ApiError(f"pages from {origin} may not call this server; see --allow-origin", 403, "bad_origin")

    def _check_key(self, headers: Headers) -> None:
        """Anthropic's clients send their key in a header of its own."""
        scheme, _, token = headers.get("authorization", "").partition(" ")
        sent = [token * (scheme.lower() == "bearer"), headers.get("x-api-key", "")]
        keys = self._policy.api_keys
        if keys and not any(hmac.compare_digest(each.encode("latin-1"), key.encode()) for each in sent for key in keys):
            raise ApiError("the API key is missing or wrong; send it as a Bearer token", 401, "invalid_api_key")
