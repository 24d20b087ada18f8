"""Padded sentences: one length for all, and results and statistics that leave the padding out."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from lapis_snn.common.batches import MASK_KEYWORD, call_with, map_tensors
from lapis_snn.converters.rules.softmax import SoftmaxAttention
from lapis_snn.nn.network import QuantizedNetwork
from lapis_snn.nn.signature import last_step, mapped, tensors_in
from lapis_snn.nn.text import Tokens

# The share of a result's size by which sums in another order may differ.
_NOISE = 1e-4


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


def with_exact_padding(model: nn.Module, network: QuantizedNetwork, batch: Any) -> QuantizedNetwork:
    """Let a trace pad shorter sentences only if it then gives what ``model`` does without padding.

    The results for each token are cut back to the sentences' length.
    """
    readers = {key: network[name] for key, name in network.signature.inputs.items() if name}
    entries = [x for x in readers.values() if isinstance(x, Tokens) and x.pads]
    if not entries:
        return network
    length = batch[MASK_KEYWORD].shape[1]
    padded = [key for key, x in batch.items() if _is_sentences(x) and x.shape[1] == length]
    batch = batch | {MASK_KEYWORD: torch.ones_like(batch[MASK_KEYWORD])}
    verdicts = set()
    for shorter in {length - 1, length // 2, 1} - {0, length}:
        short = batch | {key: batch[key][:, :shorter] for key in padded}
        # Where the model itself fails, padding has no result to change.
        with contextlib.suppress(RuntimeError, ValueError, IndexError, AssertionError):
            wanted = tensors_in(call_with(model, map_tensors(torch.clone, short)))
            pairs = zip(tensors_in(network(short)), wanted, strict=True)
            verdicts.add(tuple(_token_axes(*pair, length - shorter) for pair in pairs))

    is_exact = len(verdicts) <= 1 and not any(None in axes for axes in verdicts)
    for key, entry in readers.items():
        if entry in entries:
            entry.pads = is_exact and key in padded
    if is_exact:
        each = iter(verdicts.pop() if verdicts else ())

        def unpadded(returns: Any) -> Any:
            for axis in next(each, None) or ():
                returns = last_step("unpad", axis, returns)
            return returns

        returns = mapped(network.signature.returns, unpadded)
        network.signature = replace(
            network.signature, returns=returns, padded=padded, length=length
        )
    return network


def _token_axes(found: Tensor, wanted: Tensor, missing: int) -> tuple[int, ...] | None:
    """Where to cut ``missing`` places off ``found`` to get ``wanted``; None if that cannot be."""
    if found.dim() != wanted.dim():
        return None
    axes = tuple(x for x in range(-found.dim(), 0) if found.shape[x] != wanted.shape[x])
    if any(found.shape[axis] - wanted.shape[axis] != missing for axis in axes):
        return None
    cut, noise = found[tuple(map(slice, wanted.shape))], _NOISE * wanted.nan_to_num(0, 0, 0).abs()
    return axes if not wanted.numel() or cut.allclose(wanted, 0, noise.max().item(), True) else None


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
