"""The integer operators as CPU kernels, each one pass over memory."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from lapis_snn.ops.integer.cpu_attention import (
    affinities_of_distances,
    affinities_of_scores,
    distances,
    row_sums,
)
from lapis_snn.ops.integer.cpu_fused import weigh_and_climb, weigh_and_fire
from lapis_snn.ops.integer.cpu_ladders import rungs_reached
from lapis_snn.ops.integer.cpu_products import multiplies_bytes, weigh
from lapis_snn.ops.integer.reference import FRACTION_BITS, TOKEN_BITS
from lapis_snn.ops.jit import kernel, parallel_for, step
from lapis_snn.ops.rows import as_array, map_rows, row_of

__all__ = [
    "affinities_of_distances",
    "affinities_of_scores",
    "distances",
    "floor_to_codes",
    "moments",
    "multiplies_bytes",
    "norm_codes",
    "quotient_codes",
    "row_sums",
    "rungs_reached",
    "shifted",
    "weigh",
    "weigh_and_climb",
    "weigh_and_fire",
    "weighted_sum",
]


def floor_to_codes(
    membrane: Tensor, threshold: Tensor, window: int, head_start: Tensor | None = None
) -> Tensor:
    head_start = torch.zeros_like(threshold) if head_start is None else head_start
    return map_rows(
        _floor, membrane.long(), [threshold.double(), head_start.long()], np.uint8, window
    )


def quotient_codes(x: Tensor, divisor: Tensor, gain: Tensor, offset: Tensor, window: int) -> Tensor:
    return map_rows(
        _divide, x.long(), [divisor.long(), gain.long(), offset.long()], np.uint8, window
    )


def weighted_sum(membranes: Sequence[Tensor], gains: Tensor, bias: Tensor) -> Tensor:
    """Two membranes a pass."""
    total = bias.long()
    for at in range(0, len(membranes), 2):
        first, *others = (x.long() for x in membranes[at : at + 2])
        second = [*others, gains[at + 1].long()] if others else [total.new_zeros(())] * 2
        total = map_rows(_sum, first, [gains[at].long(), *second, total], np.int64)
    return total


def shifted(membrane: Tensor, shifts: Tensor) -> Tensor:
    return map_rows(_shift, membrane.long(), [shifts.long()], np.int64)


def moments(tokens: Tensor, centred: bool, floor: int) -> tuple[Tensor, Tensor]:
    rows = as_array(tokens.long()).reshape(-1, tokens.shape[-1])
    values, variance = np.empty_like(rows), np.empty(len(rows), np.int64)
    parallel_for(_moments, len(rows), rows, bool(centred), floor, values, variance, grain=32)
    return (
        torch.from_numpy(values).view(tokens.shape),
        torch.from_numpy(variance).view(*tokens.shape[:-1], 1),
    )


def norm_codes(
    tokens: Tensor, unit: Tensor, centred: bool, floor: int, line: list[Tensor], window: int
) -> Tensor:
    rows = as_array(tokens.long()).reshape(-1, tokens.shape[-1])
    constants = (as_array(x.long().reshape(-1).expand(rows.shape[1])) for x in (unit, *line))
    codes = np.empty(rows.shape, np.uint8)
    parallel_for(_norm, len(rows), rows, *constants, bool(centred), floor, window, codes, grain=32)
    return torch.from_numpy(codes).view(tokens.shape)


@kernel
def _floor(
    start: int,
    stop: int,
    membranes: ndarray,
    thresholds: ndarray,
    head_starts: ndarray,
    window: int,
    codes: ndarray,
) -> None:
    spares = np.empty(codes.shape[1], np.float64), np.empty(codes.shape[1], np.int64)
    for row in range(start, stop):
        constants = row_of(thresholds, row, spares[0]), row_of(head_starts, row, spares[1])
        _floor_row(membranes[row], *constants, np.float64(window), codes[row])


@step
def _floor_row(
    membranes: ndarray, thresholds: ndarray, head_starts: ndarray, window: float, codes: ndarray
) -> None:
    for n in range(len(codes)):
        quotient = np.float64(membranes[n] + head_starts[n]) / thresholds[n]
        codes[n] = np.int32(min(max(quotient, 0.0), window))


@kernel
def _divide(
    start: int,
    stop: int,
    x: ndarray,
    divisors: ndarray,
    gains: ndarray,
    offsets: ndarray,
    window: int,
    codes: ndarray,
) -> None:
    spares = np.empty((3, codes.shape[1]), np.int64)
    for row in range(start, stop):
        divisor, gain = row_of(divisors, row, spares[0]), row_of(gains, row, spares[1])
        _divide_row(
            x[row], divisor, gain, row_of(offsets, row, spares[2]), np.float64(window), codes[row]
        )


@step
def _divide_row(
    x: ndarray, divisors: ndarray, gains: ndarray, offsets: ndarray, window: float, codes: ndarray
) -> None:
    for n in range(len(codes)):
        membrane = x[n] * gains[n] + divisors[n] * offsets[n]
        quotient = np.float64(membrane) / np.float64(divisors[n] << FRACTION_BITS)
        codes[n] = np.int32(min(max(quotient, 0.0), window))


@kernel
def _sum(
    start: int,
    stop: int,
    firsts: ndarray,
    gains: ndarray,
    seconds: ndarray,
    second_gains: ndarray,
    biases: ndarray,
    totals: ndarray,
) -> None:
    spares = np.empty((4, totals.shape[1]), np.int64)
    for row in range(start, stop):
        x, gain = firsts[row], row_of(gains, row, spares[0])
        y, of_y = row_of(seconds, row, spares[1]), row_of(second_gains, row, spares[2])
        bias, total = row_of(biases, row, spares[3]), totals[row]
        for n in range(len(total)):
            total[n] = x[n] * gain[n] + y[n] * of_y[n] + bias[n]


@kernel
def _shift(start: int, stop: int, membranes: ndarray, shifts: ndarray, out: ndarray) -> None:
    spare = np.empty(out.shape[1], np.int64)
    for row in range(start, stop):
        membrane, shift, narrowed = membranes[row], row_of(shifts, row, spare), out[row]
        for n in range(len(narrowed)):
            narrowed[n] = membrane[n] + (1 << shift[n] >> 1) >> shift[n]


@kernel
def _moments(
    start: int,
    stop: int,
    tokens: ndarray,
    centred: bool,
    floor: int,
    values: ndarray,
    variance: ndarray,
) -> None:
    for row in range(start, stop):
        variance[row] = _token_moments(tokens[row], centred, floor, values[row])


@kernel
def _norm(
    start: int,
    stop: int,
    tokens: ndarray,
    unit: ndarray,
    gains: ndarray,
    offsets: ndarray,
    centred: bool,
    floor: int,
    window: int,
    codes: ndarray,
) -> None:
    scaled, values, divisors = np.empty((3, len(unit)), np.int64)
    for row in range(start, stop):
        token = tokens[row]
        for n in range(len(unit)):
            scaled[n] = token[n] * unit[n]
        divisors[:] = max(1, int(np.sqrt(_token_moments(scaled, centred, floor, values))))
        _divide_row(values, divisors, gains, offsets, np.float64(window), codes[row])


@step
def _token_moments(token: ndarray, centred: bool, floor: int, values: ndarray) -> np.int64:
    total, least, most = 0, token[0], token[0]
    for n in range(len(token)):
        total, least, most = total + token[n], min(least, token[n]), max(most, token[n])
    mean = total // len(token) if centred else 0
    largest, shift, squares = max(most - mean, mean - least, floor), 0, np.int64(0)
    while largest >> shift >> TOKEN_BITS:
        shift += 1
    for n in range(len(token)):
        value = np.int32((token[n] - mean) >> shift)
        values[n] = value
        squares += np.int64(value) * np.int64(value)
    return squares // len(token) + (floor >> shift) ** 2
