"""Train the network of `qvl/ocr/orientation.py`, which takes about ten minutes on two cores.

    python -m tools.train_orientation

It draws its own scans: made-up words, from the vocabulary of FacebookAI/xlm-roberta-base, in this machine's fonts.
It needs torch, fontconfig, libfribidi and Debian's fonts-noto-core, fonts-noto-cjk, fonts-dejavu-core,
fonts-liberation, fonts-ebgaramond, fonts-comic-neue, fonts-dancingscript, fonts-dkg-handwriting, fonts-breip and
fonts-kristi. No real page is used, so `python -m bench.orientation` can test on any.
"""

import json
import multiprocessing
import random
import subprocess
import unicodedata
from collections import defaultdict
from functools import cache
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from PIL import Image, ImageDraw, ImageFilter, ImageFont

from qvl.ocr.ink import Ink
from qvl.ocr.orientation import PATCH_PIXELS, STRIDE, WEIGHTS

SCANS = 6000
PATCHES = 60  # from each scan
EPOCHS = 12
BATCH = 256
LAYERS = ((24, 5), (48, 3), (64, 3), (64, 2), (4, 1))  # the channels and the side of each kernel
# By the first word of their letters' Unicode names: a language for fontconfig, and how often the script is drawn.
SCRIPTS = {
    "LATIN": ("en", 12),
    "CYRILLIC": ("ru", 3),
    "GREEK": ("el", 1.5),
    "ARABIC": ("ar", 2),
    "HEBREW": ("he", 1),
    "DEVANAGARI": ("hi", 1),
    "THAI": ("th", 1),
    "CJK": ("zh-cn", 3),
    "HIRAGANA": ("ja", 1),
    "HANGUL": ("ko", 1),
}
NO_TEXT = 0.05  # the share of scans that show only shapes, for which no way is up


@cache
def words_by_script() -> dict[str, tuple[list[str], np.ndarray]]:
    """Return each script's pieces of words, with their cumulative frequencies."""
    path = hf_hub_download("FacebookAI/xlm-roberta-base", "tokenizer.json")
    pieces = defaultdict(list)
    for piece, score in json.loads(Path(path).read_text("utf-8"))["model"]["vocab"]:
        pieces[unicodedata.name(piece[-1], "?").split()[0]].append((piece.replace("\u2581", " "), np.exp(score)))
    return {name: ([p for p, _ in pieces[name]], np.cumsum([f for _, f in pieces[name]])) for name in SCRIPTS}


@cache
def fonts_by_family(language: str) -> list[list[str]]:
    command = ["fc-list", f":lang={language}:scalable=true", "--format", "%{family[0]}\t%{file}\n"]
    families = defaultdict(list)
    for line in sorted(subprocess.check_output(command, text=True).splitlines()):
        family, path = line.split("\t")
        if not any(word in family for word in ("Math", "Symbols", "Initials")) and (
            language != "en" or "CJK" not in family
        ):
            families[" ".join(family.split()[:2])].append(path)
    return [*families.values()]


def draw_text(rng: random.Random, page: Image.Image) -> None:
    [script] = rng.choices([*SCRIPTS], [weight for _, weight in SCRIPTS.values()])
    size = round(13 * 4 ** rng.random())
    font = ImageFont.truetype(rng.choice(rng.choice(fonts_by_family(SCRIPTS[script][0]))), size)
    pieces, frequencies = words_by_script()[script]
    numbers = rng.choice([0, 0.05, 0.05, 0.3, 1]) if script == "LATIN" else 0.03
    case = rng.choice([str, str, str, str.upper, str.title])
    gap = " " * rng.choice([1, 1, 3, 8])
    in_columns = script in ("CJK", "HIRAGANA") and rng.random() < 0.25
    is_ruled = rng.random() < 0.15
    draw = ImageDraw.Draw(page)
    for at in range(10, page.height - size, round(size * rng.uniform(1.1, 2.5))):
        words = rng.choices(pieces, cum_weights=frequencies, k=rng.choice([3, 10, 20]))
        words = [
            f"{gap}{rng.uniform(0, 10 ** rng.randint(1, 5)):,.{rng.choice('002')}f}" if rng.random() < numbers else word
            for word in words
        ]
        text = case("".join(words))
        if in_columns:
            draw.text((at, 10), text, 0, font, direction="ttb")
        else:
            draw.text((rng.randrange(40), at), text, 0, font)
            if is_ruled:
                draw.line((0, at, page.width, at), 0)


def draw_shapes(rng: random.Random, page: Image.Image) -> None:
    draw = ImageDraw.Draw(page)
    for _ in range(150):
        x, y, reach = rng.randrange(page.width), rng.randrange(page.height), rng.uniform(3, 25)
        points = [(x + rng.gauss(0, reach), y + rng.gauss(0, reach)) for _ in range(rng.randint(3, 5))]
        (draw.line if rng.random() < 0.5 else draw.polygon)(points, rng.randrange(200))


def scanned_patches(seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Draw and degrade one upright scan. Return its letters' patches, and for each whether it shows text."""
    rng = random.Random(seed)
    page = Image.new("L", (520, 520), 255)
    has_text = rng.random() > NO_TEXT
    (draw_text if has_text else draw_shapes)(rng, page)
    page = page.rotate(rng.gauss(0, 2.5), Image.Resampling.BICUBIC, fillcolor=255)
    page = page.resize((rng.randrange(280, 520),) * 2, Image.Resampling.LANCZOS)
    pixels = np.asarray(page.filter(ImageFilter.GaussianBlur(rng.choice([0, 0, 0, 0.5, 0.9]))), np.float32)
    pixels = pixels + np.random.default_rng(seed).normal(0, rng.choice([0, 2, 8]), pixels.shape)
    if rng.random() < 0.25:  # a black-and-white scan
        pixels = 255.0 * (pixels > rng.uniform(140, 215))
    page = Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).convert("RGB")
    patches = Ink(page).patches(PATCHES, PATCH_PIXELS)
    return patches.astype(np.float16), np.full(len(patches), has_text)


def main() -> None:
    words_by_script()
    with multiprocessing.Pool() as pool:
        scans = pool.map(scanned_patches, range(SCANS), 50)

    import torch

    torch.manual_seed(0)
    patches, has_text = (torch.from_numpy(np.concatenate(each)) for each in zip(*scans, strict=True))
    convolutions = [
        torch.nn.Conv2d(inputs, outputs, side, STRIDE)
        for (inputs, _), (outputs, side) in zip(((1, 0), *LAYERS), LAYERS, strict=False)
    ]
    network = torch.nn.Sequential(*(layer for each in convolutions for layer in (torch.nn.ReLU(), each)))
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=0.02)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 6e-3, EPOCHS * (len(patches) // BATCH))
    turns = torch.eye(4).repeat_interleave(BATCH // 4, 0)
    for epoch in range(EPOCHS):
        right = []
        for batch in torch.randperm(len(patches)).split(BATCH)[: len(patches) // BATCH]:
            # rot90 turns anticlockwise, so the same number of clockwise turns sets a patch upright.
            x = torch.cat([torch.rot90(each, k, (1, 2)) for k, each in enumerate(patches[batch].float().chunk(4))])
            logits = network(x[:, None])[:, :, 0, 0]
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(logits, torch.where(has_text[batch, None], turns, 0.25)).backward()
            optimizer.step()
            schedule.step()
            right.append((logits.argmax(1) == turns.argmax(1))[has_text[batch]].float().mean().item())
        print(f"epoch {epoch + 1}: {np.mean(right):.1%} of {len(patches)} patches are right", flush=True)
    np.savez(WEIGHTS, *(each.detach().half().numpy() for each in network.parameters()))


if __name__ == "__main__":
    main()
