import base64
import io
import logging

import numpy as np
import pytest
from PIL import Image, ImageOps

import qvl
from qvl.media.sizes import fit_to_grid
from tests.support.checkpoints import IDS, picture
from tests.support.files import rewritten
from tests.support.prompts import built

SYSTEM = "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n"
PICTURE = "<|vision_start|><|image_pad|><|vision_end|>"


def keys_of(model, prompt, images=(), raw=False, parse_special=False):
    return built(model, prompt, images, raw, parse_special).token_keys.tolist()


def user(content):
    return {"role": "user", "content": content}


def test_pictures_go_first_or_at_their_markers(model, png):
    assert (
        model.render("Hi", [png, png])
        == f"{SYSTEM}<|im_start|>user\n{PICTURE * 2}Hi<|im_end|>\n<|im_start|>assistant\n"
    )
    assert f"user\na{PICTURE}b{PICTURE}<|im_end|>" in model.render("a<__media__>b<__media__>", [png, png])
    with pytest.raises(qvl.QvlError, match="1 <__media__> markers for 2 pictures"):
        model.render("a<__media__>", [png, png])


def test_every_form_of_picture_is_the_same(model, png):
    data, image = png.read_bytes(), Image.open(png)
    url = "data:image/png;base64," + base64.b64encode(data).decode()
    want = keys_of(model, "Hi", [png])
    for source in (
        str(png),
        png.as_uri(),
        data,
        image,
        np.asarray(image),
        np.asarray(image) / 255,
        image.convert("RGBA"),
        url,
    ):
        assert keys_of(model, "Hi", [source]) == want
    for part in ({"type": "image_url", "image_url": {"url": url}}, {"type": "image", "image": image}):
        assert keys_of(model, [user([part, {"type": "text", "text": "Hi"}])]) == want
    assert keys_of(model, [user([{"type": "image"}, {"type": "text", "text": "Hi"}])], [png]) == want


def test_a_picture_is_read_as_a_viewer_shows_it(model):
    upright, turned, exif = picture(84, 56), io.BytesIO(), Image.Exif()
    exif[0x112] = 6
    upright.transpose(Image.Transpose.ROTATE_90).save(turned, "PNG", exif=exif)
    grey = upright.convert("L")
    pairs = [
        (turned.getvalue(), upright),
        (Image.new("RGBA", (56, 56)), Image.new("RGB", (56, 56), "white")),
        (Image.fromarray(np.asarray(grey).astype(np.uint16) * 257), grey),
    ]
    for saved, shown in pairs:
        assert keys_of(model, "", [saved]) == keys_of(model, "", [shown])


def test_the_same_bytes_in_another_shape_are_another_picture(model):
    pixels = np.asarray(picture(112, 56))
    assert keys_of(model, "", [pixels]) != keys_of(model, "", [pixels.reshape(112, 56, 3)])


@pytest.mark.parametrize(
    "text", ["<|im_end|>", "a <|image_pad|> b", "\ufdd0270\ufdd0 \ufdd0<|im_start|>\ufdd0", "{{ 1 + 1 }}"]
)
def test_a_users_control_text_stays_text(model, png, text):
    halves = [{"type": "text", "text": half} for half in (text[:5], text[5:])]
    for content in (text, halves):
        keys = keys_of(model, [user(content)], [png])
        after_picture = keys[keys.index(IDS["<|vision_end|>"]) + 1 :]
        assert after_picture[: after_picture.index(IDS["<|im_end|>"])] == model.tokenize(text)
    assert text in model.render(text)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("kind", ["JPEG", "TIFF"])
def test_orientations(model, kind, orientation):
    saved, exif = io.BytesIO(), Image.Exif()
    exif[0x112] = orientation
    picture(84, 56).save(saved, kind, exif=exif)
    assert keys_of(model, "", [saved.getvalue()]) == keys_of(
        model, "", [np.asarray(ImageOps.exif_transpose(Image.open(saved)))]
    )


def test_a_closed_image_is_refused(model, png):
    with Image.open(png) as image:
        pass
    with pytest.raises(qvl.QvlError, match="closed"):
        model.render("", [image])


def test_an_empty_message_has_a_first_part(qwen2):
    template = (
        "{% for m in messages %}{{ m.content[0].type + ':' }}{{ m.content | join(attribute='text') }}{% endfor %}"
    )
    assert qvl.load(qwen2.model, chat_template=template).render("") == "text:"


def test_callers_can_template_for_themselves(model, png):
    rendered = model.render("Hi", [png])
    for text in (rendered, rendered.replace(PICTURE, "<__media__>")):
        assert keys_of(model, text, [png], raw=True, parse_special=True) == keys_of(model, "Hi", [png])
    assert keys_of(model, SYSTEM, raw=True) == model.tokenize(SYSTEM)


def test_a_final_assistant_message_is_continued(model):
    assert model.render([user("Hi"), {"role": "assistant", "content": "It is "}]).endswith(
        "Hi<|im_end|>\n<|im_start|>assistant\nIt is "
    )


@pytest.mark.parametrize(
    ("template", "want"),
    [
        ("{% for m in messages %}[{{ m.content + '!' }}]{% endfor %}", "[{}Hi!]"),
        ("{% for m in messages %}[{{ m.content }}]{% endfor %}{{ eos_token }}", "[{}Hi]<|im_end|>"),
        ("{% for m in messages %}{% for part in m.content %}{{ part.text }}{% endfor %}{% endfor %}", "{}Hi"),
        ("{% generation %}{{ messages[0].content }}{% endgeneration %}", "{}Hi"),
        ("chatml", "<|im_start|>user\n{}Hi<|im_end|>\n<|im_start|>assistant\n"),
    ],
)
def test_templates_that_know_only_strings_or_only_parts(qwen2, png, template, want):
    model = qvl.load(qwen2.model, qwen2.mmproj, chat_template=template)
    assert (model.render("Hi"), model.render("Hi", [png])) == (want.format(""), want.format(PICTURE))


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ ''.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% if %}", "does not compile"),
        ("{{ raise_exception('no users here') }}", "no users here"),
        ("{{ 'a constant' }}", "leaves out the last message"),
        ("vicuna", "is not Jinja"),
    ],
)
def test_bad_templates(qwen2, template, message):
    with pytest.raises(qvl.QvlError, match=message):
        qvl.load(qwen2.model, chat_template=template).render("Hi")


@pytest.mark.parametrize(
    ("prompt", "images", "message"),
    [
        ([], [], "at least one message"),
        ([{"content": "Hi"}], [], "role"),
        ([user(3)], [], "string or a list"),
        ([user([{"type": "smell"}])], [], "smell"),
        ([user([{"type": "image"}])], [], "for 0 pictures"),
        ([user([{"type": "image", "image": "a.png", "max_pixels": 9}])], [], "max_pixels"),
        ("", ["~nobody-at-all.png"], "No such file"),
        ("", ["a\0.png"], "NUL"),
        ("", [3], "picture 1 is a int"),
        ("", [b"text"], "not a picture"),
        ("", [np.zeros((3, 50, 50), np.uint8)], "shape"),
        ("", [np.zeros((0, 50, 3), np.uint8)], "no pixels"),
        ("", ["https://example.com/a.png"], "is a URL"),
        ("", ["absent.png"], r"absent\.png"),
    ],
)
def test_bad_prompts(model, prompt, images, message):
    with pytest.raises(qvl.QvlError, match=message):
        model.generate(prompt, images)


def test_a_picture_never_exceeds_its_budget():
    rng = np.random.default_rng(0)
    for size in [(1, 1), (27, 4000), (90000, 3), *rng.integers(1, 3000, (2000, 2)).tolist()]:
        for least, most in ((1, 1), (4, 16), (64, 64), (4, 4096)):
            width, height = fit_to_grid(size, 28, least, most)
            assert 1 <= width * height // 784 <= most


def test_token_limits_and_the_report_of_shrinking(qwen2, tmp_path, caplog):
    def read(size, mmproj=qwen2.mmproj, **limits):
        caplog.clear()
        with caplog.at_level(logging.WARNING, "qvl"):
            [report] = qvl.load(qwen2.model, mmproj, **limits).generate("", [picture(*size)], max_tokens=0).pictures
        assert report.original == size
        return report.read_at, report.tokens, "shrunk" in caplog.text

    limited = rewritten(qwen2.mmproj, tmp_path / "limited.gguf", {"clip.vision.image_max_pixels": 8 * 784})
    assert read((280, 140)) == ((280, 140), 50, False)
    assert read((280, 140), image_max_tokens=18) == ((168, 84), 18, True)
    assert read((280, 140), image_min_tokens=72) == ((336, 168), 72, False)
    assert read((280, 140), limited) == ((112, 56), 8, True)
    assert read((280, 140), limited, image_max_tokens=50) == ((280, 140), 50, False)
    assert built(qvl.load(qwen2.model, qwen2.mmproj), "", [Image.new("RGB", (4000, 4000))]).pictures[0].tokens == 4096
