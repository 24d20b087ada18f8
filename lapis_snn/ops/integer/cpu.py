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
from lapis_snn.ops.integer.cpu_mixing import mixed_codes
from lapis_snn.ops.integer.cpu_norms import moments, norm_codes
from lapis_snn.ops.integer.cpu_products import multiplies_bytes, weigh
from lapis_snn.ops.jit import kernel, step
from lapis_snn.ops.rows import map_rows, row_of

__all__ = [
    "affinities_of_distances",
    "affinities_of_scores",
    "distances",
    "floor_to_codes",
    "mixed_codes",
    "moments",
    "multiplies_bytes",
    "norm_codes",
    "row_sums",
    "rungs_reached",
    "shifted",
    "silence",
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


def silence(x: Tensor, centre: int, dead_zone: Tensor, spared_tokens: int) -> Tensor:
    silenced = map_rows(_silence, x, [dead_zone], np.uint8, np.int16(centre))
    silenced[:, :spared_tokens] = x[:, :spared_tokens]
    return silenced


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
        # AVX2 converts unsigned integers in vectors, but signed ones one by one.
        charge = np.float64(np.uint64(max(membranes[n] + head_starts[n], 0)))
        codes[n] = np.int32(min(charge / thresholds[n], window))


@kernel
def _silence(
    start: int, stop: int, rows: ndarray, dead_zones: ndarray, centre: int, out: ndarray
) -> None:
    spare = np.empty(out.shape[1], dead_zones.dtype)
    for row in range(start, stop):
        x, sizes, silenced = rows[row], row_of(dead_zones, row, spare), out[row]
        for n in range(len(x)):
            away = np.int16(abs(np.int16(x[n] - centre)))
            silenced[n] = x[n] if away > np.int16(sizes[n]) else np.uint8(centre)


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
