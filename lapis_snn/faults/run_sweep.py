"""Measuring a model's accuracy under several rates of faults."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from lapis_snn.common.batches import Batches
from lapis_snn.faults.injection import Injection
from lapis_snn.faults.sweep_table import Row, Sweep
from lapis_snn.hosts.running import Predict, evaluating, run_window
from lapis_snn.measure.scoring import hits_of, labelled, logits_of, standard_error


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

    >>> from lapis_snn.models import lapis_vit
    >>> model = lapis_vit("tiny", image_size=8, channels=1, classes=10)
    >>> batches = [(torch.rand(4, 1, 8, 8), torch.arange(4))]
    >>> [row[:2] for row in sweep(model, batches, drop=[0.01, 0.1], jitter=0.5).rows]
    [(0.01, 0.0), (0.1, 0.0), (0.0, 0.5)]
    """
    settings = [(x, 0.0) for x in _listed(drop)] + [(0.0, x) for x in _listed(jitter)]
    trials = {x: Injection(snn, x[0], x[1], seed) for x in [(0.0, 0.0), *settings]}
    if len(trials) == 1:
        raise ValueError("there is nothing to try; pass a drop or a jitter above 0")
    by_batch = []
    with evaluating(snn):
        for inputs, labels in labelled(batches):
            hits = []
            for injection in trials.values():
                with injection.applied():
                    hits.append(hits_of(logits_of(run_window(snn, inputs, predict)), labels))
            by_batch.append(torch.stack(hits))
    if not by_batch:
        raise ValueError("batches holds no sample; is it a spent iterator?")
    right = torch.cat(by_batch, 1).double()
    faultless, *rows = (
        Row(float(lost), float(moved), own.mean().item(), standard_error(own - right[0]))
        for (lost, moved), own in zip(trials, right, strict=True)
    )
    return Sweep(faultless, tuple(rows), right.shape[1])


def _listed(shares: Any) -> list[Any]:
    if hasattr(shares, "tolist"):
        shares = shares.tolist()
    return (
        list(shares) if isinstance(shares, Iterable) and not isinstance(shares, str) else [shares]
    )
