"""Synapses of neurons with so few inputs that a window's steps would cost more than its spikes.

What a synapse has charged by the window's end depends on its spike's step alone. So the window is
run once for each synapse, adding its weight in every step, and the charges so far make a *table*.
A spike then adds the entry of its step to the membrane.
"""

from typing import Any

import numpy as np
from numpy import ndarray

from lapis_snn.ops.jit import kernel, step
from lapis_snn.ops.lanes import (
    CACHE_LINE,
    aligned_zeros,
    load,
    spare_registers,
    store,
    word_at,
    zeros,
)

#: Neurons in a line of a table. It is a cache line of int16, added in pairs as in `cpu_synapses`.
NEURONS, _PAIRS = 32, 16
#: Lines that stay in the second-level cache.
_LINES_AT_ONCE = 6144
#: Channels that are charged at once, and the room for each one's entries: any byte, and a line.
CHANNELS, _ENTRIES = 4, 288
#: The entries of so many taps stay in the first-level cache.
_TAPS_AT_ONCE = 14
_OFFSET = 2**15


@kernel
def charge(
    top: int,
    bottom: int,
    left: int,
    right: int,
    times: ndarray,
    starts: ndarray,
    groups: ndarray,
    offsets: ndarray,
    weights: ndarray,
    window: int,
    lines: int,
    sums: ndarray,
) -> None:
    """A `Source` for `Fields` of spikes, and int8 ``weights[groups, neurons, taps]``."""
    entries, taps = lines * window + 1 | 1, len(offsets)
    span = -(-taps // -(-taps * entries // _LINES_AT_ONCE))
    table, pairs = (
        aligned_zeros((span * entries + 256) * _PAIRS, np.int32),
        np.zeros(_PAIRS, np.int32),
    )
    column = left
    while column < right:
        group, neuron = divmod(column, weights.shape[1])
        some = weights[group, neuron : neuron + min(NEURONS, right - column)]
        for first in range(0, taps, span):
            for tap in range(first, min(first + span, taps)):
                _run_window(
                    some, tap, window, lines, pairs, table[(tap - first) * entries * _PAIRS :]
                )
            spikes = times[groups[group] :], starts[top:bottom], offsets[first : first + span]
            _add_entries(spikes, table, entries, sums, column - left, len(some), first > 0)
        column += len(some)


@step
def _run_window(
    weights: ndarray, tap: int, window: int, lines: int, pairs: ndarray, table: ndarray
) -> None:
    """The first half of the neurons are the lower ones of the pairs."""
    last = len(weights) - 1
    for n in range(_PAIRS):
        pairs[n] = weights[min(n, last), tap] + (
            np.int32(weights[min(n + _PAIRS, last), tap]) << 16
        )
    on = off = zeros(table, CACHE_LINE) + _OFFSET
    current = load(pairs, 0, on)
    for steps in range(window + 1):
        store(table, (window - steps) * _PAIRS, on)
        if lines == 2:
            store(table, (window + steps) * _PAIRS, off)
        on, off = on + current, off - current


@step
def _add_entries(
    spikes: Any, table: ndarray, entries: int, sums: ndarray, column: int, neurons: int, add: bool
) -> None:
    """Two rows at a time. Silence reads a line of zeros, which is quicker than leaving it out."""
    (times, starts, offsets), zero = spikes, zeros(table, CACHE_LINE)
    for row in range(0, len(starts), 2):
        first, second = starts[row], starts[min(row + 1, len(starts) - 1)]
        a = a_upper = b = b_upper = zero
        for tap in range(len(offsets)):
            offset, at = offsets[tap], tap * entries * _PAIRS
            x = load(table, at + np.intp(times[np.uintp(first + offset)]) * _PAIRS, zero)
            y = load(table, at + np.intp(times[np.uintp(second + offset)]) * _PAIRS, zero)
            a, a_upper, b, b_upper = a + x, a_upper + (x >> 16), b + y, b_upper + (y >> 16)
        _keep(sums[row], column, a - len(offsets) * _OFFSET, a_upper, add)
        if row + 1 < len(starts):
            _keep(sums[row + 1], column, b - len(offsets) * _OFFSET, b_upper, add)


@step
def _keep(sums: ndarray, column: int, pairs: Any, upper: Any, add: bool) -> None:
    lower = pairs - (upper << 16)
    if add:
        lower, upper = lower + load(sums, column, lower), upper + load(sums, column + _PAIRS, lower)
    store(sums, column, lower)
    store(sums, column + _PAIRS, upper)


@kernel
def charge_channels(
    top: int,
    bottom: int,
    left: int,
    right: int,
    times: ndarray,
    starts: ndarray,
    offsets: ndarray,
    weights: ndarray,
    window: int,
    lines: int,
    sums: ndarray,
) -> None:
    """The same where each neuron reads one channel, for ``weights[neurons, taps]``."""
    span = -(-len(offsets) // -(-len(offsets) // _TAPS_AT_ONCE))
    table = np.zeros(span * CHANNELS * _ENTRIES, np.int16)
    for column in range(left, right, CHANNELS):
        for first in range(0, len(offsets), span):
            taps = offsets[first : first + span]
            for tap in range(len(taps)):
                for n in range(min(CHANNELS, right - column)):
                    entries = table[(tap * CHANNELS + n) * _ENTRIES :]
                    _run_one_window(weights[column + n, first + tap], window, lines, entries)
            spikes = times[column:], starts[top:bottom], taps
            _add_channels(spikes, table, sums, column - left, first > 0)


@step
def _run_one_window(weight: int, window: int, lines: int, entries: ndarray) -> None:
    """From the earliest ON spike, each later time has one step less, and then one OFF step more."""
    charged = np.int16(0)
    for _ in range(window):
        charged = np.int16(charged + weight)
    for time in range(lines * window + 1):
        entries[time], charged = charged, np.int16(charged - weight)


@step
def _add_channels(spikes: Any, table: ndarray, sums: ndarray, column: int, add: bool) -> None:
    (times, starts, offsets), none = spikes, np.int32(0)
    for row in range(len(starts)):
        into = sums[row, column:]
        a, b, c, d = (into[0], into[1], into[2], into[3]) if add else (none, none, none, none)
        for tap in range(len(offsets)):
            four, entries = (
                word_at(times, starts[row] + offsets[tap]),
                np.uintp(tap * CHANNELS * _ENTRIES),
            )
            a += _entry(table, entries, four, 0)
            b += _entry(table, entries, four, 1)
            c += _entry(table, entries, four, 2)
            d += _entry(table, entries, four, 3)
            # Left to itself, LLVM would gather, which is slower.
            spare_registers(sums)
        into[0], into[1], into[2], into[3] = a, b, c, d


@step
def _entry(table: ndarray, entries: Any, four: Any, channel: int) -> Any:
    return table[entries + np.uintp(channel * _ENTRIES) + np.uintp(four >> 8 * channel & 255)]
