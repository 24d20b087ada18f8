"""Sums, constants and batch norm fold into the membrane that they act on."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Node

from lapis_snn.converters.frontend.frames import Sliding
from lapis_snn.converters.frontend.translate import (
    Call,
    Traced,
    expect,
    expect_broadcast,
    holding,
    is_batch_first,
    layer_axis,
    per_sample,
    rank,
    translates,
)
from lapis_snn.converters.lowering.builder import Builder
from lapis_snn.converters.lowering.membranes import Membrane, Signal, as_membrane
from lapis_snn.converters.lowering.terms import compact, merged, uniform
from lapis_snn.converters.rules.rule import STREAM, Form, joined, lowers
from lapis_snn.converters.rules.shape import broadcast
from lapis_snn.nn import wiring
from lapis_snn.nn.tokens import TokenNorm

_NORM = "num_features eps momentum affine"


@translates("batch_norm")
def translate_batch_norm(
    node: Node,
    input: Node,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Call:
    expect(not training, "it uses each batch's own statistics; set track_running_stats=True")

    def made(norm: Any) -> nn.Module:
        # In evaluation, torch passes 0 for momentum=None.
        layer = norm(input.meta["shape"][1], eps, momentum or None)
        tensors = {"running_mean": running_mean, "running_var": running_var}
        return holding(layer, weight=weight, bias=bias, **tensors)

    if rank(input) > 2:
        sliding = Sliding.over(input, rank(input) - 2)
        return sliding.call(made(sliding.layer("BatchNorm")))
    layer_axis(input, 1)
    # Tokens or frames may have been folded into the batch.
    return Call(made(nn.BatchNorm1d if is_batch_first(input) else TokenNorm), [input])


@translates("add radd")
def _add(node: Node, input: Any, other: Any, alpha: float = 1) -> Traced:
    return weighted_sum(node, input, 1, other, alpha)


@translates("sub subtract")
def _subtract(node: Node, input: Any, other: Any, alpha: float = 1) -> Traced:
    return weighted_sum(node, input, 1, other, -alpha)


@translates("rsub")
def _subtract_from(node: Node, input: Any, other: Any) -> Traced:
    return weighted_sum(node, input, -1, other, 1)


@translates("mul rmul multiply")
def _multiply(node: Node, input: Any, other: Any) -> Traced | None:
    traced, factor = (input, other) if isinstance(input, Node) else (other, input)
    return None if isinstance(factor, Node) else scaled(node, traced, factor)


@translates("div truediv divide true_divide")
def _divide(node: Node, input: Any, other: Any) -> Traced:
    expect(not isinstance(other, Node), "it divides by an activation")
    return scaled(node, input, 1 / other)


@translates("neg")
def _negate(node: Node, input: Node) -> Traced:
    return scaled(node, input, -1)


def weighted_sum(node: Node, first: Any, a: float, second: Any, b: float) -> Traced:
    """``a * first + b * second``, of which one may be a constant."""
    if not isinstance(first, Traced):
        first, a, second, b = second, b, first, a
    traced = scaled(node, first, a)
    if isinstance(second, Traced):
        return Call(wiring.Add(), [traced, scaled(node, second, b)])
    if not isinstance(second, Tensor) and second == 0:
        return traced
    return offset_by(traced, per_sample(node, second * b))


def offset_by(traced: Traced, offset: Tensor) -> Traced:
    return Call(holding(wiring.Offset(offset.shape), offset=offset), [traced])


def scaled(node: Node, traced: Traced, factor: Any) -> Traced:
    """An operand of ``node``, times a constant."""
    if isinstance(traced, Node):
        expect_broadcast(node, traced)
    if not isinstance(factor, Tensor) and factor == 1:
        return traced
    factor = per_sample(node, factor)
    return Call(holding(wiring.Scale(factor.shape), factor=factor), [traced])


@lowers({wiring.Add: ""}, needs=lambda layer: [STREAM, STREAM], gives=joined)
def _join(builder: Builder, name: str, layer: wiring.Add, *parts: Signal) -> Membrane:
    first, second = (
        as_membrane(name, broadcast(builder, name, x, other.shape))
        for x, other in (parts, parts[::-1])
    )
    return Membrane(name, first.shape, merged(first.terms + second.terms), first.bias + second.bias)


@lowers({wiring.Offset: "shape"})
def _offset(builder: Builder, name: str, layer: wiring.Offset, x: Signal) -> Membrane:
    x = as_membrane(name, broadcast(builder, name, x, layer.shape))
    return Membrane(name, x.shape, list(x.terms), x.bias + layer.offset)


@lowers({wiring.Scale: "shape"})
def _scale(builder: Builder, name: str, layer: wiring.Scale, x: Signal) -> Membrane:
    x = broadcast(builder, name, x, layer.shape)
    return as_membrane(name, x).scaled(builder, compact(uniform(1, x.shape) * layer.factor))


@lowers(
    dict.fromkeys((nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, TokenNorm), _NORM),
    gives=lambda layer, shape, x: Form.of("membrane", shape, -1 if type(layer) is TokenNorm else 1),
)
def batch_norm(builder: Builder, name: str, layer: nn.BatchNorm1d, x: Signal) -> Membrane:
    if layer.running_mean is None or layer.running_var is None:
        raise ValueError("it keeps no running statistics; set track_running_stats=True")
    factor, shift = (layer.running_var.double() + layer.eps).rsqrt(), torch.zeros(())
    if layer.affine:
        factor, shift = factor * layer.weight, layer.bias
    channels = [1] * len(x.shape)
    channels[-1 if isinstance(layer, TokenNorm) else 0] = -1
    normed = as_membrane(name, x).scaled(builder, factor.view(channels))
    return replace(normed, bias=normed.bias + (shift - factor * layer.running_mean).view(channels))
