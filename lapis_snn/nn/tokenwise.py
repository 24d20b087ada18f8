"""How a QNN's layer or a frozen node tells token reduction what it does with tokens.

Tokens lie on axis 1. ``is_tokenwise(shape)``, for the shape of one sample's output, says that the
layer takes any number of them, and treats each alike wherever it lies. Without that method it does
not. A ``role`` marks the parts by which a transformer is recognised: ``"attention"``,
``"affinities"``, ``"linear"``, ``"conv"``, ``"sum"``, ``"mean"`` (of all tokens), ``"reshape"``,
``"take"``, ``"pad"``, ``"concat"`` and ``"readout"``.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor


class Tokenwise:
    """For a layer that works on the last axis, or on all pairs of tokens."""

    def is_tokenwise(self, shape: Sequence[int]) -> bool:
        return True


class ByValue:
    """For a layer that works on each value, with tensors that broadcast to a sample."""

    def is_tokenwise(self: Any, shape: Sequence[int]) -> bool:
        return same_for_all_tokens(shape, *self.buffers(), *self.parameters())


class AlongAxis:
    """For a layer that moves values along its ``axis``."""

    def is_tokenwise(self: Any, shape: Sequence[int]) -> bool:
        return self.axis != 1


def same_for_all_tokens(shape: Sequence[int], *constants: Tensor) -> bool:
    """Whether no constant varies along the first axis of the ``shape`` that it broadcasts to."""
    return all(x.dim() < len(shape) or len(x) == 1 for x in constants)
