"""The same neurons, event-driven: a synapse works only when its one spike comes."""

import math

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from lapis_snn.ops.integer import cpu as integer
from lapis_snn.ops.integer.reference import FRACTION_BITS
from lapis_snn.ops.jit import kernel, parallel_for, step
from lapis_snn.ops.lanes import fit, if_at_least, length, put, take, zeros
from lapis_snn.ops.llvm import REGISTER
from lapis_snn.ops.memory import empty
from lapis_snn.ops.rows import as_array, map_rows, row_of
from lapis_snn.ops.spiking import cpu_synapses, reference

#: Rows that share one packing of the weights.
_ROWS_AT_ONCE = 400
_FIRED_AT_ONCE = 2 * REGISTER


def integrate(times: Tensor, weights: Tensor, window: int, signed: bool = False) -> Tensor:
    ones = torch.ones(weights.shape[2], dtype=torch.int64, device="cpu")
    return charge(times, weights, ones, 0 * ones, window, signed)


def charge(
    times: Tensor, weights: Tensor, gain: Tensor, bias: Tensor, window: int, signed: bool = False
) -> Tensor:
    if weights.dtype not in (torch.int8, torch.int16) or not times.numel() * weights.numel():
        return reference.charge(times, weights, gain, bias, window, signed)
    groups, rows, taps = times.shape
    if weights.shape[:2] != (groups, taps):
        raise ValueError(f"spikes {list(times.shape)} do not fit weights {list(weights.shape)}")
    # The kernels pack each tile as they reach it, so there is no copy that could go stale.
    synapses = as_array(weights.mT)
    span = min(taps, cpu_synapses.LONGEST_SPAN)
    if weights.dtype == torch.int8 and taps > cpu_synapses.SAFE_SPAN:
        span = cpu_synapses.longest_span(synapses.reshape(-1, taps), signed)
    threads = torch.get_num_threads() // math.gcd(groups, torch.get_num_threads())
    block = math.ceil(rows / threads / math.ceil(rows / threads / _ROWS_AT_ONCE))
    few = weights.shape[2] * weights.element_size() <= cpu_synapses.MIDDLING
    membrane = empty((groups, rows, weights.shape[2]), np.int64)
    line = as_array(gain.long()), as_array(bias.long())
    parallel_for(
        cpu_synapses.charge_few if few else cpu_synapses.charge_many,
        groups * math.ceil(rows / block),
        *(as_array(times), synapses, *line, window, 1 + signed, span, block, membrane),
    )
    return torch.from_numpy(membrane)


def relay(times: Tensor, weights: Tensor, window: int, signed: bool = False) -> Tensor:
    """What one synapse charges depends on its spike's step alone, so each step is run once."""
    weights = weights.long()
    by_step = weights.expand(window, *weights.shape).cumsum(0)
    table = torch.cat([by_step.flip(0), torch.zeros_like(by_step[:1]), *[-by_step] * signed])
    synapses = torch.arange(weights.numel(), device="cpu").view(weights.shape)
    rows = times.clamp(max=len(table) - 1).long()
    return table.flatten()[torch.add(synapses, rows, alpha=weights.numel())]


def fire(
    membrane: Tensor,
    threshold: Tensor,
    window: int,
    signed: bool = False,
    head_start: Tensor | int = 0,
) -> Tensor:
    # Below 2^23, a membrane that is too large for int32 fires at once.
    narrow = threshold.numel() and threshold.max() < 2**23
    starts = torch.as_tensor(head_start, dtype=torch.int64, device="cpu")
    constants = [threshold.int() if narrow else threshold.long(), starts]
    return map_rows(_fire, membrane.long(), constants, np.uint8, window * (1 + signed))


def fire_on_quotients(
    x: Tensor, divisor: Tensor, gain: Tensor, offset: Tensor, window: int, signed: bool = False
) -> Tensor:
    constants = [divisor.long(), gain.long(), offset.long()]
    return map_rows(_divide, x.long(), constants, np.uint8, window * (1 + signed))


def stop_early(times: Tensor, window: int, dead_zone: Tensor, spared_tokens: int) -> Tensor:
    return integer.silence(times, window, dead_zone, spared_tokens)


def fire_on_ladders(membrane: Tensor, upper: Tensor, lower: Tensor, signed: bool = False) -> Tensor:
    """A spike's time, on either line, is the number of rungs that its membrane does not reach."""
    return upper.shape[-1] - integer.rungs_reached(membrane, upper, lower)


def distances(q: Tensor, k: Tensor, window: int, signed: bool = False) -> Tensor:
    """Just one of two neurons has fired in as many steps as lie between their times."""
    return integer.distances(*(x.clamp(max=window * (1 + signed)) for x in (q, k)))


@kernel
def _fire(
    start: int,
    stop: int,
    membranes: ndarray,
    thresholds: ndarray,
    head_starts: ndarray,
    top: int,
    times: ndarray,
) -> None:
    spares = np.empty(times.shape[1], thresholds.dtype), np.empty(times.shape[1], np.int64)
    for row in range(start, stop):
        constants = row_of(thresholds, row, spares[0]), row_of(head_starts, row, spares[1])
        _meet(membranes[row], *constants, top, times[row])


@kernel
def _divide(
    start: int,
    stop: int,
    values: ndarray,
    divisors: ndarray,
    gains: ndarray,
    offsets: ndarray,
    top: int,
    times: ndarray,
) -> None:
    spares, held = np.empty((3, times.shape[1]), np.int64), np.empty((3, times.shape[1]), np.int64)
    membranes, head_starts, thresholds = held[0], held[1], held[2]
    for row in range(start, stop):
        x, divisor = values[row], row_of(divisors, row, spares[0])
        gain, offset = row_of(gains, row, spares[1]), row_of(offsets, row, spares[2])
        for n in range(len(x)):
            membranes[n], head_starts[n] = x[n] * gain[n], divisor[n] * offset[n]
            thresholds[n] = divisor[n] << FRACTION_BITS
        _meet(membranes, thresholds, head_starts, top, times[row])


@step
def _meet(
    membranes: ndarray, thresholds: ndarray, head_starts: ndarray, top: int, times: ndarray
) -> None:
    """The levels move steadily, so the step that meets a membrane is found by halving."""
    zero, rounds = zeros(thresholds, _FIRED_AT_ONCE), 1
    while top >> rounds:
        rounds += 1
    for neuron in range(0, len(membranes), length(zero)):
        held = take(membranes, neuron, zero) + take(head_starts, neuron, zero)
        above, early = fit(held, zero), zero
        level = take(thresholds, neuron, zero) << rounds - 1
        for _ in range(rounds):
            early += early
            early = if_at_least(above, level, early + 1, early)
            above = if_at_least(above, level, above - level, above)
            level >>= 1
        put(times, neuron, if_at_least(early, zero + top, zero, zero + top - early))
