"""Measuring a model under several scores and shares of tokens."""

import itertools
import statistics
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from torch import nn

from lapis_snn.common.batches import Batches
from lapis_snn.common.counts import check_count
from lapis_snn.hosts.running import Predict, evaluating, run_window
from lapis_snn.measure.accuracy import Trial, accuracy_and_error, labelled, listed, run_trials
from lapis_snn.nn.uncert.scores import Score, make_score
from lapis_snn.nn.uncert.selection import check_keep
from lapis_snn.uncert.apply import apply_uncert
from lapis_snn.uncert.count_operations import count_operations
from lapis_snn.uncert.handle import Handle, Settings
from lapis_snn.uncert.sweep_table import Row, Sweep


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

    >>> import torch
    >>> from lapis_snn.models import lapis_vit
    >>> model = lapis_vit("tiny", image_size=8, channels=1, classes=10)
    >>> batches = [(torch.rand(4, 1, 8, 8), torch.arange(4))]
    >>> [(row.score, row.keep) for row in sweep(model, batches, keep=0.5).rows]
    [('uncert', 0.5), ('random', 0.5), ('firing_rate', 0.5)]
    """
    keeps, scores = [check_keep(share) for share in listed(keep)], listed(score)
    if not keeps or not scores:
        raise ValueError("there is nothing to try; pass at least one keep and one score")
    check_count("seeds", seeds)
    # If any score needs the head, it must be found and checked.
    neediest = max(scores, key=lambda each: make_score(each, 0, 0).reads == "logits")

    with apply_uncert(model, 1, score=neediest, **options) as handle, evaluating(model):
        inputs, labels = first = next(each_batch := labelled(batches))
        plans = []
        for name, runs in list(_settings(handle._settings, keeps, scores, seeds)):
            with _under(handle, runs[0]):
                operations, unit = count_operations(model, inputs, len(labels), predict)
                # Kernels are compiled and memory is claimed before the clock runs.
                run_window(model, inputs, predict)
            trials = [Trial(partial(_under, handle, settings)) for settings in runs]
            plans.append((name, runs[0].keep, operations, trials))
        every = [trial for *_, trials in plans for trial in trials]
        run_trials(model, itertools.chain([first], each_batch), every, predict)
    unpruned, *rows = (_row(*plan, every[0]) for plan in plans)
    return Sweep(unpruned, tuple(rows), handle.blocks, len(every[0].hits), unit)


def _settings(
    base: Settings, keeps: list[float], scores: list[Score], seeds: int
) -> Iterator[tuple[str, list[Settings]]]:
    """Each row's name, and its settings for each seed."""
    yield "unpruned", [base]
    names = [x if isinstance(x, str) else getattr(x, "__name__", type(x).__name__) for x in scores]
    for keep in keeps:
        for at, (name, score) in enumerate(zip(names, scores, strict=True)):
            label = f"{name} {names[: at + 1].count(name)}" if names.count(name) > 1 else name
            draws = range(seeds if score == "random" else 1)
            yield label, [replace(base, keep=keep, score=score, seed=base.seed + x) for x in draws]


@contextmanager
def _under(handle: Handle, settings: Settings) -> Iterator[None]:
    handle._change(settings)
    yield


def _row(name: str, keep: float, operations: float, trials: list[Trial], unpruned: Trial) -> Row:
    by_seed = tuple(statistics.fmean(trial.hits) for trial in trials)
    seconds = statistics.fmean(trial.seconds for trial in trials) / len(unpruned.hits)
    return Row(name, keep, *accuracy_and_error(trials, unpruned), by_seed, operations, seconds)
