"""The node that scores tokens, in integers."""

from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from lapis_snn.graph.cost import Activity, Cost, Work, signed_bits
from lapis_snn.graph.node import Node
from lapis_snn.nn.uncert.first_spikes import FirstSpikes
from lapis_snn.nn.uncert.scores import TokenScore, make_score
from lapis_snn.nn.uncert.selection import without_fixed
from lapis_snn.ops.spiking import reference as step_by_step
from lapis_snn.ops.uncert import reference

# A query shares out so much attention among its keys.
_WHOLE_ATTENTION = 2**16


class Score(Node):
    """A number for each token that is not fixed. Scores that are floats become their ranks.

    It reads codes ``[B, N, C]``; then affinities, if the score needs them; and then each token's
    first place, if some are gone.

    Attributes:
        score, lam, seed: As in `apply_uncert`.
        fixed: How many tokens at each end always stay.
        sides: The rows and columns on which the others lie.
        weight: The int8 synapses of a head, if the score needs one. Its logits are
            ``scale * (weight . z) + bias``, with a list of floats for each of those.
    """

    score: Any
    lam: float
    seed: int
    fixed: list[int]
    sides: list[int]
    weight: Tensor | None = None
    scale: Any = None
    bias: Any = None

    @property
    def rule(self) -> TokenScore:
        return make_score(self.score, self.lam, self.seed)

    def on_codes(self, codes: Tensor, *others: Tensor) -> Tensor:
        return self._in_integers(codes, others, by_events=codes.device.type == "cpu")

    def on_spikes(self, neurons: ModuleType, times: Tensor, *others: Tensor) -> Tensor:
        return self._in_integers(self.coding.codes(times), others, neurons is not step_by_step)

    def ranked(
        self, kind: type[FirstSpikes], codes: Tensor, *others: Tensor, **more: Any
    ) -> Tensor:
        """The scores of the node's inputs, seen as a ``kind`` of tokens with ``more`` fields."""
        rule, rest, fixed = self.rule, list(others), self.fixed
        if rule.reads == "attention":
            more["received"] = without_fixed(_received(rest.pop(0)), fixed)
        every = torch.arange(codes.shape[1], device=codes.device).expand(len(codes), -1)
        places = without_fixed(rest[0] if rest else every, fixed) - fixed[0]
        more |= {"places": places, "grid": tuple(self.sides), "coding": self.coding}
        return rule(kind(without_fixed(codes, fixed), **more))

    def _in_integers(self, codes: Tensor, others: tuple[Tensor, ...], by_events: bool) -> Tensor:
        scores = self.ranked(_FrozenTokens, codes, *others, head=self, by_events=by_events)
        if scores.is_floating_point():
            return scores.sort(dim=1, descending=True, stable=True).indices.argsort(1).neg()
        return scores.long()

    def cost(self, *inputs: Activity) -> Cost:
        """Of a user's own function, only the logits that it asks for can be counted."""
        (tokens,), channels = self.shape, inputs[0].node.shape[1]
        work = [Work(*x) for x in self.rule.work(tokens * channels, self.coding.top)]
        if self.rule.reads == "attention":
            pairs = inputs[1].node.neurons
            shares = Work("multiplication", pairs, 32, "multiply")
            return Cost([*work, Work("membrane", 2 * pairs, 32), shares])
        spikes = without_fixed(inputs[0].spikes[None], self.fixed).sum().item()
        if self.weight is None:
            return Cost([Work("membrane", spikes, channels.bit_length()), *work])
        classes, steps = len(self.weight), tokens * self.window
        largest_sum = int(self.weight.abs().sum(1, dtype=torch.int32).max()) * self.window
        work += [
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
class _FrozenTokens(FirstSpikes):
    """Its ``head`` is a `Score`. With ``by_events``, the CPU's kernel runs that head."""

    by_events: bool = False

    def logits(self) -> Tensor:
        scale, bias = self._line()
        return (self.values().double() @ self.head.weight.T.double() * scale + bias).float()

    def uncertainty(self, of_mean: float, of_deviation: float) -> Tensor:
        times, weight = self._on_lines(self.head.weight)
        window, (scale, bias) = self.coding.window, self._line()
        by_step = reference.of_each_step(times, window, weight, scale, bias, self.by_events)
        return reference.over_time(by_step, of_mean, of_deviation).view(self.x.shape[:2])

    def _line(self) -> Tensor:
        line = [self.head.scale, self.head.bias]
        return torch.tensor(line, dtype=torch.float64, device=self.x.device)


def _received(affinities: Tensor) -> Tensor:
    """How much attention each key gets, over all heads and queries of ``[B, heads, N, M]``."""
    if affinities.is_floating_point():
        return (affinities / affinities.sum(3, keepdim=True)).sum((1, 2))
    return (affinities.long() * _WHOLE_ATTENTION // affinities.sum(3, keepdim=True)).sum((1, 2))
