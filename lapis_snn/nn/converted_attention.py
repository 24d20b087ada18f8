"""What `quantize` puts in the place of softmax attention."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from lapis_snn.functional import lapis_attention
from lapis_snn.functional.attention import check_normalize
from lapis_snn.functional.coding import Coding
from lapis_snn.nn.masking import Masking
from lapis_snn.nn.quantizers import Quantizer
from lapis_snn.nn.synapses import QuantizedLinear


class ConvertedAttention(nn.Module):
    """Makes q and k of two sets of tokens, and mixes v with them. A `Quantizer` must follow it.

    Args:
        query_features: Channels of the tokens that give q.
        key_features: Channels of those that give k.
        width: Channels of q and of k, in all heads.
        value_features: Channels of v.
        bias_shape: The ``shape`` of its `Masking`, whose ``padding`` is that of this name.
        signed: Whether q and k get signed codes.
        copies: Of each channel of q and k, in Lapis attention. They share one set of synapses.

    Attributes:
        value_mean: Taken off v and added again, so that the gain of ``"pow2"`` leaves it alone.
    """

    role = "attention"
    value_mean: Tensor

    def __init__(
        self,
        query_features: int,
        key_features: int,
        width: int,
        value_features: int,
        heads: int,
        window: int,
        normalize: str,
        weight_bits: int,
        bias_shape: Sequence[int] | None = None,
        padding: int | None = None,
        signed: bool = False,
        copies: int = 1,
    ) -> None:
        super().__init__()
        check_normalize(normalize)
        self.query_features, self.key_features = query_features, key_features
        self.width, self.value_features, self.heads = width, value_features, heads
        self.window, self.normalize, self.weight_bits = window, normalize, weight_bits
        self.signed, self.copies = signed, copies
        self.query, self.key = (
            QuantizedLinear(features, width, weight_bits=weight_bits, scaled_input=True)
            for features in (query_features, key_features)
        )
        self.register_buffer("value_mean", torch.zeros(value_features))
        self.masking = Masking(bias_shape, padding)
        self._add_codes()

    @property
    def bias_shape(self) -> Sequence[int] | None:
        return self.masking.shape

    @property
    def padding(self) -> int | None:
        return self.masking.padding

    def is_tokenwise(self, shape: Sequence[int]) -> bool:
        return len(shape) == 2 and self.bias_shape is None

    def forward(
        self,
        queries: Tensor,
        keys: Tensor,
        v: Tensor,
        tokens: Tensor | None = None,
        *,
        sizes: Tensor | None = None,
    ) -> Tensor:
        """Each is ``[B, tokens, features]``, or ``[B, groups, tokens, features]``.

        A key that is merged counts ``sizes`` times.
        """
        parts = self.query(queries), self.key(keys), v - self.value_mean
        q, k, centred = (x.flatten(0, -3) for x in parts)
        mix = partial(self.attend, q, k, added=self.masking(v, tokens))
        mixed = counting(mix, split_heads(centred, self.heads), sizes, self.normalize)
        return join_heads(mixed).unflatten(0, v.shape[:-2]) + self.value_mean

    def weights(self, queries: Tensor, keys: Tensor, tokens: Tensor | None = None) -> Tensor:
        """What each query gives each key, ``[B, heads, N, M]``."""
        q, k, added = self.query(queries), self.key(keys), self.masking(keys, tokens)
        return self.attend(q, k, one_hot(keys, self.heads), added)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, added: Tensor | None) -> Tensor:
        """Round q and k, and mix the values ``[B, heads, M, C]``."""
        raise NotImplementedError

    def _add_codes(self) -> None:
        raise NotImplementedError

    def extra_repr(self) -> str:
        return f"heads={self.heads}, normalize={self.normalize!r}"


class DistanceAttention(ConvertedAttention):
    """Lapis attention: affinities from the distance between the codes of q and k.

    Attributes:
        shifts: With several copies, what each copy of q adds to its channel, in codes.
    """

    def _add_codes(self) -> None:
        # Distances mean something only if q and k share a scale.
        middle = Coding(self.window, self.signed).top // 2
        self.timing_codes = Quantizer(self.window, zero_point=middle, signed=self.signed)
        self.log_tau = nn.Parameter(torch.zeros(self.heads))
        if self.copies > 1:
            self.shifts = nn.Parameter(torch.zeros(self.width * self.copies))

    def whole_shifts(self) -> Tensor:
        """The shifts as the neurons have them; gradients pass straight through the rounding."""
        return self.shifts.detach().round() + (self.shifts - self.shifts.detach())

    def copied(self, x: Tensor) -> Tensor:
        """``[..., width] -> [..., width * copies]``, with each head's channels together."""
        return torch.cat([x.unflatten(-1, (self.heads, -1))] * self.copies, -1).flatten(-2)

    @property
    def tau(self) -> Tensor:
        """Each head's time constant, in steps."""
        return self.log_tau.exp()

    def attend(self, q: Tensor, k: Tensor, v: Tensor, added: Tensor | None) -> Tensor:
        if self.copies > 1:
            q, k = self.copied(q) + self.whole_shifts() * self.timing_codes.step, self.copied(k)
        q, k = (split_heads(self.timing_codes.codes(x), self.heads) for x in (q, k))
        return mix_by_distance(q, k, v, self.tau, self.normalize, added)


class DotAttention(ConvertedAttention):
    """Softmax attention on rounded q and k, whose scales have one product in each head."""

    def _add_codes(self) -> None:
        self.query_codes, self.key_codes = (
            Quantizer(self.window, channels=(self.width,), signed=self.signed) for _ in "qk"
        )

    def attend(self, q: Tensor, k: Tensor, v: Tensor, added: Tensor | None) -> Tensor:
        q, k = (split_heads(x, self.heads) for x in (self.query_codes(q), self.key_codes(k)))
        return mix_by_product(q, k, v, self.normalize, added)


def mix_by_product(q: Tensor, k: Tensor, v: Tensor, normalize: str, added: Tensor | None) -> Tensor:
    """Softmax attention on the scores ``q . k + added``."""
    if normalize == "exact":
        return nn.functional.scaled_dot_product_attention(q, k, v, added, scale=1.0)
    weights = (q @ k.mT + (0 if added is None else added)).softmax(3)
    # The largest affinity is 1, so the row's sum is the inverse of its largest weight.
    return _by_power_of_two(weights, -weights.amax(3, keepdim=True).log()) @ v


def mix_by_distance(
    q: Tensor, k: Tensor, v: Tensor, tau: Tensor, normalize: str, added: Tensor | None
) -> Tensor:
    """`lapis_attention`, with ``added`` added to the logarithms of the affinities."""
    if added is None or not added.nan_to_num(neginf=0).any():
        mask = None if added is None else added == 0
        return lapis_attention(q, k, v, tau, normalize=normalize, mask=mask)
    scores = added - torch.cdist(q, k, p=1) / tau[:, None, None]
    weights = scores.softmax(3)
    return (
        weights if normalize == "exact" else _by_power_of_two(weights, scores.logsumexp(3, True))
    ) @ v


def counting(
    mix: Callable[[Tensor], Tensor], v: Tensor, sizes: Tensor | None, normalize: str
) -> Tensor:
    """``mix(v)``, as if each key were there ``sizes`` ``[B, M]`` times."""
    if sizes is None:
        return mix(v)
    # One more channel, of ones, shows how much each row's total has grown.
    mixed = mix(nn.functional.pad(v, (0, 1), value=1) * sizes[:, None, :, None].to(v))
    total = mixed[..., -1:]
    weighted = mixed[..., :-1] / total
    return weighted if normalize == "exact" else _by_power_of_two(weighted, total.log())


def one_hot(keys: Tensor, heads: int) -> Tensor:
    """Values for ``[B, M, C]`` keys whose mixture is the weights themselves."""
    eye = torch.eye(keys.shape[1], dtype=keys.dtype, device=keys.device)
    return eye.expand(len(keys), heads, -1, -1)


def _by_power_of_two(weights: Tensor, log_total: Tensor) -> Tensor:
    """Rows that were divided by their total, as if by the power of two nearest to it."""
    octaves = log_total.detach() / math.log(2)
    return weights * torch.exp2(octaves - octaves.round())


def split_heads(tokens: Tensor, heads: int) -> Tensor:
    """``[B, N, C] -> [B, heads, N, C / heads]``."""
    return tokens.unflatten(2, (heads, tokens.shape[2] // heads)).transpose(1, 2)


def join_heads(heads: Tensor) -> Tensor:
    """The inverse of `split_heads`."""
    return heads.transpose(1, 2).flatten(2)
