"""Products of byte codes and int8 weights on x86, exact with and without VNNI.

A *quad* is four neighbouring inputs, whose bytes one instruction multiplies and adds. A *tile*
holds all weights of as many neurons as fit in registers, one line a quad. VNNI adds into 32 bits.
Without it the products come in 16 bits, and are summed there for a *run* of as many quads as that
tile's weights allow with any codes at all, so nothing ever saturates.

Where even two products could leave 16 bits, the factors are widened to int16. A quad's place is
then taken by a *pair*, whose products go straight into 32 bits; the window and the run are None.
"""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numpy import ndarray

from lapis_snn.ops.charges import Later, Source
from lapis_snn.ops.fields import Windows, fields_of
from lapis_snn.ops.jit import kernel, step
from lapis_snn.ops.lanes import (
    Lanes,
    aligned_zeros,
    any_negative,
    if_at_least,
    instruction,
    load,
    paired,
    spare_registers,
    store,
    transpose_square,
    unpaired,
    zeros,
)
from lapis_snn.ops.llvm import FEATURES, INSTRUCTION_SET, REGISTER, call, join, shuffle, split

VNNI = ("+avx512vnni" if INSTRUCTION_SET == "avx512" else "+avxvnni") in FEATURES
#: Bytes in a line of a tile. Six rows of its sums fill three quarters of the registers.
LINE, ROWS = (4 if INSTRUCTION_SET == "avx512" else 2) * REGISTER, 6
NEURONS = LINE // 4
LONGEST_RUN = 96
#: Codes that stay in the second-level cache while the tiles pass over them.
CODES_AT_ONCE = 5 * 2**17


def multiplies_bytes(taps: int, window: int) -> bool:
    return taps * window * 128 < 2**31 and INSTRUCTION_SET != "portable"


def weigh(codes: Later, weights: ndarray, windows: Windows, fill: ndarray, window: int) -> Source:
    """The sums of ``codes[rows, channels, *axes]`` through ``weights[groups, neurons, taps]``.

    The codes are at most ``window``, and ``fill`` in the padding. The taps' last axis is the
    channels.
    """
    (groups, neurons, taps), pixels = weights.shape, math.prod(windows.size)
    if groups * taps != pixels * codes.shape[1]:
        raise ValueError(f"{codes.shape[1]} inputs do not fit weights shaped {list(weights.shape)}")
    in_pairs = not VNNI and 2 * 128 * window >= 2**15
    word, dtypes = (2, (np.int16, np.int16)) if in_pairs else (4, (np.uint8, np.int8))
    values, *places = fields_of(codes, windows, fill, groups, dtypes[0], word)
    by_pixel, width = weights.reshape(groups, neurons, pixels, -1), word * len(places[2]) // pixels

    def read(data: Any) -> tuple[Any, ...]:
        lines = by_pixel
        if in_pairs or width != by_pixel.shape[3]:
            lines = np.zeros((groups, neurons, pixels, width), dtypes[1])
            lines[..., : by_pixel.shape[3]] = by_pixel
        words = values(data).view(np.int32), lines.reshape(groups, neurons, -1).view(np.int32)
        return words[0], *places, words[1], None if in_pairs else window

    rows = CODES_AT_ONCE * len(places[0]) * word // max(4 * math.prod(codes.shape), 1)
    return Source(_weigh, read, np.int32, min(max(rows, 96), 1024), NEURONS, taps)


@kernel
def _weigh(
    top: int,
    bottom: int,
    left: int,
    right: int,
    codes: ndarray,
    starts: ndarray,
    groups: ndarray,
    offsets: ndarray,
    weights: ndarray,
    window: int | None,
    sums: ndarray,
) -> None:
    """An element of the codes and the weights is a quad or a pair."""
    tile, column = aligned_zeros(len(offsets) * NEURONS, np.int32), left
    while column < right:
        group, neuron = divmod(column, weights.shape[1])
        some = weights[group, neuron : neuron + min(NEURONS, right - column)]
        run = load_tile(some, window, tile)
        fields = codes[groups[group] :], starts[top:bottom], offsets
        multiply(fields, tile, run, sums, column - left)
        column += len(some)


@step
def load_tile(weights: ndarray, window: int | None, tile: ndarray) -> int | None:
    """Fill the tile, and give the length of its runs."""
    _pack(weights, tile)
    if window is None:
        return None
    return weights.shape[1] if VNNI else _longest_run(tile, window)


@step
def _pack(weights: ndarray, tile: ndarray) -> None:
    """The lanes beyond the last neuron keep what they held, and their sums are dropped."""
    neurons, quads = weights.shape
    whole_neurons, whole_quads = neurons - neurons % 4, quads - quads % 4
    for neuron in range(0, whole_neurons, 4):
        for quad in range(0, whole_quads, 4):
            source, target = neuron * quads + quad, quad * NEURONS + neuron
            transpose_square(weights, source, quads, tile, target, NEURONS)
    for neuron in range(neurons):
        for quad in range(whole_quads if neuron < whole_neurons else 0, quads):
            tile[quad * NEURONS + neuron] = weights[neuron, quad]


@step
def _longest_run(tile: ndarray, window: int) -> int:
    run = LONGEST_RUN
    while run > 1 and not _runs_fit(tile, run, (2**15 - 1) // window):
        run -= (run + 2) // 3
    return run


@step
def _runs_fit(tile: ndarray, run: int, limit: int) -> bool:
    """Whether in each run and lane, the weights of either sign add up to the limit at most."""
    zero = zeros(tile, LINE)
    none, ones = unpaired(unpaired(zero)), zero + 0x01010101
    for first in range(0, len(tile), run * NEURONS):
        total = positive = unpaired(zero)
        for at in range(first, min(first + run * NEURONS, len(tile)), NEURONS):
            weights = load(tile, at, none)
            total += _byte_products(ones, paired(paired(weights)))
            positive += _byte_products(
                ones, paired(paired(if_at_least(weights, none, weights, none)))
            )
        room = unpaired(zero) + limit - positive
        if any_negative(room) or any_negative(room + total):
            return False
    return True


@step
def multiply(fields: Any, tile: ndarray, run: int | None, sums: ndarray, column: int) -> None:
    """Fill `NEURONS` columns of ``sums``. Row r reads ``codes[starts[r] + offsets]``."""
    (codes, starts, offsets), zero = fields, zeros(tile, LINE)
    quads, last, pitch = len(offsets), len(starts) - 1, sums.shape[1]
    stride = quads if run is None else run
    for top in range(0, len(starts), ROWS):
        u, v, w = (
            codes[starts[top] :],
            codes[starts[min(top + 1, last)] :],
            codes[starts[min(top + 2, last)] :],
        )
        x, y, z = (
            codes[starts[min(top + 3, last)] :],
            codes[starts[min(top + 4, last)] :],
            codes[starts[min(top + 5, last)] :],
        )
        for first in range(0, quads, stride):
            quad, end = np.uintp(first), np.uintp(min(first + stride, quads))
            a = b = c = d = e = f = zero
            while True:
                spare_registers(sums)
                line, at = load(tile, np.intp(quad) * NEURONS, zero), np.uintp(offsets[quad])
                a, b = _add(a, u[at], line, run), _add(b, v[at], line, run)
                c, d = _add(c, w[at], line, run), _add(d, x[at], line, run)
                e, f = _add(e, y[at], line, run), _add(f, z[at], line, run)
                if (quad := quad + np.uintp(1)) == end:
                    break
            spare_registers(sums)
            into = top * pitch + column
            _end_run(sums, into, a, run, first)
            if top + 1 <= last:
                _end_run(sums, into + pitch, b, run, first)
            if top + 2 <= last:
                _end_run(sums, into + 2 * pitch, c, run, first)
            if top + 3 <= last:
                _end_run(sums, into + 3 * pitch, d, run, first)
            if top + 4 <= last:
                _end_run(sums, into + 4 * pitch, e, run, first)
            if top + 5 <= last:
                _end_run(sums, into + 5 * pitch, f, run, first)


@step
def _add(partial: Any, quad: int, line: Any, run: int | None) -> Any:
    """Add a quad's products to each lane of ``partial``: whole, or else to its two halves."""
    codes = (line ^ line) + quad
    if run is None:
        return partial + _wide_products(codes, line)
    if VNNI:
        return _add_quad_products(partial, codes, line)
    return paired(unpaired(partial) + _byte_products(codes, line))


@step
def _end_run(sums: ndarray, at: int, partial: Any, run: int | None, first: int) -> None:
    if not (run is None or VNNI):
        partial = _wide_products(partial, (partial ^ partial) + 0x00010001)
    store(sums, at, load(sums, at, partial) + partial if first else partial)


def _each_register(builder: Any, name: str, result: Any, *vectors: Any) -> Any:
    """Apply one of x86's instructions to vectors that fill a line."""
    count = LINE // REGISTER
    part = ir.VectorType(result.element, result.count // count)
    registers = zip(*(split(builder, x, count) for x in vectors), strict=True)
    return join(builder, [call(builder, f"llvm.x86.{name}", part, *each) for each in registers])


@instruction
def _byte_products(typing: Any, codes: Any, weights: Any) -> Any:
    """In each int16, the sum of the products of its two bytes."""
    result, as_bytes = Lanes(16, LINE // 2), Lanes(8, LINE).llvm
    name = "avx512.pmaddubs.w.512" if INSTRUCTION_SET == "avx512" else "avx2.pmadd.ub.sw"

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _each_register(
            builder, name, result.llvm, *(builder.bitcast(x, as_bytes) for x in values)
        )

    return result(codes, weights), emit


@instruction
def _wide_products(typing: Any, first: Any, second: Any) -> Any:
    """In each lane, the sum of the products of the two int16 halves."""
    halves = Lanes(16, LINE // 2).llvm
    name = "avx512.pmaddw.d.512" if INSTRUCTION_SET == "avx512" else "avx2.pmadd.wd"

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        factors = [builder.bitcast(x, halves) for x in values]
        if INSTRUCTION_SET != "portable":
            return _each_register(builder, name, first.llvm, *factors)
        products = builder.mul(*(builder.sext(x, Lanes(32, halves.count).llvm) for x in factors))
        sides = (range(side, halves.count, 2) for side in (0, 1))
        return builder.add(*(shuffle(builder, products, products, side) for side in sides))

    return first(first, second), emit


@instruction
def _add_quad_products(typing: Any, partial: Any, codes: Any, weights: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        if not VNNI:  # Numba lowers both sides of a branch on a constant.
            return values[0]
        return _each_register(builder, f"avx512.vpdpbusd.{8 * REGISTER}", partial.llvm, *values)

    return partial(partial, codes, weights), emit
