"""How heavy a frozen membrane's weights are and how far it moves, told without data."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lapis_snn import graph
from lapis_snn.graph.nodes.linear import Affine
from lapis_snn.graph.nodes.shape import Move

# Worst cases would leave a wide layer two bits. So a sum is expected to stay within this many times
# the length of its weights, times the largest input.
_LENGTHS = 3.0
# A pool of n values is expected to reach n^(3/4) times as far as one, but at least n / 2 times.
_POOLING, _LEAST_SHARE = 0.75, 0.5

Nodes = Mapping[str, Any]


class Sizes(NamedTuple):
    """For each value of a membrane, ``[1, *shape]``: its heaviest weight, and how far it moves."""

    heaviest: Tensor
    swing: Tensor


def sizes_of(nodes: Nodes, name: str) -> Sizes:
    """A skip connection's one synapse may be wide, and so counts as no weight."""
    node = nodes[name]
    shape, source = (1, *node.shape), nodes[node.inputs[0]]
    if isinstance(node, graph.Skip):
        swing = node.weight.abs().double() * (source.bound - source.coding.silent)
        return Sizes(torch.zeros(shape, dtype=torch.float64), swing.expand(shape))
    if isinstance(node, Affine):
        rows = node.weight.flatten(1).double()
        worst = (rows.abs().sum(1) + rows.sum(1).abs()) / 2
        likely = _LENGTHS * rows.norm(dim=1) + rows.sum(1).abs() / 2
        share = max(_LEAST_SHARE, (source.bound / node.coding.top) ** (_POOLING - 1))
        by_channel = rows.abs().amax(1), worst.minimum(share * likely) * source.bound
        return Sizes(*((x.view(channels_of(node)) * node.gain).expand(shape) for x in by_channel))
    parts = [sizes_of(nodes, source) for source in node.inputs]
    if isinstance(node, Move):
        return Sizes(*(node.on_codes(*each) for each in zip(*parts, strict=True)))
    if isinstance(node, graph.SumPool):
        swing = parts[0].swing.movedim(node.axis, -1) @ node.members.abs().T.double()
        heaviest = parts[0].heaviest.amax(node.axis, keepdim=True)
        return Sizes(heaviest.expand(shape), swing.movedim(-1, node.axis))
    heaviest, swings = (
        torch.stack([x * gain.abs() for x, gain in zip(each, gains_of(node), strict=True)])
        for each in zip(*parts, strict=True)
    )
    return Sizes(heaviest.amax(0), swings.sum(0))


def sources_of(nodes: Nodes, name: str) -> list[Any]:
    """The spikes and counts that charge a membrane."""
    if nodes[name].kind != "membrane":
        return [nodes[name]]
    return list(dict.fromkeys(x for each in nodes[name].inputs for x in sources_of(nodes, each)))


def membrane_at(nodes: Nodes, name: str, codes: Mapping[str, Tensor]) -> Tensor:
    """Its values, when its sources have these ``codes``."""
    if nodes[name].kind != "membrane":
        return codes[name]
    return nodes[name].on_codes(*(membrane_at(nodes, each, codes) for each in nodes[name].inputs))


def matrices_of(nodes: Nodes, name: str) -> dict[str, Tensor]:
    """For each source, what one more of each of its codes adds: ``[neurons, inputs]``."""
    sources, found = sources_of(nodes, name), {}
    for source in sources:
        probes = source.neurons + 1
        codes = {x.name: torch.zeros(probes, *x.shape, dtype=torch.uint8) for x in sources}
        codes[source.name].flatten(1).diagonal().fill_(1)
        membranes = membrane_at(nodes, name, codes).flatten(1)
        found[source.name] = (membranes[:-1] - membranes[-1]).T.double()
    return found


def channels_of(node: Affine) -> list[int]:
    """The shape of a tensor with one value for each output channel."""
    channels = [1] * len(node.shape)
    channels[node.channel_axis] = len(node.weight)
    return channels


def gains_of(node: graph.Sum | graph.Narrow) -> list[Tensor]:
    return [0.5 ** node.shifts.double()] if isinstance(node, graph.Narrow) else list(node.gains)
