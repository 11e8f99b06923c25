"""Print the newest version of Python that the installed Numba supports, as its own metadata lists them."""

import importlib.metadata
import re

if __name__ == "__main__":
    classifiers = "\n".join(importlib.metadata.metadata("numba").get_all("Classifier", []))
    minors = re.findall(r"^Programming Language :: Python :: 3\.(\d+)$", classifiers, re.MULTILINE)
    print(f"3.{max(map(int, minors))}")
