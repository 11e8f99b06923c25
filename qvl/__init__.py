"""Run Qwen vision-language models from GGUF files on a CPU.

model = qvl.load("model.gguf", mmproj="mmproj.gguf")
print(model.generate("What is the total?", images=["invoice.png"]).text)
"""

import importlib
from typing import TYPE_CHECKING, Any

from qvl.errors import QvlError

if TYPE_CHECKING:
    from qvl.api.chat import Chat
    from qvl.api.load import load
    from qvl.api.model import Model
    from qvl.api.stream import AsyncStream, Stream
    from qvl.outputs.result import Result

__version__ = "0.1.0"
__all__ = ["AsyncStream", "Chat", "Model", "QvlError", "Result", "Stream", "load"]

# Imported on first use, so that `qvl --help` waits for neither NumPy nor Numba.
_HOMES = {
    "load": "api.load",
    "Model": "api.model",
    "Chat": "api.chat",
    "Result": "outputs.result",
    "Stream": "api.stream",
    "AsyncStream": "api.stream",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'qvl' has no attribute {name!r}")
    return getattr(importlib.import_module(f"qvl.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
