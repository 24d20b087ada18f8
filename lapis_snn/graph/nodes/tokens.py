"""Nodes that choose, move and merge tokens. They also serve as a QNN's layers, on floats."""

from types import ModuleType

import torch
from torch import Tensor

from lapis_snn.graph.cost import Activity, Cost, Work, signed_bits
from lapis_snn.graph.node import Node, Wire
from lapis_snn.graph.nodes.attention import LARGEST_AFFINITY
from lapis_snn.graph.nodes.shape import Move
from lapis_snn.nn.uncert import selection


class Unpadded(Move):
    """1 for each token that is not ``padding``. As in attention, a sample without any has all."""

    padding: int

    def on_codes(self, tokens: Tensor) -> Tensor:
        real = tokens != self.padding
        return (real | ~real.any(1, keepdim=True)).long()


class Select(Wire):
    """The places of the ``fixed`` tokens at each end, and of the others with the highest scores.

    Padding comes last, if a second input tells it.
    """

    fixed: list[int]

    def on_codes(self, scores: Tensor, real: Tensor | None = None) -> Tensor:
        (before, after), patches = self.fixed, scores.shape[1]
        if real is not None:
            lowest = scores.amin(1, keepdim=True) - 1
            scores = scores.where(selection.without_fixed(real, self.fixed) > 0, lowest)
        chosen = selection.top_tokens(scores, self.shape[0] - before - after) + before
        every = torch.arange(before + patches + after, device=scores.device).expand(len(scores), -1)
        return torch.cat([every[:, :before], chosen, every[:, before + patches :]], 1)

    def cost(self, *inputs: Activity) -> Cost:
        tokens = inputs[0].node.neurons
        return Cost([Work("comparison", tokens * (tokens - 1).bit_length(), 32)])


class Gather(Move):
    """The tokens at some places. A place may come more than once."""

    def on_codes(self, x: Tensor, places: Tensor) -> Tensor:
        rows = x.flatten(0, 1).index_select(0, selection.in_batch(places, x.shape[1]))
        return rows.unflatten(0, places.shape)


class Scatter(Move):
    """What a branch gives its tokens, in their places. The others get nothing."""

    def on_codes(self, x: Tensor, places: Tensor) -> Tensor:
        rows = x.new_zeros(len(x) * self.shape[0], *self.shape[1:])
        rows.index_copy_(0, selection.in_batch(places, self.shape[0]), x.flatten(0, 1))
        return rows.view(len(x), *self.shape)


class Group(Node):
    """For each token, which of the kept ones has the nearest spike times."""

    fixed: list[int]

    def on_codes(self, codes: Tensor, kept: Tensor) -> Tensor:
        return selection.nearest_in_time(codes, kept, self.fixed)

    def on_spikes(self, neurons: ModuleType, times: Tensor, kept: Tensor) -> Tensor:
        def apart(first: Tensor, second: Tensor) -> Tensor:
            return neurons.distances(first, second, *self.coding)

        return selection.nearest_in_time(times, kept, self.fixed, apart)

    def cost(self, *inputs: Activity) -> Cost:
        (tokens, channels), (kept,) = (x.node.shape for x in inputs)
        pairs, bits = tokens * kept, (channels * self.coding.top).bit_length()
        return Cost(
            [
                Work("distance", 2 * pairs * channels, signed_bits(self.coding.top)),
                Work("distance", pairs * channels, bits),
                Work("comparison", pairs, bits),
            ],
            pairs * channels,
            pairs * channels,
        )


class Sizes(Wire):
    """How many of the first tokens each group holds."""

    def on_codes(self, groups: Tensor, sizes: Tensor | None = None) -> Tensor:
        return selection.group_sizes(groups, sizes, self.shape[0])

    def cost(self, *inputs: Activity) -> Cost:
        return Cost([Work("membrane", inputs[0].node.neurons, signed_bits(self.bound))])


class Merge(Node):
    """Each group's mean, in which a token counts for all that it holds. Integers are rounded."""

    def on_codes(self, x: Tensor, groups: Tensor, sizes: Tensor | None = None) -> Tensor:
        sizes, count = torch.ones_like(groups) if sizes is None else sizes, self.shape[0]
        if x.is_floating_point():
            return selection.merge(x[None], sizes, groups, count)[0]
        totals = groups.new_zeros(len(x) * count, x.shape[2])
        totals.index_add_(
            0, selection.in_batch(groups, count), (x * sizes[..., None]).flatten(0, 1)
        )
        held = selection.group_sizes(groups, sizes, count).clamp(min=1).view(-1, 1)
        return ((totals + held // 2) // held).unflatten(0, (len(x), count)).to(x.dtype)

    def on_spikes(self, neurons: ModuleType, x: Tensor, *others: Tensor) -> Tensor:
        if self.kind != "spikes":
            return self.on_codes(x, *others)
        return self.coding.times(self.on_codes(self.coding.codes(x), *others))

    def cost(self, *inputs: Activity) -> Cost:
        values, bits = inputs[0].node.neurons, signed_bits(self.bound * inputs[0].node.shape[0])
        products = self.neurons + values * (len(inputs) > 2)
        return Cost(
            [Work("membrane", values, bits), Work("multiplication", products, bits, "multiply")]
        )


class Weigh(Wire):
    """Affinities times the sizes of their keys. Integer rows are halved until they fit 15 bits."""

    def on_codes(self, affinities: Tensor, sizes: Tensor) -> Tensor:
        weighed = affinities * sizes.int()[:, None, None]
        if weighed.is_floating_point():
            return weighed
        octaves = (LARGEST_AFFINITY + 1) << torch.arange(16, device=sizes.device)
        shifts = torch.bucketize(weighed.amax(3, keepdim=True), octaves, right=True, out_int32=True)
        return weighed.bitwise_right_shift_(shifts).short()

    def cost(self, *inputs: Activity) -> Cost:
        bits = signed_bits(LARGEST_AFFINITY * inputs[1].node.bound)
        return Cost(
            [
                Work("multiplication", self.neurons, LARGEST_AFFINITY.bit_length(), "multiply"),
                Work("comparison", self.neurons, bits),
                Work("shift", self.neurons, bits),
            ]
        )


class Stretch(Wire):
    """A sum over ``kept`` tokens, as if it were over ``tokens``. Its ``bias`` stays as it is."""

    tokens: int
    kept: int
    bias: Tensor | int

    def on_codes(self, membrane: Tensor) -> Tensor:
        return ((membrane - self.bias) * self.tokens + self.kept // 2) // self.kept + self.bias

    def cost(self, *inputs: Activity) -> Cost:
        return Cost([Work("multiplication", self.neurons, signed_bits(self.bound), "multiply")])


TOKEN_NODES = (Gather, Group, Merge, Scatter, Select, Sizes, Stretch, Unpadded, Weigh)
