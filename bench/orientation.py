"""Count how often a page that is turned by each quarter is set upright again.

    python -m bench.orientation FOLDER

FOLDER holds upright pictures and PDFs, of which the first pages are used. Only their pixels are looked at.
"""

import sys
from collections import Counter
from pathlib import Path

from qvl.batch.inputs import list_inputs
from qvl.media.sources import open_picture
from qvl.ocr.ink import Ink
from qvl.ocr.orientation import likely_rotations
from qvl.ocr.sheet import drawn


def main(folder: str) -> None:
    outcomes: Counter[str] = Counter()
    for given in list_inputs([folder], []):
        page = drawn(open_picture(given.files[0], pages=1))
        if not Ink(page).is_blank:
            found = {turn: likely_rotations(Ink(page.rotate(turn, expand=True))) for turn in (0, 90, 180, 270)}
            print(Path(given.id).name, found)
            outcomes.update(
                "right" if got == [turn] else "left to the model" if turn in got else "wrong"
                for turn, got in found.items()
            )
    print(dict(outcomes))


if __name__ == "__main__":
    main(*sys.argv[1:])
