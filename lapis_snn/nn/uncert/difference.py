"""How far a token differs from its neighbours in space and time, after TP-Spikformer."""

from typing import Any

import torch
from torch import Tensor

from lapis_snn.nn.uncert import selection
from lapis_snn.nn.uncert.scores import TokenScore
from lapis_snn.nn.uncert.tokens import Tokens

_NEIGHBOURS = 8


class Difference(TokenScore, name="difference"):
    reads = "keys"

    def rank(self, tokens: Tokens) -> Tensor:
        """Each token's share of its sample's spatial differences, plus that of the temporal ones.

        The sum is multiplied by both totals, so that integers stay integers.
        """
        states, changes = tokens.states(), tokens.changes()
        spatial = _from_neighbours(states if states.is_floating_point() else states.int(), tokens)
        totals = [x.sum(1, keepdim=True) for x in (spatial, changes)]
        of_space, of_time = (total + (total == 0) for total in totals)
        return spatial * of_time + changes * of_space

    def work(self, values: int, top: int) -> list[tuple[Any, ...]]:
        """Four additions give a 3 x 3 sum; then come a difference and a total."""
        bits = (9 * top).bit_length() + 1
        return [("membrane", 6 * values, bits), ("multiplication", values, bits, "multiply")]


def _from_neighbours(states: Tensor, tokens: Tokens) -> Tensor:
    """Eight times the L1 distance to the mean of the neighbours that are left, or else of all."""
    (rows, columns), places = tokens.grid, tokens.places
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
