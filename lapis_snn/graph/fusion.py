"""Plans for running nodes by the CPU's kernels, which hold a membrane back until it is read.

Each function here plans what its node's ``on_codes`` or ``on_spikes`` gives, or gives None where
the kernels do not serve. The nodes' own methods stay the definition.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lapis_snn.graph.node import Node
from lapis_snn.graph.nodes.attention import GUARD_BITS, Affinity, Attend
from lapis_snn.graph.nodes.fire import Fire, Ladder, Neurons
from lapis_snn.graph.nodes.linear import Conv, Linear, Skip
from lapis_snn.graph.nodes.masked import MaskedAffinity
from lapis_snn.graph.nodes.membrane import Narrow, Rectify, Sum
from lapis_snn.graph.nodes.norm import Norm
from lapis_snn.graph.nodes.pool import SumPool
from lapis_snn.graph.nodes.product import Product
from lapis_snn.graph.nodes.shape import Concat, Pad, Permute, Reshape, Take
from lapis_snn.nn.masking import hidden_keys
from lapis_snn.ops.charges import Charge, Later, Layout, Source, pooled, taken, total
from lapis_snn.ops.fields import Windows
from lapis_snn.ops.integer import (
    cpu_attention,
    cpu_channels,
    cpu_ladders,
    cpu_neurons,
    cpu_norms,
    cpu_products,
)
from lapis_snn.ops.spiking import cpu as neurons
from lapis_snn.ops.spiking import cpu_neurons as spiking_neurons
from lapis_snn.ops.spiking import cpu_relays, cpu_sources

Value = Later | Charge


def _narrowest(node: Node) -> Any:
    return np.int32 if node.bound < 2**31 else np.int64


def _tensor(x: Value, dtype: Any = np.int64) -> Later:
    return x.tensor(dtype) if isinstance(x, Charge) else x


def _synapses(node: Linear | Conv, spiking: bool, x: Later) -> Charge | None:
    weights = node.synapses()
    # A copy of the weights could go stale.
    if node.pooled or not weights.is_contiguous() or weights.data_ptr() != node.weight.data_ptr():
        return None
    if isinstance(node, Conv):
        windows = Windows(node.weight.shape[2:], node.stride, node.padding, node.dilation)
        layout, fill = Layout.along(1, (x.shape[0], *node.shape)), node.padding_codes.numpy()
    else:
        windows, fill = Windows(), np.zeros(0, np.uint8)
        layout = Layout.along(len(x.shape) - 1, (*x.shape[:-1], len(node.weight)))
        x = x.then(lambda y: y.flatten(0, -2), (layout.size[0], x.shape[-1]))
    inputs = len(weights) * node.weight.shape[1]
    if (x.shape[1], windows.count(x.shape), len(node.weight)) != (inputs, *layout.size):
        raise ValueError(f"the weights of {node.name} do not fit its input and its shape")
    if (source := _source(node, spiking, x, weights.numpy(), windows, fill)) is None:
        return None
    return layout.holding(source).scaled(node.gain, node.bias if spiking else node.bias_of_bytes)


def _source(node: Node, spiking: bool, x: Later, weights: Any, *geometry: Any) -> Source | None:
    (windows, fill), (groups, _, taps), top = geometry, weights.shape, node.coding.top
    by_channel = groups > 1 and taps == math.prod(windows.size) < 2**16
    if spiking:
        charge = cpu_sources.charge_channels if by_channel else cpu_sources.charge
        return charge(x, weights, windows, top - fill, *node.coding)
    if by_channel:
        return cpu_channels.weigh_channels(x, weights, windows, fill)
    if cpu_products.multiplies_bytes(taps, top):
        return cpu_products.weigh(x, weights, windows, fill, top)
    return None


def _skip(node: Skip, spiking: bool, x: Later) -> Charge | None:
    if node.pooled:
        return None
    if spiking:
        return cpu_relays.relay(x, node.weight, *node.coding).scaled(1, node.bias)
    bias = node.bias - node.coding.silent * node.weight
    return Charge.of(x, node.weight.shape, bias.shape).scaled(node.weight, bias)


def _product(node: Product, spiking: bool, first: Later, second: Later) -> Charge:
    if not spiking:
        return cpu_channels.product(first, node.weight_zero_point, second, node.zero_point)
    heaviest = node.weight_coding.top - node.weight_zero_point
    centre = node.coding.silent - node.zero_point
    return cpu_relays.relay(second, heaviest, *node.coding, first, centre)


def _sum(node: Sum, spiking: bool, *membranes: Value) -> Charge:
    terms: list[Charge] = []
    constants = node.gains.shape[1:], node.bias.shape
    shape = np.broadcast_shapes(*(x.shape for x in membranes), *constants)
    for x, gain in zip(membranes, node.gains, strict=True):
        x = x if x.shape == shape else _tensor(x).expand(shape)
        terms.append(Charge.of(x, gain.shape).scaled(gain, 0 if terms else node.bias))
    return _by_channel(total(terms, _narrowest(node)), _narrowest(node))


def _narrow(node: Narrow, spiking: bool, membrane: Value) -> Charge:
    x = Charge.of(membrane, node.shifts.shape)
    return _by_channel(x.settled(_narrowest(node), shifts=node.shifts), _narrowest(node))


def _by_channel(x: Charge, dtype: Any) -> Charge:
    """Constants for each place, such as a position's, would hide the channels from its readers."""
    return x if len(x.layout.columns) < 2 else Charge.of(x.tensor(dtype))


def _rectify(node: Rectify, spiking: bool, membrane: Value) -> Charge:
    x = Charge.of(membrane)
    return replace(x if x.is_plain else x.settled(), rectified=True)


def _fire(node: Fire, spiking: bool, membrane: Value) -> Later:
    fire = spiking_neurons.fire if spiking else cpu_neurons.floor_to_codes
    head_start = node.head_start
    x = Charge.of(membrane, node.threshold.shape, head_start.shape)
    return _rested(node, spiking, fire(x, node.threshold, node.coding.top, head_start))


def _climb(node: Ladder, spiking: bool, membrane: Value) -> Later:
    x = Charge.of(membrane, node.upper.shape[:-1], node.lower.shape[:-1])
    return _rested(node, spiking, cpu_ladders.rungs_reached(x, node.upper, node.lower, spiking))


def _norm(node: Norm, spiking: bool, membrane: Value) -> Later | None:
    width, line = node.shape[-1], [node.gain, node.offset]
    if node.axes > 1 or width == 1 or any(x.numel() != x.shape[-1:].numel() for x in line):
        return None
    fire = spiking_neurons.fire_on_norms if spiking else cpu_norms.norm_codes
    fired = fire(Charge.of(membrane, [width]), node.centred, node.floor, line, node.coding.top)
    return _rested(node, spiking, fired)


def _rested(node: Neurons, spiking: bool, x: Later) -> Later:
    """With the neurons' dead zone."""

    def read(data: Any) -> Tensor:
        return node.stopped(neurons, x.read(data)) if spiking else node.silenced(x.read(data))

    return x if node.dead_zone is None else x._replace(read=read)


def _pool(node: SumPool, spiking: bool, x: Value) -> Value | None:
    if spiking and node.of_spikes:
        return None
    sums = pooled(Charge.of(x), node.axis, node.members)
    return sums if sums is None or node.kind == "membrane" else sums.tensor()


def _affinities(node: Affinity, spiking: bool, q: Later, k: Later, *tokens: Later) -> Later | None:
    """Just one of two neurons has fired in as many steps as lie between their times."""
    heads = len(node.octaves)
    if q.shape[-1] > heads * cpu_attention.MOST_CHANNELS:
        return None
    shape = *q.shape[:-2], heads, q.shape[-2], k.shape[-2]

    def read(data: Any) -> Tensor:
        mask: Any = ()
        if isinstance(node, MaskedAffinity):
            hidden = hidden_keys(
                node.hidden, tokens[0].read(data) if tokens else None, node.padding
            )
            mask = node.offsets, node.shifts, hidden
        grouped = [x.read(data).byte().reshape(shape[0], -1, *x.shape[-2:]) for x in (q, k)]
        tables = node.mantissas, node.octaves
        return cpu_attention.affinities_of_codes(
            grouped[0], grouped[1], tables, GUARD_BITS, mask
        ).view(shape)

    return Later(shape, (), torch.int16, read)


def _attend(node: Attend, spiking: bool, affinities: Later, v: Later) -> Later | None:
    if not spiking or node.signed or (affinities.dtype, v.dtype) != (torch.int16, torch.uint8):
        return None
    (batch, heads, queries, keys), channels = affinities.shape, v.shape[2]
    if v.shape[:2] != (batch, keys) or channels % heads:
        raise ValueError(f"affinities {list(affinities.shape)} do not fit v {list(v.shape)}")
    fired = spiking_neurons.fire_on_means(
        cpu_sources.charge_heads(affinities, v, node.window),
        lambda data: node.threshold(affinities.read(data)).numpy().ravel(),
        node.window,
    )

    def read(data: Any) -> Tensor:
        times = fired.read(data).numpy().reshape(channels // heads, batch, heads, queries)
        tokens = np.ascontiguousarray(times.transpose(1, 3, 2, 0))
        return torch.from_numpy(tokens.reshape(batch, queries, channels))

    return Later((batch, queries, channels), (), torch.uint8, read)


def _permute(node: Permute, spiking: bool, x: Value) -> Charge | None:
    return x.permuted(node.axes) if isinstance(x, Charge) else None


def _reshape(node: Reshape, spiking: bool, x: Value) -> Charge | None:
    channels_last = Layout.along(len(x.shape) - 1, x.shape)
    if isinstance(x, Charge) and x.layout == channels_last and x.shape[-1] == node.shape[-1]:
        return replace(x, layout=Layout.along(len(node.shape), (x.shape[0], *node.shape)))
    return _move(node, spiking, x)


def _take(node: Take, spiking: bool, x: Value) -> Charge | None:
    if isinstance(x, Charge) and x.layout.columns == (node.axis,) and len(node.indices) > 1:
        return taken(x, node.indices)
    return _move(node, spiking, x)


def _move(node: Node, spiking: bool, *parts: Value) -> Charge | None:
    """Membranes are moved in 32 bits where they fit."""
    if _narrowest(node) == np.int64 or not all(isinstance(x, Charge) for x in parts):
        return None
    tensors = [_tensor(x, np.int32) for x in parts]
    # A batch of no samples shows the result's shape.
    like = node.on_codes(*(torch.zeros(0, *x.shape[1:], device="cpu") for x in tensors))

    def read(data: Any) -> Tensor:
        return node.on_codes(*(x.read(data) for x in tensors))

    # Only a reshape changes which axis lies last in memory.
    strides = like.stride() if isinstance(node, Reshape) else tensors[0].strides
    return Charge.of(Later((tensors[0].shape[0], *like.shape[1:]), strides, torch.int32, read))


#: By a node's exact type, because a subclass may compute something else.
PLANNERS: dict[type[Node], Callable[..., Value | None]] = {
    Linear: _synapses,
    Conv: _synapses,
    Skip: _skip,
    Product: _product,
    Sum: _sum,
    Narrow: _narrow,
    Rectify: _rectify,
    Fire: _fire,
    Ladder: _climb,
    Norm: _norm,
    SumPool: _pool,
    Affinity: _affinities,
    MaskedAffinity: _affinities,
    Attend: _attend,
    Permute: _permute,
    Reshape: _reshape,
    Take: _take,
    Concat: _move,
    Pad: _move,
}
