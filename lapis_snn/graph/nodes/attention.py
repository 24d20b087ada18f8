"""Attention in integers: a table gives affinities, which then serve as synapses."""

import math
from types import ModuleType

import numpy as np
import torch
from torch import Tensor

from lapis_snn.functional.coding import Coding
from lapis_snn.graph.cost import Activity, Cost, Work, charging, firing, signed_bits
from lapis_snn.graph.node import Node
from lapis_snn.graph.nodes.fire import Dividing, Neurons
from lapis_snn.nn.converted_attention import join_heads, split_heads
from lapis_snn.nn.tokenwise import Tokenwise
from lapis_snn.ops.integer import form_for
from lapis_snn.ops.integer.reference import FRACTION_BITS, affinities_of_distances, exact_product

MANTISSA_BITS = 12
# Kept below the mantissa when a row is shifted, so that many faint keys still add up.
GUARD_BITS = 3
LARGEST_AFFINITY = 2 ** (MANTISSA_BITS + GUARD_BITS) - 1

# The smallest integers above 2^(k + 1/2): a sum that reaches m of them rounds to 2^m.
_HALF_OCTAVES = np.array([math.isqrt(2 ** (2 * k + 1)) + 1 for k in range(48)])


def affinity_table(tau: Tensor, longest: int) -> tuple[Tensor, Tensor]:
    """Write ``exp(-distance / tau)`` as ``mantissa * 2^-(octave + 11)``, for each head.

    Returns:
        Mantissas in 2048..4095 and octaves, each ``[heads, longest + 1]``.

    >>> [part.tolist() for part in affinity_table(torch.tensor([2 / math.log(2)]), 2)]
    [[[2048, 2896, 2048]], [[0, 1, 1]]]
    """
    halvings = torch.arange(longest + 1) / (tau.double()[:, None] * math.log(2))
    octaves = halvings.ceil()
    mantissas = torch.exp2(octaves - halvings + (MANTISSA_BITS - 1)).round()
    carried = (mantissas == 2**MANTISSA_BITS).long()
    return (mantissas.long() >> carried).short(), octaves.long() - carried


class Affinities(Tokenwise, Node, saved=False):
    """Attention weights ``[B, heads, N, M]`` from q ``[B, N, C]`` and k ``[B, M, C]``.

    Attributes:
        copies: How many of those channels stand for one of the float model's.
    """

    role = "affinities"
    copies: int = 1

    def on_codes(self, q: Tensor, k: Tensor) -> Tensor:
        return self.look_up(self.scores_of_codes(q, k))

    def on_spikes(self, neurons: ModuleType, q: Tensor, k: Tensor) -> Tensor:
        return self.look_up(self.scores_of_spikes(neurons, q, k))

    def scores_of_codes(self, q: Tensor, k: Tensor) -> Tensor:
        """The distances or the products ``[B, heads, N, M]``."""
        raise NotImplementedError

    def scores_of_spikes(self, neurons: ModuleType, q: Tensor, k: Tensor) -> Tensor:
        raise NotImplementedError

    def look_up(self, scores: Tensor, /) -> Tensor:
        raise NotImplementedError

    def shape_for(self, tokens: int) -> tuple[int, ...]:
        return self.shape[0], tokens, tokens

    def _dense(self, work: list[Work], q: Activity, k: Activity) -> Cost:
        """``work``, beside the dot product of a dense network."""
        heads, queries, _ = self.shape[-3:]
        head_width = q.node.shape[-1] // heads // self.copies
        bits = signed_bits(head_width * self.window**2)
        nonzero_macs = k.nonzero.sum().item() * queries / self.copies
        return Cost(work, self.neurons * head_width, nonzero_macs, bits, fan_out=queries)


class Affinity(Affinities):
    """Lapis: ``exp(-distance / tau)``, for the distance between the spike times of q and k.

    Each row is scaled by whole octaves, which leaves its power-of-two rounding as it was.
    """

    mantissas: Tensor
    octaves: Tensor

    def scores_of_codes(self, q: Tensor, k: Tensor) -> Tensor:
        q, k = (split_heads(x, len(self.octaves)) for x in (q, k))
        return form_for(k).distances(q.flatten(0, 1), k.flatten(0, 1)).unflatten(0, q.shape[:2])

    def scores_of_spikes(self, neurons: ModuleType, q: Tensor, k: Tensor) -> Tensor:
        q, k = (split_heads(x, len(self.octaves)) for x in (q, k))
        apart = neurons.distances(q.flatten(0, 1), k.flatten(0, 1), *self.coding)
        return apart.unflatten(0, q.shape[:2])

    def look_up(self, distances: Tensor) -> Tensor:
        """The table's affinities for ``[B, heads, N, M]`` distances, in int16."""
        tables = self.mantissas << GUARD_BITS, self.octaves
        return affinities_of_distances(distances, *tables)

    def cost(self, *inputs: Activity) -> Cost:
        q, k = inputs
        pairs, head_width = self.neurons, q.node.shape[-1] // self.shape[-3]
        octave_bits = signed_bits(int(self.octaves.max()))
        terms, top = pairs * head_width, self.coding.top
        work = [
            # A difference, its size, and the sum of those.
            Work("distance", terms, signed_bits(top)),
            Work("distance", terms, signed_bits(top), in_registers=True),
            Work("distance", terms, (head_width * top).bit_length(), in_registers=True),
            Work("table", pairs, MANTISSA_BITS + octave_bits, "read"),
            # Finding a row's smallest octave, and then taking it off each.
            Work("comparison", 2 * pairs, octave_bits),
            Work("shift", pairs, LARGEST_AFFINITY.bit_length()),
        ]
        return self._dense(work, q, k)


class DotAffinity(Affinities):
    """Softmax's ``exp(score - the row's largest)``. The codes of q are the weights of k's spikes.

    Attributes:
        zero_points: Of q, for each channel. Those of k add the same to all of a row.
        shifts: For each head, the bits that a score's gap loses before it is looked up.
        table: ``[heads, gaps]``, whose last entry serves all longer gaps.
    """

    zero_points: Tensor
    shifts: Tensor
    table: Tensor

    def scores_of_codes(self, q: Tensor, k: Tensor) -> Tensor:
        q, k = (split_heads(x, len(self.table)) for x in ((q - self.zero_points).short(), k))
        return exact_product(k, q.mT).mT.contiguous()

    def scores_of_spikes(self, neurons: ModuleType, q: Tensor, k: Tensor) -> Tensor:
        # A synapse counts the steps that remain after its query's spike.
        weights = (self.coding.codes(q) - self.zero_points).short()
        weights, k = (split_heads(x, len(self.table)) for x in (weights, k))
        scores = neurons.integrate(k.flatten(0, 1), weights.mT.flatten(0, 1), *self.coding)
        return scores.unflatten(0, k.shape[:2]).mT

    def look_up(self, scores: Tensor) -> Tensor:
        return form_for(scores).affinities_of_scores(scores, self.shifts, self.table)

    def schedule(self, stages: dict[str, int]) -> int:
        return _wait_for_weights(self, stages)

    def cost(self, *inputs: Activity) -> Cost:
        q, k = inputs
        heads, queries, _ = self.shape[-3:]
        heaviest = int(self.zero_points.maximum(self.coding.top - self.zero_points).max())
        largest_sum = q.node.shape[-1] // heads * heaviest * self.window
        bits = signed_bits(largest_sum)
        work = [
            Work("membrane", q.node.neurons * self.window, signed_bits(heaviest)),
            *charging(self, k.spikes.sum().item() * queries, largest_sum),
            Work("comparison", 2 * self.neurons, bits),
            Work("shift", self.neurons, bits),
            Work("table", self.neurons, LARGEST_AFFINITY.bit_length(), "read"),
        ]
        return self._dense(work, q, k)


class Mixing(Tokenwise, Neurons, saved=False):
    """Neurons whose synapses from v are the affinities, and whose threshold normalises."""

    role = "attention"
    normalize: str

    def threshold(self, affinities: Tensor) -> Tensor:
        """Each row's sum, or the nearest power of two, found by comparisons alone."""
        total = _row_sums(affinities)
        if self.normalize == "exact":
            return total
        limits = torch.from_numpy(_HALF_OCTAVES).to(total.device)
        return 1 << torch.bucketize(total, limits, right=True)

    def schedule(self, stages: dict[str, int]) -> int:
        return _wait_for_weights(self, stages) + 1

    def _mixed_codes(self, affinities: Tensor, v: Tensor, *line: Tensor) -> Tensor:
        mixed_codes, exact = form_for(affinities).mixed_codes, self.normalize == "exact"
        v = split_heads(v, affinities.shape[1])
        return join_heads(mixed_codes(affinities, v, exact, list(line), self.coding.top))

    def _charged(
        self, neurons: ModuleType, affinities: Tensor, v: Tensor, coding: Coding
    ) -> tuple[Tensor, Tensor]:
        """The sums ``[B, heads, N, C / heads]`` that spikes charge, and each row's threshold."""
        v = split_heads(v, affinities.shape[1])
        # A channel of v plays the part of a sample, and a query that of an output neuron.
        sums = neurons.integrate(v.mT.flatten(0, 1), affinities.mT.flatten(0, 1), *coding)
        return sums.unflatten(0, v.shape[:2]).mT, self.threshold(affinities)

    def cost(self, *inputs: Activity) -> Cost:
        affinities, v = inputs
        queries, keys = affinities.node.shape[-2:]
        rows, largest_row = affinities.node.neurons // keys, keys * affinities.node.bound
        spikes, window = v.spikes.sum().item() * queries, v.node.window
        row_bits = signed_bits(largest_row)
        search = row_bits.bit_length() if self.normalize == "pow2" else 0
        work = [
            Work("membrane", rows * keys, row_bits),
            Work("comparison", rows * search, row_bits),
            *charging(self, spikes, largest_row * window, window),
            *self._firing_work(rows, largest_row),
        ]
        # Dense attention would hold its weights in bytes.
        mac_bits, weight_bits = signed_bits(keys * 255 * window), LARGEST_AFFINITY.bit_length()
        return Cost(work, self.neurons * keys, spikes, mac_bits, weight_bits, queries)

    def _firing_work(self, rows: int, largest_row: int) -> list[Work]:
        raise NotImplementedError


class Attend(Mixing):
    """The mixed values, in the scale of v, which has no zero point."""

    def on_codes(self, affinities: Tensor, v: Tensor) -> Tensor:
        one = torch.tensor(2**FRACTION_BITS, device=v.device)
        return self._mixed_codes(affinities, v, 0 * one, one, one // 2)

    def on_spikes(self, neurons: ModuleType, affinities: Tensor, v: Tensor) -> Tensor:
        sums, threshold = self._charged(neurons, affinities, v, self.coding)
        return join_heads(neurons.fire(sums + (threshold >> 1), threshold, self.window))

    def _firing_work(self, rows: int, largest_row: int) -> list[Work]:
        return firing(self, rows, signed_bits(largest_row * self.window))


class Mix(Mixing, Dividing):
    """The mixed values, each channel in a scale of its own. v may be ``[B, groups, M, C]``.

    Attributes:
        zero_points: Of v. Like gain and offset, they are shaped ``[heads, 1, C / heads]``.
        input_window, input_signed: The coding of v.
    """

    zero_points: Tensor
    input_window: int
    input_signed: bool = False

    @property
    def input_coding(self) -> Coding:
        return Coding(self.input_window, self.input_signed)

    def on_codes(self, affinities: Tensor, v: Tensor) -> Tensor:
        line = self.zero_points, self.gain, self.offset
        codes = self._mixed_codes(affinities.flatten(0, -4), v.flatten(0, -3), *line)
        return self.silenced(codes.unflatten(0, v.shape[:-2]))

    def on_spikes(self, neurons: ModuleType, affinities: Tensor, v: Tensor) -> Tensor:
        affinities = affinities.flatten(0, -4)
        sums, threshold = self._charged(neurons, affinities, v.flatten(0, -3), self.input_coding)
        total = threshold if self.normalize == "exact" else _row_sums(affinities)
        centred = sums.addcmul_(total, self.input_coding.silent - self.zero_points)
        times = self.quotient_spikes(neurons, centred, threshold)
        return self.stopped(neurons, join_heads(times).unflatten(0, v.shape[:-2]))

    def _firing_work(self, rows: int, largest_row: int) -> list[Work]:
        return [
            Work("multiplication", self.neurons, signed_bits(largest_row), "multiply"),
            *self.dividing_work(rows, largest_row),
        ]


def _wait_for_weights(node: Node, stages: dict[str, int]) -> int:
    """The second input fires only once the first, which gives its synapses, is complete."""
    weights, spikes = node.inputs[:2]
    stages[spikes] = max(stages[spikes], stages[weights] + 1)
    return stages[spikes]


def _row_sums(affinities: Tensor) -> Tensor:
    return form_for(affinities).row_sums(affinities)
