"""What a server refuses, and that trouble stays with the request that has it."""

import contextlib
import http.server
import io
import json
import socket
import threading
import time

import openai
import pytest
from PIL import Image

import qvl
from qvl.engine.runner import ModelRunner
from qvl.engine.scheduler import Scheduler
from qvl.server import exchange, fetching, listening
from qvl_kernels import program
from tests.support.checkpoints import TEMPLATE, picture
from tests.support.files import rewritten
from tests.support.serving import openai_client, server_in_thread, until
from tools.client import CHAT, data_url, user

HI = {"messages": [user("Hi")], "max_tokens": 1}
ENDLESS = HI | {"max_tokens": 10**6, "ignore_eos": True}


def at(url):
    return HI | {"messages": [user({"type": "image_url", "image_url": {"url": url}})]}


def refusal(server, body, route=CHAT, **headers):
    status, answer = server.ask(route, body, **headers)
    assert answer["error"].keys() == {"message", "type", "param", "code"}
    return status, answer["error"]["message"]


def answers(server):
    metrics = server.metrics()
    return metrics["qvl_running_answers"], metrics["qvl_waiting_answers"]


@pytest.fixture(scope="module")
def limited(qwen2):
    model = qvl.load(qwen2.model, qwen2.mmproj, ctx_size=300)
    with server_in_thread(model, max_body=1, max_pixels=10_000, max_images=2, max_tokens=7) as server:
        yield server


@pytest.mark.parametrize(
    ("body", "status", "fact"),
    [
        (b"", 400, "not JSON"),
        (b"\xff\xfe\xfd", 400, "not JSON"),
        (b"[]", 400, "JSON object"),
        (b'{"temperature": NaN}', 400, "NaN"),
        (b"[" * 100_000, 400, "nested"),
        (b"[" + b"0," * 510_000 + b"0]", 413, "commas"),
        (b" " * (2 << 20), 413, "--max-body"),
        ({}, 400, "messages"),
        (HI | {"messages": [{"role": "robot"}]}, 400, "messages.0.role"),
        (HI | {"messages": [{"role": "user", "content": 5}]}, 400, "messages.0.content"),
        (HI | {"messages": [user({"type": "image", "path": "x.png"})]}, 400, "image_url"),
        (HI | {"messages": [user({"type": "image_url"})]}, 400, "url"),
        (HI | {"messages": [user({"type": "text", "content": "Hi"})]}, 400, "text"),
        (HI | {"messages": [user("\ud800")]}, 400, "Unicode"),
        (HI | {"messages": [user("a b " * 200)]}, 400, "context of 300"),
        (HI | {"messages": [user("a" * 200_000)]}, 400, "characters"),
        (HI | {"messages": [user(picture(101, 100))]}, 400, "--max-pixels"),
        (HI | {"messages": [user(*[picture(9, 9)] * 3)]}, 400, "--max-images"),
        (at("data:image/png;base64,AAAA"), 400, "picture 1 is not a picture"),
        (at(data_url(picture(50, 50))[:-400]), 400, "picture 1"),
        (at("docs/images/invoice.png"), 400, "not a URL"),
        (at("file:///x.png"), 400, "--media-path"),
        (HI | {"temperature": "hot"}, 400, "temperature"),
        (HI | {"top_p": 10**400}, 400, "top_p"),
        (HI | {"logit_bias": {"²": 1}}, 400, "logit_bias"),
        (HI | {"logit_bias": {"1" * 5000: 1}}, 400, "logit_bias"),
        (HI | {"n": 17}, 400, "n:"),
        (HI | {"top_logprobs": 21}, 400, "top_logprobs"),
        (HI | {"stop": [1]}, 400, "stop"),
        (HI | {"response_format": {"type": "json_schema"}}, 400, "schema"),
        (HI | {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": 1}}}}, 400, "compile"),
        (HI | {"tool_choice": {"type": "function", "function": {}}}, 400, "tool_choice.function.name"),
        (HI | {"grammar": "root ::= x"}, 400, "compile"),
        (HI | {"guided_regex": "("}, 400, "compile"),
        (HI | {"tool_choice": "required"}, 400, "tool_choice"),
        (HI | {"tools": [{"function": {"name": "f"}}] * 2}, 400, "same name"),
    ],
    ids=lambda value: ascii(value)[-40:],
)
@pytest.mark.parametrize("stream", [False, True])
def test_bad_input(limited, body, status, fact, stream):
    got, message = refusal(limited, body if isinstance(body, bytes) else body | {"stream": stream})
    assert got == status and fact in message, message


def test_other_refusals_and_the_limit_on_answers(limited):
    for prompt in ([], [[]], "", [10**6], ["a"] * 17, [1, "a"]):
        assert refusal(limited, {"prompt": prompt}, "/v1/completions")[0] == 400
    assert refusal(limited, {}, "/v1/moderations")[0] == 404 and refusal(limited, None)[0] == 405
    assert limited.ask(CHAT, ENDLESS)[1]["usage"]["completion_tokens"] == 7
    with limited.open("/health") as connection:
        connection.getresponse().read()
        connection.request("POST", CHAT, iter([b" " * (1 << 19)] * 3))  # with no length to go by
        assert connection.getresponse().status == 413
    with openai_client(limited) as client, pytest.raises(openai.BadRequestError) as raised:
        client.chat.completions.create(model="", messages=[user("a b " * 200)], stream=True)
    assert raised.value.code == "context_length_exceeded"


def test_host_origin_and_key(model):
    key = {"Authorization": "Bearer secret"}
    with server_in_thread(model, api_keys=["secret"], hosts=["qvl.example"], origins=["https://app.example"]) as server:
        for host in ("localhost:1", "[::1]:1", "10.0.0.7", "QVL.example", "host.docker.internal:8080"):
            assert server.ask("/v1/models", Host=host, Origin=f"http://{host}", **key)[0] == 200
        for host in ("other.example", "localhost.other.example", "127.0.0.1.other.example:80", ""):
            assert refusal(server, None, "/", Host=host, **key)[0] == 403
        for origin in ("https://other.example", "null", "http://127.0.0.1:1"):
            assert refusal(server, HI, Origin=origin, **key)[0] == 403
        with server.open(CHAT, HI, Origin="https://app.example", **key) as connection:
            assert connection.getresponse().getheader("access-control-allow-origin") == "https://app.example"
        for wrong in ({}, {"Authorization": "Bearer secre"}, {"Authorization": "Bearer é"}):
            assert refusal(server, HI, **wrong)[0] == refusal(server, None, "/metrics", **wrong)[0] == 401
        assert server.ask("/health")[0] == server.ask("/")[0] == 200
        with openai_client(server, "wrong") as client, pytest.raises(openai.AuthenticationError):
            client.models.list()


@contextlib.contextmanager
def picture_host():
    """Yields its host and port, and the paths that it was asked for."""
    asked = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            with contextlib.suppress(OSError):
                while self.path == "/slow":  # a line that never ends
                    self.wfile.write(b"HTTP/1.1 200 OK ")
                    time.sleep(0.02)
            if self.path == "/slow":
                return asked.append("cut")
            Image.new("RGB", (30, 30)).save(file := io.BytesIO(), "PNG")
            self.send_response(302 if "?" in self.path else 404 if self.path == "/absent" else 200)
            self.send_header("Location", self.path.partition("?")[2])
            self.end_headers()
            with contextlib.suppress(OSError):
                self.wfile.write(file.getvalue() * (30_000 if self.path == "/huge" else 1))

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as host:
        threading.Thread(target=host.serve_forever, args=(0.01,)).start()
        try:
            yield f"127.0.0.1:{host.server_port}", asked
        finally:
            host.shutdown()


def test_fetching_is_off_and_then_limited_to_named_hosts(model, limited, monkeypatch):
    with picture_host() as (named, asked), picture_host() as (other, asked_of_other):
        assert "--allow-fetch" in refusal(limited, at(f"http://{other}/a"))[1]
        with server_in_thread(model, fetch_hosts=[named], max_body=1) as server:
            assert server.ask(CHAT, at(f"http://{named}/a"))[0] == server.ask(CHAT, at(f"http://{named}/?/b"))[0] == 200
            for url in (f"http://{other}/a", f"http://{named}@{other}/a", f"http://{named}/?http://{other}/a"):
                assert "--allow-fetch" in refusal(server, at(url))[1]
            assert "404" in refusal(server, at(f"http://{named}/absent"))[1]
            assert refusal(server, at(f"http://{named}/huge"))[0] == 413
            assert server.ask(CHAT, at(f"http://{named}/é b"))[0] == 200 and asked[-1] == "/%C3%A9%20b"
            monkeypatch.setattr(fetching, "FETCH_SECONDS", 10**4)
            with server.open(CHAT, at(f"http://{named}/slow")):
                until(lambda: asked[-1] == "/slow")
            until(lambda: asked[-1] == "cut")
            monkeypatch.setattr(fetching, "FETCH_SECONDS", 0.3)
            assert refusal(server, at(f"http://{named}/slow"))[0] == 400
    assert not asked_of_other


def test_local_files_are_limited_to_the_named_folder(model, png):
    (folder := png.with_name("x")).mkdir()
    (folder / "a b.png").write_bytes(png.read_bytes())
    with contextlib.suppress(OSError):
        (folder / "link.png").symlink_to(png)
    with server_in_thread(model, media_path=folder.resolve()) as server:
        assert (
            server.ask(CHAT, at((folder / "a b.png").as_uri()))[0] == server.ask(CHAT, at("file://a%20b.png"))[0] == 200
        )
        urls = png.as_uri(), "file://../x.png", "file://%2e%2e/x.png", "file://link.png", "file://absent", "file://%00"
        assert len({refusal(server, at(url)) for url in urls}) == 1


def test_a_full_queue_and_leaving_at_any_stage(qwen2, monkeypatch):
    monkeypatch.setattr(program, "STEP_COST", 1e8)
    model = qvl.load(qwen2.model, qwen2.mmproj, precision="exact", parallel=2, ctx_size=10**6, image_max_tokens=30_000)
    page = HI | {"messages": [user(picture(50, 50))], "image_min_tokens": 20_000}  # it would take many minutes
    with server_in_thread(model, max_queue=1, max_tokens=10**6) as server, server.open(CHAT, ENDLESS):
        until(lambda: answers(server) == (1, 0))
        for body in (
            page,
            page | {"stream": True},
            HI | {"messages": [user("a b " * 20_000)]},
            ENDLESS | {"stream": True},
        ):
            with server.open(CHAT, body):
                until(lambda: answers(server) == (2, 0))
                with server.open(CHAT, HI):
                    until(lambda: answers(server) == (2, 1))
                    assert refusal(server, HI)[0] == 429 and server.ask("/v1/models")[0] == 200
                until(lambda: len(model._engine._scheduler._states) == 2)
            until(lambda: len(model._engine._scheduler._states) == 1)
        assert "lower n" in refusal(server, HI | {"n": 4})[1]
        assert server.ask(CHAT, HI)[0] == 200 and answers(server) == (1, 0)


def test_light_routes_answer_while_kernels_compile_and_the_others_wait(model, monkeypatch):
    compiled, compile = threading.Event(), ModelRunner.compile
    monkeypatch.setattr(ModelRunner, "compile", lambda *given, **named: compiled.wait(120) and compile(*given, **named))
    with server_in_thread(model) as server, server.open(CHAT, HI) as waiting:
        assert server.ask("/health") == (200, {"status": "compiling"})
        assert [server.ask(route)[0] for route in ("/v1/models", "/metrics", "/")] == [200] * 3
        compiled.set()
        assert waiting.getresponse().status == 200 and server.ask("/health") == (200, {"status": "ok"})


def test_a_failure_in_a_stream_is_an_event_and_a_long_wait_has_empty_chunks(model, monkeypatch):
    failing = threading.Event()
    monkeypatch.setattr(exchange, "KEEP_ALIVE_SECONDS", 0.01)
    monkeypatch.setattr(ModelRunner, "decode", lambda *_: failing.wait(120) / 0)
    with server_in_thread(model) as server, server.open(CHAT, ENDLESS | {"stream": True}) as connection:
        response = connection.getresponse()
        assert next(line for line in response if b'"delta": {}' in line)
        failing.set()
        assert "ZeroDivisionError" in json.loads(response.read().rpartition(b"data: ")[2])["error"]["message"]
        with openai_client(server) as client, pytest.raises(openai.APIError, match="ZeroDivisionError"):
            list(client.chat.completions.create(model="", messages=HI["messages"], stream=True))
        assert server.ask("/health")[0] == server.ask(CHAT, HI)[0] == 200


def test_health_fails_when_the_loop_dies(model, monkeypatch):
    monkeypatch.setattr(Scheduler, "_admit", lambda _: 1 / 0)
    with server_in_thread(model) as server:
        assert [refusal(server, HI)[0], refusal(server, None, "/health")[0], refusal(server, HI)[0]] == [503] * 3


def test_a_stalled_upload_loses_its_place(model, monkeypatch):
    monkeypatch.setattr(exchange, "BODY_SECONDS", 0.05)
    with server_in_thread(model) as server, server.open(CHAT, b"{", **{"Content-Length": "100"}) as connection:
        assert connection.getresponse().status == 408


@pytest.mark.parametrize("before", [b"", b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"])
def test_a_client_that_never_finishes_its_headers_is_dropped(model, monkeypatch, before):
    monkeypatch.setattr(listening, "HEADER_SECONDS", 0.3)
    with server_in_thread(model) as server, socket.create_connection(("127.0.0.1", server.port), 60) as connection:
        connection.sendall(before + b"GET /health HTTP/1.1\r\nX-Slow: ")
        with pytest.raises(OSError):
            until(lambda: connection.sendall(b"x"))


@pytest.mark.slow
def test_a_slow_answer_is_not_dropped_for_its_headers(model, monkeypatch):
    monkeypatch.setattr(listening, "HEADER_SECONDS", 1)
    monkeypatch.setattr(ModelRunner, "compile", lambda *_, **__: time.sleep(1.2))
    with server_in_thread(model) as server:
        assert server.ask(CHAT, HI)[0] == 200


def test_errors_hold_no_path(qwen2, tmp_path, monkeypatch):
    template = {"tokenizer.chat_template": "{{ raise_exception('No') if messages[1:] }}" + TEMPLATE}
    path = rewritten(qwen2.model, tmp_path / "strict.gguf", template)
    with server_in_thread(qvl.load(path, qwen2.mmproj, ctx_size=100)) as server:
        messages = [refusal(server, HI | {"messages": each})[1] for each in ([user("a b " * 200)], [user("a")] * 2)]
        monkeypatch.setattr(Scheduler, "_admit", lambda _: (tmp_path / "absent").read_bytes())
        messages += [refusal(server, HI)[1], refusal(server, None, "/health")[1]]
    assert all("strict.gguf" in each for each in messages[:2]) and not any(tmp_path.name in each for each in messages)
