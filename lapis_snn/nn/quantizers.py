"""Activations that are whole codes in disguise: ``(code - zero_point) * step``."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lapis_snn.functional.coding import MAX_SIGNED_WINDOW, Coding, check_window
from lapis_snn.nn.tokenwise import ByValue
from lapis_snn.ops.quantizer.operator import round_to_grid

# After batch norm, about this many standard deviations are worth covering.
_INITIAL_RANGE = 3.0
# The bins of a histogram, and the steps tried in each octave: once, and in every training batch.
_FINE_SEARCH, _QUICK_SEARCH = (4096, 20), (256, 8)
_OCTAVES = 7
_VALUES_OF_A_BATCH = 2**16
# Its multiples visit every place of a batch in turn, whatever the batch's shape.
_LARGE_PRIME = 2654435761
_LEAST_MOMENTUM = 0.02


class Quantizer(ByValue, nn.Module):
    """Round to the nearest of evenly spaced levels, halves upwards, with a learned scale.

    This is the QNN's stand-in for a layer of one-spike neurons. With ``zero_point=0`` it is
    also the ReLU. Gradients pass straight through the rounding (Esser et al., 2020).

    Args:
        window: The number of time steps after conversion. The codes are ``0..window``.
        zero_point: The code that stands for 0. Lower codes stand for negative values.
        channels: For a scale and a zero point in each channel, their shape, which broadcasts to
            a sample, such as ``(C, 1, 1)``. They are then ``step * gains`` and ``zero_points``;
            only the step is learned, so the next layer's weights keep their grid.
        signed: Give each value an ON and an OFF line. The codes are then ``0..2 * window``, and
            the one in the middle is silent.
        spared_tokens: With any number, the layer has a dead zone; see `set_dead_zone`.

    >>> quantizer = Quantizer(window=3)
    >>> quantizer(torch.tensor([-1.0, 0.4, 0.5, 2.5, 9.0])).tolist()
    [0.0, 0.0, 1.0, 3.0, 3.0]
    """

    gains: Tensor
    zero_points: Tensor
    dead_zone: Tensor

    def __init__(
        self,
        window: int = 15,
        *,
        zero_point: int = 0,
        channels: Sequence[int] | None = None,
        signed: bool = False,
        spared_tokens: int | None = None,
    ) -> None:
        super().__init__()
        check_window(window)
        if signed and window > MAX_SIGNED_WINDOW:
            raise ValueError(
                f"signed codes take a window of at most {MAX_SIGNED_WINDOW}, got {window}"
            )
        self.window, self.signed = int(window), bool(signed)
        if not 0 <= zero_point <= (top := self.coding.top):
            raise ValueError(f"zero_point must be a code in 0..{top}, got {zero_point}")
        self.zero_point = zero_point
        self.calibrated = False
        step = _INITIAL_RANGE / max(zero_point, top - zero_point)
        self.log_step = nn.Parameter(torch.tensor(math.log(step)))
        self.channels = None if channels is None else tuple(channels)
        if self.channels:
            self.register_buffer("gains", torch.ones(self.channels))
            self.register_buffer("zero_points", torch.full(self.channels, zero_point))
        self.spared_tokens: int | None = None
        if spared_tokens is not None:
            self.set_dead_zone(torch.zeros(self.channels or ()), spared_tokens)

    @property
    def coding(self) -> Coding:
        """Its ``window`` and ``signed``."""
        return Coding(self.window, self.signed)

    @property
    def _top(self) -> int:
        """``coding.top``, which torch 2.3 cannot compile."""
        return self.window * (1 + self.signed)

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

    @property
    def centre(self) -> Tensor:
        """The value that silence stands for."""
        scale, zero_point = self.grid
        return (self._top - self.window - zero_point) * scale

    def forward(self, x: Tensor) -> Tensor:
        values = round_to_grid(x, *self.grid, self._top)
        return self._silenced(values, self.centre, self.grid[0])

    def codes(self, x: Tensor) -> Tensor:
        """The codes of ``x`` as floats in ``0..coding.top``, with gradients."""
        codes = round_to_grid(x, *self.grid, self._top, as_codes=True)
        return self._silenced(codes, codes.new_tensor(self._top - self.window), 1)

    def _silenced(self, values: Tensor, centre: Tensor, scale: Tensor | int) -> Tensor:
        """In place and unseen by autograd, so that gradients pass straight through here too."""
        if self.spared_tokens is not None:
            with torch.no_grad():
                part = values.detach()[:, self.spared_tokens :]
                near = (part - centre).abs_() < (self.dead_zone + 0.5) * scale
                part.copy_(centre.to(part).where(near, part))
        return values

    def set_dead_zone(self, sizes: Tensor, spared_tokens: int = 0) -> None:
        """Silence each channel's codes within ``sizes`` of the silent one.

        The first ``spared_tokens`` tokens of a sample, such as a class token, keep all codes.
        """
        self.spared_tokens = spared_tokens
        sizes = sizes.to(self.log_step.device, torch.int64).reshape(self.channels or ())
        self.register_buffer("dead_zone", sizes.clone())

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
        self.zero_point = int(zero_points.median().clamp(0, self.coding.top))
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
            step, zero_point = _least_squares_grid(
                values[kept].double(), counts[kept].double(), self.coding.top, *_FINE_SEARCH
            )
            self.zero_point = int(zero_point)
            self.log_step.fill_(math.log(step))
            if self.channels:
                self.gains.fill_(1)
                self.zero_points.fill_(self.zero_point)
        self.calibrated = True

    # Plain attributes cost no device synchronisation in forward, but must still be saved.
    def get_extra_state(self) -> Tensor:
        spared = [] if self.spared_tokens is None else [self.spared_tokens]
        return torch.tensor([self.zero_point, self.calibrated, *spared])

    def set_extra_state(self, state: Tensor) -> None:
        self.zero_point, self.calibrated = int(state[0]), bool(state[1])

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        # Training adds dead zones, for which a newly built model has no place yet.
        if len(extra := state.get(f"{prefix}_extra_state", ())) > 2:
            self.set_dead_zone(torch.zeros(self.channels or ()), int(extra[2]))
        super()._load_from_state_dict(state, prefix, *others)

    def extra_repr(self) -> str:
        coding = f"window={self.window}{', signed=True' * self.signed}"
        if self.channels:
            return f"{coding}, channels={self.channels}"
        return f"{coding}, zero_point={self.zero_point}"


class InputQuantizer(Quantizer):
    """A network's first layer: it fixes the shape of a sample, and codes it.

    It covers 0..1 at first, and in training its range follows the batches, as a batch norm's
    statistics do. So normalised images and event counts need no setting. `calibrate` fixes it.

    Args:
        shape: The shape of one sample, without the batch.
        window, channels, signed, spared_tokens: As in `Quantizer`.
    """

    running_zero_point: Tensor
    num_batches_tracked: Tensor

    def __init__(
        self,
        shape: Sequence[int],
        window: int = 15,
        *,
        channels: Sequence[int] | None = None,
        signed: bool = False,
        spared_tokens: int | None = None,
    ) -> None:
        super().__init__(window, channels=channels, signed=signed, spared_tokens=spared_tokens)
        self.shape = tuple(shape)
        # Not learned: its gradient would cost a backward pass through the first layer.
        del self.log_step
        self.register_buffer("log_step", torch.tensor(-math.log(window)))
        # A float in a buffer, which is all that a moving average of the model can take over.
        self.register_buffer("running_zero_point", torch.tensor(0.0))
        self.register_buffer("num_batches_tracked", torch.tensor(0))

    @property
    def zero_point(self) -> int:
        """The code that stands for 0."""
        return int(self.running_zero_point.round())

    @zero_point.setter
    def zero_point(self, code: int) -> None:
        if "running_zero_point" in self._buffers:
            self.running_zero_point.fill_(code)

    @property
    def grid(self) -> tuple[Tensor, Tensor | int]:
        """The scale and zero point, each one number or one for each channel."""
        if self.channels and self.calibrated:
            return self.step * self.gains, self.zero_points
        return self.step, self.running_zero_point.round().long()

    def forward(self, x: Tensor) -> Tensor:
        check_batch(x, self.shape)
        if self.training and not self.calibrated and len(x):
            self._follow(x.detach())
        return super().forward(x.to(self.log_step.dtype))

    def _follow(self, x: Tensor) -> None:
        """Move towards this batch's best grid, without a branch on its values.

        Batch ``n`` has the momentum ``4 / (n + 3)``, so early batches such as a shape check fade
        as ``n ** -4``, and the grid then settles. A batch of zeros, or with a NaN, does not count.
        """
        if x.numel() > _VALUES_OF_A_BATCH:
            x = x.take(torch.arange(_VALUES_OF_A_BATCH, device=x.device) * _LARGE_PRIME % x.numel())
        x = x.flatten().float()
        usable = x.isfinite().all() & (x != 0).any()
        x = x.where(usable, 1.0)
        step, zero_point = _least_squares_grid(x, (x != 0).float(), self._top, *_QUICK_SEARCH)
        self.num_batches_tracked.add_(usable.long())
        momentum = usable * (4 / (self.num_batches_tracked + 3)).clamp(min=_LEAST_MOMENTUM)
        for running, found in ((self.log_step, step.log()), (self.running_zero_point, zero_point)):
            running.copy_(running.float().lerp(found.float(), momentum))

    def set_extra_state(self, state: Tensor) -> None:
        self.calibrated = bool(state[1])

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        # Files of formats 1 and 2 hold the zero point in the extra state alone.
        if (extra := state.get(f"{prefix}_extra_state")) is not None:
            state.setdefault(f"{prefix}running_zero_point", extra[0].float())
            state.setdefault(f"{prefix}num_batches_tracked", torch.tensor(0))
        super()._load_from_state_dict(state, prefix, *others)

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


def _least_squares_grid(
    values: Tensor, weights: Tensor, window: int, bins: int, per_octave: int
) -> tuple[Tensor, Tensor]:
    """Search steps and zero points on a histogram, in which each bin stands at its mean."""
    low, high = values.min().clamp(max=0), values.max().clamp(min=0)
    places = ((values - low) / (high - low) * bins).long().clamp(0, bins)
    empty = values.new_zeros(bins + 1)
    counts = empty.index_add(0, places, weights)
    means = empty.index_add(0, places, values * weights) / counts.where(counts > 0, 1.0)

    octaves = torch.arange(_OCTAVES * per_octave + 1, device=values.device).to(values) / per_octave
    steps = (high - low) / window * 2**-octaves
    # Counts are best served by a step of exactly one, which the search could miss.
    steps = torch.cat([steps[:1].where((values != values.round()).any(), 1.0), steps])
    nearest = (means / steps[:, None] + 0.5).floor()
    zero_points = torch.arange(0, window + 1, 1 + window // 32, device=values.device)
    lowest = -zero_points[:, None, None].to(values)
    levels = nearest.clamp(lowest, lowest + window)
    errors = levels.mul_(steps[:, None]).sub_(means).square_().mul_(counts).sum(-1)
    best = errors.argmin()[None]
    return steps[best % len(steps)][0], zero_points[best // len(steps)][0]
