"""Vectors of ``LANES`` float64 values for numba kernels. Nothing here checks an index.

A *panel* is a C-contiguous float64 array shaped ``[rows, LANES]``.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, register_model

from lapis_snn.ops.jit import allocating_step, step
from lapis_snn.ops.llvm import REGISTER, broadcast, constant, lanewise, pointer, shuffle, split

#: Four registers, so that one works while another waits for its last result.
LANES = 4 * REGISTER // 8

_SQUARE = 8
_DOUBLES = ir.VectorType(ir.DoubleType(), LANES)


class _Doubles(types.Type):
    pass


@register_model(_Doubles)
class _DoublesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: _Doubles) -> None:
        super().__init__(manager, kind, _DOUBLES)


_doubles = _Doubles(f"float64x{LANES}")
# Numba's stubs do not know that a kernel calls an intrinsic without its first argument.
_instruction: Any = intrinsic


def _address(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    panel = context.make_array(signature.args[0])(context, builder, values[0])
    return pointer(builder, panel, _DOUBLES, values[1])


@allocating_step
def new_panel(rows: int) -> Any:
    """It starts on a cache line, and holds no values yet."""
    memory = np.empty((rows + 1) * LANES)
    start = -np.intp(memory.ctypes.data // 8) % 8
    return memory[start : start + rows * LANES].reshape(rows, LANES)


@_instruction
def zeros(typing: Any) -> Any:
    return _doubles(), lambda *_: constant(_DOUBLES, 0)


@_instruction
def row(typing: Any, panel: Any, index: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(_address(context, builder, signature, values), align=8)

    return _doubles(panel, types.intp), emit


@_instruction
def set_row(typing: Any, panel: Any, index: Any, x: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.store(values[2], _address(context, builder, signature, values), align=8)

    return types.none(panel, types.intp, x), emit


@_instruction
def times(typing: Any, x: Any, factor: Any) -> Any:
    """``x * factor``, for one number as the factor."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.fmul(values[0], broadcast(builder, values[1], LANES))

    return x(x, types.float64), emit


@_instruction
def add_times(typing: Any, sums: Any, x: Any, factor: Any) -> Any:
    """``sums + x * factor``."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        factors = broadcast(builder, values[2], LANES)
        return lanewise(builder, "fmuladd", values[1], factors, values[0])

    return x(sums, x, types.float64), emit


@_instruction
def dot(typing: Any, x: Any, y: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        terms = builder.fmul(*values)
        while terms.type.count > 1:
            terms = builder.fadd(*split(builder, terms, 2))
        return builder.extract_element(terms, ir.IntType(32)(0))

    return types.float64(x, y), emit


@step
def transpose(source: Any, target: Any) -> None:
    """``target[j, i] = source[i, j]`` wherever both have a place, for C-contiguous floats."""
    rows, columns = min(len(source), target.shape[1]), min(source.shape[1], len(target))
    whole_rows, whole_columns = rows - rows % _SQUARE, columns - columns % _SQUARE
    for i in range(0, whole_rows, _SQUARE):
        for j in range(0, whole_columns, _SQUARE):
            _transpose_square(source, target, i, j)
    for i in range(rows):
        for j in range(whole_columns if i < whole_rows else 0, columns):
            target[j, i] = source[i, j]


@_instruction
def _transpose_square(typing: Any, source: Any, target: Any, i: Any, j: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        def lines(side: int, first: Any, column: Any) -> list[Any]:
            kind = signature.args[side]
            array = context.make_array(kind)(context, builder, values[side])
            element, width = (
                context.get_data_type(kind.dtype),
                builder.extract_value(array.shape, 1),
            )
            corner = pointer(
                builder, array, element, builder.add(builder.mul(first, width), column)
            )
            starts = (
                builder.gep(corner, [builder.mul(width, width.type(n))]) for n in range(_SQUARE)
            )
            return [
                builder.bitcast(x, ir.VectorType(element, _SQUARE).as_pointer()) for x in starts
            ]

        square = [builder.load(line, align=1) for line in lines(0, values[2], values[3])]
        for line, x in zip(lines(1, values[3], values[2]), mirrored(builder, square), strict=True):
            if source.dtype != target.dtype:
                convert = builder.fpext if target.dtype == types.float64 else builder.fptrunc
                x = convert(x, ir.VectorType(context.get_data_type(target.dtype), _SQUARE))
            builder.store(x, line, align=1)

    def mirrored(builder: Any, square: list[Any]) -> list[Any]:
        # Interleaving the two halves, once for each bit of an index, swaps rows and columns.
        half = _SQUARE // 2
        for _ in range(half.bit_length()):
            square = [
                shuffle(
                    builder,
                    square[n],
                    square[n + half],
                    [start + lane // 2 + lane % 2 * _SQUARE for lane in range(_SQUARE)],
                )
                for n in range(half)
                for start in (0, half)
            ]
        return square

    return types.none(source, target, types.intp, types.intp), emit
