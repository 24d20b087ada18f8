"""The fused quantiser in Triton."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lapis_snn.ops.launching import launch
from lapis_snn.ops.quantizer import layout
from lapis_snn.ops.quantizer.layout import Grid

PARTS: tl.constexpr = tl.constexpr(layout.PARTS)
BELOW: tl.constexpr = tl.constexpr(layout.BELOW)
ABOVE: tl.constexpr = tl.constexpr(layout.ABOVE)
NOT_A_NUMBER: tl.constexpr = tl.constexpr(layout.NOT_A_NUMBER)
#: A program takes so many columns of so many periods, after each of which the grid repeats.
ROWS: tl.constexpr = tl.constexpr(32)
COLUMNS: tl.constexpr = tl.constexpr(128)


def forward(x: Tensor, grid: Grid, as_codes: bool, out: Tensor, marks: Tensor | None) -> None:
    _launch(
        round_values,
        grid,
        *(x, out, out if marks is None else marks),
        AS_CODES=as_codes,
        MARKS=marks is not None,
        # A fused multiply-add would round some halves otherwise than the frozen network does.
        enable_fp_fusion=False,
    )


def backward(
    grad: Tensor, marks: Tensor, codes: Tensor | None, grid: Grid, grad_x: Tensor
) -> Tensor:
    period = _period(grid)
    sums = grid.scales.new_empty(triton.cdiv(len(grad), period * ROWS.value), period)
    arrays = grad, marks, grad if codes is None else codes, grad_x, sums
    _launch(pass_back, grid, *arrays, AS_CODES=codes is not None)
    return sums.view(-1, len(grid.scales), grid.run).sum((0, 2))


def _period(grid: Grid) -> int:
    shortest = len(grid.scales) * grid.run
    return shortest * max(1, COLUMNS.value // shortest)


def _launch(kernel: triton.JITFunction, grid: Grid, *arrays: Tensor, **options: bool) -> None:
    size, period = len(arrays[0]), _period(grid)
    launch(
        kernel,
        triton.cdiv(size, period * ROWS.value) * triton.cdiv(period, COLUMNS.value),
        *(*arrays, *grid, len(grid.scales), period, size),
        ZERO_POINTS=isinstance(grid.zero_points, torch.Tensor),
        num_warps=8,
        **options,
    )


@triton.jit
def round_values(
    x: tl.tensor,
    out: tl.tensor,
    marks: tl.tensor,
    scales: tl.tensor,
    zero_points: tl.tensor,
    window: tl.tensor,
    run: tl.tensor,
    channels: tl.tensor,
    period: tl.tensor,
    size: tl.tensor,
    ZERO_POINTS: tl.constexpr,
    AS_CODES: tl.constexpr,
    MARKS: tl.constexpr,
) -> None:
    _, column, at, inside = _locate(period, size)
    scale, reciprocal, zero_point = _grid(
        scales, zero_points, column // run % channels, ZERO_POINTS
    )
    scaled = tl.load(x + at, inside).to(tl.float32) * reciprocal
    below, above = scaled <= -zero_point, scaled >= window - zero_point
    level = tl.where(below, -zero_point, tl.math.floor(scaled + 0.5))
    level = tl.where(above, window - zero_point, level)
    tl.store(out + at, level + zero_point if AS_CODES else level * scale, inside)
    if MARKS:
        mark = tl.math.floor((level - scaled) * PARTS + 0.5)
        mark = tl.where(scaled == scaled, mark, NOT_A_NUMBER).to(tl.int32)
        tl.store(marks + at, tl.where(below, BELOW, tl.where(above, ABOVE, mark)), inside)


@triton.jit
def pass_back(
    grad: tl.tensor,
    marks: tl.tensor,
    codes: tl.tensor,
    grad_x: tl.tensor,
    sums: tl.tensor,
    scales: tl.tensor,
    zero_points: tl.tensor,
    window: tl.tensor,
    run: tl.tensor,
    channels: tl.tensor,
    period: tl.tensor,
    size: tl.tensor,
    ZERO_POINTS: tl.constexpr,
    AS_CODES: tl.constexpr,
) -> None:
    block, column, at, inside = _locate(period, size)
    _, reciprocal, zero_point = _grid(scales, zero_points, column // run % channels, ZERO_POINTS)
    mark = tl.load(marks + at, inside, 0).to(tl.int32)
    incoming = tl.load(grad + at, inside, 0.0).to(tl.float32)
    passed = tl.where((mark == BELOW) | (mark == ABOVE), 0.0, incoming)
    slope = tl.where(mark == NOT_A_NUMBER, float("nan"), mark.to(tl.float32) * (1 / PARTS))
    if AS_CODES:
        passed *= reciprocal
        term = passed * (slope - (tl.load(codes + at, inside, 0).to(tl.float32) - zero_point))
    else:
        slope = tl.where(mark == BELOW, -zero_point, slope)
        term = incoming * tl.where(mark == ABOVE, window - zero_point, slope)
    tl.store(grad_x + at, passed, inside)
    tl.store(sums + block * period + column, tl.sum(term, 0), column < period)


@triton.jit
def _locate(period: tl.tensor, size: tl.tensor) -> tuple[tl.tensor, ...]:
    """This program's block of periods, its columns, its values, and which of those exist."""
    strips = tl.cdiv(period, COLUMNS)
    block = (tl.program_id(0) // strips).to(tl.int64)
    column = tl.program_id(0) % strips * COLUMNS + tl.arange(0, COLUMNS)
    at = (block * ROWS + tl.arange(0, ROWS))[:, None] * period + column[None, :]
    return block, column, at, (column[None, :] < period) & (at < size)


@triton.jit
def _grid(
    scales: tl.tensor, zero_points: tl.tensor, channel: tl.tensor, ZERO_POINTS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    scale = tl.load(scales + channel)
    zero_point = tl.zeros([COLUMNS], tl.float32)
    zero_point += tl.load(zero_points + channel) if ZERO_POINTS else zero_points
    reciprocal = tl.math.div_rn(tl.full([COLUMNS], 1.0, tl.float32), scale)
    return scale[None, :], reciprocal[None, :], zero_point[None, :]
