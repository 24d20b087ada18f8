"""An integer network in the numbers of Loihi's stock neurons: no gains, and narrow sums.

Each layer of neurons gets its own copy of the nodes that charge it, scaled by the largest factor
at which its weights still have 8 bits and its voltages stay within the threshold.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lapis_snn import graph
from lapis_snn.converters.lowering.terms import compact
from lapis_snn.graph.nodes.linear import Affine
from lapis_snn.graph.nodes.shape import Move
from lapis_snn.loihi.limits import LARGEST_PULSE, LARGEST_THRESHOLD, STOCK_THRESHOLD
from lapis_snn.loihi.one_spike import at_rest, beyond_stock, origins
from lapis_snn.nn.network import unused
from lapis_snn.nn.synapses import largest_weight

# Worst cases would leave a wide layer two bits, and freezing sees no data. So a sum is expected to
# stay within this many times the length of its weights, times the largest input.
_LENGTHS = 3.0
# A pool of n values is expected to reach n^(3/4) times as far as one, but at least n / 2 times.
_POOLING, _LEAST_SHARE = 0.75, 0.5
# Of the threshold, this share is kept back for what rounding the weights adds.
_SPARE = 1 / 16
_HEAVIEST = largest_weight(8)


def rescaled_for_loihi(network: graph.IntegerNetwork) -> graph.IntegerNetwork:
    """The same network, rounded once more. It takes over the nodes that do not change."""
    _check_nodes(network)
    rescaler = _Rescaler(network)
    for node in network:
        if isinstance(node, graph.Readout):
            rescaler.add_readout(node)
        elif isinstance(node, graph.Fire | graph.Ladder):
            rescaler.add_neurons(node)
        elif node.kind != "membrane":
            rescaler.nodes[node.name] = node
    return graph.IntegerNetwork(rescaler.nodes.values(), signature=network.signature)


def _check_nodes(network: graph.IntegerNetwork) -> None:
    if not (strangers := beyond_stock(network)):
        return
    # It imports scipy, which nobody else should wait for.
    from lapis_snn.converters.export.lava.map_nodes import has_process

    kinds: dict[str, list[str]] = {}
    for node in strangers:
        kinds.setdefault(_WHAT.get(type(node), type(node).__name__), []).append(node.name)
    listed = "".join(f"\n  {kind}: {', '.join(names)}" for kind, names in kinds.items())
    export = (
        "export_lava then takes it with custom processes"
        if all(map(has_process, network))
        else "export_vectors then takes it, for a chip of your own"
    )
    raise ValueError(
        f"Loihi's stock neurons cannot compute these layers:{listed}\n"
        f"Freeze the network without a target; {export}"
    )


_WHAT: dict[type, str] = {
    **dict.fromkeys((graph.Affinity, graph.DotAffinity, graph.Attend, graph.Mix), "attention"),
    **dict.fromkeys((graph.MaskedAffinity, graph.MaskedDotAffinity), "attention"),
    **dict.fromkeys((graph.Tokens, graph.Embed), "text"),
    graph.Ladder: "activations that fall and rise again",
    graph.Norm: "norms",
    graph.Product: "products of activations",
    graph.Rectify: "ReLUs of unknown range, which need a Quantizer in their place",
}


class _Sizes(NamedTuple):
    """For each value of a membrane, ``[1, *shape]``: its heaviest weight, and how far it moves."""

    heaviest: Tensor
    swing: Tensor


class _Uneven(Exception):
    """Values that share their weights would need unlike factors."""


class _Rescaler:
    def __init__(self, network: graph.IntegerNetwork) -> None:
        self.old = {node.name: node for node in network}
        self.rest = at_rest(network)
        self.zeros = _codes_for_zero(network)
        self.nodes: dict[str, graph.Node] = {}

    def add_readout(self, node: graph.Readout) -> None:
        sizes, rest = self._sizes(node.inputs[0]), self.rest[node.inputs[0]].abs()
        # A step's input is at most a window's share of the swing, and one pulse carries the bias.
        room = torch.minimum(
            LARGEST_THRESHOLD / (sizes.swing + rest),
            LARGEST_PULSE / rest.maximum(sizes.swing / node.window),
        )
        source, factor = self._charge(node, sizes, _limit(sizes, room))
        unit = compact((torch.tensor(node.unit, dtype=torch.float64) / factor)[0])
        self._add(node, [source], node.bound, unit=unit.tolist(), target="loihi")

    def add_neurons(self, node: graph.Fire | graph.Ladder) -> None:
        sizes, rest = self._sizes(node.inputs[0]), self.rest[node.inputs[0]]
        if isinstance(node, graph.Ladder):
            limit = _limit(sizes, STOCK_THRESHOLD / (2 * sizes.swing))
            source, factor = self._charge(node, sizes, limit)
            # Levels that lie further out than the membrane moves are brought in.
            ends = ((rest + way * sizes.swing)[..., None] for way in (-1, 1))
            upper = ((node.upper - 0.5).clamp(*ends) * factor[..., None]).ceil()
            upper = compact(upper[0]).expand(*[-1] * len(node.shape), node.upper.shape[-1])
            self._add(node, [source], node.bound, upper=upper.long().contiguous())
            return
        off_centre = rest + node.head_start - node.coding.silent * node.threshold
        span = sizes.swing + off_centre.abs() + (node.window + 1) * node.threshold
        if node.dead_zone is not None:
            # A line that its dead zone silences altogether waits at half the threshold.
            span = span.maximum(2 * sizes.swing * (node.dead_zone >= node.window))
        limit = _limit(sizes, STOCK_THRESHOLD / span)
        # A whole threshold keeps the scale of the codes. Below 1, the neuron can only saturate.
        whole = (node.threshold * limit).floor() / node.threshold
        source, factor = self._charge(node, sizes, whole.where(whole > 0, limit))
        threshold = compact((node.threshold * factor)[0].round().clamp(min=1)).long()
        self._add(node, [source], node.bound, threshold=threshold)

    def _charge(
        self, reader: graph.Node, sizes: _Sizes, factor: Tensor
    ) -> tuple[graph.Node, Tensor]:
        """The reader's membrane times ``factor``, and the factor that it really got.

        Neurons that share weights may differ in their scales, as behind a ``Flatten``. The heaviest
        weight of each is then the same.
        """
        before, weighed = dict(self.nodes), sizes.heaviest > 0
        lightest = (factor * sizes.heaviest).where(weighed, torch.inf).amin()
        for tried in (factor, (lightest / sizes.heaviest).where(weighed, factor)):
            try:
                return self._scaled(reader.inputs[0], tried), tried
            except _Uneven:
                self.nodes = dict(before)
        raise ValueError(
            f"cannot freeze {reader.name} for Loihi: it scales the places of one channel unlike "
            "each other, and stock synapses have no gains; put an activation before that scaling"
        )

    def _sizes(self, name: str) -> _Sizes:
        node: Any = self.old[name]
        shape = (1, *node.shape)
        if isinstance(node, graph.Skip):
            source = self.old[node.inputs[0]]
            swing = node.weight.abs().double() * (source.bound - source.coding.silent)
            return _Sizes(torch.zeros(shape, dtype=torch.float64), swing.expand(shape))
        if isinstance(node, Affine):
            rows = node.weight.flatten(1).double()
            worst = (rows.abs().sum(1) + rows.sum(1).abs()) / 2
            likely = _LENGTHS * rows.norm(dim=1) + rows.sum(1).abs() / 2
            bound = self.old[node.inputs[0]].bound
            share = max(_LEAST_SHARE, (bound / node.coding.top) ** (_POOLING - 1))
            swing = worst.minimum(share * likely) * bound
            by_channel = (rows.abs().amax(1), swing)
            return _Sizes(
                *((x.view(_channels(node)) * node.gain).expand(shape) for x in by_channel)
            )
        parts = [self._sizes(source) for source in node.inputs]
        if isinstance(node, Move):
            return _Sizes(*(node.on_codes(*each) for each in zip(*parts, strict=True)))
        if isinstance(node, graph.SumPool):
            swing = parts[0].swing.movedim(node.axis, -1) @ node.members.abs().T.double()
            heaviest = parts[0].heaviest.amax(node.axis, keepdim=True)
            return _Sizes(heaviest.expand(shape), swing.movedim(-1, node.axis))
        gains = [gain.abs() for gain in _gains(node)]
        heaviest, swings = (
            torch.stack([x * gain for x, gain in zip(each, gains, strict=True)])
            for each in zip(*parts, strict=True)
        )
        return _Sizes(heaviest.amax(0), swings.sum(0))

    def _scaled(self, name: str, factor: Tensor) -> graph.Node:
        """New nodes for a membrane times ``factor``, ``[1, *shape]``; NaN where nobody reads it."""
        node: Any = self.old[name]
        if isinstance(node, Affine | graph.Skip):
            return self._synapses(node, factor)
        if isinstance(node, graph.Sum | graph.Narrow):
            pairs = zip(node.inputs, _gains(node), strict=True)
            parts = [self._scaled(source, factor * gain) for source, gain in pairs]
            bias = compact((getattr(node, "bias", 0) * factor)[0].nan_to_num().round()).long()
            if len(parts) == 1 and not bias.any():
                return parts[0]
            gains = torch.ones(len(parts), *[1] * len(node.shape), dtype=torch.int64)
            bound = sum(part.bound for part in parts) + int(bias.abs().max())
            names = [part.name for part in parts]
            name = self._name(node)
            fields: dict[str, Any] = {"signed": node.signed, "gains": gains, "bias": bias}
            total = graph.Sum(name, names, "membrane", node.shape, node.window, bound, **fields)
            return self.nodes.setdefault(name, total)
        factors = _before(node, factor, [self.old[source].shape for source in node.inputs])
        parts = list(map(self._scaled, node.inputs, factors))
        members = int(node.members.abs().sum(1).max()) if isinstance(node, graph.SumPool) else 1
        return self._add(node, parts, members * max(part.bound for part in parts))

    def _synapses(self, node: Any, factor: Tensor) -> graph.Node:
        source = self.old[node.inputs[0]]
        fields: dict[str, Any] = {"bias": torch.zeros([1] * len(node.shape), dtype=torch.int64)}
        if isinstance(node, Affine):
            factor = _shared(factor, (1, *_channels(node)))
            scales = (factor * node.gain).view(-1, *[1] * (node.weight.dim() - 1))
            weight = _rounded(node.weight * scales).clamp(-_HEAVIEST, _HEAVIEST).to(torch.int8)
            fields |= {"weight": weight, "weight_bits": 8, "gain": torch.ones_like(node.gain)}
            if silent := source.coding.silent:
                fields["silent_charge"] = silent * weight.flatten(1).sum(1).view(_channels(node))
            heaviest = weight.flatten(1).long().abs().sum(1).max()
        else:
            factor = factor.nan_to_num()
            fields["weight"] = compact((node.weight * factor)[0].round()).long()
            heaviest = fields["weight"].abs().max()
        new = self._add(node, [source], int(heaviest) * source.bound, **fields)
        # Where the inputs stand for 0, the rounding of the weights must change nothing.
        zeros = self.zeros[source.name]
        bias = factor * node.on_codes(zeros) - new.on_codes(zeros)
        new.bias = compact(bias[0].round()).long()
        new.bound += int(new.bias.abs().max())
        return new

    def _add(self, node: Any, inputs: list[graph.Node], bound: int, **changes: Any) -> Any:
        name = self._name(node)
        changes |= {"name": name, "inputs": [source.name for source in inputs], "bound": bound}
        self.nodes[name] = type(node)(**node.settings() | dict(node.named_buffers()) | changes)
        return self.nodes[name]

    def _name(self, node: graph.Node) -> str:
        return unused(node.name, {*self.old, *self.nodes}) if node.name in self.nodes else node.name


def _codes_for_zero(network: graph.IntegerNetwork) -> dict[str, Tensor]:
    """For spikes and counts, the codes ``[1, *shape]`` that come nearest to standing for 0."""
    codes: dict[str, Tensor] = {}
    for node in network:
        if node.fires and node.grid:
            zero_point = torch.tensor(node.grid[1]).clamp(0, node.bound)
            codes[node.name] = zero_point.expand(1, *node.shape).to(torch.uint8)
        elif node.kind in ("spikes", "counts"):
            codes[node.name] = node.on_codes(*(codes[name] for name in node.inputs))
    return codes


def _rounded(weight: Tensor) -> Tensor:
    """Round so that each kernel keeps its sum, and then each neuron.

    Neighbouring codes are alike and a ReLU's are positive, so errors in these sums count most.
    """
    whole = weight.round()
    for shape in [(*weight.shape[:2], -1), (len(weight), -1)][weight.dim() == 2 :]:
        errors = (whole - weight).reshape(shape)
        excess = errors.sum(-1, keepdim=True).round()
        ranks = (errors * excess).argsort(dim=-1, descending=True, stable=True).argsort(dim=-1)
        whole = whole - (excess.sign() * (ranks < excess.abs())).reshape(weight.shape)
    return whole


def _limit(sizes: _Sizes, room: Tensor) -> Tensor:
    """The largest factor, of which ``room`` is what the voltages allow."""
    return torch.minimum(_HEAVIEST / sizes.heaviest, (1 - _SPARE) * room).nan_to_num(1, 1)


def _channels(node: Affine) -> list[int]:
    channels = [1] * len(node.shape)
    channels[node.channel_axis] = len(node.weight)
    return channels


def _gains(node: graph.Sum | graph.Narrow) -> list[Tensor]:
    return [0.5 ** node.shifts.double()] if isinstance(node, graph.Narrow) else list(node.gains)


def _shared(factor: Tensor, shape: Sequence[int]) -> Tensor:
    """One factor along each axis on which ``shape`` has length 1; 0 where nobody reads it."""
    axes = [axis for axis, length in enumerate(shape) if length == 1]
    shared = factor.nanmean(axes, keepdim=True).nan_to_num()
    if ((factor - shared).abs() > 1e-3 * shared.abs()).any():
        raise _Uneven
    return shared


def _before(node: Any, factor: Tensor, shapes: list[tuple[int, ...]]) -> list[Tensor]:
    """The factors of the inputs of a move or a pool, from those of its output."""
    if isinstance(node, graph.SumPool):
        shape = [1 if axis == node.axis else side for axis, side in enumerate(factor.shape)]
        return [_shared(factor, shape).expand(1, *shapes[0])]
    sizes = [math.prod(shape) for shape in shapes]
    sources = origins(node, shapes)
    read = (sources > 0) & ~factor.isnan()
    factors = factor.new_full([sum(sizes) + 1], torch.nan)
    factors[sources[read]] = factor[read]
    if not factors[sources[read]].allclose(factor[read], 1e-3, 0):
        raise _Uneven
    return [x.view(1, *shape) for x, shape in zip(factors[1:].split(sizes), shapes, strict=True)]
