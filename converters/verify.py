"""Proof, on the user's own data, that a spiking network equals its integer network."""

from dataclasses import dataclass

import torch

from lapis_snn.common.batches import Batches, count_samples, to_device
from lapis_snn.graph import IntegerNetwork, SpikingNetwork


@dataclass(frozen=True)
class Verification:
    """What `verify` found. It is true when nothing differed.

    Attributes:
        mismatches: How many values differed, over all layers and samples.
        samples: How many samples were compared.
        values: How many values were compared.
        first_layer: The first layer in running order that differed, or None.
    """

    mismatches: int
    samples: int
    values: int
    first_layer: str | None

    def __bool__(self) -> bool:
        return self.mismatches == 0

    def __str__(self) -> str:
        found = (
            f"{self.mismatches:,} mismatches in {self.values:,} values of {self.samples:,} samples"
        )
        return f"{found}; the first is in {self.first_layer}" if self.first_layer else found


def verify(integer_net: IntegerNetwork, snn: SpikingNetwork, batches: Batches) -> Verification:
    """Run both networks, each on its own, and compare every code, membrane, affinity and logit.

    This shows that spiking lost nothing. What quantising lost before that, `compare` shows.

    Args:
        integer_net: From `freeze`.
        snn: From `to_snn`.
        batches: An iterable of inputs, or of ``(inputs, labels)``.

    >>> from lapis_snn.converters import freeze, to_snn
    >>> from lapis_snn.models import lapis_vit
    >>> integer_net = freeze(lapis_vit("tiny", image_size=8, channels=1, classes=10))
    >>> verify(integer_net, to_snn(integer_net), [torch.rand(4, 1, 8, 8)]).mismatches
    0
    """
    if (type(integer_net), type(snn)) != (IntegerNetwork, SpikingNetwork):
        raise ValueError(
            "verify takes the results of freeze and to_snn, in that order; got "
            f"{type(integer_net).__name__} and {type(snn).__name__}"
        )
    if _outline(integer_net) != _outline(snn):
        raise ValueError("the two networks have different layers; make snn by to_snn(integer_net)")

    differing = dict.fromkeys((node.name for node in snn), 0)
    samples = values = 0
    for piece in integer_net.checked_pieces(batches):
        traces = integer_net.trace(piece), snn.trace(to_device(piece, snn.device))
        for (node, expected), (_, spiked) in zip(*traces, strict=True):
            found = snn.decoded(node, spiked).to(expected.device)
            differing[node.name] += int(torch.count_nonzero(found != expected))
            values += expected.numel()
        samples += count_samples(piece)
    first_layer = next((name for name, count in differing.items() if count), None)
    return Verification(sum(differing.values()), samples, values, first_layer)


def _outline(network: IntegerNetwork | SpikingNetwork) -> list[tuple[object, ...]]:
    return [(node.name, node.kind, node.shape, node.coding) for node in network]
