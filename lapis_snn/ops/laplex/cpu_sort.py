"""Sorting finite floats, and finding points among them, in numba.

Both take linear time. At 16,384 anchors, numpy's sort and a plain bisection would take longer
than all the rest of a product.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from lapis_snn.ops.jit import kernel, step

Array = NDArray[Any]

# From this many values on, fewer passes are worth a larger table of counts.
_MANY = 2**11


def argsort(values: Array) -> Array:
    """The order of a vector, as uint32. Equal values keep their order."""
    order = np.empty(len(values), np.uint32)
    radix_sort(values.view(f"i{values.itemsize}"), order)
    return order


@kernel
def radix_sort(bits: Array, order: Array) -> None:
    """`argsort` into ``order``, of floats that are viewed as signed integers."""
    width, size = 8 * bits.itemsize, len(bits)
    digit_bits = 8 if size < _MANY else 11
    passes, mask, sign = -(-width // digit_bits), (1 << digit_bits) - 1, -1 << (width - 1)
    keys, moved_keys = np.empty(size, bits.dtype), np.empty(size, bits.dtype)
    spare, starts = np.empty(size, np.uint32), np.empty(mask + 1, np.uint32)
    places, moved = (spare, order) if passes % 2 else (order, spare)
    for i in range(size):
        # A float is a sign and a size. These keys ascend as unsigned numbers, and -0 is 0.
        magnitude = bits[i] & ~sign
        keys[i], places[i] = (magnitude if bits[i] >= 0 else -magnitude) ^ sign, i
    for shift in range(0, width, digit_bits):
        digit = mask >> max(shift + digit_bits - width, 0)
        _deal(keys, places, shift, digit, starts, moved_keys, moved)
        keys, moved_keys, places, moved = moved_keys, keys, moved, places


@step
def _deal(
    keys: Array, places: Array, shift: int, digit: int, starts: Array, to_keys: Array, to: Array
) -> None:
    """One pass: a counting sort by ``(key >> shift) & digit``."""
    for value in range(len(starts)):
        starts[value] = 0
    for i in range(len(keys)):
        starts[np.uint32((keys[i] >> shift) & digit)] += 1
    before = 0
    for value in range(len(starts)):
        starts[value], before = before, before + starts[value]
    for i in range(len(keys)):
        key = keys[i]
        bucket = np.uint32((key >> shift) & digit)
        target = starts[bucket]
        to_keys[target], to[target], starts[bucket] = key, places[i], target + 1


@kernel
def count_by_bucket(nodes: Array, below: Array) -> int:
    """Cut the span of the finite ``nodes[1:-1]`` into equal buckets, one for each of ``below``.

    Each entry gets the number of nodes in earlier buckets. Returns the most that a bucket holds.
    """
    low, density = _span(nodes, below)
    below[:] = 0
    for c in range(1, len(nodes) - 1):
        below[_bucket(nodes[c], low, density, below)] += 1
    before = most = 0
    for bucket in range(len(below)):
        count = below[bucket]
        below[bucket], before, most = before, before + count, max(most, count)
    return most


@step
def find_cells(points: Array, nodes: Array, below: Array, most: int, cells: Array) -> None:
    """For each point, the c with ``nodes[c] <= point < nodes[c + 1]``.

    All points bisect their buckets in step and without branches, so their cache misses overlap.
    """
    low, density = _span(nodes, below)
    for i in range(len(points)):
        cells[i] = min(below[_bucket(points[i], low, density, below)], len(nodes) - 2 - most)
    candidates = most + 1
    while candidates > 1:
        half = np.uint32(candidates // 2)
        for i in range(len(points)):
            cells[i] += half * np.uint32(nodes[cells[i] + half] <= points[i])
        candidates -= candidates // 2


@step
def _span(nodes: Array, buckets: Array) -> tuple[float, float]:
    return nodes[1], len(buckets) / (nodes[-2] - nodes[1])


@step
def _bucket(value: float, low: float, density: float, buckets: Array) -> Any:
    """It never falls as the value rises, even where a span of 0 or infinity gives NaN."""
    place = (value - low) * density
    if np.isnan(place):
        place = 0.0 if value <= low else np.inf
    return np.uint32(min(max(place, 0.0), len(buckets) - 1.0))
