"""Saving a byte for the backward pass, in the place of a float that stands for a code.

An operator takes a `hollow` twin of such a tensor as its input, and saves that with the bytes.
Unlike hooks on saved tensors, this also works inside activation checkpointing.
"""

from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

# By storage, which views share, and so does the detached input that checkpointing runs again.
_BYTES: WeakKeyDictionary[torch.UntypedStorage, tuple[Tensor, int]] = WeakKeyDictionary()


def note_bytes(codes: Tensor, as_bytes: Tensor) -> None:
    """Let `bytes_of` find ``as_bytes``, which has the same strides, while ``codes`` lives."""
    _BYTES[codes.untyped_storage()] = as_bytes, codes._version


def bytes_of(x: Tensor) -> Tensor | None:
    """If ``x`` is noted codes or a view of them, and they have not changed since."""
    as_bytes, version = _BYTES.get(x.untyped_storage(), (None, None))
    if as_bytes is None or version != x._version:
        return None
    return as_bytes.as_strided(x.shape, x.stride(), x.storage_offset())


def hollow(x: Tensor) -> Tensor:
    """Zeros like ``x`` that take no memory, and pass their gradient on to it."""
    return _Hollow.apply(x)


def refill(twin: Tensor, values: Tensor) -> Tensor:
    """The values, in the graph of their hollow twin if gradients are to have gradients."""
    return values + twin.reshape(values.shape) if torch.is_grad_enabled() else values


class _Hollow(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.new_zeros(()).expand_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad
