"""Neurons whose level moves steadily, so that halving finds the step that meets a membrane."""

from typing import Any

import numpy as np
from numpy import ndarray
from torch import Tensor

from lapis_snn.ops.charges import STRIP, STRIP_BYTES, Charge, Later, Read
from lapis_snn.ops.integer.cpu_norms import charge_token, normed, token_moments
from lapis_snn.ops.integer.reference import FRACTION_BITS, TOKEN_BITS
from lapis_snn.ops.jit import kernel, lean_kernel, step
from lapis_snn.ops.lanes import fit, if_at_least, put, take, take_sized, zeros
from lapis_snn.ops.rows import map_rows, row_of

# With thresholds below this, a membrane that is too large for int32 fires at once.
_NARROW_BELOW = 2**23


def fire(membrane: Charge, threshold: Tensor, top: int, head_start: Tensor | int) -> Later:
    """The times of codes up to ``top``."""
    x = Charge.of(membrane, threshold.shape, np.shape(head_start)).unrectified()
    thresholds = _narrowed(x.layout.by_column(threshold))
    constants = x.gain, x.bias + x.layout.by_column(head_start), thresholds, top
    return x.fired(_fire, lambda _: constants)


def fire_on_means(sums: Charge, totals: Read, top: int) -> Later:
    """The times of ``sums / totals``, rounded. Each batch brings its columns' totals."""

    def constants(data: Any) -> tuple[Any, ...]:
        thresholds = totals(data)
        return sums.gain, sums.bias + (thresholds >> 1), _narrowed(thresholds), top

    return sums.fired(_fire, constants)


def _narrowed(thresholds: ndarray) -> ndarray:
    return thresholds.astype(np.int32 if thresholds.max(initial=0) < _NARROW_BELOW else np.int64)


def fire_on_quotients(
    x: Tensor, divisor: Tensor, gain: Tensor, offset: Tensor, window: int, signed: bool = False
) -> Tensor:
    narrow = divisor.numel() and divisor.max() < _NARROW_BELOW
    constants = [divisor.int() if narrow else divisor.long(), gain.long(), offset.long()]
    return map_rows(_divide, x.long(), constants, np.uint8, window * (1 + signed))


def fire_on_norms(tokens: Charge, centred: bool, floor: int, line: list[Tensor], top: int) -> Later:
    """`fire_on_quotients` of each token's values and deviation, for codes up to ``top``."""
    return normed(_norm, tokens, centred, floor, line, np.int64, top)


@lean_kernel
def _fire(
    sums: ndarray,
    size: int,
    top: int,
    left: int,
    right: int,
    gain: ndarray,
    bias: ndarray,
    thresholds: ndarray,
    latest: int,
    times: ndarray,
) -> None:
    wide, rounds = zeros(gain, STRIP_BYTES), _rounds(latest)
    for row in range(len(sums)):
        found, into = sums[row], times[top + row, :right]
        for at in range(left, right, STRIP):
            held = take_sized(found, size, at - left, wide) * take(gain, at, wide)
            put(
                into,
                at,
                _meet(held + take(bias, at, wide), take(thresholds, at, wide), rounds, latest),
            )


@kernel
def _divide(
    start: int,
    stop: int,
    values: ndarray,
    divisors: ndarray,
    gains: ndarray,
    offsets: ndarray,
    latest: int,
    times: ndarray,
) -> None:
    spare, spares = (
        np.empty(times.shape[1], divisors.dtype),
        np.empty((2, times.shape[1]), np.int64),
    )
    for row in range(start, stop):
        gain, offset = row_of(gains, row, spares[0]), row_of(offsets, row, spares[1])
        _divide_row(values[row], row_of(divisors, row, spare), gain, offset, latest, times[row])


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
    latest: int,
    times: ndarray,
) -> None:
    token, values = np.empty(right, np.int64), np.empty(right, np.int32)
    divisors = np.empty(right, np.int32)
    for row in range(len(sums)):
        charge_token(sums[row], size, unit, bias, token)
        deviation = max(1, _root_bit_by_bit(token_moments(token, centred, floor, values)))
        for n in range(right):
            divisors[n] = deviation
        _divide_row(values, divisors, gains, offsets, latest, times[top + row])


@step
def _root_bit_by_bit(square: int) -> int:
    root = 0
    for power in range(TOKEN_BITS, -1, -1):
        growth = (root << power + 1) + (1 << 2 * power)
        fits = -int(square >= growth)
        square, root = square - (growth & fits), root + (1 << power & fits)
    return root


@step
def _divide_row(
    x: ndarray, divisors: ndarray, gains: ndarray, offsets: ndarray, latest: int, times: ndarray
) -> None:
    """Each level is a multiple of 2^FRACTION_BITS, so a membrane's lower bits meet none."""
    wide, rounds = zeros(gains, STRIP_BYTES), _rounds(latest)
    for at in range(0, len(times), STRIP):
        divisor = take(divisors, at, wide)
        held = fit(take(x, at, wide), wide) * take(gains, at, wide)
        held += fit(divisor, wide) * take(offsets, at, wide)
        put(times, at, _meet(held >> FRACTION_BITS, divisor, rounds, latest))


@step
def _rounds(latest: int) -> int:
    rounds = 1
    while latest >> rounds:
        rounds += 1
    return rounds


@step
def _meet(membrane: Any, threshold: Any, rounds: int, latest: int) -> Any:
    """The times of a vector of neurons."""
    zero, above, level = threshold ^ threshold, fit(membrane, threshold), threshold << rounds - 1
    early = zero
    for _ in range(rounds):
        early += early
        early = if_at_least(above, level, early + 1, early)
        above = if_at_least(above, level, above - level, above)
        level >>= 1
    return if_at_least(early, zero + latest, zero, zero + latest - early)
