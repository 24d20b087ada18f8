"""Affinities with a bias, with hidden keys, or within groups of tokens such as windows."""

from collections.abc import Sequence
from dataclasses import replace
from types import ModuleType

from torch import Tensor

from lapis_snn.graph.cost import Activity, Cost, Work
from lapis_snn.graph.nodes.attention import Affinities, Affinity, DotAffinity
from lapis_snn.nn.masking import hidden_keys

_BELOW_EVERY_SCORE = -(2**50)


class Masked(Affinities, saved=False):
    """q and k may be ``[B, groups, N, C]``. A third input, if any, holds a number for each key.

    Attributes:
        offsets: Added to the scores. It broadcasts to ``[groups, heads, N, M]``.
        hidden: Alike; the pairs whose affinity is always 0.
        padding: The number that hides a key.
    """

    offsets: Tensor
    hidden: Tensor
    padding: int | None

    def is_tokenwise(self, shape: Sequence[int]) -> bool:
        return len(shape) == 3 and self.offsets.shape[-2:] == self.hidden.shape[-2:] == (1, 1)

    def on_codes(self, q: Tensor, k: Tensor, tokens: Tensor | None = None) -> Tensor:
        return self._masked(self.scores_of_codes(q.flatten(0, -3), k.flatten(0, -3)), q, tokens)

    def on_spikes(
        self, neurons: ModuleType, q: Tensor, k: Tensor, tokens: Tensor | None = None
    ) -> Tensor:
        scores = self.scores_of_spikes(neurons, q.flatten(0, -3), k.flatten(0, -3))
        return self._masked(scores, q, tokens)

    def cost(self, *inputs: Activity) -> Cost:
        plain = super().cost(*inputs[:2])
        added = Work("membrane", self.neurons * bool(self.offsets.any()), 32)
        return replace(plain, work=[*plain.work, added, Work("comparison", self.neurons, 1)])

    def _masked(self, scores: Tensor, q: Tensor, tokens: Tensor | None) -> Tensor:
        scores = scores.unflatten(0, (len(q), q.shape[1:-2].numel())).long() + self.offsets
        scores = self._without(scores, hidden_keys(self.hidden, tokens, self.padding))
        return self.look_up(scores.flatten(0, 1)).unflatten(0, q.shape[:-2])

    def _without(self, scores: Tensor, hidden: Tensor) -> Tensor:
        raise NotImplementedError


class MaskedAffinity(Masked, Affinity):
    """Lapis, in which a bias is a delay that adds to the distance.

    Attributes:
        shifts: For each head, the bits that this sum loses before it is looked up. The table's
            last entry is for hidden keys, and lies so many octaves down that it gives 0.
    """

    shifts: Tensor

    def _without(self, scores: Tensor, hidden: Tensor) -> Tensor:
        return (scores >> self.shifts[:, None, None]).masked_fill_(
            hidden, self.octaves.shape[1] - 1
        )


class MaskedDotAffinity(Masked, DotAffinity):
    """Softmax, whose table must end in 0."""

    def _without(self, scores: Tensor, hidden: Tensor) -> Tensor:
        return scores.masked_fill_(hidden, _BELOW_EVERY_SCORE)
