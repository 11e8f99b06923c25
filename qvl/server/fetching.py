"""Fetching from the hosts that were allowed, within a time that a slow host cannot stretch. No proxy is used."""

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


def _connection(url: SplitResult, hosts: Sequence[str], seconds: float) -> http.client.HTTPConnection:
    if kind := _CONNECTIONS.get(url.scheme):
        default = f":{kind.default_port}"
        place = url.netloc.lower().removesuffix(default)  # whole, so that user@host matches nothing
        if place in hosts or place + default in hosts:
            return kind(place, timeout=max(seconds, 0.001))
    raise ApiError(
        f"this server does not fetch pictures from {url.netloc[:100]}; send a data URL, or start it with "
        "--allow-fetch HOST"
    )


@contextlib.contextmanager
def _watching(link: socket.socket, deadline: float, wanted: Callable[[], bool]) -> Iterator[None]:
    """A socket's own timeout starts anew with every byte, so another thread cuts the link."""
    done = threading.Event()
    cut = threading.Event()

    def watch() -> None:
        while not done.wait(0.1):
            if time.monotonic() > deadline or not wanted():
                cut.set()
                with contextlib.suppress(OSError):
                    socket.socket.shutdown(link, socket.SHUT_RDWR)  # not TLS's, which the reader is in the middle of
                return

    threading.Thread(target=watch, name="qvl-fetch", daemon=True).start()
    try:
        yield
    finally:
        done.set()
        if cut.is_set():  # to the reader it may have looked like the end
            raise TimeoutError(f"it took more than {FETCH_SECONDS} seconds")


@contextlib.contextmanager
def fetching(url: str, hosts: Sequence[str], wanted: Callable[[], bool]) -> Iterator[http.client.HTTPResponse]:
    deadline = time.monotonic() + FETCH_SECONDS
    for _ in range(1 + MAX_REDIRECTS):
        parts = urlsplit(url)
        target = quote((parts.path or "/") + f"?{parts.query}" * bool(parts.query), safe="%/?:@!$&'()*+,;=[]")
        with contextlib.closing(_connection(parts, hosts, deadline - time.monotonic())) as connection:
            connection.request("GET", target, headers={"User-Agent": "qvl"})
            with _watching(connection.sock, deadline, wanted), connection.getresponse() as response:
                if response.status == 200:
                    yield response
                    return
                if response.status not in (301, 302, 303, 307, 308):
                    raise OSError(f"status {response.status}")
                url = urljoin(url, response.getheader("Location", ""))
    raise OSError(f"more than {MAX_REDIRECTS} redirects")
