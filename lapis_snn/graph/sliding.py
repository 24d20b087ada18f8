"""Padding and sliding windows, which convolutions and pools share."""

from collections.abc import Sequence

import torch
from torch import Tensor


def pad(x: Tensor, padding: list[list[int]], fill: Tensor) -> Tensor:
    """Surround ``[B, C, ...]`` with one value a channel. The result has its channels last."""
    if not any(map(any, padding)):
        return x
    sides = list(zip(x.shape[2:], padding, strict=True))
    padded = x.new_empty(len(x), *(size + sum(around) for size, around in sides), x.shape[1])
    padded = padded.copy_(fill).movedim(-1, 1)
    inside = [slice(before, before + size) for size, (before, _) in sides]
    padded[(slice(None), slice(None), *inside)] = x
    return padded


def windows(x: Tensor, size: Sequence[int], stride: list[int], dilation: list[int]) -> Tensor:
    """A view ``[B, C, *places, *size]`` of the sliding windows of ``[B, C, ...]``."""
    for axis, (taps, hop, gap) in enumerate(zip(size, stride, dilation, strict=True)):
        x = x.unfold(2 + axis, (taps - 1) * gap + 1, hop)[..., ::gap]
    return x


def seen_by_windows(
    values: Tensor,
    size: Sequence[int],
    stride: list[int],
    padding: list[list[int]],
    dilation: list[int],
) -> float:
    """The sum of ``[C, ...]``, with each value taken once for each window that covers it."""
    padded = pad(values[None], padding, torch.zeros(()))
    return windows(padded.sum(1, keepdim=True), size, stride, dilation).sum().item()
