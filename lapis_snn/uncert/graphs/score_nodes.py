"""Nodes that score the tokens which are not fixed. In a frozen network, scores are integers."""

from dataclasses import dataclass
from types import ModuleType

import torch
from torch import Tensor

from lapis_snn.graph import Linear
from lapis_snn.graph.cost import Activity, Cost, Work, signed_bits
from lapis_snn.graph.node import Node, Wire
from lapis_snn.nn import Quantizer
from lapis_snn.nn.uncert.difference import Sites
from lapis_snn.nn.uncert.heads import Head
from lapis_snn.nn.uncert.ranking import Ranking, Tokens
from lapis_snn.ops.spiking import reference
from lapis_snn.uncert.first_spikes import FirstSpikes, arrived
from lapis_snn.uncert.graphs import integer_uncertainty
from lapis_snn.uncert.graphs.blocks import Fixed

#: A query shares out so much attention among its keys.
WHOLE_ATTENTION = 2**16
_RANDOM_RANGE = 2**24


def patches_of(x: Tensor, fixed: Fixed) -> Tensor:
    """The tokens ``[B, N, ...]`` without the fixed ones."""
    return x[:, fixed.before : x.shape[1] - fixed.after]


class Scoring(Node, saved=False):
    """It reads tokens ``[B, N, C]``, and their first places if some are gone."""

    ranking: Ranking
    fixed: Fixed
    sides: tuple[int, int]

    def ranked(self, tokens: Tokens, x: Tensor, places: Tensor | None) -> Tensor:
        if places is None:
            places = torch.arange(x.shape[1], device=x.device).expand(len(x), -1)
        sites = Sites(patches_of(places, self.fixed) - self.fixed.before, self.sides)
        return self.ranking(tokens, sites)


class ScoreValues(Scoring, saved=False):
    """In a QNN, from what ``quantizer`` gives."""

    quantizer: Quantizer
    head: Head

    def on_codes(self, values: Tensor, places: Tensor | None = None) -> Tensor:
        tokens = FirstSpikes(patches_of(values, self.fixed), self.quantizer, self.head)
        return self.ranked(tokens, values, places)


class Score(Scoring, saved=False):
    """In a frozen network. A user's function gets floats, and its scores become their ranks.

    Attributes:
        head: The synapses that turn a token into logits, if the score needs them.
        unit: What an integer of the head is worth, for each class.
        copies: How many tokens the head adds up; it is given as many of each.
    """

    head: Linear | None
    unit: list[float]
    copies: int

    def on_codes(self, codes: Tensor, places: Tensor | None = None) -> Tensor:
        return self._scores(codes, places, by_events=codes.device.type == "cpu")

    def on_spikes(self, neurons: ModuleType, times: Tensor, places: Tensor | None = None) -> Tensor:
        return self._scores(self.window - times, places, by_events=neurons is not reference)

    def _scores(self, codes: Tensor, places: Tensor | None, by_events: bool) -> Tensor:
        scores = self.ranked(_Codes(self, patches_of(codes, self.fixed), by_events), codes, places)
        if callable(self.ranking.score):
            return scores.sort(dim=1, descending=True, stable=True).indices.argsort(1).neg()
        return (scores * _RANDOM_RANGE if self.ranking.score == "random" else scores).long()

    def cost(self, *inputs: Activity) -> Cost:
        """Of a user's own function, only the logits that it asks for can be counted."""
        (tokens,), channels = self.shape, inputs[0].node.shape[1]
        spikes = patches_of(inputs[0].spikes[None], self.fixed).sum().item()
        counting = Work("membrane", spikes, channels.bit_length())
        if self.ranking.score == "difference":
            values, bits = tokens * channels, signed_bits(9 * self.window)
            # Four additions give a 3 x 3 sum; then come a difference and a total.
            products = Work("multiplication", values, bits, "multiply")
            return Cost([counting, Work("membrane", 6 * values, bits), products])
        if self.head is None:
            return Cost([counting])
        classes, steps = len(self.head.weight), tokens * self.window
        largest_sum = int(self.head.weight.abs().sum(1, dtype=torch.int32).max()) * self.window
        work = [
            Work("synaptic", spikes * classes, signed_bits(largest_sum / self.window)),
            Work("membrane", steps * classes, signed_bits(largest_sum)),
            # A logit is scaled, looked up in a table of softplus, and added to the evidence.
            Work("multiplication", steps * classes, 32, "multiply"),
            Work("table", steps * classes, 16, "read"),
            Work("membrane", steps * classes, 32),
            # Each step's uncertainty is a division, and enters a mean and a variance.
            Work("multiplication", 2 * steps, 32, "multiply"),
        ]
        # A dense network has no steps: it would put each token through the head once.
        return Cost(work, tokens * channels * classes, spikes * classes, signed_bits(largest_sum))


@dataclass
class _Codes(Tokens):
    node: Score
    tokens: Tensor
    by_events: bool

    def values(self) -> Tensor:
        return arrived(self.tokens.float(), self.node.window)

    def states(self) -> Tensor:
        return self.tokens[None]

    def spike_counts(self) -> Tensor:
        return self.tokens.count_nonzero(2)

    def logits(self) -> Tensor:
        weight, scale, bias = self._head()
        return (self.values().double() @ weight.T.double() * scale + bias).float()

    def uncertain(self, of_mean: float, of_deviation: float) -> Tensor:
        times, window = self.node.window - self.tokens.flatten(0, 1), self.node.window
        steps = integer_uncertainty.of_each_step(times, window, *self._head(), self.by_events)
        scores = integer_uncertainty.over_time(steps, of_mean, of_deviation)
        return scores.view(self.tokens.shape[:2])

    def _head(self) -> tuple[Tensor, Tensor, Tensor]:
        """Its integer weights, and the scale and the bias that make logits of their sums."""
        head = self.node.head
        assert head is not None
        unit = torch.tensor(self.node.unit, dtype=torch.float64, device=self.tokens.device)
        return head.weight, unit * head.gain * self.node.copies, unit * head.bias


class Attended(Wire, saved=False):
    """How much attention each key gets, over all heads and queries of ``[B, heads, N, M]``."""

    fixed: Fixed

    def on_codes(self, affinities: Tensor) -> Tensor:
        affinities = affinities.long()
        shares = affinities * WHOLE_ATTENTION // affinities.sum(3, keepdim=True)
        return patches_of(shares.sum((1, 2)), self.fixed)

    def cost(self, *inputs: Activity) -> Cost:
        pairs = inputs[0].node.neurons
        return Cost(
            [Work("membrane", 2 * pairs, 32), Work("multiplication", pairs, 32, "multiply")]
        )
