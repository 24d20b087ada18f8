"""From softmax attention to attention in one spike, with no labels."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lapis_snn.converters.passes.choose_ranges import Demands, choose_grid
from lapis_snn.converters.passes.importance import of_channels, of_places
from lapis_snn.converters.passes.round_weights import Examples, round_into
from lapis_snn.converters.rules.linear import float_linear
from lapis_snn.converters.rules.softmax import SoftmaxAttention
from lapis_snn.functional.coding import Coding
from lapis_snn.nn.converted_attention import (
    ConvertedAttention,
    DistanceAttention,
    DotAttention,
    join_heads,
    mix_by_distance,
    split_heads,
)

KINDS = {"lapis": DistanceAttention, "dot": DotAttention}

MOST_COPIES = 8
_DEVIATIONS_CODED = 9.0
# A few queries of more samples teach more than all queries of a few.
_UPDATES, _KEYS_AN_UPDATE, _MOST_QUERIES = 120, 800, 48


class Observed(NamedTuple):
    """What an attention layer reads for the calibration samples.

    Attributes:
        exact: The tokens that give q, those that give k, and v, in the float network.
        rounded: The same from the quantised layers before it.
        scales: Of each channel of those.
        importance: Of each value that it gives.
        added: What its mask and bias add to the scores.
    """

    exact: list[Tensor]
    rounded: list[Tensor]
    scales: list[Tensor]
    importance: Tensor
    added: Tensor | None = None


def convert_attention(
    softmax: SoftmaxAttention,
    seen: Observed,
    kind: str,
    copies: int,
    coding: Coding,
    normalize: str,
    bits: int,
) -> ConvertedAttention:
    """The layer of that ``kind`` whose result is nearest to that of ``softmax``."""
    added = softmax.masking(*seen.exact[2:])
    # Each group of tokens, such as a window, counts as a sample.
    exact, rounded = ([x.flatten(0, -3) for x in part[:3]] for part in (seen.exact, seen.rounded))
    importance = seen.importance.flatten(0, -3).mean(0, keepdim=True)
    seen = Observed(exact, rounded, seen.scales, importance, added)
    queries, keys, v = seen.exact
    q, k = softmax.query(queries) * softmax.scale, softmax.key(keys)
    sizes = queries.shape[2], keys.shape[2], q.shape[2], v.shape[2], softmax.heads
    options: Any = {"signed": coding.signed, "copies": copies if kind == "lapis" else 1}
    layer = KINDS[kind](*sizes, coding.window, normalize, bits, **options).to(q.device)
    layer.masking = softmax.masking
    layer.value_mean.copy_(v.mean((0, 1)))
    projections = [_scaled(softmax.query, softmax.scale), _scaled(softmax.key, 1)]
    if isinstance(layer, DistanceAttention):
        projections = _fit_distances(layer, projections, q, k, seen)
    elif isinstance(layer, DotAttention):
        _fit_products(layer, q, k, seen)
    places = of_places(seen.importance, -1), k.new_ones(k.shape[1])
    for at, (synapses, linear) in enumerate(
        zip((layer.query, layer.key), projections, strict=True)
    ):
        round_into(synapses, linear, Examples(seen.rounded[at], None, seen.scales[at], places[at]))
    return layer


def _scaled(linear: Any, factor: float) -> nn.Linear:
    bias = linear.weight.new_zeros(len(linear.weight)) if linear.bias is None else linear.bias
    return float_linear(linear.weight * factor, bias * factor)


def _fit_products(layer: DotAttention, q: Tensor, k: Tensor, seen: Observed) -> None:
    """Widen the ranges of q and k alike, until their scales have one product in each head."""
    demands = Demands(layer.query_codes.coding)
    # An error in a channel of q counts by the variance of that channel of k, and the reverse.
    places = of_places(seen.importance, -1)[:, None]
    importance = (places * k.var((0, 1), correction=0), q.square().mean((0, 1)).expand_as(k[0]))
    grids = [choose_grid(x, 2, y[None], demands) for x, y in zip((q, k), importance, strict=True)]
    products = (grids[0][0] * grids[1][0]).view(layer.heads, -1)
    widening = (products.amax(1, keepdim=True) / products).sqrt().flatten()
    for codes, (scale, zero_point) in zip((layer.query_codes, layer.key_codes), grids, strict=True):
        middle = demands.coding.top / 2
        codes.set_grid(scale * widening, (middle + (zero_point - middle) / widening).round().long())


def _fit_distances(
    layer: DistanceAttention, projections: list[nn.Linear], q: Tensor, k: Tensor, seen: Observed
) -> list[nn.Linear]:
    """Map q and k so that distances rank keys as products did, and fold the maps in."""
    codes = layer.timing_codes.requires_grad_(False)
    # Beyond every k, it makes no difference how large q is. So the codes need only cover k.
    scale = _DEVIATIONS_CODED / _spread(layer.copies) / codes.coding.top
    codes.set_grid(q.new_tensor([scale]), q.new_tensor([codes.coding.top // 2]))
    q, k, v = (split_heads(x, layer.heads) for x in (q, k, seen.exact[2] - layer.value_mean))
    target = join_heads(nn.functional.scaled_dot_product_attention(q, k, v, seen.added, scale=1.0))
    whitenings, maps, shifts, tau = _closed_form(q, k, layer.copies)
    whitened = [(x - mean) @ matrix for x, (mean, matrix) in zip((q, k), whitenings, strict=True)]
    log_tau = (tau / scale).log()

    weights = of_places(seen.importance, -1)[:, None] * of_channels(seen.importance, -1)
    weights = weights / (weights * target.square()).mean().clamp(min=1e-30)
    for tensor in (*maps, shifts, log_tau):
        tensor.requires_grad_()
    optimizer = torch.optim.Adam(
        [{"params": maps, "lr": 0.0012}, {"params": [shifts, log_tau], "lr": 0.048}]
    )
    (samples, _, queries, _), keys = q.shape, k.shape[2]
    updates = _UPDATES * (2 if queries > _MOST_QUERIES else 1)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, updates)
    random = torch.Generator().manual_seed(0)
    with torch.enable_grad():
        for _ in range(updates):
            chosen = torch.randperm(samples, generator=random)[: max(2, _KEYS_AN_UPDATE // keys)]
            # The first query, which may be a class token's, is always among them.
            others = 1 + torch.randperm(queries - 1, generator=random)[: _MOST_QUERIES - 1]
            rows = nn.functional.pad(others, (1, 0))
            tokens = whitened[0][chosen][:, :, rows], whitened[1][chosen]
            q_codes, k_codes = (
                codes.codes((x @ m).repeat(1, 1, 1, layer.copies) + shift)
                for x, m, shift in zip(tokens, maps, (shifts, shifts.new_zeros(())), strict=True)
            )
            added = (
                None
                if seen.added is None
                else seen.added[chosen].expand(-1, -1, queries, -1)[:, :, rows]
            )
            mixed = mix_by_distance(q_codes, k_codes, v[chosen], log_tau.exp(), "exact", added)
            optimizer.zero_grad()
            (
                weights[rows] * (join_heads(mixed) - target[chosen][:, rows]).square()
            ).mean().backward()
            optimizer.step()
            schedule.step()
    layer.log_tau.copy_(log_tau)
    shared = shifts.unflatten(2, (layer.copies, -1)).mean(2)
    if layer.copies > 1:
        layer.shifts.copy_((shifts.flatten() - layer.copied(shared.flatten())) / scale)
    return [
        _folded(linear, mean, matrix @ fitted, offset)
        for linear, (mean, matrix), fitted, offset in zip(
            projections, whitenings, maps, (shared, 0), strict=True
        )
    ]


def _closed_form(
    q: Tensor, k: Tensor, copies: int
) -> tuple[list[tuple[Tensor, Tensor]], list[Tensor], Tensor, Tensor]:
    """For each head, the means and matrices that whiten q and k, their maps, q's shifts, and tau.

    With ``Cq^(1/2) Ck^(1/2) = U S V^T``, the whitened ``a = q Cq^(-1/2) U`` and
    ``b = k Ck^(-1/2) V`` give ``q.k = sum(S a b)``. For a random rotation R,
    ``s^2 = mean(S)`` and ``M = sqrt(S) R / s``, take ``q' = spread (a + a0) M`` and
    ``k' = b M / spread``; a0 stands for the mean of q. As q' is the wider, ``-|q' - k'|`` is nearly
    ``sign(q') k'`` plus what a row shares. Each channel has several copies, in which q' is shifted
    by ``h_j w``, where w is the root mean square of ``q' - k'``. Their signs add up to a staircase
    that follows q', so the distance ranks keys as the product does, with
    ``tau = sqrt(2 / pi) sum(exp(-h_j^2 / 2)) / (s^2 w)``.
    """
    device, heads, channels = q.device, q.shape[1], q.shape[3]
    (q_mean, q_root, q_inverse), (k_mean, k_root, k_inverse) = map(_moments, (q, k))
    u, strengths, v_t = torch.linalg.svd(q_root @ k_root)
    strengths, shifts = strengths.clamp(min=1e-12), _shifts(copies)
    random = torch.Generator().manual_seed(0)
    rotation = torch.linalg.qr(torch.randn(heads, channels, channels, generator=random).double()).Q
    variance = strengths.mean(1)
    mixing = (strengths / variance[:, None]).sqrt()[:, :, None] * rotation
    head_start = (q_mean @ k_root @ v_t.mT / strengths[:, None]).clamp(-3, 3)
    spread = _spread(copies)
    means = head_start @ mixing
    width = (spread**2 * (1 + means.square().mean((1, 2))) + spread**-2).sqrt()
    tau = math.sqrt(2 / math.pi) * torch.exp(-shifts.square() / 2).sum() / (variance * width)

    def moved(*tensors: Tensor) -> list[Tensor]:
        return [x.to(device, torch.float32) for x in tensors]

    offset = (spread * means).repeat(1, 1, copies)
    offset += width[:, None, None] * shifts.repeat_interleave(channels)
    return (
        [tuple(moved(q_mean, q_inverse @ u)), tuple(moved(k_mean, k_inverse @ v_t.mT))],  # type: ignore[list-item]
        moved(spread * mixing, mixing / spread),
        moved(offset)[0],
        moved(tau)[0],
    )


def _shifts(copies: int) -> Tensor:
    """Where the zeros of a channel's copies lie, in standard deviations of q.

    They are the thresholds of the best uniform quantiser of a normal distribution, whose spacing
    for n levels is near ``2.55 / n^0.7``.
    """
    return (torch.arange(copies).double() - (copies - 1) / 2) * 2.55 / (copies + 1) ** 0.7


def _spread(copies: int) -> float:
    """A finer staircase leaves more to gain from a narrow k."""
    return 1.4 + 0.15 * copies


def _moments(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each head's mean, and the square root of its covariance and of the inverse, on the CPU."""
    rows = x.transpose(0, 1).flatten(1, 2)
    mean = rows.mean(1, keepdim=True)
    covariance = ((rows - mean).mT @ (rows - mean)).double().cpu() / rows.shape[1]
    variances, axes = torch.linalg.eigh(covariance)
    # Whitening must not blow up a direction in which the samples happened not to vary.
    roots = variances.maximum(variances[:, -1:] / 1e6).clamp(min=1e-12).sqrt()[:, None]
    return mean.double().cpu(), (axes * roots) @ axes.mT, (axes / roots) @ axes.mT


def _folded(linear: nn.Linear, mean: Tensor, matrix: Tensor, offset: Any) -> nn.Linear:
    """``x -> (linear(x) - mean) @ matrix + offset`` for each head, as one layer."""
    heads, channels, _ = matrix.shape
    weight = matrix.mT @ linear.weight.view(heads, channels, -1)
    bias = (linear.bias.view(heads, 1, channels) - mean) @ matrix + offset
    return float_linear(weight.flatten(0, 1), bias.flatten())
