"""A one-spike network's tokens as a score sees them: codes that arrive step by step."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from lapis_snn.functional.coding import Coding
from lapis_snn.functional.uncert import over_time, uncertainty
from lapis_snn.nn.laplex import LaplexLinear
from lapis_snn.nn.synapses import QuantizedLinear
from lapis_snn.nn.uncert.heads import Head, TokenHead, read_head
from lapis_snn.nn.uncert.tokens import Tokens
from lapis_snn.ops.backends import is_plain_call


@dataclass
class FirstSpikes(Tokens):
    """``x`` holds codes ``[B, N, C]``. The head reads ``scale * z + centre`` for a spike of z.

    Attributes:
        received: The attention that each token gets, if the score reads it.
    """

    coding: Coding
    scale: Tensor | int = 1
    centre: Tensor | int = 0
    received: Tensor | None = None

    def values(self) -> Tensor:
        codes = self.x if self.x.is_floating_point() else self.x.float()
        return arrived(codes - self.coding.silent, self.coding.window)

    def states(self) -> Tensor:
        return self.x.nan_to_num(0).to(torch.uint8)[None]

    def changes(self) -> Tensor:
        return self.spike_counts()

    def spike_counts(self) -> Tensor:
        return (self.x != self.coding.silent).sum(2)

    def attention(self) -> Tensor:
        return super().attention() if self.received is None else self.received

    def logits(self) -> Tensor:
        return read_head(self.head, (self.values() * self.scale + self.centre).to(self.x.dtype))

    def uncertainty(self, of_mean: float, of_deviation: float) -> Tensor:
        fits_kernel = is_plain_call(self.x) and self.x.is_cpu and self.x.dtype == torch.float32
        if not fits_kernel or (weight := _weight(self.head)) is None:
            return super().uncertainty(of_mean, of_deviation)
        from lapis_snn.ops.uncert.cpu import running_evidence

        bias = (weight * self.centre).sum(1) + (0 if self.head.bias is None else self.head.bias)
        times, weight = self._on_lines(weight * self.scale)
        found = running_evidence(times, weight.T, bias, self.coding.window)
        by_step = uncertainty(found, len(weight)).unflatten(1, self.x.shape[:2])
        return over_time(by_step, of_mean, of_deviation)

    def _on_lines(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        """Spike times ``[B * N, lines]`` and their weights, with each OFF line as a channel."""
        codes = self.states().flatten(0, 2)
        times = self.coding.times(codes)
        if not self.coding.signed:
            return times, weight
        # A code below the silent one equals the step of its OFF spike.
        return torch.cat([times, codes], 1), torch.cat([weight, -weight], 1)


def arrived(z: Tensor, window: int) -> Tensor:
    """The part of each code that has arrived after each step, ``[window, ...]``.

    >>> arrived(torch.tensor([3.0, -1.0, 0.0]), window=3).T.tolist()
    [[1.0, 2.0, 3.0], [0.0, 0.0, -1.0], [0.0, 0.0, 0.0]]
    """
    steps_left = torch.arange(window - 1, -1, -1).to(z).view(-1, *[1] * z.dim())
    return z - z.clamp(-steps_left, steps_left)


def _weight(head: Head) -> Tensor | None:
    """The matrix of a head that is one linear map."""
    if type(head) is QuantizedLinear:
        return head.rounded_weight()
    if type(head) is LaplexLinear:
        return head.to_dense()
    return head.weight if type(head) in (nn.Linear, TokenHead) else None  # type: ignore[attr-defined]
