"""Where each neuron's inputs lie in memory, so that a convolution need not copy its patches."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import ndarray

from lapis_snn.ops.charges import Later, Read
from lapis_snn.ops.rows import in_order

#: A kernel for single channels may read this many values beyond the last.
SPARE_VALUES = 64


class Windows(NamedTuple):
    """A convolution's geometry, with one entry for each axis. A linear layer has no axes."""

    size: Sequence[int] = ()
    stride: Sequence[int] = ()
    padding: Sequence[Sequence[int]] = ()
    dilation: Sequence[int] = ()

    def count(self, shape: Sequence[int]) -> int:
        """How many windows there are in ``[rows, channels, *axes]``."""
        return len(_places(shape, self)[0])


class Fields(NamedTuple):
    """Tap k of row r in group g is ``read(data)[starts[r] + groups[g] + offsets[k]]``."""

    read: Read
    starts: ndarray
    groups: ndarray
    offsets: ndarray


def fields_of(
    x: Later, windows: Windows, fill: ndarray, groups: int, dtype: Any = np.uint8, word: int = 1
) -> Fields:
    """The fields of bytes ``x[rows, channels, *axes]``, whose padding holds ``fill[channels]``.

    A tap is ``word`` channels of ``dtype``. Each group's are filled up with zeros to whole taps.
    """
    x, own = x.to(torch.uint8), x.shape[1] // groups
    taps, (starts, pixels) = math.ceil(own / word), _places(x.shape, windows)
    offsets = (pixels[:, None] * groups * taps + np.arange(taps)).ravel()
    places = starts * groups * taps, np.arange(groups) * taps, offsets
    if any(map(any, windows.padding)) or own % word or dtype != np.uint8:
        return Fields(_surrounded(x, windows, fill, groups, taps * word, dtype), *places)
    order = 0, *range(2, len(x.shape)), 1
    return Fields(lambda data: in_order(x.read(data), order).ravel(), *places)


def channel_fields(x: Later, windows: Windows, fill: ndarray, copies: int) -> Fields:
    """The same where each neuron reads one channel, and each channel has ``copies`` neurons.

    Neuron n reads at ``starts[r] + offsets[k] + n``, so there is just one group.
    """
    if copies > 1:
        shape = x.shape[0], x.shape[1] * copies, *x.shape[2:]
        x = x.then(lambda y: y.movedim(1, -1).repeat_interleave(copies, -1).movedim(-1, 1), shape)
    channels, (starts, pixels) = x.shape[1], _places(x.shape, windows)
    read = _surrounded(x, windows, fill.repeat(copies), 1, channels, np.uint8)
    return Fields(read, starts * channels, np.zeros(1, np.intp), pixels * channels)


def _surrounded(
    x: Later, windows: Windows, fill: ndarray, groups: int, width: int, dtype: Any
) -> Read:
    """A padded copy ``[rows, *axes, groups, width]``, flat and with `SPARE_VALUES` more."""
    own, sides = x.shape[1] // groups, _sides(x.shape, windows)
    shape, order = (x.shape[0], *sides, groups, width), (0, *range(2, len(x.shape)), 1)
    inside, borders = [slice(None)], []
    for side, (before, after) in zip(sides, windows.padding, strict=True):
        ends = [slice(before)] * (before > 0) + [slice(side - after, None)] * (after > 0)
        borders += [(*inside, end) for end in ends]
        inside.append(slice(before, side - after))
    # Numpy is slow over a short last axis, such as a photograph's colours.
    pieces = [(..., channel) for channel in range(own)] if own < 4 else [(..., slice(own))]
    line = np.zeros((*sides[-1:], groups, width), dtype)
    if borders:
        line[..., :own] = fill.reshape(groups, own)
    fills = [line[border[-1]] if len(border) > len(sides) else line for border in borders]
    allocate, size = np.empty if own == width else np.zeros, math.prod(shape)

    def read(data: Any) -> ndarray:
        memory, values = allocate(size + SPARE_VALUES, dtype), x.read(data).numpy().transpose(order)
        padded = memory[:size].reshape(shape)
        for border, filling in zip(borders, fills, strict=True):
            padded[border] = filling
        middle, values = padded[tuple(inside)], values.reshape(*values.shape[:-1], groups, own)
        for piece in pieces:
            middle[piece] = values[piece]
        return memory

    return read


def _sides(shape: Sequence[int], windows: Windows) -> list[int]:
    return [size + sum(around) for size, around in zip(shape[2:], windows.padding, strict=True)]


def _places(shape: Sequence[int], windows: Windows) -> tuple[ndarray, ndarray]:
    """In pixels of the padded input: each window's start, and its taps from there."""
    starts, taps = np.arange(shape[0]), np.zeros(1, np.intp)
    for side, size, stride, _, gap in zip(_sides(shape, windows), *windows, strict=True):
        starts = (starts[:, None] * side + np.arange(0, side - (size - 1) * gap, stride)).ravel()
        taps = (taps[:, None] * side + np.arange(size) * gap).ravel()
    return starts, taps
