"""Letting code 0 stand for 0 after a GELU, where it stood for the bottom of the dip.

Otherwise the neurons that are far below their threshold all fire, and no gradient can stop them.
But a dip can also hold much of a layer's signal, as it does in DINOv2.
"""

import math

import torch
from torch import Tensor

from lapis_snn.common.batches import Inputs
from lapis_snn.nn import Quantizer
from lapis_snn.nn.network import QuantizedNetwork
from lapis_snn.nn.pointwise import Pointwise
from lapis_snn.nn.signature import tensors_in
from lapis_snn.training.errors import result_error

# GELU, SiLU, hardswish and mish dip no further below zero.
_DEEPEST_DIP = -0.5
_SHARES_OF_CHANNELS = [2.0**-halvings for halvings in range(6, -1, -1)]
# The error of a ruined network stops growing, so a heavy penalty would find ruin cheap.
_LARGEST_ERROR = 0.25


@torch.no_grad()
def silence_dips(qnn: QuantizedNetwork, example: Inputs, penalty: float) -> None:
    """Silence more and more channels in place, the cheapest first, for as long as it pays.

    It pays if the results' relative squared error grows by less than ``penalty`` times the share
    of all neurons that stop firing.
    """
    dipping, prices, savings, neurons = _after_dips(qnn), {}, {}, 0
    if not dipping:
        return
    for (name, layer, _), value in qnn.trace(example):
        neurons += value.numel() * (type(layer) is Quantizer)
        if name in dipping:
            lost, savings[name] = _lost_and_saved(dipping[name], value)
            prices[name] = lost / savings[name].clamp(min=1e-3)
    ranked = torch.cat([price.flatten() for price in prices.values()]).sort().values
    wanted, least = tensors_in(qnn(example)), 0.0
    for share in _SHARES_OF_CHANNELS:
        limit, saved = ranked[math.ceil(share * len(ranked)) - 1], 0.0
        before = {name: _zero_points(dipping[name]) for name in prices}
        for name, price in prices.items():
            silent = before[name].clamp(max=0)
            dipping[name].set_zero_points(before[name].where(price > limit, silent))
            saved += float((savings[name] * (price <= limit)).sum())
        error = float(sum(map(result_error, tensors_in(qnn(example)), wanted)))
        if (loss := error - penalty * saved / neurons) > least or error > _LARGEST_ERROR:
            for name, zero_points in before.items():
                dipping[name].set_zero_points(zero_points)
            return
        least = loss


def _after_dips(qnn: QuantizedNetwork) -> dict[str, Quantizer]:
    found = {}
    for name, layer, inputs in qnn.layers:
        if type(layer) is Quantizer and isinstance(source := qnn[inputs[0]], Pointwise):
            low, high = source.limits()
            if low > _DEEPEST_DIP and high == math.inf:
                found[name] = layer
    return found


def _lost_and_saved(layer: Quantizer, value: Tensor) -> tuple[Tensor, Tensor]:
    """For each channel, its dip's squares over the layer's mean square, and its dip's spikes."""
    scale, zero_point = layer.grid
    value, channels = value.float(), layer.channels or ()
    lost = value.clamp(max=0).square().sum_to_size(channels) / value.square().mean().clamp(1e-12)
    saved = (value <= 0) & ((value / scale + zero_point).round() > 0)
    return lost, saved.float().sum_to_size(channels)


def _zero_points(layer: Quantizer) -> Tensor:
    return torch.as_tensor(layer.grid[1], device=layer.log_step.device).clone()
