"""Sums that wait to become nodes, and the choice of what one of their integers is worth."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from lapis_snn.converters.lowering.builder import Builder, precision
from lapis_snn.converters.lowering.terms import (
    Codes,
    Held,
    Identity,
    Synapses,
    Term,
    compact,
    uniform,
)
from lapis_snn.graph import Sum
from lapis_snn.nn import Quantizer

_WIDEST_BEFORE_NARROWING = 2**44


@dataclass
class Membrane:
    """A sum of terms and a bias. It becomes nodes only when something must read it."""

    name: str
    shape: tuple[int, ...]
    terms: list[Term]
    bias: Tensor

    @staticmethod
    def of(name: str, shape: tuple[int, ...], term: Term) -> "Membrane":
        return Membrane(name, shape, [term], uniform(0, shape))

    def scaled(self, builder: Builder, factor: Tensor) -> "Membrane":
        if not all(term.takes(factor) for term in self.terms if isinstance(term, Synapses)):
            self.settle(builder)
        terms: list[Term] = []
        for term in self.terms:
            axes = [1] * (term.weight.dim() - 1)
            fitted = factor.reshape(-1, *axes) if isinstance(term, Synapses) else factor
            terms.append(replace(term, weight=term.weight * fitted))
        return replace(self, terms=terms, bias=self.bias * factor)

    def settle(self, builder: Builder, coarsest: Tensor | None = None) -> Held:
        """Make the nodes, in a unit of at most ``coarsest``, and stand for them from now on."""
        if not all(x.isfinite().all() for x in (self.bias, *(t.weight for t in self.terms))):
            raise ValueError(f"{self.name} has a weight or statistic that is NaN or infinite")
        unit = self._exact_unit() if builder.exact else self._choose_unit(builder, coarsest)
        reach = self._reach_of_terms() + self.bias.abs()
        reach = reach if coarsest is None else reach.maximum(coarsest)
        # Each meeting of two membranes refines the unit, which a long chain cannot keep up.
        if not builder.exact and (reach / unit).max() > _WIDEST_BEFORE_NARROWING:
            self.terms = [
                term.narrowed(builder, reach) if isinstance(term, Held) else term
                for term in self.terms
            ]
            unit = self._choose_unit(builder, coarsest)
        bias = (self.bias / unit).round()
        parts: list[Held] = []
        for term in self.terms:
            if isinstance(term, Held):
                parts.append(term)
            else:
                parts.append(term.emit(builder, unit, bias))
                bias = uniform(0, self.shape)
        held = summed(builder, self.name, parts, unit, bias)
        self.terms, self.bias = [held], uniform(0, self.shape)
        return held

    def _reach_of_terms(self) -> Tensor:
        return sum((term.reach for term in self.terms), uniform(0, self.shape))

    def _exact_unit(self) -> Tensor:
        """The finest term's unit if all else is a multiple of it, or else up to 2^30 times less."""
        weights = torch.stack(torch.broadcast_tensors(*(x.weight.abs() for x in self.terms)))
        unit = weights.where(weights > 0, torch.inf).amin(0).nan_to_num(posinf=1)
        if not any((x / unit).frac().any() for x in (weights, self.bias)):
            return compact(unit)
        room = _WIDEST_BEFORE_NARROWING * unit / (self._reach_of_terms() + self.bias.abs())
        return compact(unit / room.min().log2().floor().clamp(0, 30).exp2())

    def _choose_unit(self, builder: Builder, coarsest: Tensor | None) -> Tensor:
        """Keep the grid of one term, and halve it until it is fine enough for the others.

        ``unit = grid / 2^k``, for the least whole k >= 0 at which the unit is at most each
        term's need, and at most ``coarsest``.
        """
        fired = coarsest is not None
        weighed = self._reach_of_terms().max().item()
        weighed = weighed if coarsest is None else max(weighed, coarsest.max().item())
        # How large a channel is, is told by the neurons that read it.
        scale = uniform(1, self.shape) if coarsest is None else coarsest
        # A huge bias, such as masks a class, may coarsen its own channel only.
        reach = self.bias.abs() + (weighed or self.bias.abs().max().item() or 1.0)
        self.terms.sort(key=_precedence)

        grids: list[Tensor] = []
        needs: list[Tensor] = []
        for term in self.terms:
            if isinstance(term, Held):
                # Batch norm can all but switch a channel off, and its unit with it.
                grid = term.natural_unit.where(term.reach > reach / 2**24, reach / 2**24)
                needs.append(grid / builder.precision if grids else grid)
            else:
                if isinstance(term, Identity):
                    grid = term.weight.abs() / precision(term.source.node.coding.top)
                else:
                    grid = term.natural_unit
                # Nor may a faint channel drag its unit towards zero. It keeps more bits where
                # no neuron reads it yet, since a later batch norm may amplify it.
                strongest = (grid / scale).max() * scale
                faintest = strongest / 2 ** (8 if fired or grids else 16)
                grid = grid.maximum(faintest).where(grid > 0, strongest / 2**8)
                grid = grid.maximum(reach / 2**30)
                needs.append(grid / _refinement(term, leads=not grids))
            grids.append(grid)

        unit = grids[0]
        for need in needs if coarsest is None else (*needs, coarsest):
            unit = unit / ((unit / need).log2() - 1e-9).ceil().clamp(min=0).exp2()
        unit = compact(unit)
        for index, term in enumerate(self.terms):
            if isinstance(term, Synapses) and not term.takes(unit):
                self.terms[index] = Membrane.of(term.name, self.shape, term).settle(builder)
                return self._choose_unit(builder, coarsest)
        return unit


def summed(builder: Builder, name: str, parts: list[Held], unit: Tensor, bias: Tensor) -> Held:
    """The sum of ``parts`` in ``unit``, in which ``bias`` is given too."""
    each = [compact((part.weight / unit).round()) for part in parts]
    gains = torch.stack(torch.broadcast_tensors(*each))
    bound = bias.abs() + sum(gain.abs() * x.bound for gain, x in zip(each, parts, strict=True))
    sources = [part.node for part in parts]
    node = sources[0]
    if len(parts) > 1 or (gains != 1).any() or bias.any():
        fields: dict[str, Any] = {"gains": gains.long(), "bias": compact(bias).long()}
        node = builder.add(Sum, name, sources, "membrane", node.shape, bound.max().item(), **fields)
    return Held(node, unit, bound)


def _precedence(term: Term) -> tuple[int, float]:
    # With the finest membrane first, the others' gains are large, and so precise, at no cost.
    unit = term.natural_unit.max().item() if isinstance(term, Held) else 0
    return (Held, Synapses, Identity).index(type(term)), unit


def _refinement(term: Synapses | Identity, leads: bool) -> int:
    if isinstance(term, Identity):
        return 1
    if leads:
        # The bias is rounded to the unit too, and deserves more than a few bits.
        return 2 ** (8 - term.bits)
    # A gain this large, rounded, moves no weight by as much as half a level.
    return max(64, 2**term.bits) if term.keeps_grid else 1


def in_one_unit(builder: Builder, name: str, held: Held, axes: tuple[int, ...], bits: int) -> Held:
    """Give an integer the same worth all along ``axes`` of a sample, so that they can be summed.

    Of the largest value that they can hold, ``bits`` are kept.
    """
    if all(held.weight.shape[axis] == 1 for axis in axes):
        return held
    held = held.narrowed(builder, held.reach.amax(axes, keepdim=True), bits)
    unit = held.weight.amin(axes, keepdim=True) / builder.precision
    return summed(builder, name, [held], unit, uniform(0, held.node.shape))


@dataclass
class Pending:
    """What only neurons can compute. ``fire(name, quantizer)`` makes those that follow it."""

    name: str
    shape: tuple[int, ...]
    fire: Callable[[str, Quantizer], Codes]


Signal = Codes | Membrane | Pending


def as_membrane(name: str, signal: Signal) -> Membrane:
    if isinstance(signal, Pending):
        raise ValueError(f"{signal.name} exists only as spikes; put a Quantizer after it")
    if isinstance(signal, Membrane):
        return signal
    return Membrane.of(name, signal.shape, Identity(f"{name}.skip", signal, signal.step))
