"""Finds the block to which each word of a text layer belongs. Shared words count first, since boxes may be wrong."""

import itertools
from collections import Counter
from collections.abc import Sequence

import numpy as np
from rapidfuzz import fuzz

from qvl.media.boxes import Box, around, as_array, grown, inside, overlap
from qvl.media.pdf_words import Word
from qvl.media.word_lines import lines_in
from qvl.ocr.blocks import PROSE, Block
from qvl.ocr.text_layer.tokens import common_runs, continues, is_prose, key_of, starts_item, tokens_of

NOBODY = -1
MIN_RUN = 3  # words that a block must share with the layer to claim them
MIN_FAR_LETTERS = 20  # in a run that lies outside its block's box
LINE_GAP = 3  # sizes of type; a list's number may stand so far from its text


def _claim_runs(owners: np.ndarray, blocks: Sequence[Block], keys: list[str], within: Sequence[np.ndarray]) -> None:
    """Give each block the runs of words that it shares with the layer, the longest first."""
    counts = Counter(keys)
    claims = []
    for number, block in enumerate(blocks):
        own = [each.key for each in tokens_of(block.text, False)] if block.kind not in ("figure", "formula") else []
        length = sum(map(bool, own))
        for run in common_runs(own, keys):
            first = keys[run[0][1]]
            if len(run) < min(MIN_RUN, length) and (block.box or counts[first] > 1 or len(first) < 4):
                continue
            places = [at for _, at in run]
            is_near = not block.box or within[number][places].mean() > 0.5
            if is_near or sum(len(keys[at]) for at in places) >= MIN_FAR_LETTERS:
                claims.append((-len(run) * (3 if is_near else 1), number, run))
    used: set[tuple[int, int]] = set()
    for _, number, run in sorted(claims):
        free = [(ours, at) for ours, at in run if owners[at] == NOBODY and (number, ours) not in used]
        if len(free) >= min(MIN_RUN, len(run)):
            used.update((number, ours) for ours, _ in free)
            owners[[at for _, at in free]] = number


def _claim_in_lines(owners: np.ndarray, lines: list[list[int]], may_join: Sequence[np.ndarray] | None = None) -> None:
    """Give each free word the block of the nearest word in its line, among the blocks that it `may_join`."""
    for line in lines:
        owned = [at for at in line if owners[at] != NOBODY]
        for at in line if 0 < len(owned) < len(line) else ():
            near = [each for each in owned if may_join is None or may_join[owners[each]][at]]
            if near and owners[at] == NOBODY:
                owners[at] = owners[min(near, key=lambda each: abs(each - at))]


def _is_in_latex(line: Sequence[Word], latex: str) -> bool:
    """Return whether a formula has most of a line's Latin letters and digits."""
    own = Counter(each for word in line for each in key_of(word.text) if each.isascii())
    return (own - Counter(latex.casefold())).total() <= 0.25 * own.total()


def _claim_without_boxes(
    owners: np.ndarray, blocks: Sequence[Block], words: Sequence[Word], lines: list[list[int]]
) -> None:
    """Find the words of boxless blocks that share no run: a misread heading, the rest of a table, or a formula."""
    boxes = as_array(each.box for each in words)
    for number, block in enumerate(blocks):
        free = [line for line in lines if owners[line[0]] == NOBODY]
        if block.box or not free:
            continue
        if block.kind == "table" and (owners == number).any():
            extent = around(boxes[owners == number])
            cells = {key_of(each) for each in block.text.split()}
            for line in free:
                box = around(boxes[line])
                is_in_rows = overlap(box, extent, 1) > 0
                is_next = overlap(box, extent, 1) > -3 * words[line[0]].size and overlap(box, extent, 0) > 0
                is_listed = all(key_of(words[at].text) in cells for at in line)
                if (is_in_rows and overlap(box, extent, 0) > 0) or (is_listed and (is_in_rows or is_next)):
                    owners[line] = number
                    extent = around([extent, box])
        elif block.kind == "formula":
            for line in free:
                before, after = (part[part != NOBODY] for part in np.split(owners, [line[0]]))
                is_between = (not before.size or before[-1] <= number) and (not after.size or after[0] >= number)
                if is_between and _is_in_latex([words[at] for at in line], block.text):
                    owners[line] = number
        elif block.kind != "figure" and not (owners == number).any():
            letters = key_of(block.text)
            likeness = [fuzz.ratio(letters, "".join(key_of(words[at].text) for at in line)) for line in free]
            if max(likeness) >= 60:
                owners[free[int(np.argmax(likeness))]] = number


def owners_of(words: Sequence[Word], blocks: Sequence[Block], boxes: Sequence[Box | None]) -> np.ndarray:
    """Return the number of each word's block, or `NOBODY`. `boxes` are those of the blocks, in pixels."""
    owners = np.full(len(words), NOBODY)
    places = as_array(each.box for each in words)
    slack = 0.3 * float(np.median([each.size for each in words]))
    within = [inside(places, grown(box, slack)) if box else np.zeros(len(words), bool) for box in boxes]
    lines = lines_in(words, LINE_GAP)
    _claim_runs(owners, blocks, [key_of(each.text) for each in words], within)
    _claim_in_lines(owners, lines, within)
    areas = {number: (box[2] - box[0]) * (box[3] - box[1]) for number, box in enumerate(boxes) if box}
    for number in sorted(areas, key=areas.__getitem__):
        if blocks[number].kind != "figure":
            owners[within[number] & (owners == NOBODY)] = number
    _claim_in_lines(owners, lines)
    for line in lines:  # a formula's box may take in a line of text
        if (owner := owners[line[0]]) != NOBODY and blocks[owner].kind == "formula":
            latex = key_of(blocks[owner].text)
            if sum(is_prose(words[at]) and key_of(words[at].text) not in latex for at in line) >= MIN_RUN:
                owners[line] = NOBODY
    _claim_without_boxes(owners, blocks, words, lines)
    # A line that the model skipped joins the paragraph that it continues, or else the one that continues it.
    pairs = [*itertools.pairwise(lines)]
    for upper, lower, owned, free in [*((a, b, a, b) for a, b in pairs), *((a, b, b, a) for a, b in pairs[::-1])]:
        if owners[free[0]] == NOBODY != (owner := owners[owned[-1]]) and blocks[owner].kind in PROSE:
            above, below = ([words[at] for at in line] for line in (upper, lower))
            is_full = sum(len(each.text) for each in above) > 0.7 * sum(len(each.text) for each in below)
            if is_full and continues(above, below) and not starts_item(below):
                owners[free] = owner
    return owners
