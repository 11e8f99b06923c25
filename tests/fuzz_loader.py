"""Fuzz the header parser and the loader, and run whatever loads. It needs `pip install atheris`.

python -m tests.fuzz_loader CORPUS_FOLDER -max_total_time=3600 -timeout=60 -rss_limit_mb=2048
"""

import logging
import sys
import tempfile
from pathlib import Path

import atheris

if __name__ == "__main__":
    with atheris.instrument_imports(include=["qvl"]):
        pass
    from tests.support.damage import specimens, try_damaged

    logging.disable(logging.CRITICAL)
    with tempfile.TemporaryDirectory() as folder:
        files = specimens(Path(folder))
        for number, each in enumerate(files):
            Path(sys.argv[1], f"header-{number}").write_bytes(bytes([number]) + each.whole[: each.header.data_start])
        atheris.Setup(sys.argv, lambda data: try_damaged(files, data))
        atheris.Fuzz()
