"""Boxes and points. The model is scripted: these check the reading of each family's forms, and the scale."""

import base64
import json

import numpy as np
import pytest
from PIL import Image

import qvl
from qvl.outputs.grounding import Canvas, marks_in
from qvl.outputs.result import Box, Point
from tests.support.checkpoints import picture
from tests.support.media import pdf_of
from tests.support.serving import script, server_in_thread

ANSWER = '```json\n[{"bbox_2d": [28, 14, 84, 42], "label": "total"}, {"point_2d": [56, 28], "label": "dot"}]\n```'


def marks(text):
    boxes, points = marks_in(text, [Canvas(0, (2000, 500), (1000, 1000))])
    return [(each.label, each.box) for each in boxes] + [(each.label, each.point) for each in points]


@pytest.mark.parametrize(
    ("text", "want"),
    [
        ('Here: {"label": "a {b}", "bbox_2d": [100, 200, 300.5, 400]}.', [("a {b}", (200, 100, 601, 200))]),
        ('{"all": [{"bbox": [300, 400, 100, 200]}]}', [("", (200, 100, 600, 200))]),
        ('[{"bbox_2d": [-5, 0, 1200, 1000], "text_content": "x"}, {"bbox_2d": [1, 2, 3', [("x", (0, 0, 2000, 500))]),
        ('{"point_2d": [[10, 20], [30, 40]], "label": "p"}', [("p", (20, 10)), ("p", (60, 20))]),
        (
            "<|object_ref_start|>cat<|object_ref_end|><|box_start|>(10,20),(30,40)<|box_end|>",
            [("cat", (20, 10, 60, 20))],
        ),
        (
            "<ref>dog</ref><box>[[10, 20, 30, 40], [0, 0, 2, 2]]</box>",
            [("dog", (20, 10, 60, 20)), ("dog", (0, 0, 4, 1))],
        ),
        ('<points x1="10" y1="20" x2="30.0" y2="40" alt="2 eyes">eye</points>', [("eye", (20, 10)), ("eye", (60, 20))]),
        ('<div class="a" data-bbox="10 20 30 40">', [("div", (20, 10, 60, 20))]),
        ('[1, 2, 3, 4] {"bbox_2d": [1, 2, 3]} {"bbox_2d": [1, 2, "3", 4]} {"point": [NaN, 1e999]} {"point": 3}', []),
        ('[{"bbox": [0.1, 0.2, 0.5, 0.6]}, {"bbox": [1500, 100, 1900, 400]}]', []),
        ('{"bbox_2d": ' + '[{"a": ' * 2000, []),
    ],
    ids=range(11),
)
def test_forms(text, want):
    assert marks(text) == want


@pytest.fixture
def photo(tmp_path):
    """Upright it is 560x280, which Qwen2.5-VL reads at 112x56 within 8 tokens. It is stored on its side."""
    exif = Image.Exif()
    exif[0x0112] = 6
    picture(560, 280).transpose(Image.Transpose.ROTATE_90).save(path := tmp_path / "photo.png", exif=exif)
    return path


@pytest.mark.parametrize(
    ("kind", "box", "point"),
    [
        *((kind, (140, 70, 420, 210), (280, 140)) for kind in ("qwen25", "omni")),
        *((kind, (16, 4, 47, 12), (31, 8)) for kind in ("qwen2", "qwen3_vl", "qwen3_5", "internvl")),
    ],
)
def test_each_familys_scale(request, generated, monkeypatch, photo, kind, box, point):
    files = request.getfixturevalue(kind) if kind in ("qwen25", "omni", "qwen2") else generated(kind)
    script(monkeypatch, model := qvl.load(files.model, files.mmproj, image_max_tokens=9), ANSWER)
    result = model.generate("?", photo)
    assert (result.text, result.boxes, result.points) == (ANSWER, [Box("total", box, 0)], [Point("dot", point, 0)])


def test_qwen2_vls_hidden_tokens(model, monkeypatch, photo):
    script(monkeypatch, model, "<|object_ref_start|>a<|object_ref_end|><|box_start|>(0,500),(250,1000)<|box_end|>")
    assert model.generate("?", photo).boxes == [Box("a", (0, 140, 140, 280), 0)]


def test_a_box_that_a_prefill_begins(model, monkeypatch, photo):
    script(monkeypatch, model, "0, 500, 250, 1000]}")
    messages = [{"role": "user", "content": "?"}, {"role": "assistant", "content": '{"bbox_2d": ['}]
    assert model.generate(messages, photo).boxes == [Box("", (0, 140, 140, 280), 0)]


def test_which_picture_is_meant(model, monkeypatch, caplog):
    script(monkeypatch, model, '{"point_2d": [500, 500]}')
    small, large = ({"type": "image", "image": picture(side, side)} for side in (56, 112))
    turns = [
        {"role": "user", "content": [small]},
        {"role": "assistant", "content": "."},
        {"role": "user", "content": [large]},
    ]
    assert model.generate(turns).points == [Point("", (56, 56), 1)]
    assert model.generate("?", [small, small]).points == [Point("", (28, 28), None)]
    assert model.generate("?", [small, large]).points == [] and "which picture" in caplog.text


def assert_drawn(drawing, original):
    changed = (np.asarray(drawing) != np.asarray(original)).any(axis=2)
    assert changed[70:211, [140, 420]].all() and changed[[70, 210], 140:421].all() and changed[140, 280]
    assert not changed[212:].any() and not changed[:, :139].any() and not changed[150:208, 143:418].any()


def test_the_command_the_batch_and_the_server(qwen25, command, monkeypatch, photo, tmp_path):
    script(monkeypatch, model := qvl.load(qwen25.model, qwen25.mmproj, image_max_tokens=9), ANSWER)
    flags, stored = [*qwen25.flags, "--image-max-tokens", 9, "-p", "?"], photo.read_bytes()
    done = command(*flags, "--image", photo, "--boxes", "--draw", tmp_path / "drawn.png")
    assert json.loads(done.out) == [
        {"label": "total", "box": [140, 70, 420, 210]},
        {"label": "dot", "point": [280, 140]},
    ]
    assert_drawn(Image.open(tmp_path / "drawn.png"), picture(560, 280))
    assert not Image.open(tmp_path / "drawn.png").getexif()
    assert "would be lost" in command(*flags, "--image", photo, "--draw", photo).err and photo.read_bytes() == stored

    (document := tmp_path / "a.pdf").write_bytes(pdf_of([picture(56, 56), picture(560, 280, 1)]))
    assert_drawn(model.generate("?", document, pages=2).draw(document), picture(560, 280, 1))
    assert (
        command("batch", document, "--pages", 2, "-o", tmp_path / "r.jsonl", "--draw", tmp_path / "d", *flags).status
        == 0
    )
    assert_drawn(Image.open(next((tmp_path / "d").glob("*-2.png"))), picture(560, 280, 1))

    part = {"type": "image_url", "image_url": "data:image/png;base64," + base64.b64encode(stored).decode()}
    with server_in_thread(model) as client:
        _, answer = client.ask("/v1/chat/completions", {"messages": [{"role": "user", "content": [part]}]})
    assert answer["choices"][0]["boxes"] == [{"label": "total", "box": [140, 70, 420, 210], "picture": 0}]
