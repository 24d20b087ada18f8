"""Products of byte codes and int8 weights on x86, exact with and without VNNI.

A *quad* is four neighbouring inputs, whose bytes one instruction multiplies and adds. A *tile*
holds all weights of as many neurons as fit in registers, one line a quad. VNNI adds into 32 bits.
Without it the products come in 16 bits, and are summed there for a *run* of as many quads as that
tile's weights allow with any codes at all, so nothing ever saturates.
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
    store,
    take,
    transpose_square,
    unpaired,
    zeros,
)
from lapis_snn.ops.llvm import FEATURES, INSTRUCTION_SET, REGISTER, call, constant, join, split
from lapis_snn.ops.rows import as_array

VNNI = ("+avx512vnni" if INSTRUCTION_SET == "avx512" else "+avxvnni") in FEATURES
#: Bytes in a line of a tile. Six rows of its sums fill three quarters of the registers.
LINE, ROWS = (4 if INSTRUCTION_SET == "avx512" else 2) * REGISTER, 6
NEURONS = LINE // 4
LONGEST_RUN = 32
#: Codes that stay in the second-level cache while the tiles pass over them.
CODES_AT_ONCE = 5 * 2**17


def multiplies_bytes(taps: int, window: int) -> bool:
    # Without VNNI, two products must fit in 16 bits.
    fits = (VNNI or window <= 127) and taps * window * 128 < 2**31
    return fits and INSTRUCTION_SET != "portable"


def weigh(codes: Tensor, weights: Tensor, window: int, gain: Tensor, bias: Tensor) -> Tensor:
    """``codes @ weights.T * gain + bias`` in int64, with a gain and a bias for each neuron."""
    constants = as_array(gain.long()), as_array(bias.long())
    return run_on_tiles(_weigh, codes, weights, window, torch.int64, *constants)


def run_on_tiles(
    body: Any, codes: Tensor, weights: Tensor, window: int, dtype: torch.dtype, *constants: Any
) -> Tensor:
    """Run a kernel whose task is one tile for one block of rows, and which fills the result.

    An element of the codes and the weights that it gets is a quad.
    """
    (rows, taps), neurons = codes.shape, len(weights)
    if weights.shape[1] != taps:
        raise ValueError(f"{taps} inputs do not fit weights shaped {list(weights.shape)}")
    if taps % 4:
        codes, weights = (torch.nn.functional.pad(x, (0, -taps % 4)) for x in (codes, weights))
    block = ROWS * math.ceil(rows / math.ceil(rows * taps / CODES_AT_ONCE) / ROWS)
    out = codes.new_empty(rows, neurons, dtype=dtype)
    parallel_for(
        body,
        math.ceil(rows / block) * math.ceil(neurons / NEURONS),
        *(as_array(x).view(np.int32) for x in (codes, weights)),
        *(window, block, *constants, out.numpy()),
    )
    return out


@kernel
def _weigh(
    start: int,
    stop: int,
    codes: ndarray,
    weights: ndarray,
    window: int,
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
        sweep(codes[rows], tile, run, sums, gain[some], bias[some], membranes[rows], some.start)


@step
def task_of(task: int, block: int, neurons: int) -> tuple[slice, slice]:
    """Its rows and its neurons."""
    top, tile = divmod(task, -(-neurons // NEURONS))
    return slice(top * block, (top + 1) * block), slice(tile * NEURONS, (tile + 1) * NEURONS)


@step
def load_tile(weights: ndarray, window: int, tile: ndarray) -> int:
    """Fill the tile, and give the length of its runs."""
    _pack(weights, tile)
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
            total += _pair_products(ones, paired(paired(weights)))
            positive += _pair_products(
                ones, paired(paired(if_at_least(weights, none, weights, none)))
            )
        room = unpaired(zero) + limit - positive
        if any_negative(room) or any_negative(room + total):
            return False
    return True


@step
def sweep(
    codes: ndarray,
    tile: ndarray,
    run: int,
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
def multiply(codes: ndarray, tile: ndarray, run: int, sums: ndarray) -> None:
    """Fill ``sums`` for the first `ROWS` rows. If there are fewer, the last is repeated."""
    zero, quads, last = zeros(tile, LINE), codes.shape[1], len(codes) - 1
    u, v, w = codes[0], codes[min(1, last)], codes[min(2, last)]
    x, y, z = codes[min(3, last)], codes[min(4, last)], codes[min(5, last)]
    for row in range(ROWS):
        store(sums, row * NEURONS, zero)
    for first in range(0, quads, run):
        quad, end = np.uintp(first), np.uintp(min(first + run, quads))
        weights = load(tile, first * NEURONS, zero)
        a, b = _add(zero, zero + u[quad], weights), _add(zero, zero + v[quad], weights)
        c, d = _add(zero, zero + w[quad], weights), _add(zero, zero + x[quad], weights)
        e, f = _add(zero, zero + y[quad], weights), _add(zero, zero + z[quad], weights)
        while (quad := quad + np.uintp(1)) < end:
            weights = load(tile, np.intp(quad) * NEURONS, zero)
            a, b = _add(a, zero + u[quad], weights), _add(b, zero + v[quad], weights)
            c, d = _add(c, zero + w[quad], weights), _add(d, zero + x[quad], weights)
            e, f = _add(e, zero + y[quad], weights), _add(f, zero + z[quad], weights)
        _end_run(sums, 0, a)
        _end_run(sums, NEURONS, b)
        _end_run(sums, 2 * NEURONS, c)
        _end_run(sums, 3 * NEURONS, d)
        _end_run(sums, 4 * NEURONS, e)
        _end_run(sums, 5 * NEURONS, f)


@step
def _add(partial: Any, codes: Any, weights: Any) -> Any:
    """Add a quad's products to each lane of ``partial``: with VNNI whole, else to its halves."""
    if VNNI:
        return _add_quad_products(partial, codes, weights)
    return paired(unpaired(partial) + _pair_products(codes, weights))


@step
def _end_run(sums: ndarray, at: int, partial: Any) -> None:
    store(sums, at, load(sums, at, partial) + (partial if VNNI else _add_halves(partial)))


def _each_register(builder: Any, name: str, result: Any, *vectors: Any) -> Any:
    """Apply one of x86's instructions to vectors that fill a line."""
    count = LINE // REGISTER
    part = ir.VectorType(result.element, result.count // count)
    registers = zip(*(split(builder, x, count) for x in vectors), strict=True)
    return join(builder, [call(builder, f"llvm.x86.{name}", part, *each) for each in registers])


@instruction
def _pair_products(typing: Any, codes: Any, weights: Any) -> Any:
    result, as_bytes = Lanes(16, LINE // 2), Lanes(8, LINE).llvm
    name = "avx512.pmaddubs.w.512" if INSTRUCTION_SET == "avx512" else "avx2.pmadd.ub.sw"

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _each_register(
            builder, name, result.llvm, *(builder.bitcast(x, as_bytes) for x in values)
        )

    return result(codes, weights), emit


@instruction
def _add_halves(typing: Any, partial: Any) -> Any:
    halves = Lanes(16, LINE // 2).llvm
    name = "avx512.pmaddw.d.512" if INSTRUCTION_SET == "avx512" else "avx2.pmadd.wd"

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        factors = builder.bitcast(values[0], halves), constant(halves, 1)
        return _each_register(builder, name, partial.llvm, *factors)

    return partial(partial), emit


@instruction
def _add_quad_products(typing: Any, partial: Any, codes: Any, weights: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        if not VNNI:  # Numba lowers both sides of a branch on a constant.
            return values[0]
        return _each_register(builder, f"avx512.vpdpbusd.{8 * REGISTER}", partial.llvm, *values)

    return partial(partial, codes, weights), emit
