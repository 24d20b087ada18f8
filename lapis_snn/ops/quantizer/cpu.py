"""The fused quantiser on the CPU. A task is one *period*, after which the grid repeats."""

import math

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from lapis_snn.ops.jit import kernel, parallel_for, step
from lapis_snn.ops.quantizer.layout import ABOVE, BELOW, NOT_A_NUMBER, PARTS, Grid

#: A shorter period is repeated, so that the loops are long enough for vectors.
_SHORTEST_PERIOD = 1024
_VALUES_A_THREAD = 2**15
#: Periods whose terms are summed in float32 before they join a sum in float64.
_SUMMED_AT_ONCE = 64
_ZERO, _HALF = np.float32(0), np.float32(0.5)


def forward(x: Tensor, grid: Grid, as_codes: bool, out: Tensor, marks: Tensor | None) -> None:
    table = _table(grid)
    period, precise = (
        table.shape[1],
        out if out.dtype == torch.float32 else torch.empty_like(x.float()),
    )
    parallel_for(
        _round,
        math.ceil(len(x) / period),
        *(x.float().numpy(), table, np.float32(grid.window), as_codes, precise.numpy()),
        np.empty(0, np.int8) if marks is None else marks.numpy(),
        grain=math.ceil(_VALUES_A_THREAD / period),
    )
    out.copy_(precise)


def backward(
    grad: Tensor, marks: Tensor, codes: Tensor | None, grid: Grid, grad_x: Tensor
) -> Tensor:
    table = _table(grid)
    period = table.shape[1]
    precise = grad_x if grad.dtype == torch.float32 else torch.empty_like(grad.float())
    parts = max(1, min(torch.get_num_threads(), len(grad) // max(period, _VALUES_A_THREAD)))
    sums = np.zeros((parts, period))
    parallel_for(
        _pass_back,
        parts,
        *(grad.float().numpy(), marks.numpy()),
        np.empty(0, np.uint8) if codes is None else codes.numpy(),
        *(table, np.float32(grid.window), precise.numpy(), sums),
    )
    grad_x.copy_(precise)
    by_channel = sums.reshape(-1, len(grid.scales), grid.run).sum((0, 2))
    return torch.from_numpy(by_channel.astype(np.float32))


def _table(grid: Grid) -> ndarray:
    """For each value of a period: its scale, the reciprocal, and its zero point."""
    scales = grid.scales.numpy()
    repeats = math.ceil(_SHORTEST_PERIOD / (len(scales) * grid.run))
    table = np.empty((3, repeats, len(scales), grid.run), np.float32)
    with np.errstate(all="ignore"):
        for row, values in zip(table, (scales, 1 / scales, grid.zero_points), strict=True):
            row[:] = np.asarray(values, np.float32).reshape(-1, 1)
    return table.reshape(3, -1)


@kernel
def _round(
    start: int,
    stop: int,
    x: ndarray,
    table: ndarray,
    window: float,
    as_codes: bool,
    out: ndarray,
    marks: ndarray,
) -> None:
    period = table.shape[1]
    unwanted = np.empty(period, np.int8)
    for first in range(start * period, stop * period, period):
        part = slice(first, first + period)
        some_marks = marks[part] if len(marks) else unwanted
        _round_period(x[part], table, window, as_codes, out[part], some_marks)


@step
def _round_period(
    x: ndarray, table: ndarray, window: float, as_codes: bool, out: ndarray, marks: ndarray
) -> None:
    for n in range(len(x)):
        scale, scaled, zero_point = table[0, n], x[n] * table[1, n], table[2, n]
        lowest, highest, level = -zero_point, window - zero_point, np.floor(scaled + _HALF)
        mark = np.rint((level - scaled) * np.float32(PARTS))
        level, mark = (lowest, np.float32(BELOW)) if scaled <= lowest else (level, mark)
        level, mark = (highest, np.float32(ABOVE)) if scaled >= highest else (level, mark)
        out[n] = level + zero_point if as_codes else level * scale
        marks[n] = np.int32(mark if mark == mark else np.float32(NOT_A_NUMBER))


@kernel
def _pass_back(
    start: int,
    stop: int,
    grad: ndarray,
    marks: ndarray,
    codes: ndarray,
    table: ndarray,
    window: float,
    grad_x: ndarray,
    sums: ndarray,
) -> None:
    parts, period = sums.shape
    periods, recent = -(-len(grad) // period), np.zeros(period, np.float32)
    for share in range(start, stop):
        last = periods * (share + 1) // parts - 1
        for index in range(periods * share // parts, last + 1):
            part = slice(index * period, (index + 1) * period)
            _pass_period(grad[part], marks[part], codes[part], table, window, grad_x[part], recent)
            if index == last or (index + 1) % _SUMMED_AT_ONCE == 0:
                for n in range(period):
                    sums[share, n], recent[n] = sums[share, n] + recent[n], 0


@step
def _pass_period(
    grad: ndarray,
    marks: ndarray,
    codes: ndarray,
    table: ndarray,
    window: float,
    grad_x: ndarray,
    sums: ndarray,
) -> None:
    for n in range(len(grad)):
        mark, incoming, zero_point = marks[n], grad[n], table[2, n]
        passed = _ZERO if (mark == BELOW) | (mark == ABOVE) else incoming
        slope = np.float32(mark) * np.float32(1 / PARTS)
        slope = np.float32(np.nan) if mark == NOT_A_NUMBER else slope
        if len(codes):
            passed *= table[1, n]
            term = passed * (slope - (np.float32(codes[n]) - zero_point))
        else:
            slope = -zero_point if mark == BELOW else slope
            term = incoming * (window - zero_point if mark == ABOVE else slope)
        grad_x[n] = passed
        sums[n] += term
