"""The vector layer: a small embedded language whose Python expressions emit LLVM instructions with explicit SIMD.

A kernel (see `kernel.py`) is a Python function written with this layer. Its body runs once, before Numba's code
generator compiles it. It sees no data: a `Value` stands for a number or vector that will exist at run time, and `a +
b` appends an add instruction to the function being built. So the order of the Python statements is the order of the
instructions, and reordering them can change register use and speed.

- Run time: `Value` arithmetic, `Pointer` loads and stores, `Variable`, `loop` and `when` become machine code.
- Compile time: plain Python (lists, `for`, `if`, NumPy index arithmetic) only decides which instructions are emitted.

So a register tile is a Python list, and a Python `for` over it is unrolled:

    totals = [Variable(constant(F32, 0, 8)) for _ in range(4)]  # four accumulators of eight lanes
    for offset in loop(0, length, 32):  # a machine loop, whose body Python runs once
        for number, total in enumerate(totals):  # unrolled into four loads and four additions
            total.value += data.load(offset + 8 * number, 8)

Nothing here depends on an instruction set: see `isa.py` for what does.
"""

import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Annotated, Any, NamedTuple, TypeAlias

import numpy as np
from llvmlite import ir

Type: TypeAlias = Any  # an llvmlite element type
I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F16 = ir.HalfType()
F32 = ir.FloatType()

Operand: TypeAlias = "Value | int | float | np.ndarray"  # numbers and arrays become constants
Index: TypeAlias = "Value | int"

_builder: ContextVar[ir.IRBuilder] = ContextVar("builder")
builder = _builder.get  # returns the LLVM builder that instructions currently go to


@contextmanager
def emitting_into(target: ir.IRBuilder) -> Iterator[None]:
    """Direct the instructions that are emitted inside this context to the LLVM builder `target`."""
    token = _builder.set(target)
    try:
        yield
    finally:
        _builder.reset(token)


def bits_of(element: Type) -> int:
    """Return the width of an element type in bits."""
    return element.width if isinstance(element, ir.IntType) else 32 if element == F32 else 16


def type_of(element: Type, lanes: int) -> Type:
    """Return the LLVM type of a vector of `lanes` elements, or of a scalar if `lanes` is 0."""
    return ir.VectorType(element, lanes) if lanes else element


class Value:
    """An immutable run-time scalar or vector, whose operators emit instructions.

    A vector may have any length: LLVM splits one that is wider than a register. Integers wrap. `>>` shifts zeros in,
    `//` and `%` take no negative operands, and comparisons are signed.
    """

    __array_ufunc__ = None  # makes `array + value` reach `__radd__`

    def __init__(self, llvm: ir.Value) -> None:
        self.llvm = llvm
        is_vector = isinstance(llvm.type, ir.VectorType)
        self.lanes: int = llvm.type.count if is_vector else 0
        self.element: Type = llvm.type.element if is_vector else llvm.type

    def __bool__(self) -> bool:
        raise TypeError("a run-time value has no truth while compiling: use `when` or `select`")

    def like(self, other: Operand) -> "Value":
        """Return `other` as an operand for this value: a number takes its element type, and a scalar its lanes."""
        if not isinstance(other, Value):
            return constant(self.element, other, self.lanes)
        return other.splat(self.lanes) if self.lanes and not other.lanes else other

    def _apply(self, other: Operand, on_integers: str, on_floats: str = "") -> "Value":
        right = self.like(other)
        emit = getattr(builder(), on_floats if self.element == F32 else on_integers)
        return Value(emit(right.like(self).llvm, right.llvm))

    def _compare(self, relation: str, other: Operand) -> "Value":
        right = self.like(other)
        emit = builder().fcmp_ordered if self.element == F32 else builder().icmp_signed
        return Value(emit(relation, right.like(self).llvm, right.llvm))

    def __add__(self, other: Operand) -> "Value":
        return self._apply(other, "add", "fadd")

    def __sub__(self, other: Operand) -> "Value":
        return self._apply(other, "sub", "fsub")

    def __mul__(self, other: Operand) -> "Value":
        return self._apply(other, "mul", "fmul")

    def __truediv__(self, other: Operand) -> "Value":
        return self._apply(other, "", "fdiv")

    def __floordiv__(self, other: Operand) -> "Value":
        return self._apply(other, "udiv")

    def __mod__(self, other: Operand) -> "Value":
        return self._apply(other, "urem")

    def __and__(self, other: Operand) -> "Value":
        return self._apply(other, "and_")

    def __or__(self, other: Operand) -> "Value":
        return self._apply(other, "or_")

    def __xor__(self, other: Operand) -> "Value":
        return self._apply(other, "xor")

    def __lshift__(self, other: Operand) -> "Value":
        return self._apply(other, "shl")

    def __rshift__(self, other: Operand) -> "Value":
        return self._apply(other, "lshr")

    __radd__ = __add__
    __rmul__ = __mul__

    def __rsub__(self, other: Operand) -> "Value":
        return self.like(other) - self

    def __rtruediv__(self, other: Operand) -> "Value":
        return self.like(other) / self

    def __neg__(self) -> "Value":
        return Value(builder().fneg(self.llvm)) if self.element == F32 else 0 - self

    def __invert__(self) -> "Value":
        return self ^ -1

    def __abs__(self) -> "Value":
        return (self.view(I32) & 0x7FFFFFFF).view(F32) if self.element == F32 else select(self < 0, -self, self)

    def __lt__(self, other: "Value | float") -> "Value":
        return self._compare("<", other)

    def __le__(self, other: "Value | float") -> "Value":
        return self._compare("<=", other)

    def __gt__(self, other: "Value | float") -> "Value":
        return self._compare(">", other)

    def __ge__(self, other: "Value | float") -> "Value":
        return self._compare(">=", other)

    def equals(self, other: Operand) -> "Value":
        """Compare for equality at run time, lane by lane. `==` is not overloaded."""
        return self._compare("==", other)

    def __getitem__(self, lanes: int | slice | np.ndarray) -> "Value":
        """Return one lane as a scalar, or a vector of the chosen lanes."""
        if isinstance(lanes, int):
            return Value(builder().extract_element(self.llvm, I32(lanes)))
        return shuffle(self, self, np.arange(self.lanes)[lanes])

    def splat(self, lanes: int) -> "Value":
        """Broadcast this scalar to a vector of `lanes` lanes."""
        return vector([self])[np.zeros(lanes, int)]

    def split(self, lanes: int) -> list["Value"]:
        """Cut this vector into consecutive vectors of `lanes` lanes."""
        return [self[start : start + lanes] for start in range(0, self.lanes, lanes)]

    def view(self, element: Type) -> "Value":
        """Reinterpret the bits as another element type (a bitcast). The number of lanes changes to fit."""
        lanes = self.lanes * bits_of(self.element) // bits_of(element)
        return Value(builder().bitcast(self.llvm, type_of(element, lanes)))

    def to(self, element: Type, signed: bool = True) -> "Value":
        """Convert each lane's number to another element type. An integer keeps the low bits, and drops any fraction."""
        wider = bits_of(element) > bits_of(self.element)
        if not isinstance(self.element, ir.IntType):
            name = "fptosi" if isinstance(element, ir.IntType) else "fpext" if wider else "fptrunc"
        elif element == F32:
            name = "sitofp" if signed else "uitofp"
        else:
            name = ("sext" if signed else "zext") if wider else "trunc"
        return Value(getattr(builder(), name)(self.llvm, type_of(element, self.lanes)))


def constant(element: Type, numbers: float | np.ndarray, lanes: int = 0) -> Value:
    """Return a constant: a vector of an array's numbers, or one number in `lanes` lanes (a scalar if 0)."""
    number = float if element == F32 else int
    if isinstance(numbers, np.ndarray):
        return Value(ir.Constant(type_of(element, len(numbers)), [number(each) for each in numbers]))
    return Value(ir.Constant(type_of(element, lanes), [number(numbers)] * lanes if lanes else number(numbers)))


def index(number: Index) -> Value:
    """Return a Python int as an i64 constant, and a `Value` unchanged."""
    return number if isinstance(number, Value) else constant(I64, number)


def vector(scalars: Sequence[Value]) -> Value:
    """Build a vector with one of these scalars in each lane."""
    result = ir.Constant(type_of(scalars[0].element, len(scalars)), ir.Undefined)
    for lane, scalar in enumerate(scalars):
        result = builder().insert_element(result, scalar.llvm, I32(lane))
    return Value(result)


def shuffle(first: Value, second: Value, lanes: np.ndarray) -> Value:
    """Return a vector of the chosen lanes, which are numbered through `first` and then through `second`."""
    return Value(builder().shuffle_vector(first.llvm, second.llvm, constant(I32, lanes).llvm))


def join(parts: Sequence[Value]) -> Value:
    """Concatenate vectors."""
    if len(parts) == 1:
        return parts[0]
    left = join(parts[: len(parts) // 2])
    right = join(parts[len(parts) // 2 :])
    lanes = max(left.lanes, right.lanes)  # LLVM shuffles only vectors of equal length
    padded = [part[np.arange(lanes) % part.lanes] for part in (left, right)]
    return shuffle(padded[0], padded[1], np.r_[: left.lanes, lanes : lanes + right.lanes])


def select(condition: Value, chosen: Value, otherwise: Operand) -> Value:
    """Return `chosen` in the lanes where `condition` holds and `otherwise` in the rest, without a branch."""
    return Value(builder().select(condition.llvm, chosen.llvm, chosen.like(otherwise).llvm))


def any_of(mask: Value) -> Value:
    """Return a scalar condition that holds if any lane of `mask` is set."""
    return ~Value(builder().bitcast(mask.llvm, ir.IntType(mask.lanes))).equals(0)


def maximum(first: Value, second: Value | float) -> Value:
    """Return the larger value in each lane. A NaN in `first` is kept."""
    return select(first < second, first.like(second), first)


def minimum(first: Value, second: Value | float) -> Value:
    """Return the smaller value in each lane. A NaN in `first` is kept."""
    return select(first > second, first.like(second), first)


def call(name: str, result: Type, *arguments: "Value | Pointer") -> Value:
    """Emit a call to the LLVM intrinsic `name`, whose return type is `result`."""
    module = builder().module
    operands = [argument.llvm for argument in arguments]
    signature = ir.FunctionType(result, [operand.type for operand in operands])
    return Value(builder().call(module.globals.get(name) or ir.Function(module, signature, name), operands))


def call_at(address: Value, *words: Index) -> None:
    """Emit a call to the native function at a run-time address, with i64 arguments."""
    function = builder().inttoptr(address.llvm, ir.FunctionType(ir.VoidType(), [I64] * len(words)).as_pointer())
    builder().call(function, [index(word).llvm for word in words])


def _suffix(element: Type, lanes: int) -> str:
    """Return a type's suffix in the names of LLVM intrinsics, such as `v8f32`."""
    return (f"v{lanes}" if lanes else "") + element.intrinsic_name


def fma(first: Value, second: Operand, addend: Operand) -> Value:
    """Return first * second + addend, as a fused multiply-add where the CPU has one."""
    name = f"llvm.fmuladd.{_suffix(F32, first.lanes)}"
    return call(name, first.llvm.type, first, first.like(second), first.like(addend))


def sqrt(value: Value) -> Value:
    return call(f"llvm.sqrt.{_suffix(F32, value.lanes)}", value.llvm.type, value)


class Pointer:
    """A run-time address and the type of its elements. Offsets count elements, and nothing need be aligned."""

    def __init__(self, llvm: ir.Value, element: Type) -> None:
        self.llvm = builder().bitcast(llvm, element.as_pointer())
        self.element = element

    @staticmethod
    def at(address: Value, element: Type) -> "Pointer":
        """Return a pointer to the address that an i64 value holds."""
        return Pointer(builder().inttoptr(address.llvm, element.as_pointer()), element)

    @property
    def address(self) -> Value:
        """The address as an i64 value."""
        return Value(builder().ptrtoint(self.llvm, I64))

    def view(self, element: Type) -> "Pointer":
        """Return a pointer to the same address with another element type."""
        return Pointer(self.llvm, element)

    def __add__(self, offset: Index) -> "Pointer":
        return Pointer(builder().gep(self.llvm, [index(offset).llvm]), self.element)

    def __getitem__(self, offset: Index) -> Value:
        return self.load(offset, 0)

    def __setitem__(self, offset: Index, value: Value) -> None:
        self.store(offset, value)

    def load(self, offset: Index, lanes: int, mask: Value | None = None) -> Value:
        """Load a vector, or a scalar if `lanes` is 0. Lanes that `mask` leaves out are not read, and hold zero."""
        source = (self + offset).view(type_of(self.element, lanes))
        if mask is None:
            return Value(builder().load(source.llvm, align=1))
        name = f"llvm.masked.load.{_suffix(self.element, lanes)}.p0"
        zeros = constant(self.element, 0, lanes)
        return call(name, zeros.llvm.type, source, constant(I32, 1), mask, zeros)

    def store(self, offset: Index, value: Value, mask: Value | None = None) -> None:
        """Store a scalar or a vector. Lanes that `mask` leaves out are not written."""
        target = (self + offset).view(value.llvm.type)
        if mask is None:
            builder().store(value.llvm, target.llvm, align=1)
        else:
            name = f"llvm.masked.store.{_suffix(value.element, value.lanes)}.p0"
            call(name, ir.VoidType(), value, target, constant(I32, 1), mask)

    def load_acquire(self, offset: Index) -> Value:
        """Load an i64 atomically. All that a thread wrote before it released this value is then visible."""
        return Value(builder().load_atomic((self + offset).llvm, "acquire", 8))

    def store_release(self, offset: Index, value: Index) -> None:
        builder().store_atomic(index(value).llvm, (self + offset).llvm, "release", 8)

    def add_atomically(self, offset: Index, amount: Index) -> Value:
        """Add to an i64 atomically, and return what it was before."""
        return Value(builder().atomic_rmw("add", (self + offset).llvm, index(amount).llvm, "acq_rel"))

    def compare_and_swap(self, offset: Index, old: Value, new: Value) -> Value:
        """Set an i64 to `new` atomically if it equals `old`, and return whether it did."""
        outcome = builder().cmpxchg((self + offset).llvm, old.llvm, new.llvm, "acq_rel", "acquire")
        return Value(builder().extract_value(outcome, 1))

    def prefetch(self, size: int = 1, locality: int = 3) -> None:
        """Prefetch the next `size` bytes into the L1 cache (`locality` 3) or L2 (2). Any address is allowed."""
        for offset in range(0, size, 64):
            hints = (constant(I32, hint) for hint in (0, locality, 1))
            call("llvm.prefetch.p0", ir.VoidType(), self.view(I8) + offset, *hints)


def look_up_words(table: np.ndarray, indexes: Sequence[Value]) -> Iterator[Value]:
    """Gather table[index] for each i32 lane of each vector. The table is embedded in the code, and not bounds-checked.

    The indexes go through the stack. On Zen 3 that makes GEMV a third faster than extracting each from its vector.
    """
    module = builder().module
    name = f"table_{zlib.crc32(table.tobytes()):x}"
    if name not in module.globals:
        stored = ir.GlobalVariable(module, ir.ArrayType(I32, len(table)), name)
        stored.initializer = stored.value_type(table.tolist())
        stored.global_constant = True
        stored.linkage = "private"
    words = Pointer(module.globals[name], I32)
    lanes = indexes[0].lanes
    stack = local(I32, len(indexes) * lanes)
    for number, each in enumerate(indexes):
        stack.store(number * lanes, each)
    # Empty assembly hides the address, or LLVM would turn the loads back into extractions from the vectors.
    hidden = builder().asm(ir.FunctionType(I64, [I64]), "", "=r,0,~{memory}", [stack.address.llvm], True)
    stack = Pointer.at(Value(hidden), I32)
    for first in range(0, len(indexes) * lanes, lanes):
        yield vector([words[stack[first + lane].to(I64, signed=False)] for lane in range(lanes)])


class Variable:
    """A mutable run-time value, for what changes inside a `loop` or a `when`.

    It lives in a register, unless `place` gives it an address in memory.
    """

    def __init__(self, initial: Value, place: Pointer | None = None) -> None:
        block = builder().block
        builder().position_at_start(builder().function.entry_basic_block)
        self._slot = builder().alloca(initial.llvm.type)
        builder().position_at_end(block)
        if place:
            self._slot = place.view(initial.llvm.type).llvm
        self.value = initial

    @property
    def value(self) -> Value:
        """The current value. Reading it emits a load and assigning to it a store, which LLVM normally removes."""
        return Value(builder().load(self._slot, align=1))

    @value.setter
    def value(self, new: Value) -> None:
        builder().store(new.llvm, self._slot, align=1)


@contextmanager
def as_long_as(condition: Callable[[], Value]) -> Iterator[None]:
    """Emit a run-time `while`. Python runs the body once, to emit it, and LLVM is told not to unroll it."""
    emit = builder()
    test, body, after = (emit.append_basic_block(name) for name in ("test", "body", "after"))
    emit.branch(test)
    emit.position_at_end(test)
    emit.cbranch(condition().llvm, body, after)
    emit.position_at_end(body)
    yield
    emit.branch(test).set_metadata("llvm.loop", _no_unrolling(emit.module))
    emit.position_at_end(after)


def loop(start: Index, stop: Index, step: Index = 1) -> Iterator[Value]:
    """Emit a run-time loop over a range: `for i in loop(start, stop, step)`."""
    counter = Variable(index(start))
    with as_long_as(lambda: counter.value < stop):
        yield counter.value
        counter.value += step


def _no_unrolling(module: ir.Module) -> ir.MDValue:
    """Return the LLVM loop metadata that disables unrolling."""
    hint = module.add_metadata([ir.MetaDataString(module, "llvm.loop.unroll.disable")])
    node = ir.MDValue(module, [], name=str(len(module.metadata)))
    node.operands = (node, hint)  # a loop's metadata must start with itself
    return node


@contextmanager
def when(condition: Value) -> Iterator[None]:
    """Emit a run-time `if`: the code emitted inside `with when(condition)` runs only if the condition holds."""
    with builder().if_then(condition.llvm):
        yield


def cases(value: Value, choices: Iterable[int]) -> Iterator[int]:
    """Emit a run-time switch: the body is emitted for each choice, and runs for the one that equals `value`."""
    for choice in choices:
        with when(value.equals(choice)):
            yield choice


def local(element: Type, count: int) -> Pointer:
    """Reserve `count` elements on the stack, uninitialized and aligned to a cache line."""
    with builder().goto_entry_block():
        slot = builder().alloca(element, count)
    slot.align = 64
    return Pointer(slot, element)


def align_stack() -> None:
    """Force the stack frame to be aligned to a cache line.

    LLVM spills vectors to unaligned slots unless something on the stack demands more. On Zen 5, spills that straddled
    cache lines made a matmul 40% slower in some runs.
    """
    local(I8, 1).prefetch()  # the prefetch keeps the aligned slot from being optimized away


def keep_order() -> None:
    """Emit a compiler barrier, across which no load or store moves.

    Between unrolled steps, it makes each step hold only its own operands in registers.
    """
    builder().fence("seq_cst", "singlethread")  # constrains only the compiler, and becomes no machine instruction


def first_lanes(count: Value, lanes: int) -> Value:
    """Return a mask of `lanes` lanes in which the first `count` are set."""
    return constant(I32, np.arange(lanes)) < count.to(I32)


def vectors(length: Value, lanes: int) -> Iterator[tuple[Value, Value | None]]:
    """Emit a loop over `length` elements, `lanes` at a time, with a masked tail.

    The body is emitted twice: with (offset, None) for the whole vectors, then with (offset, mask) for the remainder.
    """
    whole = length // lanes * lanes
    for offset in loop(0, whole, lanes):
        yield offset, None
    with when(whole < length):
        yield whole, first_lanes(length - whole, lanes)


# Annotations for a kernel's run-time parameters: two scalars and three pointers. A NamedTuple of them works too.
Int: TypeAlias = Annotated[Value, I64]
Float: TypeAlias = Annotated[Value, F32]
Bytes: TypeAlias = Annotated[Pointer, I8]
Ints: TypeAlias = Annotated[Pointer, I64]
Floats: TypeAlias = Annotated[Pointer, F32]


class Rows(NamedTuple):
    """A kernel parameter for a 2-D float32 array. Each row is contiguous, and rows start `stride` elements apart."""

    data: Floats
    stride: Int
    height: Int
    width: Int

    def row(self, number: Index) -> Pointer:
        """Return a pointer to the start of a row."""
        return self.data + self.stride * number
