"""Widening a QNN's dead zones while it trains, so that it adapts to them bit by bit."""

import math
from typing import Any

from lapis_snn.common.batches import Inputs
from lapis_snn.converters.passes.dead_zones import DeadZones

# The share of all updates by whose end the target is reached, and how often the zones are set.
_RAMP, _ADJUSTMENTS = 0.4, 20
# Setting them costs about as much as one or two updates.
_FEWEST_UPDATES_BETWEEN = 4


class SparsitySchedule:
    """Takes a QNN from the sparsity that it has to a target, and holds it there.

    Holding takes work too, since training would make values larger to escape their dead zones.

    Args:
        samples: One batch, on which the sparsity is measured.
        target: None holds what the QNN has, if it has dead zones, and otherwise does nothing.
    """

    def __init__(self, qnn: Any, samples: Inputs, target: float | None) -> None:
        self._zones: DeadZones | None = None
        if target or has_dead_zones(qnn):
            self._zones = DeadZones(qnn, samples)
            self._start = self._zones.sparsity()
            self._target = self._start if target is None else target
            self._zones.check_within_reach(self._target)

    def before_update(self, update: int, updates: int) -> None:
        """The sparsity rises quickly at first, and slowly near its target (Zhu and Gupta, 2017)."""
        interval = max(_FEWEST_UPDATES_BETWEEN, math.ceil(updates / _ADJUSTMENTS))
        if self._zones and update % interval == 0:
            left = max(0.0, 1 - (update + interval) / (_RAMP * updates)) ** 3
            self._zones.approach(self._target + left * (self._start - self._target))

    def finish(self) -> None:
        """Make up for any drift since the last adjustment."""
        if self._zones:
            self._zones.reach(self._target)


def has_dead_zones(qnn: Any) -> bool:
    return any(hasattr(layer, "dead_zone") for layer in qnn.modules())
