"""The definition of a converted network's neurons: one step after another, on any device.

Spikes are held as `lapis_snn.functional.coding.Coding` says. With ``signed``, a value has an ON
and an OFF line, whose weights are opposite.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from lapis_snn.ops.integer.reference import as_threshold, silence


def accumulate(arriving: Callable[[int], Tensor], window: int) -> Tensor:
    """Each step, what arrives is added to the current, and the current to the membrane."""
    current = membrane = arriving(0).long()
    for step in range(1, window):
        current = current + arriving(step).long()
        membrane = membrane + current
    return membrane


def integrate(times: Tensor, weights: Tensor, window: int, signed: bool = False) -> Tensor:
    """Membranes ``[G, R, O]`` that spikes ``[G, R, K]`` charge through weights ``[G, K, O]``."""
    weights = weights.double()
    return accumulate(lambda step: _sent(times, step, window, signed).double() @ weights, window)


def relay(times: Tensor, weights: Tensor, window: int, signed: bool = False) -> Tensor:
    """Membranes that each have one synapse, from the spike in their place."""
    return accumulate(lambda step: _sent(times, step, window, signed).long() * weights, window)


def fire(
    membrane: Tensor,
    threshold: Tensor,
    window: int,
    signed: bool = False,
    head_start: Tensor | int = 0,
) -> Tensor:
    """The first step at which a held membrane meets a level that moves by its threshold."""
    return _first_spikes(on_levels(membrane + head_start, threshold), window, signed)


def fire_on_quotients(
    x: Tensor, divisor: Tensor, gain: Tensor, offset: Tensor, window: int, signed: bool = False
) -> Tensor:
    """The same, for neurons that divide by taking the divisor as their threshold."""
    return fire(*as_threshold(x, divisor, gain, offset), window, signed)


def fire_on_ladders(membrane: Tensor, upper: Tensor, lower: Tensor, signed: bool = False) -> Tensor:
    """The same, for levels that are the rungs of ladders.

    The rungs lie along the last axis, from code 1 on. ``lower`` may lack the high ones.
    """
    window = upper.shape[-1] // (1 + signed)
    return _first_spikes(lambda code: beyond_rung(membrane, upper, lower, code), window, signed)


def stop_early(times: Tensor, window: int, dead_zone: Tensor, spared_tokens: int) -> Tensor:
    """Neurons rest in the last ``dead_zone`` steps of their window, but for the first tokens'."""
    return silence(times, window, dead_zone, spared_tokens)


def distances(q: Tensor, k: Tensor, window: int, signed: bool = False) -> Tensor:
    """Count the steps and lines in which just one of two tokens has fired.

    Spikes ``[G, N, D]`` and ``[G, M, D]`` give ``[G, N, M]``.
    """
    if signed:
        q, k = (torch.cat([x, 2 * window - x], 2) for x in (q, k))
    apart = torch.zeros(*q.shape[:2], k.shape[1], dtype=torch.float64, device=q.device)
    q_fired, k_fired = torch.zeros_like(q).double(), torch.zeros_like(k).double()
    for step in range(window):
        q_fired += q == step
        k_fired += k == step
        apart += q_fired @ (1 - k_fired).mT + (1 - q_fired) @ k_fired.mT
    return apart.long()


def margins(beyond: Callable[[int], Tensor], step: int, window: int, signed: bool) -> list[Tensor]:
    """For each line, by how much its neurons are past the level of ``step``; from 0 on they fire.

    ``beyond(code)`` is not negative where the code is at least that. The ON level falls from the
    top, and the OFF level rises from the bottom.
    """
    if signed:
        return [beyond(2 * window - step), -1 - beyond(step + 1)]
    return [beyond(window - step)]


def on_levels(membrane: Tensor, threshold: Tensor) -> Callable[[int], Tensor]:
    """By how much a membrane is above a code's level, if the levels lie ``threshold`` apart."""
    return lambda code: membrane - code * threshold


def beyond_rung(membrane: Tensor, upper: Tensor, lower: Tensor, rung: int) -> Tensor:
    """By how much a membrane is above the upper ladder's rung, or below the lower one's."""
    above = membrane - upper[..., rung - 1]
    return above.maximum(lower[..., rung - 1] - membrane) if rung <= lower.shape[-1] else above


def _sent(times: Tensor, step: int, window: int, signed: bool) -> Tensor:
    """What each value sends in ``step``: 1, 0, or on the OFF line -1."""
    on = (times == step).char()
    return on - (times == 2 * window - step).char() if signed else on


def _first_spikes(beyond: Callable[[int], Tensor], window: int, signed: bool) -> Tensor:
    times = torch.full_like(beyond(1), window, dtype=torch.uint8)
    for step in range(window):
        each_line = margins(beyond, step, window, signed)
        for margin, time in zip(each_line, (step, 2 * window - step), strict=False):
            times.masked_fill_((margin >= 0) & (times == window), time)
    return times
