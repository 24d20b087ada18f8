"""What a node's output is made of, while it has no process of its own yet."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_matrix
from torch import Tensor

from lapis_snn.converters.export.lava.circuit import Outlet
from lapis_snn.converters.export.matrices import diagonal, heaviest_rows, identity
from lapis_snn.loihi.convolution import Convolution


@dataclass(frozen=True)
class Tap:
    """``matrix`` times an outlet's messages.

    Attributes:
        start: The step in which the first sample's window begins, or its membranes are sent.
        reach: For each of the outlet's neurons, the largest membrane or code.
    """

    outlet: Outlet
    start: int
    reach: np.ndarray
    matrix: csr_matrix

    def through(self, matrix: csr_matrix) -> "Tap":
        return replace(self, matrix=matrix @ self.matrix)


class Kernel(NamedTuple):
    """Shared weights, and whether their input and output are flattened with channels first."""

    convolution: Convolution
    channels_first: bool

    def __call__(self, x: Tensor) -> Tensor:
        """The sums ``[B, outputs]`` of ``[B, inputs]``."""
        channels, *sides = self.convolution.input_shape
        if self.channels_first:
            return self.convolution(x).flatten(1)
        sums = self.convolution(x.view(-1, *sides, channels).movedim(-1, 1))
        return sums.movedim(1, -1).flatten(1)

    def parameters(self) -> dict[str, Any]:
        """For Lava's ``Conv``, which flips its weights, and has its channels last."""
        convolution = self.convolution.regrouped()
        channels, *sides = convolution.input_shape
        stride, padding, dilation, groups = convolution.geometry
        return {
            "weight": convolution.weight.flip(2, 3).movedim(1, -1).numpy(),
            "input_shape": np.array([*sides, channels]),
            "stride": np.array(stride),
            "padding": np.array(padding),
            "dilation": np.array(dilation),
            "groups": groups,
            "channels_first": self.channels_first,
        }

    def by_neuron(self, by_channel: np.ndarray) -> np.ndarray:
        places = math.prod(self.convolution.shape[1:])
        return (np.repeat if self.channels_first else np.tile)(by_channel, places)


@dataclass(frozen=True)
class Charge:
    """``gain`` times what a window of spikes charges through 8-bit synapses.

    Their weights are ``kernel`` if they are shared, and else ``tap.matrix``.
    """

    name: str
    tap: Tap
    window: int
    gain: np.ndarray
    graded: bool
    kernel: Kernel | None = None

    @property
    def end(self) -> int:
        """The step in which the first sample's last spikes arrive; synapses answer one late."""
        return self.tap.start + self.window

    @property
    def heaviest(self) -> np.ndarray:
        """The largest size of each neuron's sum, for inputs from 0 to 1."""
        if self.kernel is None:
            return heaviest_rows(self.tap.matrix)
        rows = self.kernel.convolution.weight.flatten(1).long()
        return self.kernel.by_neuron((rows.abs().sum(1) + rows.sum(1).abs()).numpy() / 2)


@dataclass(frozen=True)
class Flow:
    """A sum of taps, charges and a bias. Spikes and affinities have taps only."""

    taps: list[Tap]
    charges: list[Charge]
    bias: np.ndarray

    @staticmethod
    def of(outlet: Outlet, start: int, reach: np.ndarray) -> "Flow":
        tap = Tap(outlet, start, reach, identity(len(reach)))
        return Flow([tap], [], np.zeros(len(reach), np.int64))

    @property
    def start(self) -> int:
        """Of the latest tap."""
        return max(tap.start for tap in self.taps)

    def moved(self, matrix: csr_matrix) -> "Flow":
        """With charges, ``matrix`` may only reorder, and none of them may have a kernel."""
        charges = [
            replace(x, tap=x.tap.through(matrix), gain=matrix @ x.gain) for x in self.charges
        ]
        return Flow([tap.through(matrix) for tap in self.taps], charges, matrix @ self.bias)

    def scaled(self, gain: np.ndarray) -> "Flow":
        charges = [replace(x, gain=gain * x.gain) for x in self.charges]
        return Flow([tap.through(diagonal(gain)) for tap in self.taps], charges, gain * self.bias)

    def __add__(self, other: "Flow") -> "Flow":
        return Flow(self.taps + other.taps, self.charges + other.charges, self.bias + other.bias)
