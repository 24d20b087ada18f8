"""A linear layer made of Laplace kernels."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from lapis_snn.common.counts import check_count
from lapis_snn.functional import laplex
from lapis_snn.nn.tokenwise import Tokenwise
from lapis_snn.ops.backends import is_plain_call, without_autocast
from lapis_snn.ops.laplex import FAR, cpu_layer, reference
from lapis_snn.ops.laplex.checks import checked_temperature
from lapis_snn.ops.laplex.forms import USUAL_ROWS, Form, form_on_cpu, form_without_fusing

# Between whole anchors, exp(-1 / HARD) is exactly 0.
HARD = 1e-3


class LaplexLinear(Tokenwise, nn.Module):
    """A replacement for ``nn.Linear`` with ``2 * (in + out) + 1`` parameters a kernel.

    ``W = sum_h diag(out_scales[h]) @ K_h @ diag(in_scales[h])``, where ``K_h`` is the kernel of
    :func:`~lapis_snn.functional.laplex` between ``out_anchors[h]`` and ``in_anchors[h]``, at
    ``exp(log_temperatures[h])``. All of these are learned.

    Each call scans the anchors or builds W, whichever is quicker for the layer's size and the
    batch. Both give the same values and gradients but for rounding, in the type of the parameters,
    also under autocast. In evaluation mode the layer keeps a W that it has built, for as long as
    its parameters keep their values and need no gradient.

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
        x = x.to(self.in_scales.dtype)
        form = self._quickest_form(x)
        if form == "matrix":
            # The scans ignore autocast, and the result must not depend on the form.
            with without_autocast(x.device):
                return nn.functional.linear(x, self._kept_or_new_dense(), self.bias)
        rows, terms = _widened(x), self._terms()
        if form == "fused" and x.dim() == 2:
            y = cpu_layer.product(rows, *terms)
        elif form == "fused":
            y = cpu_layer.product(rows.reshape(-1, self.in_features), *terms)
            y = y.reshape(*x.shape[:-1], self.out_features)
        else:
            y = rows.new_zeros(())
            for a, b, out_scale, in_scale, temperature in _by_kernel(terms):
                term = laplex(rows * in_scale, a, b, temperature=temperature)
                y = torch.addcmul(y, out_scale, term)
        return (y if self.bias is None else y + self.bias).to(x.dtype)

    def to_dense(self) -> Tensor:
        """The weight ``[out_features, in_features]``, differentiable, of up to 2^26 entries."""
        reference.check_dense_size(
            self.out_features, self.in_features, "call the layer, which never builds it"
        )
        weight = self.in_scales.new_zeros(())
        for a, b, out_scale, in_scale, unchecked in _by_kernel(self._terms()):
            temperature = checked_temperature(unchecked, a, b)
            gaps = (a[:, None] - b).abs().clamp(max=FAR * temperature.detach())
            # Subnormal weights would slow a matrix product many times over on some processors.
            kernel = nn.functional.threshold(torch.exp(gaps / -temperature), 1e-30, 0.0)
            weight = weight + out_scale[:, None] * kernel * in_scale
        return weight.to(self.in_scales.dtype)

    def _quickest_form(self, x: Tensor) -> Form:
        sizes = self.in_features, self.out_features
        if not (x.is_cpu and self.in_scales.is_cpu) or _is_transformed(x):
            return form_without_fusing(*sizes)
        # A choice by batch would make a compiled layer depend on its batch's size.
        rows = USUAL_ROWS if torch.compiler.is_compiling() else x.numel() // self.in_features
        return form_on_cpu(*sizes, self.kernels, rows, self._may_keep())

    def _parameters_of_matrix(self) -> tuple[Tensor, ...]:
        anchors, scales = (self.out_anchors, self.in_anchors), (self.out_scales, self.in_scales)
        return *anchors, *scales, self.log_temperatures

    def _terms(self) -> list[Tensor]:
        """The anchors and the scales, outputs first, and the temperatures."""
        *parts, log_temperatures = map(_widened, self._parameters_of_matrix())
        return [*parts, log_temperatures.exp()]

    def _may_keep(self) -> bool:
        # Under a compiler or a transform of torch.func, there are no plain values to compare.
        if self.training or torch.compiler.is_compiling() or torch.jit.is_tracing():
            return False
        return all(
            type(x) is nn.Parameter and not (x.requires_grad and torch.is_grad_enabled())
            for x in self._parameters_of_matrix()
        )

    def _kept_or_new_dense(self) -> Tensor:
        if not self._may_keep():
            return self.to_dense()
        # Values and not version counters, which miss a change through `.data`.
        with torch.inference_mode(False), torch.no_grad():
            values = torch.cat([x.flatten() for x in self._parameters_of_matrix()])
            kept = self._kept
            alike = kept and (kept[0].device, kept[0].dtype) == (values.device, values.dtype)
            if not (kept and alike and not values.is_meta and torch.equal(kept[0], values)):
                kept = self._kept = values, self.to_dense()
        return kept[1]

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


def _widened(x: Tensor) -> Tensor:
    return x if x.dtype in (torch.float32, torch.float64) else x.float()


def _by_kernel(terms: list[Tensor]) -> list[tuple[Tensor, ...]]:
    rows = [part.unbind() for part in terms]
    return [tuple(row[h] for row in rows) for h in range(len(rows[0]))]


def _is_transformed(x: Tensor) -> bool:
    """Whether a tracer or forward-mode autograd is at work; they cannot see into a kernel."""
    if torch.compiler.is_compiling():
        return torch._C._are_functorch_transforms_active()
    return not is_plain_call(x) or forward_ad._current_level >= 0
