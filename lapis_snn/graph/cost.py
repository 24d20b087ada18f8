"""The terms in which a node states what it spends on one sample."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from torch import Tensor

from lapis_snn.graph.node import Node

Circuit = Literal["add", "multiply", "read", "float mac"]


class Activity(NamedTuple):
    """A node, and its means over the samples in float64, shaped like one sample's output.

    Attributes:
        spikes: Spikes in a window; up to one, or more where they are pooled. Zero for membranes.
        nonzero: How often it is not silent.
    """

    node: Node
    spikes: Tensor
    nonzero: Tensor

    @property
    def largest(self) -> int:
        """The most that a synapse of weight 1 can charge."""
        return self.node.window if self.node.signed else self.node.bound


class Work(NamedTuple):
    """``number`` operations of one width, which reports list under ``kind``.

    Those ``in_registers`` need no memory on a chip that finishes one neuron before the next.
    """

    kind: str
    number: float
    bits: int
    circuit: Circuit = "add"
    in_registers: bool = False


@dataclass(frozen=True)
class Cost:
    """What one node spends on one sample.

    Attributes:
        work: The SNN's operations.
        macs: The multiply-accumulates that do the same job in a dense network.
        nonzero_macs: Those whose activation is not silent, and whose weight is not zero.
        mac_bits: The width of their accumulator.
        weight_bits: The width of the weight that a spike or a multiply-accumulate reads.
        fan_out: How many neurons read the same list of inputs.
    """

    work: Sequence[Work] = ()
    macs: int = 0
    nonzero_macs: float = 0
    mac_bits: int = 32
    weight_bits: int = 8
    fan_out: int = 1


def signed_bits(bound: float) -> int:
    """The width of an accumulator that holds ``-bound..bound``."""
    return math.ceil(bound).bit_length() + 1


def charging(node: Node, deliveries: float, largest_sum: int, window: int = 0) -> list[Work]:
    """A spike adds its weight to a current, and every step adds the current to a membrane.

    ``window`` is that of the arriving spikes, if it is not the node's own.
    """
    window = window or node.window
    return [
        Work("synaptic", deliveries, signed_bits(largest_sum / window)),
        Work("membrane", node.neurons * window, signed_bits(largest_sum), in_registers=True),
    ]


def firing(node: Node, thresholds: int, bits: int) -> list[Work]:
    """Every step compares each line's neuron with a level, and moves each distinct level."""
    return [
        Work("comparison", (node.neurons + thresholds) * node.coding.top, bits, in_registers=True)
    ]


def scaling(node: Node, gain: Tensor) -> list[Work]:
    """A gain is a shift where it is a power of two, and else a multiplication."""
    gain, bits = gain.abs(), signed_bits(node.bound)
    neurons_a_gain = node.neurons // gain.numel()
    general = int(((gain & (gain - 1)) != 0).sum())
    shifts = int((gain > 1).sum()) - general
    return [
        Work("shift", shifts * neurons_a_gain, bits),
        Work("multiplication", general * neurons_a_gain, bits, "multiply"),
    ]
