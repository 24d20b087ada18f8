"""Padded sentences: one length for all, and statistics that leave the padding out."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from lapis_snn.common.batches import MASK_KEYWORD
from lapis_snn.converters.rules.softmax import SoftmaxAttention
from lapis_snn.nn.network import QuantizedNetwork


def padded_alike(batches: Iterator[Any]) -> Iterator[Any]:
    """Batches of a tokenizer, filled up with zeros to the longest of them. Others pass."""
    for first in batches:
        if not isinstance(first, Mapping) or not all(
            map(_is_sentences, [first.get(MASK_KEYWORD), *first.values()])
        ):
            yield first
            continue
        # Token ids take little memory.
        held = [first, *batches]
        longest = max(x.shape[-1] for batch in held for x in batch.values())
        for batch in held:
            yield {
                key: torch.nn.functional.pad(x, [0, longest - x.shape[-1]])
                for key, x in batch.items()
            }


def _is_sentences(x: Tensor | None) -> bool:
    return x is not None and x.dim() == 2 and not x.is_floating_point()


def without_padding(
    network: QuantizedNetwork, inputs: Mapping[str, Tensor]
) -> Callable[[Tensor], Tensor]:
    """A function that puts copies of a sentence's own tokens where ``[B, N, C]`` has padding."""
    masks = {
        (layer.inputs[3], layer.module.masking.padding)
        for layer in network.layers
        if isinstance(layer.module, SoftmaxAttention) and len(layer.inputs) > 3
    }
    # With two masks, a layer's shape does not tell which of them is its own.
    if len(masks) != 1:
        return lambda x: x
    [(name, padding)] = masks
    hidden = inputs[name].eq(padding or 0)
    places = torch.arange(hidden.shape[1], device=hidden.device)
    turns = places % (~hidden).sum(1, keepdim=True).clamp(min=1)
    places = hidden.long().argsort(dim=1, stable=True).gather(1, turns).where(hidden, places)
    samples = torch.arange(len(places), device=places.device)[:, None]
    return lambda x: x[samples, places] if x.dim() == 3 and x.shape[:2] == places.shape else x
