"""Running the fire-once neuron for any host: its windows, its precision and its backend."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils._python_dispatch import _get_current_dispatch_mode

from lapis_snn.neurons.windows import cut_at_windows
from lapis_snn.ops.backends import fused_backend
from lapis_snn.ops.ttfs_lif import operator, reference
from lapis_snn.ops.ttfs_lif.reference import Dynamics, Window

# For a single step of fewer neurons, torch's own operators are as fast as the kernel.
_NEURONS_WORTH_A_LAUNCH = 2**13


def membrane_dtype(currents: Tensor) -> torch.dtype:
    """At least float32: in half precision, small inputs would vanish from the membrane."""
    return torch.promote_types(currents.dtype, torch.float32)


def operations_are_counted() -> bool:
    """Whether something watches torch's operators, to which a fused kernel would look free."""
    return not torch.compiler.is_compiling() and _get_current_dispatch_mode() is not None


def check_steps(currents: Tensor) -> None:
    if currents.dim() == 0 or len(currents) == 0:
        raise ValueError(
            "a multi-step neuron takes [T, ...] with at least one step, "
            f"got {list(currents.shape)}; stack the steps along a first axis"
        )


def check_fit(name: str, constant: Tensor | float, step: Tensor) -> None:
    if not isinstance(constant, Tensor):
        return
    sizes = zip(constant.shape[::-1], step.shape[::-1], strict=False)
    if constant.dim() > step.dim() or any(size not in (1, neurons) for size, neurons in sizes):
        raise ValueError(
            f"a {name} shaped {list(constant.shape)} does not fit a step of input shaped "
            f"{list(step.shape)}; pass one number, or one for each neuron"
        )


def run(
    currents: Tensor, membrane: Tensor, fired: Tensor, dynamics: Dynamics, keep_trace: bool = False
) -> Window:
    """Advance through ``currents`` ``[T, ...]``. The spikes have the precision of the currents."""
    check_fit("leak", dynamics.leak, membrane)
    check_fit("threshold", dynamics.threshold, membrane)
    precise = currents.to(membrane.dtype)
    if backend := _kernel_for(precise, dynamics):
        window = operator.ttfs_lif(precise, membrane, fired, dynamics, keep_trace, backend)
    else:
        window = reference.ttfs_lif(precise, membrane, fired, dynamics, keep_trace)
    if currents.is_floating_point():
        window = window._replace(spikes=window.spikes.to(currents.dtype))
    return window


def run_windows(
    advance: Callable[[Tensor, Tensor, Tensor], Window],
    currents: Tensor,
    membrane: Tensor,
    fired: Tensor,
    taken: int,
    window: int | None,
    rest: float = 0.0,
) -> Window:
    """``advance(currents, membrane, fired)``, starting from rest whenever a window has ended."""
    parts = []
    for piece, is_new in cut_at_windows(currents, taken, window):
        if is_new:
            membrane, fired = torch.full_like(membrane, rest), torch.zeros_like(fired)
        parts.append(advance(piece, membrane, fired))
        _, membrane, fired, _ = parts[-1]
    if len(parts) == 1:
        return parts[0]
    traces = [part.trace for part in parts if part.trace is not None]
    spikes = torch.cat([part.spikes for part in parts])
    return Window(spikes, membrane, fired, torch.cat(traces) if traces else None)


def _kernel_for(currents: Tensor, dynamics: Dynamics) -> str | None:
    fits = (
        dynamics.known_surrogate is not None
        and currents.dtype == torch.float32
        and currents.numel() >= (1 if len(currents) > 1 else _NEURONS_WORTH_A_LAUNCH)
        and not any(
            isinstance(x, Tensor) and x.device != currents.device and (x.requires_grad or x.dim())
            for x in (dynamics.leak, dynamics.threshold)
        )
    )
    return fused_backend(currents, "the TTFS neuron", operator.trial) if fits else None
