"""Measuring a model under several scores and shares of tokens."""

import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from lapis_snn.common.batches import Batches
from lapis_snn.common.counts import check_count
from lapis_snn.hosts.running import Predict, evaluating, run_window, to_model_device
from lapis_snn.measure.scoring import hits_of, labelled, logits_of, standard_error
from lapis_snn.nn.uncert.ranking import Ranking, Score
from lapis_snn.nn.uncert.selection import check_keep
from lapis_snn.uncert.apply import apply_uncert
from lapis_snn.uncert.count_operations import count_operations, unit_of
from lapis_snn.uncert.handle import Handle, Settings
from lapis_snn.uncert.sweep_table import Row, Sweep


@dataclass
class _Trial:
    """One row of the table while it is measured; ``runs`` has the settings of each seed."""

    score: str
    runs: list[Settings]
    hits: list[Tensor] = field(default_factory=list)
    seconds: float = 0.0
    operations: float = 0.0

    def row(self, unpruned: "_Trial") -> Row:
        hits = torch.cat(self.hits, 1).double()
        changes = hits.mean(0) - torch.cat(unpruned.hits, 1)[0].double()
        error = standard_error(changes)
        by_seed = tuple(hits.mean(1).tolist())
        accuracy, seconds = hits.mean().item(), self.seconds / hits.numel()
        return Row(
            self.score, self.runs[0].keep, accuracy, error, by_seed, self.operations, seconds
        )


def sweep(
    model: nn.Module,
    batches: Batches,
    *,
    keep: float | Iterable[float] = (0.8, 0.5, 0.25),
    score: Score | Iterable[Score] = ("uncert", "random", "firing_rate"),
    seeds: int = 3,
    predict: Predict | None = None,
    **options: Any,
) -> Sweep:
    """Measure the accuracy, operations and wall time of a whole model, unpruned and pruned.

    The data is read once, and the settings take turns on each batch. The model runs in evaluation
    mode, its neurons are reset before each pass, and it is left without Uncert.

    Args:
        model: Any model that `apply_uncert` takes.
        batches: An iterable of ``(inputs, labels)``. Do not choose settings on a test set.
        keep: The shares of tokens to try.
        score: The scores to try.
        seeds: How many times ``"random"`` is drawn.
        predict: ``predict(model, inputs)`` gives the logits, if ``model(inputs)`` does not.
            Logits ``[T, B, classes]`` are averaged over T.
        **options: Further arguments of `apply_uncert`, such as ``blocks`` or ``mode``.

    >>> from lapis_snn.models import lapis_vit
    >>> model = lapis_vit("tiny", image_size=8, channels=1, classes=10)
    >>> batches = [(torch.rand(4, 1, 8, 8), torch.arange(4))]
    >>> [(row.score, row.keep) for row in sweep(model, batches, keep=0.5).rows]
    [('uncert', 0.5), ('random', 0.5), ('firing_rate', 0.5)]
    """
    listed: Any = keep if isinstance(keep, Iterable) and not isinstance(keep, str) else [keep]
    keeps = [check_keep(share) for share in listed]
    scores = [score] if isinstance(score, str) or callable(score) else list(score)
    if not keeps or not scores:
        raise ValueError("there is nothing to try; pass at least one keep and one score")
    check_count("seeds", seeds)
    # If any score needs the head, it must be found and checked.
    neediest = max(scores, key=lambda each: Ranking(each, 0, 0).needs_head)

    def run(inputs: Tensor) -> Tensor:
        return logits_of(run_window(model, inputs, predict))

    with apply_uncert(model, 1, score=neediest, **options) as handle, evaluating(model):
        unpruned = _Trial("unpruned", [handle._settings])
        trials = [unpruned, *_trials(handle._settings, keeps, scores, seeds)]
        for inputs, labels in labelled(batches):
            inputs = to_model_device(model, inputs)
            for trial in trials:
                if not trial.hits:
                    handle._change(trial.runs[0])
                    trial.operations = count_operations(model, run, inputs, len(labels))
                    # Kernels are compiled and memory is claimed before the clock runs.
                    run(inputs)
                _measure(trial, handle, run, inputs, labels)
        if not unpruned.hits:
            raise ValueError("batches holds no sample; is it a spent iterator?")
    whole, *rows = (trial.row(unpruned) for trial in trials)
    samples = sum(hits.shape[1] for hits in unpruned.hits)
    return Sweep(whole, tuple(rows), handle.blocks, samples, unit_of(model))


def _trials(
    base: Settings, keeps: list[float], scores: list[Score], seeds: int
) -> Iterator[_Trial]:
    names = [x if isinstance(x, str) else getattr(x, "__name__", type(x).__name__) for x in scores]
    for keep in keeps:
        for at, (name, score) in enumerate(zip(names, scores, strict=True)):
            rankings = [
                replace(base.ranking, score=score, seed=int(base.ranking.seed) + draw)
                for draw in range(seeds if score == "random" else 1)
            ]
            label = f"{name} {names[: at + 1].count(name)}" if names.count(name) > 1 else name
            yield _Trial(label, [replace(base, keep=keep, ranking=each) for each in rankings])


def _measure(
    trial: _Trial, handle: Handle, run: Callable[[Tensor], Tensor], inputs: Tensor, labels: Tensor
) -> None:
    hits = []
    for settings in trial.runs:
        handle._change(settings)
        start = time.perf_counter()
        logits = run(inputs)
        trial.seconds += time.perf_counter() - start
        hits.append(hits_of(logits, labels))
    trial.hits.append(torch.stack(hits))
