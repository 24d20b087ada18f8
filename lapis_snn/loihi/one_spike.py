"""What a one-spike network must be like, for Loihi's stock neurons to compute it."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from lapis_snn import graph
from lapis_snn.graph.runner import FrozenNetwork

_STOCK = (
    *(graph.Encode, graph.Fire, graph.Ladder, graph.MaxPool, graph.Readout),
    *(graph.Conv, graph.Linear, graph.Skip, graph.Sum, graph.SumPool, graph.Narrow),
    *(graph.Concat, graph.Pad, graph.PadSpikes, graph.Permute, graph.Reshape, graph.Take),
)


def is_for_loihi(model: object) -> bool:
    """Whether it was frozen with ``target="loihi"``."""
    nodes = getattr(model, "own_layers", ())
    return any(getattr(node, "target", None) == "loihi" for node in nodes)


def beyond_stock(network: FrozenNetwork) -> list[graph.Node]:
    """The nodes that stock neurons cannot compute."""
    return [
        node
        for node in network
        if not isinstance(node, _STOCK) or (isinstance(node, graph.Ladder) and node.lower.numel())
    ]


def at_rest(network: FrozenNetwork) -> dict[str, Tensor]:
    """What each node gives for one sample, ``[1, *shape]``, while all neurons are silent."""
    values: dict[str, Tensor] = {}
    for node in network:
        if node.fires:
            values[node.name] = torch.full((1, *node.shape), node.coding.silent, dtype=torch.uint8)
        else:
            values[node.name] = node.on_codes(*(values[name] for name in node.inputs))
    return values


def origins(move: graph.Node, shapes: Sequence[Sequence[int]]) -> Tensor:
    """For each value ``[1, *shape]`` of a move, its number among all inputs, from 1; 0 if none."""
    sizes = [math.prod(shape) for shape in shapes]
    numbers = torch.arange(1, sum(sizes) + 1).split(sizes)
    parts = [x.view(1, *shape) for x, shape in zip(numbers, shapes, strict=True)]
    if isinstance(move, graph.PadSpikes):
        return graph.Pad.on_codes(move, *parts)  # type: ignore[arg-type]
    return move.on_codes(*parts)
