"""A linear layer made of Laplace kernels."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from lapis_snn.common.counts import check_count
from lapis_snn.functional import laplex
from lapis_snn.nn.tokenwise import Tokenwise
from lapis_snn.ops.laplex import reference
from lapis_snn.ops.laplex.checks import checked_temperature

# Between whole anchors, exp(-1 / HARD) is exactly 0.
HARD = 1e-3
# A matrix of this many entries is built and applied sooner than its anchors are scanned.
SMALL = 2**16


class LaplexLinear(Tokenwise, nn.Module):
    """A replacement for ``nn.Linear`` with ``2 * (in + out) + 1`` parameters a kernel.

    ``W = sum_h diag(out_scales[h]) @ K_h @ diag(in_scales[h])``, where ``K_h`` is the kernel of
    :func:`~lapis_snn.functional.laplex` between ``out_anchors[h]`` and ``in_anchors[h]``, at
    ``exp(log_temperatures[h])``. All of these are learned. The layer builds W only if it has at
    most 2^16 entries, where that is quicker than scanning. In evaluation mode it keeps that W
    for as long as its parameters keep their values and need no gradient.

    Args:
        in_features: Length of each input vector.
        out_features: Length of each output vector.
        bias: Whether to learn a bias.
        kernels: How many kernels are summed.

    >>> layer, x = LaplexLinear(1000, 300), torch.randn(5, 1000)
    >>> torch.allclose(layer(x), x @ layer.to_dense().T + layer.bias, atol=1e-5)
    True
    >>> sum(parameter.numel() for parameter in layer.parameters())
    10704
    """

    role = "linear"
    # The parameters' values, and the matrix that they gave.
    _kept: tuple[Tensor, Tensor] | None = None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        kernels: int = 4,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.in_features = check_count("in_features", in_features)
        self.out_features = check_count("out_features", out_features)
        self.kernels = check_count("kernels", kernels)

        def parameter(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(shape, device=device, dtype=dtype))

        self.in_anchors = parameter(kernels, in_features)
        self.out_anchors = parameter(kernels, out_features)
        self.in_scales = parameter(kernels, in_features)
        self.out_scales = parameter(kernels, out_features)
        self.log_temperatures = parameter(kernels)
        self.bias: nn.Parameter | None
        self.register_parameter("bias", parameter(out_features) if bias else None)
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Start with full rank, and with outputs as large as those of ``nn.Linear``."""
        # At 1, Adam moves anchors too slowly; at in_features ** -0.5, SGD moves them too fast.
        temperature = self.in_features**-0.25
        self.log_temperatures.fill_(math.log(temperature))
        # Two anchors of the smaller side to a temperature keep its rows apart, yet in touch.
        width = min(self.in_features, self.out_features) / 2
        for anchors in (*self.in_anchors.unbind(), *self.out_anchors.unbind()):
            slots = torch.randperm(len(anchors), device=anchors.device)
            places = (slots + torch.rand(len(anchors), device=anchors.device)) / len(anchors)
            anchors.copy_((places - 0.5) * width * temperature)
        mean_square_of_kernel = (1 + math.expm1(-2 * width) / (2 * width)) / width
        bound = (self.kernels * self.in_features * mean_square_of_kernel) ** -0.5
        self.in_scales.uniform_(-bound, bound)
        self.out_scales.bernoulli_(0.5).mul_(2).sub_(1)
        if self.bias is not None:
            self.bias.uniform_(-1, 1).mul_(self.in_features**-0.5)

    def forward(self, x: Tensor) -> Tensor:
        """Map ``[..., in_features]`` to ``[..., out_features]``."""
        if x.dim() == 0 or x.shape[-1] != self.in_features:
            raise ValueError(f"x must be shaped [..., {self.in_features}], got {list(x.shape)}")
        if self.in_features * self.out_features <= SMALL:
            weight = self._kept_or_new_dense()
            return nn.functional.linear(x.to(weight.dtype), weight, self.bias)
        y: Tensor | None = self.bias
        for out_scale, a, b, in_scale, temperature in self._terms():
            term = laplex(x.to(in_scale.dtype) * in_scale, a, b, temperature=temperature)
            y = out_scale * term if y is None else torch.addcmul(y, out_scale, term)
        assert y is not None
        return y

    def to_dense(self) -> Tensor:
        """The weight ``[out_features, in_features]``, differentiable, of up to 2^26 entries."""
        reference.check_dense_size(
            self.out_features, self.in_features, "call the layer, which never builds it"
        )
        weight = self.in_scales.new_zeros(())
        for out_scale, a, b, in_scale, temperature in self._terms():
            kernel = reference.matrix(a, b, checked_temperature(temperature, a, b))
            # Subnormal weights would slow a matrix product many times over on some processors.
            kernel = nn.functional.threshold(kernel, 1e-30, 0.0)
            weight = weight + out_scale[:, None] * kernel * in_scale
        return weight

    def _kept_or_new_dense(self) -> Tensor:
        parts = (self.in_anchors, self.out_anchors, self.in_scales, self.out_scales)
        parameters = (*parts, self.log_temperatures)
        learning = torch.is_grad_enabled() and any(x.requires_grad for x in parameters)
        # Under a compiler or a transform of torch.func, there are no plain values to compare.
        traced = torch.compiler.is_compiling() or torch.jit.is_tracing()
        if (
            self.training
            or learning
            or traced
            or any(type(x) is not nn.Parameter for x in parameters)
        ):
            return self.to_dense()
        # Values and not version counters, which miss a change through `.data`.
        with torch.inference_mode(False), torch.no_grad():
            values, kept = torch.cat([x.flatten() for x in parameters]), self._kept
            alike = kept and (kept[0].device, kept[0].dtype) == (values.device, values.dtype)
            if not (kept and alike and not values.is_meta and torch.equal(kept[0], values)):
                kept = self._kept = values, self.to_dense()
        return kept[1]

    def _terms(self) -> list[tuple[Tensor, ...]]:
        parts = (self.out_scales, self.out_anchors, self.in_anchors, self.in_scales)
        rows = [part.unbind() for part in (*parts, self.log_temperatures.exp())]
        return [tuple(row[h] for row in rows) for h in range(self.kernels)]

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, kernels={self.kernels}"
        )

    @classmethod
    def permutation(
        cls, indices: Sequence[int] | Tensor, *, temperature: float = HARD
    ) -> "LaplexLinear":
        """A layer that returns ``x[..., indices]``.

        Args:
            indices: Each of ``0..n - 1`` once.
            temperature: The default is exact. Near 0.5 the routing is soft, and can be learned.

        >>> LaplexLinear.permutation([2, 0, 1])(torch.tensor([5.0, 6.0, 7.0])).tolist()
        [7.0, 5.0, 6.0]
        """
        indices = torch.as_tensor(indices)
        places = torch.arange(indices.numel(), device=indices.device)
        if indices.dim() != 1 or not (indices.sort().values == places).all():
            raise ValueError(
                f"indices must be a vector that holds each of 0..{len(places) - 1} once"
            )
        return cls._on_whole_anchors(indices, places, temperature)

    @classmethod
    def count_sketch(
        cls,
        in_features: int,
        out_features: int,
        *,
        temperature: float = HARD,
        generator: torch.Generator | None = None,
    ) -> "LaplexLinear":
        """A layer that adds each input to one random output, with a random sign.

        Args:
            in_features: Length of each input vector.
            out_features: Number of buckets.
            temperature: The default is exact. Near 0.5 an input also reaches the next buckets.
            generator: The source of buckets and signs.

        >>> LaplexLinear.count_sketch(5, 3).to_dense().abs().sum(0).tolist()
        [1.0, 1.0, 1.0, 1.0, 1.0]
        """
        shape = (check_count("in_features", in_features),)
        buckets = torch.randint(
            check_count("out_features", out_features), shape, generator=generator
        )
        signs = torch.randint(2, shape, generator=generator) * 2 - 1
        return cls._on_whole_anchors(torch.arange(out_features), buckets, temperature, signs)

    @classmethod
    def toeplitz(
        cls, in_features: int, out_features: int, *, temperature: float = 1.0
    ) -> "LaplexLinear":
        """A layer with ``W_ij = exp(-|i - j| / temperature)``: a two-sided exponential filter.

        >>> LaplexLinear.toeplitz(3, 2, temperature=1 / math.log(2)).to_dense().detach()
        tensor([[1.0000, 0.5000, 0.2500],
                [0.5000, 1.0000, 0.5000]])
        """
        a = torch.arange(check_count("out_features", out_features))
        b = torch.arange(check_count("in_features", in_features))
        return cls._on_whole_anchors(a, b, temperature)

    @classmethod
    @torch.no_grad()
    def _on_whole_anchors(
        cls, a: Tensor, b: Tensor, temperature: float, signs: Tensor | float = 1.0
    ) -> "LaplexLinear":
        if (last := max(len(a), len(b)) - 1) > 2 / torch.finfo().eps:
            raise ValueError(
                f"{torch.get_default_dtype()} cannot tell anchors near {last} apart; "
                "call torch.set_default_dtype(torch.float64) first"
            )
        layer = cls(len(b), len(a), bias=False, kernels=1, device=a.device)
        layer.out_anchors[0], layer.in_anchors[0] = a, b
        layer.out_scales[0], layer.in_scales[0] = 1.0, signs
        layer.log_temperatures[0] = checked_temperature(temperature, a, b).log()
        return layer
