"""Layer norm and RMS norm: neurons whose threshold is their token's deviation."""

import math
from collections.abc import Sequence
from types import ModuleType

import torch
from torch import Tensor

from lapis_snn.graph.cost import Activity, Cost, Work, signed_bits
from lapis_snn.graph.nodes.fire import Dividing
from lapis_snn.nn.tokenwise import same_for_all_tokens
from lapis_snn.ops.integer import form_for, reference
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

    def on_codes(self, membrane: Tensor, unit: Tensor | None = None) -> Tensor:
        """The membrane is first multiplied by ``unit``, if there is one."""
        unit = membrane.new_ones(()) if unit is None else unit
        parts = [x.expand(self.shape).flatten(-self.axes) for x in (unit, self.gain, self.offset)]
        tokens, form = membrane.flatten(-self.axes), form_for(membrane)
        if any(x.stride(at) and x.shape[at] > 1 for x in parts for at in range(x.dim() - 1)):
            form = reference
        else:
            parts = [x[(0,) * (x.dim() - 1)] for x in parts]
        top = self.coding.top
        codes = form.norm_codes(tokens, parts[0], self.centred, self.floor, parts[1:], top)
        return self.silenced(codes.reshape(membrane.shape))

    def on_spikes(self, neurons: ModuleType, membrane: Tensor) -> Tensor:
        values, variance = self._moments(membrane)
        deviation = _root_bit_by_bit(variance).clamp_(min=1)
        return self.stopped(neurons, self.quotient_spikes(neurons, values, deviation))

    def _moments(self, membrane: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's values in ``TOKEN_BITS`` bits, and their mean square with the floor's."""
        tokens = membrane.flatten(-self.axes)
        values, variance = form_for(tokens).moments(tokens, self.centred, self.floor)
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
