"""Finding the settings of token reduction that lose least for a budget of operations."""

import math
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import product
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from lapis_snn.common.batches import Batches
from lapis_snn.hosts.running import Predict, evaluating, filled_batches, run_window
from lapis_snn.measure.accuracy import listed, logits_of
from lapis_snn.nn.uncert.scores import Score
from lapis_snn.uncert.apply import UnseenTokensWarning, apply_uncert
from lapis_snn.uncert.count_operations import count_operations

_SCORES = ("attention", "difference", "uncert", "firing_rate")
# Where the first reduced block lies, as a share of the depth.
_STARTS = (1 / 4, 1 / 6, 1 / 3, 1 / 2, 0)
_MOST_DROPPING = 4
# So many pairs of a score and a mode are tried again, on the best blocks.
_FINALISTS = 3
_MOST_COUNTS, _NEAR_ENOUGH = 6, 0.01
_LEAST_KEEP = 0.01


@dataclass(frozen=True)
class Choice:
    """What `search` found. ``apply_uncert(model, **choice.options)`` puts it on the model.

    Attributes:
        keep: For each of the ``blocks``.
        operations: As a share of the unpruned model's, scoring included.
        divergence: The mean Kullback-Leibler divergence from the unpruned model's prediction.
        agreement: The share of the samples whose top class stays the same.
        options: The first five fields, with the further arguments that `search` was given.
    """

    score: Score
    mode: str
    restore: bool
    blocks: tuple[str, ...]
    keep: tuple[float, ...]
    operations: float
    divergence: float
    agreement: float
    options: dict[str, Any]

    def __str__(self) -> str:
        shares = ", ".join(f"{x:.2f} in {y}" for x, y in zip(self.keep, self.blocks, strict=True))
        return (
            f"score={self.score!r}, mode={self.mode!r}, restore={self.restore}: keep {shares}\n"
            f"{self.operations:.1%} of the operations; the same class on {self.agreement:.1%} of "
            f"the samples, and a divergence of {self.divergence:.3g}"
        )


@dataclass(frozen=True)
class _Plan:
    """Each block keeps ``share ** power``, for the one share that meets the budget."""

    score: Score
    mode: str
    restore: bool
    blocks: tuple[str, ...]
    powers: tuple[float, ...]


def search(
    model: nn.Module,
    batches: Batches,
    budget: float,
    *,
    score: Score | Iterable[Score] | None = None,
    mode: str | Iterable[str] = ("merge", "prune"),
    predict: Predict | None = None,
    **options: Any,
) -> Choice:
    """Choose the score, the mode, the blocks and their shares that change the logits least.

    It tries about 30 settings, one aspect after another, and runs each on all the batches. What it
    minimises is the divergence from the unpruned model, which needs no labels, and far fewer
    samples than accuracy would. The model is left without Uncert.

    Args:
        model: Any model that `apply_uncert` takes.
        batches: Validation inputs, or ``(inputs, labels)``. They are held in memory.
        budget: The share of the unpruned model's operations that may remain, in (0, 1).
        score: The scores to try. By default those that the model allows, but for ``"random"``.
        mode: The modes to try.
        predict: ``predict(model, inputs)`` gives the logits, if ``model(inputs)`` does not.
        **options: Further arguments of `apply_uncert`. ``blocks`` limits the choice, and
            ``restore`` fixes it.

    >>> from lapis_snn.models import lapis_vit
    >>> model = lapis_vit("tiny", image_size=8, channels=1, classes=10)
    >>> choice = search(model, [torch.rand(4, 1, 8, 8)], 0.8, score="difference", blocks=[1])
    >>> choice.blocks, choice.operations <= 0.8
    (('blocks.1',), True)
    """
    if isinstance(budget, bool) or not isinstance(budget, Real) or not 0 < float(budget) < 1:
        raise ValueError(
            f"budget is the share of the operations that may remain, in (0, 1); got {budget!r}"
        )
    if "keep" in options:
        raise ValueError("search chooses keep; leave it out")
    scores, modes = listed(_SCORES if score is None else score), listed(mode)
    restores = [options.pop("restore")] if "restore" in options else [False, True]
    blocks = options.pop("blocks", None)
    with apply_uncert(
        model, 1, score="random", blocks="all" if blocks is None else blocks, **options
    ) as handle:
        layouts = list(_layouts(handle.blocks, restores))

    with evaluating(model), warnings.catch_warnings():
        warnings.simplefilter("ignore", UnseenTokensWarning)
        trials = _Trials(model, list(filled_batches(batches)), budget, predict, options)
        for layout in layouts:
            if trials.attempt(_Plan(*pair, *layout) for pair in product(scores, modes)):
                break
        first, *others = trials.ranked()[:_FINALISTS]
        trials.attempt(_Plan(first.score, first.mode, *layout) for layout in layouts)
        best = trials.ranked()[0]
        trials.attempt(replace(best, score=other.score, mode=other.mode) for other in others)
        for at in range(len(best.blocks)) if len(best.blocks) > 1 else ():
            best = trials.ranked()[0]
            trials.attempt(_tilted(best, at, factor) for factor in (2, 0.5))
    return trials.found[trials.ranked()[0]]


def _layouts(
    blocks: tuple[str, ...], restores: list[bool]
) -> Iterator[tuple[bool, tuple[str, ...], tuple[float, ...]]]:
    """Tokens that are gone need no scoring again, so a few blocks drop them."""
    for restore, start in product(restores, _STARTS):
        later = blocks[round(start * (len(blocks) - 1)) :]
        chosen = later if restore else later[:: math.ceil(len(later) / _MOST_DROPPING)]
        yield restore, chosen, (1.0,) * len(chosen)


def _tilted(plan: _Plan, at: int, factor: float) -> _Plan:
    powers = (x * factor if place == at else x for place, x in enumerate(plan.powers))
    return replace(plan, powers=tuple(powers))


class _Trials:
    def __init__(
        self,
        model: nn.Module,
        batches: list[Any],
        budget: float,
        predict: Predict | None,
        options: dict[str, Any],
    ) -> None:
        self.model, self.batches, self.budget = model, batches, budget
        self.predict, self.options = predict, options
        self.found: dict[_Plan, Choice] = {}
        self.failed: dict[_Plan, str] = {}
        self.expected = self._log_probabilities()
        self.samples = len(self._run(batches[0]))
        self.whole, self.unit = self._operations()

    def attempt(self, plans: Iterable[_Plan]) -> bool:
        """Try each plan that is new, and tell whether any so far has met the budget."""
        for plan in plans:
            if plan not in self.found and plan not in self.failed:
                try:
                    self.found[plan] = self._try(plan)
                except ValueError as error:
                    self.failed[plan] = str(error)
        return bool(self.found)

    def ranked(self) -> list[_Plan]:
        if not self.found:
            reasons = list(self.failed.values())[-1:] or ["pass at least one score and one mode"]
            raise ValueError(f"no setting meets a budget of {self.budget:g}: {reasons[0]}")
        return sorted(self.found, key=lambda plan: self.found[plan].divergence)

    def _try(self, plan: _Plan) -> Choice:
        def keep(share: float) -> tuple[float, ...]:
            return tuple(max(_LEAST_KEEP, round(share**power, 3)) for power in plan.powers)

        own = {key: getattr(plan, key) for key in ("score", "mode", "restore", "blocks")}
        with apply_uncert(self.model, keep(0), **own, **self.options) as handle:

            def operations_at(share: float) -> float:
                handle.keep = keep(share)
                return self._operations()[0] / self.whole

            share, operations = self._largest_within_budget(operations_at)
            handle.keep = own["keep"] = keep(share)
            found = self._log_probabilities()
        divergence = (self.expected.exp() * (self.expected - found)).sum(1).mean().item()
        agreement = (found.argmax(1) == self.expected.argmax(1)).double().mean().item()
        chosen = plan.score, plan.mode, plan.restore, plan.blocks, own["keep"]
        return Choice(*chosen, operations, divergence, agreement, own | self.options)

    def _largest_within_budget(self, cost: Callable[[float], float]) -> tuple[float, float]:
        """A share and its cost, by secants, or by halving where these lead astray."""
        low, high = (0.0, cost(0.0)), (1.0, 1.0)
        if low[1] > self.budget:
            raise ValueError(
                f"{low[1]:.0%} of the {self.unit} remain even with the fewest tokens; "
                "allow more, or more blocks"
            )
        latest = low, high
        for _ in range(_MOST_COUNTS):
            if low[1] >= self.budget - _NEAR_ENOUGH:
                break
            (first, at_first), (second, at_second) = latest
            slope = (at_second - at_first) / (second - first)
            share = second + (self.budget - _NEAR_ENOUGH / 2 - at_second) / (slope or math.inf)
            share = share if low[0] < share < high[0] and slope else (low[0] + high[0]) / 2
            latest = latest[1], (share, cost(share))
            low, high = (latest[1], high) if latest[1][1] <= self.budget else (low, latest[1])
        return low

    def _run(self, inputs: Any) -> Tensor:
        return logits_of(run_window(self.model, inputs, self.predict))

    def _log_probabilities(self) -> Tensor:
        logits = torch.cat([self._run(inputs) for inputs in self.batches]).double()
        if not logits.isfinite().all():
            raise ValueError(
                "the model gave NaN or infinity on these batches; look at their values"
            )
        return logits.log_softmax(1)

    def _operations(self) -> tuple[float, str]:
        """Spikes vary little from sample to sample, and a search counts over 100 times."""
        return count_operations(self.model, self.batches[0], self.samples, self.predict, most=1)
