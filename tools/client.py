"""Starts `qvl serve` and talks to it over plain HTTP, for tests and benchmarks."""

import base64
import contextlib
import http.client
import io
import json
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

from PIL import Image

CHAT = "/v1/chat/completions"


def data_url(picture: Image.Image) -> str:
    picture.save(file := io.BytesIO(), "PNG")
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()


def user(*parts: str | Image.Image | dict[str, Any]) -> dict[str, Any]:
    """Return a user message in OpenAI's format, made of texts, pictures and ready-made parts."""

    def part(given: Any) -> dict[str, Any]:
        if isinstance(given, Image.Image):
            return {"type": "image_url", "image_url": {"url": data_url(given)}}
        return {"type": "text", "text": given} if isinstance(given, str) else given

    return {"role": "user", "content": [*map(part, parts)]}


class Client:
    """A minimal HTTP client for a server on this machine. A request with a body is a POST, and any other a GET."""

    def __init__(self, port: int) -> None:
        self.port = port
        self.url = f"http://127.0.0.1:{port}"

    @contextlib.contextmanager
    def open(self, route: str, body: Any = None, **headers: str) -> Iterator[http.client.HTTPConnection]:
        """Send a request and yield its connection. Leaving the block disconnects."""
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=900)) as connection:
            data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
            connection.request("GET" if body is None else "POST", route, data, headers)
            yield connection

    def ask(self, route: str, body: Any = None, **headers: str) -> tuple[int, Any]:
        """Send a request, and return the status and the body, parsed if it is JSON."""
        with self.open(route, body, **headers) as connection:
            response = connection.getresponse()
            text = response.read().decode()
            return response.status, json.loads(text) if "json" in response.getheader("content-type", "") else text

    def chunks(self, body: dict[str, Any], route: str = CHAT) -> Iterator[dict[str, Any]]:
        """Yield a streamed answer's chunks. OpenAI's must end with [DONE]. Closing the iterator disconnects."""
        with self.open(route, body | {"stream": True}) as connection, connection.getresponse() as response:
            if response.status != 200:
                raise RuntimeError(f"status {response.status}: {response.read().decode()}")
            line = b""
            for line in filter(lambda line: line.startswith(b"data: "), response):
                if line.strip() == b"data: [DONE]":
                    return
                yield json.loads(line[6:])
            if route.startswith("/v1/"):
                raise RuntimeError(f"the stream ended with {line!r}")

    def metrics(self) -> dict[str, float]:
        """Return the server's Prometheus metrics, by name and labels."""
        rows = [line.rpartition(" ") for line in self.ask("/metrics")[1].splitlines() if not line.startswith("#")]
        return {name: float(value) for name, _, value in rows}


@contextlib.contextmanager
def serving(*flags: object, **popen: Any) -> Iterator[tuple[Client, subprocess.Popen[str]]]:
    """Run `qvl serve` on a free port for the length of the block, and yield a client and the process."""
    command = [sys.executable, "-m", "qvl", "serve", "--port", "0", "--log-disable", *map(str, flags)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **popen) as process:
        try:
            yield Client(int(process.stdout.readline().rpartition(":")[2])), process
        finally:
            process.kill()
