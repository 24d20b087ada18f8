"""LAPLEX: exact products with a Laplace kernel that is never stored."""

import math
from collections.abc import Callable
from functools import partial, reduce

import torch
from torch import Tensor

from lapis_snn.ops.backends import check_backend
from lapis_snn.ops.laplex import accelerator, cpu, gram, reference, scan
from lapis_snn.ops.laplex.checks import check_anchors, checked_temperature
from lapis_snn.ops.laplex.intervals import widest_float

Product = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


def laplex(
    x: Tensor,
    a: Tensor,
    b: Tensor,
    *,
    temperature: float | Tensor = 1.0,
    phi: Tensor | None = None,
    psi: Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    """Multiply x by ``K_ij = exp(-|a_i - b_j| / temperature) * cos(phi_i - psi_j)``.

    Exact, in O((n + k) log(n + k)) time, and differentiable in every tensor.

    Anchors may be equal, and the slope there counts as 0. The CPU backend sums in float64. It keeps
    its sort for as long as the anchors keep their values, up to 1 GiB in all. A dense matrix may
    have 2^26 entries.

    Args:
        x: Vectors shaped ``[..., k]``.
        a: The n output anchors, finite and in any order.
        b: The k input anchors.
        temperature: The kernel's width: a positive number, or a tensor that holds one.
        phi: A phase for each output. Without phases the cosine is 1.
        psi: A phase for each input.
        backend: ``"auto"``, ``"cpu"``, ``"triton"``, or the dense ``"reference"``.

    Returns:
        ``x @ K.T``, shaped ``[..., n]``.

    >>> a, b = torch.tensor([1.0, 0.0, 2.0]), torch.tensor([0.0, 1.0])
    >>> laplex(torch.tensor([8.0, 0.0]), a, b, temperature=1 / math.log(2))
    tensor([4., 8., 2.])
    """
    check_anchors(a, b, phi, psi, x=x)
    if x.dim() == 0 or x.shape[-1] != len(b):
        raise ValueError(
            f"x must be shaped [..., {len(b)}], with one value for each anchor of b, "
            f"got {list(x.shape)}; a belongs to the outputs and b to the inputs"
        )
    product = _choose_product(backend, x.device)
    if len(a) == 0 or len(b) == 0:
        product = reference.product
    temperature = checked_temperature(temperature, a, b)
    result, working = _dtypes(a, b, x, phi, psi)
    rows = x.reshape(math.prod(x.shape[:-1]), len(b)).to(working)
    a, b = a.to(working), b.to(working)
    if phi is None or psi is None:
        y = product(rows, a, b, temperature)
    else:
        # cos(phi - psi) = cos(phi) cos(psi) + sin(phi) sin(psi): two plain products.
        turned = (_cos_sin(psi, working)[:, None] * rows).flatten(0, 1)
        y = product(turned, a, b, temperature).unflatten(0, (2, len(rows)))
        y = (_cos_sin(phi, working)[:, None] * y).sum(0)
    return y.reshape(*x.shape[:-1], len(a)).to(result)


def laplex_gram(
    a: Tensor,
    b: Tensor,
    weights: Tensor,
    *,
    temperature: float | Tensor = 1.0,
    phi: Tensor | None = None,
    psi: Tensor | None = None,
) -> Tensor:
    """``K @ diag(weights) @ K.T`` for the K of :func:`laplex`, in O(n^2 + k log n) time.

    Args:
        a: The n output anchors, at most 8,192.
        b: The k input anchors.
        weights: One weight of either sign for each anchor of b.
        temperature: The kernel's width.
        phi: A phase for each anchor of a.
        psi: A phase for each anchor of b.

    Returns:
        A symmetric ``[n, n]`` matrix, differentiable in every tensor.

    >>> a, b = torch.tensor([0.0, 1.0]), torch.tensor([0.0])
    >>> laplex_gram(a, b, torch.tensor([4.0]), temperature=1 / math.log(2))
    tensor([[4., 2.],
            [2., 1.]])
    """
    check_anchors(a, b, phi, psi, weights=weights)
    if weights.shape != b.shape:
        raise ValueError(
            f"weights must be shaped [{len(b)}], with one for each anchor of b, "
            f"got {list(weights.shape)}"
        )
    reference.check_dense_size(len(a), len(a), "the long set of anchors belongs in b, not a")
    temperature = checked_temperature(temperature, a, b)
    result, working = _dtypes(a, b, weights, phi, psi)
    if len(a) == 0:
        return a.new_zeros(0, 0, dtype=result)
    a, b, weights = a.to(working), b.to(working), weights.to(working)
    if phi is None or psi is None:
        return gram.gram(a, b, weights[None], temperature)[0].to(result)
    cos, sin = _cos_sin(psi, working)
    turned = weights * torch.stack([cos * cos, cos * sin, sin * sin])
    cos_cos, cos_sin, sin_sin = gram.gram(a, b, turned, temperature)
    cos, sin = _cos_sin(phi, working)
    mixed = cos.outer(sin)
    total = cos.outer(cos) * cos_cos + (mixed + mixed.T) * cos_sin + sin.outer(sin) * sin_sin
    return total.to(result)


def _cos_sin(phases: Tensor, dtype: torch.dtype) -> Tensor:
    phases = phases.to(dtype)
    return torch.stack([phases.cos(), phases.sin()])


def _dtypes(a: Tensor, b: Tensor, *others: Tensor | None) -> tuple[torch.dtype, torch.dtype]:
    """The dtype of the result, by torch's promotion, and the one to work in."""
    result = reduce(torch.promote_types, [t.dtype for t in (a, b, *others) if t is not None])
    if not result.is_floating_point:
        result = torch.get_default_dtype()
    if a.is_floating_point() and b.is_floating_point():
        return result, torch.promote_types(result, torch.float32)
    # Whole anchors, such as timestamps, can be too large for float32 to tell apart.
    return result, widest_float(a.device)


def _choose_product(backend: str, device: torch.device) -> Product:
    check_backend(backend, device)
    if backend == "reference":
        return reference.product
    if torch._C._are_functorch_transforms_active():
        # vmap, jvp and the rest of torch.func see through plain torch, and not through a kernel.
        return scan.product
    if device.type == "cpu" and backend != "triton":
        return cpu.product
    return partial(accelerator.product, backend=backend)
