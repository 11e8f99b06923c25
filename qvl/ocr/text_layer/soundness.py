"""Decides which words of a text layer say what the page shows, by comparing them with the model's reading.

A word that is shown can be wrong only if its font names its glyphs wrongly. So fonts are judged, and not places: the
layer then still corrects a paragraph that the model invented.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Literal, TypeAlias

from rapidfuzz import fuzz, process

from qvl.media.pdf_words import Word
from qvl.ocr.text_layer.tokens import key_of, tokens_of

# "untested" is a word in a font of which the model read nothing, on a page where nothing else is wrong.
Verdict: TypeAlias = Literal["sound", "untested", "unsound"]

LONG_KEY = 4  # letters; a shorter word may be found anywhere by chance
# A font is sound if the model wrote this share of its runs of so many letters. A garbled font has hardly any, and a
# model that hardly knows the script still has a third.
FOUND_SHARE = 0.2
FEW_WORDS = 5
MIN_CHARACTER_WORDS = 4  # a font misnames a character if the model wrote none of so many different words with it
_TESTED_CHARACTER = re.compile(r"[0-9A-Za-z!#%*+<=>?|~]")  # the model knows these well


def verdicts(
    words: Sequence[Word], were_read: Sequence[bool], were_skimmed: Sequence[bool], text: str
) -> list[Verdict]:
    """Judge each word. `text` is all that the model wrote.

    `were_read` marks the words where it may have read. `were_skimmed` marks those in blocks of which it wrote only a
    small part, so that the lack of a word there says nothing about its characters.
    """
    keys = [each.key for each in tokens_of(text)]
    letters, whole_keys = "".join(keys), {*keys, *map(key_of, re.findall(r"\w+", text))}

    def is_found(key: str) -> bool:
        return key in whole_keys or (len(key) >= LONG_KEY and key in letters)

    samples: dict[int, set[str]] = defaultdict(set)
    by_character: dict[tuple[int, str], set[str]] = defaultdict(set)
    for word, was_read, was_skimmed in zip(words, were_read, were_skimmed, strict=True):
        if was_read and (key := key_of(word.text)):
            samples[word.font].add(key)
            for character in () if was_skimmed else _TESTED_CHARACTER.findall(word.text):
                by_character[word.font, character].add(key)
    are_sound = {}
    for font, own in samples.items():
        runs = [key[at : at + LONG_KEY] for key in own for at in range(len(key) - LONG_KEY + 1)]
        tested = [each for each in runs if not each.isdigit()] or runs or [*own]  # a garbled font may have true digits
        if runs or len(tested) >= FEW_WORDS:
            are_sound[font] = sum(map(is_found, tested)) >= FOUND_SHARE * len(tested)
        if runs and len(own) < FEW_WORDS:  # one misread letter spoils all the runs of a short word
            longest = max(own, key=len)
            are_sound[font] |= bool(process.extractOne(longest, whole_keys, scorer=fuzz.ratio, score_cutoff=70))
    misnamed = {
        pair for pair, own in by_character.items() if len(own) >= MIN_CHARACTER_WORDS and not any(map(is_found, own))
    }
    is_clean = all(is_sound or len(samples[font]) < FEW_WORDS for font, is_sound in are_sound.items())

    def verdict(word: Word) -> Verdict:
        if "\ufffd" in word.text or any((word.font, each) in misnamed for each in word.text):
            return "unsound"
        if word.font in are_sound:
            return "sound" if are_sound[word.font] else "unsound"
        return "untested" if is_clean else "unsound"

    return [*map(verdict, words)]
