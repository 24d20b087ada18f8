"""Neurons whose thresholds are ladders, as a CPU kernel.

A neuron's two ladders make one rising row of rungs, with the falling ladder first. A block of
membranes is mirrored, so that a vector holds those of one such row. They halve their way down its
*tree*, in which node n has the children 2n and 2n + 1, and which is read a register at a time.
"""

from typing import Any

import numpy as np
from numpy import ndarray
from torch import Tensor

from lapis_snn.ops.charges import STRIP, STRIP_BYTES, Charge, Later
from lapis_snn.ops.jit import kernel, step
from lapis_snn.ops.lanes import (
    SQUARE,
    aligned_zeros,
    deinterleave,
    fit,
    if_at_least,
    length,
    load,
    pick,
    picked_from,
    put,
    store,
    take,
    take_sized,
    transpose_square,
    zeros,
)
from lapis_snn.ops.llvm import INSTRUCTION_SET, REGISTER

#: Rows that are mirrored at once, and bytes of them that climb at once.
_ROWS, _CLIMBING = 128, (8 if INSTRUCTION_SET == "avx512" else 4) * REGISTER
#: Room for a tree of two ladders, and a cache line more, so that the trees spread over the cache.
_MOST_RUNGS, _NODES = 255, 528


def rungs_reached(membrane: Charge, upper: Tensor, lower: Tensor, missed: bool = False) -> Later:
    """As the reference's. With ``missed``, it counts the upper ladder's other rungs."""
    if (rungs := max(upper.shape[-1], lower.shape[-1])) > _MOST_RUNGS:
        raise ValueError(f"a ladder has at most {_MOST_RUNGS} rungs, got {rungs}")
    x = Charge.of(membrane, upper.shape[:-1], lower.shape[:-1]).unrectified()
    dtype = np.result_type(np.int32, upper.numpy(), lower.numpy())

    def constants() -> tuple[Any, ...]:
        ladders = (np.asarray(x.layout.by_column(y, extra_axes=1), dtype) for y in (upper, lower))
        return x.gain, x.bias, *ladders, upper.shape[-1] * missed

    # A copy of the ladders is made anew for each batch, so that it cannot go stale.
    views = constants()
    pairs = zip(views[2:], (upper, lower), strict=False)
    in_place = all(np.may_share_memory(view, y.numpy()) or not view.size for view, y in pairs)
    return x.fired(_climb, lambda _: views if in_place else constants())


@kernel
def _climb(
    sums: ndarray,
    size: int,
    top: int,
    left: int,
    right: int,
    gain: ndarray,
    bias: ndarray,
    upper: ndarray,
    lower: ndarray,
    turn: int,
    codes: ndarray,
) -> None:
    trees = aligned_zeros((STRIP + 1) * _NODES, upper.dtype).reshape(STRIP + 1, _NODES)
    counts, highest = np.zeros((STRIP, 3), np.intp), np.iinfo(upper.dtype).max
    membranes = aligned_zeros(2 * _ROWS * STRIP, upper.dtype).reshape(2, _ROWS * STRIP)
    reached = np.zeros((2, _ROWS * STRIP), np.uint8)
    wide, like = zeros(gain, STRIP_BYTES), zeros(upper, _CLIMBING)
    for column in range(left, right, STRIP):
        ladders = min(STRIP, right - column)
        for n in range(ladders):
            _join(upper[column + n], lower[column + n], trees[STRIP], counts[n])
            _plant(trees[STRIP], counts[n, 0], highest, trees[n])
        line = take(gain, column, wide), take(bias, column, wide)
        for first in range(0, len(sums), _ROWS):
            rows = min(_ROWS, len(sums) - first)
            _gather(sums[first : first + rows], size, column - left, line, membranes)
            for n in range(ladders):
                for at in range(n * _ROWS, n * _ROWS + rows, length(like)):
                    code = _code(load(membranes[1], at, like), trees[n], counts[n])
                    store(reached[0], at, (like + turn - code) if turn else code)
            _scatter(reached, codes[top + first : top + first + rows], column, right)


@step
def _join(upper: ndarray, lower: ndarray, rungs: ndarray, counts: ndarray) -> None:
    """Leave out the rungs that any membrane meets on one ladder, as most of an OFF line's are.

    It counts the rungs that are left, those of them that fall, and those left out.
    """
    met, like = 0, zeros(rungs, REGISTER)
    for rung in range(min(len(upper), len(lower))):
        met += lower[rung] >= np.int64(upper[rung]) - 1
    falling = len(lower) - met
    for rung in range(falling):
        rungs[np.uintp(rung)] = lower[np.uintp(len(lower) - 1 - rung)] + 1
    for rung in range(met, len(upper), length(like)):
        store(rungs, falling + rung - met, take(upper, rung, like))
    counts[0], counts[1], counts[2] = falling + len(upper) - met, falling, met


@step
def _plant(rungs: ndarray, count: int, highest: int, tree: ndarray) -> None:
    """Every other rung is a leaf, and those between them make the rest of the tree."""
    like, nodes = zeros(rungs, REGISTER), 1
    while nodes <= count:
        nodes *= 2
    for rung in range(count, nodes, length(like)):
        store(rungs, rung, like + highest)
    while nodes > 1:
        for at in range(0, nodes // 2, length(like)):
            low, high = load(rungs, 2 * at, like), load(rungs, 2 * at + length(like), like)
            even, odd = deinterleave(low, high)
            put(tree[:nodes], nodes // 2 + at, even)
            store(rungs, at, odd)
        nodes //= 2


@step
def _gather(sums: ndarray, size: int, column: int, line: Any, membranes: ndarray) -> None:
    """Put a strip's membranes into ``membranes[1]``, one column after another."""
    narrow, side = take(membranes[0], 0, line[0]), SQUARE // membranes.itemsize
    for row in range(len(sums)):
        membrane = take_sized(sums[row], size, column, line[0]) * line[0] + line[1]
        store(membranes[0], row * STRIP, fit(membrane, narrow))
    for row in range(0, len(sums), side):
        for n in range(0, STRIP, side):
            transpose_square(
                membranes[0], row * STRIP + n, STRIP, membranes[1], n * _ROWS + row, _ROWS
            )


@step
def _scatter(reached: ndarray, codes: ndarray, column: int, right: int) -> None:
    for row in range(0, len(codes), SQUARE):
        transpose_square(reached[0], row, _ROWS, reached[1], row * STRIP, STRIP)
    for row in range(len(codes)):
        put(codes[row, :right], column, load(reached[1], row * STRIP, zeros(reached, STRIP)))


@step
def _code(membrane: Any, tree: ndarray, counts: ndarray) -> Any:
    zero = membrane ^ membrane
    node, level = zero + 1, 1
    while level <= counts[0]:
        first = level - level % picked_from(tree)
        rung = pick(tree, first, node)
        for at in range(first + picked_from(tree), 2 * level, picked_from(tree)):
            rung = if_at_least(node, zero + at, pick(tree, at, node), rung)
        node += node
        node, level = if_at_least(membrane, rung, node + 1, node), 2 * level
    last = zero + level + counts[0]
    away = if_at_least(node, last, last, node) - (level + counts[1])
    return if_at_least(away, zero, away, zero - away) + counts[2]
