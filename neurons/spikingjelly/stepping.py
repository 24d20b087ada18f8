"""Running a spikingjelly module through a window, whichever step mode it is in."""

import torch
from torch import Tensor, nn

from lapis_snn.hosts.neurons import declares_windows


def through(module: nn.Module, steps: Tensor) -> Tensor:
    """The outputs ``[T, ...]`` for the inputs ``[T, ...]``."""
    if declares_windows(module):
        return module(steps)
    return torch.stack([module(x) for x in steps.unbind()])
