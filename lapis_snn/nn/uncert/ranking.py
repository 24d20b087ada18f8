"""The scores by which tokens are ranked."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral

import torch
from torch import Tensor

from lapis_snn.functional.uncert import check_lam, evidence, over_time, uncertainty
from lapis_snn.nn.uncert.difference import Sites, difference

Score = str | Callable[..., Tensor]

SCORES = ("uncert", "mean", "std", "firing_rate", "random", "attention", "difference")
_WORD = 2**32 - 1


class Tokens(ABC):
    """What a score may ask about the tokens of a batch. Only what it asks is computed."""

    @abstractmethod
    def values(self) -> Tensor:
        """``[T, B, N, C]``."""

    @abstractmethod
    def logits(self) -> Tensor:
        """``[T, B, N, classes]``."""

    @abstractmethod
    def spike_counts(self) -> Tensor:
        """``[B, N]``."""

    @abstractmethod
    def states(self) -> Tensor:
        """What neighbours are compared by: ``values``, or the codes as a single step."""

    def changes(self) -> Tensor:
        """How much each token changes over the steps, ``[B, N]``. A first spike is one change."""
        return self.spike_counts()

    def attention(self) -> Tensor:
        """How much each token gets in the block that it enters, ``[B, N]``."""
        raise ValueError(
            'score="attention" needs a block whose attention is known; use apply_uncert on a whole '
            "model, or choose another score"
        )

    def uncertain(self, of_mean: float, of_deviation: float) -> Tensor:
        """A weighted sum of the uncertainty's mean and deviation over the steps, ``[B, N]``."""
        return over_time(self.uncertainty(), of_mean, of_deviation)

    def uncertainty(self) -> Tensor:
        """``[T, B, N]``."""
        logits = self.logits()
        return uncertainty(evidence(logits), logits.shape[3])


@dataclass(frozen=True)
class Ranking:
    """A score with its settings: ``ranking(tokens, sites)`` is ``[B, N]``, and higher is kept."""

    score: Score
    lam: float
    seed: int

    def __post_init__(self) -> None:
        check_lam(self.lam)
        if isinstance(self.seed, bool) or not isinstance(self.seed, Integral):
            raise ValueError(f"seed must be a whole number, got {self.seed!r}")
        named = isinstance(self.score, str) and self.score in SCORES
        if not named and not (_takes(self.score, 1) or _takes(self.score, 2)):
            raise ValueError(
                f"score must be one of {', '.join(SCORES)}, or a function of (tokens) or of "
                f"(tokens, logits) that returns [batch, tokens]; got {self.score!r}"
            )

    @property
    def needs_head(self) -> bool:
        if callable(self.score):
            return not _takes(self.score, 1)
        return self.score in ("uncert", "mean", "std")

    @torch.no_grad()
    def __call__(self, tokens: Tokens, sites: Sites) -> Tensor:
        if callable(self.score):
            values = tokens.values()
            scores = self.score(values, tokens.logits()) if self.needs_head else self.score(values)
            return _checked(scores, values)
        if self.score == "attention":
            return tokens.attention()
        if self.score == "difference":
            return difference(tokens.states(), tokens.changes(), sites)
        if self.score == "firing_rate":
            return tokens.spike_counts()
        if self.score == "random":
            return _random(tokens.spike_counts(), int(self.seed))
        weights = {"uncert": (1, self.lam), "mean": (1, 0), "std": (0, 1)}[self.score]
        return tokens.uncertain(*weights)


def _takes(function: object, arguments: int) -> bool:
    if not callable(function):
        return False
    try:
        forward = function.forward if isinstance(function, torch.nn.Module) else function
        inspect.signature(forward).bind(*[None] * arguments)
    except (TypeError, ValueError):
        return False
    return True


def _checked(scores: object, tokens: Tensor) -> Tensor:
    if not isinstance(scores, Tensor) or scores.shape != tokens.shape[1:3]:
        got = list(scores.shape) if isinstance(scores, Tensor) else type(scores).__name__
        raise ValueError(
            f"score must return one number a token, shaped {list(tokens.shape[1:3])}, for tokens "
            f"{list(tokens.shape)}; got {got}"
        )
    return scores.to(tokens.device, scores.dtype if scores.is_floating_point() else torch.float64)


def _random(counts: Tensor, seed: int) -> Tensor:
    """Numbers in 0..1, from the seed and the sample: a generator would depend on the batch."""
    places = torch.arange(counts.shape[1], device=counts.device)
    whole = counts.float().nan_to_num(0).clamp(0, 2**24).round().long()
    fingerprint = _scramble(_scramble(places) + whole).sum(1, keepdim=True)
    stream = _scramble(_scramble(fingerprint + (seed >> 32 & _WORD)) + (seed & _WORD))
    return (_scramble(stream ^ _scramble(places + 1)) >> 8).float() / 2**24


def _scramble(x: Tensor) -> Tensor:
    """Mix the low 32 bits, so that each bit of the result depends on all of them."""
    x = x & _WORD
    for _ in range(2):
        x = (x ^ x >> 16) * 0x45D9F3B & _WORD
    return x ^ x >> 16
