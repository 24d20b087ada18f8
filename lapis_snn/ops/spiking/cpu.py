"""The same neurons, event-driven: a synapse works only when its one spike comes."""

import numpy as np
import torch
from torch import Tensor

from lapis_snn.ops.charges import Charge, Later, Layout
from lapis_snn.ops.fields import Fields
from lapis_snn.ops.integer import cpu as integer
from lapis_snn.ops.integer.cpu_ladders import rungs_reached
from lapis_snn.ops.rows import as_array
from lapis_snn.ops.spiking import cpu_neurons, cpu_relays, cpu_sources, reference

fire_on_quotients = cpu_neurons.fire_on_quotients


def integrate(times: Tensor, weights: Tensor, window: int, signed: bool = False) -> Tensor:
    if weights.dtype not in (torch.int8, torch.int16) or not times.numel() * weights.numel():
        return reference.integrate(times, weights, window, signed)
    groups, rows, taps = times.shape
    if weights.shape[:2] != (groups, taps):
        raise ValueError(f"spikes {list(times.shape)} do not fit weights {list(weights.shape)}")
    places = np.arange(rows) * taps, np.arange(groups) * rows * taps, np.arange(taps)
    fields = Fields(lambda _: as_array(times.byte()).ravel(), *places)
    source = cpu_sources.charge_fields(fields, Later.of(weights.mT), window, signed)
    sums = Layout.along(1, (rows, groups * weights.shape[2])).holding(source).tensor().read(None)
    return sums.unflatten(1, (groups, -1)).transpose(0, 1)


def relay(times: Tensor, weights: Tensor, window: int, signed: bool = False) -> Tensor:
    return cpu_relays.relay(Later.of(times), weights, window, signed).tensor().read(None)


def fire(
    membrane: Tensor,
    threshold: Tensor,
    window: int,
    signed: bool = False,
    head_start: Tensor | int = 0,
) -> Tensor:
    x = Charge.of(Later.of(membrane), threshold.shape, np.shape(head_start))
    return cpu_neurons.fire(x, threshold, window * (1 + signed), head_start).read(None)


def stop_early(times: Tensor, window: int, dead_zone: Tensor, spared_tokens: int) -> Tensor:
    return integer.silence(times, window, dead_zone, spared_tokens)


def fire_on_ladders(membrane: Tensor, upper: Tensor, lower: Tensor, signed: bool = False) -> Tensor:
    """A spike's time, on either line, is the number of rungs that its membrane does not reach."""
    x = Charge.of(Later.of(membrane), upper.shape[:-1], lower.shape[:-1])
    return rungs_reached(x, upper, lower, missed=True).read(None)


def distances(q: Tensor, k: Tensor, window: int, signed: bool = False) -> Tensor:
    """Just one of two neurons has fired in as many steps as lie between their times."""
    return integer.distances(*(x.clamp(max=window * (1 + signed)) for x in (q, k)))
