"""Nodes that take membranes and give one, with no spike between."""

from collections.abc import Sequence

from torch import Tensor

from lapis_snn.graph.cost import Activity, Cost, Work, scaling, signed_bits
from lapis_snn.graph.node import Wire
from lapis_snn.nn.tokenwise import ByValue, same_for_all_tokens
from lapis_snn.ops.integer.reference import shifted, weighted_sum


class Sum(Wire):
    """Membranes, each brought to a common unit by its gain, plus a bias.

    A gain is a power of two, and so a shift, unless unlike units meet.
    """

    role = "sum"
    gains: Tensor
    bias: Tensor

    def is_tokenwise(self, shape: Sequence[int]) -> bool:
        return same_for_all_tokens(shape, *self.gains, self.bias)

    def on_codes(self, *membranes: Tensor) -> Tensor:
        return weighted_sum(membranes, self.gains, self.bias)

    def cost(self, *inputs: Activity) -> Cost:
        additions = (len(inputs) - 1 + bool(self.bias.any())) * self.neurons
        scalings = [work for gain in self.gains for work in scaling(self, gain)]
        return Cost([Work("membrane", additions, signed_bits(self.bound)), *scalings])


class Narrow(ByValue, Wire):
    """Shift a membrane right, rounding, to shed bits far below what its neurons can resolve."""

    shifts: Tensor

    def on_codes(self, membrane: Tensor) -> Tensor:
        return shifted(membrane, self.shifts)

    def cost(self, *inputs: Activity) -> Cost:
        moved = int(self.shifts.expand(self.shape).count_nonzero())
        bits = signed_bits(inputs[0].node.bound)
        return Cost([Work("membrane", moved, bits), Work("shift", moved, bits)])


class Rectify(ByValue, Wire):
    """A ReLU that leaves a residual stream unrounded: a negative membrane is cleared."""

    def on_codes(self, membrane: Tensor) -> Tensor:
        return membrane.clamp(min=0)

    def cost(self, *inputs: Activity) -> Cost:
        # The sign alone decides.
        return Cost([Work("comparison", self.neurons, 1)])
