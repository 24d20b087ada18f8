"""Neurons that divide by their token's deviation, as CPU kernels."""

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from lapis_snn.ops.integer.reference import FRACTION_BITS, TOKEN_BITS
from lapis_snn.ops.jit import kernel, parallel_for, step
from lapis_snn.ops.rows import as_array


def moments(tokens: Tensor, centred: bool, floor: int) -> tuple[Tensor, Tensor]:
    rows = as_array(tokens.long()).reshape(-1, tokens.shape[-1])
    values, variance = np.empty_like(rows), np.empty(len(rows), np.int64)
    parallel_for(_moments, len(rows), rows, bool(centred), floor, values, variance, grain=32)
    return (
        torch.from_numpy(values).view(tokens.shape),
        torch.from_numpy(variance).view(*tokens.shape[:-1], 1),
    )


def norm_codes(
    tokens: Tensor, unit: Tensor, centred: bool, floor: int, line: list[Tensor], window: int
) -> Tensor:
    rows = as_array(tokens.long()).reshape(-1, tokens.shape[-1])
    factors = unit.long(), line[0].double(), line[1].double()
    constants = (as_array(x.reshape(-1).expand(rows.shape[1])) for x in factors)
    codes = np.empty(rows.shape, np.uint8)
    parallel_for(_norm, len(rows), rows, *constants, bool(centred), floor, window, codes, grain=32)
    return torch.from_numpy(codes).view(tokens.shape)


@kernel
def _moments(
    start: int,
    stop: int,
    tokens: ndarray,
    centred: bool,
    floor: int,
    values: ndarray,
    variance: ndarray,
) -> None:
    for row in range(start, stop):
        variance[row] = _token_moments(tokens[row], centred, floor, values[row])


@kernel
def _norm(
    start: int,
    stop: int,
    tokens: ndarray,
    unit: ndarray,
    gains: ndarray,
    offsets: ndarray,
    centred: bool,
    floor: int,
    window: int,
    codes: ndarray,
) -> None:
    scaled, values = np.empty(len(unit), np.int64), np.empty(len(unit), np.int32)
    for row in range(start, stop):
        token = tokens[row]
        for n in range(len(unit)):
            scaled[n] = token[n] * unit[n]
        deviation = max(1, int(np.sqrt(_token_moments(scaled, centred, floor, values))))
        divide_row(values, deviation, gains, offsets, window, codes[row])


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
def _token_moments(token: ndarray, centred: bool, floor: int, values: ndarray) -> np.int64:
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
