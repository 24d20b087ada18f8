"""Scoring any model's output on labelled batches, as the sweeps do."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from lapis_snn.common.batches import Batches


def hits_of(logits: Tensor, labels: Tensor) -> Tensor:
    """For each sample, whether its largest logit is its label's."""
    if len(logits) != len(labels) or labels.min() < 0 or labels.max() >= logits.shape[1]:
        raise ValueError(
            f"the model gave logits {list(logits.shape)} for {len(labels)} labels in "
            f"{int(labels.min())}..{int(labels.max())}; pass data that fits it, or predict="
        )
    return (logits.argmax(1) == labels) & ~logits.isnan().any(1)


def standard_error(values: Tensor) -> float:
    """Of the mean of ``values``."""
    return (values.var(correction=0) / max(1, len(values) - 1)).sqrt().item()


def logits_of(output: Any) -> Tensor:
    """``[B, classes]`` on the CPU; the move waits for a GPU to finish."""
    output = output.get("logits", output) if isinstance(output, Mapping) else output
    output = output[0] if isinstance(output, tuple) else output
    if not isinstance(output, Tensor) or output.dim() not in (2, 3):
        got = list(output.shape) if isinstance(output, Tensor) else type(output).__name__
        raise ValueError(
            f"the model gave {got}, and not logits [B, classes] or [T, B, classes]; "
            "pass predict=, a function of the model and its inputs that gives them"
        )
    return (output.float().mean(0) if output.dim() == 3 else output).cpu()


def labelled(batches: Batches) -> Iterator[tuple[Any, Tensor]]:
    for batch in batches:
        if not (
            isinstance(batch, tuple | list)
            and len(batch) >= 2
            and isinstance(batch[0], Tensor | Mapping)
        ):
            raise ValueError(
                "each batch must be (inputs, labels); pass a DataLoader, or [(inputs, labels)]"
            )
        labels = torch.as_tensor(batch[1]).cpu()
        if labels.dim() != 1:
            raise ValueError(
                f"labels must be one class number a sample, shaped [B], got {list(labels.shape)}; "
                "pass batches, not samples, and take the argmax of one-hot labels"
            )
        if len(labels):
            yield batch[0], labels
