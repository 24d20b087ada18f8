"""What every user of a Laplace kernel demands of its anchors, phases and temperature."""

import math
from numbers import Real

import torch
from torch import Tensor

from lapis_snn.ops.laplex.intervals import widest_float

MAX_ANCHORS = 2**31 - 1


def check_anchors(
    a: Tensor, b: Tensor, phi: Tensor | None, psi: Tensor | None, **others: Tensor
) -> None:
    """Check types, devices and shapes. ``others`` are tensors that will meet the anchors."""
    if (phi is None) != (psi is None):
        given, missing = ("phi", "psi") if psi is None else ("psi", "phi")
        raise ValueError(f"{given} was given without {missing}; pass both phases or neither")
    phases = {} if phi is None or psi is None else {"phi": phi, "psi": psi}
    for name, tensor in {"a": a, "b": b, **phases, **others}.items():
        if not isinstance(tensor, Tensor):
            raise ValueError(
                f"{name} must be a tensor, got {type(tensor).__name__}; use torch.as_tensor"
            )
        if tensor.dtype.is_complex:
            raise ValueError(f"{name} must be real, got {tensor.dtype}; split it into its parts")
        if tensor.device != a.device:
            raise ValueError(
                f"{name} is on {tensor.device} and a on {a.device}; move them to one device"
            )
    for name, anchors, phase_name, phase in (("a", a, "phi", phi), ("b", b, "psi", psi)):
        if anchors.dim() != 1 or len(anchors) > MAX_ANCHORS:
            raise ValueError(
                f"{name} must be a vector of fewer than 2^31 anchors, got {list(anchors.shape)}"
            )
        if phase is not None and phase.shape != anchors.shape:
            raise ValueError(
                f"{phase_name} must be shaped [{len(anchors)}], with one phase for each anchor "
                f"of {name}, got {list(phase.shape)}"
            )


def checked_temperature(temperature: float | Tensor, a: Tensor, b: Tensor) -> Tensor:
    """Check the values of all three, and make the temperature a tensor as precise as can be.

    Reading a value from a GPU would make the program wait for it, and cannot be captured in a
    graph. So there a bad one makes the temperature NaN, and with it every result.
    """
    if not isinstance(temperature, (float, int, Tensor, Real)):
        raise ValueError(
            f"temperature must be a number or a tensor, got {type(temperature).__name__}"
        )
    dtype = widest_float(a.device)
    if isinstance(temperature, Tensor):
        temperature = temperature.to(a.device, dtype)
    else:
        _check_temperature(float(temperature))
        temperature = torch.full((), float(temperature), dtype=dtype, device=a.device)
    if temperature.numel() != 1:
        raise ValueError(f"temperature must be a single number, got {list(temperature.shape)}")
    temperature = temperature.reshape(())
    if a.device.type != "cpu":
        return spoil_if_bad(temperature, a, b)
    zero = torch.ops.lapis_snn.laplex_check(a.detach(), b.detach(), temperature.detach())
    return temperature + zero


def spoil_if_bad(temperature: Tensor, a: Tensor, b: Tensor) -> Tensor:
    with torch.no_grad():
        sound = torch.cat([a, b, temperature.log()[None]]).isfinite().all()
    return temperature * torch.where(sound, 1.0, math.nan)


def _check_temperature(temperature: float) -> None:
    if not 0 < temperature < math.inf:
        raise ValueError(
            f"temperature must be positive and finite, got {temperature}; "
            "to learn it, store its logarithm"
        )


def check_values(a: Tensor, b: Tensor, temperature: Tensor) -> Tensor:
    _check_temperature(temperature.item())
    for name, anchors in (("a", a), ("b", b)):
        # The sum is the quick test; it can also overflow.
        if not math.isfinite(anchors.sum().item()) and (broken := ~anchors.isfinite()).any():
            index = int(broken.nonzero()[0])
            raise ValueError(
                f"anchors must be finite, got {name}[{index}] = {anchors[index].item()}; "
                "if training led here, lower the learning rate"
            )
    return torch.zeros_like(temperature)


# As an operator whose result is used, a check of values survives torch.compile without a break.
_library = torch.library.Library("lapis_snn", "FRAGMENT")
_library.define("laplex_check(Tensor a, Tensor b, Tensor t) -> Tensor")
_library.impl("laplex_check", check_values, "CompositeExplicitAutograd")
_library.impl("laplex_check", lambda a, b, temperature: torch.empty_like(temperature), "Meta")
