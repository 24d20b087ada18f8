"""Synapses and their neurons in one kernel, so that no membrane reaches memory."""

from typing import Any

import numpy as np
from numpy import ndarray
from torch import Tensor

from lapis_snn.ops.integer.cpu_ladders import climb, lay_rungs
from lapis_snn.ops.integer.cpu_products import (
    LINE,
    NEURONS,
    ROWS,
    load_tile,
    multiply,
    run_on_tiles,
    task_of,
)
from lapis_snn.ops.jit import kernel, step
from lapis_snn.ops.lanes import aligned_zeros, fit, load, put, take, zeros


def weigh_and_fire(
    codes: Tensor, weights: Tensor, window: int, line: list[Tensor], top: int
) -> Tensor:
    """``clamp((codes @ weights.T * gain + bias) // threshold, 0, top)`` as bytes.

    ``line`` holds the gain, the bias and the threshold of each neuron. It is exact for membranes
    below 2^49.
    """
    gain, bias, threshold = (x.double() for x in line)
    slopes, offsets = (gain / threshold).numpy(), ((bias + 0.5) / threshold).numpy()
    return run_on_tiles(_fire, codes, weights, window, np.uint8, slopes, offsets, float(top))


def weigh_and_scale(
    codes: Tensor, weights: Tensor, window: int, slope: Tensor, offset: Tensor
) -> Tensor:
    """``codes @ weights.T * slope + offset``, computed in float64 and given in float32."""
    line = slope.double().numpy(), offset.double().numpy()
    return run_on_tiles(_fire, codes, weights, window, np.float32, *line, None)


def weigh_and_climb(
    codes: Tensor, weights: Tensor, window: int, gain: Tensor, bias: Tensor, *ladders: Tensor
) -> Tensor:
    """`rungs_reached` of `weigh`, with an upper and a lower ladder for each neuron.

    Every membrane must fit the ladders' type.
    """
    constants = (x.to(ladders[0].dtype).contiguous().numpy() for x in (gain, bias, *ladders))
    return run_on_tiles(_climb, codes, weights, window, np.uint8, *constants)


@kernel
def _fire(
    start: int,
    stop: int,
    codes: ndarray,
    weights: ndarray,
    window: int | None,
    block: int,
    slopes: ndarray,
    offsets: ndarray,
    top: float | None,
    out: ndarray,
) -> None:
    tile = aligned_zeros(codes.shape[1] * NEURONS, np.int32)
    sums = aligned_zeros(ROWS * NEURONS, np.int32)
    for task in range(start, stop):
        rows, some = task_of(task, block, len(weights))
        run = load_tile(weights[some], window, tile)
        line = slopes[some], offsets[some], top
        _scale_all(codes[rows], tile, run, sums, line, out[rows], some.start)


@step
def _scale_all(
    codes: ndarray, tile: ndarray, run: Any, sums: ndarray, line: Any, out: ndarray, first: int
) -> None:
    slopes, offsets, top = line
    for upper in range(0, len(codes), ROWS):
        multiply(codes[upper:], tile, run, sums)
        for row in range(min(ROWS, len(codes) - upper)):
            found, fired = sums[row * NEURONS :], out[upper + row, first:]
            for n in range(len(slopes)):
                fired[n] = _as_code(found[n] * slopes[n] + offsets[n], top)


@step
def _as_code(level: float, top: float | None) -> Any:
    """Without a top, the level stays as it is."""
    if top is None:
        return level
    return np.int32(min(max(level, 0.0), top))


@kernel
def _climb(
    start: int,
    stop: int,
    codes: ndarray,
    weights: ndarray,
    window: int | None,
    block: int,
    gain: ndarray,
    bias: ndarray,
    upper: ndarray,
    lower: ndarray,
    out: ndarray,
) -> None:
    tile = aligned_zeros(codes.shape[1] * NEURONS, np.int32)
    sums = aligned_zeros(ROWS * NEURONS, np.int32)
    rising = aligned_zeros(upper.shape[1] * NEURONS, upper.dtype)
    falling = aligned_zeros(lower.shape[1] * NEURONS, upper.dtype)
    for task in range(start, stop):
        rows, some = task_of(task, block, len(weights))
        run = load_tile(weights[some], window, tile)
        lay_rungs(upper[some], lower[some], NEURONS, rising, falling)
        neurons = gain[some], bias[some], rising, falling
        _climb_all(codes[rows], tile, run, sums, neurons, out[rows], some.start)


@step
def _climb_all(
    codes: ndarray, tile: ndarray, run: Any, sums: ndarray, neurons: Any, out: ndarray, first: int
) -> None:
    line = zeros(sums, LINE)
    gain, bias = take(neurons[0], 0, line), take(neurons[1], 0, line)
    for upper in range(0, len(codes), ROWS):
        multiply(codes[upper:], tile, run, sums)
        for row in range(min(ROWS, len(codes) - upper)):
            membrane = fit(load(sums, row * NEURONS, line), gain) * gain + bias
            put(out[upper + row], first, climb(membrane, neurons[2], neurons[3]))
