"""Fetching media over HTTP from allowed hosts, with a deadline that a slow host cannot stretch. No proxy is used."""

import contextlib
import http.client
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from urllib.parse import SplitResult, quote, urljoin, urlsplit

from qvl.server.errors import ApiError
from qvl.server.policy import FETCH_SECONDS, MAX_REDIRECTS

_CONNECTIONS: dict[str, type[http.client.HTTPConnection]] = {
    "http": http.client.HTTPConnection,
    "https": http.client.HTTPSConnection,
}


def _connection(url: SplitResult, hosts: Sequence[str], timeout: float) -> http.client.HTTPConnection:
    """Return a connection to the URL's host, or raise `ApiError` if that is not among the allowed `hosts`."""
    if connection_class := _CONNECTIONS.get(url.scheme):
        default_port = f":{connection_class.default_port}"
        # The whole netloc is compared, so that user@host matches nothing.
        host = url.netloc.lower().removesuffix(default_port)
        if host in hosts or host + default_port in hosts:
            return connection_class(host, timeout=max(timeout, 0.001))
    raise ApiError(
        f"this server does not fetch pictures from {url.netloc[:100]}; send a data URL, or start it with "
        "--allow-fetch HOST"
    )


@contextlib.contextmanager
def _watchdog(sock: socket.socket, deadline: float, wanted: Callable[[], bool]) -> Iterator[None]:
    """Shut the socket down from another thread once the deadline passes or `wanted()` turns false.

    A socket's own timeout is not enough, because it starts anew with every byte.
    """
    done = threading.Event()
    aborted = threading.Event()

    def watch() -> None:
        while not done.wait(0.1):
            if time.monotonic() > deadline or not wanted():
                aborted.set()
                with contextlib.suppress(OSError):
                    # This bypasses the TLS socket's own `shutdown`, since the reading thread is using the TLS state.
                    socket.socket.shutdown(sock, socket.SHUT_RDWR)
                return

    threading.Thread(target=watch, name="qvl-fetch", daemon=True).start()
    try:
        yield
    finally:
        done.set()
        if aborted.is_set():  # the reader may have taken the shutdown for the end of the body
            raise TimeoutError(f"it took more than {FETCH_SECONDS} seconds")


@contextlib.contextmanager
def fetching(url: str, hosts: Sequence[str], wanted: Callable[[], bool]) -> Iterator[http.client.HTTPResponse]:
    """GET a URL and yield the response for reading. Redirects are followed, but only to allowed `hosts`.

    The download is aborted after `FETCH_SECONDS` in all, or as soon as `wanted()` returns False.
    """
    deadline = time.monotonic() + FETCH_SECONDS
    for _ in range(1 + MAX_REDIRECTS):
        parts = urlsplit(url)
        target = quote((parts.path or "/") + f"?{parts.query}" * bool(parts.query), safe="%/?:@!$&'()*+,;=[]")
        with contextlib.closing(_connection(parts, hosts, deadline - time.monotonic())) as connection:
            connection.request("GET", target, headers={"User-Agent": "qvl"})
            with _watchdog(connection.sock, deadline, wanted), connection.getresponse() as response:
                if response.status == 200:
                    yield response
                    return
                if response.status not in (301, 302, 303, 307, 308):
                    raise OSError(f"status {response.status}")
                url = urljoin(url, response.getheader("Location", ""))
    raise OSError(f"more than {MAX_REDIRECTS} redirects")
