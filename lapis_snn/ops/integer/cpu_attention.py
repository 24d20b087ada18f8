"""The CPU kernels of attention in integers: distances, and the tables that give affinities."""

import math
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor
from torch.nn.functional import pad

from lapis_snn.ops.integer import reference
from lapis_snn.ops.jit import kernel, parallel_for, step
from lapis_snn.ops.rows import as_array
from lapis_snn.ops.vector import LANES, WORD, add_distance, no_distance, store_distance, word_row

#: With more, the portable form's 16-bit sums could overflow.
_MOST_CHANNELS = 1024
_PAIRS_A_THREAD = 2**14


def distances(q: Tensor, k: Tensor) -> Tensor:
    (groups, queries, channels), keys = q.shape, k.shape[1]
    if channels > _MOST_CHANNELS:
        return reference.distances(q, k)
    to_words = 0, -channels % WORD
    q_words = as_array(pad(q, to_words)).view(np.uint64)
    k_words = as_array(pad(k, (*to_words, 0, -keys % LANES))).view(np.uint64)
    k_words = k_words.reshape(groups, math.ceil(keys / LANES), LANES, q_words.shape[2])
    apart = np.empty((groups, queries, keys), np.int64)
    parallel_for(_distances, groups, q_words, k_words.swapaxes(2, 3).copy(), apart)
    return torch.from_numpy(apart)


def affinities_of_distances(distances: Tensor, mantissas: Tensor, octaves: Tensor) -> Tensor:
    return _look_up(_of_distances, distances, mantissas.short().expand_as(octaves), octaves.long())


def affinities_of_scores(scores: Tensor, shifts: Tensor, table: Tensor) -> Tensor:
    return _look_up(_of_scores, scores, table.short(), shifts.long().expand(len(table)))


def row_sums(affinities: Tensor) -> Tensor:
    # Torch would first widen a copy of them all.
    return torch.from_numpy(affinities.numpy().sum(-1, np.int64, keepdims=True))


def _look_up(look_up: Any, places: Tensor, *tables: Tensor) -> Tensor:
    rows = as_array(places).reshape(-1, places.shape[3])
    affinities = np.empty(rows.shape, np.int16)
    arrays = rows, places.shape[2], *map(as_array, tables), affinities
    parallel_for(look_up, len(rows), *arrays, grain=math.ceil(_PAIRS_A_THREAD / rows.shape[1]))
    return torch.from_numpy(affinities).view(places.shape)


@kernel
def _distances(start: int, stop: int, q: ndarray, k: ndarray, apart: ndarray) -> None:
    """q is ``[groups, queries, words]``, and k ``[groups, blocks, words, LANES]``."""
    for group in range(start, stop):
        _measure(q[group], k[group], apart[group])


@step
def _measure(q: ndarray, k: ndarray, apart: ndarray) -> None:
    for block in range(len(k)):
        for query in range(len(q)):
            sums = no_distance()
            for word in range(q.shape[1]):
                sums = add_distance(sums, word_row(k[block], word), q[query, word])
            store_distance(apart, query, block * LANES, sums)


@kernel
def _of_distances(
    start: int,
    stop: int,
    distances: ndarray,
    queries: int,
    mantissas: ndarray,
    octaves: ndarray,
    affinities: ndarray,
) -> None:
    for row in range(start, stop):
        head = row // queries % len(octaves)
        _leak(distances[row], mantissas[head], octaves[head], affinities[row])


@step
def _leak(distances: ndarray, mantissas: ndarray, octaves: ndarray, affinities: ndarray) -> None:
    last, nearest = np.uint64(len(octaves) - 1), distances[0]
    for key in range(len(distances)):
        nearest = min(nearest, distances[key])
    least = octaves[min(np.uint64(nearest), last)]
    for key in range(len(distances)):
        place = min(np.uint64(distances[key]), last)
        affinities[key] = mantissas[place] >> min(octaves[place] - least, 15)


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
