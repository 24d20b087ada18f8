"""Neurons for the ReLUs of a residual stream, for a chip on which only spikes travel."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from lapis_snn.converters.rules.pool import MAX_POOLS
from lapis_snn.nn import Quantizer, wiring
from lapis_snn.nn.network import Layer, QuantizedNetwork, leading_to

# Behind batch norm, a value rarely lies further than this many deviations above its mean.
_DEVIATIONS = 3.5
_KEEP_THE_RANGE = (
    *(wiring.Add, wiring.Concat, wiring.Permute, wiring.Reshape),
    *(nn.ReLU, *MAX_POOLS),
)


def with_stream_neurons(network: QuantizedNetwork) -> QuantizedNetwork:
    """Replace each ReLU that `quantize` left unrounded by a `Quantizer`.

    Most have a twin, whose spikes the next synapses read. For the others, the batch norm before
    them or the neurons behind them give a range. One that has none of these stays.
    """
    layers: dict[str, Layer] = {}
    twins: dict[str, str] = {}
    named = {layer.name: layer for layer in network.layers}
    for layer in network.layers:
        name, module, inputs = layer._replace(inputs=tuple(twins.get(x, x) for x in layer.inputs))
        if type(module) is nn.ReLU:
            twin = layers.get(name.removesuffix(".stream"))
            if twin and isinstance(twin.module, Quantizer) and twin.inputs == inputs:
                twins[name] = twin.name
                continue
            module = _neurons_for(layer, named) or module
        layers[name] = Layer(name, module, inputs)
    signature = network.signature.renamed({}, twins)
    return QuantizedNetwork(leading_to(signature.outputs, layers.values()), signature=signature)


def _neurons_for(relu: Layer, layers: dict[str, Layer]) -> Quantizer | None:
    before = layers[relu.inputs[0]].module
    windows = [x.module.window for x in layers.values() if type(x.module) is Quantizer]
    if (
        isinstance(before, nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d)
        and before.affine
        and windows
    ):
        tops = before.bias + _DEVIATIONS * before.weight.abs()
        # How many axes follow the channels of a BatchNorm1d is not known here.
        places = {nn.BatchNorm2d: (1, 1), nn.BatchNorm3d: (1, 1, 1)}.get(type(before))
        neurons = Quantizer(max(windows), channels=(len(tops), *places) if places else None)
        tops = tops if places else tops.max()
    elif readers := list(_readers(relu.name, layers)):
        tops = torch.stack([_span(reader) for reader in readers]).max()
        neurons = Quantizer(max(reader.window for reader in readers))
    else:
        return None
    neurons.set_grid(tops.clamp(min=1e-6) / neurons.window, torch.zeros_like(tops))
    return neurons


def _readers(name: str, layers: dict[str, Layer]) -> Iterator[Quantizer]:
    """The neurons that get the layer's values, with others added at most."""
    reached = {name}
    for layer in layers.values():
        if reached.intersection(layer.inputs):
            if isinstance(layer.module, Quantizer):
                yield layer.module
            elif isinstance(layer.module, _KEEP_THE_RANGE):
                reached.add(layer.name)


def _span(quantizer: Quantizer) -> Tensor:
    return quantizer.grid[0].max() * quantizer.coding.top
