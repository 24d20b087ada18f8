"""The quantiser in one pass over memory each way, which keeps one byte a value between them."""

import importlib
from functools import partial
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from lapis_snn.ops.backends import fused_backend
from lapis_snn.ops.memory import empty_like
from lapis_snn.ops.quantizer import reference
from lapis_snn.ops.quantizer.layout import ABOVE, BELOW, PARTS, Grid
from lapis_snn.ops.saving import note_bytes

# For fewer values, torch's own operators are as fast as a kernel.
_VALUES_WORTH_A_LAUNCH = 2**14
#: The grid of each living result of the CPU kernel. A hint only: the result may have changed since.
GRIDS: WeakKeyDictionary[torch.UntypedStorage, Grid] = WeakKeyDictionary()


def round_to_grid(
    x: Tensor, scale: Tensor, zero_point: Tensor | int, window: int, as_codes: bool = False
) -> Tensor:
    """The reference's values, and its gradient for ``x``.

    In the scale's gradient, each value's rounding error is itself rounded, to 1/252 of a level.
    """
    fits = (
        x.numel() >= _VALUES_WORTH_A_LAUNCH
        and x.dtype in (torch.float32, torch.float16, torch.bfloat16)
        and scale.dtype == torch.float32
        and scale.device == x.device
        and (not isinstance(zero_point, Tensor) or zero_point.shape == scale.shape)
    )
    if fits and (backend := fused_backend(x, "the quantiser", trial)):
        return fused(x, scale, zero_point, window, as_codes, backend)
    return reference.round_to_grid(x, scale, zero_point, window, as_codes)


def fused(
    x: Tensor, scale: Tensor, zero_point: Tensor | int, window: int, as_codes: bool, backend: str
) -> Tensor:
    """Runs the kernel wherever the channels lie along one axis."""
    axes = [axis for axis in range(-scale.dim(), 0) if scale.shape[axis] != 1]
    if scale.dim() > x.dim() or len(axes) > 1 or (axes and x.shape[axes[0]] != scale.numel()):
        return reference.round_to_grid(x, scale, zero_point, window, as_codes)
    if not x.is_contiguous() and not x.permute(_memory_order(x)).is_contiguous():
        x = x.contiguous()
    zero_points = (
        zero_point.flatten().contiguous() if isinstance(zero_point, Tensor) else zero_point
    )
    grid = Grid(
        scale.detach().flatten().contiguous(), zero_points, window, x.stride(*axes) if axes else 1
    )
    form = importlib.import_module(f"{__package__}.{'gpu' if backend == 'triton' else 'cpu'}")
    if torch.is_grad_enabled() and (x.requires_grad or scale.requires_grad):
        out = _Fused.apply(x, scale, grid, as_codes, form)
    else:
        out = empty_like(x)
        form.forward(_flat(x), grid, as_codes, _flat(out), None)
    if backend == "cpu" and not as_codes:
        GRIDS[out.untyped_storage()] = grid
    return out


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, scale: Tensor, grid: Grid, as_codes: bool, form: ModuleType
    ) -> Tensor:
        out, marks = empty_like(x), empty_like(x, torch.int8)
        form.forward(_flat(x), grid, as_codes, _flat(out), _flat(marks))
        codes = empty_like(out, torch.uint8).copy_(out) if as_codes else None
        if codes is not None:
            # Attention, which reads them, saves the same bytes.
            note_bytes(out, codes)
        ctx.save_for_backward(marks, scale, codes)
        ctx.grid, ctx.form = grid, form
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        marks, scale, codes = ctx.saved_tensors
        if torch.is_grad_enabled():
            return *_differentiable_backward(grad, marks, codes, scale, ctx.grid), None, None, None
        grad_x = empty_like(marks, grad.dtype)
        if grad.stride() != marks.stride():
            grad = empty_like(grad_x).copy_(grad)
        codes = None if codes is None else _flat(codes)
        grad_scales = ctx.form.backward(_flat(grad), _flat(marks), codes, ctx.grid, _flat(grad_x))
        return grad_x, grad_scales.view(scale.shape), None, None, None


def _differentiable_backward(
    grad: Tensor, marks: Tensor, codes: Tensor | None, scale: Tensor, grid: Grid
) -> tuple[Tensor, Tensor]:
    """Gradients that carry a graph of their own, for ``create_graph=True``."""
    zero = grid.zero_points
    zero = zero.view(scale.shape) if isinstance(zero, Tensor) else zero
    below, above = marks == BELOW, marks == ABOVE
    inner = grad.float().masked_fill(below | above, 0)
    if codes is None:
        grad_scale = inner * marks / PARTS + grad.float() * (
            above * (grid.window - zero) - below * zero
        )
    else:
        inner = inner / scale
        grad_scale = inner * (marks / PARTS - (codes.float() - zero))
    return inner.to(grad.dtype), grad_scale.sum_to_size(scale.shape)


def _memory_order(x: Tensor) -> list[int]:
    return sorted(range(x.dim()), key=x.stride, reverse=True)


def _flat(x: Tensor) -> Tensor:
    return x.detach().as_strided((x.numel(),), (1,))


def trial(backend: str, device: torch.device) -> list[Tensor]:
    """Values and gradients of both forms. Their rounding errors are whole marks."""
    random = torch.Generator().manual_seed(0)
    shape, scale = (37, 3, 50), torch.tensor([[0.5], [1.0], [2.0]])
    x = (torch.randint(-50, 50, shape, generator=random) / 4 * scale).to(device).requires_grad_()
    grad = torch.randn(shape, generator=random).to(device)
    scale, zero_point = scale.to(device).requires_grad_(), torch.tensor([[0], [7], [9]]).to(device)
    form = reference.round_to_grid if backend == "reference" else partial(fused, backend=backend)
    outputs = [form(x, scale, zero_point, 15, as_codes) for as_codes in (False, True)]
    return [
        y for out in outputs for y in (out.detach(), *torch.autograd.grad(out, (x, scale), grad))
    ]
