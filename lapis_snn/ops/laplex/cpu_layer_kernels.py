"""All scans of a `LaplexLinear` in numba, with one sample in each lane. Sums are in float64.

The k inputs and then the n outputs are numbered together. Each kernel puts these anchors on one
line, where inputs come before the outputs that they equal. A sweep along the line carries a sum
that decays over each gap: an input adds to it, and an output reads it.
"""

import math
from functools import reduce

import numpy as np

from lapis_snn.ops.jit import kernel, parallel_for, step
from lapis_snn.ops.laplex import FAR
from lapis_snn.ops.laplex.cpu_lanes import (
    LANES,
    add_times,
    dot,
    new_panel,
    row,
    set_row,
    times,
    transpose,
    zeros,
)
from lapis_snn.ops.laplex.cpu_sort import Array, radix_sort
from lapis_snn.ops.laplex.plan import distance

GAP, DECAY, SCALE = range(3)
BY_SCALE, BY_ANCHOR, BY_TEMPERATURE = range(3)
# Anchors that blocks of samples pass, over all kernels.
WORTH_A_THREAD = 2**13
# A gap of 0 marks equal anchors, so that between others must not underflow.
_LEAST_GAP = 1e-200


def lay_out(
    a: Array, b: Array, on_a: Array, on_b: Array, widths: Array
) -> tuple[Array, Array] | None:
    """The anchors' order ``[kernels, k + n]`` and links, or None if a value is not usable.

    Link c holds the gap before place c in temperatures, its decay, and the scale at that place.
    One more link closes each line.
    """
    anchors = np.concatenate([b, a], 1)
    order = np.empty(anchors.shape, np.uint32)
    links = np.empty((len(anchors), anchors.shape[1] + 1, 3))
    bits, scales = anchors.view(f"i{anchors.itemsize}"), np.concatenate([on_b, on_a], 1)
    return (order, links) if _link(anchors, bits, scales, widths, order, links) else None


def product(x: Array, order: Array, links: Array) -> Array:
    """Map ``[rows, k]`` to ``[rows, n]``."""
    out = np.empty((len(x), order.shape[1] - x.shape[1]), x.dtype)
    blocks, grain = _blocks(x, order)
    parallel_for(_product, blocks, x, order, links, out, grain=grain)
    return out


def gradients(grad: Array, x: Array, widths: Array, order: Array, links: Array) -> list[Array]:
    """By x, and by the arguments of `lay_out` in their order."""
    by_x = np.empty_like(x)
    shares: dict[int, Array] = {}

    def share(start: int, stop: int) -> None:
        shares[start] = np.zeros((*order.shape, 3))
        _gradients(start, stop, grad, x, order, links, by_x, shares[start])

    blocks, grain = _blocks(x, order)
    parallel_for(share, blocks, grain=grain)
    # In the order of the rows, not of the threads' arrival, so that results repeat to the bit.
    pulls = reduce(np.add, (shares[start] for start in sorted(shares)))
    return [by_x, *_by_anchor(pulls, order, widths, x.shape[1])]


def _blocks(x: Array, order: Array) -> tuple[int, int]:
    """How many blocks of ``LANES`` samples there are, and how many are worth a thread."""
    return math.ceil(len(x) / LANES), math.ceil(WORTH_A_THREAD / order.size)


@kernel
def _link(
    anchors: Array, bits: Array, scales: Array, widths: Array, order: Array, links: Array
) -> bool:
    usable = True
    for h in range(len(order)):
        radix_sort(bits[h], order[h])
        previous = -np.inf
        usable &= 0 < widths[h] < np.inf
        for c in range(order.shape[1]):
            anchor = np.float64(anchors[h, order[h, c]])
            usable &= math.isfinite(anchor)
            gap = max(distance(previous, anchor, widths[h]), _LEAST_GAP)
            links[h, c, GAP] = gap if anchor != previous else 0.0
            links[h, c, DECAY] = math.exp(-links[h, c, GAP])
            links[h, c, SCALE], previous = scales[h, order[h, c]], anchor
        links[h, -1, GAP], links[h, -1, DECAY], links[h, -1, SCALE] = FAR, 0.0, 0.0
    return usable


@kernel
def _product(start: int, stop: int, x: Array, order: Array, links: Array, out: Array) -> None:
    inputs, panel = x.shape[1], new_panel(order.shape[1])
    for first in range(start * LANES, stop * LANES, LANES):
        _clear(panel[inputs:] if first + LANES <= len(x) else panel)
        transpose(x[first : first + LANES], panel)
        for h in range(len(order)):
            for backwards in range(2):
                _sweep(panel, inputs, order[h], links[h], backwards)
        transpose(panel[inputs:], out[first : first + LANES])


@kernel
def _gradients(
    start: int,
    stop: int,
    grad: Array,
    x: Array,
    order: Array,
    links: Array,
    by_x: Array,
    pulls: Array,
) -> None:
    panel, sums = new_panel(order.shape[1]), new_panel(x.shape[1])
    for first in range(start * LANES, stop * LANES, LANES):
        if first + LANES > len(x):
            _clear(panel)
        _clear(sums)
        transpose(x[first : first + LANES], panel)
        transpose(grad[first : first + LANES], panel[len(sums) :])
        for h in range(len(order)):
            for backwards in range(2):
                _sweep_both(panel, sums, order[h], links[h], backwards, pulls[h])
        transpose(sums, by_x[first : first + LANES])


@kernel
def _by_anchor(pulls: Array, order: Array, widths: Array, inputs: int) -> tuple[Array, ...]:
    """Move the sums from the places on each line to the parameters that stand there."""
    on_a, on_b = (len(order), order.shape[1] - inputs), (len(order), inputs)
    by_a, by_on_a = np.empty(on_a, widths.dtype), np.empty(on_a, widths.dtype)
    by_b, by_on_b = np.empty(on_b, widths.dtype), np.empty(on_b, widths.dtype)
    by_widths = np.empty(len(widths), widths.dtype)
    for h in range(len(order)):
        tension = 0.0
        for c in range(order.shape[1]):
            at, pull = order[h, c], pulls[h, c, BY_ANCHOR] / widths[h]
            if at < inputs:
                by_b[h, at], by_on_b[h, at] = pull, pulls[h, c, BY_SCALE]
            else:
                by_a[h, at - inputs], by_on_a[h, at - inputs] = pull, pulls[h, c, BY_SCALE]
            tension += pulls[h, c, BY_TEMPERATURE]
        by_widths[h] = tension / widths[h]
    return by_a, by_b, by_on_a, by_on_b, by_widths


@step
def _sweep(panel: Array, inputs: int, order: Array, links: Array, backwards: int) -> None:
    """Add to each output's row what reaches it from the inputs on one side."""
    carried = zeros()
    for passed in range(len(order)):
        c = len(order) - 1 - passed if backwards else passed
        at = order[c]
        carried = times(carried, links[c + backwards, DECAY])
        if at < inputs:
            carried = add_times(carried, row(panel, at), links[c, SCALE])
        else:
            set_row(panel, at, add_times(row(panel, at), carried, links[c, SCALE]))


@step
def _sweep_both(
    panel: Array,
    by_x: Array,
    order: Array,
    links: Array,
    backwards: int,
    pulls: Array,
) -> None:
    """Carry x to the outputs and their gradient to the inputs, and add to all gradients.

    ``moment`` is ``from_x`` with each term times the distance that it has come, in temperatures.
    """
    from_x = from_grad = moment = tied = zeros()
    direction = 1.0 if backwards else -1.0
    for passed in range(len(order)):
        c = len(order) - 1 - passed if backwards else passed
        at, gap, decay = order[c], links[c + backwards, GAP], links[c + backwards, DECAY]
        own, scale, is_input = row(panel, at), links[c, SCALE], at < len(by_x)
        moment = times(add_times(moment, from_x, gap), decay)
        from_x, from_grad = times(from_x, decay), times(from_grad, decay)
        if is_input:
            met, from_x = dot(own, from_grad), add_times(from_x, own, scale)
            set_row(by_x, at, add_times(row(by_x, at), from_grad, scale))
        else:
            met, from_grad = dot(own, from_x), add_times(from_grad, own, scale)
            pulls[c, BY_TEMPERATURE] += scale * dot(own, moment)
        pulls[c, BY_SCALE] += met
        # Equal anchors do not pull on each other. Of those, one side comes first in each sweep.
        if gap > 0:
            tied = zeros()
        if is_input != bool(backwards):
            tied = add_times(tied, own, scale)
        elif gap == 0:
            met -= dot(own, tied)
        pulls[c, BY_ANCHOR] += direction * scale * met


@step
def _clear(panel: Array) -> None:
    for at in range(len(panel)):
        set_row(panel, at, zeros())
