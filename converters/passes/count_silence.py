"""How many of a QNN's multiply-accumulates get a spike, and from which neurons."""

from typing import Any

import torch
from torch import Tensor, nn

from lapis_snn.common.batches import Inputs
from lapis_snn.hosts.neurons import is_synapses
from lapis_snn.nn import LapisAttention, Quantizer
from lapis_snn.nn.converted_attention import ConvertedAttention
from lapis_snn.nn.network import Layer, Network


class Traffic:
    """One run of a QNN, in which each layer's spikes are followed to the synapses that they reach.

    Attributes:
        shares: For each quantiser, how often each channel had each z in ``-window..window``, as
            ``[channels, 2 * window + 1]``. It is before the dead zone, and without spared tokens.
        macs: The float model's multiply-accumulates for one sample.
        sparsity: The share of those whose input was silent.
        fan_outs: If asked for, how many of them each value of each quantiser feeds.
    """

    def __init__(self, qnn: Network[Layer], x: Inputs, with_fan_outs: bool = False) -> None:
        self.shares: dict[str, Tensor] = {}
        self.macs, silent, fed = 0, 0.0, []
        layers, values = qnn.layers, dict(qnn.signature.by_layer(x))
        last_reader = {source: layer.name for layer in layers for source in layer.inputs}
        fired: dict[str, Tensor] = {}
        neurons: dict[str, Tensor] = {}
        for (name, layer, inputs), value in qnn.trace(x):
            read = [values[source] for source in inputs or [name]]
            macs = _macs_by_input(layer, read, value)
            if isinstance(layer, Quantizer):
                self.shares[name] = _shares_of_codes(layer, read[0])
                spiked = (value - layer.centre).abs_().gt_(layer.grid[0] / 2)
                fired[name] = spiked.requires_grad_(with_fan_outs)
                neurons |= {name: spiked} if with_fan_outs else {}
            elif macs:
                self.macs += sum(macs)
                for source, count in zip(inputs[:3], macs[:-1], strict=False):
                    if source in fired:
                        silent += count * float((fired[source] == 0).float().mean())
                        with torch.set_grad_enabled(with_fan_outs):
                            fed.append(count * fired[source].mean())
            elif (moved := _moved(layer, inputs, read, fired, with_fan_outs)) is not None:
                fired[name] = moved
            values[name] = value
            for source in {source for source in inputs if last_reader[source] == name}:
                del values[source]
                fired.pop(source, None)
        self.sparsity = silent / max(1, self.macs)
        self.fan_outs: dict[str, Tensor] = {}
        if with_fan_outs and fed:
            torch.autograd.backward(fed)
            self.fan_outs = {k: x.grad.sum(0) for k, x in neurons.items() if x.grad is not None}


def _macs_by_input(layer: Any, inputs: list[Tensor], output: Tensor) -> list[int]:
    """For one sample, those that each input feeds, and last those that no silence can save."""
    values = output[0].numel()
    if is_synapses(layer):
        return [values * (getattr(layer, "in_features", 0) or layer.weight[0].numel()), 0]
    if isinstance(layer, ConvertedAttention):
        queries, keys = (x[0].numel() * layer.width for x in inputs[:2])
        tokens = inputs[1].shape[-2]
        return [queries, keys, values * tokens, queries // layer.query_features * tokens]
    if isinstance(layer, LapisAttention):
        return [values * (4 * output.shape[-1] + 2 * inputs[-1].shape[-2])]
    return []


def _moved(
    layer: nn.Module, names: Any, inputs: list[Tensor], fired: dict[str, Tensor], gradients: bool
) -> Tensor | None:
    """What a layer makes of spikes, if it reads no other values. Only wiring's reach a synapse."""
    reads = list(zip(names, inputs, strict=False))
    floats = [name for name, x in reads if x.is_floating_point()]
    if not floats or not all(name in fired for name in floats):
        return None
    with torch.set_grad_enabled(gradients):
        return layer(*(fired.get(name, x) for name, x in reads))


def _shares_of_codes(layer: Quantizer, x: Tensor) -> Tensor:
    scale, bins = layer.grid[0], 2 * layer.window + 1
    z = (x[:, layer.spared_tokens or 0 :] - layer.centre).div_(scale).round_()
    z = z.nan_to_num_(0).clamp_(-layer.coding.silent, layer.window).int()
    zeros = torch.arange(scale.numel(), device=x.device).view(scale.shape) * bins + layer.window
    counts = z.add_(zeros.int()).flatten().bincount(minlength=scale.numel() * bins).view(-1, bins)
    return counts.double() / counts.sum(1, keepdim=True)
