"""The CPU kernels of attention in integers: distances, and the tables that give affinities."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor
from torch.nn.functional import pad

from lapis_snn.ops.integer import reference
from lapis_snn.ops.jit import kernel, parallel_for, step
from lapis_snn.ops.lanes import spare_registers
from lapis_snn.ops.rows import as_array
from lapis_snn.ops.vector import LANES, WORD, add_distance, no_distance, store_distance, word_row

#: With more, the portable form's 16-bit sums could overflow.
MOST_CHANNELS = 1024
_PAIRS_A_THREAD, _QUERIES = 2**14, 16
_NO_MASK = np.zeros((0,) * 5, np.int64), np.zeros(0, np.int64), np.zeros((0,) * 5, bool)


def distances(q: Tensor, k: Tensor) -> Tensor:
    (groups, queries, channels), keys = q.shape, k.shape[1]
    if channels > MOST_CHANNELS:
        return reference.distances(q, k)
    q_words, k_words = _words(as_array(q)), _words(as_array(pad(k, (0, 0, 0, -keys % LANES))))
    k_words = k_words.reshape(groups, math.ceil(keys / LANES), LANES, q_words.shape[2])
    apart = np.empty((groups, queries, keys), np.int64)
    parallel_for(_distances, groups, q_words, k_words.swapaxes(2, 3).copy(), apart)
    return torch.from_numpy(apart)


def affinities_of_codes(
    q: Tensor, k: Tensor, tables: Sequence[Tensor], guard_bits: int, mask: Sequence[Tensor] = ()
) -> Tensor:
    """The reference's `affinities_of_distances`, between the heads of ``[B, groups, tokens, C]``.

    Args:
        tables: The mantissas, which lack ``guard_bits``, and the octaves.
        mask: What is added to the distances, each head's shift of that sum, and the pairs that
            get the tables' last entry. Pairs broadcast to ``[B, groups, heads, N, M]``.
    """
    (*groups, queries, channels), keys, heads = q.shape, k.shape[2], len(tables[1])
    if k.shape != (*groups, keys, channels):
        raise ValueError(f"q {list(q.shape)} does not fit k {list(k.shape)}")
    words = [_words(as_array(x).reshape(*x.shape[:3], heads, channels // heads)) for x in (q, k)]
    affinities = np.empty((*groups, heads, queries, keys), np.int16)

    def pairs(x: Tensor) -> ndarray:
        x = x[(None,) * (5 - x.dim())]
        return as_array(x.expand(*x.shape[:4], keys))

    arrays = as_array(tables[0].short().expand_as(tables[1])), as_array(tables[1].long())
    masks: Any = _NO_MASK
    if mask:
        masks = pairs(mask[0].long()), as_array(mask[1].long()), pairs(mask[2].bool())
    arguments = *words, *arrays, guard_bits, *masks, affinities
    grain = math.ceil(_PAIRS_A_THREAD / max(1, queries * keys))
    parallel_for(_of_codes, math.prod(groups) * heads, *arguments, grain=grain)
    return torch.from_numpy(affinities)


def _words(codes: ndarray) -> ndarray:
    """The last axis in whole words, filled up with zeros."""
    if spare := -codes.shape[-1] % WORD:
        codes = np.pad(codes, [(0, 0)] * (codes.ndim - 1) + [(0, spare)])
    return codes.view(np.uint64)


def affinities_of_scores(scores: Tensor, shifts: Tensor, table: Tensor) -> Tensor:
    rows = as_array(scores).reshape(-1, scores.shape[3])
    affinities = np.empty(rows.shape, np.int16)
    tables = as_array(table.short()), as_array(shifts.long().expand(len(table)))
    grain = math.ceil(_PAIRS_A_THREAD / rows.shape[1])
    parallel_for(_of_scores, len(rows), rows, scores.shape[2], *tables, affinities, grain=grain)
    return torch.from_numpy(affinities).view(scores.shape)


def row_sums(affinities: Tensor) -> Tensor:
    # Torch would first widen a copy of them all.
    return torch.from_numpy(affinities.numpy().sum(-1, np.int64, keepdims=True))


@kernel
def _distances(start: int, stop: int, q: ndarray, k: ndarray, apart: ndarray) -> None:
    """q is ``[groups, queries, words]``, and k ``[groups, blocks, words, LANES]``."""
    for group in range(start, stop):
        _measure(q[group], k[group], apart[group])


@step
def _measure(q: ndarray, k: ndarray, apart: ndarray) -> None:
    for block in range(len(k)):
        # Two queries share each read of the keys.
        for first in range(0, len(q), 2):
            second, a, b = min(first + 1, len(q) - 1), no_distance(), no_distance()
            for word in range(q.shape[1]):
                keys = word_row(k[block], word)
                a, b = add_distance(a, keys, q[first, word]), add_distance(b, keys, q[second, word])
            store_distance(apart, first, block * LANES, a)
            store_distance(apart, second, block * LANES, b)


@kernel
def _of_codes(
    start: int,
    stop: int,
    q: ndarray,
    k: ndarray,
    mantissas: ndarray,
    octaves: ndarray,
    guard_bits: int,
    delays: ndarray,
    shifts: ndarray,
    hidden: ndarray,
    affinities: ndarray,
) -> None:
    """A task is one head of one group. q and k are ``[B, groups, tokens, heads, words]``."""
    _, groups, heads, queries, keys = affinities.shape
    blocks = np.zeros((-(-keys // LANES), k.shape[4], LANES), np.uint64)
    some, apart = np.empty((_QUERIES, q.shape[4]), np.uint64), np.empty((_QUERIES, keys), np.int64)
    for task in range(start, stop):
        sample, group, head = task // heads // groups, task // heads % groups, task % heads
        for key in range(keys):
            for word in range(k.shape[4]):
                blocks[key // LANES, word, key % LANES] = k[sample, group, key, head, word]
        for top in range(0, queries, _QUERIES):
            rows = min(_QUERIES, queries - top)
            for row in range(rows):
                for word in range(q.shape[4]):
                    some[row, word] = q[sample, group, top + row, head, word]
            _measure(some[:rows], blocks, apart)
            for row in range(rows):
                place = sample, group, head, top + row
                if len(shifts):
                    later, left_out = delays[_within(delays, place)], hidden[_within(hidden, place)]
                    shift = shifts[head % len(shifts)]
                    _delay(apart[row], later, shift, left_out, octaves.shape[1] - 1)
                _leak(apart[row], mantissas[head], octaves[head], guard_bits, affinities[place])


@step
def _within(pairs: ndarray, place: Any) -> Any:
    """Where a row lies in pairs that broadcast."""
    (a, b, c, d), sizes = place, pairs.shape
    return min(a, sizes[0] - 1), min(b, sizes[1] - 1), min(c, sizes[2] - 1), min(d, sizes[3] - 1)


@step
def _delay(distances: ndarray, delays: ndarray, shift: int, hidden: ndarray, last: int) -> None:
    for key in range(len(distances)):
        delayed = distances[key] + delays[key] >> shift
        distances[key] = last if hidden[key] else delayed


@step
def _leak(
    distances: ndarray, mantissas: ndarray, octaves: ndarray, guard_bits: int, affinities: ndarray
) -> None:
    last, nearest = np.uint64(len(octaves) - 1), distances[0]
    for key in range(len(distances)):
        nearest = min(nearest, distances[key])
    least = octaves[min(np.uint64(nearest), last)]
    for key in range(len(distances)):
        # LLVM would gather vectors from the tables, which is slower than one read at a time.
        spare_registers(affinities)
        place = min(np.uint64(distances[key]), last)
        affinities[key] = mantissas[place] << guard_bits >> min(octaves[place] - least, 15)


@kernel
def _of_scores(
    start: int,
    stop: int,
    scores: ndarray,
    queries: int,
    table: ndarray,
    shifts: ndarray,
    affinities: ndarray,
) -> None:
    for row in range(start, stop):
        head = row // queries % len(table)
        _fade(scores[row], shifts[head], table[head], affinities[row])


@step
def _fade(scores: ndarray, shift: int, table: ndarray, affinities: ndarray) -> None:
    last, largest = np.uint64(len(table) - 1), scores[0]
    for key in range(len(scores)):
        largest = max(largest, scores[key])
    for key in range(len(scores)):
        affinities[key] = table[min(np.uint64((largest - scores[key]) >> shift), last)]
