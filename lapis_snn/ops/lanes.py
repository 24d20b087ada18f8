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
from lapis_snn.ops.llvm import broadcast, call, constant, lanewise, pointer, shuffle, split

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
    if have >= want:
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
def twice_as_wide(typing: Any, array: Any) -> Any:
    """The dtype that holds two of the array's elements."""
    result = types.DType(types.Integer.from_bitwidth(2 * array.dtype.bitwidth))
    return result(array), lambda context, *_: context.get_dummy_value()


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
def store(typing: Any, array: Any, position: Any, x: Any) -> Any:
    """Write each lane to one element, at the array's width."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        target = address(context, builder, array, values[0], values[1], x.count)
        kind = ir.VectorType(ir.IntType(array.dtype.bitwidth), x.count)
        builder.store(resize(builder, values[2], kind), target, align=1)

    return types.void(array, types.intp, x), emit


def _each_way(context: Any, builder: Any, kind: Any, values: Any, count: int) -> Iterator[Any]:
    """Emit a branch for a whole vector, and one for a row's end. Yields None, and then a mask."""
    size = context.make_array(kind)(context, builder, values[0]).nitems
    left = builder.sub(size, values[1])
    with builder.if_else(builder.icmp_signed(">=", left, left.type(count)), True) as branches:
        with branches[0]:
            yield None
        with branches[1]:
            lefts = broadcast(builder, builder.trunc(left, _I32), count)
            yield builder.icmp_signed("<", lefts.type(list(range(count))), lefts)


@instruction
def take(typing: Any, row: Any, position: Any, like: Any) -> Any:
    """As many signed elements as ``like`` has lanes, at their own width; 0 past the row's end."""
    result = Lanes(row.dtype.bitwidth, like.count)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        source = address(context, builder, row, values[0], values[1], like.count)
        found = cgutils.alloca_once(builder, result.llvm)
        name = f"llvm.masked.load.v{result.count}i{result.bits}.p0"
        for mask in _each_way(context, builder, row, values, like.count):
            if mask is None:
                x = builder.load(source, align=1)
            else:
                x = call(builder, name, result.llvm, source, _I32(1), mask, result.llvm(None))
            builder.store(x, found)
        return builder.load(found)

    return result(row, types.intp, like), emit


@instruction
def put(typing: Any, row: Any, position: Any, x: Any) -> Any:
    """`store`, as far as the row goes."""
    stored = Lanes(row.dtype.bitwidth, x.count)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        target = address(context, builder, row, values[0], values[1], x.count)
        resized = resize(builder, values[2], stored.llvm)
        name = f"llvm.masked.store.v{stored.count}i{stored.bits}.p0"
        for mask in _each_way(context, builder, row, values, x.count):
            if mask is None:
                builder.store(resized, target, align=1)
            else:
                call(builder, name, ir.VoidType(), resized, target, _I32(1), mask)

    return types.void(row, types.intp, x), emit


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
