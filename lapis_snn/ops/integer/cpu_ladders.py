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
_CLIMBING_AT_ONCE, _RUNGS_AT_ONCE = 4 * REGISTER, 8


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
    """The codes of a vector of membranes, on rungs that were laid for its width."""
    risen, fallen = _reach(membrane, rising), _reach(membrane ^ -1, falling)
    return if_at_least(risen, fallen, risen, fallen)


@step
def _reach(membrane: Any, rungs: ndarray) -> Any:
    reached = zero = membrane ^ membrane
    for rung in range(len(rungs) // length(zero)):
        level = load(rungs, rung * length(zero), zero)
        reached = if_at_least(membrane, level, reached + 1, reached)
        if (rung + 1) % _RUNGS_AT_ONCE == 0 and not any_negative(zero + rung - reached):
            break
    return reached
