"""The scores by which tokens are ranked. Defining a subclass of `TokenScore` registers it."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from lapis_snn.functional.uncert import check_lam
from lapis_snn.nn.uncert.tokens import Tokens

#: A registered name, or a user's function.
Score = str | Callable[..., Tensor]

SCORES: dict[str, type["TokenScore"]] = {}
_WORD = 2**32 - 1


@dataclass
class TokenScore:
    """A way to rank tokens: ``class Mine(TokenScore, name="mine")`` allows ``score="mine"``.

    Attributes:
        reads: What a one-spike network must provide. With ``"logits"``, a head reads each token.
            With ``"keys"``, the tokens are the codes from which the block makes its keys, and
            ``"attention"`` adds its affinities. ``"spikes"`` are those that a mean-pooled head
            would read, or else the same codes.
    """

    lam: float
    seed: int
    reads = "spikes"

    def __init_subclass__(cls, name: str = "") -> None:
        if name and SCORES.setdefault(name, cls).__module__ != cls.__module__:
            raise ValueError(f"there is a score {name!r} already; choose another name")
        SCORES.update({name: cls} if name else {})

    def rank(self, tokens: Tokens) -> Tensor:
        """One number for each token, ``[B, N]``. The highest are kept."""
        raise NotImplementedError

    def work(self, values: int, top: int) -> list[tuple[Any, ...]]:
        """The fields of each `Work` that it does on so many codes up to ``top``, for the energy."""
        return []

    def __call__(self, tokens: Tokens) -> Tensor:
        with torch.no_grad():
            scores, shape = self.rank(tokens), tokens.places.shape
        if not isinstance(scores, Tensor) or scores.shape != shape:
            got = list(scores.shape) if isinstance(scores, Tensor) else type(scores).__name__
            raise ValueError(
                f"score must return one number a token, shaped {list(shape)}; got {got}"
            )
        return scores.to(tokens.x.device)


class Uncert(TokenScore, name="uncert"):
    reads = "logits"

    def rank(self, tokens: Tokens) -> Tensor:
        return tokens.uncertainty(1, self.lam)


class MeanUncertainty(Uncert, name="mean"):
    def rank(self, tokens: Tokens) -> Tensor:
        return tokens.uncertainty(1, 0)


class DeviationOfUncertainty(Uncert, name="std"):
    def rank(self, tokens: Tokens) -> Tensor:
        return tokens.uncertainty(0, 1)


class FiringRate(TokenScore, name="firing_rate"):
    def rank(self, tokens: Tokens) -> Tensor:
        return tokens.spike_counts()


class Random(TokenScore, name="random"):
    def rank(self, tokens: Tokens) -> Tensor:
        """Numbers in 0..1, from the seed and the sample: a generator would depend on the batch."""
        whole = tokens.spike_counts().float().nan_to_num(0).clamp(0, 2**24).round().long()
        places = torch.arange(whole.shape[1], device=whole.device)
        fingerprint = _scramble(_scramble(places) + whole).sum(1, keepdim=True)
        stream = _scramble(_scramble(fingerprint + (self.seed >> 32 & _WORD)) + (self.seed & _WORD))
        return (_scramble(stream ^ _scramble(places + 1)) >> 8).float() / 2**24


class Attention(TokenScore, name="attention"):
    reads = "attention"

    def rank(self, tokens: Tokens) -> Tensor:
        return tokens.attention()


class _Function(TokenScore):
    def __init__(self, function: Callable[..., Tensor]) -> None:
        self.function, self.reads = function, "spikes" if _takes(function, 1) else "logits"

    def rank(self, tokens: Tokens) -> Tensor:
        logits = [tokens.logits()] if self.reads == "logits" else []
        return self.function(tokens.values(), *logits)


def make_score(score: Score, lam: float, seed: int) -> TokenScore:
    """The score that `apply_uncert`'s arguments of these names ask for."""
    check_lam(lam)
    if isinstance(seed, bool) or not isinstance(seed, Integral):
        raise ValueError(f"seed must be a whole number, got {seed!r}")
    if isinstance(score, str) and score in SCORES:
        return SCORES[score](lam, int(seed))
    if callable(score) and (_takes(score, 1) or _takes(score, 2)):
        return _Function(score)
    raise ValueError(
        f"score must be one of {', '.join(SCORES)}, or a function of (tokens) or of "
        f"(tokens, logits) that returns [batch, tokens]; got {score!r}"
    )


def _takes(function: Callable[..., Any], arguments: int) -> bool:
    try:
        forward = function.forward if isinstance(function, torch.nn.Module) else function
        inspect.signature(forward).bind(*[None] * arguments)
    except (TypeError, ValueError):
        return False
    return True


def _scramble(x: Tensor) -> Tensor:
    """Mix the low 32 bits, so that each bit of the result depends on all of them."""
    x = x & _WORD
    for _ in range(2):
        x = (x ^ x >> 16) * 0x45D9F3B & _WORD
    return x ^ x >> 16
