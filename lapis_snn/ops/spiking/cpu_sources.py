"""Choosing the kernel by which spikes charge a layer's membranes."""

import math
from typing import Any

import numpy as np
import torch
from numpy import ndarray

from lapis_snn.ops.charges import STRIP, Charge, Later, Layout, Source
from lapis_snn.ops.fields import Fields, Windows, channel_fields, fields_of
from lapis_snn.ops.rows import as_array
from lapis_snn.ops.spiking import cpu_synapses, cpu_tables

#: Rows that share one packing of the weights, and one filling of their tables.
_ROWS_A_TILE, _ROWS_A_TABLE = 400, 2048


def charge(
    times: Later, weights: ndarray, windows: Windows, fill: ndarray, window: int, signed: bool
) -> Source:
    """What ``times[rows, channels, *axes]`` charge through ``weights[groups, neurons, taps]``.

    The padding's times are ``fill``. The taps' last axis is the channels.
    """
    fields = fields_of(times, windows, fill, len(weights))
    return charge_fields(fields, Later.of(torch.from_numpy(weights)), window, signed)


def charge_channels(
    times: Later, weights: ndarray, windows: Windows, fill: ndarray, window: int, signed: bool
) -> Source:
    """The same for int8 ``weights[channels, copies, taps]``."""
    values, starts, _, offsets = channel_fields(times, windows, fill, weights.shape[1])
    rest = starts, offsets, weights.reshape(-1, len(offsets)), window, 1 + signed
    shape = _ROWS_A_TABLE, STRIP, 16 * len(offsets)
    return Source(cpu_tables.charge_channels, lambda data: (values(data), *rest), np.int32, *shape)


def charge_heads(affinities: Later, v: Later, window: int) -> Charge:
    """What the times ``v[B, M, C]`` charge through ``affinities[B, heads, N, M]``.

    A channel of a head plays the part of a sample, and a query that of a neuron. So the result is
    ``[C / heads, B * heads * N]``.
    """
    (batch, heads, queries, keys), channels = affinities.shape, v.shape[2]
    width, groups = channels // heads, batch * heads
    firsts = np.arange(batch)[:, None] * keys * channels + np.arange(heads) * width
    places = np.arange(width), firsts.ravel(), np.arange(keys) * channels
    fields = Fields(lambda data: as_array(v.read(data)).ravel(), *places)
    weights = affinities.then(lambda x: x.flatten(0, 1), (groups, queries, keys))
    layout = Layout.along(1, (width, groups * queries))
    return layout.holding(charge_fields(fields, weights, window, False))


def charge_fields(fields: Fields, weights: Later, window: int, signed: bool) -> Source:
    """The same for any fields, and weights of 8 or 16 bits."""
    (_, neurons, taps), lines = weights.shape, 1 + signed
    is_narrow = weights.dtype == torch.int8 and taps * window * 128 < 2**31

    def read(data: Any) -> tuple[Any, ...]:
        return fields.read(data), *fields[1:], as_array(weights.read(data)), window, lines

    if is_narrow and _tables_pay(len(fields.starts), neurons, taps, window, lines):
        tile = cpu_tables.NEURONS
        return Source(cpu_tables.charge, read, np.int32, _ROWS_A_TABLE, tile, 4 * taps)
    # A block has all of a group's neurons, so that its spikes are sorted once.
    dtype = np.int32 if is_narrow else np.int64
    return Source(cpu_synapses.charge, read, dtype, _ROWS_A_TILE, neurons, 4 * taps)


def _tables_pay(rows: int, neurons: int, taps: int, window: int, lines: int) -> bool:
    """Compare the cycles for a row, as fitted on one processor. Both ways give the same sums."""
    filling = 1 + lines * window / min(max(rows, 1), _ROWS_A_TABLE)
    by_tables = math.ceil(neurons / cpu_tables.NEURONS) * (2.5 * taps * filling + 10)
    steps = 30 * window * math.ceil(taps / 768)
    by_sorting = math.ceil(neurons / cpu_synapses.LINE) * (6 * taps + steps) + 7 * taps + 3 * window
    return by_tables < by_sorting
