"""Affinities times the codes of v, and the neurons that divide the sums, in one CPU kernel.

The channels of v play the neurons of `cpu_products`, and two keys make a pair.
"""

import math
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from lapis_snn.ops.integer.cpu_norms import divide_row
from lapis_snn.ops.integer.cpu_products import NEURONS, ROWS, multiply
from lapis_snn.ops.jit import kernel, parallel_for, step
from lapis_snn.ops.lanes import aligned_zeros
from lapis_snn.ops.rows import as_array

#: The most keys whose products of an int16 and a byte always add up within 32 bits.
_LONGEST_SPAN = 256


def mixed_codes(
    affinities: Tensor, v: Tensor, exact: bool, line: list[Tensor], window: int
) -> Tensor:
    (batch, heads, queries, keys), width = affinities.shape, v.shape[3]
    if v.shape[:3] != (batch, heads, keys):
        raise ValueError(f"affinities {list(affinities.shape)} do not fit v {list(v.shape)}")
    spans = math.ceil(keys / _LONGEST_SPAN)
    codes = np.empty((batch, queries, heads, width), np.uint8)
    parallel_for(
        _mix,
        batch * heads,
        *(as_array(affinities.short()), as_array(v.transpose(1, 2))),
        *(spans, math.ceil(keys / spans / 2), exact),
        as_array(torch.stack([x.expand(heads, 1, width) for x in line])[:, :, 0].double()),
        *(window, codes),
    )
    return torch.from_numpy(codes).transpose(1, 2)


@kernel
def _mix(
    start: int,
    stop: int,
    affinities: ndarray,
    v: ndarray,
    spans: int,
    pairs: int,
    exact: bool,
    line: ndarray,
    window: int,
    codes: ndarray,
) -> None:
    """A task is one head of one sample. Its keys are cut into ``spans`` of as many ``pairs``."""
    strips = -(-v.shape[3] // NEURONS)
    tiles = aligned_zeros(spans * strips * pairs * NEURONS, np.int32).reshape(spans, strips, -1)
    factors, totals = np.zeros((spans, ROWS, 2 * pairs), np.int16), np.zeros(ROWS, np.int64)
    words = factors.view(np.int32).reshape(spans, -1), np.arange(ROWS) * pairs, np.arange(pairs)
    sums = aligned_zeros(ROWS * NEURONS, np.int32).reshape(ROWS, NEURONS)
    mixed = np.zeros((ROWS, strips * NEURONS))
    for task in range(start, stop):
        sample, head = divmod(task, affinities.shape[1])
        _pack(v[sample], head, tiles)
        constants = line[0, head], line[1, head], line[2, head]
        for top in range(0, affinities.shape[2], ROWS):
            rows = affinities[sample, head, top : top + ROWS]
            _cut(rows, factors, totals)
            _add_up(words, tiles, sums, mixed)
            for row in range(len(rows)):
                fired = codes[sample, top + row, head]
                _fire(mixed[row], totals[row], exact, constants, window, fired)


@step
def _pack(v: ndarray, head: int, tiles: ndarray) -> None:
    """A last key without a partner is paired with itself, and meets an affinity of 0 there."""
    pairs = tiles.shape[2] // NEURONS
    for key in range(0, len(v), 2):
        span, pair = divmod(key // 2, pairs)
        even, odd = v[key, head], v[min(key + 1, len(v) - 1), head]
        for strip in range(tiles.shape[1]):
            low, high = even[strip * NEURONS :], odd[strip * NEURONS :]
            into = tiles[span, strip, pair * NEURONS :]
            for n in range(min(NEURONS, len(low))):
                into[n] = np.int32(low[n]) | np.int32(high[n]) << 16


@step
def _cut(rows: ndarray, factors: ndarray, totals: ndarray) -> None:
    """Copy each row into its spans, and sum it."""
    keys = factors.shape[2]
    for row in range(len(rows)):
        totals[row] = 0
        for span in range(len(factors)):
            part, into = rows[row, span * keys : (span + 1) * keys], factors[span, row]
            total = np.int32(0)
            for key in range(len(part)):
                into[key], total = part[key], np.int32(total + part[key])
            totals[row] += total


@step
def _add_up(words: Any, tiles: ndarray, sums: ndarray, mixed: ndarray) -> None:
    for span in range(len(tiles)):
        for strip in range(tiles.shape[1]):
            multiply((words[0][span], words[1], words[2]), tiles[span, strip], None, sums, 0)
            for row in range(ROWS):
                found, into = sums[row], mixed[row, strip * NEURONS :]
                for n in range(NEURONS):
                    into[n] = found[n] + (into[n] if span else 0.0)


@step
def _fire(sums: ndarray, total: int, exact: bool, line: Any, window: int, codes: ndarray) -> None:
    zero_points, gains, offsets = line
    for n in range(len(codes)):
        sums[n] -= total * zero_points[n]
    divisor = total if exact else 1 << int(np.rint(np.log2(total)))
    divide_row(sums, divisor, gains, offsets, window, codes)
