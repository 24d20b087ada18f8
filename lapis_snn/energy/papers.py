"""The energy figure that papers on spiking networks print."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass

SOP_PICOJOULES = 0.9
MAC_PICOJOULES = 4.6
CONVENTION = (
    f"As papers count: {SOP_PICOJOULES} pJ a synaptic operation (SOP), and {MAC_PICOJOULES} pJ a "
    "multiply-accumulate (MAC) of real values."
)


@dataclass(frozen=True)
class Papers:
    """One sample's cost in the field's convention, in which membranes, norms and memory are free.

    Attributes:
        parameters: Of the model; for a converted network, its weights and biases.
        steps: The window. Neurons that give whole numbers up to D take D steps for each of theirs.
        sops: One for each spike at each synapse whose weight is not 0, and three for each channel
            of a distance.
        macs: Of the layers that read real values. A still image's first layer counts once.

    >>> Papers(parameters=10, steps=4, sops=1000, macs=500).picojoules
    3200.0
    """

    parameters: int
    steps: int
    sops: float
    macs: float

    @property
    def picojoules(self) -> float:
        """``0.9 * sops + 4.6 * macs``, whatever the report's prices."""
        return SOP_PICOJOULES * self.sops + MAC_PICOJOULES * self.macs

    @property
    def millijoules(self) -> float:
        """The same energy, in the unit of papers' tables."""
        return self.picojoules / 1e9

    def to_dict(self) -> dict[str, float]:
        """The fields, and the energy in both units."""
        return asdict(self) | {"picojoules": self.picojoules, "millijoules": self.millijoules}


def count_sops(operations: Mapping[str, float]) -> float:
    return operations.get("synaptic", 0) + operations.get("distance", 0)
