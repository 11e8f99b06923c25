"""Runs llama.cpp's own converters, from the source tree that QVL_LLAMA_CPP names.

They need their own `gguf` package, so they run in another process, of which this file is the program.
"""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path


def llama_source():
    assert os.environ.get("QVL_LLAMA_CPP"), "QVL_LLAMA_CPP does not name llama.cpp's source: see docs/testing.md"
    return Path(os.environ["QVL_LLAMA_CPP"])


def run_converter(script, *calls, pre=None):
    """Each call is a list of arguments. `pre` names the pre-tokenizer, which the converter tells by a hash of some
    tokens, and so only for published vocabularies."""
    orders = json.dumps([str(llama_source() / script), pre, [[*map(str, each)] for each in calls]])
    done = subprocess.run([sys.executable, "-P", __file__, orders], capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stderr[-3000:]


if __name__ == "__main__":
    script, pre, calls = json.loads(sys.argv[1])
    sys.path[:0] = [str(Path(script).parent), str(Path(script).parent / "gguf-py")]
    if pre:
        from conversion.base import TextModel

        TextModel.get_vocab_base_pre = lambda *_: pre
    for arguments in calls:
        sys.argv = [script, *arguments]
        runpy.run_path(script, run_name="__main__")
