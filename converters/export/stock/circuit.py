"""Populations of neurons whose current and voltage never decay, and the clock that drives them.

Every neuron fires exactly once a sample: a code z in step ``window - z`` of its window, and so 0
in one step more than the SNN has. Once its inputs have all come, a neuron's voltage is therefore
``sum(w z)``, and its current is ``sum(w)`` whatever the data. Pulses of the clock take that current
away, and then raise the voltage just as the SNN lowers its level.
"""

import math
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import torch
from scipy.sparse import csr_matrix
from torch import Tensor

from lapis_snn.converters.export import matrices
from lapis_snn.loihi.convolution import Convolution


@dataclass(frozen=True)
class Connection:
    """Synapses from the population numbered ``source``. Both sides are flattened."""

    source: int
    weights: Convolution | csr_matrix

    @property
    def matrix(self) -> csr_matrix:
        shared = isinstance(self.weights, Convolution)
        return matrices.unrolled(self.weights) if shared else self.weights

    def through(self, matrix: csr_matrix) -> "Connection":
        if matrices.is_identity(matrix):
            return self
        return Connection(self.source, matrix @ self.matrix)

    def __call__(self, spikes: Tensor) -> Tensor:
        """The synaptic input ``[B, neurons]``, in the floats of ``spikes``."""
        if isinstance(self.weights, Convolution):
            return self.weights(spikes).flatten(1).round_()
        return torch.from_numpy(self.weights @ spikes.T.numpy()).T.to(spikes.dtype)

    def totals(self) -> tuple[np.ndarray, np.ndarray]:
        """For each neuron, the sum of its weights and the sum of their sizes."""
        weights = self.weights
        if isinstance(weights, Convolution):
            sizes = Convolution(weights.weight.abs(), weights.geometry, weights.input_shape)
            ones = torch.ones(weights.input_shape, dtype=torch.float64)
            total, size = (x(ones).flatten().round().long().numpy() for x in (weights, sizes))
            return total, size
        every = np.ones(weights.shape[1], np.int64)
        return weights @ every, abs(weights) @ every


@dataclass
class Population:
    """Neurons with one threshold. A spike resets a voltage to 0, and leaves the current.

    Attributes:
        kind: An ``input`` is sent by the host. A ``pool`` keeps no current from step to step, and
            a ``readout`` never fires, but holds the result in its voltage in step ``start``.
        node: The node that it stands for, or for a part of.
        places: Which of that node's lines its neurons are; ON lines come before OFF lines.
        start: The step in which the first sample's window begins.
        pulses: By step, what the clock adds to each neuron's current.
        closing: A last pulse that stops the current, where no reset follows the window.
    """

    name: str
    kind: Literal["input", "code", "pool", "readout"]
    node: str
    shape: tuple[int, ...]
    window: int
    start: int = 0
    threshold: int = 0
    connections: list[Connection] = field(default_factory=list)
    pulses: dict[int, np.ndarray] = field(default_factory=dict)
    closing: np.ndarray | None = None
    places: np.ndarray | slice = field(default_factory=lambda: slice(None))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def last(self) -> int:
        """The step in which it is done with the first sample."""
        return self.start + self.window

    def add_pulse(self, step: int, pulse: np.ndarray) -> None:
        if pulse.any():
            self.pulses[step] = self.pulses.get(step, 0) + pulse


@dataclass
class StockCircuit:
    """Populations in running order.

    Attributes:
        lag: How many steps a spike takes through a synapse: one on Loihi, and none in NIR.
        units: For each readout, by its name, what one integer of each value is worth.
    """

    lag: int
    populations: list[Population] = field(default_factory=list)
    units: dict[str, np.ndarray] = field(default_factory=dict)

    def first(self, population: Population) -> int:
        """The step in which the first sample first reaches it."""
        starts = (self.populations[x.source].start + self.lag for x in population.connections)
        return min(starts, default=population.start)

    @property
    def period(self) -> int:
        """The steps from sample to sample. The chip resets neurons at a power of two."""
        return 1 << max(x.last - self.first(x) for x in self.populations).bit_length()

    @property
    def ticks(self) -> list[int]:
        """The steps in which some pulse arrives. The clock has a neuron for each."""
        return sorted({step for population in self.populations for step in population.pulses})
