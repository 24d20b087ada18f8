"""Synapses and their neurons in one kernel, so that no membrane reaches memory."""

from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from lapis_snn.ops.integer.cpu_ladders import CLIMBING_AT_ONCE, climb_strip, lay_rungs
from lapis_snn.ops.integer.cpu_products import (
    NEURONS,
    ROWS,
    load_tile,
    multiply,
    run_on_tiles,
    sweep,
    task_of,
)
from lapis_snn.ops.jit import kernel, step
from lapis_snn.ops.lanes import aligned_zeros, length, zeros

# Their membranes stay in the first-level cache.
_ROWS_A_CLIMB = 4 * ROWS


def weigh_and_fire(
    codes: Tensor, weights: Tensor, window: int, line: list[Tensor], top: int
) -> Tensor:
    """``clamp((codes @ weights.T * gain + bias) // threshold, 0, top)`` as bytes.

    ``line`` holds the gain, the bias and the threshold of each neuron. It is exact for membranes
    below 2^49.
    """
    gain, bias, threshold = (x.double() for x in line)
    slopes, offsets = (gain / threshold).numpy(), ((bias + 0.5) / threshold).numpy()
    return run_on_tiles(_fire, codes, weights, window, torch.uint8, slopes, offsets, float(top))


def weigh_and_climb(
    codes: Tensor, weights: Tensor, window: int, gain: Tensor, bias: Tensor, *ladders: Tensor
) -> Tensor:
    """`rungs_reached` of `weigh`, with an upper and a lower ladder for each neuron."""
    constants = (x.contiguous().numpy() for x in (gain.long(), bias.long(), *ladders))
    return run_on_tiles(_climb, codes, weights, window, torch.uint8, *constants)


@kernel
def _fire(
    start: int,
    stop: int,
    codes: ndarray,
    weights: ndarray,
    window: int,
    block: int,
    slopes: ndarray,
    offsets: ndarray,
    top: float,
    out: ndarray,
) -> None:
    tile = aligned_zeros(codes.shape[1] * NEURONS, np.int32)
    sums = aligned_zeros(ROWS * NEURONS, np.int32)
    for task in range(start, stop):
        rows, some = task_of(task, block, len(weights))
        run = load_tile(weights[some], window, tile)
        line = slopes[some], offsets[some], top
        _round_all(codes[rows], tile, run, sums, line, out[rows], some.start)


@step
def _round_all(
    codes: ndarray, tile: ndarray, run: int, sums: ndarray, line: Any, out: ndarray, first: int
) -> None:
    slopes, offsets, top = line
    for upper in range(0, len(codes), ROWS):
        multiply(codes[upper:], tile, run, sums)
        for row in range(min(ROWS, len(codes) - upper)):
            found, fired = sums[row * NEURONS :], out[upper + row, first:]
            for n in range(len(slopes)):
                fired[n] = np.int32(min(max(found[n] * slopes[n] + offsets[n], 0.0), top))


@kernel
def _climb(
    start: int,
    stop: int,
    codes: ndarray,
    weights: ndarray,
    window: int,
    block: int,
    gain: ndarray,
    bias: ndarray,
    upper: ndarray,
    lower: ndarray,
    out: ndarray,
) -> None:
    tile = aligned_zeros(codes.shape[1] * NEURONS, np.int32)
    sums, zero = aligned_zeros(ROWS * NEURONS, np.int32), zeros(upper, CLIMBING_AT_ONCE)
    width = length(zero)
    strips = -(-NEURONS // width)
    rising = aligned_zeros(strips * upper.shape[1] * width, upper.dtype).reshape(strips, -1)
    falling = np.zeros((strips, lower.shape[1] * width), upper.dtype)
    membranes = np.zeros((_ROWS_A_CLIMB, NEURONS), np.int64)
    reached = np.empty((_ROWS_A_CLIMB, NEURONS), np.uint8)
    for task in range(start, stop):
        rows, some = task_of(task, block, len(weights))
        run, neurons = load_tile(weights[some], window, tile), len(gain[some])
        for first in range(0, neurons, width):
            own = slice(some.start + first, some.start + first + width)
            lay_rungs(
                upper[own], lower[own], width, rising[first // width], falling[first // width]
            )
        for top in range(rows.start, min(rows.stop, len(codes)), _ROWS_A_CLIMB):
            few = codes[top : min(top + _ROWS_A_CLIMB, rows.stop)]
            sweep(few, tile, run, sums, gain[some], bias[some], membranes, 0)
            for first in range(0, neurons, width):
                ladders = rising[first // width], falling[first // width]
                climb_strip(membranes, first, *ladders, reached[: len(few)], zero)
            _copy(reached[: len(few)], neurons, out[top:], some.start)


@step
def _copy(source: ndarray, columns: int, target: ndarray, first: int) -> None:
    for row in range(len(source)):
        found, into = source[row], target[row, first:]
        for column in range(columns):
            into[column] = found[column]
