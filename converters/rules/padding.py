"""Padding: empty membranes, spikes that stand for 0, or copies of the border."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node

from lapis_snn import graph
from lapis_snn.converters.axes import per_axis
from lapis_snn.converters.frontend.translate import (
    Call,
    Traced,
    argument,
    expect,
    layer_axis,
    operation_name,
    translates,
)
from lapis_snn.converters.lowering.builder import Builder
from lapis_snn.converters.lowering.membranes import Membrane, Signal, as_membrane
from lapis_snn.converters.lowering.terms import Codes, Held, compact
from lapis_snn.converters.rules.arithmetic import offset_by
from lapis_snn.converters.rules.rule import WITH_ZERO, Form, Shape, lowers, membrane, shape_after
from lapis_snn.nn import wiring

_MAXIMA = ("max_pool1d", "max_pool2d", "max_pool3d")


@translates("pad")
def _pad(
    node: Node, input: Node, pad: Sequence[int], mode: str = "constant", value: Any = None
) -> Traced:
    value = float(value or 0)
    if value == -math.inf and node.users and all(map(_pools_neighbours, node.users)):
        # Nor can a copy of the border change a maximum.
        mode, value = "replicate", 0
    expect(math.isfinite(value), f"it pads with {value}")
    x = offset_by(input, torch.tensor(-value)) if value else input
    for at, (before, after) in enumerate(zip(pad[::2], pad[1::2], strict=True)):
        if not before and not after:
            continue
        axis = layer_axis(input, -1 - at)
        if min(before, after) < 0:
            x = Call(wiring.Slice(axis, max(0, -before), after if after < 0 else None), [x])
        if max(before, after) > 0:
            sides = axis, max(0, before), max(0, after)
            x = Call(wiring.Pad(*sides) if mode == "constant" else wiring.Extend(*sides, mode), [x])
    return offset_by(x, torch.tensor(value)) if value else x


def _pools_neighbours(reader: Node) -> bool:
    dilation = argument(reader, 4, "dilation", 1)
    return operation_name(reader) in _MAXIMA and max(per_axis(dilation, 1)) == 1


def _padded(layer: wiring.Pad, shape: Shape, x: Form) -> Form:
    channels = compact(x.channels)
    if x.kind == "spikes" and channels.shape[layer.axis] == 1:
        return replace(x, channels=channels.expand(1, *shape))
    return membrane(layer, shape, x)


@lowers({wiring.Pad: "axis before after"}, needs=lambda layer: [WITH_ZERO], gives=_padded)
def _surround(builder: Builder, name: str, layer: wiring.Pad, x: Signal) -> Signal:
    shape, axis = shape_after(layer, x), layer.axis - 1
    fields: dict[str, Any] = {"axis": layer.axis, "before": layer.before, "after": layer.after}
    if isinstance(x, Codes) and _has_a_spike_for_zero(x, axis):
        codes = x.zero_point.to(torch.uint8)
        node: graph.Node = builder.add(
            graph.PadSpikes, name, [x.node], "spikes", shape, codes=codes, **fields
        )
        return replace(x, node=node)
    held = as_membrane(name, x).settle(builder)
    node = builder.add(graph.Pad, name, [held.node], "membrane", shape, held.node.bound, **fields)
    # An empty membrane takes the unit of its nearest neighbour.
    nearest = (torch.arange(shape[axis]) - layer.before).clamp(0, x.shape[axis] - 1)
    weight, bound = (
        part if part.shape[axis] == 1 else part.index_select(axis, nearest)
        for part in (held.weight, held.bound)
    )
    return Membrane.of(name, shape, Held(node, weight, bound))


def _has_a_spike_for_zero(x: Codes, axis: int) -> bool:
    alike = x.step.shape[axis] == x.zero_point.shape[axis] == 1
    in_window = torch.equal(x.zero_point, x.zero_point.clamp(0, x.node.coding.top))
    return x.node.kind == "spikes" and alike and in_window
