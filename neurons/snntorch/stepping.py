"""Running modules written for one step through a window."""

import torch
from torch import Tensor, nn

from lapis_snn.hosts.neurons import spikes_of
from lapis_snn.neurons.snntorch.resetting import reset


class Unrolled(nn.Sequential):
    """Layers written for one step, run on a whole window ``[T, ...]`` from a fresh state.

    It is the loop over steps, so that the layers can stand beside a ``LapisAttention``.
    Neurons need neither ``init_hidden`` nor a reset.

    >>> from snntorch import Leaky
    >>> layers = Unrolled(nn.Linear(3, 5), Leaky(beta=0.9))
    >>> layers(torch.rand(8, 2, 3)).shape
    torch.Size([8, 2, 5])
    """

    def forward(self, window: Tensor) -> Tensor:
        reset(self)
        return torch.stack([self._step(x) for x in window.unbind()])

    def _step(self, x: Tensor) -> Tensor:
        for layer in self:
            if getattr(layer, "multi_step", False):
                raise ValueError(
                    f"this {type(layer).__name__} takes a whole window; put it beside Unrolled, "
                    "not inside, or build it with multi_step=False"
                )
            x = spikes_of(layer(x))
        return x


def through(module: nn.Module, steps: Tensor) -> Tensor:
    """The outputs ``[T, ...]`` for the inputs ``[T, ...]``."""
    if getattr(module, "multi_step", False):
        return spikes_of(module(steps))
    return torch.stack([spikes_of(module(x)) for x in steps.unbind()])
