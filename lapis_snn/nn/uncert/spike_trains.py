"""A host's tokens as a score sees them."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from lapis_snn.hosts.neurons import has_state
from lapis_snn.nn.uncert.heads import Head, read_head
from lapis_snn.nn.uncert.ranking import Tokens


@dataclass
class SpikeTrains(Tokens):
    """A host's tokens ``[T, B, N, C]``. If the head begins with a neuron, they are its input."""

    tokens: Tensor
    head: Head

    def values(self) -> Tensor:
        return self.tokens if self.tokens.is_floating_point() else self.tokens.float()

    def states(self) -> Tensor:
        return self.values().to(torch.promote_types(self.tokens.dtype, torch.float32))

    def changes(self) -> Tensor:
        return self.states().diff(dim=0).abs().sum((0, 3))

    def logits(self) -> Tensor:
        return read_head(self.head, self.values())

    def spike_counts(self) -> Tensor:
        spikes = self.values()
        if isinstance(self.head, nn.Sequential) and len(self.head) and has_state(self.head[0]):
            spikes = read_head(self.head[0], spikes)
        return spikes.sum(0, dtype=torch.float32).sum(2)
