"""Nodes that move values about, at no cost."""

from collections.abc import Sequence
from types import ModuleType

import numpy as np
import torch
from torch import Tensor

from lapis_snn.graph.cost import Activity, Cost
from lapis_snn.graph.node import Wire
from lapis_snn.nn.tokenwise import AlongAxis, Tokenwise


class Move(Wire, saved=False):
    def cost(self, *inputs: Activity) -> Cost:
        return Cost()


class Reshape(Tokenwise, Move):
    role = "reshape"

    def on_codes(self, x: Tensor) -> Tensor:
        return x.reshape(len(x), *self.shape)


class Permute(Move):
    axes: list[int]

    def is_tokenwise(self, shape: Sequence[int]) -> bool:
        return self.axes[1] == 1

    def on_codes(self, x: Tensor) -> Tensor:
        return x.permute(self.axes)


class Concat(AlongAxis, Move):
    role = "concat"
    axis: int

    def on_codes(self, *parts: Tensor) -> Tensor:
        return torch.cat(parts, self.axis)


class Take(AlongAxis, Move):
    """The places ``indices`` along one axis: a slice, a token, a roll or a repetition."""

    role = "take"
    axis: int
    indices: Tensor

    def on_codes(self, x: Tensor) -> Tensor:
        if not x.is_cpu or self.axis != x.dim() - 1:
            return x.index_select(self.axis, self.indices)
        # Torch copies a run of neighbours many times as fast as single values.
        indices = self.indices.numpy()
        starts = np.flatnonzero(np.diff(indices, prepend=-2) != 1)
        run = int(np.gcd.reduce([x.shape[-1], len(indices), *starts, *indices[starts]]))
        runs = x.unflatten(-1, (x.shape[-1] // run, run))
        return runs.index_select(self.axis, self.indices[::run] // run).flatten(-2)


class Pad(Move):
    """Empty membranes before and after the others on one axis, such as a class token's."""

    role = "pad"
    axis: int
    before: int
    after: int

    def on_codes(self, membrane: Tensor) -> Tensor:
        untouched = [0, 0] * (membrane.dim() - 1 - self.axis)
        return torch.nn.functional.pad(membrane, [*untouched, self.before, self.after])


class PadSpikes(Move):
    """The same for spikes: the padding fires ``codes``, which stand for 0."""

    role = "pad"
    axis: int
    before: int
    after: int
    codes: Tensor

    def on_codes(self, codes: Tensor) -> Tensor:
        return self._surrounded(codes, self.codes)

    def on_spikes(self, neurons: ModuleType, times: Tensor) -> Tensor:
        return self._surrounded(times, self.coding.times(self.codes))

    def _surrounded(self, x: Tensor, fill: Tensor) -> Tensor:
        padded = fill.expand(len(x), *self.shape).clone()
        padded.narrow(self.axis, self.before, x.shape[self.axis]).copy_(x)
        return padded
