"""Pooling without arithmetic on codes: the earliest spike, or spikes that share a synapse."""

import functools
from collections.abc import Callable
from types import ModuleType

import torch
from torch import Tensor

from lapis_snn.graph.cost import Activity, Cost, Work, signed_bits
from lapis_snn.graph.node import Node
from lapis_snn.graph.sliding import pad, seen_by_windows, windows


class MaxPool(Node):
    """The largest code of each window, which is its earliest spike.

    An OFF spike passes only once all of the window's OFF lines have fired.
    """

    size: list[int]
    stride: list[int]
    padding: list[list[int]]
    dilation: list[int]

    def on_codes(self, codes: Tensor) -> Tensor:
        return self._pool(codes, torch.maximum, 0)

    def on_spikes(self, neurons: ModuleType, times: Tensor) -> Tensor:
        return self._pool(times, torch.minimum, self.coding.top)

    def cost(self, *inputs: Activity) -> Cost:
        geometry = self.size, self.stride, self.padding, self.dilation
        # Each arriving spike is tested against one bit: has an earlier one come?
        return Cost([Work("comparison", seen_by_windows(inputs[0].spikes, *geometry), 1)])

    def _pool(self, x: Tensor, choose: Callable[[Tensor, Tensor], Tensor], least: int) -> Tensor:
        padded = pad(x, self.padding, x.new_tensor(least))
        fields = windows(padded, self.size, self.stride, self.dilation)
        taps = [fields]
        for _ in self.size:
            taps = [tap for field in taps for tap in field.unbind(-1)]
        return functools.reduce(choose, taps)


class SumPool(Node):
    """Sums along one axis. What divides them into means is folded into the next layer.

    Attributes:
        axis: Counting the batch as 0.
        members: ``[outputs, inputs]``; ones, unless the windows differ in size or it interpolates.
        of_spikes: Whether the input is ``spikes``, and not ``counts`` or a membrane.
    """

    axis: int
    members: Tensor
    of_spikes: bool

    @property
    def role(self) -> str:  # type: ignore[override]
        is_one_sum = len(self.members) == 1 and (self.members == 1).all()
        return "mean" if self.axis == 1 and is_one_sum else ""

    def on_codes(self, x: Tensor) -> Tensor:
        sums = x.movedim(self.axis, -1).double() @ self.members.T.double()
        return sums.long().movedim(-1, self.axis)

    def on_spikes(self, neurons: ModuleType, x: Tensor) -> Tensor:
        if not self.of_spikes:
            return self.on_codes(x)
        # Each spike is counted in its own step, for every pool that it belongs to.
        pools, sources = self.members.nonzero().T
        slots = x.movedim(self.axis, -1)[..., sources] + pools * (self.window + 1)
        counts = slots.new_zeros(*slots.shape[:-1], len(self.members), self.window + 1)
        counts.flatten(-2).scatter_add_(-1, slots, self.members[pools, sources].expand_as(slots))
        return counts[..., :-1].movedim((-1, -2), (1, self.axis + 1)).flatten(0, 1)

    def cost(self, *inputs: Activity) -> Cost:
        if self.kind == "counts":
            # Pooled spikes are paid for at the synapses that they share.
            return Cost()
        lanes, bits = self.neurons // len(self.members), signed_bits(self.bound)
        return Cost(
            [
                Work("membrane", lanes * int(self.members.count_nonzero()), bits),
                Work(
                    "multiplication", lanes * int((self.members.abs() > 1).sum()), bits, "multiply"
                ),
            ]
        )
