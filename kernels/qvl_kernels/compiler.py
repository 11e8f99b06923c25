"""Compiles a module of LLVM IR with Numba's code generator. Only a run that finds a kernel uncached imports this."""

import contextlib
import signal
import threading
from collections.abc import Iterator

from llvmlite import binding
from numba.core.codegen import JITCPUCodegen
from numba.core.compiler_lock import global_compiler_lock

from qvl_kernels import features


class _CodeGenerator(JITCPUCodegen):
    """Generates code for the very CPU that the kernels are chosen and cached for, whatever Numba's own settings are."""

    def _get_host_cpu_name(self) -> str:
        return features.CPU

    def _get_host_cpu_features(self) -> str:
        return features.LISTED


_GENERATOR = _CodeGenerator("qvl")


@contextlib.contextmanager
def _signals_deferred() -> Iterator[None]:
    """Hold back Ctrl-C and the other signals that stop a program until the block ends.

    LLVM calls back into Python through ctypes, which would swallow the exception that a signal's handler raises.
    """
    in_main_thread = threading.current_thread() is threading.main_thread()
    stopping = [each for each in signal.Signals if in_main_thread and each.name in ("SIGINT", "SIGTERM", "SIGHUP")]
    handlers = {each: handler for each in stopping if callable(handler := signal.getsignal(each))}
    arrived: list[int] = []
    try:
        for number in handlers:
            signal.signal(number, lambda number, _: arrived.append(number))
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for each in arrived:
            signal.raise_signal(each)


def object_code(name: str, text: str) -> bytes:
    """Return the object file for a module's text."""
    with global_compiler_lock, _signals_deferred():
        library = _GENERATOR.create_library(name)
        library.enable_object_caching()
        module = binding.parse_assembly(text)
        module.triple, module.data_layout = binding.get_process_triple(), str(_GENERATOR.target_data)
        library.add_llvm_module(module)
        library.finalize()
        return bytes(library._get_compiled_object())
