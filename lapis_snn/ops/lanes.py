"""Vectors of signed integers for numba kernels, of any width and any number of lanes.

They have ``+ - * & ^ << >>``, with another vector or a number on the right, and wrap around on
overflow. LLVM spreads a long vector over several registers. A step that is handed a vector
``like`` is compiled for that type, so one step serves every width. Positions count elements from
the start of a contiguous array, and nothing here checks them.
"""

import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable
from numpy import ndarray

from lapis_snn.ops.jit import allocating_step
from lapis_snn.ops.llvm import (
    INSTRUCTION_SET,
    REGISTER,
    broadcast,
    call,
    constant,
    join,
    lanewise,
    pointer,
    shuffle,
    split,
)

#: Bytes along each side of the square that `transpose_square` mirrors.
SQUARE = 16
CACHE_LINE = 64

_I32 = ir.IntType(32)


class Lanes(types.Type):
    def __init__(self, bits: int, count: int) -> None:
        super().__init__(f"int{bits}x{count}")
        self.bits, self.count = bits, count

    @property
    def llvm(self) -> Any:
        return ir.VectorType(ir.IntType(self.bits), self.count)


@register_model(Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, lanes: Lanes) -> None:
        super().__init__(manager, lanes, lanes.llvm)


def instruction(define: Callable[..., Any]) -> Any:
    """Make ``define`` callable in a kernel.

    It gets a typing context and its arguments' types, and returns a signature and
    ``emit(context, builder, signature, values)``.
    """
    return intrinsic(prefer_literal=True)(define)


def resize(builder: Any, x: Any, kind: Any, signed: bool = True) -> Any:
    """An integer, or each lane of a vector, at the width of ``kind``."""
    have, want = (getattr(y, "element", y).width for y in (x.type, kind))
    if have == want:
        return x
    if have > want:
        return builder.trunc(x, kind)
    return builder.sext(x, kind) if signed else builder.zext(x, kind)


def address(context: Any, builder: Any, kind: Any, array: Any, position: Any, count: int) -> Any:
    """A pointer to ``count`` elements of an array, as a vector."""
    element = context.get_data_type(kind.dtype)
    first = pointer(builder, context.make_array(kind)(context, builder, array), element, position)
    return builder.bitcast(first, ir.VectorType(element, count).as_pointer())


def _register_operator(function: Callable[..., Any], opcode: str) -> None:
    @type_callable(function)
    def infer(context: Any) -> Callable[..., Any]:
        return lambda a, b: (
            a if isinstance(a, Lanes) and (a == b or isinstance(b, types.Integer)) else None
        )

    @lower_builtin(function, Lanes, Lanes)
    @lower_builtin(function, Lanes, types.Integer)
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        left, right = values
        if not isinstance(signature.args[1], Lanes):
            number = resize(builder, right, left.type.element, signature.args[1].signed)
            right = broadcast(builder, number, left.type.count)
        return getattr(builder, opcode)(left, right)


_OPCODES = {
    "add": "add",
    "sub": "sub",
    "mul": "mul",
    "and": "and_",
    "xor": "xor",
    "lshift": "shl",
    "rshift": "ashr",
}
for _name, _opcode in _OPCODES.items():
    _register_operator(getattr(operator, f"__{_name}__"), _opcode)
    _register_operator(getattr(operator, f"__i{_name}__"), _opcode)


@instruction
def zeros(typing: Any, array: Any, size: Any) -> Any:
    """``size`` bytes of zeros, in lanes as wide as the array's elements. ``size`` is a constant."""
    if not isinstance(size, types.IntegerLiteral):
        return None
    result = Lanes(array.dtype.bitwidth, 8 * size.literal_value // array.dtype.bitwidth)
    return result(array, size), lambda *_: result.llvm(None)


@instruction
def length(typing: Any, x: Any) -> Any:
    return types.intp(x), lambda context, *_: context.get_constant(types.intp, x.count)


@instruction
def bits(typing: Any, x: Any) -> Any:
    """The width of a lane."""
    return types.intp(x), lambda context, *_: context.get_constant(types.intp, x.bits)


@instruction
def load(typing: Any, array: Any, position: Any, like: Any) -> Any:
    """The bytes from ``position`` on, as a vector of the type of ``like``."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        source = address(context, builder, array, values[0], values[1], 1)
        return builder.load(builder.bitcast(source, like.llvm.as_pointer()), align=1)

    return like(array, types.intp, like), emit


@instruction
def word_at(typing: Any, array: Any, position: Any) -> Any:
    """Four bytes as one number, the first of them lowest."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        source = address(context, builder, array, values[0], values[1], 1)
        word = builder.load(builder.bitcast(source, _I32.as_pointer()), align=1)
        return builder.zext(word, ir.IntType(64))

    return types.int64(array, types.intp), emit


@instruction
def store(typing: Any, array: Any, position: Any, x: Any) -> Any:
    """Write each lane to one element, at the array's width."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        target = address(context, builder, array, values[0], values[1], x.count)
        kind = ir.VectorType(ir.IntType(array.dtype.bitwidth), x.count)
        builder.store(resize(builder, values[2], kind), target, align=1)

    return types.void(array, types.intp, x), emit


def _each_way(
    context: Any, builder: Any, kind: Any, array: Any, position: Any, lanes: Lanes
) -> Iterator[tuple[Any, Any]]:
    """Emit a branch for a whole vector, and one for a row's end.

    It yields the vector's address, with None and then with a mask. The row is read as elements of
    the lanes' width, whatever its own type is.
    """
    row, element = context.make_array(kind)(context, builder, array), ir.IntType(lanes.bits)
    size = builder.udiv(row.nitems, row.nitems.type(lanes.bits // kind.dtype.bitwidth))
    place = builder.bitcast(pointer(builder, row, element, position), lanes.llvm.as_pointer())
    left = builder.sub(size, position)
    with builder.if_else(builder.icmp_signed(">=", left, left.type(lanes.count)), True) as branches:
        with branches[0]:
            yield place, None
        with branches[1]:
            lefts = broadcast(builder, builder.trunc(left, _I32), lanes.count)
            yield place, builder.icmp_signed("<", lefts.type(list(range(lanes.count))), lefts)


def _take(context: Any, builder: Any, kind: Any, array: Any, position: Any, lanes: Lanes) -> Any:
    found = cgutils.alloca_once(builder, lanes.llvm)
    name = f"llvm.masked.load.v{lanes.count}i{lanes.bits}.p0"
    for source, mask in _each_way(context, builder, kind, array, position, lanes):
        if mask is None:
            x = builder.load(source, align=1)
        else:
            x = call(builder, name, lanes.llvm, source, _I32(1), mask, lanes.llvm(None))
        builder.store(x, found)
    return builder.load(found)


def _put(context: Any, builder: Any, kind: Any, array: Any, position: Any, x: Any, to: int) -> None:
    lanes = Lanes(to, x.type.count)
    name, resized = f"llvm.masked.store.v{lanes.count}i{to}.p0", resize(builder, x, lanes.llvm)
    for target, mask in _each_way(context, builder, kind, array, position, lanes):
        if mask is None:
            builder.store(resized, target, align=1)
        else:
            call(builder, name, ir.VoidType(), resized, target, _I32(1), mask)


def _each_size(builder: Any, size: Any, sizes: list[int]) -> Iterator[int]:
    """Emit a branch for each size in bytes, and yield its bits. The last is the default."""
    if len(sizes) == 1:
        yield 8 * sizes[0]
        return
    with builder.if_else(builder.icmp_signed("==", size, size.type(sizes[0]))) as branches:
        with branches[0]:
            yield 8 * sizes[0]
        with branches[1]:
            yield from _each_size(builder, size, sizes[1:])


@instruction
def take(typing: Any, row: Any, position: Any, like: Any) -> Any:
    """As many signed elements as ``like`` has lanes, at their own width; 0 past the row's end."""
    result = Lanes(row.dtype.bitwidth, like.count)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _take(context, builder, row, values[0], values[1], result)

    return result(row, types.intp, like), emit


@instruction
def put(typing: Any, row: Any, position: Any, x: Any) -> Any:
    """`store`, as far as the row goes."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        _put(context, builder, row, values[0], values[1], values[2], row.dtype.bitwidth)

    return types.void(row, types.intp, x), emit


@instruction
def take_sized(typing: Any, row: Any, size: Any, position: Any, like: Any) -> Any:
    """`take` from bytes that hold uint8, int32 or int64 by ``size``, at the width of ``like``."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        found = cgutils.alloca_once(builder, like.llvm)
        for width in _each_size(builder, values[1], [4, 8, 1]):
            x = _take(context, builder, row, values[0], values[2], Lanes(width, like.count))
            builder.store(resize(builder, x, like.llvm, signed=width > 8), found)
        return builder.load(found)

    return like(row, types.intp, types.intp, like), emit


@instruction
def put_sized(typing: Any, row: Any, size: Any, position: Any, x: Any) -> Any:
    """`put` into bytes that hold int32 or int64."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        for width in _each_size(builder, values[1], [4, 8]):
            _put(context, builder, row, values[0], values[2], values[3], width)

    return types.void(row, types.intp, types.intp, x), emit


def _permutes(array: Any) -> bool:
    return INSTRUCTION_SET != "portable" and array.dtype.bitwidth == 32


@instruction
def picked_from(typing: Any, array: Any) -> Any:
    """Among how many of the array's elements `pick` chooses."""
    count = REGISTER // 4 if _permutes(array) else 512
    return types.intp(array), lambda context, *_: context.get_constant(types.intp, count)


@instruction
def pick(typing: Any, array: Any, first: Any, places: Any) -> Any:
    """In each lane, ``array[first + places % picked_from(array)]``."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        if _permutes(array):
            name = "avx512.permvar.si.512" if INSTRUCTION_SET == "avx512" else "avx2.permd"
            table = builder.load(
                address(context, builder, array, values[0], values[1], REGISTER // 4), align=1
            )
            parts = split(builder, values[2], 4 * places.count // REGISTER)
            return join(
                builder, [call(builder, f"llvm.x86.{name}", x.type, table, x) for x in parts]
            )
        data, found = context.make_array(array)(context, builder, values[0]), values[2]
        for lane in map(_I32, range(places.count)):
            place = resize(builder, builder.extract_element(values[2], lane), values[1].type)
            place = builder.add(values[1], builder.and_(place, place.type(511)))
            x = builder.load(pointer(builder, data, places.llvm.element, place))
            found = builder.insert_element(found, x, lane)
        return found

    return places(array, types.intp, places), emit


@instruction
def least(typing: Any, x: Any) -> Any:
    """The smallest lane."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        name = f"llvm.vector.reduce.smin.v{x.count}i{x.bits}"
        return resize(builder, call(builder, name, x.llvm.element, *values), ir.IntType(64))

    return types.int64(x), emit


@instruction
def fit(typing: Any, x: Any, like: Any) -> Any:
    """``x`` at the width of ``like``. What is too large for it becomes the nearest that fits."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        held, limit = values[0], 2 ** (like.bits - 1)
        if x.bits > like.bits:
            held = lanewise(builder, "smax", held, constant(x.llvm, -limit))
            held = lanewise(builder, "smin", held, constant(x.llvm, limit - 1))
        return resize(builder, held, like.llvm)

    return like(x, like), emit


@instruction
def if_at_least(typing: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.select(builder.icmp_signed(">=", *values[:2]), *values[2:])

    return then(a, a, then, then), emit


@instruction
def any_negative(typing: Any, x: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        signs = builder.bitcast(
            builder.icmp_signed("<", values[0], x.llvm(None)), ir.IntType(x.count)
        )
        return builder.icmp_unsigned("!=", signs, signs.type(0))

    return types.boolean(x), emit


@instruction
def paired(typing: Any, x: Any) -> Any:
    """The same bits in half as many lanes. An even lane becomes the low half of a pair."""
    result = Lanes(2 * x.bits, x.count // 2)
    return result(x), lambda _, builder, __, values: builder.bitcast(values[0], result.llvm)


@instruction
def unpaired(typing: Any, x: Any) -> Any:
    result = Lanes(x.bits // 2, 2 * x.count)
    return result(x), lambda _, builder, __, values: builder.bitcast(values[0], result.llvm)


def _interleave(builder: Any, even: Any, odd: Any) -> Any:
    count = even.type.count
    return shuffle(builder, even, odd, [i // 2 + i % 2 * count for i in range(2 * count)])


@instruction
def interleave(typing: Any, even: Any, odd: Any) -> Any:
    result = Lanes(even.bits, 2 * even.count)
    return result(even, even), lambda _, builder, __, values: _interleave(builder, *values)


@instruction
def deinterleave(typing: Any, low: Any, high: Any) -> Any:
    """The even lanes of the two vectors in a row, and the odd ones."""
    result = types.UniTuple(low, 2)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        halves = [
            shuffle(builder, values[0], values[1], range(first, 2 * low.count, 2))
            for first in (0, 1)
        ]
        return context.make_tuple(builder, result, halves)

    return result(low, low), emit


@instruction
def transpose_square(
    typing: Any, source: Any, first: Any, pitch: Any, target: Any, at: Any, target_pitch: Any
) -> Any:
    """Mirror a square whose rows are `SQUARE` bytes long, and lie a pitch apart.

    What is mirrored are the target's elements, which may hold several of the source's.
    """
    side = 8 * SQUARE // target.dtype.bitwidth
    line = ir.VectorType(ir.IntType(target.dtype.bitwidth), side)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        def lines_of(kind: Any, array: Any, start: Any, step: Any) -> list[Any]:
            starts = (builder.add(start, builder.mul(step, step.type(i))) for i in range(side))
            found = (address(context, builder, kind, array, start, 1) for start in starts)
            return [builder.bitcast(place, line.as_pointer()) for place in found]

        lines = [builder.load(place, align=1) for place in lines_of(source, *values[:3])]
        # Each perfect shuffle turns the bits of (row, column) by one place.
        for _ in range(side.bit_length() - 1):
            pairs = zip(lines[: side // 2], lines[side // 2 :], strict=True)
            lines = [
                half for pair in pairs for half in split(builder, _interleave(builder, *pair), 2)
            ]
        for mirrored, place in zip(lines, lines_of(target, *values[3:]), strict=True):
            builder.store(mirrored, place, align=1)

    return types.void(source, types.intp, types.intp, target, types.intp, types.intp), emit


@instruction
def spare_registers(typing: Any, array: Any) -> Any:
    """For a loop that needs them all: LLVM neither unrolls it, nor keeps ``array`` in registers."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        # No instruction at all, but for all that LLVM knows it changes the array.
        data = context.make_array(array)(context, builder, values[0]).data
        builder.asm(ir.FunctionType(ir.VoidType(), [data.type]), "", "r,~{memory}", [data], True)

    return types.void(array), emit


@allocating_step
def aligned_zeros(size: int, dtype: Any) -> ndarray:
    """Zeros that start on a cache line, so that no vector straddles two."""
    memory = np.zeros(size + CACHE_LINE, dtype)
    start = -np.intp(memory.ctypes.data) % CACHE_LINE // memory.itemsize
    return memory[start : start + size]
