"""What layers spend, and what a whole network does."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from lapis_snn.energy.papers import Papers
from lapis_snn.energy.prices import Prices

SCOPE = (
    "An estimate for one sample. The full energy adds memory traffic and routing to the "
    "arithmetic, with all memory on the chip and no weight used twice for one read. "
    "Sorted is the same on a chip that sorts spikes by time, and keeps its sums in registers."
)


@dataclass(frozen=True)
class Tally:
    """What one layer, or several together, spend on a sample.

    Attributes:
        neurons: How many can fire.
        spikes: How many did.
        operations: The SNN's count of each kind.
        picojoules_by_kind: Their energy.
        dense_macs: The multiply-accumulates of the same layers run dense, once.
        dense_picojoules: Their energy in ``"float32"`` and ``"int8"``, and in
            ``"float32_skipping_zeros"`` and ``"int8_skipping_zeros"``. Where a sample's frames
            differ, a dense network runs for each of them.
        traffic_picojoules: What the SNN spends beyond arithmetic: on ``"weights"``, ``"state"``
            and ``"routing"``.
        dense_traffic_picojoules: The same, in all, for each dense network.
        sorted_picojoules: The SNN's full energy on a chip that sorts its spikes.
        dense_sorted_picojoules: Each dense network's, with the same reuse of its inputs.
    """

    neurons: int
    spikes: float
    operations: dict[str, float]
    picojoules_by_kind: dict[str, float]
    dense_macs: int
    dense_picojoules: dict[str, float]
    traffic_picojoules: dict[str, float] = field(default_factory=dict)
    dense_traffic_picojoules: dict[str, float] = field(default_factory=dict)
    sorted_picojoules: float = 0.0
    dense_sorted_picojoules: dict[str, float] = field(default_factory=dict)

    @property
    def picojoules(self) -> float:
        """The energy of the SNN's arithmetic."""
        return sum(self.picojoules_by_kind.values())

    @property
    def spikes_per_neuron(self) -> float | None:
        """At most 1 if they fire once; None where there are no neurons."""
        return self.spikes / self.neurons if self.neurons else None

    @property
    def ratios(self) -> dict[str, float]:
        """Each dense energy over the SNN's. Below 1, the SNN loses."""
        return {name: dense / self.picojoules for name, dense in self.dense_picojoules.items()}

    @property
    def full_picojoules(self) -> float:
        """The SNN's arithmetic, memory traffic and routing."""
        return self.picojoules + sum(self.traffic_picojoules.values())

    @property
    def dense_full_picojoules(self) -> dict[str, float]:
        """The same for each dense network."""
        return _sum_by_key([self.dense_picojoules, self.dense_traffic_picojoules])

    @property
    def full_ratios(self) -> dict[str, float]:
        """`ratios`, of the full energies."""
        return {name: x / self.full_picojoules for name, x in self.dense_full_picojoules.items()}

    @property
    def sorted_ratios(self) -> dict[str, float]:
        """`ratios`, of the full energies in the sorted dataflow."""
        return {k: x / self.sorted_picojoules for k, x in self.dense_sorted_picojoules.items()}

    @staticmethod
    def sum(tallies: Iterable["Tally"]) -> "Tally":
        """Several layers together."""
        parts = list(tallies)
        return Tally(
            neurons=sum(part.neurons for part in parts),
            spikes=sum(part.spikes for part in parts),
            operations=_sum_by_key(part.operations for part in parts),
            picojoules_by_kind=_sum_by_key(part.picojoules_by_kind for part in parts),
            dense_macs=sum(part.dense_macs for part in parts),
            dense_picojoules=_sum_by_key(part.dense_picojoules for part in parts),
            traffic_picojoules=_sum_by_key(part.traffic_picojoules for part in parts),
            dense_traffic_picojoules=_sum_by_key(part.dense_traffic_picojoules for part in parts),
            sorted_picojoules=sum(part.sorted_picojoules for part in parts),
            dense_sorted_picojoules=_sum_by_key(part.dense_sorted_picojoules for part in parts),
        )

    def to_dict(self) -> dict[str, Any]:
        """The fields, with the SNN's two energies and ``spikes_per_neuron``."""
        derived = ("picojoules", "full_picojoules", "spikes_per_neuron")
        return {name: getattr(self, name) for name in derived} | asdict(self)


@dataclass(frozen=True, repr=False)
class Findings:
    """The figures of a `Report`, from which its table and its chart are made.

    Attributes:
        papers: The figure that papers print. All else belongs to the fuller model.
        total: The whole network.
        attention: Its attention layers with their four projections, whose dense counterpart is
            dot-product attention; None if it has none.
        layers: Each node that computes, by name, in running order.
        window: Steps in a window.
        latency_steps: From the first input spike to the logits.
        samples: How many were counted; 0 if the firing rate was assumed.
        prices: Those used.
    """

    papers: Papers
    total: Tally
    attention: Tally | None
    layers: dict[str, Tally]
    window: int
    latency_steps: int
    samples: int
    prices: Prices


def _sum_by_key(parts: Iterable[Mapping[str, float]]) -> dict[str, float]:
    total: dict[str, float] = {}
    for part in parts:
        for key, value in part.items():
            total[key] = total.get(key, 0) + value
    return total
