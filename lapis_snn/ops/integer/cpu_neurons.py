"""Neurons whose thresholds are evenly spaced, as a CPU kernel that divides."""

from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numpy import ndarray
from torch import Tensor

from lapis_snn.ops.charges import STRIP, STRIP_BYTES, Charge, Later
from lapis_snn.ops.integer import reference
from lapis_snn.ops.jit import lean_kernel
from lapis_snn.ops.lanes import Lanes, instruction, put, take, take_sized, zeros
from lapis_snn.ops.llvm import broadcast, constant

# Up to here, a quotient in float64 stays nearer than half an integer of its numerator.
_ROUNDS_EXACTLY_BELOW = 2**49


def floor_to_codes(membrane: Charge, threshold: Tensor, window: int, head_start: Tensor) -> Later:
    """As the reference's."""
    x = Charge.of(membrane, threshold.shape, head_start.shape).unrectified()
    thresholds, bias = x.layout.by_column(threshold), x.bias + x.layout.by_column(head_start)
    # A sum far beyond this gives the lowest or the highest code, however it is rounded.
    if (abs(bias) + (window + 1.0) * thresholds).max(initial=0) >= _ROUNDS_EXACTLY_BELOW:
        whole, constants = x.tensor(), (threshold, window, head_start)
        return whole._replace(
            dtype=torch.uint8,
            read=lambda data: reference.floor_to_codes(whole.read(data), *constants),
        )
    line = [part.view(np.int64) for part in (x.gain / thresholds, (bias + 0.5) / thresholds)]
    return x.fired(_floor, lambda _: (*line, float(window)))


@lean_kernel
def _floor(
    sums: ndarray,
    size: int,
    top: int,
    left: int,
    right: int,
    slopes: ndarray,
    offsets: ndarray,
    window: float,
    codes: ndarray,
) -> None:
    wide = zeros(slopes, STRIP_BYTES)
    narrow = _floor_of_line(wide, wide, wide, window)
    for row in range(len(sums)):
        found, into = sums[row], codes[top + row, :right]
        for at in range(left, right, STRIP):
            slope, offset = take(slopes, at, wide), take(offsets, at, wide)
            # AVX2 converts int32 in vectors, but int64 one by one.
            if size == 8:
                code = _floor_of_line(take_sized(found, 8, at - left, wide), slope, offset, window)
            else:
                x = take_sized(found, size, at - left, narrow)
                code = _floor_of_line(x, slope, offset, window)
            put(into, at, code)


@instruction
def _floor_of_line(typing: Any, x: Any, slope: Any, offset: Any, top: Any) -> Any:
    """``clamp(floor(x * slope + offset), 0, top)``. The two constants hold the bits of float64."""
    result, doubles = Lanes(32, x.count), ir.VectorType(ir.DoubleType(), x.count)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        factor, term = (builder.bitcast(y, doubles) for y in values[1:3])
        level = builder.fadd(builder.fmul(builder.sitofp(values[0], doubles), factor), term)
        limits = constant(doubles, 0.0), broadcast(builder, values[3], x.count)
        for within, limit in zip("><", limits, strict=True):
            level = builder.select(builder.fcmp_ordered(within, level, limit), level, limit)
        return builder.fptosi(level, result.llvm)

    return result(x, slope, offset, types.float64), emit
