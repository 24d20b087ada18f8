"""What a sweep of faults found, as a table and as a plot."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from lapis_snn.common.text import printable
from lapis_snn.measure.table import aligned, change_in_points

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_AXES = {"drop": "spikes lost, %", "jitter": "spikes moved by a step, %"}


class Row(NamedTuple):
    """The model under one kind of fault. All four are shares from 0 to 1.

    Attributes:
        error: The standard error of the change from the faultless accuracy, sample by sample.
    """

    drop: float
    jitter: float
    accuracy: float
    error: float


@dataclass(frozen=True, repr=False)
class Sweep:
    """What `sweep` found. Print it for a table.

    Attributes:
        faultless: The model as it is.
        rows: One for each ``drop``, and then for each ``jitter``.
        samples: How many were classified.
    """

    faultless: Row
    rows: tuple[Row, ...]
    samples: int

    def to_dict(self) -> dict[str, Any]:
        """Everything, in types that JSON can hold."""
        rows = [row._asdict() for row in self.rows]
        return {"samples": self.samples, "faultless": self.faultless._asdict(), "rows": rows}

    def plot(self, label: str | None = None, onto: "Figure | None" = None) -> "Figure":
        """Accuracy against each kind of fault. To compare models, draw one ``onto`` another's."""
        from matplotlib.figure import Figure

        kinds = [kind for kind in _AXES if any(getattr(row, kind) for row in self.rows)]
        figure = onto or Figure(figsize=(1 + 4 * len(kinds), 3.4), layout="constrained")
        if not figure.axes:
            for at, kind in enumerate(kinds, 1):
                first = next(iter(figure.axes), None)
                figure.add_subplot(1, len(kinds), at, sharey=first, xlabel=_AXES[kind], gid=kind)
            figure.axes[0].set_ylabel("accuracy, %")
        for axes in figure.axes:
            kind = str(axes.get_gid())
            rows = [self.faultless, *sorted(row for row in self.rows if getattr(row, kind))]
            points = [(100 * getattr(x, kind), 100 * x.accuracy, 100 * x.error) for x in rows]
            name = label and printable(label)
            axes.errorbar(*zip(*points, strict=True), marker="o", markersize=4, label=name)
        if label:
            for text in figure.axes[0].legend(frameon=False).get_texts():
                text.set_parse_math(False)
        return figure

    def __repr__(self) -> str:
        rows = [
            (
                f"{100 * row.drop:g}%",
                f"{100 * row.jitter:g}%",
                f"{row.accuracy:.2%}",
                change_in_points(row, self.faultless),
            )
            for row in (self.faultless, *self.rows)
        ]
        table = aligned(("lost", "moved", "accuracy", "change"), rows)
        return f"{table}\n\n{self.samples:,} samples. Changes are in points, +- one standard error."
