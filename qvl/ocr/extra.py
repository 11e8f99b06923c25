"""The check for the packages that reading documents needs. It imports none of them."""

import importlib.util

from qvl.errors import QvlError

_PACKAGES = {
    "bidi": "python-bidi",
    "bs4": "beautifulsoup4",
    "docling_core": "docling-core",
    "fontTools": "fonttools",
    "lxml": "lxml",
    "markdown_it": "markdown-it-py",
    "rapidfuzz": "rapidfuzz",
    "scipy": "scipy",
}


def check_installed() -> None:
    if missing := [package for module, package in _PACKAGES.items() if not importlib.util.find_spec(module)]:
        raise QvlError(f"reading documents needs qvl's `ocr` extra; run `pip install {' '.join(missing)}`")
