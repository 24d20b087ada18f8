"""Which synapses a spike reaches in a linear map or a convolution, and in several in a row."""

import math
from typing import NamedTuple

import torch
from torch import Tensor


class Synapses(NamedTuple):
    """A convolution's wiring. A linear map is one whose kernel has no axes.

    Attributes:
        present: ``[outputs, inputs / groups, *kernel]``, with 1 where the weight is not 0.
    """

    present: Tensor
    stride: tuple[int, ...] = ()
    padding: tuple[int, ...] = ()
    dilation: tuple[int, ...] = ()
    groups: int = 1

    @property
    def kernel(self) -> tuple[int, ...]:
        return tuple(self.present.shape[2:])

    @property
    def is_pointwise(self) -> bool:
        return math.prod(self.kernel + self.stride) == 1 and not any(self.padding)

    def deliveries(self, spikes: Tensor) -> float:
        """The additions that ``spikes`` cause, which are ``[1, inputs, *places]``."""
        fan_out = self.present.unflatten(0, (self.groups, -1)).sum(1).flatten(0, 1).double()
        if not self.kernel:
            return (spikes[0] @ fan_out).item()
        geometry = self.stride, self.padding, self.dilation, False, [0] * len(self.kernel), 1
        return torch.convolution(spikes, fan_out[None], None, *geometry).sum().item()

    def followed_by(self, second: "Synapses") -> "Synapses":
        """The one layer that does the work of both. Their kernels have as many axes."""
        groups = second.present.flatten(1).chunk(second.groups)
        reads = torch.block_diag(*groups).unflatten(1, (-1, *second.kernel))
        if not self.kernel:
            return Synapses((reads @ self.present).sign())
        # The kernel of two convolutions in a row is the transposed convolution of their kernels.
        none = [0] * len(self.kernel)
        hops = [a * b for a, b in zip(self.stride, second.dilation, strict=True)]
        geometry = hops, none, self.dilation, True, none, self.groups
        axes = list(zip(self.stride, self.padding, second.stride, second.padding, strict=True))
        return Synapses(
            torch.convolution(reads, self.present, None, *geometry).sign(),
            tuple(stride * later for stride, _, later, _ in axes),
            tuple(padding + stride * later for stride, padding, _, later in axes),
            (1,) * len(axes),
        )

    def over(self, axes: int) -> "Synapses":
        """A pointwise layer, as a convolution over this many axes."""
        present = self.present.reshape(*self.present.shape[:2], *[1] * axes)
        if not axes:
            return Synapses(torch.block_diag(*present.chunk(self.groups)))
        return Synapses(present, (1,) * axes, (0,) * axes, (1,) * axes, self.groups)


class Drive(NamedTuple):
    """Spikes, summed over steps and samples to ``[1, inputs, *places]``, and what they meet.

    Attributes:
        places: Of the output.
    """

    spikes: Tensor
    synapses: Synapses
    places: tuple[int, ...]

    def followed_by(self, second: Synapses, read: tuple[int, ...]) -> "Drive | None":
        """The same spikes at both layers folded into one, if there is such a layer.

        ``read`` are the places of the second layer's input, which may have been padded.
        """
        spikes, first, places = self
        if second.is_pointwise:
            return Drive(spikes, first.followed_by(second.over(len(first.kernel))), places)
        if len(read) != len(places) and first.is_pointwise:
            # Where the spikes lie matters only at the border, and has been summed away.
            evenly = spikes.reshape(*spikes.shape[:2], -1).sum(2) / math.prod(read)
            spikes = evenly.view(*evenly.shape, *[1] * len(read)).expand(-1, -1, *read)
            first, places = first.over(len(read)), read
        added = [now - before for now, before in zip(read, places, strict=False)]
        if len(read) != len(places) or min(added) < 0:
            return None
        padding = tuple(own + more // 2 for own, more in zip(second.padding, added, strict=True))
        return Drive(spikes, first.followed_by(second._replace(padding=padding)), places)
