"""Fold linear layers in a row into one, as networks of whole-number spikes expect."""

import copy
from collections import Counter
from typing import Any

import torch
from torch import nn

from lapis_snn.nn.network import Layer, QuantizedNetwork, leading_to

_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


def fold_synapses(network: QuantizedNetwork) -> QuantizedNetwork:
    """Apart, they would need neurons between them, and a rounding that the model never had.

    The second must be pointwise, and the two together must have more weights than the result.
    """
    layers: dict[str, Layer] = {}
    outputs = network.signature.outputs
    readers = Counter([*(x for inputs in network.inputs for x in inputs), *outputs])
    for layer in network.layers:
        layers[layer.name] = layer
        if not _is_pointwise(second := layer.module):
            continue
        norms, before = list[nn.Module](), layers[layer.inputs[0]]
        while readers[before.name] == 1 and type(before.module) in _NORMS:
            norms.insert(0, before.module)
            before = layers[before.inputs[0]]
        if readers[before.name] == 1 and _folds(before.module, norms, second):
            layers[layer.name] = Layer(
                layer.name, _folded(before.module, norms, second), before.inputs
            )
    return QuantizedNetwork(leading_to(outputs, layers.values()), signature=network.signature)


def _is_pointwise(layer: Any) -> bool:
    if type(layer) not in (nn.Conv1d, nn.Conv2d, nn.Conv3d):
        return type(layer) is nn.Linear
    is_padded = any(layer._reversed_padding_repeated_twice)
    return max(*layer.kernel_size, *layer.stride, layer.groups) == 1 and not is_padded


def _folds(first: Any, norms: list[nn.Module], second: Any) -> bool:
    # A batch norm works on axis 1, which a linear map need not.
    if type(first) is not type(second) or (norms and type(first) is nn.Linear):
        return False
    apart = first.weight.numel() + second.weight.numel()
    return (
        getattr(first, "groups", 1) == 1 and len(second.weight) * first.weight[0].numel() <= apart
    )


@torch.no_grad()
def _folded(first: Any, norms: list[nn.Module], second: Any) -> nn.Module:
    """The layers after ``first`` are affine, so they map its weights as they map its outputs."""
    after, places = nn.Sequential(*norms, second), [1] * (first.weight.dim() - 2)

    def mapped(rows: torch.Tensor) -> torch.Tensor:
        return after(rows.view(*rows.shape, *places)).flatten(1)

    zero = first.weight.new_zeros(1, len(first.weight))
    matrix = mapped(torch.eye(len(first.weight), device=zero.device)) - mapped(zero)
    folded = copy.deepcopy(first)
    folded.weight = nn.Parameter(torch.tensordot(matrix.T, first.weight, 1))
    folded.bias = nn.Parameter(mapped(zero if first.bias is None else first.bias[None])[0])
    setattr(folded, "out_channels" if places else "out_features", len(second.weight))
    return folded
