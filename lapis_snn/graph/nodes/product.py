"""The product of two activations: one neuron's code is the weight of the other's spike."""

import math
from types import ModuleType

from torch import Tensor

from lapis_snn.functional.coding import Coding
from lapis_snn.graph.cost import Activity, Cost, Work, charging, signed_bits
from lapis_snn.graph.node import Node
from lapis_snn.nn.tokenwise import ByValue


class Product(ByValue, Node):
    """``membrane = (first - weight_zero_point) * (second - zero_point)``, with broadcasting.

    The first input must have fired before the second begins, whose window is the node's own.

    Attributes:
        weight_window, weight_signed: The coding of the first input.
    """

    weight_zero_point: Tensor
    weight_window: int
    weight_signed: bool = False
    zero_point: Tensor

    @property
    def weight_coding(self) -> Coding:
        return Coding(self.weight_window, self.weight_signed)

    def on_codes(self, first: Tensor, second: Tensor) -> Tensor:
        return (first - self.weight_zero_point) * (second - self.zero_point)

    def on_spikes(self, neurons: ModuleType, first: Tensor, second: Tensor) -> Tensor:
        # A synapse counts the steps that remain after the first neuron's spike.
        weights = (self.weight_coding.codes(first) - self.weight_zero_point).expand(-1, *self.shape)
        # One spike of a gate reaches all the places that share it.
        shared = [axis for axis in range(1, second.dim()) if second.shape[axis] == 1]
        last = list(range(second.dim() - len(shared), second.dim()))
        fanned = weights.movedim(shared, last)
        fan_out = math.prod(weights.shape[axis] for axis in shared)
        sums = neurons.integrate(
            second.reshape(-1, 1, 1), fanned.reshape(-1, 1, fan_out).short(), *self.coding
        )
        centre = self.coding.silent - self.zero_point
        return sums.reshape(fanned.shape).movedim(last, shared) + weights * centre

    def cost(self, *inputs: Activity) -> Cost:
        first, second = inputs
        heaviest = self.weight_coding.top + int(self.weight_zero_point.abs().max())
        bits = signed_bits(self.bound)
        off_centre = self.zero_point.expand(self.shape) != self.coding.silent
        work = [
            Work("membrane", first.node.neurons * self.weight_window, signed_bits(heaviest)),
            *charging(self, second.spikes.expand(self.shape).sum().item(), self.bound),
            # Where silence does not stand for 0, one more spike comes at a fixed step.
            Work("synaptic", int(off_centre.sum()), signed_bits(heaviest)),
        ]
        return Cost(work, self.neurons, second.nonzero.expand(self.shape).sum().item(), bits)
