"""The words of a PDF page's text layer: where each stands, and whether a viewer shows it."""

import ctypes
import itertools
import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from PIL import Image

MAX_CHARACTERS = 1 << 17  # a page's text layer is cut off at this length, twice a full newspaper page's
MIN_CHANGE = 16  # levels of 255 by which a character must change the page to be seen
DARK = 70  # below this level, ink and its ground both look black, as a printer's black bar and black text do
MIN_SIZE = 3  # pixels of the drawn page; smaller type is a speck
MAX_DRAWINGS = 4  # text that lies over other text is tested in a drawing of its own
# PDFium misses narrow spaces. The first gap, in sizes of the type, is one, and the second is if the model saw one.
SURE_GAP, LIKELY_GAP = 0.1, 0.05
UNSPACED = "\u2e80-\u9fff\uf900-\ufaff\uff00-\uffef"  # Chinese and Japanese, in which each character counts as a word
_IS_UNSPACED = re.compile(f"[{UNSPACED}]").match
_LINE_END_HYPHENS = "\x02\ufffe\xad"  # the first two are PDFium's marks
# TeX draws an accent as a character of its own, over its letter.
_ACCENTS = dict(
    zip(
        "`\xb4\u02c6^\u02dc~\xaf\u02d8\u02d9\xa8\u02da\u02dd\u02c7\xb8\u02db",
        "\u0300\u0301\u0302\u0302\u0303\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327\u0328",
        strict=True,
    )
)
_BELOW = "\xb8\u02db"
OVERPRINT_REACH = 60  # earlier places of the same word
ACCENT_REACH = 150  # characters


class Word(NamedTuple):
    """A run of characters between spaces. A superscript or a subscript in it is LaTeX, as in 10$^{3}$."""

    text: str  # a character that the font does not name is U+FFFD, and a hyphen that breaks a word U+00AD
    box: tuple[float, float, float, float]  # left, top, right and bottom, in fractions of the page as it is shown
    size: float  # of its type, as a fraction of the page's longer side
    angle: int  # of its baseline, in degrees clockwise
    font: int  # a number that is the same for the page's words in one font
    # "invisible" is the render mode that OCR uses. "hidden" is all else that is not seen, such as white on white.
    visibility: Literal["shown", "invisible", "hidden"]
    gaps: tuple[int, ...] = ()  # the places in `text` with a wide gap, which may be a space that is not stated


class _Run(NamedTuple):
    """One text object, whose characters share a font and a baseline. Lengths are in pixels of the drawn page."""

    handle: Any
    font: int
    size: float
    origin: complex  # x + iy, with y downwards
    direction: complex  # of length 1
    is_invisible: bool


class _Character(NamedTuple):
    text: str
    box: list[float]
    run: _Run
    visibility: Any
    lead: float  # from the end of the last character's advance to its own start, in sizes of its type
    space: Literal["", "guessed", "stated"]  # before it; PDFium guesses one from a gap


def _address(handle: Any) -> int:
    return ctypes.cast(handle, ctypes.c_void_p).value or 0


def to_pixels_of(page: Any, size: tuple[int, int]) -> Callable[[Any, Any], Any]:
    """Return the map from the page's own coordinates to x + iy in a drawing of `size`, for numbers or arrays."""
    from pypdfium2 import raw

    def on_page(x: int, y: int) -> list[float]:
        point = ctypes.c_double(), ctypes.c_double()
        raw.FPDF_DeviceToPage(page, 0, 0, *size, 0, x, y, *point)
        return [point[0].value, point[1].value, 1]

    corners = [on_page(0, 0), on_page(size[0], 0), on_page(0, size[1])]
    a, b, c = np.linalg.lstsq(np.array(corners, complex), np.array([0, size[0], 1j * size[1]]))[0].tolist()
    return lambda x, y: a * x + b * y + c


def _run_at(text: Any, index: int, handle: Any, to_pixels: Callable[[Any, Any], Any]) -> _Run:
    from pypdfium2 import raw

    raw.FPDFText_GetMatrix(text, index, matrix := raw.FS_MATRIX())
    raw.FPDFText_GetCharOrigin(text, index, x := ctypes.c_double(), y := ctypes.c_double())
    along, up = (to_pixels(*axis) - to_pixels(0, 0) for axis in ((matrix.a, matrix.b), (matrix.c, matrix.d)))
    size = raw.FPDFText_GetFontSize(text, index)
    mode = raw.FPDFTextObj_GetTextRenderMode(handle)
    # ActualText may say anything in place of what the glyphs show, so it counts as a font of its own.
    marks = (raw.FPDFPageObj_GetMark(handle, at) for at in range(raw.FPDFPageObj_CountMarks(handle)))
    has_actual_text = any(raw.FPDFPageObjMark_GetParamValueType(each, b"ActualText") for each in marks)
    return _Run(
        handle,
        _address(handle if has_actual_text else raw.FPDFTextObj_GetFont(handle)),
        abs(size * up),
        to_pixels(x.value, y.value),
        math.copysign(1, size) * along / abs(along) if along else 1,
        mode == raw.FPDF_TEXTRENDERMODE_INVISIBLE,
    )


def _with_true_sizes(runs: list[_Run], owners: np.ndarray, boxes: np.ndarray) -> list[_Run]:
    """Correct the sizes of a font whose glyphs are far larger or smaller than it states, as a Type 3 font's may be."""
    fonts, sizes = (np.array([getattr(each, name) for each in runs])[owners] for name in ("font", "size"))
    ratios = (boxes[:, 2:] - boxes[:, :2]).max(1) / np.maximum(sizes, 1e-6)
    largest = {font: float(np.percentile(ratios[fonts == font], 90)) for font in np.unique(fonts).tolist()}
    return [
        each if 0.05 < largest[each.font] < 4 else each._replace(size=each.size * largest[each.font] / 0.7)
        for each in runs
    ]


def _drawing_numbers(owners: np.ndarray, boxes: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Give each run the number of a drawing, so that no two that lie over one another have the same."""
    taken = np.zeros((size[1], size[0]), np.uint8)  # a bit for each drawing
    numbers = np.zeros(owners.max() + 1, int)
    order = np.argsort(owners, kind="stable")
    for members in np.split(order, 1 + np.flatnonzero(np.diff(owners[order]))):
        own = boxes[members]
        x, y = ((own[:, :2] + own[:, 2:]) // 2).clip(0, np.array(size) - 1).T
        area = taken[own[:, 1].min() : own[:, 3].max(), own[:, 0].min() : own[:, 2].max()]
        used = int(np.bitwise_or.reduce(taken[y, x]))
        number = next((each for each in range(MAX_DRAWINGS) if not used >> each & 1), MAX_DRAWINGS - 1)
        area |= 1 << number
        numbers[owners[members[0]]] = number
    return numbers


def _is_white(run: _Run) -> bool:
    from pypdfium2 import raw

    channels = [ctypes.c_uint() for _ in "RGBA"]
    is_known = raw.FPDFPageObj_GetFillColor(run.handle, *channels)
    return bool(is_known) and all(each.value > 255 - MIN_CHANGE for each in channels[:3])


def _are_shown(
    runs: Sequence[_Run], owners: np.ndarray, boxes: np.ndarray, size: tuple[int, int], draw: Callable[[], Image.Image]
) -> np.ndarray:
    """Return for each character whether the page changes without it, in the upper and the lower half of its box.

    This one test covers bars, clipping, hidden layers, transparency and white on white.
    """
    from PIL import ImageChops
    from pypdfium2 import raw

    shown = np.zeros(len(owners), bool)
    tested = np.flatnonzero(np.array([not each.is_invisible and each.size >= MIN_SIZE for each in runs])[owners])
    if not tested.size:
        return shown
    pixels = np.hstack([np.floor(boxes[:, :2]), np.ceil(boxes[:, 2:])]).clip(0, size * 2).astype(int)
    numbers = _drawing_numbers(owners[tested], pixels[tested], size)
    whole = draw()
    for number in np.unique(numbers[owners[tested]]):
        members = tested[numbers[owners[tested]] == number]
        handles = [runs[each].handle for each in np.unique(owners[members])]
        for handle in handles:
            raw.FPDFPageObj_SetIsActive(handle, False)
        without = draw()
        red, green, blue = map(np.asarray, ImageChops.difference(whole, without).split())
        for handle in handles:
            raw.FPDFPageObj_SetIsActive(handle, True)
        changed = (red | green | blue) >= MIN_CHANGE
        for index, (left, top, right, bottom) in zip(members.tolist(), pixels[members].tolist(), strict=True):
            area = changed[top:bottom, left:right]
            reach = len(area) // 2 + 1 if len(area) > 4 else len(area)  # a dash is too thin to have halves
            shown[index] = area[:reach].any() and area[-reach:].any()
            if shown[index] and (number or max(without.getpixel((left, top))) < DARK):  # type: ignore[arg-type]
                ink, ground = (np.asarray(each.crop((left, top, right, bottom))) for each in (whole, without))
                # White on white changes the page where it nicks the text below.
                is_white = np.percentile(ground.min(2), 90) > 255 - MIN_CHANGE and _is_white(runs[owners[index]])
                shown[index] = not is_white and max(ink.max(), ground.max()) >= DARK
    return shown


def _characters(page: Any, size: tuple[int, int], draw: Callable[[], Image.Image]) -> list[_Character]:
    """Return the page's characters without the spaces, in PDFium's order, which is mostly that of reading."""
    from pypdfium2 import raw

    text = page.get_textpage()
    to_pixels = to_pixels_of(page, size)
    runs: list[_Run] = []
    numbers: dict[int, int] = {}  # of the runs, by their address
    found = []
    edges = [ctypes.c_double() for _ in range(4)]  # left, right, bottom, top
    advance = raw.FS_RECTF()
    space, end = "", 0.0
    for index in range(min(text.count_chars(), MAX_CHARACTERS)):
        character = chr(min(raw.FPDFText_GetUnicode(text.raw, index), 0x10FFFF))
        if character in "\r\n" and raw.FPDFText_IsGenerated(text.raw, index):
            continue  # PDFium also ends a line at a superscript, so the places decide
        handle = raw.FPDFText_GetTextObject(text.raw, index)
        if not handle or character == "\t" or unicodedata.category(character) == "Zs":
            space = "guessed" if space != "stated" and raw.FPDFText_IsGenerated(text.raw, index) else "stated"
            continue
        if (address := _address(handle)) not in numbers:
            numbers[address] = len(runs)
            runs.append(_run_at(text.raw, index, handle, to_pixels))
        if character == "\x02" and not raw.FPDFText_IsHyphen(text.raw, index):
            character = "\ufffd"
        raw.FPDFText_GetCharBox(text.raw, index, *edges)
        raw.FPDFText_GetLooseCharBox(text.raw, index, advance)
        lead, end = advance.left - end, advance.right
        found.append((character, numbers[address], space, lead, [each.value for each in edges]))
        space = ""
    if not found:
        return []
    letters, owners, spaces, leads, sides = zip(*found, strict=True)
    corners = to_pixels(*np.split(np.nan_to_num(np.array(sides)), 2, axis=1))
    boxes = np.stack([corners.real.min(1), corners.imag.min(1), corners.real.max(1), corners.imag.max(1)], 1)
    runs = _with_true_sizes(runs, np.array(owners), boxes)
    shown = _are_shown(runs, np.array(owners), boxes, size, draw)
    scale = abs(to_pixels(1, 0) - to_pixels(0, 0))
    characters = []
    for letter, box, at, seen, before, lead in zip(letters, boxes.tolist(), owners, shown, spaces, leads, strict=True):
        run = runs[at]
        visibility = "shown" if seen else "invisible" if run.is_invisible else "hidden"
        characters.append(_Character(letter, box, run, visibility, lead * scale / max(run.size, 1), before))
    return characters


def _with_accents_joined(characters: list[_Character]) -> list[_Character]:
    """Put each accent that stands over or under a letter on that letter. PDFium may list it some words later."""
    kept: list[_Character | None] = [*characters]
    for at, accent in enumerate(characters):
        if accent.text not in _ACCENTS:
            continue
        x, y = (accent.box[0] + accent.box[2]) / 2, (accent.box[1] + accent.box[3]) / 2
        for near in range(max(0, at - ACCENT_REACH), min(at + 3, len(kept))):
            letter = kept[near]
            if not letter or letter.text in _ACCENTS or not letter.text[0].isalpha():
                continue
            (left, top, right, bottom), reach = letter.box, 0.3 * letter.run.size
            if left < x < right and (bottom < y < bottom + reach if accent.text in _BELOW else top - reach < y < top):
                text = letter.text.replace("\u0131", "i") + _ACCENTS[accent.text]
                space = letter.space or (accent.space if near == at + 1 else "")
                kept[near], kept[at] = letter._replace(text=text, space=space), None
                break
    return [each for each in kept if each]


def _rise(run: _Run, base: _Run) -> float:
    """Return how far one run's baseline lies above another's."""
    return -((run.origin - base.origin) / base.direction).imag


def _are_apart(before: _Character, after: _Character) -> bool:
    """Return whether a word ends between two characters."""
    if after.space == "stated" or before.visibility != after.visibility or before.text in _LINE_END_HYPHENS:
        return True
    if _IS_UNSPACED(before.text) or _IS_UNSPACED(after.text):
        return True
    size = max(before.run.size, after.run.size)
    gap = max(max(after.box[at] - before.box[at + 2], before.box[at] - after.box[at + 2]) for at in (0, 1))
    rise = 0 if before.run is after.run else abs(_rise(after.run, before.run)) / size
    if after.space:  # PDFium guesses wrongly around a superscript and an accent
        is_mark = (
            (after.text in ",.;)]\u201d" and before.text != ".")
            or after.run.size < 0.9 * size
            or len(before.text + after.text) > 2
        )
        return not (is_mark and gap < 0.17 * size and rise < 0.7)
    return rise > 0.7 or gap > size * (0.25 if rise > 0.05 else 1)  # PDFium leaves out the space after a subscript


def _spelt(characters: Sequence[_Character], base: _Run) -> str:
    """Return a word's text, with its ligatures written out and what is raised or lowered as LaTeX."""

    def script(each: _Character) -> str:
        rise = _rise(each.run, base) / base.size if each.run.size < 0.9 * base.size else 0
        return "^" if rise > 0.15 else "_" if rise < -0.08 else ""

    text = ""
    for mark, group in itertools.groupby(characters, script):
        part = "".join(each.text for each in group)
        is_ordinal = text[-1:].isdigit() and part in ("st", "nd", "rd", "th")
        if mark and not is_ordinal and re.search(r"\w", part) and not re.search(r"[\\{}$]", part):
            part = " " * (text.count("$") % 2) + "$" + mark + "{" + re.sub("[%#&_]", r"\\\g<0>", part) + "}$"
        text += part
    if text.isascii() and text.isprintable():
        return text
    text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    text = re.sub(f"[{_LINE_END_HYPHENS}]$", "\xad", text)
    text = re.sub("[\ufb00-\ufdff\ufe70-\ufefc]", lambda form: unicodedata.normalize("NFKC", form[0]), text)
    named = ("\ufffd" if unicodedata.category(each) in ("Cc", "Co", "Cn") else each for each in text)
    return unicodedata.normalize("NFC", "".join(named))


def _gaps(characters: Sequence[_Character], least: float) -> list[int]:
    """Return the places before letters and digits at which a word has `least` more room than between most."""
    leads = sorted(each.lead for each in characters[1:])
    if len(leads) < 2 or leads[-1] - (usual := max(leads[(len(leads) - 1) // 2], -0.02)) < least:
        return []
    pairs = enumerate(itertools.pairwise(characters), 1)
    return [
        at
        for at, (a, b) in pairs
        if b.lead - usual >= least and b.text.isalnum() and (a.run.font, a.run.size) == (b.run.font, b.run.size)
    ]


def _grouped(characters: Sequence[_Character]) -> Iterator[Sequence[_Character]]:
    def split(own: Sequence[_Character], starts: list[int]) -> Iterator[Sequence[_Character]]:
        return (own[start:end] for start, end in itertools.pairwise([0, *starts, len(own)]) if start < end)

    for own in split(characters, [at for at in range(1, len(characters)) if _are_apart(*characters[at - 1 : at + 1])]):
        yield from split(own, [at for at in _gaps(own, SURE_GAP) if not (own[at - 1].text + own[at].text).isdigit()])


def _without_overprints(words: Sequence[Word], size: tuple[int, int]) -> list[Word]:
    """Return the words without those that are drawn again at nearly the same place, as for bold type or a shadow."""
    kept = []
    places: dict[tuple[str, str], list[complex]] = defaultdict(list)
    for word in words:
        place, earlier = complex(word.box[0] * size[0], word.box[1] * size[1]), places[word.text, word.visibility]
        reach = (0.2 if len(word.text) > 1 else 0.08) * word.size * max(size)
        if all(abs(place - each) > reach for each in earlier[-OVERPRINT_REACH:]):
            kept.append(word)
            earlier.append(place)
    return kept


def words_of(page: Any, size: tuple[int, int], draw: Callable[[], Image.Image]) -> list[Word]:
    """Return the words of PDFium's page. `draw` renders it at `size`, with only its active objects."""
    words = []
    fonts: dict[int, int] = {}
    for characters in _grouped(_with_accents_joined(_characters(page, size, draw))):
        base = max((each.run for each in characters), key=lambda run: run.size)
        lefts, tops, rights, bottoms = zip(*(each.box for each in characters), strict=True)
        left, top, right, bottom = min(lefts), min(tops), max(rights), max(bottoms)
        angle = round(math.degrees(math.atan2(base.direction.imag, base.direction.real))) % 360
        # The words of a line get the same height, whatever their letters.
        reach = [base.origin + each * 1j * base.direction * base.size for each in (-0.7, 0.2)]
        if angle % 180 == 0 and top - base.size < base.origin.imag < bottom + base.size:
            top, bottom = min(top, *(each.imag for each in reach)), max(bottom, *(each.imag for each in reach))
        elif angle % 180 == 90:
            left, right = min(left, *(each.real for each in reach)), max(right, *(each.real for each in reach))
        box = left / size[0], top / size[1], right / size[0], bottom / size[1]
        font = fonts.setdefault(characters[len(characters) // 2].run.font, len(fonts))
        text = _spelt(characters, base)
        gaps = tuple(_gaps(characters, LIKELY_GAP)) if len(text) == len(characters) else ()
        words.append(Word(text, box, base.size / max(size), angle, font, characters[0].visibility, gaps))
    return _without_overprints(words, size)
