"""Layer norm and RMS norm: neurons whose threshold is their token's deviation."""

import math
from collections.abc import Sequence
from types import ModuleType

import torch
from torch import Tensor

from lapis_snn.graph.cost import Activity, Cost, Work, signed_bits
from lapis_snn.graph.nodes.fire import Dividing
from lapis_snn.nn.tokenwise import same_for_all_tokens
from lapis_snn.ops.integer import reference
from lapis_snn.ops.integer.reference import TOKEN_BITS


class Norm(Dividing):
    """Fires ``(membrane - mean) / deviation``, with the layer's weight and bias in gain and offset.

    Attributes:
        axes: How many of the last axes make a token.
        centred: Whether the mean is taken off, as in layer norm.
        floor: The square root of the layer's epsilon, in the membrane's unit.
    """

    axes: int
    centred: bool
    floor: int

    def is_tokenwise(self, shape: Sequence[int]) -> bool:
        return self.axes < len(shape) and same_for_all_tokens(shape, *self.buffers())

    def on_codes(self, membrane: Tensor) -> Tensor:
        line = [x.expand(self.shape).flatten(-self.axes) for x in (self.gain, self.offset)]
        tokens = membrane.flatten(-self.axes)
        codes = reference.norm_codes(tokens, self.centred, self.floor, line, self.coding.top)
        return self.silenced(codes.reshape(membrane.shape))

    def on_spikes(self, neurons: ModuleType, membrane: Tensor) -> Tensor:
        values, variance = self._moments(membrane)
        deviation = _root_bit_by_bit(variance).clamp_(min=1)
        return self.stopped(neurons, self.quotient_spikes(neurons, values, deviation))

    def _moments(self, membrane: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's values in ``TOKEN_BITS`` bits, and their mean square with the floor's."""
        tokens = membrane.flatten(-self.axes)
        values, variance = reference.moments(tokens, self.centred, self.floor)
        return values.reshape(membrane.shape), variance.unflatten(-1, [1] * self.axes)

    def cost(self, *inputs: Activity) -> Cost:
        tokens, bits = math.prod(self.shape[: -self.axes]), signed_bits(inputs[0].node.bound)
        return Cost(
            [
                Work("membrane", 2 * self.neurons * self.centred, bits),
                Work("comparison", self.neurons, bits),
                Work("shift", self.neurons, bits),
                # The squares, and for each token its mean, its mean square and the root.
                Work("multiplication", self.neurons, TOKEN_BITS, "multiply"),
                Work("membrane", self.neurons, 2 * TOKEN_BITS),
                Work("multiplication", tokens * (2 + self.centred), 2 * TOKEN_BITS, "multiply"),
                *self.dividing_work(tokens, 2**TOKEN_BITS),
            ]
        )


def _root_bit_by_bit(square: Tensor) -> Tensor:
    """The integer square root, by shifts, subtractions and comparisons."""
    root = torch.zeros_like(square)
    for power in range(TOKEN_BITS, -1, -1):
        growth = (root << power + 1) + (1 << 2 * power)
        fits = square >= growth
        square, root = square - growth * fits, root + (fits.long() << power)
    return root
