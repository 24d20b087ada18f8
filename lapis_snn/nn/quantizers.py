"""Activations that are whole codes in disguise: ``(code - zero_point) * step``."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from lapis_snn.functional.coding import check_window
from lapis_snn.ops.quantizer.operator import round_to_grid

# After batch norm, about this many standard deviations are worth covering.
_INITIAL_RANGE = 3.0
_CALIBRATION_BINS = 4096


class Quantizer(nn.Module):
    """Round to the nearest of ``window + 1`` levels, halves upwards, with a learned step.

    This is the QNN's stand-in for a layer of one-spike neurons. With ``zero_point=0`` it is
    also the ReLU. Gradients pass straight through the rounding (Esser et al., 2020).

    Args:
        window: The largest code, and the number of time steps after conversion.
        zero_point: The code that stands for 0. Lower codes stand for negative values.
        channels: For a scale and a zero point in each channel, their shape, which broadcasts to
            a sample, such as ``(C, 1, 1)``. They are then ``step * gains`` and ``zero_points``;
            only the step is learned, so the next layer's weights keep their grid.

    >>> quantizer = Quantizer(window=3)
    >>> quantizer(torch.tensor([-1.0, 0.4, 0.5, 2.5, 9.0])).tolist()
    [0.0, 0.0, 1.0, 3.0, 3.0]
    """

    gains: Tensor
    zero_points: Tensor

    def __init__(
        self, window: int = 15, *, zero_point: int = 0, channels: Sequence[int] | None = None
    ) -> None:
        super().__init__()
        check_window(window)
        if not 0 <= zero_point <= window:
            raise ValueError(f"zero_point must be a code in 0..{window}, got {zero_point}")
        self.window = int(window)
        self.zero_point = zero_point
        self.calibrated = False
        step = _INITIAL_RANGE / max(zero_point, window - zero_point)
        self.log_step = nn.Parameter(torch.tensor(math.log(step)))
        self.channels = None if channels is None else tuple(channels)
        if self.channels:
            self.register_buffer("gains", torch.ones(self.channels))
            self.register_buffer("zero_points", torch.full(self.channels, zero_point))

    @property
    def step(self) -> Tensor:
        """The value of one code."""
        return self.log_step.to(torch.promote_types(self.log_step.dtype, torch.float32)).exp()

    @property
    def grid(self) -> tuple[Tensor, Tensor | int]:
        """The scale and zero point, each one number or one for each channel."""
        if self.channels:
            return self.step * self.gains, self.zero_points
        return self.step, self.zero_point

    def forward(self, x: Tensor) -> Tensor:
        return round_to_grid(x, *self.grid, self.window)

    def codes(self, x: Tensor) -> Tensor:
        """The codes of ``x`` as floats in ``0..window``, with gradients."""
        return round_to_grid(x, *self.grid, self.window, as_codes=True)

    @torch.no_grad()
    def set_grid(self, scales: Tensor, zero_points: Tensor) -> None:
        """Take a scale and a zero point for each of the ``channels``, or else one of each."""
        step = scales.median()
        self.log_step.copy_(step.log())
        if self.channels:
            self.gains.copy_((scales / step).view(self.channels))
        self.set_zero_points(zero_points)
        self.calibrated = True

    @torch.no_grad()
    def set_zero_points(self, zero_points: Tensor) -> None:
        """Shift the grid, and keep its scales."""
        self.zero_point = int(zero_points.median().clamp(0, self.window))
        if self.channels:
            self.zero_points.copy_(zero_points.view(self.channels))

    @torch.no_grad()
    def calibrate(
        self, values: Tensor, *, signed: bool = False, counts: Tensor | None = None
    ) -> None:
        """Choose the step, and if ``signed`` the zero point, with the least squared error.

        ``counts`` says how often each of the ``values`` occurs, if not once.
        """
        values = values.detach().flatten().float().cpu()
        if len(values) == 0 or not values.isfinite().all():
            raise ValueError("calibration needs at least one value, and no NaN or infinity")
        values = values if signed else values.clamp(min=0)
        if values.any():
            kept = values != 0
            counts = torch.ones_like(values) if counts is None else counts.flatten().cpu()
            step, self.zero_point = _least_squares_grid(values[kept], counts[kept], self.window)
            self.log_step.fill_(math.log(step))
            if self.channels:
                self.gains.fill_(1)
                self.zero_points.fill_(self.zero_point)
        self.calibrated = True

    # Plain attributes cost no device synchronisation in forward, but must still be saved.
    def get_extra_state(self) -> Tensor:
        return torch.tensor([self.zero_point, self.calibrated])

    def set_extra_state(self, state: Tensor) -> None:
        self.zero_point, self.calibrated = int(state[0]), bool(state[1])

    def extra_repr(self) -> str:
        if self.channels:
            return f"window={self.window}, channels={self.channels}"
        return f"window={self.window}, zero_point={self.zero_point}"


class InputQuantizer(Quantizer):
    """A network's first layer: it fixes the shape of a sample, and codes it.

    It covers 0..1 until it is calibrated, which the first training batch does unasked. So
    normalised images and event counts need no setting.

    Args:
        shape: The shape of one sample, without the batch.
        window: The largest code.
        channels: As in `Quantizer`.
    """

    def __init__(
        self, shape: Sequence[int], window: int = 15, *, channels: Sequence[int] | None = None
    ) -> None:
        super().__init__(window, channels=channels)
        self.shape = tuple(shape)
        # Not learned: its gradient would cost a backward pass through the first layer.
        del self.log_step
        self.register_buffer("log_step", torch.tensor(-math.log(window)))

    def forward(self, x: Tensor) -> Tensor:
        check_batch(x, self.shape)
        if self.training and not self.calibrated and x.any() and x.isfinite().all():
            self.calibrate(x, signed=True)
        return super().forward(x.to(self.log_step.dtype))

    def extra_repr(self) -> str:
        return f"shape={self.shape}, {super().extra_repr()}"


def check_batch(x: Tensor, shape: tuple[int, ...]) -> None:
    """Refuse anything but a batch of float samples of ``shape``."""
    if not isinstance(x, Tensor):
        raise ValueError(f"the input must be a tensor, got {type(x).__name__}")
    if x.shape[1:] != shape:
        raise ValueError(
            f"this network takes inputs shaped [batch, {', '.join(map(str, shape))}], got "
            f"{list(x.shape)}; resize the input, or build the network for this shape"
        )
    if not x.is_floating_point():
        raise ValueError(
            f"the input must hold floats, scaled as in training, got {x.dtype}; "
            "divide image bytes by 255"
        )


def _least_squares_grid(values: Tensor, weights: Tensor, window: int) -> tuple[float, int]:
    """Search steps and zero points on a histogram, in which each bin stands at its mean."""
    low, high = min(values.min().item(), 0.0), max(values.max().item(), 0.0)
    values, weights = values.double(), weights.double()
    bins = ((values - low) / (high - low) * _CALIBRATION_BINS).long()
    counts = bins.bincount(weights)
    means = (bins.bincount(values * weights) / counts)[counts > 0]
    counts = counts[counts > 0]

    steps = (high - low) / window * torch.logspace(0, -7, 141, base=2, dtype=torch.float64)
    if (values == values.round()).all():
        # Counts are best served by a step of exactly one, which the search could miss.
        steps = torch.cat([steps.new_ones(1), steps])
    nearest = (means / steps[:, None] + 0.5).floor()
    zero_points = range(0, window + 1, 1 + window // 32) if low < 0 else [0]
    errors = torch.stack(
        [
            (nearest.clamp(-zero, window - zero) * steps[:, None] - means).square() @ counts
            for zero in zero_points
        ]
    )
    best_zero, best_step = divmod(int(errors.argmin()), len(steps))
    return steps[best_step].item(), zero_points[best_zero]
