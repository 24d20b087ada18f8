"""How far a token differs from its neighbours in space and time, after TP-Spikformer."""

from typing import NamedTuple

import torch
from torch import Tensor

from lapis_snn.nn.uncert import selection

_NEIGHBOURS = 8


class Sites(NamedTuple):
    """Where tokens lie: ``places`` ``[B, N]`` on a ``grid`` that is read row by row."""

    places: Tensor
    grid: tuple[int, int]


def difference(states: Tensor, changes: Tensor, sites: Sites) -> Tensor:
    """Each token's share of its sample's spatial differences, plus that of the temporal ones.

    The sum is multiplied by both totals, so that integers stay integers.

    Args:
        states: The tokens ``[steps, B, N, C]``.
        changes: How much each changes from step to step, ``[B, N]``.
    """
    spatial = _from_neighbours(states if states.is_floating_point() else states.int(), sites)
    totals = [x.sum(1, keepdim=True) for x in (spatial, changes)]
    of_space, of_time = (total + (total == 0) for total in totals)
    return spatial * of_time + changes * of_space


def _from_neighbours(states: Tensor, sites: Sites) -> Tensor:
    """Eight times the L1 distance to the mean of the neighbours that are left, or else of all."""
    (rows, columns), places = sites.grid, sites.places
    counted = torch.nn.functional.pad(states, (0, 1), value=1)
    field = counted.new_zeros(*counted.shape[:2], (rows + 2) * (columns + 2), counted.shape[3])
    inside = (places // columns + 1) * (columns + 2) + places % columns + 1
    field = selection.put(field, inside, counted).unflatten(2, (rows + 2, columns + 2))
    field = field[:, :, :-2] + field[:, :, 1:-1] + field[:, :, 2:]
    field = field[:, :, :, :-2] + field[:, :, :, 1:-1] + field[:, :, :, 2:]
    around = selection.take(field.flatten(2, 3), places) - counted
    around = around.where(around[..., -1:] > 0, counted.sum(2, keepdim=True, dtype=around.dtype))
    count = around[..., -1:]
    apart = _NEIGHBOURS * (states * count - around[..., :-1]).abs().sum((0, 3))
    return apart / count[0, ..., 0] if apart.is_floating_point() else apart // count[0, ..., 0]
