"""Tensor operations as layers, so that a traced network is a plain list that can be saved.

Axes count the batch as 0; shapes leave it out.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from lapis_snn.nn.tokenwise import AlongAxis, ByValue, Tokenwise


class Add(ByValue, nn.Module):
    role = "sum"

    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        return first + second


class Multiply(ByValue, nn.Module):
    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        return first * second


class Offset(ByValue, nn.Module):
    """Add a learned tensor, such as a position embedding."""

    def __init__(self, shape: Sequence[int]) -> None:
        super().__init__()
        self.shape = tuple(shape)
        self.offset = nn.Parameter(torch.zeros(self.shape))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.offset


class Scale(ByValue, nn.Module):
    """Multiply by a learned tensor."""

    def __init__(self, shape: Sequence[int]) -> None:
        super().__init__()
        self.shape = tuple(shape)
        self.factor = nn.Parameter(torch.ones(self.shape))

    def forward(self, x: Tensor) -> Tensor:
        return x * self.factor


class Concat(AlongAxis, nn.Module):
    role = "concat"

    def __init__(self, axis: int) -> None:
        super().__init__()
        self.axis = axis

    def forward(self, *parts: Tensor) -> Tensor:
        return torch.cat(parts, self.axis)


class Reshape(Tokenwise, nn.Module):
    role = "reshape"

    def __init__(self, shape: Sequence[int]) -> None:
        super().__init__()
        self.shape = tuple(shape)

    def forward(self, x: Tensor) -> Tensor:
        return x.reshape(len(x), *self.shape)


class Permute(nn.Module):
    def __init__(self, axes: Sequence[int]) -> None:
        super().__init__()
        self.axes = tuple(axes)

    def forward(self, x: Tensor) -> Tensor:
        return x.permute(self.axes)

    def is_tokenwise(self, shape: Sequence[int]) -> bool:
        return self.axes[1] == 1


class Mean(nn.Module):
    def __init__(self, axes: Sequence[int], keepdim: bool = False) -> None:
        super().__init__()
        self.axes, self.keepdim = tuple(axes), keepdim
        self.role = "mean" if type(self) is Mean and self.axes in ((1,), (-2,)) else ""

    def forward(self, x: Tensor) -> Tensor:
        return x.mean(self.axes, self.keepdim)


class Total(Mean):
    def forward(self, x: Tensor) -> Tensor:
        return x.sum(self.axes, self.keepdim)


class Take(AlongAxis, nn.Module):
    """Pick ``count`` places along one axis, which the buffer ``indices`` names."""

    role = "take"
    indices: Tensor

    def __init__(self, axis: int, count: int) -> None:
        super().__init__()
        self.axis, self.count = axis, count
        self.register_buffer("indices", torch.arange(count))

    def forward(self, x: Tensor) -> Tensor:
        return x.index_select(self.axis, self.indices)


class Slice(AlongAxis, nn.Module):
    """``start:stop:step`` along one axis, of any length."""

    role = "take"

    def __init__(
        self, axis: int, start: int | None, stop: int | None, step: int | None = None
    ) -> None:
        super().__init__()
        self.axis, self.start, self.stop, self.step = axis, start, stop, step

    def forward(self, x: Tensor) -> Tensor:
        return x[(*[slice(None)] * self.axis, slice(self.start, self.stop, self.step))]


class Extend(nn.Module):
    """Pad one axis with copies of its values, in a ``mode`` of ``torch.nn.functional.pad``."""

    def __init__(self, axis: int, before: int, after: int, mode: str) -> None:
        super().__init__()
        self.axis, self.before, self.after, self.mode = axis, before, after, mode

    def forward(self, x: Tensor) -> Tensor:
        places = torch.arange(x.shape[self.axis], dtype=torch.float32, device=x.device)[None]
        places = nn.functional.pad(places, [self.before, self.after], self.mode)
        return x.index_select(self.axis, places[0].long())


class Resample(nn.Module):
    """``torch.nn.functional.interpolate``, to a ``size`` or by ``factors``."""

    def __init__(
        self,
        mode: str,
        align_corners: bool | None,
        antialias: bool,
        size: Sequence[int] | None = None,
        factors: Sequence[float] | None = None,
    ) -> None:
        super().__init__()
        self.mode, self.align_corners, self.antialias = mode, align_corners, antialias
        self.size, self.factors = size and tuple(size), factors and tuple(map(float, factors))

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.interpolate(
            x, self.size, self.factors, self.mode, self.align_corners, antialias=self.antialias
        )


class Pad(nn.Module):
    """Put zeros before and after the values on one axis."""

    role = "pad"

    def __init__(self, axis: int, before: int, after: int) -> None:
        super().__init__()
        self.axis, self.before, self.after = axis, before, after

    def forward(self, x: Tensor) -> Tensor:
        untouched = [0, 0] * (x.dim() - 1 - self.axis)
        return nn.functional.pad(x, [*untouched, self.before, self.after])
