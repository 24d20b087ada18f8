"""Neurons that hold a membrane, and fire when a falling level meets it."""

from types import ModuleType

from torch import Tensor

from lapis_snn.graph.cost import Activity, Cost, Work, firing, signed_bits
from lapis_snn.graph.node import Node
from lapis_snn.nn.tokenwise import ByValue
from lapis_snn.ops.integer import form_for
from lapis_snn.ops.integer.reference import FRACTION_BITS, as_threshold


class Fire(ByValue, Node):
    """Code neurons: ``z = clamp(floor(membrane / threshold + 1/2) + zero_point, 0, window)``."""

    fires = True
    threshold: Tensor
    zero_point: Tensor | int

    def on_codes(self, membrane: Tensor) -> Tensor:
        return form_for(membrane).floor_to_codes(
            membrane, self.threshold, self.window, self.head_start
        )

    def on_spikes(self, neurons: ModuleType, membrane: Tensor) -> Tensor:
        return neurons.fire(membrane + self.head_start, self.threshold, self.window)

    @property
    def head_start(self) -> Tensor:
        """What the membrane holds before any input."""
        return self.threshold // 2 + self.zero_point * self.threshold

    def cost(self, *inputs: Activity) -> Cost:
        bits = signed_bits(max(inputs[0].node.bound, self.window * int(self.threshold.max())))
        return Cost(firing(self, self.threshold.numel(), bits))


class Ladder(ByValue, Node):
    """Neurons whose code is a function of the membrane that rises, or falls and then rises.

    The code is at least c exactly where ``membrane >= upper[c - 1]`` or
    ``membrane <= lower[c - 1]``, so a neuron fires in the first step t at which that holds for
    ``c = window - t``.

    Attributes:
        upper: ``[..., window]``, rising along the last axis; the others broadcast to a sample.
        lower: The same, falling, but only for the codes that the falling part reaches.
    """

    fires = True
    upper: Tensor
    lower: Tensor

    def on_codes(self, membrane: Tensor) -> Tensor:
        return form_for(membrane).rungs_reached(membrane, self.upper, self.lower)

    def on_spikes(self, neurons: ModuleType, membrane: Tensor) -> Tensor:
        return neurons.fire_on_ladders(membrane, self.upper, self.lower)

    def cost(self, *inputs: Activity) -> Cost:
        rungs, bits = self.window + self.lower.shape[-1], signed_bits(inputs[0].node.bound)
        return Cost(
            [
                Work("comparison", self.neurons * rungs, bits),
                Work("table", self.upper.numel() + self.lower.numel(), bits, "read"),
            ]
        )


class Dividing(Node, saved=False):
    """Neurons that divide by a number of their token's own, by taking it as their threshold.

    ``z = clamp(floor((x * gain / divisor + offset) / 2^FRACTION_BITS), 0, window)``
    """

    fires = True
    gain: Tensor
    offset: Tensor

    def quotient_spikes(self, neurons: ModuleType, x: Tensor, divisor: Tensor) -> Tensor:
        return neurons.fire(*as_threshold(x, divisor, self.gain, self.offset), self.window)

    def dividing_work(self, divisors: int, largest_divisor: int) -> list[Work]:
        divisor_bits = largest_divisor.bit_length()
        bits = divisor_bits + FRACTION_BITS + signed_bits(self.window)
        factor_bits = signed_bits(max(int(x.abs().max()) for x in (self.gain, self.offset)))
        return [
            Work("multiplication", 2 * self.neurons, max(divisor_bits, factor_bits), "multiply"),
            Work("membrane", self.neurons, bits),
            *firing(self, divisors, bits),
        ]
