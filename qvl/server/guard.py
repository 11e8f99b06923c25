"""Who may ask. A page on any site can make a browser call a loopback server, so binding there is not enough."""

import hmac
import ipaddress
import re

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from qvl.server.errors import ApiError
from qvl.server.policy import Policy

_OWN_NAMES = ("localhost", "host.docker.internal")  # no stranger's DNS answers for these
_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([\w.-]+?)\.?)(?::\d*)?")


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True


class Guard:
    def __init__(self, app: ASGIApp, policy: Policy, open_paths: frozenset[str]) -> None:
        """`open_paths` need no key."""
        self._app = app
        self._policy = policy
        self._open_paths = open_paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            if scope["type"] == "http":
                headers = Headers(scope=scope)
                self._check_place(headers.get("host", "").lower(), headers.get("origin"))
                if scope["path"] not in self._open_paths:
                    self._check_key(headers.get("authorization", ""))
        except ApiError as refusal:
            await refusal.response()(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    def _check_place(self, host: str, origin: str | None) -> None:
        """A site that points its own name at this machine shows in Host, and any other in Origin."""
        name = found[1] or found[2] if (found := _HOST.fullmatch(host)) else ""
        if not (_is_address(name) or name in _OWN_NAMES or {name, "*"} & {*self._policy.hosts}):
            raise ApiError(f"this server is not called {host!r}; start it with --allow-host NAME", 403, "bad_host")
        allowed = {f"http://{host}", f"https://{host}", *self._policy.origins}
        if origin is not None and not {origin.lower(), "*"} & allowed:
            raise ApiError(f"pages from {origin} may not call this server; see --allow-origin", 403, "bad_origin")

    def _check_key(self, authorization: str) -> None:
        scheme, _, given = authorization.partition(" ")
        key = self._policy.api_key
        if key and not (scheme.lower() == "bearer" and hmac.compare_digest(given.encode("latin-1"), key.encode())):
            raise ApiError("the API key is missing or wrong; send it as a Bearer token", 401, "invalid_api_key")
