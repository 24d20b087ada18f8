"""A quantiser whose thresholds are given, as those of a network that was trained with them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lapis_snn.nn.quantizers import Quantizer


class Staircase(Quantizer):
    """Gives evenly spaced values, from thresholds that may lie anywhere. Neither is learned.

    `quantize` puts one where a model rounds, and so keeps the model's own levels and ties.

    Attributes:
        levels: ``[*channels, codes]``; the least input for each code from 1 on.
    """

    levels: Tensor

    def __init__(
        self,
        window: int,
        *,
        channels: Sequence[int] = (1,),
        signed: bool = False,
        spared_tokens: int | None = None,
    ) -> None:
        super().__init__(window, channels=channels, signed=signed, spared_tokens=spared_tokens)
        # With a step of 1, the gains hold the scales to the last bit, which ties depend on.
        del self.log_step
        self.register_buffer("log_step", torch.tensor(0.0))
        self.register_buffer("levels", torch.zeros(*channels, self.coding.top))
        self.calibrated = True

    @property
    def spacing(self) -> Tensor:
        """The mean distance between a channel's thresholds; its scale if it has only one."""
        reached = self.levels < torch.finfo(torch.float32).max
        last = self.levels.where(reached, -torch.inf).amax(-1)
        spacing = (last - self.levels[..., 0]) / (reached.sum(-1) - 1)
        return spacing.where(spacing > 0, self.grid[0])

    @property
    def is_even(self) -> bool:
        """Whether each channel's thresholds are evenly spaced."""
        gaps = self.levels.double().diff() / self.spacing[..., None]
        return bool(((gaps - 1).abs() < 1e-3).all())

    @torch.no_grad()
    def set_grid(self, scales: Tensor, zero_points: Tensor) -> None:
        """Take other values, as for a shorter window. Even thresholds follow the old slope."""
        (scale, zero_point), spacing = self.grid, self.spacing
        slope, at_zero = spacing / scale, self.levels[..., 0] + (zero_point - 0.5) * spacing
        self.gains.copy_(scales.view_as(self.gains))
        self.set_zero_points(zero_points)
        codes = torch.arange(1, self.coding.top + 1, device=scale.device)
        halfway = (codes - self.zero_points[..., None] - 0.5) * self.gains[..., None]
        self.levels = at_zero[..., None] + slope[..., None] * halfway

    def forward(self, x: Tensor) -> Tensor:
        scale, zero_point = self.grid
        return ((self.codes(x.to(scale.dtype)) - zero_point) * scale).to(x.dtype)

    def codes(self, x: Tensor) -> Tensor:
        """The codes of ``x`` as floats. Gradients follow the slope of the stairs."""
        codes = self._levels_reached(x.detach()).to(x.dtype).where(~x.isnan(), torch.nan)
        if x.requires_grad:
            slope = ((x - self.levels[..., 0]) / self.spacing + 0.5).clamp(0, self.coding.top)
            codes = codes + (slope - slope.detach()).to(x.dtype)
        return self._silenced(codes, codes.new_tensor(self.coding.silent), 1)

    def _levels_reached(self, x: Tensor) -> Tensor:
        *channels, top = self.levels.shape
        axes = [axis - len(channels) for axis, size in enumerate(channels) if size > 1]
        front, levels = list(range(len(axes))), self.levels.reshape(-1, top)
        moved = x.movedim(axes, front)
        rows = moved.reshape(len(levels), -1).to(levels.dtype).contiguous()
        reached = torch.searchsorted(levels, rows, right=True, out_int32=True)
        return reached.view(moved.shape).movedim(front, axes)
