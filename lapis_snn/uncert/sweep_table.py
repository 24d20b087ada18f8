"""What a sweep found, as a table and as a plot."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from lapis_snn.common.text import printable
from lapis_snn.measure.table import aligned, change_in_points

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


class Row(NamedTuple):
    """The whole model under one score and one ``keep``. Accuracies are shares from 0 to 1.

    Attributes:
        accuracy: For ``"random"``, the mean over its seeds.
        error: The standard error of its difference from the unpruned model's, sample by sample.
        by_seed: The accuracy of each seed; one for any other score.
        operations: For one sample, scoring included.
        seconds: Wall time for one sample, scoring included.
    """

    score: str
    keep: float
    accuracy: float
    error: float
    by_seed: tuple[float, ...]
    operations: float
    seconds: float


@dataclass(frozen=True, repr=False)
class Sweep:
    """What `sweep` found. Print it for a table.

    Attributes:
        unpruned: The model as it is.
        rows: One for each ``keep`` and score.
        blocks: The names of the pruned blocks.
        samples: How many were classified.
        unit: What ``operations`` counts.
    """

    unpruned: Row
    rows: tuple[Row, ...]
    blocks: tuple[str, ...]
    samples: int
    unit: str

    def to_dict(self) -> dict[str, Any]:
        """Everything, in types that JSON can hold."""
        rows = [
            row._asdict() | {"by_seed": list(row.by_seed)} for row in (self.unpruned, *self.rows)
        ]
        about = {"blocks": list(self.blocks), "samples": self.samples, "unit": self.unit}
        return about | {"unpruned": rows[0], "rows": rows[1:]}

    def plot(self, against: Sequence[str] = ("keep", "operations", "seconds")) -> "Figure":
        """Accuracy against ``keep``, against operations and against time, or some of these."""
        from matplotlib.figure import Figure

        axes = {
            "keep": (1, "share of tokens kept"),
            "operations": (1e-6, f"million {self.unit} a sample"),
            "seconds": (1e3, "milliseconds a sample"),
        }
        if not against or not set(against) <= set(axes):
            raise ValueError(f"against must list some of {', '.join(axes)}; got {against!r}")
        figure = Figure(figsize=(3.5 + 2.5 * len(against), 3.6), layout="constrained")
        (panels,) = figure.subplots(1, len(against), sharey=True, squeeze=False)
        for panel, field in zip(panels, against, strict=True):
            self._draw(panel, field, *axes[field])
        panels[0].set_ylabel("accuracy, %")
        # Labels that are passed by hand are shown even if they begin with an underscore.
        legend = panels[0].legend(panels[0].containers, map(printable, self._scores), frameon=False)
        for label in legend.get_texts():
            label.set_parse_math(False)
        return figure

    def __repr__(self) -> str:
        header = ("score", "keep", "accuracy", "change", "seeds", self.unit, "saved", "ms", "speed")
        table = aligned(header, [self._cells(row) for row in (self.unpruned, *self.rows)])
        return (
            f"{table}\n\n{self.samples:,} samples; pruned in {printable(', '.join(self.blocks))}. "
            "Changes are in points, +- one standard error.\n"
            "Operations and time are for one sample through the whole model, scoring included."
        )

    @property
    def _scores(self) -> list[str]:
        return list(dict.fromkeys(row.score for row in self.rows))

    def _cells(self, row: Row) -> tuple[str, ...]:
        whole = self.unpruned
        seeds = f"{100 * min(row.by_seed):.2f}..{100 * max(row.by_seed):.2f}"
        return (
            row.score,
            f"{row.keep:.3g}",
            f"{row.accuracy:.2%}",
            change_in_points(row, whole),
            seeds if len(row.by_seed) > 1 else "",
            f"{row.operations:,.0f}",
            f"{1 - row.operations / whole.operations:.1%}" if whole.operations else "",
            f"{1000 * row.seconds:.3g}",
            f"{whole.seconds / row.seconds:.2f}x",
        )

    def _draw(self, axes: "Axes", field: str, scale: float, label: str) -> None:
        for score in self._scores:
            rows = sorted(
                (row for row in self.rows if row.score == score), key=lambda row: row.keep
            )
            places = [getattr(row, field) * scale for row in rows]
            accuracies, errors = [100 * x.accuracy for x in rows], [100 * x.error for x in rows]
            axes.errorbar(places, accuracies, errors, marker="o", markersize=4, capsize=2)
        place, accuracy = getattr(self.unpruned, field) * scale, 100 * self.unpruned.accuracy
        axes.axhline(accuracy, color="0.7", linewidth=1, zorder=0)
        axes.plot(place, accuracy, "k*", markersize=9)
        axes.annotate(
            "unpruned", (place, accuracy), (0, -14), textcoords="offset points", ha="right"
        )
        axes.set_xlabel(label)
