"""Neurons that divide by their token's deviation, as CPU kernels."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy import ndarray
from torch import Tensor

from lapis_snn.ops.charges import STRIP, STRIP_BYTES, Charge, Later, Source
from lapis_snn.ops.integer.reference import FRACTION_BITS, TOKEN_BITS
from lapis_snn.ops.jit import kernel, step
from lapis_snn.ops.lanes import put, take, take_sized, zeros


def norm_codes(tokens: Charge, centred: bool, floor: int, line: list[Tensor], window: int) -> Later:
    """As the reference's. The ``line`` varies along the last axis at most."""
    return normed(_norm, tokens, centred, floor, line, np.float64, window)


def normed(
    finisher: Any, x: Charge, centred: bool, floor: int, line: list[Tensor], dtype: Any, window: int
) -> Later:
    """Run a finisher on whole tokens, with the ``line``'s gains and offsets in ``dtype``."""
    if x.layout.columns != (len(x.shape) - 1,):
        x = Charge.of(x.tensor(), x.shape[-1:])
    x = x.unrectified()
    if isinstance(x.sums, Source):
        x = replace(x, sums=x.sums._replace(tile=x.shape[-1]))
    constants = x.gain, x.bias, *(x.layout.by_column(each).astype(dtype) for each in line)
    return x.fired(finisher, lambda _: (*constants, bool(centred), floor, window))


@kernel
def _norm(
    sums: ndarray,
    size: int,
    top: int,
    left: int,
    right: int,
    unit: ndarray,
    bias: ndarray,
    gains: ndarray,
    offsets: ndarray,
    centred: bool,
    floor: int,
    window: int,
    codes: ndarray,
) -> None:
    token, values = np.empty(right, np.int64), np.empty(right, np.int32)
    for row in range(len(sums)):
        charge_token(sums[row], size, unit, bias, token)
        deviation = max(1, int(np.sqrt(token_moments(token, centred, floor, values))))
        divide_row(values, deviation, gains, offsets, window, codes[top + row])


@step
def charge_token(sums: ndarray, size: int, unit: ndarray, bias: ndarray, token: ndarray) -> None:
    wide = zeros(token, STRIP_BYTES)
    for at in range(0, len(token), STRIP):
        scaled = take_sized(sums, size, at, wide) * take(unit, at, wide)
        put(token, at, scaled + take(bias, at, wide))


@step
def divide_row(
    x: ndarray, divisor: int, gains: ndarray, offsets: ndarray, window: int, codes: ndarray
) -> None:
    """`quotient_codes` in float64, where `freeze` keeps both products exact."""
    threshold = np.float64(divisor << FRACTION_BITS)
    for n in range(len(codes)):
        membrane = x[n] * gains[n] + divisor * offsets[n]
        codes[n] = np.int32(min(max(membrane / threshold, 0.0), np.float64(window)))


@step
def token_moments(token: ndarray, centred: bool, floor: int, values: ndarray) -> np.int64:
    """As `reference.moments`: it fills ``values``, and gives the mean square."""
    total, least, most = 0, token[0], token[0]
    for n in range(len(token)):
        total, least, most = total + token[n], min(least, token[n]), max(most, token[n])
    mean = total // len(token) if centred else 0
    largest, shift, squares = max(most - mean, mean - least, floor), 0, np.int64(0)
    while largest >> shift >> TOKEN_BITS:
        shift += 1
    for n in range(len(token)):
        value = np.int32((token[n] - mean) >> shift)
        values[n] = value
        squares += np.int64(value) * np.int64(value)
    return squares // len(token) + (floor >> shift) ** 2
