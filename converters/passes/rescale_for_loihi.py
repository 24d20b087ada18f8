"""An integer network in the numbers of Loihi's stock neurons: no gains, and narrow sums.

Each layer of neurons gets its own copy of the nodes that charge it, scaled by the largest factor
at which its weights still have 8 bits and its voltages stay within the threshold.
"""

import math
import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from lapis_snn import graph
from lapis_snn.converters.lowering.terms import compact
from lapis_snn.converters.passes.membrane_sizes import (
    channels_of,
    gains_of,
    matrices_of,
    membrane_at,
    sizes_of,
    sources_of,
)
from lapis_snn.graph.nodes.linear import Affine
from lapis_snn.loihi.limits import LARGEST_PULSE, LARGEST_THRESHOLD, STOCK_THRESHOLD
from lapis_snn.loihi.one_spike import at_rest, beyond_stock, origins
from lapis_snn.nn.network import unused
from lapis_snn.nn.synapses import largest_weight

# Of the threshold, this share is kept back for what rounding the weights adds.
_SPARE = 1 / 16
_HEAVIEST = largest_weight(8)
# Neurons that cannot share their weights may have this many in all.
_MOST_DENSE = 2**22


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
    if rescaler.coarse:
        warnings.warn(
            f"for their sums to fit Loihi, the weights into {', '.join(rescaler.coarse)} keep at "
            "most 3 bits; shorten the windows or narrow the pools before them, and see with "
            "compare what is lost",
            stacklevel=4,
        )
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
    graph.Rectify: "ReLUs of unknown range, unless you write each as clamp(0, 1000)",
}


class _Uneven(Exception):
    """Values that share their weights would need unlike factors."""


class _Rescaler:
    def __init__(self, network: graph.IntegerNetwork) -> None:
        self.old = {node.name: node for node in network}
        self.rest = at_rest(network)
        self.zeros = _codes_for_zero(network)
        self.nodes: dict[str, graph.Node] = {}
        self.coarse: list[str] = []

    def add_readout(self, node: graph.Readout) -> None:
        swing, rest = sizes_of(self.old, node.inputs[0]).swing, self.rest[node.inputs[0]].abs()
        # A step's input is at most a window's share of the swing, and one pulse carries the bias.
        room = torch.minimum(
            LARGEST_THRESHOLD / (swing + rest), LARGEST_PULSE / rest.maximum(swing / node.window)
        )
        source, factor = self._charge(node, room)
        unit = compact((torch.tensor(node.unit, dtype=torch.float64) / factor)[0])
        self._add(node, [source], node.bound, unit=unit.tolist(), target="loihi")

    def add_neurons(self, node: graph.Fire | graph.Ladder) -> None:
        swing, rest = sizes_of(self.old, node.inputs[0]).swing, self.rest[node.inputs[0]]
        if isinstance(node, graph.Ladder):
            source, factor = self._charge(node, STOCK_THRESHOLD / (2 * swing))
            # Levels that lie further out than the membrane moves are brought in.
            ends = ((rest + way * (swing + 1 / factor))[..., None] for way in (-1, 1))
            upper = ((node.upper - 0.5).clamp(*ends) * factor[..., None]).ceil()
            upper = compact(upper[0]).expand(*[-1] * len(node.shape), node.upper.shape[-1])
            self._add(node, [source], node.bound, upper=upper.long().contiguous())
            return
        off_centre = rest + node.head_start - node.coding.silent * node.threshold
        span = swing + off_centre.abs() + (node.window + 1) * node.threshold
        if node.dead_zone is not None:
            # A line that its dead zone silences altogether waits at half the threshold.
            span = span.maximum(2 * swing * (node.dead_zone >= node.window))
        source, factor = self._charge(node, STOCK_THRESHOLD / span)
        threshold = compact((node.threshold * factor)[0].round().clamp(min=1)).long()
        self._add(node, [source], node.bound, threshold=threshold)

    def _charge(self, reader: graph.Node, room: Tensor) -> tuple[graph.Node, Tensor]:
        """The reader's membrane times a factor of at most ``room``, and that factor.

        Neurons that share weights may differ in their scales, as behind a ``Flatten``. Each then
        gets weights of its own or, if those are too many, the same heaviest weight as the others.
        """
        name, before = reader.inputs[0], dict(self.nodes)
        heaviest = sizes_of(self.old, name).heaviest
        factor = _factor(reader, heaviest, room)
        if (factor * heaviest)[heaviest > 0].median() < largest_weight(3) + 0.5:
            self.coarse.append(reader.name)
        with suppress(_Uneven):
            return self._scaled(name, factor), factor
        self.nodes = before
        if reader.neurons * sum(x.neurons for x in sources_of(self.old, name)) <= _MOST_DENSE:
            return self._dense(reader, room)
        lightest = (factor * heaviest).where(heaviest > 0, torch.inf).amin()
        factor = (lightest / heaviest).where(heaviest > 0, factor)
        with suppress(_Uneven):
            return self._scaled(name, factor), factor
        raise ValueError(
            f"cannot freeze {reader.name} for Loihi: it scales the places of one channel unlike "
            "each other, and stock synapses have no gains; put an activation before that scaling"
        )

    def _dense(self, reader: graph.Node, room: Tensor) -> tuple[graph.Node, Tensor]:
        name = reader.inputs[0]
        matrices = matrices_of(self.old, name)
        heaviest = torch.cat(list(matrices.values()), 1).abs().amax(1)
        factor = _factor(reader, heaviest.view(1, *reader.shape), room)
        bias, parts = (factor * membrane_at(self.old, name, self.zeros)).flatten(), []
        for key, matrix in matrices.items():
            source, weight = self.old[key], _rounded(matrix * factor.reshape(-1, 1))
            flat = self._new(graph.Reshape, f"{key}.flat", [source], [source.neurons], source.bound)
            fields = _synapse_fields(weight, source, [-1]) | {"pooled": source.kind == "counts"}
            bound = int(weight.abs().sum(1).max()) * source.bound
            nothing = torch.zeros(1, dtype=torch.int64)
            part = self._new(
                graph.Linear, name, [flat], [len(weight)], bound, bias=nothing, **fields
            )
            part.kind = "membrane"
            bias = bias - part.on_codes(self.zeros[key].flatten(1))[0]
            parts.append(part)
        total = self._sum(name, parts, bias.round().long())
        return self._new(graph.Reshape, name, [total], reader.shape, total.bound), factor

    def _scaled(self, name: str, factor: Tensor) -> graph.Node:
        """New nodes for a membrane times ``factor``, ``[1, *shape]``; NaN where nobody reads it."""
        node: Any = self.old[name]
        if isinstance(node, Affine | graph.Skip):
            return self._synapses(node, factor)
        if isinstance(node, graph.Sum | graph.Narrow):
            pairs = zip(node.inputs, gains_of(node), strict=True)
            parts = [self._scaled(source, factor * gain) for source, gain in pairs]
            bias = compact((getattr(node, "bias", 0) * factor)[0].nan_to_num().round()).long()
            return self._sum(name, parts, bias)
        factors = _before(node, factor, [self.old[source].shape for source in node.inputs])
        parts = list(map(self._scaled, node.inputs, factors))
        members = int(node.members.abs().sum(1).max()) if isinstance(node, graph.SumPool) else 1
        return self._add(node, parts, members * max(part.bound for part in parts))

    def _sum(self, name: str, parts: list[graph.Node], bias: Tensor) -> graph.Node:
        if len(parts) == 1 and not bias.any():
            return parts[0]
        gains = torch.ones(len(parts), *[1] * len(parts[0].shape), dtype=torch.int64)
        bound = sum(part.bound for part in parts) + int(bias.abs().max())
        return self._new(graph.Sum, name, parts, parts[0].shape, bound, gains=gains, bias=bias)

    def _synapses(self, node: Any, factor: Tensor) -> graph.Node:
        source = self.old[node.inputs[0]]
        fields: dict[str, Any] = {"bias": torch.zeros([1] * len(node.shape), dtype=torch.int64)}
        if isinstance(node, Affine):
            factor = _shared(factor, (1, *channels_of(node)))
            scales = (factor * node.gain).view(-1, *[1] * (node.weight.dim() - 1))
            fields |= _synapse_fields(_rounded(node.weight * scales), source, channels_of(node))
            heaviest = fields["weight"].flatten(1).long().abs().sum(1).max()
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
        """A changed copy of an old node."""
        name = self._name(node.name)
        changes |= {"name": name, "inputs": [source.name for source in inputs], "bound": bound}
        self.nodes[name] = type(node)(**node.settings() | dict(node.named_buffers()) | changes)
        return self.nodes[name]

    def _new(
        self, node_type: Any, name: str, inputs: list[Any], shape: Any, bound: int, **fields: Any
    ) -> Any:
        """A node with the kind and the coding of its first input."""
        name, first, names = self._name(name), inputs[0], [source.name for source in inputs]
        self.nodes[name] = node_type(
            name, names, first.kind, shape, first.window, bound, signed=first.signed, **fields
        )
        return self.nodes[name]

    def _name(self, name: str) -> str:
        is_free = name in self.old and name not in self.nodes
        return name if is_free else unused(name, {*self.old, *self.nodes})


def _synapse_fields(weight: Tensor, source: graph.Node, channels: list[int]) -> dict[str, Any]:
    weight = weight.clamp(-_HEAVIEST, _HEAVIEST).to(torch.int8)
    sums, silent = weight.flatten(1).sum(1).view(channels), source.coding.silent
    charge = silent * sums if silent else 0
    return {
        "weight": weight,
        "weight_bits": 8,
        "gain": torch.ones_like(sums),
        "silent_charge": charge,
    }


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


def _factor(reader: graph.Node, heaviest: Tensor, room: Tensor) -> Tensor:
    """The largest that the weights allow, and that leaves a whole threshold."""
    limit = torch.minimum(_HEAVIEST / heaviest, (1 - _SPARE) * room).nan_to_num(1, 1)
    if not isinstance(reader, graph.Fire):
        return limit
    # Below a threshold of 1, the neuron can only saturate.
    whole = (reader.threshold * limit).floor() / reader.threshold
    return whole.where(whole > 0, limit)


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
