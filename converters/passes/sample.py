"""The samples that calibration keeps of the user's batches, in bounded memory."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from lapis_snn.common.batches import (
    Batches,
    Inputs,
    concatenated,
    count_samples,
    inputs_of,
    map_tensors,
    take_samples,
    tensors_of,
)
from lapis_snn.converters.passes.padding import padded_alike
from lapis_snn.nn.text import WHOLE_TYPES

_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2


def checked_batches(batches: Batches) -> Iterator[Any]:
    """The inputs of the batches that hold a sample, with floats in float32."""
    shapes = None
    for number, batch in enumerate(padded_alike(inputs_of(batches))):
        for x in tensors_of(batch):
            if x.dim() < 2:
                raise ValueError(
                    f"a batch must be shaped [batch, ...], got {list(x.shape)}; "
                    "pass batches, such as a DataLoader, and not single samples"
                )
            if not x.is_floating_point() and x.dtype not in WHOLE_TYPES:
                raise ValueError(
                    f"batches must hold floats, scaled as the model expects, or token ids; "
                    f"got {x.dtype}"
                )
            if not x.isfinite().all():
                raise ValueError(f"batch {number} holds NaN or infinity; remove those samples")
        if count_samples(batch) == 0:
            continue
        found = map_tensors(lambda x: list(x.shape[1:]), batch)  # type: ignore[arg-type, return-value]
        shapes = shapes or found
        if found != shapes:
            raise ValueError(
                f"batch {number} has samples shaped {found}, but the first has {shapes}; "
                "a QNN takes one shape, so resize them"
            )
        yield map_tensors(lambda x: x.detach().float() if x.is_floating_point() else x, batch)
    if shapes is None:
        raise ValueError("batches holds no sample to calibrate on; is it a spent iterator?")


def keep_samples(batches: Iterable[Inputs], most: int) -> Any:
    """One batch of at most ``most`` samples, spread over all, however they were batched."""
    kept: list[Inputs] = []
    held = seen = 0
    numbers: list[Tensor] = []
    for batch in batches:
        # A loader may fill the same tensor again.
        kept.append(map_tensors(torch.clone, batch))
        numbers.append(torch.arange(seen, seen + count_samples(batch)))
        held, seen = held + len(numbers[-1]), seen + len(numbers[-1])
        if held > 2 * most:
            kept, numbers, held = *_thinned(kept, numbers, most), most
    return _thinned(kept, numbers, most)[0][0]


def spread(total: int, count: int) -> Tensor:
    """``count`` of the numbers below ``total``, in order."""
    return _chosen(torch.arange(total), count)


def _chosen(numbers: Tensor, count: int) -> Tensor:
    # Even spacing would keep a single class of data whose classes take turns.
    return (numbers.double() * _GOLDEN_RATIO).frac().argsort()[:count].sort().values


def _thinned(kept: list[Any], numbers: list[Tensor], most: int) -> tuple[list[Any], list[Tensor]]:
    chosen = _chosen(torch.cat(numbers), most)
    return [take_samples(concatenated(kept), chosen)], [torch.cat(numbers)[chosen]]
