"""Functions in machine code, which Numba's code generator compiles on first use, or the cache already has."""

import ast
import contextlib
import ctypes
import functools
import os
import pickle
import signal
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numba
from llvmlite import binding
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.core.typing.ctypes_utils import to_ctypes

from qvl_kernels import cache

if hasattr(os, "register_at_fork"):  # a forked child must not inherit the lock held by a compiling thread
    _lock = global_compiler_lock
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


class Code(NamedTuple):
    """A function that is ready to be compiled."""

    text: str  # all that decides its machine code
    compile: Callable[[], tuple[Any, str]]  # returns Numba's library, and the function's symbol in it


def code_generator() -> Any:
    return cpu_target.target_context.codegen()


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


class NativeFunction:
    """A function whose `code` is asked for only if the cache's index does not have its `name`."""

    def __init__(self, name: str, code: Callable[[], Code]) -> None:
        self.name = name
        self._code = code
        self._library: Any = None  # keeps the machine code alive
        self._address = 0

    @property
    def address(self) -> int:
        self.prepare()
        return self._address

    def prepare(self, wait: bool = True) -> None:
        """Load or compile the function. If another process is compiling it, `wait` for that, or do nothing."""
        if self._address:
            return
        with global_compiler_lock:
            if not self._address and not self._load_indexed():
                with cache.claimed(self.name, wait) as is_ours:
                    if is_ours and not self._load_indexed():
                        self._build()

    def _load_indexed(self) -> bool:
        entry = cache.read(cache.index_path(self.name))
        return entry is not None and self._load(entry.decode())

    def _load(self, entry: str) -> bool:
        if stored := cache.read(cache.entry_path(entry)):
            state, symbol = pickle.loads(stored)
            with _signals_deferred():
                self._use(code_generator().unserialize_library(state), symbol)
        return bool(stored)

    def _use(self, library: Any, symbol: str) -> None:
        self._library = library
        self._address = library.get_pointer_to_function(symbol)

    def _build(self) -> None:
        code = self._code()
        entry = f"{self.name}-{cache.digest_of(code.text.encode())}"
        if not self._load(entry):
            cache.warn_once("compiling kernels for this CPU; later runs will load them from the cache")
            with _signals_deferred():
                library, symbol = code.compile()
                self._use(library, symbol)
            cache.write(cache.entry_path(entry), pickle.dumps((library.serialize_using_object_code(), symbol)))
        cache.write(cache.index_path(self.name), entry.encode())


def prepare_all(functions: Iterable[NativeFunction]) -> None:
    """Load or compile functions. Processes that need the same ones share the work."""
    missing = [*dict.fromkeys(functions)]
    for wait in (False, True):
        for each in missing:
            each.prepare(wait)


def code_of_module(module: Any, symbol: str) -> Code:
    """Return the code of a function in a module of LLVM IR."""
    text = str(module)

    def compile() -> tuple[Any, str]:
        library = code_generator().create_library(symbol)
        library.enable_object_caching()
        library.add_llvm_module(binding.parse_assembly(text))
        library.finalize()
        return library, symbol

    return Code(text, compile)


class NumbaFunction(NativeFunction):
    """Ordinary Numba code, which may use only the package's `files`. Their comments do not count."""

    def __init__(self, name: str, function: Callable[..., Any], signature: Any, files: Sequence[str]) -> None:
        def compile() -> tuple[Any, str]:
            # It has no exceptions and no allocation, so there is no runtime to link.
            compiled = numba.cfunc(signature, error_model="numpy", _nrt=False)(function)
            return compiled._library, compiled.native_name

        super().__init__(
            name, lambda: Code("".join(ast.unparse(ast.parse(cache.SOURCES[each])) for each in files), compile)
        )
        self._signature = signature

    @functools.cached_property
    def call(self) -> Any:
        """The function for ctypes, which calls it without the GIL. A pointer is given as an address."""
        kinds = (self._signature.return_type, *self._signature.args)
        result, *arguments = (
            ctypes.c_void_p if isinstance(each, numba.types.CPointer) else to_ctypes(each) for each in kinds
        )
        return ctypes.CFUNCTYPE(result, *arguments)(self.address)
