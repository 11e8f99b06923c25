"""Opening the listening socket, and running uvicorn on it."""

import asyncio
import signal
import socket

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

from qvl.errors import QvlError
from qvl.server.policy import HEADER_SECONDS, IDLE_SECONDS


def listen(host: str, port: int) -> socket.socket:
    """Return a listening TCP socket. If `host` has several addresses, an IPv4 one is preferred."""
    try:
        addresses = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, *_, address = min(addresses, key=lambda each: each[0] != socket.AF_INET)
        listener = socket.create_server(address, family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        cause = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
        raise QvlError(f"cannot listen on {host}, port {port}: {cause}; give another --host or --port") from None
    # Accepted connections inherit both options. Without the timeout, a connection whose client reads nothing would
    # never close, and would hold up a shutdown.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * IDLE_SECONDS)
    return listener


class _HttpProtocol(H11Protocol):
    """uvicorn's HTTP/1.1, with a deadline for each request's headers. uvicorn itself would wait for them for ever."""

    _deadline: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._await_headers()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._await_headers()

    def connection_lost(self, error: Exception | None) -> None:
        super().connection_lost(error)
        if self._deadline:
            self._deadline.cancel()

    def _await_headers(self) -> None:
        if self._deadline:
            self._deadline.cancel()
        self._deadline = self.loop.call_later(HEADER_SECONDS, self._close_unless_busy)

    def _close_unless_busy(self) -> None:
        if self.cycle is None or self.cycle.response_complete:
            self.transport.close()


def server_for(app: ASGIApp) -> uvicorn.Server:
    """Return a uvicorn server for `app`, not yet started."""
    config = uvicorn.Config(
        app, http=_HttpProtocol, log_level="warning", lifespan="off", ws="none", proxy_headers=False
    )
    return uvicorn.Server(config)


def serve(app: ASGIApp, listener: socket.socket) -> None:
    """Serve until SIGTERM or Ctrl-C, and then finish the requests in progress. A second Ctrl-C drops them."""
    server = server_for(app)
    # uvicorn raises SIGTERM again after its shutdown. This handler keeps that from ending the process as a failure.
    signal.signal(signal.SIGTERM, server.handle_exit)
    server.run([listener])
