"""The result of an estimate."""

import json
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from lapis_snn.energy.table import tabulate
from lapis_snn.energy.tally import SCOPE, Findings, Tally

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, repr=False)
class Report(Findings):
    """What `estimate` found, with the attributes of `Findings`. Print it for a summary."""

    def to_dict(self) -> dict[str, Any]:
        """Everything, in types that JSON can hold."""

        def with_ratios(tally: Tally) -> dict[str, Any]:
            ratios = "ratios", "full_ratios", "sorted_ratios"
            return tally.to_dict() | {name: getattr(tally, name) for name in ratios}

        return {
            "papers": self.papers.to_dict(),
            "scope": SCOPE,
            "samples": self.samples,
            "window": self.window,
            "latency_steps": self.latency_steps,
            "prices": asdict(self.prices),
            "total": with_ratios(self.total),
            "attention": with_ratios(self.attention) if self.attention else None,
            "layers": {name: tally.to_dict() for name, tally in self.layers.items()},
        }

    def to_json(self) -> str:
        """`to_dict` as JSON text."""
        return json.dumps(self.to_dict(), indent=2)

    def table(self, *, layers: bool = True) -> str:
        """The report as text; without ``layers``, only the summary that `print` shows."""
        return tabulate(self, layers)

    def plot(self) -> "Figure":
        """A bar chart of the SNN beside the dense networks, and of its layers by kind."""
        # matplotlib is loaded only when it is needed.
        from lapis_snn.energy.chart import draw

        return draw(self)

    def __repr__(self) -> str:
        return self.table(layers=False)
