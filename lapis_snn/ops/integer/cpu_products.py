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
import torch
from llvmlite import ir
from numpy import ndarray
from torch import Tensor

from lapis_snn.ops.jit import kernel, parallel_for, step
from lapis_snn.ops.lanes import (
    Lanes,
    aligned_zeros,
    any_negative,
    fit,
    if_at_least,
    instruction,
    length,
    load,
    paired,
    put,
    spare_registers,
    store,
    take,
    transpose_square,
    unpaired,
    zeros,
)
from lapis_snn.ops.llvm import FEATURES, INSTRUCTION_SET, REGISTER, call, join, shuffle, split
from lapis_snn.ops.memory import empty
from lapis_snn.ops.rows import as_array

VNNI = ("+avx512vnni" if INSTRUCTION_SET == "avx512" else "+avxvnni") in FEATURES
#: Bytes in a line of a tile. Six rows of its sums fill three quarters of the registers.
LINE, ROWS = (4 if INSTRUCTION_SET == "avx512" else 2) * REGISTER, 6
NEURONS = LINE // 4
LONGEST_RUN = 96
#: Codes that stay in the second-level cache while the tiles pass over them.
CODES_AT_ONCE = 5 * 2**17


def multiplies_bytes(taps: int, window: int) -> bool:
    return taps * window * 128 < 2**31 and INSTRUCTION_SET != "portable"


def weigh(codes: Tensor, weights: Tensor, window: int, gain: Tensor, bias: Tensor) -> Tensor:
    """``codes @ weights.T * gain + bias`` in int64, with a gain and a bias for each neuron."""
    constants = as_array(gain.long()), as_array(bias.long())
    return run_on_tiles(_weigh, codes, weights, window, np.int64, *constants)


def run_on_tiles(
    body: Any, codes: Tensor, weights: Tensor, window: int, dtype: Any, *constants: Any
) -> Tensor:
    """Run a kernel whose task is one tile for one block of rows, and which fills the result.

    An element of the codes and the weights that it gets is a quad or a pair.
    """
    (rows, taps), neurons = codes.shape, len(weights)
    if weights.shape[1] != taps:
        raise ValueError(f"{taps} inputs do not fit weights shaped {list(weights.shape)}")
    in_pairs = not VNNI and 2 * 128 * window >= 2**15
    quads, lines = (_as_words(x, torch.int16 if in_pairs else x.dtype) for x in (codes, weights))
    # Where the neurons fill few tiles, only blocks of rows can share the work out evenly.
    threads = torch.get_num_threads() if neurons < 16 * NEURONS else 1
    blocks = threads * math.ceil(quads.nbytes / CODES_AT_ONCE / threads)
    block = ROWS * math.ceil(rows / blocks / ROWS)
    out = empty((rows, neurons), dtype)
    parallel_for(
        body,
        math.ceil(rows / block) * math.ceil(neurons / NEURONS),
        *(quads, lines, None if in_pairs else window, block, *constants, out),
    )
    return torch.from_numpy(out)


def _as_words(x: Tensor, dtype: torch.dtype) -> ndarray:
    """Its rows in ``dtype``, filled up with zeros to whole words of 32 bits."""
    taps = x.shape[1]
    if spare := -taps % (4 // dtype.itemsize):
        filled = x.new_empty(len(x), taps + spare, dtype=dtype)
        filled[:, :taps], filled[:, taps:] = x, 0
        x = filled
    return as_array(x.to(dtype)).view(np.int32)


@kernel
def _weigh(
    start: int,
    stop: int,
    codes: ndarray,
    weights: ndarray,
    window: int | None,
    block: int,
    gain: ndarray,
    bias: ndarray,
    membranes: ndarray,
) -> None:
    tile = aligned_zeros(codes.shape[1] * NEURONS, np.int32)
    sums = aligned_zeros(ROWS * NEURONS, np.int32)
    for task in range(start, stop):
        rows, some = task_of(task, block, len(weights))
        run = load_tile(weights[some], window, tile)
        _sweep(codes[rows], tile, run, sums, gain[some], bias[some], membranes[rows], some.start)


@step
def task_of(task: int, block: int, neurons: int) -> tuple[slice, slice]:
    """Its rows and its neurons."""
    top, tile = divmod(task, -(-neurons // NEURONS))
    return slice(top * block, (top + 1) * block), slice(tile * NEURONS, (tile + 1) * NEURONS)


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
def _sweep(
    codes: ndarray,
    tile: ndarray,
    run: int | None,
    sums: ndarray,
    gain: ndarray,
    bias: ndarray,
    membranes: ndarray,
    first_neuron: int,
) -> None:
    wide = zeros(gain, REGISTER)
    for top in range(0, len(codes), ROWS):
        multiply(codes[top:], tile, run, sums)
        for row in range(min(ROWS, len(codes) - top)):
            found, out = sums[row * NEURONS :], membranes[top + row, first_neuron:]
            for n in range(0, len(gain), length(wide)):
                scaled = fit(take(found, n, wide), wide) * take(gain, n, wide)
                put(out, n, scaled + take(bias, n, wide))


@step
def multiply(codes: ndarray, tile: ndarray, run: int | None, sums: ndarray) -> None:
    """Fill ``sums`` for the first `ROWS` rows. If there are fewer, the last is repeated."""
    zero, quads, last = zeros(tile, LINE), codes.shape[1], len(codes) - 1
    u, v, w = codes[0], codes[min(1, last)], codes[min(2, last)]
    x, y, z = codes[min(3, last)], codes[min(4, last)], codes[min(5, last)]
    for row in range(ROWS):
        store(sums, row * NEURONS, zero)
    stride = quads if run is None else run
    for first in range(0, quads, stride):
        quad, end = np.uintp(first), np.uintp(min(first + stride, quads))
        line = load(tile, first * NEURONS, zero)
        a, b = _add(zero, u[quad], line, run), _add(zero, v[quad], line, run)
        c, d = _add(zero, w[quad], line, run), _add(zero, x[quad], line, run)
        e, f = _add(zero, y[quad], line, run), _add(zero, z[quad], line, run)
        while (quad := quad + np.uintp(1)) < end:
            spare_registers(sums)
            line = load(tile, np.intp(quad) * NEURONS, zero)
            a, b = _add(a, u[quad], line, run), _add(b, v[quad], line, run)
            c, d = _add(c, w[quad], line, run), _add(d, x[quad], line, run)
            e, f = _add(e, y[quad], line, run), _add(f, z[quad], line, run)
        spare_registers(sums)
        _end_run(sums, 0, a, run)
        _end_run(sums, NEURONS, b, run)
        _end_run(sums, 2 * NEURONS, c, run)
        _end_run(sums, 3 * NEURONS, d, run)
        _end_run(sums, 4 * NEURONS, e, run)
        _end_run(sums, 5 * NEURONS, f, run)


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
def _end_run(sums: ndarray, at: int, partial: Any, run: int | None) -> None:
    if not (run is None or VNNI):
        partial = _wide_products(partial, (partial ^ partial) + 0x00010001)
    store(sums, at, load(sums, at, partial) + partial)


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
