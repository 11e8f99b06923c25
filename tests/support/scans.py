"""Scans whose words stand at known places, and a model that reads them from a script."""

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from qvl.outputs.generation import Generation
from qvl.text.markup import encode_markup

LINES = [
    "The harbour handled more timber than before,",
    "and the northern quay was busiest in spring.",
    "Silt remains the largest expense.",
]
SIZE = (620, 500)
FONT = ImageFont.load_default(24)
CORNERS = [(50, 100 + 36 * row) for row in range(3)]
FIGURE = (310, 300, 496, 450)
# What a reader would write for `scan()`, in Qwen's HTML with boxes in thousandths.
ANSWER = (
    f'<html><body><p data-bbox="70 190 930 410">{" ".join(LINES)}</p>'
    '<div class="image" data-bbox="500 600 800 900"></div></body></html>'
)


def scan(mark=""):
    """Three lines above a blue figure. A `mark` in the corner makes it another page."""
    page = Image.new("RGB", SIZE, "white")
    draw = ImageDraw.Draw(page)
    for corner, line in zip([*CORNERS, (50, 400)], [*LINES, mark], strict=True):
        draw.text(corner, line, "black", FONT)
    draw.rectangle(FIGURE, "blue")
    return page


def box_of(word):
    """Where a word of `LINES` stands on `scan()`."""
    (x, y), line = next(each for each in zip(CORNERS, LINES, strict=True) if word in each[1])
    x += FONT.getlength(line[: line.index(word)])
    return x, y, x + FONT.getlength(word), y + 26


def paper(size=(1240, 1754), note="", contrast=25, seed=0):
    """An old sheet on a scanner: grain, a shadow, a dark edge, dust and punched holes, and any pencilled note."""
    width, height = size
    page = Image.new("L", size, 240)
    draw = ImageDraw.Draw(page)
    draw.text((width // 2, height // 3), note, 240 - contrast, ImageFont.load_default(width // 45))
    for y in (0.36 * height, 0.64 * height):
        draw.circle((0.06 * width, y), width / 70, 25)
    rng = np.random.default_rng(seed)
    pixels = np.asarray(page) + rng.normal(0, 3, (height, width)) - np.linspace(0, 25, width)
    for y, x in rng.integers(0, width - 3, (150, 2)):
        pixels[y : y + rng.integers(1, 3), x : x + rng.integers(1, 3)] = 30
    pixels[:, -width // 50 :] = 20
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).convert("RGB")


def script_pages(monkeypatch, answer):
    """Every model writes `answer`, or `answer(settings)`. Returns the list of requests, which grows."""
    from qvl.engine.engine import Engine

    requests = []
    submit, extend = Engine.submit, Generation.extend

    def recorded(engine, request, *arguments, **keywords):
        generation = request.generation
        text = answer(generation.settings) if callable(answer) else answer
        generation.script = [*encode_markup(text, generation.tokenizer), generation.tokenizer.eos]
        request.hints = [generation.script]  # drafts make the test faster
        requests.append(request)
        return submit(engine, request, *arguments, **keywords)

    def scripted(generation, logits):
        logits = logits.copy()
        logits[generation.script[len(generation.tokens)]] += 1000
        return extend(generation, logits)

    monkeypatch.setattr(Engine, "submit", recorded)
    monkeypatch.setattr(Generation, "extend", scripted)
    return requests
