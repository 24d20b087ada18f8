"""``torch.ops.lapis_snn.attention``: one opaque operator to autograd, compilers and counters."""

import importlib
from functools import cache, partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from lapis_snn.ops import threads  # noqa: F401 (it must be loaded before a fork to notice one)
from lapis_snn.ops.attention import reference
from lapis_snn.ops.attention.layout import TAU_RANGE, empty_heads
from lapis_snn.ops.backends import choose_backend, is_plain_call
from lapis_snn.ops.memory import empty_like
from lapis_snn.ops.saving import bytes_of, hollow, refill

# custom_op is missing from torch 2.3, and elsewhere spends seconds importing the compiler.
_library = torch.library.Library("lapis_snn", "FRAGMENT")
_INPUTS = "Tensor q, Tensor k, Tensor v, Tensor tau, Tensor? mask"
_library.define(f"attention({_INPUTS}, bool pow2, str backend) -> (Tensor, Tensor)")
_library.define(
    f"attention_backward({_INPUTS}, Tensor out, Tensor rows, Tensor d_out, str backend)"
    " -> (Tensor, Tensor, Tensor, Tensor)"
)
_MODULES = {"cpu": "cpu", "triton": "gpu", "fallback": "chunked"}


def attention(
    q: Tensor, k: Tensor, v: Tensor, tau: Tensor, mask: Tensor | None, pow2: bool, backend: str
) -> Tensor:
    """The reference's result by a fast form, which never stores every pair of tokens."""
    if not torch.is_grad_enabled():
        return torch.ops.lapis_snn.attention(q, k, v, tau, mask, pow2, backend)[0]
    if not torch.compiler.is_compiling() and torch._C._are_functorch_transforms_active():
        return _TransformedAttention.apply(q, k, v, tau, mask, pow2, backend)[0]
    codes = [bytes_of(x) if is_plain_call(x) else None for x in (q, k)]
    if codes[0] is not None and codes[1] is not None:
        floats = q.detach(), k.detach()
        return _OnCodes.apply(hollow(q), hollow(k), v, tau, mask, pow2, backend, floats, codes)
    # The compiler cannot trace a Function that is given one tensor twice.
    k = k.view_as(k) if k is q else k
    v = v.view_as(v) if v is q or v is k else v
    return _Attention.apply(q, k, v, tau, mask, pow2, backend)


def check_tau(tau: Tensor) -> None:
    if not _is_readable(tau):
        return
    if (wrong := tau <= 0).any():
        raise ValueError(
            f"tau must be positive, got {tau[wrong][0].item():g}; learn its logarithm instead"
        )


def bound_tau(tau: Tensor) -> Tensor:
    """tau within float32's reach. Where ``check_tau`` cannot run, a bad one becomes NaN."""
    return torch.where(tau > 0, tau.clamp(*TAU_RANGE), torch.nan)


def _is_readable(x: Tensor) -> bool:
    """Reading from a GPU would make the program wait for it, and cannot be captured in a graph."""
    return x.device.type == "cpu"


def _usable_tau(tau: Tensor) -> Tensor:
    # The usual case calls no torch operator: a few of them cost as much as a small kernel.
    if _is_readable(tau) and all(TAU_RANGE[0] <= value <= TAU_RANGE[1] for value in tau.tolist()):
        return tau
    check_tau(tau)
    return bound_tau(tau)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        tau: Tensor,
        mask: Tensor | None,
        pow2: bool,
        backend: str,
    ) -> Tensor:
        output = torch.ops.lapis_snn.attention(q, k, v, tau, mask, pow2, backend)
        _remember(ctx, (q, k, v, tau, mask, pow2, backend), output)
        return output[0]

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        return (*_gradients(ctx, d_out, *ctx.saved_tensors), None, None, None)


class _OnCodes(torch.autograd.Function):
    """The form for a quantiser's codes, which saves q and k as bytes."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        q, k, v, tau, mask, ctx.pow2, ctx.backend, floats, codes = inputs
        out, rows = torch.ops.lapis_snn.attention(*floats, v, tau, mask, ctx.pow2, ctx.backend)
        ctx.save_for_backward(q, k, *codes, v, tau, mask, out, rows)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        q, k, q_codes, k_codes, *others = ctx.saved_tensors
        q = refill(q, empty_like(q_codes, q.dtype).copy_(q_codes))
        k = refill(k, empty_like(k_codes, k.dtype).copy_(k_codes))
        return (*_gradients(ctx, d_out, q, k, *others), None, None, None, None, None)


def _gradients(ctx: Any, d_out: Tensor, *saved: Tensor) -> tuple[Tensor, ...]:
    if not torch.is_grad_enabled():
        return torch.ops.lapis_snn.attention_backward(*saved, d_out, ctx.backend)
    q, k, v, tau, mask = saved[:5]

    # The gradient is to be differentiated in turn, which only the reference allows.
    def formula(q: Tensor, k: Tensor, v: Tensor, tau: Tensor) -> Tensor:
        return reference.attention(q, k, v, bound_tau(tau), mask, ctx.pow2)

    return torch.func.vjp(formula, q, k, v, tau)[1](d_out)


class _TransformedAttention(torch.autograd.Function):
    """The form that ``torch.func`` needs. It is slower to call, and torch 2.3 cannot compile it."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*inputs: Any) -> tuple[Tensor, Tensor]:
        return torch.ops.lapis_snn.attention(*inputs)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        _remember(ctx, inputs, output)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        return _Attention.backward(ctx, d_out)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, ctx.pow2, ctx.backend = inputs
    ctx.save_for_backward(*tensors, *output)


def _forward_results(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    batch, heads, queries, _channels = q.shape
    return empty_heads(q, v.shape[3]), q.new_empty(batch, heads, 3, queries)


def _backward_results(q: Tensor, k: Tensor, v: Tensor, tau: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return *(empty_heads(x, x.shape[3]) for x in (q, k, v)), tau.new_empty(tau.shape)


def _forward(
    q: Tensor, k: Tensor, v: Tensor, tau: Tensor, mask: Tensor | None, pow2: bool, backend: str
) -> tuple[Tensor, Tensor]:
    _check_agreement(q, k, v, tau, mask)
    tau, form = _usable_tau(tau), _form(backend, q)
    out, rows = _forward_results(q, k, v)
    if out.numel() == 0 or k.numel() == 0:
        return out.zero_(), rows.zero_()
    form.forward(q, k, v, tau, mask, pow2, out, rows)
    return out, rows


def _backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tau: Tensor,
    mask: Tensor | None,
    out: Tensor,
    rows: Tensor,
    d_out: Tensor,
    backend: str,
) -> tuple[Tensor, ...]:
    dq, dk, dv, d_tau = _backward_results(q, k, v, tau)
    if out.numel() == 0 or k.numel() == 0:
        return dq.zero_(), dk.zero_(), dv.zero_(), d_tau.zero_()
    form = _form(backend, q)
    d_tau.copy_(form.backward(q, k, v, _usable_tau(tau), mask, out, rows, d_out, dq, dk, dv))
    return dq, dk, dv, d_tau


def _check_agreement(q: Tensor, k: Tensor, v: Tensor, tau: Tensor, mask: Tensor | None) -> None:
    """An exported graph calls the operator directly, and the kernels check no index."""
    batch, heads, queries, channels = q.shape
    keys = k.shape[2]
    if not (
        k.shape == (batch, heads, keys, channels)
        and v.shape[:-1] == (batch, heads, keys)
        and tau.shape == (heads,)
        and (mask is None or mask.shape == (batch, heads, queries, keys))
        and tau.is_floating_point()
        and (mask is None or mask.dtype == torch.bool)
        and q.dtype == k.dtype == v.dtype
        and q.dtype in (torch.float32, torch.float64)
    ):
        raise ValueError(
            f"the inputs of the attention operator do not fit together: q {list(q.shape)}, "
            f"k {list(k.shape)}, v {list(v.shape)}; call it through lapis_attention"
        )


def _form(backend: str, q: Tensor) -> ModuleType:
    chosen = choose_backend(backend, q.device, "lapis_attention", trial)
    return _module_of("fallback" if q.dtype == torch.float64 else chosen)


@cache
def _module_of(backend: str) -> ModuleType:
    """Loaded on first use, since numba and triton are slow to import."""
    if backend == "cpu" and importlib.import_module("numba").config.DISABLE_JIT:
        backend = "fallback"
    return importlib.import_module(f"{__package__}.{_MODULES[backend]}")


def trial(backend: str, device: torch.device) -> list[Tensor]:
    """Values and gradients of a small problem with a mask, and with full and ragged tiles."""
    random = torch.Generator().manual_seed(0)
    q, k = (torch.randint(16, (1, 2, n, 136), generator=random).float() for n in (40, 70))
    v, d_out = (torch.randn(1, 2, n, 72, generator=random) for n in (70, 40))
    mask = (torch.rand(1, 2, 40, 70, generator=random) > 0.3).to(device)
    tau = torch.tensor([20.0, 35.0], dtype=torch.float64)
    q, k, v, tau = inputs = [x.to(device).requires_grad_() for x in (q, k, v, tau)]
    form = reference.attention if backend == "reference" else partial(attention, backend=backend)
    out = form(q, k, v, tau, mask, True)
    return [out.detach(), *torch.autograd.grad(out, inputs, d_out.to(device))]


_library.impl("attention", _forward, "CompositeExplicitAutograd")
_library.impl("attention", _forward_results, "Meta")
_library.impl("attention_backward", _backward, "CompositeExplicitAutograd")
_library.impl("attention_backward", _backward_results, "Meta")
