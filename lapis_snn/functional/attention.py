"""Lapis attention: affinities from the distance between first-spike times."""

from numbers import Real

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from lapis_snn.ops.attention import operator, reference
from lapis_snn.ops.backends import check_backend, without_autocast

NORMALIZATIONS = ("pow2", "exact")


def check_normalize(normalize: str) -> None:
    if normalize not in NORMALIZATIONS:
        raise ValueError(f'normalize must be "pow2" or "exact", got {normalize!r}')


def lapis_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tau: float | Tensor,
    *,
    normalize: str = "pow2",
    mask: Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    """Mix ``v`` with the affinities ``A_ij = exp(-|q_i - k_j|_1 / tau)``.

    The gradient of a distance is 0 at a tie. Half precision is computed in float32, and a NaN
    reaches every output that depends on it. With ``"pow2"``, two precisions can differ by a factor
    of 2 where the logarithm of a row's sum is almost a half-integer. On the CPU with few heads, the
    last bits of a gradient can depend on the number of threads. The Triton backend holds the
    distances of at most 2^25 pairs at a time.

    Args:
        q: Queries, ``[B, H, Nq, D]``. Whole numbers in 0..255 are fastest; any values work.
        k: Keys, ``[B, H, Nk, D]``.
        v: Values, ``[B, H, Nk, Dv]``.
        tau: A positive number, or one for each head. A tensor gets a gradient.
        normalize: ``"exact"`` divides a row by its sum of affinities. ``"pow2"`` divides by the
            nearest power of two, and has the exact form's gradient times the ratio of the two.
        mask: Booleans that broadcast to ``[B, H, Nq, Nk]``; True attends. A query that is left
            with no key gives zeros.
        backend: ``"auto"``, ``"reference"``, ``"cpu"`` or ``"triton"``.

    Returns:
        ``[B, H, Nq, Dv]``, in the inputs' common floating type, or float32 if they have none.

    >>> q, k = torch.tensor([[[[3.0]]]]), torch.tensor([[[[1.0], [5.0]]]])
    >>> v = torch.tensor([[[[2.0], [4.0]]]])
    >>> lapis_attention(q, k, v, tau=2.0, normalize="exact").item()
    3.0
    """
    check_normalize(normalize)
    _check_heads(q, k, v)
    check_backend(backend, q.device)
    tau = _tau_of_each_head(tau, q)
    mask = None if mask is None else _mask_of_each_pair(mask, q, k)
    result_type = _result_type(q, k, v)
    working_type = _working_type(result_type, q, k)
    q, k, v = _as(q, working_type), _as(k, working_type), _as(v, working_type)

    pow2 = normalize == "pow2"
    if backend != "reference" and not _carries_tangent(q, k, v, tau):
        return _as(operator.attention(q, k, v, tau, mask, pow2, backend), result_type)
    if not torch.compiler.is_compiling():
        operator.check_tau(tau)
    with without_autocast(q.device):
        return reference.attention(q, k, v, operator.bound_tau(tau), mask, pow2).to(result_type)


def _as(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x if x.dtype == dtype else x.to(dtype)


def _carries_tangent(*inputs: Tensor) -> bool:
    """Forward-mode differentiation needs the reference; a kernel would drop the tangent."""
    if torch.compiler.is_compiling():
        return False
    return any(unpack_dual(x).tangent is not None for x in inputs)


def _check_heads(q: Tensor, k: Tensor, v: Tensor) -> None:
    for name, x in (("q", q), ("k", k), ("v", v)):
        if not isinstance(x, Tensor):
            raise ValueError(f"{name} must be a tensor, got {type(x).__name__}")
        if x.dim() != 4:
            raise ValueError(
                f"{name} must be shaped [batch, heads, tokens, channels], got {list(x.shape)}; "
                "for one head, use unsqueeze(1)"
            )
        if x.dtype.is_complex:
            raise ValueError(f"{name} must be real, got {x.dtype}")
        if x.device != q.device:
            raise ValueError(f"{name} is on {x.device} but q on {q.device}; move them together")
    if q.shape[:2] != k.shape[:2] or q.shape[3] != k.shape[3]:
        raise ValueError(
            "q and k must have the same batch, heads and channels, "
            f"got shapes {list(q.shape)} and {list(k.shape)}"
        )
    if k.shape[:3] != v.shape[:3]:
        raise ValueError(
            "k and v must have the same batch, heads and tokens, "
            f"got shapes {list(k.shape)} and {list(v.shape)}"
        )
    if q.shape[3] == 0:
        raise ValueError(f"q and k need at least one channel, got shape {list(q.shape)}")


def _tau_of_each_head(tau: float | Tensor, q: Tensor) -> Tensor:
    heads = q.shape[1]
    # "pow2" needs the fraction of distance / tau, so tau keeps every digit that the device can.
    dtype = torch.float64 if q.device.type in ("cpu", "cuda") else torch.float32
    if isinstance(tau, (int, float, Real)):
        if not tau > 0:
            raise ValueError(f"tau must be positive, got {tau}")
        return torch.full((heads,), float(tau), dtype=dtype, device=q.device)
    if not isinstance(tau, Tensor):
        try:
            tau = torch.tensor(tau, dtype=dtype)
        except (TypeError, ValueError) as error:
            raise ValueError(f"tau must be a number or a tensor, got {tau!r}") from error
    if tau.numel() != 1 and tuple(tau.shape) not in ((heads,), (heads, 1, 1), (1, heads, 1, 1)):
        raise ValueError(
            f"tau must be one number, or one for each of {heads} heads, got shape {list(tau.shape)}"
        )
    if tau.device != q.device and not torch.compiler.is_compiling():
        operator.check_tau(tau)
    tau = tau.to(q.device, dtype)
    return tau if tau.shape == (heads,) else tau.reshape(-1).expand(heads)


def _mask_of_each_pair(mask: Tensor, q: Tensor, k: Tensor) -> Tensor:
    if not isinstance(mask, Tensor) or mask.dtype != torch.bool:
        got = mask.dtype if isinstance(mask, Tensor) else type(mask).__name__
        raise ValueError(
            f"mask must be a boolean tensor in which True attends, got {got}; "
            "for an additive mask, pass mask == 0"
        )
    pairs = (*q.shape[:3], k.shape[2])
    sizes = zip(mask.shape[::-1], pairs[::-1], strict=False)
    if mask.dim() > 4 or any(size != 1 and size != wanted for size, wanted in sizes):
        raise ValueError(
            f"mask must broadcast to [batch, heads, queries, keys] = {list(pairs)}, got shape "
            f"{list(mask.shape)}; for a mask of each sample's keys, pass mask[:, None, None]"
        )
    return mask.to(q.device).expand(pairs)


def _result_type(q: Tensor, k: Tensor, v: Tensor) -> torch.dtype:
    common = q.dtype
    for x in (k, v):
        if x.dtype != common:
            common = torch.promote_types(common, x.dtype)
    return common if common.is_floating_point else torch.float32


def _working_type(result_type: torch.dtype, q: Tensor, k: Tensor) -> torch.dtype:
    """Float32, unless that would lose digits of the input."""
    if result_type == torch.float64:
        return result_type
    for x in (q, k):
        is_wide = x.dtype in (torch.int32, torch.int64) and x.numel() > 0 and not x.is_meta
        if is_wide and not torch.compiler.is_compiling() and x.long().abs().max() > 2**24:
            return torch.float64
    return torch.float32
