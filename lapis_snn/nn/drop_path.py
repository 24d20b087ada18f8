"""Stochastic depth."""

import torch
from torch import Tensor, nn

from lapis_snn.nn.tokenwise import Tokenwise


class DropPath(Tokenwise, nn.Module):
    """In training, leave a residual branch out for a share ``p`` of the samples."""

    def __init__(self, p: float) -> None:
        super().__init__()
        self.p = p

    def forward(self, branch: Tensor) -> Tensor:
        if not self.training:
            return branch
        kept = torch.rand(len(branch), *[1] * (branch.dim() - 1), device=branch.device) >= self.p
        return branch * (kept / (1 - self.p)).to(branch.dtype)

    def extra_repr(self) -> str:
        return f"p={self.p:g}"
