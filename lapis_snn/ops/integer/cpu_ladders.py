"""Neurons whose thresholds are ladders, as a CPU kernel."""

import math
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from lapis_snn.ops.integer import reference
from lapis_snn.ops.jit import kernel, parallel_for, step
from lapis_snn.ops.lanes import (
    aligned_zeros,
    any_negative,
    fit,
    if_at_least,
    length,
    load,
    put,
    take,
    zeros,
)
from lapis_snn.ops.llvm import REGISTER
from lapis_snn.ops.rows import as_array

#: Bytes of rungs that are compared at once, and rungs between two looks at whether any is met.
_CLIMBING_AT_ONCE, _RUNGS_AT_ONCE = 4 * REGISTER, 4


def rungs_reached(membrane: Tensor, upper: Tensor, lower: Tensor) -> Tensor:
    shape = upper.shape[:-1]
    varying = [axis - len(shape) for axis, size in enumerate(shape) if size > 1]
    if len(varying) > 1 or lower.shape[:-1] != shape or lower.dtype != upper.dtype:
        return reference.rungs_reached(membrane, upper, lower)
    axis = (
        varying[0]
        if varying
        else max(range(membrane.dim()), key=lambda a: (membrane.stride(a) == 1, membrane.shape[a]))
    )
    moved = membrane.long().movedim(axis, -1)
    rows = as_array(moved).reshape(-1, moved.shape[-1])
    ladders = (
        as_array(x.flatten(0, -2).expand(rows.shape[1], -1)) for x in (upper[None], lower[None])
    )
    codes = np.empty(rows.shape, np.uint8)
    strips = math.ceil(rows.shape[1] * upper.element_size() / _CLIMBING_AT_ONCE)
    parallel_for(_climb, strips, rows, *ladders, codes)
    return torch.from_numpy(codes).view(moved.shape).movedim(-1, axis)


@kernel
def _climb(
    start: int, stop: int, membranes: ndarray, upper: ndarray, lower: ndarray, codes: ndarray
) -> None:
    """A task is a strip of columns, each with its own ladders.

    Comparing a vector with one rung after another is faster than halving, which needs gathers.
    """
    zero = zeros(upper, _CLIMBING_AT_ONCE)
    width = length(zero)
    rising = aligned_zeros(upper.shape[1] * width, upper.dtype)
    falling = aligned_zeros(lower.shape[1] * width, upper.dtype)
    for first in range(start * width, stop * width, width):
        lay_rungs(
            upper[first : first + width], lower[first : first + width], width, rising, falling
        )
        _climb_strip(membranes, first, rising, falling, codes, zero)


@step
def lay_rungs(
    upper: ndarray, lower: ndarray, width: int, rising: ndarray, falling: ndarray
) -> None:
    """Inverting all bits reverses the order, so the falling ladder is climbed too."""
    _lay(upper, 0, width, rising)
    _lay(lower, -1, width, falling)


@step
def _lay(ladders: ndarray, flip: int, width: int, rungs: ndarray) -> None:
    for lane in range(width):
        ladder = ladders[min(lane, len(ladders) - 1)]
        for rung in range(len(ladder)):
            rungs[np.uintp(rung * width + lane)] = ladder[rung] ^ flip


@step
def _climb_strip(
    membranes: ndarray, first: int, rising: ndarray, falling: ndarray, codes: ndarray, zero: Any
) -> None:
    for row in range(len(codes)):
        membrane = fit(take(membranes[row], first, zero), zero)
        put(codes[row], first, climb(membrane, rising, falling))


@step
def climb(membrane: Any, rising: ndarray, falling: ndarray) -> Any:
    """The codes of a vector of membranes, on rungs that were laid for its width.

    It leaps over the rungs that all have reached, as most of an OFF line's are.
    """
    zero, rungs, first = membrane ^ membrane, len(rising) // length(membrane), 0
    while first + _RUNGS_AT_ONCE <= rungs:
        if any_negative(_meets(membrane, rising, falling, first + _RUNGS_AT_ONCE - 1) - 1):
            break
        first += _RUNGS_AT_ONCE
    reached = zero + first
    for rung in range(first, rungs):
        met = _meets(membrane, rising, falling, rung)
        reached += met
        if (rung + 1) % _RUNGS_AT_ONCE == 0 and not any_negative(zero - met):
            break
    return reached


@step
def _meets(membrane: Any, rising: ndarray, falling: ndarray, rung: int) -> Any:
    """1 where a membrane is at or beyond this rung of either ladder, and else 0."""
    zero, at = membrane ^ membrane, rung * length(membrane)
    met = if_at_least(membrane, load(rising, at, zero), zero + 1, zero)
    if at < len(falling):
        met = if_at_least(membrane ^ -1, load(falling, at, zero), zero + 1, met)
    return met
