"""The sum of ``softplus(logits)`` over the classes, after each step in which spikes arrive."""

import math
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from lapis_snn.ops.jit import kernel, parallel_for, step
from lapis_snn.ops.vector import (
    LANES,
    exp2_product,
    fma,
    magnitude,
    row,
    set_row,
    smaller,
    splat,
    total,
)

_TOKENS_A_THREAD = 256
# Minimax fit of log(1 + x) = x * p(x) on [0, 1], highest power first. Absolute error 3e-7.
_LOG1P = (0.01076432, -0.05514455, 0.13467367, -0.22589745, 0.32824202, -0.49947176, 0.99998114)
_MINUS_LOG2_E = -math.log2(math.e)


def running_evidence(times: Tensor, weights: Tensor, bias: Tensor, window: int) -> Tensor:
    """The evidence ``[window, tokens]`` in floats. The classes lie in a vector's lanes.

    Args:
        times: Spike steps ``[tokens, channels]`` in uint8; ``window`` or more is silence.
        weights: ``[channels, classes]``.
    """
    found = torch.zeros(len(times), window, dtype=torch.float32)
    # Lanes past the last class get a logit that gives no evidence.
    head = _strips(weights), _strips(bias[None], fill=-math.inf)
    arrays = times.contiguous().numpy(), *head, found.numpy()
    parallel_for(_of_spikes, len(times), *arrays, grain=_TOKENS_A_THREAD)
    return found.T


def integer_evidence(
    times: Tensor,
    window: int,
    weight: Tensor,
    gains: Tensor,
    offsets: Tensor,
    shift: int,
    bend: Tensor,
) -> Tensor:
    """The evidence ``[tokens, window]`` as `reference.of_each_step` defines it."""
    found = torch.zeros(len(times), window, dtype=torch.int64)
    head = (x.contiguous().numpy() for x in (weight.T, gains, offsets, bend))
    arrays = times.contiguous().numpy(), *head, shift, found.numpy()
    parallel_for(_in_integers, len(times), *arrays, grain=_TOKENS_A_THREAD)
    return found


def _strips(matrix: Tensor, fill: float = 0) -> ndarray:
    """``[rows, classes] -> [strips, rows, LANES]``."""
    rows, classes = matrix.shape
    padded = np.full((rows, classes + -classes % LANES), fill, np.float32)
    padded[:, :classes] = matrix.numpy(force=True)
    return np.ascontiguousarray(padded.reshape(rows, -1, LANES).swapaxes(0, 1))


@kernel
def _in_integers(
    start: int,
    stop: int,
    times: ndarray,
    weights: ndarray,
    gains: ndarray,
    offsets: ndarray,
    bend: ndarray,
    shift: int,
    found: ndarray,
) -> None:
    window, classes = found.shape[1], weights.shape[1]
    arrivals, state = np.empty((window + 1, classes), np.int32), np.empty((2, classes), np.int64)
    for token in range(start, stop):
        arrivals[:], state[:] = 0, 0
        for channel in range(times.shape[1]):
            synapses, arriving = weights[channel], arrivals[min(times[token, channel], window)]
            for at in range(classes):
                arriving[at] += synapses[at]
        for time in range(window):
            evidence = 0
            for at in range(classes):
                state[0, at] += arrivals[time, at]
                state[1, at] += state[0, at]
                logit = state[1, at] * gains[at] + offsets[at] >> shift
                evidence += max(logit, 0) + bend[min(abs(logit), len(bend) - 1)]
            found[token, time] = evidence


@kernel
def _of_spikes(
    start: int, stop: int, times: ndarray, weights: ndarray, bias: ndarray, found: ndarray
) -> None:
    sources = np.empty(times.shape[1], np.uint32)
    panels = np.zeros((4, found.shape[1], LANES), np.float32)
    _read_spikes(times[start:stop], weights, bias, found[start:stop], sources, panels)


@step
def _read_spikes(
    times: ndarray,
    weights: ndarray,
    bias: ndarray,
    found: ndarray,
    sources: ndarray,
    panels: ndarray,
) -> None:
    arrivals, membranes, scratch = panels[0], panels[1], panels[2:]
    for strip in range(len(weights)):
        for token in range(len(times)):
            _deliver(times[token], weights[strip], sources, arrivals)
            _charge(arrivals, membranes)
            _add_evidence(membranes, bias[strip], found[token], scratch)


@step
def _deliver(times: ndarray, weights: ndarray, sources: ndarray, arrivals: ndarray) -> None:
    # Listing the spikes first avoids a branch that no processor could predict.
    spikes = np.uint64(0)
    for channel in range(len(times)):
        sources[spikes] = channel
        spikes += np.uint64(times[channel] < len(arrivals))
    for spike in range(spikes):
        source = sources[spike]
        set_row(arrivals, times[source], row(arrivals, times[source]) + row(weights, source))


@step
def _charge(arrivals: ndarray, membranes: ndarray) -> None:
    current = membrane = splat(0)
    for time in range(len(arrivals)):
        current += row(arrivals, time)
        membrane += current
        set_row(membranes, time, membrane)
        set_row(arrivals, time, splat(0))


@step
def _add_evidence(sums: ndarray, bias: ndarray, found: ndarray, scratch: ndarray) -> None:
    """softplus(x) = max(x, 0) + log(1 + exp(-|x|)). Short passes let the processor overlap rows."""
    linear, faint, zero = scratch[0], scratch[1], splat(0)
    for index in range(len(sums)):
        logits = row(sums, index) + row(bias, 0)
        set_row(linear, index, smaller(zero, zero - logits))
        set_row(faint, index, exp2_product(magnitude(logits), splat(_MINUS_LOG2_E)))
    for index in range(len(sums)):
        set_row(faint, index, _log1p(row(faint, index)) - row(linear, index))
    for index in range(len(sums)):
        found[index] += total(row(faint, index))


@step
def _log1p(x: Any) -> Any:
    series = splat(_LOG1P[0])
    for coefficient in _LOG1P[1:]:
        series = fma(series, x, splat(coefficient))
    return series * x
