"""The `@kernel` decorator, which turns a function over the vector layer into native code for the thread pool.

    @kernel
    def scale(item: WorkItem, x: Rows, factor: Float, *, lanes: int) -> None:
        row = x.row(item.number)
        for offset, mask in vectors(x.width, lanes):
            row.store(offset, row.load(offset, lanes, mask) * factor, mask)

    program.add(scale(lanes=16), len(x), x, 0.5)  # a job with one work item for each row

The Python body is a code generator. It runs once, at compile time, and emits LLVM instructions in the order of its
statements (see `vector.py`). The pool then calls the compiled code once for each work item of a job (see `program.py`).

Parameters after `item` are run-time arguments. Their annotations say how they are packed into the argument block, an
array of 64-bit words. Keyword-only parameters are compile-time settings: `scale(lanes=16)` is one `Variant`, which is
compiled on first use.
"""

import ctypes
import functools
import inspect
import re
import struct
from collections.abc import Callable, Iterator
from typing import Any, get_args

import numpy as np
from llvmlite import ir

from qvl_kernels.isa import ISA
from qvl_kernels.native import NativeFunction
from qvl_kernels.vector import F32, I8, I32, I64, Pointer, Rows, Type, Value, align_stack, bits_of, emitting_into

SCRATCH_BYTES = 2 << 20  # scratch memory for each thread
SIGNATURE = ir.FunctionType(ir.VoidType(), [I64] * 3)  # argument block, work item number, scratch address


class WorkItem:
    """The part of a job that one kernel call does: its number within the job, and the thread's scratch memory."""

    def __init__(self, number: Value, scratch: Pointer) -> None:
        self.number = number
        self._scratch = scratch
        self._used = 0

    def scratch(self, element: Type, count: int) -> Pointer:
        """Reserve `count` elements of the thread's scratch memory, uninitialized and aligned to a cache line."""
        start = self._used
        self._used += -(-count * bits_of(element) // 512) * 64
        if self._used > SCRATCH_BYTES:
            raise ValueError(f"a kernel asks for {self._used} bytes of scratch, of {SCRATCH_BYTES}")
        return (self._scratch + start).view(element)


class Variant(NativeFunction):
    """A kernel specialized for one set of compile-time settings. Its `name` labels it in profiles and in the cache."""

    def __init__(self, body: Callable[..., None], settings: dict[str, Any]) -> None:
        self.body = body
        self.settings = settings
        super().__init__(re.sub(r"[^\w.]+", "-", " ".join([body.__name__, *map(str, settings.values())])).strip("-"))
        parameters = list(inspect.signature(body).parameters.values())[1:]
        self.parameters = [each.annotation for each in parameters if each.kind != each.KEYWORD_ONLY]

    def module(self) -> ir.Module:
        """Emit the kernel's LLVM instructions: load the arguments from the argument block, then run the Python body."""
        module = ir.Module(self.name)
        function = ir.Function(module, SIGNATURE, self.name)
        block, number, scratch = map(Value, function.args)
        with emitting_into(builder := ir.IRBuilder(function.append_basic_block())):
            ISA.enable()
            align_stack()
            words = Pointer.at(block, I64)
            stream = (words[position] for position in range(1 << 10))
            arguments = [_unpack_argument(parameter, stream) for parameter in self.parameters]
            self.body(WorkItem(number, Pointer.at(scratch, I8)), *arguments, **self.settings)
        builder.ret_void()
        return module

    @functools.cached_property
    def call(self) -> Callable[[int, int, int], None]:
        """The function for Python to call, with the arguments of `SIGNATURE`. It runs without the GIL."""
        return ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 3)(self.address)

    def pack(self, arguments: tuple[Any, ...], arrays: list[np.ndarray]) -> list[int]:
        """Return the argument block for these arguments, and append each array that it points into to `arrays`."""
        words: list[int] = []
        for parameter, argument in zip(self.parameters, arguments, strict=True):
            _pack_argument(parameter, argument, words, arrays)
        return words


def kernel(body: Callable[..., None]) -> Callable[..., Variant]:
    """Make `body` a kernel: a function that takes compile-time settings and returns the one `Variant` for them."""
    variants: dict[tuple[Any, ...], Variant] = {}

    def variant(**settings: Any) -> Variant:
        key = tuple(settings.items())
        return variants.get(key) or variants.setdefault(key, Variant(body, settings))

    return variant


def _unpack_argument(parameter: Any, words: Iterator[Value]) -> Any:
    """Emit the code that unpacks one argument from the argument block. This is the inverse of `_pack_argument`."""
    if isinstance(parameter, type):
        return parameter(*(_unpack_argument(field, words) for field in parameter.__annotations__.values()))
    kind, element = get_args(parameter)
    if kind is Pointer:
        return Pointer.at(next(words), element)
    return next(words).to(I32).view(F32) if element == F32 else next(words)


def _pack_argument(parameter: Any, argument: Any, words: list[int], arrays: list[np.ndarray]) -> None:
    """Append one argument's words to the argument block. A NamedTuple parameter is packed field by field."""
    if parameter is Rows:
        if argument.dtype != np.float32 or (argument.strides[1] != 4 and argument.shape[1] > 1):
            raise TypeError("kernels take float32 rows whose elements are adjacent")
        argument = (argument, argument.strides[0] // 4, *argument.shape)
    if isinstance(parameter, type):
        for field, value in zip(parameter.__annotations__.values(), argument, strict=True):
            _pack_argument(field, value, words, arrays)
    elif parameter.__origin__ is Pointer:
        arrays.append(argument)
        words.append(argument.ctypes.data)
    elif parameter.__metadata__[0] is F32:
        words.append(int.from_bytes(struct.pack("<f", argument), "little"))
    else:
        words.append(int(argument))
