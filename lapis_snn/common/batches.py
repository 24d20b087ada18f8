"""The inputs among whatever a user passes as batches: one tensor, or a dict of them by keyword."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

# With an input of this name, as Hugging Face has it, zeros after a sentence are padding.
MASK_KEYWORD = "attention_mask"

Batches = Iterable[Any]
Inputs = Tensor | Mapping[str, Tensor]


def inputs_of(batches: Batches) -> Iterator[Any]:
    """Yield each batch's inputs, of an iterable of inputs or of ``(inputs, labels)``."""
    return (inputs for inputs, _ in with_labels(batches))


def with_labels(batches: Batches) -> Iterator[tuple[Any, Any]]:
    """Yield each batch's inputs, with its labels or None.

    A lone tensor or dict is one batch: iterating over it would give samples or keywords.
    """
    try:
        each = iter([batches] if isinstance(batches, Tensor | Mapping) else batches)
    except TypeError as error:
        raise ValueError(
            "batches must be an iterable of inputs, such as a DataLoader or a list; "
            f"got {type(batches).__name__}"
        ) from error
    for batch in each:
        inputs = batch[0] if isinstance(batch, tuple | list) and batch else batch
        parts = list(inputs.values()) if isinstance(inputs, Mapping) and inputs else [inputs]
        if strangers := [x for x in parts if not isinstance(x, Tensor)]:
            raise ValueError(
                "each batch must be a tensor, a dict of tensors or (inputs, labels), "
                f"got {type(strangers[0]).__name__}"
            )
        labels = batch[1] if isinstance(batch, tuple | list) and len(batch) > 1 else None
        yield inputs if isinstance(inputs, Tensor) else dict(inputs), labels


def tensors_of(x: Inputs) -> list[Tensor]:
    return [x] if isinstance(x, Tensor) else list(x.values())


def map_tensors(function: Callable[[Tensor], Tensor], x: Inputs) -> Any:
    return function(x) if isinstance(x, Tensor) else {key: function(x[key]) for key in x}


def to_device(x: Inputs, device: torch.device) -> Any:
    return map_tensors(lambda tensor: tensor.to(device), x)


def count_samples(x: Inputs) -> int:
    counts = {len(tensor) for tensor in tensors_of(x)}
    if len(counts) > 1:
        raise ValueError(f"the inputs of a batch must hold as many samples, got {sorted(counts)}")
    return counts.pop()


def take_samples(x: Inputs, which: slice | Tensor) -> Any:
    return map_tensors(lambda tensor: tensor[which], x)


def split_samples(x: Inputs, size: int) -> list[Any]:
    """Pieces of ``size`` samples. A batch of none is one piece."""
    return [take_samples(x, slice(at, at + size)) for at in range(0, count_samples(x) or 1, size)]


def concatenated(batches: list[Any]) -> Any:
    if isinstance(batches[0], Tensor):
        return torch.cat(batches)
    return {key: torch.cat([x[key] for x in batches]) for key in batches[0]}


def call_with(model: Callable[..., Any], x: Inputs) -> Any:
    return model(x) if isinstance(x, Tensor) else model(**x)


def real_tokens(x: Inputs, result: Tensor) -> Tensor | None:
    """Where a result for each token is not that of padding, if ``x`` has a mask that says so."""
    mask = x.get(MASK_KEYWORD) if isinstance(x, Mapping) else None
    if mask is None or mask.dim() != 2 or result.dim() < 3 or result.shape[:2] != mask.shape:
        return None
    return mask.bool().view(*mask.shape, *[1] * (result.dim() - 2))


def nan_samples(x: Inputs) -> Tensor:
    """For each sample, whether it holds a NaN."""
    rows = (tensor[..., None].flatten(1) for tensor in tensors_of(x))
    # The largest value is a NaN if any is, and takes one quick pass to find.
    rows = (y.amax(1, True) if y.is_floating_point() and y.shape[1] else y for y in rows)
    return torch.stack([y.isnan().any(1) for y in rows]).any(0)


def refuse_nan(x: Inputs) -> None:
    if nan_samples(x).any():
        raise ValueError("the input holds NaN, for which there is no spike; remove it first")


def cpu_by_default() -> contextlib.AbstractContextManager[Any]:
    """Undo ``torch.set_default_device`` for a while. That slows every call, so only if needed."""
    return contextlib.nullcontext() if torch.empty(0).is_cpu else torch.device("cpu")
