"""Uncert's score in integers: logits in fixed point, and softplus from a table."""

import math

import torch
from torch import Tensor

#: Fraction bits of logits and evidence, of an uncertainty, and of the two weights over time.
LOGIT_BITS, UNCERTAINTY_BITS, WEIGHT_BITS = 10, 18, 12
# softplus(x) - max(x, 0) for each size of x. It ends in 0, which serves all larger ones.
_BEND = [
    round(math.log1p(math.exp(-size / 2**LOGIT_BITS)) * 2**LOGIT_BITS)
    for size in range(8 << LOGIT_BITS)
]


def of_each_step(
    times: Tensor, window: int, weight: Tensor, scale: Tensor, bias: Tensor, by_events: bool
) -> Tensor:
    """The uncertainties ``[tokens, window]`` of a head that spikes ``[tokens, C]`` charge.

    Args:
        weight: int8 ``[classes, C]``. A logit is ``scale * membrane + bias``.
        by_events: Use the CPU's kernel, and not the definition.
    """
    largest = (scale.abs() * weight.shape[1] * 128 * window + bias.abs()).max().item()
    shift = 61 - LOGIT_BITS - math.ceil(math.log2(largest + 1))
    gains, offsets = ((x * 2.0 ** (LOGIT_BITS + shift)).round().long() for x in (scale, bias))
    offsets, bend = offsets + (1 << shift - 1), torch.tensor(_BEND, device=times.device)
    if by_events:
        from lapis_snn.ops.uncert.cpu import integer_evidence

        evidence = integer_evidence(times, window, weight, gains, offsets, shift, bend)
    else:
        current = membrane = gains.new_zeros(len(times), len(weight))
        evidence = gains.new_empty(len(times), window)
        for step in range(window):
            current = current + ((times == step).double() @ weight.T.double()).long()
            membrane = membrane + current
            logits = membrane * gains + offsets >> shift
            softplus = logits.clamp(min=0) + bend[logits.abs().clamp(max=len(bend) - 1)]
            evidence[:, step] = softplus.sum(1)
    prior = len(weight) << LOGIT_BITS
    return (prior << UNCERTAINTY_BITS) // (evidence + prior)


def over_time(steps: Tensor, of_mean: float, of_deviation: float) -> Tensor:
    """In units of ``2^-(UNCERTAINTY_BITS + WEIGHT_BITS) / window``."""
    total = steps.sum(1)
    # Below 2^52, the float64 root of a whole number never rounds up to a whole number.
    spread = (steps.shape[1] * steps.square().sum(1) - total.square()).double().sqrt().long()
    # Only the ratio of the weights matters, and a huge one must not overflow.
    unit = 2**WEIGHT_BITS / max(1, abs(of_deviation))
    return total * round(of_mean * unit) + spread * round(of_deviation * unit)
