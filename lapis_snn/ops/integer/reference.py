"""The integer operators in plain torch, on any device."""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

#: Each token is shifted until its values fit this many bits, so that their squares add up exactly.
TOKEN_BITS = 16
#: A gain of 1 in `quotient_codes`.
FRACTION_BITS = 12
FLOAT32_IS_EXACT_BELOW = 2**24
_LARGEST_BYTE = {torch.uint8: 255, torch.int8: 128}


def exact_product(codes: Tensor, weights: Tensor, top: int = 255) -> Tensor:
    """``codes @ weights`` in int64, for codes in ``0..top`` and weights of 8 or 16 bits.

    It multiplies in float32, because most GPUs are slow in float64. Each factor is a byte, which
    TF32 and bfloat16 hold exactly, and each float sum ends before it can reach 2^24. The caller
    must turn autocast off, which would round the sums.
    """
    if weights.dtype == torch.int16:
        high, low = (weights >> 8).to(torch.int8), (weights & 255).to(torch.uint8)
        return exact_product(codes, low, top).add_(exact_product(codes, high, top), alpha=256)
    taps = FLOAT32_IS_EXACT_BELOW // (top * _LARGEST_BYTE[weights.dtype])
    parts = zip(codes.split(taps, -1), weights.split(taps, -2), strict=True)
    return functools.reduce(Tensor.add_, ((x.float() @ w.float()).long() for x, w in parts))


def floor_to_codes(
    membrane: Tensor, threshold: Tensor, window: int, head_start: Tensor | None = None
) -> Tensor:
    """``clamp((membrane + head_start) // threshold, 0, window)`` as bytes."""
    charged = membrane if head_start is None else membrane + head_start
    # Below 2^53, a float64 quotient never rounds up to a whole number. Integer division is slow.
    return charged.double().div_(threshold).floor_().clamp_(0, window).to(torch.uint8)


def silence(x: Tensor, centre: int, dead_zone: Tensor, spared_tokens: int) -> Tensor:
    """Move the bytes within ``dead_zone`` of ``centre`` onto it, but for axis 1's first places."""
    near = (x.short() - centre).abs() <= dead_zone
    near[:, :spared_tokens] = False
    return x.masked_fill(near, centre)


def weighted_sum(membranes: Sequence[Tensor], gains: Tensor, bias: Tensor) -> Tensor:
    """Each membrane times its gain, plus the bias."""
    total = bias
    for membrane, gain in zip(membranes, gains, strict=True):
        total = torch.addcmul(total, membrane, gain)
    return total


def shifted(membrane: Tensor, shifts: Tensor) -> Tensor:
    """Shifted right, with halves rounded up."""
    return (membrane + (1 << shifts >> 1)) >> shifts


def as_threshold(x: Tensor, divisor: Tensor, gain: Tensor, offset: Tensor) -> tuple[Tensor, Tensor]:
    """Two integers in the ratio ``(x * gain / divisor + offset) / 2^FRACTION_BITS``."""
    return (x * gain).addcmul_(divisor, offset), divisor << FRACTION_BITS


def quotient_codes(x: Tensor, divisor: Tensor, gain: Tensor, offset: Tensor, window: int) -> Tensor:
    """The codes of that ratio."""
    return floor_to_codes(*as_threshold(x, divisor, gain, offset), window)


def rungs_reached(membrane: Tensor, upper: Tensor, lower: Tensor) -> Tensor:
    """How many rungs of ``upper`` a membrane is at or above, or of ``lower`` at or below, if more.

    The rungs lie along the last axis, and the other axes broadcast to a sample.
    """
    # searchsorted takes one row of values for each ladder.
    varying = [axis + 1 for axis, size in enumerate(upper.shape[:-1]) if size > 1]
    front = list(range(len(varying)))
    moved = membrane.movedim(varying, front)
    ladders = math.prod(upper.shape[:-1])
    rows = moved.reshape(ladders, moved.numel() // ladders).contiguous()

    def search(ladder: Tensor, values: Tensor) -> Tensor:
        rungs = ladder.reshape(ladders, ladder.shape[-1]).long()
        return torch.searchsorted(rungs, values, right=True, out_int32=True)

    codes = search(upper, rows)
    if lower.shape[-1]:
        codes = codes.maximum(search(-lower, -rows))
    return codes.to(torch.uint8).view(moved.shape).movedim(front, varying)


def moments(tokens: Tensor, centred: bool, floor: int) -> tuple[Tensor, Tensor]:
    """The values of each last axis in `TOKEN_BITS` bits, and their mean square with the floor's."""
    width = tokens.shape[-1]
    if centred:
        tokens = tokens - tokens.sum(-1, keepdim=True) // width
    largest = tokens.abs().amax(-1, keepdim=True).clamp_(min=floor)
    octaves = 1 << torch.arange(TOKEN_BITS, 63, device=tokens.device)
    shifts = torch.bucketize(largest, octaves, right=True)
    values, floors = tokens >> shifts, torch.full_like(shifts, floor) >> shifts
    return values, values.square().sum(-1, keepdim=True) // width + floors.square()


def norm_codes(
    tokens: Tensor, centred: bool, floor: int, line: list[Tensor], window: int
) -> Tensor:
    """`quotient_codes` of the tokens' `moments`; ``line`` is their gain and offset."""
    values, variance = moments(tokens, centred, floor)
    # Below 2^52, the float64 root of a whole number never rounds up to a whole number.
    deviation = variance.double().sqrt().long().clamp_(min=1)
    return quotient_codes(values, deviation, line[0], line[1], window)


def distances(q: Tensor, k: Tensor) -> Tensor:
    """The L1 distances ``[G, N, M]`` between codes ``[G, N, D]`` and ``[G, M, D]``."""
    return torch.cdist(q.float(), k.float(), p=1).long()


def affinities_of_distances(distances: Tensor, mantissas: Tensor, octaves: Tensor) -> Tensor:
    """Each distance's mantissa in int16, halved for each octave beyond its row's least.

    The distances are ``[B, heads, N, M]``, and both tables have a row for each head.
    """
    shifts = _read(octaves, distances)
    shifts.sub_(shifts.amin(3, keepdim=True)).clamp_(max=15)
    return _read(mantissas, distances) >> shifts.short()


def affinities_of_scores(scores: Tensor, shifts: Tensor, table: Tensor) -> Tensor:
    """The table's entry for each score's gap to its row's largest, shifted right."""
    gaps = (scores.amax(3, keepdim=True) - scores) >> shifts[:, None, None]
    return _read(table, gaps.clamp_(max=table.shape[1] - 1))


def mixed_codes(
    affinities: Tensor, v: Tensor, exact: bool, line: list[Tensor], window: int
) -> Tensor:
    """`quotient_codes` of ``affinities @ (v - zero_points)`` and each row's sum.

    Unless ``exact``, the sum is rounded to a power of two. ``line`` holds the zero points, the gain
    and the offset, which broadcast to ``[heads, 1, channels]``.
    """
    zero_points, gain, offset = line
    total = row_sums(affinities)
    sums = exact_product(v.mT, affinities.short().mT).mT.addcmul_(total, zero_points, value=-1)
    divisor = total if exact else 2 ** total.double().log2().round().long()
    return quotient_codes(sums, divisor, gain, offset, window)


def row_sums(affinities: Tensor) -> Tensor:
    """The sums along the last axis, which is kept."""
    return affinities.sum(-1, keepdim=True)


def _read(table: Tensor, places: Tensor) -> Tensor:
    return table[:, None].expand(*places.shape[:3], -1).gather(3, places)
