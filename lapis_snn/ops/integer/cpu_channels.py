"""Products in which each neuron reads one channel: depthwise convolutions, and gates."""

from typing import Any

import numpy as np
from numpy import ndarray
from torch import Tensor

from lapis_snn.ops.charges import STRIP, Charge, Later, Layout, Source
from lapis_snn.ops.fields import Windows, channel_fields
from lapis_snn.ops.jit import kernel, lean_kernel, step
from lapis_snn.ops.lanes import aligned_zeros, fit, load, store, take, take_sized, zeros

_CHANNELS, _ROWS, _MOST_ROWS = 32, 4, 1024
#: Their bytes in int32.
_LINE, _STRIP_OF_SUMS = 4 * _CHANNELS, 4 * STRIP


def weigh_channels(codes: Later, weights: ndarray, windows: Windows, fill: ndarray) -> Source:
    """`weigh` for weights ``[channels, copies, taps]``."""
    values, starts, _, offsets = channel_fields(codes, windows, fill, weights.shape[1])
    rest, taps = (starts, offsets, weights.reshape(-1, len(offsets))), 4 * len(offsets)
    return Source(_weigh, lambda data: (values(data), *rest), np.int32, _MOST_ROWS, _CHANNELS, taps)


def product(first: Later, first_zero: Tensor, second: Later, second_zero: Tensor) -> Charge:
    """``(first - first_zero) * (second - second_zero)``, for codes and factors that fit int16."""
    layout = Layout.of_pair(first, second, first_zero.shape, second_zero.shape)
    centres = [layout.by_column(x).astype(np.int32) for x in (first_zero, second_zero)]
    (firsts, first_rows), (seconds, second_rows) = layout.spread(first), layout.spread(second)

    def read(data: Any) -> tuple[Any, ...]:
        return firsts(data), first_rows, seconds(data), second_rows, *centres

    return layout.holding(Source(_multiply, read, np.int32, _MOST_ROWS, STRIP, 1))


@kernel
def _weigh(
    top: int,
    bottom: int,
    left: int,
    right: int,
    codes: ndarray,
    starts: ndarray,
    offsets: ndarray,
    weights: ndarray,
    sums: ndarray,
) -> None:
    tile = aligned_zeros(len(offsets) * _CHANNELS, np.int32)
    for first in range(left, right, _CHANNELS):
        for n in range(min(_CHANNELS, right - first)):
            for tap in range(len(offsets)):
                tile[tap * _CHANNELS + n] = weights[first + n, tap]
        _slide(codes[first:], starts[top:bottom], offsets, tile, sums, first - left)


@step
def _slide(
    codes: ndarray, starts: ndarray, offsets: ndarray, tile: ndarray, sums: ndarray, column: int
) -> None:
    zero, last = zeros(tile, _LINE), len(starts) - 1
    for top in range(0, len(starts), _ROWS):
        u, v, w = min(top + 1, last), min(top + 2, last), min(top + 3, last)
        at = starts[top], starts[u], starts[v], starts[w]
        a = b = c = d = zero
        for tap in range(len(offsets)):
            # LLVM multiplies 16 bits, which is quicker, once it sees that a weight has no more.
            offset, line = offsets[tap], load(tile, tap * _CHANNELS, zero) << 16 >> 16
            a += _codes(codes, at[0] + offset, zero) * line
            b += _codes(codes, at[1] + offset, zero) * line
            c += _codes(codes, at[2] + offset, zero) * line
            d += _codes(codes, at[3] + offset, zero) * line
        store(sums, top * sums.shape[1] + column, a)
        store(sums, u * sums.shape[1] + column, b)
        store(sums, v * sums.shape[1] + column, c)
        store(sums, w * sums.shape[1] + column, d)


@step
def _codes(codes: ndarray, at: int, like: Any) -> Any:
    return fit(load(codes, at, zeros(codes, _CHANNELS)), like) & 255


@lean_kernel
def _multiply(
    top: int,
    bottom: int,
    left: int,
    right: int,
    firsts: ndarray,
    first_rows: ndarray,
    seconds: ndarray,
    second_rows: ndarray,
    first_zero: ndarray,
    second_zero: ndarray,
    sums: ndarray,
) -> None:
    like = zeros(sums, _STRIP_OF_SUMS)
    for row in range(top, bottom):
        first, second, into = firsts[first_rows[row]], seconds[second_rows[row]], sums[row - top]
        for at in range(left, right, STRIP):
            x = take_sized(first, 1, at, like) - take(first_zero, at, like)
            y = take_sized(second, 1, at, like) - take(second_zero, at, like)
            store(into, at - left, x * y)
