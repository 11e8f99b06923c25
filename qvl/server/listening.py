"""Opening the listening socket, and running uvicorn on it."""

import signal
import socket

import uvicorn
from starlette.types import ASGIApp

from qvl.errors import QvlError
from qvl.server.policy import IDLE_SECONDS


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


def server_for(app: ASGIApp) -> uvicorn.Server:
    """Return a uvicorn server for `app`, not yet started."""
    return uvicorn.Server(uvicorn.Config(app, log_level="warning", lifespan="off", ws="none", proxy_headers=False))


def serve(app: ASGIApp, listener: socket.socket) -> None:
    """Serve until SIGTERM or Ctrl-C, and then finish the requests in progress. A second Ctrl-C drops them."""
    server = server_for(app)
    # uvicorn raises SIGTERM again after its shutdown. This handler keeps that from ending the process as a failure.
    signal.signal(signal.SIGTERM, server.handle_exit)
    server.run([listener])
