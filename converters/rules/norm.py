"""Layer norm and RMS norm become neurons whose threshold is their token's deviation."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Node

from lapis_snn import graph
from lapis_snn.converters.frontend.frames import reshaped
from lapis_snn.converters.frontend.translate import (
    BATCH_FIRST,
    Call,
    argument,
    constant,
    expect,
    holding,
    is_batch_first,
    layer_axis,
    layout_of,
    operation_name,
    rank,
    sample_shape,
    translates,
)
from lapis_snn.converters.lowering.builder import Builder
from lapis_snn.converters.lowering.membranes import Pending, Signal, as_membrane, in_one_unit
from lapis_snn.converters.lowering.terms import Codes, compact
from lapis_snn.converters.rules.arithmetic import translate_batch_norm
from lapis_snn.converters.rules.fire import codes_of, firing_of, grid_of, onto_grid
from lapis_snn.converters.rules.rule import Form, lowers
from lapis_snn.converters.rules.shape import move
from lapis_snn.nn import Quantizer, wiring
from lapis_snn.nn.norm import Norm
from lapis_snn.ops.integer.reference import FRACTION_BITS, TOKEN_BITS

# A stream's bound is its worst case, and can be a million times its usual values.
_BITS_OF_THE_STREAM = 32


@translates("layer_norm")
def _layer_norm(
    node: Node,
    input: Node,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Call:
    for dim in range(-len(normalized_shape), 0):
        layer_axis(input, dim)
    layer = Norm(normalized_shape, eps, centred=operation_name(node) == "layer_norm")
    return Call(holding(layer, weight=weight, bias=bias), [input])


@translates("rms_norm")
def _rms_norm(
    node: Node,
    input: Node,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Call:
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    return _layer_norm(node, input, normalized_shape, weight, None, eps)


@translates("group_norm")
def _group_norm(
    node: Node,
    input: Node,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Call:
    expect(layout_of(input).axis == 0, BATCH_FIRST)
    if is_batch_first(input):
        layer = nn.GroupNorm(num_groups, input.meta["shape"][1], eps)
        return Call(holding(layer, weight=weight, bias=bias), [input])
    # Each frame that was folded into the batch has groups of its own.
    frames, channels, *sides = shape = sample_shape(input)
    weight, bias = (x if x is None else constant(x).repeat(frames) for x in (weight, bias))
    layer = nn.GroupNorm(frames * num_groups, frames * channels, eps)
    x = reshaped(input, [frames * channels, *sides])
    return reshaped(Call(holding(layer, weight=weight, bias=bias), [x]), shape)


@translates("instance_norm")
def _instance_norm(
    node: Node,
    input: Node,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Call:
    if use_input_stats:
        return _group_norm(node, input, input.meta["shape"][1], weight, bias, eps)
    return translate_batch_norm(node, input, running_mean, running_var, weight, bias, eps=eps)


@translates("mul div truediv", first=True)
def _written_out(node: Node, input: Any, other: Any, **_: Any) -> Call | None:
    """``x * rsqrt(mean(x^2) + eps)`` or ``x / sqrt(...)``, where x may be ``y - mean(y)``."""
    root = "rsqrt" if operation_name(node) == "mul" else "sqrt"
    if root == "rsqrt" and operation_name(input) == root:
        input, other = other, input
    if operation_name(other) != root or operation_name(inner := other.args[0]) != "add":
        return None
    spread, eps = inner.args
    if not isinstance(eps, int | float) or operation_name(spread) not in ("var", "mean"):
        return None
    if (dim := _kept_axis(spread)) is None:
        return None
    x, source = _uncast(input), _uncentred(input, dim)
    if operation_name(spread) == "var":
        unbiased = argument(spread, 2, "unbiased", spread.kwargs.get("correction", 1))
        matches = source is not None and _uncast(spread.args[0]) is source and not unbiased
    else:
        base = _base_of_square(spread.args[0])
        matches = base is x or (source is not None and _uncentred(base, dim) is source)
    if not matches:
        return None
    layer = Norm([x.meta["shape"][dim]], eps, centred=source is not None)
    axis, axes = layer_axis(x, dim), range(len(sample_shape(x)) + 1)
    if axis == axes[-1]:
        return Call(layer, [source or x])
    # Channels that come first, as in ConvNeXt, are put last meanwhile.
    order = [*(other for other in axes if other != axis), axis]
    normed = Call(layer, [Call(wiring.Permute(order), [source or x], "permute")])
    return Call(wiring.Permute([order.index(other) for other in axes]), [normed], "permute")


def _uncast(x: Any) -> Any:
    return _uncast(x.args[0]) if operation_name(x) in ("float", "to", "type_as") else x


def _uncentred(x: Any, dim: int) -> Node | None:
    """y, if x is ``y - y.mean(dim, keepdim=True)``."""
    if operation_name(x := _uncast(x)) == "sub" and operation_name(mean := x.args[1]) == "mean":
        source = _uncast(x.args[0])
        return source if _uncast(mean.args[0]) is source and _kept_axis(mean) == dim else None
    return None


def _base_of_square(x: Any) -> Any:
    name = operation_name(x)
    is_square = name == "square" or (name, x.args[1:]) in (("pow", (2,)), ("mul", x.args[:1]))
    return _uncast(x.args[0]) if is_square else None


def _kept_axis(reduction: Node) -> int | None:
    """The one axis that it reduces, if it keeps that."""
    dims = argument(reduction, 1, "dim")
    dims = list(dims) if isinstance(dims, Sequence) else [dims]
    kept = rank(reduction) == rank(reduction.all_input_nodes[0])
    return dims[0] % rank(reduction) if kept and len(dims) == 1 and dims != [None] else None


@lowers(
    {Norm: "shape eps centred"},
    gives=lambda layer, shape, x: Form.of("pending", shape, -len(layer.shape)),
)
def _norm(builder: Builder, name: str, layer: Norm, x: Signal) -> Pending:
    def fire(neurons: str, quantizer: Quantizer) -> Codes:
        axes = tuple(range(-len(layer.shape), 0))
        held = as_membrane(name, x).settle(builder)
        held = in_one_unit(
            builder, f"{name}.input", held, tuple(range(len(x.shape))), _BITS_OF_THE_STREAM
        )
        floor = round(math.sqrt(layer.eps) / held.weight.item())
        if max(floor, held.node.bound * math.prod(layer.shape)) >= 2**62:
            raise ValueError(
                "the sum of a token could pass 2^62; look for a weight far out of scale"
            )
        node = builder.add(
            graph.Norm,
            neurons,
            [held.node],
            "spikes",
            x.shape,
            **firing_of(quantizer, x.shape),
            axes=len(axes),
            centred=layer.centred,
            floor=floor,
            **dividing(
                builder, quantizer, x.shape, layer.weight, layer.bias, 2 ** (TOKEN_BITS + 1)
            ),
        )
        return codes_of(node, quantizer)

    return Pending(name, x.shape, fire)


@lowers(
    {nn.GroupNorm: "num_groups num_channels eps"},
    gives=lambda layer, shape, x: Form.of("pending", shape, 1),
)
def _norm_of_groups(builder: Builder, name: str, layer: nn.GroupNorm, x: Signal) -> Pending:
    """A layer norm of the same neurons, laid out as ``[groups, channels of a group, ...]``."""
    shape = (layer.num_groups, layer.num_channels // layer.num_groups, *x.shape[1:])

    def grouped(values: Tensor) -> Tensor:
        return values.unflatten(0, shape[:2]) if len(values) > 1 else values[None]

    def fire(neurons: str, quantizer: Quantizer) -> Codes:
        norm = Norm(shape[1:], layer.eps)
        weight, bias = (y.view(-1, *[1] * len(shape[2:])) for y in (layer.weight, layer.bias))
        slope, shift = onto_grid(quantizer, x.shape)
        norm.weight = nn.Parameter(grouped(weight * slope))
        norm.bias = nn.Parameter(grouped(bias * slope + shift))
        scale, zero_point = map(grouped, torch.broadcast_tensors(*grid_of(quantizer, x.shape)))
        alike = Quantizer(quantizer.window, channels=scale.shape, signed=quantizer.signed)
        alike.set_grid(scale.contiguous(), zero_point.contiguous())
        if (dead_zone := firing_of(quantizer, x.shape).get("dead_zone")) is not None:
            alike.set_dead_zone(grouped(dead_zone).expand_as(scale))
        groups = move(builder, f"{name}.input", wiring.Reshape(shape), as_membrane(name, x))
        node = _norm(builder, name, norm, groups).fire(f"{neurons}.groups", alike).node
        return codes_of(builder.add(graph.Reshape, neurons, [node], "spikes", x.shape), quantizer)

    return Pending(name, x.shape, fire)


def dividing(
    builder: Builder,
    quantizer: Quantizer,
    shape: tuple[int, ...],
    weight: Tensor,
    bias: Tensor,
    bound: int,
) -> dict[str, Any]:
    """The gain and offset of neurons that round ``weight * x / divisor + bias`` to their codes.

    Neither x nor the divisor may pass ``bound``.
    """
    (scale, zero_point), (slope, shift) = grid_of(quantizer, shape), onto_grid(quantizer, shape)
    gain = weight * slope / scale * 2**FRACTION_BITS
    offset = ((bias * slope + shift) / scale + zero_point + 0.5) * 2**FRACTION_BITS
    builder.check_exact((gain.abs() + offset.abs()).max().item() * bound)
    return {"gain": compact(gain).round().long(), "offset": compact(offset).round().long()}
