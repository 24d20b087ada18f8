"""Inputs of whole numbers, such as token ids and padding masks, and their embeddings."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

WHOLE_TYPES = (torch.int64, torch.int32, torch.bool)


class Tokens(nn.Module):
    """A network's first layer for whole numbers, which need no rounding.

    Args:
        pads: Whether a shorter sentence is filled up with zeros, which a mask then hides.
    """

    def __init__(self, shape: Sequence[int], pads: bool = False) -> None:
        super().__init__()
        self.shape, self.pads = tuple(shape), pads

    def forward(self, x: Tensor) -> Tensor:
        return checked_tokens(x, self.shape, self.pads)

    def extra_repr(self) -> str:
        return f"shape={self.shape}"


class Embedding(nn.Module):
    """A row of ``weight`` for each token.

    Args:
        padding: If given, the row is that of the token's position: ``padding`` itself for a token
            of that number, and counted on from there for the others, as in RoBERTa.
    """

    def __init__(self, rows: int, width: int, padding: int | None = None) -> None:
        super().__init__()
        self.rows, self.width, self.padding = rows, width, padding
        self.weight = nn.Parameter(torch.empty(rows, width))

    def forward(self, tokens: Tensor) -> Tensor:
        return nn.functional.embedding(rows_of(tokens, self.rows, self.padding), self.weight)

    def extra_repr(self) -> str:
        return f"{self.rows}, {self.width}"


class MaskedMean(nn.Module):
    """The mean of ``[B, N, C]`` over the places at which ``tokens`` are not ``padding``."""

    def __init__(self, padding: int) -> None:
        super().__init__()
        self.padding = padding

    def forward(self, x: Tensor, tokens: Tensor) -> Tensor:
        real = (tokens != self.padding)[..., None]
        return x.where(real, 0).sum(1) / real.sum(1).clamp(min=1)


def checked_tokens(x: Tensor, shape: tuple[int, ...], pads: bool) -> Tensor:
    """A batch of samples of ``shape``, in int64."""
    if not isinstance(x, Tensor) or (x.is_floating_point() and x.numel()):
        got = x.dtype if isinstance(x, Tensor) else type(x).__name__
        raise ValueError(f"token ids and masks must be tensors of whole numbers, got {got}")
    if pads and x.dim() == 2 and x.shape[1] < shape[0]:
        x = nn.functional.pad(x, [0, shape[0] - x.shape[1]])
    if x.dim() == 2 == len(shape) + 1 and x.shape[1] < shape[0]:
        raise ValueError(
            f"this network takes {shape[0]} tokens, got {x.shape[1]}; padding would change its "
            "result, as it does a mean or the last token, so quantize it on sentences of this "
            "length, or give the model an attention_mask that all of it heeds"
        )
    if x.shape[1:] != shape:
        raise ValueError(
            f"this network takes tokens shaped [batch, {', '.join(map(str, shape))}], got "
            f"{list(x.shape)}; cut or pad them, or calibrate on sentences padded to this length"
        )
    return x.long()


def rows_of(tokens: Tensor, rows: int, padding: int | None) -> Tensor:
    """The row of an `Embedding` that each token reads."""
    if padding is not None:
        real = tokens != padding
        tokens = real.cumsum(-1) * real + padding
    if (outside := tokens[(tokens < 0) | (tokens >= rows)]).numel():
        raise ValueError(
            f"token ids must lie in 0..{rows - 1}, got {int(outside[0])}; use the model's tokenizer"
        )
    return tokens
