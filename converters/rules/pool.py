"""Max pooling becomes the earliest spike, and a mean becomes a sum."""

import math
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Node

from lapis_snn import graph
from lapis_snn.converters.axes import per_axis
from lapis_snn.converters.frontend.frames import Sliding
from lapis_snn.converters.frontend.translate import (
    Call,
    Traced,
    expect,
    layer_axis,
    operation_name,
    rank,
    sample_shape,
    translates,
)
from lapis_snn.converters.lowering.builder import Builder
from lapis_snn.converters.lowering.membranes import (
    Membrane,
    Pending,
    Signal,
    as_membrane,
    in_one_unit,
)
from lapis_snn.converters.lowering.terms import BITS_WORTH_KEEPING, Codes, Held, compact, uniform
from lapis_snn.converters.rules.rule import RULES, Form, Shape, along, lowers, membrane, shape_after
from lapis_snn.converters.rules.shape import move
from lapis_snn.nn import Quantizer, wiring

_MAX_POOL = "kernel_size stride padding dilation ceil_mode"
_AVERAGE_POOL = "kernel_size stride padding ceil_mode count_include_pad"
# Each by its number of axes.
_MAXIMA: Any = (nn.MaxPool1d, nn.MaxPool2d, nn.MaxPool3d)
_ADAPTIVE_MAXIMA = (nn.AdaptiveMaxPool1d, nn.AdaptiveMaxPool2d, nn.AdaptiveMaxPool3d)
_AVERAGES: Any = (nn.AvgPool1d, nn.AvgPool2d, nn.AvgPool3d)
_ADAPTIVE_AVERAGES = (nn.AdaptiveAvgPool1d, nn.AdaptiveAvgPool2d, nn.AdaptiveAvgPool3d)
MAX_POOLS = (*_MAXIMA, *_ADAPTIVE_MAXIMA)


@translates("max_pool1d max_pool2d max_pool3d")
def _max_pool(
    node: Node,
    input: Node,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Call:
    sliding = _sliding(node, input)
    if _is_global(node, input, kernel_size, padding):
        return _adaptive_max_pool(node, input, 1)
    given = kernel_size, stride or kernel_size, padding, dilation
    settings = map(sliding.setting, given, (1, 1, 0, 1))
    return sliding.call(sliding.layer("MaxPool")(*settings, ceil_mode=ceil_mode))


@translates("adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d")
def _adaptive_max_pool(
    node: Node, input: Node, output_size: Any, return_indices: bool = False
) -> Call:
    sliding = _sliding(node, input)
    sides = zip(input.meta["shape"], node.meta["shape"], strict=True)
    expect(not any(a % b for a, b in sides), "its output size must divide its input's")
    size = _output_size(node, output_size, sliding.on_frames)
    return sliding.call(sliding.layer("AdaptiveMaxPool")(size))


@translates("amax max", rearranges=True)
def _largest(node: Node, input: Node, dim: Any = None, keepdim: bool = False) -> Traced:
    expect(isinstance(dim, int | Sequence), "only the maximum along an axis converts")
    axes = sorted(layer_axis(input, axis) for axis in per_axis(dim, 1))
    shape = (1, *sample_shape(input))
    others = [axis for axis in range(1, len(shape)) if axis not in axes]
    rows = [math.prod(shape[axis] for axis in part) for part in (others, axes)]
    x = Call(wiring.Reshape(rows), [Call(wiring.Permute([0, *others, *axes]), [input])])
    return Call(wiring.Reshape(sample_shape(node)), [Call(nn.AdaptiveMaxPool1d(1), [x])])


@translates("avg_pool1d avg_pool2d avg_pool3d")
def _average_pool(
    node: Node,
    input: Node,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Call:
    expect(divisor_override is None, "divisor_override is not supported; multiply the mean")
    sliding = _sliding(node, input)
    if _is_global(node, input, kernel_size, padding):
        return adaptive_average_pool(node, input, 1)
    settings = (per_axis(x, sliding.axes) for x in (kernel_size, stride or kernel_size, padding))
    # With an axis for frames, torch would refuse a picture that is smaller than the kernel.
    pool = _AVERAGES[sliding.axes - 1](*settings, ceil_mode, count_include_pad)
    return sliding.call_by_channel(pool, node)


@translates("adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d")
def adaptive_average_pool(node: Node, input: Node, output_size: Any) -> Call:
    sliding = _sliding(node, input)
    size = _output_size(node, output_size, sliding.on_frames)
    return sliding.call(sliding.layer("AdaptiveAvgPool")(size))


@translates("mean sum", rearranges=True)
def _mean(node: Node, input: Node, dim: Any = None, keepdim: bool = False) -> Call:
    dims = [dim] if isinstance(dim, int) else dim or [0]
    layer = wiring.Mean if operation_name(node) == "mean" else wiring.Total
    return Call(layer([layer_axis(input, axis) for axis in dims], keepdim), [input])


def _is_global(node: Node, input: Node, size: Any, padding: Any) -> bool:
    """As in ``avg_pool2d(x, x.shape[2:])``, which stays global at other input sizes."""
    sides = input.meta["shape"][2:]
    covers = per_axis(size, len(sides)) == sides and not any(per_axis(padding, 1))
    return covers and node.meta["knows_sizes"]


def _output_size(node: Node, asked: Any, with_frames: bool) -> Any:
    """None keeps an axis as it is, at any size."""
    sizes = node.meta["shape"][2:]
    if isinstance(asked, Sequence) and len(sizes) > 1:
        sizes = tuple(a and b for a, b in zip(asked, sizes, strict=True))
    sizes = (None,) * with_frames + sizes
    return sizes[0] if len(sizes) == 1 else sizes


def _sliding(node: Node, input: Node) -> Sliding:
    axes = (
        rank(input) - 2 if operation_name(node) == "interpolate" else int(operation_name(node)[-2])
    )
    return Sliding.over(input, axes)


def _earliest(layer: nn.Module, shape: Shape, x: Form) -> Form:
    if x.kind == "spikes" and x.varies_only_along(1):
        return replace(x, channels=compact(x.channels).expand(1, *shape))
    return Form.of("pending", shape, 1)


def _pooled(layer: Any, shape: Shape, x: Form) -> Form:
    channels = compact(x.channels)
    axes = layer.axes if isinstance(layer, wiring.Mean) else range(2, channels.dim())
    if not x.coded or x.has_zero_point or any(channels.shape[axis] > 1 for axis in axes):
        return membrane(layer, shape, x)
    if isinstance(layer, wiring.Mean):
        channels = channels.amax(layer.axes, layer.keepdim)
    return replace(x, kind="counts", channels=channels.expand(1, *shape))


@lowers(
    dict.fromkeys(_MAXIMA, _MAX_POOL) | dict.fromkeys(_ADAPTIVE_MAXIMA, "output_size"),
    gives=_earliest,
)
def _maximum(builder: Builder, name: str, layer: Any, x: Signal) -> Codes | Pending:
    if hasattr(layer, "output_size"):
        sides = list(zip(x.shape[1:], shape_after(layer, x)[1:], strict=True))
        if any(a % b for a, b in sides):
            raise ValueError(f"its output size must divide its input's, {list(x.shape[1:])}")
        layer = _MAXIMA[len(sides) - 1]([a // b for a, b in sides])

    def after_firing(neurons: str, quantizer: Quantizer) -> Codes:
        """Only spikes pool, and rounding commutes with the maximum."""
        fire: Any = RULES[type(quantizer)].lower
        return _earliest_spike(builder, name, layer, fire(builder, neurons, quantizer, x))

    of_spikes = isinstance(x, Codes) and x.node.kind == "spikes"
    if of_spikes and all(part.numel() == len(part) for part in (x.step, x.zero_point)):  # type: ignore[union-attr]
        return _earliest_spike(builder, name, layer, x)  # type: ignore[arg-type]
    return Pending(name, shape_after(layer, x), after_firing)


def _earliest_spike(builder: Builder, name: str, layer: nn.MaxPool2d, x: Codes) -> Codes:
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
    fields: dict[str, Any] = {
        "size": size,
        "stride": stride,
        "padding": padding,
        "dilation": dilation,
    }
    node = builder.add(graph.MaxPool, name, [x.node], "spikes", shape, None, **fields)
    return replace(x, node=node)


@lowers(dict.fromkeys((wiring.Mean, wiring.Total), "axes keepdim"), gives=_pooled)
def _sum_over_axes(builder: Builder, name: str, layer: wiring.Mean, x: Signal) -> Signal:
    shape = shape_after(layer, x)
    for axis in layer.axes:
        axis %= len(x.shape) + 1
        length = x.shape[axis - 1]
        share = 1 if isinstance(layer, wiring.Total) else 1 / length
        x = sum_pool(builder, name, x, axis, torch.full((1, length), share, dtype=torch.float64))
    return x if layer.keepdim else move(builder, name, wiring.Reshape(shape), x)


@lowers(
    dict.fromkeys(_AVERAGES, _AVERAGE_POOL) | dict.fromkeys(_ADAPTIVE_AVERAGES, "output_size"),
    gives=_pooled,
)
def _sum_over_windows(builder: Builder, name: str, layer: Any, x: Signal) -> Signal:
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
        x = sum_pool(builder, name, x, axis + 2, _shares(pool, length, shape[axis + 1]))
    return x


def _shares(pool: nn.Module, inputs: int, outputs: int) -> Tensor:
    """The pool's matrix ``[outputs, inputs]``: its gradient, so that torch's own rules decide."""
    with torch.inference_mode(False), torch.enable_grad():
        rows = torch.zeros(outputs, inputs, dtype=torch.float64, requires_grad=True)
        return torch.autograd.grad(pool(rows).trace(), rows)[0]


def sum_pool(builder: Builder, name: str, x: Signal, axis: int, shares: Tensor) -> Signal:
    divisor = math.lcm(
        *(Fraction(s).limit_denominator().denominator for s in shares.unique().tolist())
    )
    members = (shares * divisor).round().long().contiguous()
    # Padding and unequal windows would give other codes a zero point for each place.
    is_plain = isinstance(x, Codes) and not (x.node.signed or x.zero_point.any())
    if isinstance(x, Codes) and is_plain and x.step.shape[axis - 1] == 1:
        source, worth, bound = x.node, x.step, uniform(x.node.bound, x.shape)
    else:
        held = as_membrane(name, x).settle(builder)
        held = in_one_unit(builder, name, held, (axis - 1,), BITS_WORTH_KEEPING)
        source, worth, bound = held.node, held.weight, held.bound
    bound = bound.amax(axis - 1, keepdim=True) * members.abs().sum(1).max()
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
