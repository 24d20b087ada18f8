"""Measuring a model's accuracy under several rates of faults."""

from collections.abc import Iterable

from torch import nn

from lapis_snn.common.batches import Batches
from lapis_snn.faults.injection import Injection
from lapis_snn.faults.sweep_table import Row, Sweep
from lapis_snn.hosts.running import Predict
from lapis_snn.measure.accuracy import Trial, accuracy_and_error, listed, run_trials


def sweep(
    snn: nn.Module,
    batches: Batches,
    *,
    drop: float | Iterable[float] = (0.001, 0.01, 0.05),
    jitter: float | Iterable[float] = (0.01, 0.1, 0.5),
    seed: int = 0,
    predict: Predict | None = None,
) -> Sweep:
    """Measure the accuracy without faults, under each ``drop`` alone, and under each ``jitter``.

    The data is read once. Each row is what `inject` would give with the same seed.

    Args:
        snn: Whatever `inject` takes. It runs in evaluation mode, from rest.
        batches: An iterable of ``(inputs, labels)``.
        drop: The shares of lost spikes to try; ``()`` for none.
        jitter: The shares of moved spikes to try.
        seed: Of the faults.
        predict: ``predict(snn, inputs)`` gives the logits, if ``snn(inputs)`` does not.
            Logits ``[T, B, classes]`` are averaged over T.

    >>> import torch
    >>> from lapis_snn.models import lapis_vit
    >>> model = lapis_vit("tiny", image_size=8, channels=1, classes=10)
    >>> batches = [(torch.rand(4, 1, 8, 8), torch.arange(4))]
    >>> [row[:2] for row in sweep(model, batches, drop=[0.01, 0.1], jitter=0.5).rows]
    [(0.01, 0.0), (0.1, 0.0), (0.0, 0.5)]
    """
    settings = [(x, 0.0) for x in listed(drop)] + [(0.0, x) for x in listed(jitter)]
    trials = {x: Trial(Injection(snn, x[0], x[1], seed).applied) for x in [(0.0, 0.0), *settings]}
    if len(trials) == 1:
        raise ValueError("there is nothing to try; pass a drop or a jitter above 0")
    run_trials(snn, batches, list(trials.values()), predict)
    faultless, *rows = (
        Row(float(lost), float(moved), *accuracy_and_error([trial], trials[0, 0]))
        for (lost, moved), trial in trials.items()
    )
    return Sweep(faultless, tuple(rows), len(trials[0, 0].hits))
