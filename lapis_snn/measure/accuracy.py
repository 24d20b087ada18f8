"""The one loop that scores a model on labelled batches, as it is or under several settings."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from lapis_snn.common.batches import Batches
from lapis_snn.hosts.running import Predict, evaluating, run_window


@dataclass
class Trial:
    """A setting of a model, which holds within ``applied()``, and what the model scored under it.

    Attributes:
        hits: For each sample, whether its largest logit is its label's, and none is NaN.
    """

    applied: Callable[[], AbstractContextManager[Any]] = nullcontext
    hits: list[bool] = field(default_factory=list)
    seconds: float = 0.0


def run_trials(
    model: nn.Module, batches: Batches, trials: Sequence[Trial], predict: Predict | None
) -> None:
    """Read the data once, and let the trials take turns on each batch, in evaluation mode."""
    with evaluating(model):
        for inputs, labels in labelled(batches):
            for trial in trials:
                with trial.applied():
                    start = time.perf_counter()
                    logits = logits_of(run_window(model, inputs, predict))
                    trial.seconds += time.perf_counter() - start
                trial.hits += _hits(logits, labels).tolist()


def _hits(logits: Tensor, labels: Tensor) -> Tensor:
    if len(logits) != len(labels) or labels.min() < 0 or labels.max() >= logits.shape[1]:
        raise ValueError(
            f"the model gave logits {list(logits.shape)} for {len(labels)} labels in "
            f"{int(labels.min())}..{int(labels.max())}; pass data that fits it, or predict="
        )
    return (logits.argmax(1) == labels) & ~logits.isnan().any(1)


def accuracy_and_error(trials: Sequence[Trial], baseline: Trial) -> tuple[float, float]:
    """The trials' mean accuracy, and the standard error of its change, sample by sample."""
    *hits, before = (torch.tensor(x.hits, dtype=torch.float64) for x in (*trials, baseline))
    mean = torch.stack(hits).mean(0)
    variance = (mean - before).var(correction=0) / max(1, len(mean) - 1)
    return mean.mean().item(), variance.sqrt().item()


def listed(settings: Any) -> list[Any]:
    """The settings to try, which may be given as one, or in any collection."""
    settings = settings.tolist() if hasattr(settings, "tolist") else settings
    is_one = isinstance(settings, str) or callable(settings) or not isinstance(settings, Iterable)
    return [settings] if is_one else list(settings)


def main_result(output: Any) -> Any:
    """Of a dict of results its ``"logits"``, and of a tuple the first."""
    output = output.get("logits", output) if isinstance(output, Mapping) else output
    return output[0] if isinstance(output, tuple) else output


def logits_of(output: Any) -> Tensor:
    """``[B, classes]`` on the CPU; the move waits for a GPU to finish."""
    output = main_result(output)
    if not isinstance(output, Tensor) or output.dim() not in (2, 3):
        got = list(output.shape) if isinstance(output, Tensor) else type(output).__name__
        raise ValueError(
            f"the model gave {got}, and not logits [B, classes] or [T, B, classes]; "
            "pass predict=, a function of the model and its inputs that gives them"
        )
    return (output.float().mean(0) if output.dim() == 3 else output).cpu()


def labelled(batches: Batches) -> Iterator[tuple[Any, Tensor]]:
    """Each batch that holds a sample; there must be one."""
    samples = 0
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
            samples += len(labels)
            yield batch[0], labels
    if not samples:
        raise ValueError("batches holds no sample; is it a spent iterator?")
