"""Convolutions in the form that Lava's stock ``Conv`` process takes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from lapis_snn.loihi.limits import weight_bytes

# Lava's model keeps a convolution's sizes in int8, and says nothing when they wrap.
LARGEST_SETTING = 127


class Geometry(NamedTuple):
    """Each pair is for rows, then columns."""

    stride: Sequence[int] = (1, 1)
    padding: Sequence[int] = (0, 0)
    dilation: Sequence[int] = (1, 1)
    groups: int = 1


@dataclass(frozen=True)
class Convolution:
    """Whole weights ``[out, in / groups, rows, columns]`` that slide over ``[C, H, W]``.

    One with a third axis fits no process of Lava's, and serves only to be unrolled.
    """

    weight: Tensor
    geometry: Geometry
    input_shape: tuple[int, ...]

    def __call__(self, x: Tensor) -> Tensor:
        """The sums ``[B, *shape]`` of ``x``, in its type."""
        return torch.conv2d(
            x.reshape(-1, *self.input_shape), self.weight.to(x), None, *self.geometry
        )

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the output."""
        axes = zip(self.input_shape[1:], self.weight.shape[2:], *self.geometry[:3], strict=True)
        sides = [(n + 2 * pad - gap * (k - 1) - 1) // hop + 1 for n, k, hop, pad, gap in axes]
        return (len(self.weight), *sides)

    @property
    def fan_ins(self) -> Tensor:
        """Each neuron's synapses, without zeros and without those on the padding."""
        taps = self.weight.count_nonzero(1)[:, None].float()
        inside = torch.ones(1, 1, *self.input_shape[1:])
        return torch.conv2d(inside, taps, None, *self.geometry[:3]).round().long()

    @property
    def bytes(self) -> int:
        return weight_bytes(self.weight.numel(), int(self.weight.count_nonzero()))

    @property
    def fits_lava(self) -> bool:
        sizes = (self.weight.shape[2:], *self.geometry[:3])
        return len(self.input_shape) == 3 and max(map(max, sizes)) <= LARGEST_SETTING

    def padded_further(self, extra: Sequence[int]) -> "Convolution":
        """With ``extra`` more zeros after each axis or, where it is negative, before it.

        Lava pads both sides alike, so the kernel gains as many taps of zero on the other side.
        """
        if not any(extra):
            return self
        stride, padding, gaps, groups = self.geometry
        spans = [(k - 1) * gap + 1 for k, gap in zip(self.weight.shape[2:], gaps, strict=True)]
        weight = self.weight.new_zeros(*self.weight.shape[:2], *spans)
        weight[tuple(slice(None, None, gap) for gap in (1, 1, *gaps))] = self.weight
        taps = [max(side, 0) for more in extra[::-1] for side in (more, -more)]
        padding = [pad + abs(more) for pad, more in zip(padding, extra, strict=True)]
        geometry = Geometry(stride, padding, (1,) * len(gaps), groups)
        return replace(self, weight=torch.nn.functional.pad(weight, taps), geometry=geometry)

    def regrouped(self) -> "Convolution":
        """The same sums from few enough groups for Lava, with zeros between those that join."""
        groups = self.geometry.groups
        return self._in_groups(max(x for x in range(1, LARGEST_SETTING + 1) if groups % x == 0))

    def _in_groups(self, fewer: int) -> "Convolution":
        joined = self.geometry.groups // fewer
        blocks = self.weight.unflatten(0, (fewer, joined, -1))[:, :, :, None]
        own = torch.eye(joined, dtype=blocks.dtype).view(joined, 1, joined, 1, 1, 1)
        weight = (blocks * own).flatten(3, 4).flatten(0, 2)
        return replace(self, weight=weight, geometry=self.geometry._replace(groups=fewer))

    def ungrouped(self) -> "Convolution":
        """The same sums from one group."""
        return self._in_groups(1)

    def after(self, tiles: "Convolution") -> "Convolution":
        """The one convolution that does both; the windows of ``tiles`` just cover its input."""
        stride, padding, dilation, _ = self.geometry
        sides, own = tiles.geometry.stride, self.ungrouped().weight.double()
        if max(sides) == 1:
            weight = torch.einsum("oihw,ic->ochw", own, tiles.weight[:, :, 0, 0].double())
            geometry = Geometry(stride, padding, dilation)
        else:
            stride, padding, gaps = (
                [x * side for x, side in zip(pair, sides, strict=True)]
                for pair in (stride, padding, dilation)
            )
            weight = torch.conv_transpose2d(own, tiles.weight.double(), stride=gaps)
            geometry = Geometry(stride, padding)
        return Convolution(weight.round().long(), geometry, tiles.input_shape)
