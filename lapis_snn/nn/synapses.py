"""Linear maps whose weights are rounded to 2 to 8 bits in every forward pass."""

from numbers import Integral
from typing import Any

import torch
from torch import Tensor, nn

from lapis_snn.ops.backends import is_plain_call
from lapis_snn.ops.quantizer.operator import GRIDS

# In smaller layers, finding the codes again costs more than multiplying them saves.
_FEATURES_WORTH_BYTES, _PRODUCTS_WORTH_BYTES = 128, 2**25
# The best spacing, in standard deviations, of 3, 7 and 15 even levels for a normal
# distribution. With more levels, clipping the largest weights gains little.
_BEST_SPACING = {2: 1.224, 3: 0.651, 4: 0.353}


def check_weight_bits(bits: int) -> None:
    if not isinstance(bits, Integral) or not 2 <= bits <= 8:
        raise ValueError(f"weight_bits must be a whole number in 2..8, got {bits!r}")


def largest_weight(bits: int) -> int:
    """Integer weights are symmetric: they lie in ``-largest..largest``."""
    return 2 ** (bits - 1) - 1


def weight_spacing(rows: Tensor, bits: int) -> Tensor:
    """The spacing ``[outputs, 1]`` of each row's own grid."""
    spacing = rows.abs().amax(1, keepdim=True) / largest_weight(bits)
    if bits in _BEST_SPACING:
        spread = rows.square().sum(1, keepdim=True) / rows.count_nonzero(1)[:, None].clamp(min=1)
        spacing = spacing.minimum(_BEST_SPACING[bits] * spread.sqrt())
    return spacing.masked_fill(spacing == 0, 1)


def clips_weights(bits: int) -> bool:
    """Whether the grid ends short of a row's largest weight."""
    return bits in _BEST_SPACING


@torch.no_grad()
def weight_levels(weight: Tensor, bits: int, gains: Tensor | None) -> tuple[Tensor, Tensor]:
    """Each output channel's weights as a row of whole numbers, and that row's spacing.

    What is rounded is the worth of one input code: the weight times the input's ``gains``.
    """
    worth = weight.to(torch.promote_types(weight.dtype, torch.float32))
    rows = (worth if gains is None else worth * gains).flatten(1)
    largest, spacing = largest_weight(bits), weight_spacing(rows, bits)
    return (rows / spacing).round_().clamp_(-largest, largest), spacing


def round_weights(weight: Tensor, bits: int, gains: Tensor | None = None) -> Tensor:
    """Round each output channel to its own grid; gradients pass straight through."""
    levels, spacing = weight_levels(weight, bits, gains)
    rounded = levels.mul_(spacing).view(weight.shape)
    if gains is not None:
        rounded.div_(gains.detach())
    if not (weight.requires_grad and torch.is_grad_enabled()):
        return rounded.to(weight.dtype)
    return (weight - weight.detach()) + rounded.to(weight.dtype)


def under_each_weight(per_input: Tensor, layer: Any) -> Tensor:
    """One value for each input channel, arranged to broadcast against the layer's weight."""
    if layer.weight.dim() == 2:
        return per_input
    by_group = per_input.reshape(layer.groups, -1, *[1] * (layer.weight.dim() - 2))
    return by_group.repeat_interleave(len(layer.weight) // layer.groups, 0)


class RoundedSynapses(nn.Module):
    """What the quantised layers add to torch's.

    Args:
        weight_bits: 2 to 8.
        scaled_input: Whether the layer holds ``input_gains``, the scale of each input channel's
            codes relative to the others'. `quantize` sets them.
    """

    weight: Tensor
    input_gains: Tensor

    def __init__(
        self, *args: Any, weight_bits: int = 8, scaled_input: bool = False, **kwargs: Any
    ) -> None:
        check_weight_bits(weight_bits)
        super().__init__(*args, **kwargs)
        self.weight_bits, self.scaled_input = int(weight_bits), scaled_input
        if scaled_input:
            inputs = self.weight.shape[1] * getattr(self, "groups", 1)
            self.register_buffer("input_gains", self.weight.new_ones(inputs))

    def rounded_weight(self) -> Tensor:
        """The weight as the forward pass uses it."""
        gains = under_each_weight(self.input_gains, self) if self.scaled_input else None
        return round_weights(self.weight, self.weight_bits, gains)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, weight_bits={self.weight_bits}"


class QuantizedLinear(RoundedSynapses, nn.Linear):
    """``torch.nn.Linear``, with its arguments and ``weight_bits``."""

    def forward(self, x: Tensor) -> Tensor:
        if is_plain_call(x) and (y := self._on_bytes(x)) is not None:
            return y
        return nn.functional.linear(x, self.rounded_weight(), self.bias)

    def _on_bytes(self, x: Tensor) -> Tensor | None:
        """The same by a CPU kernel, if ``x`` comes straight from a quantiser."""
        tensors = [x, self.weight] + ([] if self.bias is None else [self.bias])
        if (
            min(self.weight.shape) < _FEATURES_WORTH_BYTES
            or not all(map(_is_plain_float32, tensors))
            or x.shape[-1:] != self.weight.shape[1:]
            or x.numel() * len(self.weight) < _PRODUCTS_WORTH_BYTES
            or (grid := GRIDS.get(x.untyped_storage())) is None
        ):
            return None
        from lapis_snn.ops.quantizer import cpu_linear

        gains = self.input_gains if self.scaled_input else None
        if (coded := cpu_linear.recover_codes(x, grid, gains)) is None:
            return None
        levels, spacing = weight_levels(self.weight, self.weight_bits, gains)
        # No integer stands for a NaN, which must reach the loss.
        if not spacing.isfinite().all():
            return None
        return cpu_linear.linear(x, self.weight, self.bias, coded, levels, spacing)


def _is_plain_float32(x: Tensor) -> bool:
    is_dense = type(x) in (Tensor, nn.Parameter) and x.layout == torch.strided
    return is_dense and not x.is_nested and x.is_cpu and x.dtype == torch.float32


class QuantizedConv1d(RoundedSynapses, nn.Conv1d):
    """``torch.nn.Conv1d``, with its arguments and ``weight_bits``."""

    def forward(self, x: Tensor) -> Tensor:
        return self._conv_forward(x, self.rounded_weight(), self.bias)


class QuantizedConv2d(RoundedSynapses, nn.Conv2d):
    """``torch.nn.Conv2d``, with its arguments and ``weight_bits``."""

    def forward(self, x: Tensor) -> Tensor:
        return self._conv_forward(x, self.rounded_weight(), self.bias)


class QuantizedConv3d(RoundedSynapses, nn.Conv3d):
    """``torch.nn.Conv3d``, with its arguments and ``weight_bits``."""

    def forward(self, x: Tensor) -> Tensor:
        return self._conv_forward(x, self.rounded_weight(), self.bias)
