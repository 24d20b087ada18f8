"""How much an error in each value matters to the network's results."""

from collections.abc import Collection, Iterable, Iterator

import torch
from torch import Tensor

from lapis_snn.common.batches import Inputs, map_tensors
from lapis_snn.nn.network import Layer, Network

# Among fewer values, chance alone makes some samples much larger than others.
_FEWEST_TO_BE_ODD = 256


def measure_importance(
    network: Network[Layer], pieces: Iterable[Inputs], names: Collection[str]
) -> dict[str, Tensor]:
    """The sums of the `squared_gradients`, each with a mean of 1."""
    totals: dict[str, Tensor] = {}
    for squares in squared_gradients(network, pieces, names):
        totals = {name: x + totals.get(name, 0) for name, x in squares.items()}
    return {name: _around_one(total) for name, total in totals.items()}


def squared_gradients(
    network: Network[Layer], pieces: Iterable[Inputs], names: Collection[str]
) -> Iterator[dict[str, Tensor]]:
    """For each piece and named layer, the results' squared gradient, shaped like a batch of one.

    The results are summed with random signs, so that each counts alike.
    """
    random, outputs = torch.Generator().manual_seed(0), network.signature.outputs
    for piece in pieces:
        with torch.enable_grad():
            values = {}
            for (name, _, _), x in network.trace(map_tensors(torch.clone, piece)):
                if name in names or name in outputs:
                    values[name] = x.requires_grad_()
            signs = [torch.randn(values[k].shape, generator=random).sign() for k in outputs]
            loss = sum(
                (values[k] * sign.to(values[k])).sum()
                for k, sign in zip(outputs, signs, strict=True)
            )
            gradients = torch.autograd.grad(loss, [values[name] for name in names])  # type: ignore[arg-type]
        squares = (x.double().square().sum(0, keepdim=True) for x in gradients)
        yield dict(zip(names, squares, strict=True))


def of_channels(importance: Tensor, axis: int | None) -> Tensor:
    """``[channels]``, with a mean of 1. Few samples measure it, so none counts for nothing."""
    return 0.05 + 0.95 * _around_one(as_rows(importance, axis).mean(0))


def of_places(importance: Tensor, axis: int | None) -> Tensor:
    """``[places]``, with a mean of 1. A class token can weigh as much as all the others."""
    return (1 + _around_one(as_rows(importance, axis).mean(1))) / 2


def of_samples(values: Tensor) -> Tensor:
    """``[samples]``: 1, but less for the odd sample whose values are far larger than the others'.

    Such a sample would otherwise decide every mean and every squared error on its own.
    """
    if values[0].numel() < _FEWEST_TO_BE_ODD:
        return values.new_ones(len(values))
    energies = torch.linalg.vector_norm(values.flatten(1), dim=1).square()
    return (4 * energies.median() / energies).nan_to_num(1, 1).clamp(1e-6, 1)


def as_rows(x: Tensor, axis: int | None) -> Tensor:
    return x.reshape(-1, 1) if axis is None else x.movedim(axis, -1).flatten(0, -2)


def _around_one(x: Tensor) -> Tensor:
    return (x / x.mean()).nan_to_num(1, 1).float()
