"""Neurons that hold a membrane, and fire when a falling level meets it."""

from types import ModuleType

from torch import Tensor

from lapis_snn.graph.cost import Activity, Cost, Work, firing, signed_bits
from lapis_snn.graph.node import Node
from lapis_snn.nn.tokenwise import ByValue
from lapis_snn.ops.integer import form_for
from lapis_snn.ops.integer.reference import FRACTION_BITS, floor_to_codes, rungs_reached


class Neurons(Node, saved=False):
    """A layer in which each value fires at most once.

    Attributes:
        dead_zone: For each channel, in how many of the window's last steps it does not fire. So
            codes this near to the silent one are silent too.
        spared_tokens: How many leading tokens, such as a class token, have no dead zone.
    """

    fires = True
    dead_zone: Tensor | None = None
    spared_tokens: int = 0

    def silenced(self, codes: Tensor) -> Tensor:
        """The layer's ``codes`` with their dead zone."""
        if self.dead_zone is None:
            return codes
        silence = form_for(codes).silence
        return silence(codes, self.coding.silent, self.dead_zone, self.spared_tokens)

    def stopped(self, neurons: ModuleType, times: Tensor) -> Tensor:
        """The same for its spikes."""
        if self.dead_zone is None:
            return times
        return neurons.stop_early(times, self.window, self.dead_zone, self.spared_tokens)


class Fire(ByValue, Neurons):
    """Code neurons: ``code = clamp(floor(membrane / threshold + 1/2) + zero_point, 0, top)``."""

    threshold: Tensor
    zero_point: Tensor | int

    def on_codes(self, membrane: Tensor) -> Tensor:
        return self.silenced(
            floor_to_codes(membrane, self.threshold, self.coding.top, self.head_start)
        )

    def on_spikes(self, neurons: ModuleType, membrane: Tensor) -> Tensor:
        times = neurons.fire(membrane, self.threshold, *self.coding, self.head_start)
        return self.stopped(neurons, times)

    @property
    def head_start(self) -> Tensor:
        """What the membrane holds before any input."""
        return self.threshold // 2 + self.zero_point * self.threshold

    def cost(self, *inputs: Activity) -> Cost:
        bits = signed_bits(max(inputs[0].node.bound, self.coding.top * int(self.threshold.max())))
        return Cost(firing(self, self.threshold.numel(), bits))


class Ladder(ByValue, Neurons):
    """Neurons whose code is a function of the membrane that rises, or falls and then rises.

    The code is at least c exactly where ``membrane >= upper[c - 1]`` or
    ``membrane <= lower[c - 1]``, so a neuron fires in the first step t at which that holds for
    ``c = top - t``. Its OFF line fires in the first step at which it fails for ``c = t + 1``.

    Attributes:
        upper: ``[..., top]``, rising along the last axis; the others broadcast to a sample.
        lower: The same, falling, but only for the codes that the falling part reaches.
    """

    upper: Tensor
    lower: Tensor

    def on_codes(self, membrane: Tensor) -> Tensor:
        return self.silenced(rungs_reached(membrane, self.upper, self.lower))

    def on_spikes(self, neurons: ModuleType, membrane: Tensor) -> Tensor:
        times = neurons.fire_on_ladders(membrane, self.upper, self.lower, self.signed)
        return self.stopped(neurons, times)

    def cost(self, *inputs: Activity) -> Cost:
        rungs, bits = self.coding.top + self.lower.shape[-1], signed_bits(inputs[0].node.bound)
        return Cost(
            [
                Work("comparison", self.neurons * rungs, bits, in_registers=True),
                Work("table", self.upper.numel() + self.lower.numel(), bits, "read"),
            ]
        )


class Dividing(Neurons, saved=False):
    """Neurons that divide by a number of their token's own, by taking it as their threshold.

    ``code = clamp(floor((x * gain / divisor + offset) / 2^FRACTION_BITS), 0, top)``
    """

    gain: Tensor
    offset: Tensor

    def quotient_spikes(self, neurons: ModuleType, x: Tensor, divisor: Tensor) -> Tensor:
        return neurons.fire_on_quotients(x, divisor, self.gain, self.offset, *self.coding)

    def dividing_work(self, divisors: int, largest_divisor: int) -> list[Work]:
        divisor_bits = largest_divisor.bit_length()
        bits = divisor_bits + FRACTION_BITS + signed_bits(self.coding.top)
        factor_bits = signed_bits(max(int(x.abs().max()) for x in (self.gain, self.offset)))
        return [
            Work("multiplication", 2 * self.neurons, max(divisor_bits, factor_bits), "multiply"),
            Work("membrane", self.neurons, bits),
            *firing(self, divisors, bits),
        ]
