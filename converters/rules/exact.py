"""Layers of a QNN that another tool trained, whose integers and roundings are kept as they are."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from lapis_snn import graph
from lapis_snn.converters.lowering.builder import Builder
from lapis_snn.converters.lowering.membranes import Membrane, Pending, Signal, as_membrane
from lapis_snn.converters.lowering.terms import Codes, Held, compact, uniform
from lapis_snn.converters.rules.fire import codes_of, firing_of, levels_of
from lapis_snn.converters.rules.linear import expect_codes
from lapis_snn.converters.rules.rule import RULES, along, lowers
from lapis_snn.functional.coding import Coding
from lapis_snn.nn.synapses import under_each_weight


class Rounding(nn.Module):
    """Stands for a quantiser of any kind. It is only traced and lowered, and computes nothing.

    Attributes:
        levels: ``[..., window]`` in float64; the least input for each code from 1 on.
        shape: Of a sample, if it codes the network's input.
    """

    def __init__(self, levels: Tensor, scale: Tensor, zero_point: Tensor) -> None:
        super().__init__()
        self.levels, self.grid, self.window = levels, (scale, zero_point), levels.shape[-1]
        self.coding, self.spared_tokens = Coding(self.window), None
        self.shape: tuple[int, ...] = ()

    def forward(self, x: Tensor) -> Tensor:
        return x.clone()


class WholeSynapses(nn.Module):
    """A quantised layer whose weights are whole numbers already, with a bias in their unit."""

    def __init__(self, layer: Any, bias: Tensor | None, bits: int) -> None:
        super().__init__()
        self.layer, self.bias, self.bits = layer, bias, bits


@lowers({Rounding: ""})
def _round(builder: Builder, name: str, layer: Any, x: Signal | None = None) -> Codes:
    if x is None:
        step, zero_point = (part.tolist() for part in layer.grid)
        fields: dict[str, Any] = {
            "step": step,
            "zero_point": zero_point,
            "levels": layer.levels.tolist(),
        }
        node: graph.Node = builder.add(
            graph.EncodeOnLadder, name, [], "spikes", layer.shape, window=layer.window, **fields
        )
        return codes_of(node, layer)
    if isinstance(x, Pending):
        return x.fire(name, layer)
    return climb(builder, name, layer, as_membrane(name, x))


def climb(builder: Builder, name: str, layer: Any, x: Membrane) -> Codes:
    """Neurons that have one threshold for each of the ``levels`` of ``layer``."""
    # In the thresholds, a bias need not be a whole number of anything.
    held = replace(x, terms=list(x.terms), bias=uniform(0, x.shape)).settle(builder)
    upper = (
        (levels_of(layer, x.shape) - compact(x.bias)[..., None]) / held.weight[..., None]
    ).ceil()
    upper = upper.clamp(-held.node.bound, held.node.bound + 1).long()
    fields: Any = firing_of(layer, x.shape) | {"upper": upper, "lower": upper[..., :0].clone()}
    node = builder.add(graph.Ladder, name, [held.node], "spikes", x.shape, **fields)
    return codes_of(node, layer)


@lowers({WholeSynapses: ""})
def _whole(builder: Builder, name: str, whole: WholeSynapses, x: Signal) -> Membrane:
    x, layer = expect_codes(x), whole.layer
    lower: Any = RULES[type(layer)].lower
    [term] = lower(builder, name, layer, x).terms

    def rows(values: Tensor) -> Tensor:
        return values.expand_as(layer.weight).reshape(*term.channels, -1).double()

    steps = rows(
        under_each_weight(along(x.step, -1 if layer.weight.dim() == 2 else 0, x.shape), layer)
    )
    if (steps != steps[..., :1]).any():
        raise ValueError(
            "its inputs have unlike scales, so its integer weights cannot be kept; "
            "put a quantiser with one scale before it"
        )
    weights, step = rows(layer.weight), steps[..., 0]
    real = uniform(0, term.shape) if whole.bias is None else whole.bias.view(term.channels) / step
    # A bias that was quantised in this unit is whole, but for the rounding of floats.
    is_whole = real.isclose(real.round(), 1e-6, 1e-6)
    bias = real.round() * is_whole - (weights * rows(term.zero_points)).sum(-1)
    bound = weights.abs().sum(-1) * x.node.bound + bias.abs()
    node = builder.add(
        term.node_type,
        name,
        [x.node],
        "membrane",
        term.shape,
        bound.max().item(),
        weight=layer.weight.to(torch.int8),
        weight_bits=whole.bits,
        gain=torch.ones_like(bias).long(),
        bias=bias.long(),
        pooled=x.node.kind == "counts",
        **term.geometry,
    )
    return Membrane(name, term.shape, [Held(node, step, bound)], real * step * ~is_whole)
