"""The range of values that each channel's codes cover."""

from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from lapis_snn.converters.passes.importance import as_rows, of_channels, of_places, of_samples
from lapis_snn.converters.passes.sample import spread
from lapis_snn.functional.coding import Coding

_BINS = 256
_VALUES_AT_ONCE = 2**21
# With fewer values a channel, its own range says too little about the next sample.
_FEWEST_VALUES = 16
_SHRINKS = [2 ** (-k / 3) for k in range(13)]
_QUANTILES = (0, 0.5, 0.9, 0.99)
_ROWS_FOR_A_MEDIAN = 2**12
_FACTORS = (1, 0.85, 0.7, 1.2, 1.5)


class _Histogram(NamedTuple):
    """Values ``[bins, channels]``, and how much each counts."""

    values: Tensor
    weights: Tensor

    @property
    def mean(self) -> Tensor:
        return (self.values * self.weights).sum(0) / self.weights.sum(0)


@dataclass(frozen=True)
class Demands:
    """What a layer's codes must be like.

    Attributes:
        limits: No value lies outside these.
        with_zero: Whether some code must stand for 0.
    """

    coding: Coding
    limits: tuple[float, float] = (-torch.inf, torch.inf)
    with_zero: bool = False


def choose_grid(
    values: Tensor, axis: int | None, importance: Tensor, demands: Demands
) -> tuple[Tensor, Tensor]:
    """A scale and a zero point for each channel along ``axis`` of a batch, or one for all.

    Each channel first gets the range with its own least squared error. But a channel that answers
    to a rare class would be clipped at what the samples happened to show. So every range is at
    least a quantile of all the ranges, times a factor. These two are chosen by taking the ranges
    from each half of the samples, and weighing the error on the other half by ``importance``.

    A range of signed codes lies evenly around its channel's median, which is then silent.
    """
    channels = 1 if axis is None else values.shape[axis]
    if (counted := _grid_of_counts(values, demands)) is not None:
        return values.new_ones(channels), counted.expand(channels)
    if values.numel() < _FEWEST_VALUES * channels and axis is not None:
        scale, zero_point = choose_grid(values, None, importance, demands)
        return scale.expand(channels), zero_point.expand(channels)
    if axis is None:
        demands = replace(demands, with_zero=True)

    sizes, places = of_samples(values).sqrt(), of_places(importance, axis)
    median = _medians(values, axis) if demands.coding.signed else None
    if (sizes < 1).any():
        values = values * sizes.view(-1, *[1] * (values.dim() - 1))
    halves = values[::2], values[min(1, len(values) - 1) :: 2]
    first, second = (_histogram(x, axis, places.expand(len(x), -1)) for x in halves)
    weights = of_channels(importance, axis)
    choices = [(quantile, factor) for quantile in _QUANTILES for factor in _FACTORS]
    errors = values.new_zeros(len(choices))
    for seen, unseen in ((first, second), (second, first)):
        own = _own_range(seen, median, demands)
        ranges = (_widened(*own, *choice, demands) for choice in choices)
        errors += torch.stack([_error(unseen, *x, demands) for x in ranges]) @ weights
    both = _Histogram(*(torch.cat(parts) for parts in zip(first, second, strict=True)))
    best = choices[int(errors.argmin())]
    return _grid(*_widened(*_own_range(both, median, demands), *best, demands), demands.coding)


def _grid_of_counts(values: Tensor, demands: Demands) -> Tensor | None:
    """The zero point, if the values are whole numbers that a scale of 1 codes without loss."""
    if any(x.frac().any() for x in (values[:1], values)) or demands.limits[1] < torch.inf:
        return None
    low, high = values.min().clamp(max=0), values.max().clamp(min=0)
    if not 0 < high - low <= demands.coding.top:
        return None
    # As far as the codes reach, 0 is the silent one.
    return torch.full_like(low, demands.coding.silent).clamp(-low, demands.coding.top - high).long()


def _medians(values: Tensor, axis: int | None) -> Tensor:
    rows = as_rows(values, axis)
    return rows[spread(len(rows), _ROWS_FOR_A_MEDIAN)].median(0).values


def _histogram(values: Tensor, axis: int | None, counts: Tensor) -> _Histogram:
    """``counts`` is ``[samples, places]``."""

    rows = partial(as_rows, axis=axis)
    if counts.numel() <= _BINS:
        return _Histogram(rows(values), counts.reshape(-1, 1).expand_as(rows(values)))
    others = [other for other in range(values.dim()) if other != axis]
    low, high = values.amin(others).reshape(-1), values.amax(others).reshape(-1)
    spacing = (high - low) / (_BINS - 1)
    weights = values.new_zeros(_BINS, len(low), dtype=torch.float64)
    size = max(1, _VALUES_AT_ONCE // values[0].numel())
    for piece, count in zip(values.split(size), counts.split(size), strict=True):
        bins = (
            ((rows(piece) - low) / spacing).nan_to_num_(0, 0).round_().long().clamp_(0, _BINS - 1)
        )
        weights.scatter_add_(0, bins, count.double().reshape(-1, 1).expand_as(bins))
    return _Histogram(low + spacing * torch.arange(_BINS).to(low)[:, None], weights.float())


def _own_range(
    histogram: _Histogram, median: Tensor | None, demands: Demands
) -> tuple[Tensor, Tensor, Tensor]:
    """A centre, and how far below and above it each channel's least-squares range reaches."""
    centre = histogram.mean * (demands.limits[0] != 0) if median is None else median
    below, above = centre - histogram.values.amin(0), histogram.values.amax(0) - centre
    shrinks = centre.new_tensor(_SHRINKS)

    def least(ranges: list[tuple[Tensor, Tensor]]) -> Tensor:
        errors = [_error(histogram, *_limited(centre, *x, demands), demands) for x in ranges]
        return shrinks[torch.stack(errors).argmin(0)]

    if median is not None:
        reach = below.maximum(above)
        reach = reach * least([(centre - reach * x, centre + reach * x) for x in _SHRINKS])
        return centre, reach, reach
    below = below.clamp(min=0) * (demands.limits[0] != 0)
    above = above * least([(centre - below, centre + above * x) for x in _SHRINKS])
    if below.any():
        below = below * least([(centre - below * x, centre + above) for x in _SHRINKS])
    return centre, below, above


def _widened(
    centre: Tensor, below: Tensor, above: Tensor, quantile: float, factor: float, demands: Demands
) -> tuple[Tensor, Tensor]:
    constant = below + above == 0
    below, above = (factor * x.clamp(min=x.quantile(quantile)) for x in (below, above))
    low, high = centre - below, centre + above
    if constant.any() and not constant.all():
        # A channel that was silent throughout may yet wake, and is then likely to be like the rest.
        low = low.where(~constant, centre.clamp(max=low[~constant].median()))
        high = high.where(~constant, centre.clamp(min=high[~constant].median()))
    return _limited(centre, low, high, demands)


def _limited(centre: Tensor, low: Tensor, high: Tensor, demands: Demands) -> tuple[Tensor, Tensor]:
    low, high = low.clamp(*demands.limits), high.clamp(*demands.limits)
    if demands.with_zero:
        low, high = low.clamp(max=0), high.clamp(min=0)
    if not demands.coding.signed:
        return low, high
    reach = (centre - low).maximum(high - centre)
    return centre - reach, centre + reach


def _error(histogram: _Histogram, low: Tensor, high: Tensor, demands: Demands) -> Tensor:
    """Each channel's squared error: of clipping outside the range, and scale^2 / 12 within it."""
    values = histogram.values
    # 0 has a code of its own, so what lies next to it is off by no more than its size.
    rounding = values.square().clamp_(max=((high - low) / demands.coding.top).square() / 12)
    return (
        values.clamp(low, high).sub_(values).square_().maximum(rounding) * histogram.weights
    ).sum(0)


def _grid(low: Tensor, high: Tensor, coding: Coding) -> tuple[Tensor, Tensor]:
    # Far from 0, finer levels would only resolve float32's noise.
    span = (high - low).maximum(high.abs() / 2**7)
    scale = span.where(span > 0, 1).clamp(min=span.max() / 2**30).clamp(min=1e-30) / coding.top
    centre = (low + high) / 2 if coding.signed else low
    return scale, coding.silent - (centre / scale).round().long()
