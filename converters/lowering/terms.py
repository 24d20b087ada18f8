"""Codes, and the three kinds of term of which a membrane is the sum.

Tensors here are float64, and broadcast to the shape of one sample with the same number of axes.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from lapis_snn.converters.lowering.builder import Builder
from lapis_snn.graph import Narrow, Node, Skip
from lapis_snn.graph.nodes.linear import Affine
from lapis_snn.nn.synapses import largest_weight

# With fewer bits, weights cannot afford to move to a grid that a shift would reach.
FEWEST_BITS_FOR_A_SHIFT = 6
BITS_WORTH_KEEPING = 26


@dataclass
class Codes:
    """Spikes, or pooled counts of them, each worth ``(code - zero_point) * step``."""

    node: Node
    step: Tensor
    zero_point: Tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return self.node.shape


@dataclass
class Held:
    """A membrane that a node already holds: integers up to ``bound``, each worth ``weight``."""

    node: Node
    weight: Tensor
    bound: Tensor

    @property
    def natural_unit(self) -> Tensor:
        return self.weight.abs()

    @property
    def reach(self) -> Tensor:
        return self.weight.abs() * self.bound

    def narrowed(self, builder: Builder, reach: Tensor, bits: int = BITS_WORTH_KEEPING) -> "Held":
        """Without the bits that do not matter in a sum that can grow to ``reach``."""
        excess = (reach / 2**bits / self.natural_unit).log2().nan_to_num(0)
        shifts = compact(excess.ceil().clamp(0, 62))
        if not shifts.any():
            return self
        source, bound = self.node, (self.bound / shifts.exp2()).ceil()
        node = builder.add(
            Narrow,
            f"{source.name}.narrow",
            [source],
            "membrane",
            source.shape,
            bound.max().item(),
            shifts=shifts.long(),
        )
        return Held(node, self.weight * shifts.exp2(), bound)


@dataclass
class Identity:
    """Codes on their way into a membrane, each by a synapse of its own."""

    name: str
    source: Codes
    weight: Tensor

    @property
    def reach(self) -> Tensor:
        return self.weight.abs() * self.source.node.bound

    def emit(self, builder: Builder, unit: Tensor, bias: Tensor) -> Held:
        weight = (self.weight / unit).round()
        source = self.source.node
        bias = bias + weight * (source.coding.silent - self.source.zero_point)
        bound = weight.abs() * source.bound + bias.abs()
        node = builder.add(
            Skip,
            self.name,
            [source],
            "membrane",
            source.shape,
            bound.max().item(),
            weight=compact(weight).long(),
            bias=compact(bias).long(),
            pooled=source.kind == "counts",
        )
        return Held(node, unit, bound)


@dataclass
class Synapses:
    """A linear map of codes whose weights are still real, so that batch norm can fold in.

    Attributes:
        weight: Output channels first; the worth of one code.
        zero_points: Of the code under each weight.
        channels: The shape of a tensor with one value for each output channel.
        keeps_grid: Whether the integer weights must stay as they are, and so join another term
            by a multiplication. If not, they are rounded again to a grid that a shift reaches.
    """

    name: str
    source: Node
    weight: Tensor
    zero_points: Tensor
    bits: int
    shape: tuple[int, ...]
    channels: tuple[int, ...]
    keeps_grid: bool
    node_type: type[Affine]
    geometry: dict[str, Any] = field(default_factory=dict)

    @property
    def natural_unit(self) -> Tensor:
        return self._rows(self.weight).abs().amax(-1) / largest_weight(self.bits)

    @property
    def reach(self) -> Tensor:
        return self._rows(self.weight).abs().sum(-1) * self.source.bound

    def takes(self, factor: Tensor) -> bool:
        """Whether ``factor`` differs only from channel to channel."""
        return torch.broadcast_shapes(factor.shape, self.channels) == self.channels

    def emit(self, builder: Builder, unit: Tensor, bias: Tensor) -> Held:
        ratio = (self.natural_unit / unit).clamp(min=1)
        if self.keeps_grid:
            gain = ratio.round()
        else:
            # The finer grid clips the largest weights; the coarser one rounds them all harder.
            finer = ratio.log2().floor().exp2()
            gain = finer * (1 + (self._error(2 * finer * unit) < self._error(finer * unit)))
        rows = self._rounded(gain * unit)
        silent = self.source.coding.silent
        centres = self._rows((silent - self.zero_points).expand_as(self.weight))
        bias = bias + gain * (rows * centres).sum(-1)
        bound = gain * rows.abs().sum(-1) * self.source.bound + bias.abs()
        node = builder.add(
            self.node_type,
            self.name,
            [self.source],
            "membrane",
            self.shape,
            bound.max().item(),
            weight=rows.reshape(self.weight.shape).to(torch.int8),
            weight_bits=self.bits,
            gain=gain.long(),
            bias=bias.long(),
            silent_charge=(gain * silent * rows.sum(-1)).long() if silent else 0,
            pooled=self.source.kind == "counts",
            **self.geometry,
        )
        return Held(node, unit, bound)

    def _rows(self, weight: Tensor) -> Tensor:
        return weight.reshape(*self.channels, -1)

    def _rounded(self, spacing: Tensor) -> Tensor:
        largest = largest_weight(self.bits)
        return (self._rows(self.weight) / spacing[..., None]).round_().clamp_(-largest, largest)

    def _error(self, spacing: Tensor) -> Tensor:
        return (self._rounded(spacing) * spacing[..., None] - self._rows(self.weight)).norm(dim=-1)


Term = Held | Synapses | Identity


def merged(terms: list[Term]) -> list[Term]:
    """The same sum, with each held membrane in it once."""
    held: dict[Node, Held] = {}
    for term in terms:
        if isinstance(term, Held):
            earlier = held[term.node].weight if term.node in held else 0
            held[term.node] = replace(term, weight=term.weight + earlier)
    return [*held.values(), *(term for term in terms if not isinstance(term, Held))]


def uniform(value: float, shape: Sequence[int]) -> Tensor:
    return torch.full([1] * len(shape), value, dtype=torch.float64)


def compact(x: Tensor) -> Tensor:
    """Shrink to length 1 each axis along which ``x`` does not change."""
    for axis in range(x.dim()):
        first = x.narrow(axis, 0, 1)
        if (x == first).all():
            x = first
    return x.contiguous()
