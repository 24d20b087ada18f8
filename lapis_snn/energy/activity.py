"""How often each neuron fires. Every count of operations follows from that."""

import torch
from torch import Tensor

from lapis_snn.common.batches import Batches, count_samples
from lapis_snn.graph import IntegerNetwork, Node
from lapis_snn.graph.cost import Activity
from lapis_snn.graph.runner import FrozenNetwork

# An assumed rate is held as whole spikes in this many samples, since pooling takes integers.
_NOMINAL_SAMPLES = 10**6


def measure(network: FrozenNetwork, batches: Batches) -> tuple[dict[str, Activity], int]:
    """Each node's activity on ``batches``, and the number of samples."""
    # A neuron fires exactly when its code is not the silent one, and codes are quicker to compute.
    on_codes = IntegerNetwork(network)
    nonzero = {node.name: torch.zeros(node.shape, dtype=torch.int64) for node in _carriers(network)}
    samples = 0
    for piece in on_codes.checked_pieces(batches):
        for node, value in on_codes.trace(piece):
            if node.name in nonzero:
                nonzero[node.name] += (value != node.coding.silent).sum(0).cpu()
        samples += count_samples(piece)
    return _means(network, nonzero, samples), samples


def assume(network: FrozenNetwork, firing_rate: float) -> dict[str, Activity]:
    """Each node's activity if every neuron fired in this share of the samples."""
    if not 0 <= firing_rate <= 1:
        raise ValueError(f"firing_rate is spikes a neuron, in 0..1; got {firing_rate!r}")
    fired = round(firing_rate * _NOMINAL_SAMPLES)
    nonzero = {
        node.name: torch.full(node.shape, fired if node.kind == "spikes" else _NOMINAL_SAMPLES)
        for node in _carriers(network)
    }
    return _means(network, nonzero, _NOMINAL_SAMPLES)


def _carriers(network: FrozenNetwork) -> list[Node]:
    return [node for node in network if node.kind in ("spikes", "counts")]


def _means(network: FrozenNetwork, nonzero: dict[str, Tensor], samples: int) -> dict[str, Activity]:
    spikes = dict(nonzero)
    for node in network:
        if node.kind == "counts":
            pooled = node.on_codes(*(spikes[name][None].to(network.device) for name in node.inputs))
            spikes[node.name] = pooled[0].cpu()

    def mean(totals: dict[str, Tensor], node: Node) -> Tensor:
        return (totals.get(node.name, torch.zeros(())).double() / samples).expand(node.shape)

    return {node.name: Activity(node, mean(spikes, node), mean(nonzero, node)) for node in network}
