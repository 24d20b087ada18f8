"""What a score may ask about the tokens of a batch."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lapis_snn.functional.uncert import evidence, over_time, uncertainty
from lapis_snn.hosts.neurons import has_state
from lapis_snn.nn.uncert.heads import read_head


@dataclass
class Tokens:
    """The tokens that reach a block. Only what a score asks for is computed.

    Attributes:
        x: In a host, ``[T, B, N, C]``. If the head begins with a neuron, they are its input.
        head: Turns a token's channels into logits.
        places: Where each token lies, ``[B, N]``, on a ``grid`` that is read row by row.
    """

    x: Tensor
    head: Any
    places: Tensor
    grid: tuple[int, int]

    def values(self) -> Tensor:
        """Floats ``[T, B, N, C]``: a host's spikes, or the part of each code that has arrived."""
        return self.x if self.x.is_floating_point() else self.x.float()

    def states(self) -> Tensor:
        """``[steps, B, N, C]``: a host's ``values``, or whole codes as a single step."""
        return self.values().to(torch.promote_types(self.x.dtype, torch.float32))

    def changes(self) -> Tensor:
        """How much each token changes over the steps, ``[B, N]``."""
        return self.states().diff(dim=0).abs().sum((0, 3))

    def spike_counts(self) -> Tensor:
        """``[B, N]``."""
        spikes = self.values()
        if isinstance(self.head, nn.Sequential) and len(self.head) and has_state(self.head[0]):
            spikes = read_head(self.head[0], spikes)
        return spikes.sum(0, dtype=torch.float32).sum(2)

    def attention(self) -> Tensor:
        """How much each token gets in the block that it enters, ``[B, N]``."""
        raise ValueError(
            'score="attention" needs a block whose attention is known; use apply_uncert on a whole '
            "model, or choose another score"
        )

    def logits(self) -> Tensor:
        """``[T, B, N, classes]``."""
        return read_head(self.head, self.values())

    def uncertainty(self, of_mean: float, of_deviation: float) -> Tensor:
        """A weighted sum of the mean and the deviation of the head's uncertainty, ``[B, N]``."""
        logits = self.logits()
        return over_time(uncertainty(evidence(logits), logits.shape[3]), of_mean, of_deviation)
