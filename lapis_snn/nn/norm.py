"""Layer norm and RMS norm, as one layer that a saved QNN can hold."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


class Norm(nn.Module):
    """Normalise the last axes, which have ``shape``. A `Quantizer` must follow it.

    Args:
        centred: Whether the mean is taken off, as in layer norm and not in RMS norm.
    """

    def __init__(self, shape: Sequence[int], eps: float, centred: bool = True) -> None:
        super().__init__()
        self.shape, self.eps, self.centred = tuple(shape), eps, centred
        self.weight = nn.Parameter(torch.ones(self.shape))
        self.bias = nn.Parameter(torch.zeros(self.shape))

    def forward(self, x: Tensor) -> Tensor:
        if self.centred:
            return nn.functional.layer_norm(x, self.shape, self.weight, self.bias, self.eps)
        mean_square = x.square().mean(tuple(range(-len(self.shape), 0)), keepdim=True)
        return torch.addcmul(self.bias, x * (mean_square + self.eps).rsqrt(), self.weight)

    def is_tokenwise(self, shape: Sequence[int]) -> bool:
        return len(self.shape) < len(shape)

    def extra_repr(self) -> str:
        return f"shape={self.shape}, eps={self.eps}, centred={self.centred}"
