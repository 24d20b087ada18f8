"""Membranes that each have one synapse, as in a skip connection or a gate, as a CPU kernel."""

from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from lapis_snn.ops.charges import STRIP, STRIP_BYTES, Charge, Later, Layout, Source
from lapis_snn.ops.jit import lean_kernel
from lapis_snn.ops.lanes import if_at_least, least, length, store, take, take_sized, zeros

_MOST_ROWS = 1024


def relay(
    times: Later,
    weights: Tensor,
    window: int,
    signed: bool = False,
    earlier: Later | None = None,
    centre: Tensor | int = 0,
) -> Charge:
    """As the reference's. A weight is less by the time of the ``earlier`` spike in its place.

    One more spike, at a fixed step, brings each synapse the code ``centre``.
    """
    earlier = earlier or Later.of(torch.zeros((), dtype=torch.uint8, device="cpu"))
    layout = Layout.of_pair(times, earlier, weights.shape, np.shape(centre))
    heaviest, centres = layout.by_column(weights), layout.by_column(centre)
    largest = ((abs(heaviest) + 255.0) * (abs(centres) + window)).max(initial=0)
    dtype = np.int32 if largest < 2**31 else np.int64
    constants = heaviest.astype(dtype), centres.astype(dtype), window, 1 + signed
    (spikes, spike_rows), (counted, counted_rows) = layout.spread(times), layout.spread(earlier)

    def read(data: Any) -> tuple[Any, ...]:
        return spikes(data), spike_rows, counted(data), counted_rows, *constants

    return layout.holding(Source(_relay, read, dtype, _MOST_ROWS, 2 * STRIP, window))


@lean_kernel
def _relay(
    top: int,
    bottom: int,
    left: int,
    right: int,
    times: ndarray,
    time_rows: ndarray,
    earlier: ndarray,
    earlier_rows: ndarray,
    weights: ndarray,
    centres: ndarray,
    window: int,
    lines: int,
    sums: ndarray,
) -> None:
    """Run the window from a vector's first spike on."""
    zero = zeros(sums, STRIP_BYTES)
    for row in range(top, bottom):
        spikes, counted, into = times[time_rows[row]], earlier[earlier_rows[row]], sums[row - top]
        for at in range(left, right, length(zero)):
            weight = take(weights, at, zero) - take_sized(counted, 1, at, zero)
            membrane, steps = weight * take(centres, at, zero), take_sized(spikes, 1, at, zero)
            if lines == 2:
                weight = if_at_least(steps, zero + window, zero - weight, weight)
                steps = if_at_least(steps, zero + window, zero + 2 * window - steps, steps)
            first = max(least(steps), 0)
            now = zero + first
            for _ in range(first, window):
                membrane, now = if_at_least(now, steps, membrane + weight, membrane), now + 1
            store(into, at - left, membrane)
