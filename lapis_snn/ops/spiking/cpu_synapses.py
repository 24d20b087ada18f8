"""The kernels that charge membranes from spikes, by additions alone.

A spike adds its weights to the neurons' currents, or on an OFF line subtracts them, and each step
adds the currents to the membranes. A silent input is never visited.

A *tile* holds the weights of a *span* of inputs for as many neurons as fit in
registers, one line an input. Spans are short enough that a current is just twice as wide as a
weight, and a membrane four times.

Widening each lane would cost more than adding it. So neighbours are added as one number twice as
wide, the upper ones are also added alone, and the difference gives the lower ones. For that the
lower ones must not be negative, so they carry an offset of half their range.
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
    store,
    transpose_square,
    twice_as_wide,
    unpaired,
    zeros,
)
from lapis_snn.ops.llvm import REGISTER

#: Bytes in a line of a tile.
NARROW, MIDDLING, WIDE = REGISTER, 2 * REGISTER, 4 * REGISTER
#: The tile of so many inputs stays in the second-level cache.
LONGEST_SPAN = 1536
#: So many weights fit in twice their width, whatever their values.
SAFE_SPAN = 255


@kernel
def longest_span(weights: ndarray, signed: bool) -> int:
    """Into what lengths to cut the rows of int8 ``weights``, so that any sum fits in int16."""
    taps = weights.shape[1]
    for pieces in range(-(-taps // LONGEST_SPAN), taps // SAFE_SPAN + 1):
        span = -(-taps // pieces)
        if _sums_fit(weights, span, signed):
            return span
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
            if size + (size if signed else abs(total)) >= 2**16:
                return False
    return True


@kernel
def charge_many(
    start: int,
    stop: int,
    times: ndarray,
    weights: ndarray,
    gain: ndarray,
    bias: ndarray,
    window: int,
    lines: int,
    span: int,
    block: int,
    membranes: ndarray,
) -> None:
    """Sort each row's spikes by time, once for all tiles, so that currents stay in registers.

    A task is ``block`` rows of ``times[group]``; ``weights`` is ``[groups, neurons, taps]``.
    """
    like = zeros(weights, WIDE)
    tile = aligned_zeros(span * length(like), weights.dtype)
    events, sums = np.empty(span, np.uint16), np.empty(length(like), membranes.dtype)
    order, ends = np.empty((block, span), np.uint16), np.empty((block, lines * window), np.uint16)
    blocks = -(-times.shape[1] // block)
    for task in range(start, stop):
        group, top = task // blocks, task % blocks * block
        spikes, out = times[group, top : top + block], membranes[group, top : top + block]
        for first in range(0, times.shape[2], span):
            for row in range(len(spikes)):
                _sort(spikes[row, first : first + span], lines, events, order[row], ends[row])
            for neuron in range(0, out.shape[1], length(like)):
                some = slice(neuron, neuron + length(like))
                _pack(weights[group, some], first, span, tile, like)
                for row in range(len(spikes)):
                    _run_in_order(tile, order[row], ends[row], lines, sums, like)
                    _keep(sums, gain[some], bias[some], out[row, some], first > 0)


@kernel
def charge_few(
    start: int,
    stop: int,
    times: ndarray,
    weights: ndarray,
    gain: ndarray,
    bias: ndarray,
    window: int,
    lines: int,
    span: int,
    block: int,
    membranes: ndarray,
) -> None:
    """The same for neurons that fill one tile of at most `MIDDLING` bytes a line.

    Sorting would cost more than the additions, so each spike's weights go to its step's bin.
    """
    neurons = MIDDLING // weights.itemsize
    tile = aligned_zeros(span * neurons, weights.dtype)
    bins = aligned_zeros(window * neurons, twice_as_wide(weights))
    scratch = tile, bins, np.empty(span, np.uint16), np.empty(neurons, membranes.dtype)
    blocks = -(-times.shape[1] // block)
    for task in range(start, stop):
        group, top = task // blocks, task % blocks * block
        arrays = (
            times[group, top : top + block],
            weights[group],
            gain,
            bias,
            membranes[group, top : top + block],
        )
        if 2 * weights.shape[1] <= neurons:
            _charge_by_bins(arrays, window, lines, span, scratch, zeros(weights, NARROW))
        else:
            _charge_by_bins(arrays, window, lines, span, scratch, zeros(weights, MIDDLING))


@step
def _charge_by_bins(
    arrays: Any, window: int, lines: int, span: int, scratch: Any, like: Any
) -> None:
    (times, weights, gain, bias, membranes), (tile, bins, events, sums) = arrays, scratch
    for first in range(0, times.shape[1], span):
        _pack(weights, first, span, tile, like)
        for row in range(len(times)):
            spikes = times[row, first : first + span]
            fired = events[: _list(spikes, window, lines, events)]
            _fill_bins(tile, spikes, fired, window, bins, like)
            _run_through_bins(bins, window, sums, like)
            _keep(sums, gain, bias, membranes[row], first > 0)


@step
def _pack(weights: ndarray, first: int, span: int, tile: ndarray, like: Any) -> None:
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
        store(tile, at, unpaired(paired(load(tile, at, like)) ^ _offset(like)))


@step
def _list(times: ndarray, window: int, lines: int, events: ndarray) -> np.intp:
    """List the inputs that fire, without a branch, which no processor could predict."""
    count = np.uintp(0)
    for tap in range(len(times)):
        events[count] = tap
        count += np.uintp((times[tap] != window) & (times[tap] <= lines * window))
    return np.intp(count)


@step
def _slot(time: Any, lines: int, slots: int) -> np.intp:
    """``lines * step``, and one more for the OFF line."""
    time = np.intp(time)
    return min(lines * time, 2 * (slots - time) + 1) if lines == 2 else time


@step
def _sort(times: ndarray, lines: int, events: ndarray, order: ndarray, ends: ndarray) -> None:
    """A counting sort. The inputs that fire in slot s are ``order[ends[s - 1] : ends[s]]``."""
    count = _list(times, len(ends) // lines, lines, events)
    for slot in range(len(ends)):
        ends[slot] = 0
    for event in range(count):
        ends[_slot(times[events[event]], lines, len(ends))] += 1
    before = 0
    for slot in range(len(ends)):
        ends[slot], before = before, before + ends[slot]
    for event in range(count):
        tap = events[event]
        slot = _slot(times[tap], lines, len(ends))
        place = ends[slot]
        order[place], ends[slot] = tap, place + 1


@step
def _run_in_order(
    tile: ndarray, order: ndarray, ends: ndarray, lines: int, sums: ndarray, like: Any
) -> None:
    pairs = odd_current = _no_current(like)
    even = odd = _no_membrane(like)
    begin, off = np.uintp(0), np.intp(0)
    for slot in range(0, len(ends), lines):
        end = np.uintp(ends[slot])
        while begin < end:
            synapses = paired(load(tile, np.intp(order[begin]) * length(like), like))
            pairs += synapses
            odd_current += synapses >> bits(like)
            begin += np.uintp(1)
        end = np.uintp(ends[slot + lines - 1])
        off += np.intp(end - begin)
        while begin < end:
            synapses = paired(load(tile, np.intp(order[begin]) * length(like), like))
            pairs -= synapses
            odd_current -= synapses >> bits(like)
            begin += np.uintp(1)
        offsets = np.intp(end) - 2 * off << bits(like) - 1
        even_current = pairs - (odd_current << bits(like)) - offsets
        even, odd = _charge(even, even_current), _charge(odd, odd_current)
    window = len(ends) // lines
    store(sums, 0, interleave(_unpair(even, window), _unpair(odd, window)))


@step
def _fill_bins(
    tile: ndarray, times: ndarray, events: ndarray, window: int, bins: ndarray, like: Any
) -> None:
    """A step's bin holds what it brings the even neurons, and then the odd ones."""
    for event in range(len(events)):
        tap = events[event]
        synapses = paired(load(tile, np.intp(tap) * length(like), like))
        early = window - np.intp(times[tap])
        # All ones for an OFF spike, which makes (x ^ off) - off the negative of x.
        at, off = (window - abs(early)) * length(like), early >> 63
        even = (synapses & 2 * _offset(like) - 1) - _offset(like)
        store(bins, at, load(bins, at, even) + (even ^ off) - off)
        at += length(synapses)
        store(bins, at, load(bins, at, even) + (synapses >> bits(like) ^ off) - off)


@step
def _run_through_bins(bins: ndarray, window: int, sums: ndarray, like: Any) -> None:
    """Leaves the bins empty."""
    empty = paired(like)
    even_current = odd_current = _no_current(like)
    even = odd = _no_membrane(like)
    for at in range(0, window * length(like), length(like)):
        even_current += load(bins, at, empty)
        odd_current += load(bins, at + length(empty), empty)
        store(bins, at, empty ^ empty)
        store(bins, at + length(empty), empty ^ empty)
        even, odd = _charge(even, even_current), _charge(odd, odd_current)
    store(sums, 0, interleave(_unpair(even, window), _unpair(odd, window)))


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
def _keep(sums: ndarray, gain: ndarray, bias: ndarray, membranes: ndarray, add: bool) -> None:
    if add:
        for neuron in range(len(membranes)):
            membranes[neuron] += sums[neuron] * gain[neuron]
    else:
        for neuron in range(len(membranes)):
            membranes[neuron] = sums[neuron] * gain[neuron] + bias[neuron]
