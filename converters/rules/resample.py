"""Upsampling: the nearest value is wiring, and interpolation is a weighted sum of membranes."""

import itertools
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from lapis_snn.converters.axes import per_axis
from lapis_snn.converters.frontend.frames import Sliding
from lapis_snn.converters.frontend.translate import (
    Call,
    holding,
    rank,
    translates,
)
from lapis_snn.converters.lowering.builder import Builder
from lapis_snn.converters.lowering.membranes import Signal, as_membrane
from lapis_snn.converters.rules.pool import adaptive_average_pool, sum_pool
from lapis_snn.converters.rules.rule import Form, Shape, lowers, membrane
from lapis_snn.converters.rules.shape import form_of_moved, move
from lapis_snn.nn import wiring

# An interpolation's weights are whole multiples of one part in this many.
_SHARES = 2**12


@translates("interpolate")
def _interpolate(
    node: Node,
    input: Node,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Call:
    axes = rank(input) - 2
    sliding = Sliding.over(input, axes)
    old, new = input.meta["shape"][2:], node.meta["shape"][2:]
    if mode == "area" and scale_factor is None:
        return adaptive_average_pool(node, input, new)
    whole = not any(b % a for a, b in zip(old, new, strict=True))
    if (recompute_scale_factor and mode != "area") or (size and _is_another_tensors(node, new)):
        scale_factor = [b // a for a, b in zip(old, new, strict=True)] if whole else None
    factors = scale_factor if isinstance(scale_factor, list | tuple) else [scale_factor] * axes
    target = {"size": per_axis(new, axes)} if scale_factor is None else {"factors": factors}
    return sliding.call_by_channel(wiring.Resample(mode, align_corners, antialias, **target), node)


def _is_another_tensors(node: Node, size: tuple[int, ...]) -> bool:
    """As in ``size=skip.shape[2:]``, which is a ratio that holds at other input sizes too."""
    earlier = itertools.takewhile(lambda x: x is not node, node.graph.nodes)
    return node.meta["knows_sizes"] and any(x.meta["shape"][2:] == size for x in earlier)


def _resampled(layer: wiring.Resample, shape: Shape, x: Form) -> Form:
    if not layer.mode.startswith("nearest"):
        return membrane(layer, shape, x)
    return form_of_moved(layer(x.channels.double()).long(), shape, x)


@lowers({wiring.Resample: "mode align_corners antialias size factors"}, gives=_resampled)
def _resample(builder: Builder, name: str, layer: wiring.Resample, x: Signal) -> Signal:
    shape = x.shape
    for axis in range(2, len(shape) + 1):
        shares = _shares(layer, axis, shape)
        if layer.mode.startswith("nearest"):
            take = holding(wiring.Take(axis, len(shares)), indices=shares.argmax(1))
            x = move(builder, name, take, x)
        else:
            # Rounding the running sum keeps each row's total at 1.
            totals = (shares.double().cumsum(1) * _SHARES).round() / _SHARES
            shares = totals.diff(dim=1, prepend=torch.zeros_like(totals[:, :1]))
            x = sum_pool(builder, name, as_membrane(name, x), axis, shares)
    return x


def _shares(layer: wiring.Resample, axis: int, shape: Shape) -> Tensor:
    """The matrix ``[outputs, inputs]`` along one axis, so that torch's own rules decide."""
    length = shape[axis - 1]
    impulses = torch.eye(length).view(length, 1, length, *[1] * (len(shape) - 2)).movedim(2, axis)
    responses = layer(impulses.expand(length, 1, *shape[1:])).movedim(axis, 1)
    return responses.flatten(2)[:, :, 0].T
