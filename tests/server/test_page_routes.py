"""What the chat page asks of the server. The page itself is tested in browsers, in the peers tier."""

import base64
import io
import time

import numpy as np
import pytest
from PIL import Image

import qvl
from qvl.engine.steps import Progress
from qvl.server import exchange
from qvl.server.page.markdown import html_of
from tests.support.checkpoints import picture
from tests.support.serving import server_in_thread, until
from tools.client import CHAT, data_url, user

LITERAL = ["2*3*4 = 24", "2**3**4", "(a)*(b)*(c)", r"$\mathbf{x}_{i} + y_{j}$", "$a^*b^*$", "$2 *a* b$", "__init__.py"]
LITERAL += ["Card ****1234****", "handlers[i](x)", "[a](javascript:b)", "[a](data:image/png;base64,AA)"]


@pytest.mark.parametrize(
    ("text", "kept"),
    [
        ("<script>a</script>", "&lt;script&gt;"),
        (r"\(a\) in C:\_new", r"\(a\) in C:\_new"),
        ("[1]: page", "[1]: page"),
        ("one\ntwo", "one<br>"),
        ("1. a\n7. b", '<li value="7">b'),
        *((each, f">\n{each} </li>") for each in ("20264817.", "004817.", "12.", "-")),
        *((f"- a\n{each}", f">{each}</li>") for each in ("- $5.00", "+ 12 kg", "- EUR 3", "2026. A year")),
        ("1. a\n\n007. b", "<p>\n007. b</p>"),
        ("a\n> 5\n>= 6\n\n> b", "a<br>\n&gt; 5<br>\n&gt;= 6</p>\n<blockquote>"),
        ("- a", '<ul class="minus">\n<li>a</li>'),
        ("- **US$5**", ">- <strong>US$5"),
        *((each, f"<p>{each}</p>") for each in ("# 4817", "# 2026/17", "#")),
        ("# 10-K\n## 2026", "<h1>10-K</h1>\n<h2>2026</h2>"),
        ("> 1. a", "<blockquote>"),
        ("|a|\n|-|\n|1|2|", "|1|2|"),
        ("|a|b|\n|-|-:|\n|1\\|1|2||", '<td class="right">2'),
        ("|a|\n|-|\n|1|2|\n\n**b**", "<strong>b</strong>"),
        ("|a|\n|-|\n|1<br>2<BR/>`<br>`<br x>|", "1<br>\n2<br>\n<code>&lt;br&gt;</code>&lt;br x&gt;"),
        ("Write <br> there", "Write &lt;br&gt; there"),
        ('```json {"total": 42}\n```', "42}"),
        ("$$\na\n=\n- b\n$$", "a\n=\n- b"),
        ("**$5** and **$6**, 中**文**字", "<strong>$5</strong> and <strong>$6</strong>, 中<strong>文</strong>字"),
        *((each, each) for each in LITERAL),
    ],
)
def test_markdown_hides_no_part_of_an_answer(text, kept):
    assert kept in html_of(text)


def test_a_preview_is_upright(model):
    stored, exif = picture(1500, 300), Image.Exif()
    exif[0x0112] = 6  # to be turned clockwise
    stored.save(file := io.BytesIO(), "PNG", exif=exif)
    body = {"name": "a.png", "url": "data:;base64," + base64.b64encode(file.getvalue()).decode()}
    with server_in_thread(model) as server:
        about = server.ask("/page/file", body)[1]
    preview = Image.open(io.BytesIO(base64.b64decode(about["preview"].partition(",")[2])))
    want = stored.transpose(Image.Transpose.ROTATE_270).resize((205, 1024))
    assert about["size"] == [300, 1500] and np.abs(np.asarray(preview, float) - np.asarray(want)).mean() < 10


def test_an_error_has_the_file_s_own_name(model):
    fake = {"type": "file", "file": {"filename": "fake.png", "file_data": "dGV4dA=="}}
    with server_in_thread(model) as server:
        message = server.ask(CHAT, {"messages": [user(picture(28, 28), fake)]})[1]["error"]["message"]
    assert message.startswith("fake.png ")


def test_without_the_page_its_routes_are_gone_too(model):
    with server_in_thread(model, serves_page=False) as server:
        assert [server.ask(route)[0] for route in ("/", "/chat.js", "/page/about")] == [405, 404, 404]


@pytest.mark.parametrize("route", [CHAT, "/completion"])
def test_progress_grows_while_a_prompt_is_read(model, monkeypatch, route):
    counting = Progress.counting

    def slowly(*arguments):
        for step in counting(*arguments):
            time.sleep(0.1)
            yield step

    monkeypatch.setattr(Progress, "counting", slowly)
    monkeypatch.setattr(exchange, "FIRST_TOKEN_SECONDS", 0.01)
    monkeypatch.setattr(exchange, "PROGRESS_SECONDS", 0.01)
    seen = picture(140, 84)
    raw = {"prompt": {"prompt_string": "Hi", "multimodal_data": [data_url(seen).partition(",")[2]]}}
    body = ({"messages": [user(seen, "Hi")]} if route == CHAT else raw) | {"max_tokens": 1, "return_progress": True}
    with server_in_thread(model) as server:
        *chunks, last = server.chunks(body, route)
    reports = [each["prompt_progress"] for each in chunks if "prompt_progress" in each]
    read = [each["processed"] for each in reports]
    total = last["timings"]["prompt_n"]
    assert read == sorted(read) and {each["total"] for each in reports} == {total}
    assert any(0 < each < total for each in read) and read[-1] <= total


def test_markdown_is_rendered_while_the_queue_is_full(qwen2):
    model = qvl.load(qwen2.model, parallel=1, ctx_size=10**6)
    endless = {"messages": [user("Hi")], "ignore_eos": True}
    with server_in_thread(model, max_queue=0, max_tokens=10**6) as server, server.open(CHAT, endless):
        until(lambda: model._engine.stats().running)
        assert server.ask(CHAT, endless)[0] == 429
        assert server.ask("/page/markdown", {"text": "*a*"}) == (200, {"html": "<p><em>a</em></p>\n"})
