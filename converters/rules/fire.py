"""ReLUs and Quantizers become the input code and code neurons, or clear a negative membrane."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Node

from lapis_snn import graph
from lapis_snn.converters.frontend.translate import Call, expect, translates
from lapis_snn.converters.lowering.builder import Builder, precision
from lapis_snn.converters.lowering.membranes import Membrane, Pending, Signal, as_membrane
from lapis_snn.converters.lowering.terms import Codes, compact, uniform
from lapis_snn.converters.rules.rule import Shape, lowers
from lapis_snn.nn import InputQuantizer, Quantizer
from lapis_snn.nn.pointwise import Pointwise
from lapis_snn.nn.staircase import Staircase


@translates("relu")
def _relu(node: Node, input: Node, inplace: bool = False) -> Call:
    return Call(nn.ReLU(), [input])


@translates("relu6")
def _relu6(node: Node, input: Node, inplace: bool = False) -> Call:
    return _clamp(node, input, 0, 6)


@translates("hardtanh")
def _hardtanh(
    node: Node, input: Node, min_val: float = -1, max_val: float = 1, inplace: bool = False
) -> Call:
    return _clamp(node, input, min_val, max_val)


@translates("clamp_max")
def _clamp_max(node: Node, input: Node, max: float) -> Call:
    return _clamp(node, input, None, max)


@translates("clamp clip clamp_min")
def _clamp(node: Node, input: Node, min: float | None = None, max: float | None = None) -> Call:
    # JSON has no infinity.
    largest = torch.finfo(torch.float32).max
    limits = (-largest if min is None else min, largest if max is None else max)
    plain = all(isinstance(limit, int | float) for limit in limits)
    expect(plain and limits[0] < limits[1], "its limits must be two numbers, the lower first")
    if min == 0:
        return Call(nn.ReLU() if max in (None, math.inf) else nn.Hardtanh(0, limits[1]), [input])
    finite = torch.tensor(limits, dtype=torch.float64).clamp(-largest, largest)
    return Call(Pointwise("hardtanh", finite.tolist()), [input])


@lowers({InputQuantizer: "shape window channels signed spared_tokens"})
def _encode(builder: Builder, name: str, layer: InputQuantizer) -> Codes:
    scale, zero_point = (torch.as_tensor(x).tolist() for x in layer.grid)
    fields: Any = firing_of(layer, layer.shape) | {"step": scale, "zero_point": zero_point}
    return codes_of(builder.add(graph.Encode, name, [], "spikes", layer.shape, **fields), layer)


@lowers({Quantizer: "window zero_point channels signed spared_tokens"})
def fire(builder: Builder, name: str, layer: Quantizer, x: Signal) -> Codes:
    if isinstance(x, Pending):
        return x.fire(name, layer)
    scale, zero_point = grid_of(layer, x.shape)
    held = as_membrane(name, x).settle(builder, coarsest=scale / precision(layer.coding.top))
    threshold = compact(scale / held.weight).round()
    builder.check_exact((threshold * (zero_point.abs() + layer.coding.top)).max().item())
    node = builder.add(
        graph.Fire,
        name,
        [held.node],
        "spikes",
        x.shape,
        **firing_of(layer, x.shape),
        threshold=threshold.long(),
        zero_point=zero_point.long() if zero_point.numel() > 1 else int(zero_point),
    )
    return codes_of(node, layer)


@lowers({nn.ReLU: ""})
def _rectify(builder: Builder, name: str, layer: nn.ReLU, x: Signal) -> Membrane:
    held = as_membrane(name, x).settle(builder)
    node = builder.add(graph.Rectify, name, [held.node], "membrane", x.shape, held.node.bound)
    return Membrane.of(name, x.shape, replace(held, node=node))


def firing_of(quantizer: Any, shape: Shape) -> dict[str, Any]:
    """The fields that give neurons of ``shape`` the quantiser's coding and dead zone."""
    fields = quantizer.coding._asdict()
    if quantizer.spared_tokens is not None and quantizer.dead_zone.any():
        dead_zone = compact(uniform(1, shape) * quantizer.dead_zone).to(torch.uint8)
        fields |= {"dead_zone": dead_zone, "spared_tokens": quantizer.spared_tokens}
    return fields


def grid_of(quantizer: Quantizer, shape: Shape) -> tuple[Tensor, Tensor]:
    """Its scale and zero point, with the axes of a sample of ``shape``."""
    scale, zero_point = (compact(uniform(1, shape) * x) for x in quantizer.grid)
    if not (scale.isfinite() & (scale > 0)).all():
        raise ValueError(f"its step is {quantizer.step.item()}; training has diverged")
    return scale, zero_point


def levels_of(quantizer: Any, shape: Shape) -> Tensor:
    """``[..., top]``: the least value for each code from 1 on, with the axes of a sample."""
    if hasattr(quantizer, "levels"):
        return uniform(1, shape)[..., None] * quantizer.levels
    scale, zero_point = grid_of(quantizer, shape)
    codes = torch.arange(1, quantizer.coding.top + 1)
    return (codes - zero_point[..., None] - 0.5) * scale[..., None]


def onto_grid(quantizer: Quantizer, shape: Shape) -> tuple[Tensor, Tensor]:
    """A gain and an offset, after which rounding to the nearest level gives the same codes."""
    if not isinstance(quantizer, Staircase):
        return uniform(1, shape), uniform(0, shape)
    if not quantizer.is_even:
        raise ValueError("its thresholds are unevenly spaced; put a Quantizer before it")
    scale, zero_point = grid_of(quantizer, shape)
    gain = compact(scale / quantizer.spacing)
    return gain, (0.5 - zero_point) * scale - levels_of(quantizer, shape)[..., 0] * gain


def codes_of(node: graph.Node, quantizer: Quantizer) -> Codes:
    """The spikes of ``node``, which stand for the levels of ``quantizer``."""
    scale, zero_point = grid_of(quantizer, node.shape)
    node.grid = [scale.tolist(), zero_point.long().tolist()]
    return Codes(node, scale, zero_point)
