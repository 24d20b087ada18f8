"""A linear layer on a quantiser's output, which multiplies bytes and keeps bytes for its gradients.

It equals ``linear(x, levels * spacing / gains, bias)`` but for that product's rounding errors.
Under autocast the result is the same, and only the gradients' products take the shorter floats.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from lapis_snn.ops.backends import without_autocast
from lapis_snn.ops.charges import Later, Layout
from lapis_snn.ops.fields import Windows
from lapis_snn.ops.integer.cpu_products import multiplies_bytes, weigh
from lapis_snn.ops.jit import kernel, lean_kernel, parallel_for, step
from lapis_snn.ops.memory import empty, empty_like
from lapis_snn.ops.quantizer.layout import Grid
from lapis_snn.ops.rows import as_array
from lapis_snn.ops.saving import hollow, refill

_ROWS_A_THREAD = 32


class Coded(NamedTuple):
    """Rows of ``(codes - zero_points) * scales``. The scales are a step times the ``gains``."""

    codes: Tensor
    scales: Tensor
    zero_points: Tensor
    gains: Tensor
    window: int


def recover_codes(x: Tensor, grid: Grid, gains: Tensor | None) -> Coded | None:
    """None unless every value lies on the grid, and the grid's scales go by the ``gains``."""
    features = x.shape[-1]
    if len(grid.scales) not in (1, features) or not multiplies_bytes(features, grid.window):
        return None
    ones = x.new_ones(features)
    gains = ones if gains is None else gains.clone()
    scales, zero_points = ones * grid.scales, ones * grid.zero_points
    steps = scales / gains
    if not torch.allclose(steps, steps[0], rtol=4e-7, atol=0):
        return None
    rows = as_array(x.detach()).reshape(-1, features)
    codes, strays = np.empty(rows.shape, np.uint8), np.empty(len(rows), np.int32)
    table = torch.stack([scales, 1 / scales, zero_points]).numpy()
    arguments = rows, table, np.float32(grid.window), codes, strays
    parallel_for(_encode, len(rows), *arguments, grain=_ROWS_A_THREAD)
    if strays.any():
        return None
    return Coded(torch.from_numpy(codes), scales, zero_points, gains, grid.window)


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, coded: Coded, levels: Tensor, spacing: Tensor
) -> Tensor:
    """``x`` and ``weight`` only receive the gradients; the last three arguments stand for them."""
    return _Linear.apply(hollow(x), hollow(weight), bias, coded, levels, spacing)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        coded: Coded,
        levels: Tensor,
        spacing: Tensor,
    ) -> Tensor:
        whole = levels.to(torch.int8)
        slope = spacing[:, 0].double() * coded.scales[0] / coded.gains[0]
        with without_autocast(x.device):
            offset = -slope * (levels @ coded.zero_points) + (0 if bias is None else bias)
        ctx.save_for_backward(x, weight, *coded[:4], whole, spacing)
        # The type that autocast, if it is on, gives a product.
        ctx.dtype = (x.new_empty(0, 0) @ x.new_empty(0, 0)).dtype
        out = _weigh_and_scale(coded, whole, slope, offset)
        # Autograd would refuse in-place changes to a view.
        return out.resize_(*x.shape[:-1], len(whole))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, codes, scales, zero_points, gains, whole, spacing = ctx.saved_tensors
        grad, wanted = grad.reshape(len(codes), -1), ctx.needs_input_grad
        short, grad_x, grad_weight = grad.to(ctx.dtype), None, None
        if wanted[0]:
            rounded = whole.float().mul_(spacing).div_(gains)
            grad_x = (short @ refill(weight, rounded).to(short)).view(x.shape)
        if wanted[1]:
            grad_weight = short.T @ refill(x, _values(codes, scales, zero_points)).to(short)
        return grad_x, grad_weight, grad.sum(0) if wanted[2] else None, None, None, None


def _weigh_and_scale(coded: Coded, weights: Tensor, slope: Tensor, offset: Tensor) -> Tensor:
    """``codes @ weights.T * slope + offset``, computed in float64 and given in float32."""
    out = empty((len(coded.codes), len(weights)), np.float32)
    codes, no_padding = Later.of(coded.codes), np.zeros(0, np.uint8)
    sums = weigh(codes, as_array(weights)[None], Windows(), no_padding, coded.window)
    finish = Layout.along(1, out.shape).holding(sums).finisher(_scale)
    finish(None, as_array(slope.double()), as_array(offset.double()), out)
    return torch.from_numpy(out)


def _values(codes: Tensor, scales: Tensor, zero_points: Tensor) -> Tensor:
    values = empty_like(codes, torch.float32)
    arrays = (x.numpy() for x in (codes, scales, zero_points, values))
    parallel_for(_decode, len(codes), *arrays, grain=_ROWS_A_THREAD)
    return values


@lean_kernel
def _scale(
    sums: ndarray,
    size: int,
    top: int,
    left: int,
    right: int,
    slopes: ndarray,
    offsets: ndarray,
    out: ndarray,
) -> None:
    slope, offset = slopes[left:right], offsets[left:right]
    for row in range(len(sums)):
        found, into = sums[row].view(np.int32), out[top + row, left:right]
        for n in range(len(into)):
            into[n] = found[n] * slope[n] + offset[n]


@kernel
def _encode(
    start: int,
    stop: int,
    rows: ndarray,
    table: ndarray,
    window: float,
    codes: ndarray,
    strays: ndarray,
) -> None:
    for row in range(start, stop):
        strays[row] = _encode_row(rows[row], table, window, codes[row])


@step
def _encode_row(x: ndarray, table: ndarray, window: float, codes: ndarray) -> np.int32:
    """Counts the values that their code does not give back."""
    strays = np.int32(0)
    for n in range(len(x)):
        code = np.rint(x[n] * table[1, n]) + table[2, n]
        code = code if (code >= 0) & (code <= window) else window
        codes[n] = np.int32(code)
        strays = np.int32(strays + ((code - table[2, n]) * table[0, n] != x[n]))
    return strays


@kernel
def _decode(
    start: int, stop: int, codes: ndarray, scales: ndarray, zero_points: ndarray, values: ndarray
) -> None:
    for row in range(start, stop):
        found, into = codes[row], values[row]
        for n in range(len(into)):
            into[n] = (np.float32(found[n]) - zero_points[n]) * scales[n]
