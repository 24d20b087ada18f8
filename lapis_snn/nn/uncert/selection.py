"""Choosing tokens by their scores, taking them out of ``[T, B, N, C]``, and putting them back."""

import math
from collections.abc import Callable, Sequence
from numbers import Real

import torch
from torch import Tensor

from lapis_snn.ops.integer import form_for

_PAIRS_AT_ONCE = 2**22
# Scores of 0 and below still get a weight, so that a group of them has a plain mean.
_WEIGHT_RANGE = (1e-30, 1e30)


def check_keep(keep: float) -> float:
    if isinstance(keep, bool) or not isinstance(keep, Real) or not 0 < float(keep) <= 1:
        raise ValueError(
            f"keep is the share of tokens that stay, in (0, 1]; got {keep!r}. For 80%, pass 0.8"
        )
    return float(keep)


def check_mode(mode: str) -> None:
    if mode not in ("prune", "merge"):
        raise ValueError(f"mode must be 'prune' or 'merge', got {mode!r}")


def kept_count(keep: float, tokens: int) -> int:
    """``keep * tokens``, rounded half up as in decimal arithmetic, and at least 1.

    >>> kept_count(0.8, 64), kept_count(0.285, 100), kept_count(0.01, 4)
    (51, 29, 1)
    """
    return min(tokens, max(1, math.floor(round(keep * tokens, 9) + 0.5)))


def top_tokens(scores: Tensor, count: int) -> Tensor:
    """The places ``[B, count]`` of the highest scores, in order. A tie goes to the lower place."""
    return scores.sort(dim=1, descending=True, stable=True).indices[:, :count].sort(1).values


def without_fixed(x: Tensor, fixed: Sequence[int]) -> Tensor:
    """Tokens ``[B, N, ...]`` without so many at each end, such as a class token."""
    return x[:, fixed[0] : x.shape[1] - fixed[1]]


def take(tokens: Tensor, indices: Tensor) -> Tensor:
    """The tokens at ``indices`` ``[B, K]``, with their channels where they were in memory."""
    if tokens.stride(3) != 1:
        return tokens.mT.gather(3, _for_each_channel(indices, tokens)).mT
    rows = tokens.flatten(1, 2).index_select(1, in_batch(indices, tokens.shape[2]))
    return rows.unflatten(1, indices.shape)


def put(tokens: Tensor, indices: Tensor, kept: Tensor) -> Tensor:
    """A copy of ``tokens`` with ``kept`` at ``indices``."""
    dtype = torch.promote_types(tokens.dtype, kept.dtype)
    tokens, kept = tokens.to(dtype), kept.to(dtype)
    if tokens.stride(3) != 1:
        return tokens.mT.scatter(3, _for_each_channel(indices, tokens), kept.mT).mT
    places = in_batch(indices, tokens.shape[2])
    rows = tokens.flatten(1, 2).index_copy(1, places, kept.flatten(1, 2))
    return rows.unflatten(1, tokens.shape[1:3])


def find_grid(tokens: int, grid: tuple[int, int] | None) -> tuple[int, int]:
    """The rows and columns that are given, or else a square, or else one row."""
    if grid is None:
        side = math.isqrt(tokens)
        return (side, side) if side * side == tokens else (1, tokens)
    if math.prod(grid) != tokens:
        raise ValueError(f"grid={grid} does not hold {tokens} tokens; pass their rows and columns")
    return grid


def check_grid(grid: tuple[int, int] | None) -> None:
    sides = grid if isinstance(grid, tuple | list) else ()
    if grid is not None and not (len(sides) == 2 and all(type(x) is int and x > 0 for x in sides)):
        raise ValueError(f"grid must be (rows, columns), got {grid!r}")


def nearest_on_grid(places: Tensor, indices: Tensor, columns: int) -> Tensor:
    """For each token, which of the kept ones lies nearest; a tie goes to the first.

    Args:
        places: Where the tokens lie on a grid of ``columns``, read row by row; ``[B, N]``.
        indices: The kept tokens, ``[B, K]``.
    """
    samples = max(1, _PAIRS_AT_ONCE // max(1, places.shape[1] * indices.shape[1]))
    nearest = []
    for every, chosen in zip(places.split(samples), indices.split(samples), strict=True):
        here, there = every[:, :, None].int(), every.gather(1, chosen)[:, None].int()
        down, across = here // columns - there // columns, here % columns - there % columns
        nearest.append((down * down + across * across).min(2).indices)
    return torch.cat(nearest)


@torch.no_grad()
def nearest_in_time(
    codes: Tensor,
    indices: Tensor,
    fixed: Sequence[int],
    distances: Callable[[Tensor, Tensor], Tensor] | None = None,
) -> Tensor:
    """For each token, which of the kept ones has the nearest codes; a tie goes to the first.

    Args:
        codes: ``[B, N, C]``.
        indices: The kept tokens, ``[B, K]``. Each is its own nearest.
        fixed: So many kept ones at each end, such as a class token, take in no other.
    """
    codes = codes.nan_to_num(0).to(torch.uint8)
    open_ones = take(codes[None], without_fixed(indices, fixed))[0]
    distances = distances or form_for(codes).distances
    queries = max(1, _PAIRS_AT_ONCE // max(1, len(codes) * open_ones.shape[1]))
    nearest = [distances(some, open_ones).min(2).indices for some in codes.split(queries, 1)]
    own = torch.arange(indices.shape[1], device=indices.device).expand_as(indices)
    return (torch.cat(nearest, 1) + fixed[0]).scatter(1, indices, own)


def group_sizes(groups: Tensor, sizes: Tensor | None, count: int) -> Tensor:
    """How many each of ``count`` groups holds, if its tokens ``[B, N]`` hold ``sizes``, or one."""
    sizes = torch.ones_like(groups) if sizes is None else sizes
    return sizes.new_zeros(len(groups), count).scatter_add(1, groups, sizes)


def merge(tokens: Tensor, scores: Tensor, groups: Tensor, count: int) -> Tensor:
    """The mean of each of ``count`` groups, weighted by score. ``groups`` is ``[B, N]``."""
    weights = scores.float().nan_to_num(1).clamp(*_WEIGHT_RANGE)
    totals = group_sizes(groups, weights, count)
    weighted = (tokens * (weights / totals.gather(1, groups))[:, :, None]).flatten(1, 2)
    means = weighted.new_zeros(len(tokens), len(groups) * count, tokens.shape[3])
    means = means.index_add(1, in_batch(groups, count), weighted).unflatten(1, (len(groups), count))
    return means.to(tokens.dtype) if tokens.is_floating_point() else means


def in_batch(indices: Tensor, tokens: int) -> Tensor:
    """Places within samples of ``tokens``, as places among the whole batch's tokens."""
    return (indices + tokens * torch.arange(len(indices), device=indices.device)[:, None]).flatten()


def _for_each_channel(indices: Tensor, tokens: Tensor) -> Tensor:
    return indices[None, :, None].expand(len(tokens), -1, tokens.shape[3], -1)
