"""A server in this process, so that a test can reach into its engine."""

import contextlib
import re
import socket
import subprocess
import threading
import time

import openai

from qvl.server.app import create_app
from qvl.server.listening import listen, server_for
from qvl.server.policy import Policy
from tests.support.files import ROOT
from tools.client import Client


@contextlib.contextmanager
def server_in_thread(model, **policy):
    server = server_for(create_app(model._engine, "tiny", model._engine.defaults, Policy(**policy)))
    with listen("127.0.0.1", 0) as listener:
        client = Client(listener.getsockname()[1])
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield client
        finally:
            server.should_exit = server.force_exit = True
            thread.join()


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextlib.contextmanager
def llama_server(*flags):
    client = Client(free_port())

    def is_ready():
        assert process.poll() is None, "llama-server has ended"
        with contextlib.suppress(ConnectionError):
            return client.ask("/health")[0] == 200

    with subprocess.Popen(["llama-server", "--port", str(client.port), "-t", "1", *map(str, flags)]) as process:
        try:
            until(is_ready)
            yield client
        finally:
            process.kill()


def openai_client(client, key="unused"):
    return openai.OpenAI(base_url=f"{client.url}/v1", api_key=key, max_retries=0)


def recipe(heading, language, server):
    """The manual's first block of code for a client, with this server's address."""
    manual = (ROOT / "docs/clients.md").read_text("utf-8")
    block = re.search(rf"(?s)## {heading}\n.*?```{language}\n(.*?)```", manual)[1]
    return block.replace("http://127.0.0.1:8080", server.url)


def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def script(monkeypatch, model, text):
    """The model wants to say this, and then to end. A constraint can still forbid it."""
    from qvl.outputs.generation import Generation
    from qvl.text.markup import encode_markup

    tokenizer = model._engine.tokenizer
    tokens = [*encode_markup(text, tokenizer), tokenizer.eos]
    extend = Generation.extend

    def scripted(answer, logits):
        logits = logits.copy()
        logits[tokens[min(len(answer.tokens), len(tokens) - 1)]] += 100
        return extend(answer, logits)

    monkeypatch.setattr(Generation, "extend", scripted)
