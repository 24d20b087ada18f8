"""Attention becomes layers of neurons, and a table."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lapis_snn import graph
from lapis_snn.converters.lowering.builder import Builder, precision
from lapis_snn.converters.lowering.membranes import Membrane, Pending, Signal
from lapis_snn.converters.lowering.terms import Codes, compact, uniform
from lapis_snn.converters.rules.arithmetic import batch_norm
from lapis_snn.converters.rules.fire import codes_of, fire, firing_of
from lapis_snn.converters.rules.linear import expect_codes, linear
from lapis_snn.converters.rules.norm import dividing
from lapis_snn.converters.rules.rule import Form, Spikes, along, lowers
from lapis_snn.converters.rules.shape import move
from lapis_snn.converters.rules.softmax import SoftmaxAttention
from lapis_snn.converters.rules.text import node_of
from lapis_snn.graph.nodes.attention import LARGEST_AFFINITY, affinity_table
from lapis_snn.nn import LapisAttention, Quantizer, wiring
from lapis_snn.nn.attention import DotProductAttention
from lapis_snn.nn.converted_attention import DistanceAttention, DotAttention
from lapis_snn.nn.masking import Masking
from lapis_snn.nn.tokens import Projection

_CONVERTED = (
    "query_features key_features width value_features heads window normalize weight_bits "
    "bias_shape padding signed copies"
)
# The table of a dot product's gaps has at least half as many entries that are not 0.
_GAPS = 4096
# With a bias, distances are shifted until tau is no longer than this, to keep the table short.
_LONGEST_TAU = 512


@lowers(
    dict.fromkeys(
        (LapisAttention, DotProductAttention), "dim heads window normalize weight_bits signed"
    ),
    gives=lambda layer, shape, *inputs: Form.of("membrane", shape, -1),
)
def _attention(
    builder: Builder, name: str, layer: LapisAttention, x: Signal, context: Signal | None = None
) -> Membrane:
    def project(part: str, source: Codes) -> Membrane:
        projection: Projection = getattr(layer, part)
        summed = linear(builder, f"{name}.{part}", projection.linear, source)
        return batch_norm(builder, f"{name}.{part}", projection.norm, summed)

    x = context_codes = fire(builder, f"{name}.input_codes", layer.input_codes, x)
    if context is not None:
        context_codes = fire(builder, f"{name}.context_codes", layer.input_codes, context)
    q = fire(builder, f"{name}.q", layer.timing_codes, project("query", x))
    k = fire(builder, f"{name}.k", layer.timing_codes, project("key", context_codes))
    v = fire(builder, f"{name}.v", layer.value_codes, project("value", context_codes))
    if isinstance(layer, DotProductAttention):
        worth = layer.worth.double().repeat_interleave(layer.dim // layer.heads)
        affinities = _dot_affinities(
            builder, name, layer.heads, replace(q, step=worth / k.step), k, None
        )
    else:
        affinities = _distance_affinities(builder, name, layer.tau, q, k)
    mixed = builder.add(
        graph.Attend,
        f"{name}.mixed",
        [affinities, v.node],
        "spikes",
        q.shape,
        normalize=layer.normalize,
    )
    return project("output", codes_of(mixed, layer.value_codes))


@lowers(
    {DistanceAttention: _CONVERTED, DotAttention: _CONVERTED},
    needs=lambda layer: [Spikes(-1), Spikes(-1), Spikes(-1, own=True)],
    gives=lambda layer, shape, *inputs: Form.of("pending", shape, -1),
    floats=[SoftmaxAttention],
)
def _converted(
    builder: Builder, name: str, layer: DistanceAttention | DotAttention, *inputs: Signal
) -> Pending:
    queries, keys, v = map(expect_codes, inputs[:3])
    plain = layer.bias_shape is None and layer.padding is None and len(v.shape) == 2
    mask = None if plain else _Mask.of(layer.masking, inputs[3:])

    def rounded(role: str, part: str, codes: Quantizer, tokens: Codes) -> Codes:
        membrane = linear(builder, f"{name}.{part}", getattr(layer, part), tokens)
        return fire(builder, f"{name}.{role}", codes, membrane)

    if isinstance(layer, DistanceAttention):
        q = _copies_of_q(builder, name, layer, queries)
        k = _copied(builder, f"{name}.k", layer, rounded("k", "key", layer.timing_codes, keys))
        affinities = _distance_affinities(builder, name, layer.tau, q, k, mask)
        affinities.copies = layer.copies  # type: ignore[assignment]
    else:
        q = rounded("q", "query", layer.query_codes, queries)
        k = rounded("k", "key", layer.key_codes, keys)
        affinities = _dot_affinities(builder, name, layer.heads, q, k, mask)
    shape = (*q.shape[:-1], v.shape[-1])

    def by_head(x: Tensor) -> Any:
        return along(x, -1, shape).reshape(layer.heads, 1, -1).long().contiguous()

    def mix(neurons: str, quantizer: Quantizer) -> Codes:
        centre = (layer.value_mean / v.step).round()
        zero_points = v.zero_point + centre
        bound = v.shape[-2] * LARGEST_AFFINITY * (v.node.coding.top + int(zero_points.abs().max()))
        fields = dividing(builder, quantizer, shape, v.step, centre * v.step, bound)
        node = builder.add(
            graph.Mix,
            neurons,
            [affinities, v.node],
            "spikes",
            shape,
            **firing_of(quantizer, shape),
            normalize=layer.normalize,
            zero_points=by_head(zero_points),
            input_window=v.node.window,
            input_signed=v.node.signed,
            **{key: by_head(x) for key, x in fields.items()},
        )
        return codes_of(node, quantizer)

    return Pending(name, shape, mix)


def _copies_of_q(builder: Builder, name: str, layer: DistanceAttention, tokens: Codes) -> Codes:
    """Neurons that read one membrane, each copy with thresholds shifted by its own zero point."""
    membrane = linear(builder, f"{name}.query", layer.query, tokens)
    codes = layer.timing_codes
    if layer.copies > 1:
        scale, zero_point = codes.grid
        membrane.settle(
            builder, coarsest=uniform(1, tokens.shape) * scale / precision(codes.coding.top)
        )
        codes = Quantizer(codes.window, channels=layer.shifts.shape, signed=codes.signed)
        codes.set_grid(scale.expand_as(layer.shifts), zero_point + layer.whole_shifts().long())
    return fire(builder, f"{name}.q", codes, _copied(builder, f"{name}.query", layer, membrane))


def _copied(builder: Builder, name: str, layer: DistanceAttention, x: Signal) -> Any:
    """Each head's channels, wired to as many places as there are copies."""
    if layer.copies == 1:
        return x
    take = wiring.Take(len(x.shape), layer.width * layer.copies)
    take.indices.copy_(layer.copied(torch.arange(layer.width)))
    return move(builder, f"{name}.copies", take, x)


class _Mask(NamedTuple):
    """A finite bias, the fields that say which keys are hidden, and the node that tells padding."""

    bias: Tensor
    fields: dict[str, Any]
    tokens: list[graph.Node]

    @staticmethod
    def of(masking: Masking, tokens: Sequence[Signal]) -> "_Mask":
        bias = torch.zeros(1, 1, 1, 1) if masking.bias is None else masking.bias
        fields = {"hidden": compact(bias.isinf()), "padding": masking.padding}
        return _Mask(compact(bias.nan_to_num(neginf=0).double()), fields, [*map(node_of, tokens)])


def _distance_affinities(
    builder: Builder, name: str, tau: Tensor, q: Codes, k: Codes, mask: _Mask | None = None
) -> graph.Node:
    if not (tau.isfinite() & (tau > 1e-9)).all():
        raise ValueError(f"its tau is {tau.tolist()}; training has diverged")
    longest = q.shape[-1] // len(tau) * q.node.coding.top
    if mask is None:
        mantissas, octaves = affinity_table(tau, longest)
        return _affinities(
            builder, graph.Affinity, name, len(tau), q, k, mantissas=mantissas, octaves=octaves
        )
    delays = compact((-mask.bias * tau[:, None, None]).round().long())
    shifts = (tau / _LONGEST_TAU).log2().ceil().clamp(min=0).long() * delays.any()
    farthest = (longest + delays.amax((0, 2, 3))) >> shifts
    mantissas, octaves = affinity_table(tau / shifts.exp2(), int(farthest.max()) + 1)
    octaves[:, -1] += LARGEST_AFFINITY.bit_length()
    fields = mask.fields | {
        "mantissas": mantissas,
        "octaves": octaves,
        "offsets": delays,
        "shifts": shifts,
    }
    return _affinities(builder, graph.MaskedAffinity, name, len(tau), q, k, *mask.tokens, **fields)


def _dot_affinities(
    builder: Builder, name: str, heads: int, q: Codes, k: Codes, mask: _Mask | None
) -> graph.Node:
    """``table[g] = LARGEST_AFFINITY * exp(-worth * gap)`` for the mean gap that shifts to g."""
    products = along(q.step * k.step, -1, q.shape).reshape(heads, -1)
    worth = products.mean(1, keepdim=True)
    if not products.allclose(worth.expand_as(products), 1e-3, 0):
        raise ValueError("the scales of q and k must have one product in all channels of a head")
    zero_points = along(q.zero_point, -1, q.shape).long().contiguous()
    if zero_points.abs().max() + q.node.coding.top >= 2**15:
        raise ValueError("q is nearly constant, and far from 0; calibrate on more varied samples")
    vanishing = math.log(2 * LARGEST_AFFINITY) / worth
    shifts = (vanishing / (_GAPS - 1)).log2().ceil().clamp(0, 62)
    gaps = (torch.arange(_GAPS) + 0.5) * shifts.exp2() - 0.5
    table = (LARGEST_AFFINITY * torch.exp(-worth * (gaps - gaps[:, :1]))).round().short()
    fields = {"zero_points": zero_points, "shifts": shifts[:, 0].long(), "table": table}
    if mask is None:
        return _affinities(builder, graph.DotAffinity, name, heads, q, k, **fields)
    table[:, -1] = 0
    fields |= mask.fields | {"offsets": compact((mask.bias / worth[..., None]).round().long())}
    return _affinities(builder, graph.MaskedDotAffinity, name, heads, q, k, *mask.tokens, **fields)


def _affinities(
    builder: Builder,
    node_type: type[graph.Node],
    name: str,
    heads: int,
    q: Codes,
    k: Codes,
    *tokens: graph.Node,
    **fields: Any,
) -> graph.Node:
    shape = (*q.shape[:-2], heads, q.shape[-2], k.shape[-2])
    return builder.add(
        node_type,
        f"{name}.affinity",
        [q.node, k.node, *tokens],
        "integers",
        shape,
        LARGEST_AFFINITY,
        **fields,
    )
