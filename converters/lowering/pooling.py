"""Max pooling becomes the earliest spike, and a mean becomes a sum."""

import math
from dataclasses import replace
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor, nn

from lapis_snn import graph
from lapis_snn.converters.axes import per_axis
from lapis_snn.converters.lowering.builder import Builder
from lapis_snn.converters.lowering.membranes import Membrane, Signal, as_membrane, summed
from lapis_snn.converters.lowering.moving import move
from lapis_snn.converters.lowering.rules import along, lowers, shape_after
from lapis_snn.converters.lowering.terms import Codes, Held, uniform
from lapis_snn.nn import (
    wiring,
)


@lowers(nn.MaxPool1d, nn.MaxPool2d)
def _max_pool(builder: Builder, name: str, layer: nn.MaxPool2d, x: Signal) -> Codes:
    if not isinstance(x, Codes) or x.node.kind != "spikes":
        raise ValueError("it pools spikes only; put a Quantizer before it")
    for part in (x.step, x.zero_point):
        along(part, 0, x.shape)
    shape = shape_after(layer, x)
    size, stride, before, dilation = (
        list(per_axis(setting, len(shape) - 1))
        for setting in (layer.kernel_size, layer.stride, layer.padding, layer.dilation)
    )
    padding = []
    for axis, (inputs, outputs) in enumerate(zip(x.shape[1:], shape[1:], strict=True)):
        covered = (outputs - 1) * stride[axis] + (size[axis] - 1) * dilation[axis] + 1
        padding.append([before[axis], max(0, covered - before[axis] - inputs)])
    fields = {"size": size, "stride": stride, "padding": padding, "dilation": dilation}
    node = builder.add(graph.MaxPool, name, [x.node], "spikes", shape, None, **fields)
    return replace(x, node=node)


@lowers(wiring.Mean)
def _mean(builder: Builder, name: str, layer: wiring.Mean, x: Signal) -> Signal:
    shape = shape_after(layer, x)
    for axis in layer.axes:
        axis %= len(x.shape) + 1
        length = x.shape[axis - 1]
        x = _sum_pool(
            builder, name, x, axis, torch.full((1, length), 1 / length, dtype=torch.float64)
        )
    return x if layer.keepdim else move(builder, name, wiring.Reshape(shape), x)


@lowers(nn.AvgPool1d, nn.AvgPool2d, nn.AdaptiveAvgPool1d, nn.AdaptiveAvgPool2d)
def _average_pool(builder: Builder, name: str, layer: Any, x: Signal) -> Signal:
    if getattr(layer, "divisor_override", None):
        raise ValueError("divisor_override cannot be frozen; scale the next layer instead")
    shape = shape_after(layer, x)
    for axis, length in enumerate(x.shape[1:]):
        if hasattr(layer, "output_size"):
            pool: nn.Module = nn.AdaptiveAvgPool1d(shape[axis + 1])
        else:
            size, stride, padding = (
                per_axis(setting, len(shape) - 1)[axis]
                for setting in (layer.kernel_size, layer.stride, layer.padding)
            )
            pool = nn.AvgPool1d(size, stride, padding, layer.ceil_mode, layer.count_include_pad)
        x = _sum_pool(builder, name, x, axis + 2, _shares(pool, length, shape[axis + 1]))
    return x


def _shares(pool: nn.Module, inputs: int, outputs: int) -> Tensor:
    """The pool's matrix ``[outputs, inputs]``: its gradient, so that torch's own rules decide."""
    with torch.inference_mode(False), torch.enable_grad():
        rows = torch.zeros(outputs, inputs, dtype=torch.float64, requires_grad=True)
        return torch.autograd.grad(pool(rows).trace(), rows)[0]


def _sum_pool(builder: Builder, name: str, x: Signal, axis: int, shares: Tensor) -> Signal:
    divisor = math.lcm(
        *(Fraction(s).limit_denominator().denominator for s in shares.unique().tolist())
    )
    members = (shares * divisor).round().long().contiguous()
    # Padding and unequal windows would give pooled signed codes a zero point for each place.
    if isinstance(x, Codes) and not x.zero_point.any() and x.step.shape[axis - 1] == 1:
        source, worth, bound = x.node, x.step, uniform(x.node.bound, x.shape)
    else:
        held = _in_one_unit(builder, name, as_membrane(name, x).settle(builder), axis)
        source, worth, bound = held.node, held.weight, held.bound
    bound = bound.amax(axis - 1, keepdim=True) * members.sum(1).max()
    shape = (*x.shape[: axis - 1], len(members), *x.shape[axis:])
    node = builder.add(
        graph.SumPool,
        name,
        [source],
        "membrane" if source.kind == "membrane" else "counts",
        shape,
        bound.max().item(),
        axis=axis,
        members=members,
        of_spikes=source.kind == "spikes",
    )
    if node.kind == "counts":
        return Codes(node, worth / divisor, uniform(0, shape))
    return Membrane.of(name, shape, Held(node, worth / divisor, bound))


def _in_one_unit(builder: Builder, name: str, held: Held, axis: int) -> Held:
    """Membranes can be summed along ``axis`` only if an integer is worth the same all along it."""
    if held.weight.shape[axis - 1] == 1:
        return held
    held = held.narrowed(builder, held.reach.amax(axis - 1, keepdim=True))
    unit = held.weight.amin(axis - 1, keepdim=True) / builder.precision
    return summed(builder, name, [held], unit, uniform(0, held.node.shape))
