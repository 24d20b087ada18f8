"""Giving back to each bias the mean that its inputs lose, which no later sum would average out."""

from typing import Any

from torch import Tensor

from lapis_snn.converters.rules.pool import MAX_POOLS
from lapis_snn.hosts.neurons import is_synapses
from lapis_snn.nn import Quantizer
from lapis_snn.nn.converted_attention import ConvertedAttention
from lapis_snn.nn.network import Layer, Network


def correct_biases(qnn: Network[Layer], lost: dict[str, Tensor]) -> None:
    """Follow what some quantisers lose on average, each a batch of one, to their synapses.

    Matching each layer's mean output instead would ruin a large transformer, where a few tokens
    with huge values decide every mean.
    """
    lost = dict(lost)
    for name, layer, inputs in qnn.layers:
        if is_synapses(layer):
            _add_to_bias(layer, lost.get(inputs[0]))
        elif isinstance(layer, ConvertedAttention):
            _add_to_bias(layer.query, lost.get(inputs[0]))
            _add_to_bias(layer.key, lost.get(inputs[1]))
        # A maximum is seldom among the small values that fall silent.
        elif not isinstance(layer, (Quantizer, *MAX_POOLS)) and inputs and lost.keys() >= {*inputs}:
            lost[name] = layer(*(lost[source] for source in inputs))


def _add_to_bias(layer: Any, lost: Tensor | None) -> None:
    if lost is not None and layer.bias is not None:
        channels = -1 if hasattr(layer, "in_features") else 1
        layer.bias.copy_(layer(lost).movedim(channels, 0).flatten(1).mean(1))
