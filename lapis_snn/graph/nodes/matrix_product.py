"""The product of two matrices of activations: the membranes of one are the other's synapses."""

import math
from types import ModuleType

import torch
from torch import Tensor

from lapis_snn.graph.cost import Activity, Cost, Work, charging, signed_bits
from lapis_snn.graph.node import Node
from lapis_snn.ops.integer.reference import exact_product


class MatrixProduct(Node):
    """``membrane = (codes - zero_point) @ weights``, for each head or other leading axis.

    Its first input holds the weights, as membranes that fit 16 bits. Its second input's spikes
    wait until those are complete.
    """

    delays_spikes = True
    zero_point: int

    def on_codes(self, weights: Tensor, codes: Tensor) -> Tensor:
        sums = exact_product(codes, weights.short(), self.coding.top)
        return sums - self.zero_point * weights.sum(-2, keepdim=True)

    def on_spikes(self, neurons: ModuleType, weights: Tensor, spikes: Tensor) -> Tensor:
        heads = torch.broadcast_shapes(weights.shape[:-2], spikes.shape[:-2])
        each = (x.expand(*heads, -1, -1).flatten(0, -3) for x in (spikes, weights.short()))
        sums = neurons.integrate(*(x.contiguous() for x in each), *self.coding).unflatten(0, heads)
        return sums + (self.coding.silent - self.zero_point) * weights.sum(-2, keepdim=True)

    def schedule(self, stages: dict[str, int]) -> int:
        weights, spikes = (stages[name] for name in self.inputs)
        return max(weights + 1, spikes)

    def cost(self, *inputs: Activity) -> Cost:
        weights, spikes = inputs
        *heads, _, columns = self.shape
        inner, bits = spikes.node.shape[-1], signed_bits(weights.node.bound)
        sent = spikes.spikes.expand(*heads, -1, -1).sum().item()
        # Where silence does not stand for 0, one more spike comes at a fixed step.
        extra = math.prod(heads) * inner * (self.zero_point != self.coding.silent)
        work = [
            *charging(self, sent * columns, self.bound),
            Work("synaptic", extra * columns, signed_bits(self.bound)),
        ]
        return Cost(work, self.neurons * inner, sent * columns, signed_bits(self.bound), bits)
