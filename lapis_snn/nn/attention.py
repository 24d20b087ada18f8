"""Lapis attention as a layer of a quantised network, and its control."""

import math

import torch
from torch import Tensor, nn

from lapis_snn.functional import lapis_attention
from lapis_snn.functional.attention import check_normalize
from lapis_snn.nn.converted_attention import (
    counting,
    join_heads,
    mix_by_product,
    one_hot,
    split_heads,
)
from lapis_snn.nn.quantizers import Quantizer
from lapis_snn.nn.tokens import Projection
from lapis_snn.nn.tokenwise import Tokenwise


class LapisAttention(Tokenwise, nn.Module):
    """Attention from the distance between the codes, and so the spike times, of q and k.

    The input, q, k, v and the mixed values are all codes, so ``freeze`` and ``to_snn`` can turn
    the layer into one-spike neurons. Each head learns its own tau.

    Args:
        dim: Channels of a token.
        heads: Number of heads; it must divide ``dim``.
        window: The largest code, and the number of time steps after conversion.
        normalize: ``"pow2"`` divides a row by the power of two nearest to its sum, which is a
            bit shift; ``"exact"`` divides by the sum.
        weight_bits: Bits of the four projections' weights, 2 to 8.
        signed: Whether the input's negative values get codes too. Without, they are silent.

    >>> attention = LapisAttention(dim=64, heads=2)
    >>> attention(torch.randn(4, 10, 64)).shape
    torch.Size([4, 10, 64])
    """

    role = "attention"

    def __init__(
        self,
        dim: int,
        heads: int,
        *,
        window: int = 15,
        normalize: str = "pow2",
        weight_bits: int = 8,
        signed: bool = True,
    ) -> None:
        super().__init__()
        if heads < 1 or dim < 1 or dim % heads:
            raise ValueError(f"heads must divide dim, got dim={dim} and heads={heads}")
        check_normalize(normalize)
        self.dim, self.heads, self.normalize = dim, heads, normalize
        self.weight_bits, self.signed = weight_bits, signed
        # v stays unsigned: the gain of "pow2" would multiply a zero point too.
        self.value_codes = Quantizer(window)
        self.window = self.value_codes.window
        self.input_codes = Quantizer(window, zero_point=self.window // 2 if signed else 0)
        # Distances mean something only if q and k share a step.
        self.timing_codes = Quantizer(window, zero_point=self.window // 2)
        self.query = Projection(dim, dim, weight_bits)
        self.key = Projection(dim, dim, weight_bits)
        self.value = Projection(dim, dim, weight_bits)
        self.output = Projection(dim, dim, weight_bits)
        # Distances grow with the window and the head's width, so tau starts in proportion.
        self.log_tau = nn.Parameter(torch.full((heads,), math.log(window * dim / heads / 32)))

    @property
    def tau(self) -> Tensor:
        """Each head's time constant, in steps."""
        return self.log_tau.exp()

    def forward(
        self,
        x: Tensor,
        context: Tensor | None = None,
        mask: Tensor | None = None,
        *,
        sizes: Tensor | None = None,
    ) -> Tensor:
        """Let the tokens ``x`` attend to ``context``, or to each other.

        Args:
            x: ``[B, N, dim]``.
            context: ``[B, M, dim]``.
            mask: Booleans that broadcast to ``[B, heads, N, M]``; True attends.
            sizes: For keys that are merged tokens, how many each holds; ``[B, M]``.
        """
        x = self._read(x, "x")
        context = x if context is None else self._read(context, "context")
        q, k = self._timed(self.query, x), self._timed(self.key, context)
        v = split_heads(self.value_codes(self.value(context)), self.heads)
        mixed = counting(lambda values: self._attend(q, k, values, mask), v, sizes, self.normalize)
        return self.output(self.value_codes(join_heads(mixed)))

    def weights(self, x: Tensor, context: Tensor) -> Tensor:
        """What each token of ``x`` gives each of ``context``, ``[B, heads, N, M]``."""
        q = self._timed(self.query, self._read(x, "x"))
        k = self._timed(self.key, self._read(context, "context"))
        return self._attend(q, k, one_hot(context, self.heads), None)

    def _timed(self, projection: Projection, tokens: Tensor) -> Tensor:
        return split_heads(self.timing_codes.codes(projection(tokens)), self.heads)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
        return lapis_attention(q, k, v, self.tau, normalize=self.normalize, mask=mask)

    def _read(self, tokens: Tensor, name: str) -> Tensor:
        if tokens.dim() != 3 or tokens.shape[2] != self.dim:
            raise ValueError(
                f"{name} must be shaped [batch, tokens, {self.dim}], got {list(tokens.shape)}"
            )
        return self.input_codes(tokens)

    def extra_repr(self) -> str:
        return f"dim={self.dim}, heads={self.heads}, normalize={self.normalize!r}"


class DotProductAttention(LapisAttention):
    """The control for `LapisAttention`: the same layer, with a softmax of ``q . k``.

    A score starts as ``q . k / sqrt(channels)`` in the values that the codes stand for, and
    ``tau`` is a learned temperature.
    """

    @property
    def worth(self) -> Tensor:
        """For each head, the score that a product of 1 between codes stands for."""
        width = self.dim // self.heads
        return self.timing_codes.step**2 * self.window * math.sqrt(width) / 32 / self.tau

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
        q, k = (x - self.timing_codes.zero_point for x in (q, k))
        added = None if mask is None else torch.where(mask, 0.0, -math.inf).to(q.dtype)
        return mix_by_product(
            q * self.worth[:, None, None].to(q.dtype), k, v, self.normalize, added
        )
