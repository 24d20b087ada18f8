"""The kernels that charge membranes from spikes, by additions alone.

A spike adds its weights to the neurons' currents, or on an OFF line subtracts them, and each step
adds the currents to the membranes. A silent input is never visited.

A *tile* holds the weights of a *span* of inputs for as many neurons as fit in
registers, one line an input. Spans are short enough that a current is just twice as wide as a
weight, and a membrane four times.

Widening each lane would cost more than adding it. So neighbours are added as one number twice as
wide, the upper ones are also added alone, and the difference gives the lower ones. For that the
lower ones must not be negative, so they carry an offset of half their range.

An OFF line has its own line in the tile, so that one loop serves a step. It holds the inverted bits
of the weights, which are 1 less than their negatives. That much is made up for at the end.
"""

from typing import Any

import numpy as np
from numpy import ndarray

from lapis_snn.ops.jit import kernel, step
from lapis_snn.ops.lanes import (
    SQUARE,
    aligned_zeros,
    bits,
    interleave,
    length,
    load,
    paired,
    put,
    store,
    take,
    transpose_square,
    unpaired,
    zeros,
)
from lapis_snn.ops.llvm import REGISTER

#: Bytes in a line of a tile.
LINE = 4 * REGISTER
#: A tile of so many lines stays in the second-level cache.
MOST_LINES = 2048
#: So many weights fit in twice their width, whatever their values.
SAFE_SPAN = 255


@step
def _longest_span(weights: ndarray, lines: int) -> int:
    """Into what lengths to cut the rows of ``weights``, so that any sum fits twice their width."""
    taps = weights.shape[1]
    fewest = -(-taps * lines // MOST_LINES)
    if weights.itemsize > 1 or taps <= SAFE_SPAN:
        return -(-taps // fewest)
    for pieces in range(fewest, taps // SAFE_SPAN + 1):
        if _sums_fit(weights, -(-taps // pieces), lines == 2):
            return -(-taps // pieces)
    return SAFE_SPAN


@step
def _sums_fit(weights: ndarray, span: int, signed: bool) -> bool:
    for neuron in range(len(weights)):
        for first in range(0, weights.shape[1], span):
            piece = weights[neuron, first : first + span]
            total = size = np.int32(0)
            for tap in range(len(piece)):
                total = np.int32(total + piece[tap])
                size = np.int32(size + np.uint8(abs(piece[tap])))
            # Twice the larger of the positive weights' sum and the negative ones', or of both.
            if size + (size + 2 * len(piece) if signed else abs(total)) >= 2**16:
                return False
    return True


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
    """A `Source` for `Fields` of spikes, and ``weights[groups, neurons, taps]``.

    It sorts each row's spikes by time, once for all tiles, so that currents stay in registers.
    """
    like, rows, room = zeros(weights, LINE), bottom - top, min(len(offsets), MOST_LINES // lines)
    tile = aligned_zeros(lines * room * length(like), weights.dtype)
    events, found = np.empty((2, room), np.uint16), np.empty(length(like), sums.dtype)
    order, ends = np.empty((rows, room), np.uint16), np.empty((rows, window), np.uint16)
    owed, column = np.empty(rows, np.intp), left
    while column < right:
        group, neuron = divmod(column, weights.shape[1])
        own = weights[group, neuron : neuron + right - column]
        span = _longest_span(own, lines)
        for first in range(0, len(offsets), span):
            taps = offsets[first : first + span]
            for row in range(rows):
                spikes = times[groups[group] + starts[top + row] :]
                owed[row] = _sort(spikes, taps, lines, events, order[row], ends[row])
            for neuron in range(0, len(own), length(like)):
                some, at = own[neuron : neuron + length(like)], column - left + neuron
                _pack(some, first, span, lines, tile, like)
                for row in range(rows):
                    _run_in_order(tile, order[row], ends[row], found, like)
                    _keep(found, owed[row], sums[row, at : at + len(some)], first > 0)
        column += len(own)


@step
def _pack(weights: ndarray, first: int, span: int, lines: int, tile: ndarray, like: Any) -> None:
    """Copy a span of ``weights[neurons, taps]`` into a tile, and give even neurons their offset."""
    neurons, taps, line = len(weights), min(span, weights.shape[1] - first), length(like)
    side, pitch = SQUARE * 8 // bits(like), weights.shape[1]
    whole_neurons, whole_taps = neurons - neurons % side, taps - taps % side
    for neuron in range(0, whole_neurons, side):
        for tap in range(0, whole_taps, side):
            source = neuron * pitch + first + tap
            transpose_square(weights, source, pitch, tile, tap * line + neuron, line)
    for neuron in range(neurons):
        for tap in range(whole_taps if neuron < whole_neurons else 0, taps):
            tile[tap * line + neuron] = weights[neuron, first + tap]
    for at in range(0, taps * line, line):
        on = unpaired(paired(load(tile, at, like)) ^ _offset(like))
        store(tile, at, on)
        if lines == 2:
            store(tile, at + taps * line, on ^ -1)


@step
def _sort(
    times: ndarray, taps: ndarray, lines: int, events: ndarray, order: ndarray, ends: ndarray
) -> np.intp:
    """A counting sort. The tile's lines that fire in step s are ``order[ends[s - 1] : ends[s]]``.

    It gives the number of steps for which OFF lines are on, all told.
    """
    window, count, owed = len(ends), np.uintp(0), np.int32(0)
    fired, steps = events[0], events[1]
    # The inputs that fire are listed without a branch, which no processor could predict.
    for tap in range(len(taps)):
        time = times[np.uintp(taps[tap])]
        fired[count], steps[count] = tap, time
        count += np.uintp((time != window) & (time <= lines * window))
    if lines == 2:
        for event in range(count):
            late = max(np.int16(steps[event] - window), np.int16(0))
            fired[event] += np.uint16(len(taps) if late else 0)
            steps[event], owed = steps[event] - 2 * late, np.int32(owed + late)
    for slot in range(window):
        ends[slot] = 0
    for event in range(count):
        ends[steps[event]] += 1
    before = 0
    for slot in range(window):
        ends[slot], before = before, before + ends[slot]
    for event in range(count):
        slot = steps[event]
        place = ends[slot]
        order[place], ends[slot] = fired[event], place + 1
    return np.intp(owed)


@step
def _run_in_order(tile: ndarray, order: ndarray, ends: ndarray, sums: ndarray, like: Any) -> None:
    pairs = odd_current = _no_current(like)
    even = odd = _no_membrane(like)
    begin, first = np.uintp(0), 0
    # Until the first spike there is no current.
    while first < len(ends) and not ends[np.uintp(first)]:
        first += 1
    for slot in range(first, len(ends)):
        end = np.uintp(ends[np.uintp(slot)])
        while begin < end:
            synapses = paired(load(tile, np.intp(order[begin]) * length(like), like))
            pairs += synapses
            odd_current += synapses >> bits(like)
            begin += np.uintp(1)
        even_current = pairs - (odd_current << bits(like)) - (np.intp(end) << bits(like) - 1)
        even, odd = _charge(even, even_current), _charge(odd, odd_current)
    steps = len(ends) - first
    store(sums, 0, interleave(_unpair(even, steps), _unpair(odd, steps)))


@step
def _offset(x: Any) -> int:
    return 1 << bits(x) - 1


@step
def _no_current(like: Any) -> Any:
    return unpaired(paired(paired(like ^ like)) + _offset(paired(like)))


@step
def _no_membrane(like: Any) -> Any:
    """The sums of the pairs of currents, and of their upper halves."""
    return paired(paired(like ^ like)), paired(paired(like ^ like))


@step
def _charge(membrane: Any, current: Any) -> Any:
    return membrane[0] + paired(current), membrane[1] + (paired(current) >> bits(current))


@step
def _unpair(membrane: Any, window: int) -> Any:
    pairs, upper = membrane
    half = bits(pairs) // 2
    return interleave(pairs - (upper << half) - (window << half - 1), upper)


@step
def _keep(found: ndarray, owed: int, sums: ndarray, add: bool) -> None:
    like = zeros(sums, REGISTER)
    for at in range(0, len(sums), length(like)):
        x = load(found, at, like) + owed
        put(sums, at, x + take(sums, at, like) if add else x)
