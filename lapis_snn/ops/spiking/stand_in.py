"""A stand-in for the module `reference`, through which a caller sees what a node's neurons hold."""

from types import ModuleType
from typing import Any

from torch import Tensor

from lapis_snn.ops.integer.reference import as_threshold
from lapis_snn.ops.spiking import reference


class StandIn(ModuleType):
    """Has the reference's operations, but for those that a subclass replaces."""

    def __init__(self) -> None:
        super().__init__(type(self).__name__)

    def __getattr__(self, name: str) -> Any:
        return getattr(reference, name)

    def fire_on_quotients(
        self, x: Tensor, divisor: Tensor, gain: Tensor, offset: Tensor, window: int, signed: bool
    ) -> Tensor:
        # The reference's own would call its ``fire``, and not the subclass's.
        return self.fire(*as_threshold(x, divisor, gain, offset), window, signed)
