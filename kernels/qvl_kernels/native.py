"""Functions in machine code. Each is loaded from the cache, or compiled on first use."""

import functools
import os
import threading
from collections.abc import Iterable

from llvmlite import binding, ir

from qvl_kernels import cache

_lock = threading.RLock()
if hasattr(os, "register_at_fork"):  # a forked child must not inherit the lock held by a compiling thread
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


@functools.cache
def _linker() -> binding.ExecutionEngine:
    """Return the engine that links object files into this process, and keeps them there."""
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    machine = binding.Target.from_triple(binding.get_process_triple()).create_target_machine(jit=True)
    return binding.create_mcjit_compiler(binding.parse_assembly(""), machine)


class NativeFunction:
    """A function whose `module` is asked for only if the cache's index does not have its `name`."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._address = 0

    def module(self) -> ir.Module:
        """Return its LLVM instructions."""
        raise NotImplementedError

    @property
    def address(self) -> int:
        self.prepare()
        return self._address

    def prepare(self, wait: bool = True) -> None:
        """Load or compile the function. If another process is compiling it, `wait` for that, or do nothing."""
        if self._address:
            return
        with _lock:
            if not self._address and not self._load_indexed():
                with cache.claimed(self.name, wait) as is_ours:
                    if is_ours and not self._load_indexed():
                        self._build()

    def _load_indexed(self) -> bool:
        entry = cache.read(cache.index_path(self.name))
        return entry is not None and self._load(cache.read(cache.entry_path(entry.decode())))

    def _load(self, code: bytes | None) -> bool:
        if code:
            _linker().add_object_file(binding.ObjectFileRef.from_data(code))
            _linker().finalize_object()
            self._address = _linker().get_function_address(self.name)
        return bool(code)

    def _build(self) -> None:
        text = str(self.module())
        entry = f"{self.name}-{cache.digest_of(text.encode())}"
        if not self._load(cache.read(cache.entry_path(entry))):
            cache.warn_once("compiling kernels for this CPU; later runs will load them from the cache")
            from qvl_kernels.compiler import object_code

            self._load(code := object_code(self.name, text))
            cache.write(cache.entry_path(entry), code)
        cache.write(cache.index_path(self.name), entry.encode())


def prepare_all(functions: Iterable[NativeFunction]) -> None:
    """Load or compile functions. Processes that need the same ones share the work."""
    missing = [*dict.fromkeys(functions)]
    for wait in (False, True):
        for each in missing:
            each.prepare(wait)
