"""Joining slayer's layers into a chain: their shapes, and the weights that depend on those."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from lapis_snn.common.counts import check_count
from lapis_snn.loihi.convolution import Convolution, Geometry
from lapis_snn.loihi.cuba import CubaLayer, check_size, naming

Shape = tuple[int, ...]
_SMALLEST_WEIGHT = 2


def connect(layers: list[CubaLayer], input_shape: Sequence[int] | None = None) -> list[CubaLayer]:
    """The layers with their shapes, for an input of ``input_shape`` at each step."""
    if not any(layer.has_neurons for layer in layers):
        raise ValueError("the network runs no block with synapses")
    if input_shape is None:
        shape = _input_shape(layers)
    else:
        shape = tuple(check_count("input_shape", side) for side in input_shape)
    # netx can flatten three axes, and no other number.
    if not any(layer.geometry for layer in layers):
        shape = (math.prod(shape),)
    chain: list[CubaLayer] = []
    for layer in layers:
        if chain and not chain[-1].settings.spiking:
            raise ValueError(
                f"cannot export {chain[-1].name}: it sends no spikes, so it must be the last layer"
            )
        with naming(layer.name):
            if chain and layer.kind == "input":
                raise ValueError("netx connects nothing to an input block, so it must be the first")
            chain.append(_behind(layer, shape, chain[-1].name if chain else "the input"))
        shape = chain[-1].shape
    return chain


def _behind(layer: CubaLayer, shape: Shape, source: str) -> CubaLayer:
    layer, size = replace(layer, input_shape=shape), math.prod(shape)
    if layer.kind == "input":
        return replace(layer, shape=shape)
    if layer.kind == "average":
        return _average(layer, size)
    if layer.convolution is None:
        if size != layer.weight.shape[1]:
            raise ValueError(
                f"it takes {layer.weight.shape[1]} inputs, but {source} gives {size}; only a plain "
                "chain can be exported"
            )
        return layer
    convolution = layer.convolution
    channels = shape[0] if layer.kind == "pool" else _channels(convolution)
    fits = len(shape) == 3 and shape[0] == channels
    if fits and layer.kind == "pool":
        convolution = _pool(convolution)
    if not fits or min(convolution.shape) < 1:
        raise ValueError(
            f"its kernel takes [{channels}, rows, columns], and does not fit the {list(shape)} "
            f"that {source} gives; check input_shape"
        )
    weight, geometry = convolution.weight, convolution.geometry
    return replace(layer, weight=weight, geometry=geometry, shape=convolution.shape)


def _channels(convolution: Convolution) -> int:
    return convolution.weight.shape[1] * convolution.geometry.groups


def _pool(one: Convolution) -> Convolution:
    """slayer pads each side by its remainder, and pools all channels as one tall picture."""
    (channels, *sides), size = one.input_shape, one.weight.shape[2:]
    extra = [side % taps for side, taps in zip(sides, size, strict=True)]
    stride, padding, dilation, _ = one.geometry
    if (stride[0], padding[0], dilation[0]) != (size[0], 0, 1) or 2 * extra[0] % size[0]:
        raise ValueError(
            f"slayer's pool mixes neighbouring channels unless its windows tile the {sides[0]} "
            "rows, with no overlap or padding; use cuba.Conv with a group for each channel"
        )
    geometry = Geometry(stride, padding, dilation, channels)
    weight = one.weight.expand(channels, -1, -1, -1)
    return replace(one, weight=weight, geometry=geometry).padded_further(extra)


def _average(layer: CubaLayer, inputs: int) -> CubaLayer:
    """A readout that counts each group's spikes, in units that make the count a mean."""
    (outputs,) = layer.shape
    if inputs % outputs:
        raise ValueError(f"it cannot part its {inputs} inputs into {outputs} equal groups")
    check_size(outputs, inputs)
    members = inputs // outputs
    weight = _SMALLEST_WEIGHT * torch.eye(outputs).double().repeat_interleave(members, 1)
    settings = layer.settings._replace(scale=_SMALLEST_WEIGHT * members)
    return replace(layer, weight=weight, settings=settings)


def _input_shape(layers: list[CubaLayer]) -> Shape:
    """What the first layers show of the input. Behind a stride, several sizes would do."""
    first = next((x for x in layers if x.kind != "input" or x.shape), layers[0])
    if first.kind == "input" and first.shape:
        return first.shape
    if first.kind in ("dense", "recurrent"):
        return (first.weight.shape[1],)
    if first.convolution is None or len(first.shape) != 3:
        raise ValueError(
            f"cannot export {first.name}: nothing shows the shape of its input; run the network "
            "once, or pass input_shape"
        )
    channels = first.shape[0] if first.kind == "pool" else _channels(first.convolution)
    axes = zip(
        first.shape[1:], first.weight.shape[2:], *first.convolution.geometry[:3], strict=True
    )
    sides = []
    for outputs, taps, hop, pad, gap in axes:
        least = (outputs - 1) * hop + gap * (taps - 1) + 1 - 2 * pad
        sides.append(min(max(outputs * hop, least), least + hop - 1))
    return (channels, *sides)
