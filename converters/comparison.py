"""The result of `compare`."""

import textwrap
from dataclasses import dataclass
from typing import TYPE_CHECKING

from lapis_snn.common.text import printable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_LAYERS_NAMED = 5


@dataclass(frozen=True, repr=False)
class Comparison:
    """What `compare` found. Print it for a table.

    Of a result with more than 32 outputs that are not classes, the error is the median output's.

    Attributes:
        agreement: The share, from 0 to 1, of samples with the same top class in the first result.
            None for features, for a regressor's labels, and for one output with no labels.
        error: The norm of the difference, over that of what varies between the reference's
            samples. It is that of the worst result; unless they are classes, of its worst output.
        layers: For each layer that both forms have, by name, in running order: the norm of the
            difference over the norm of the reference's.
        added: How much each layer's error exceeds the largest that reaches it.
        samples: How many were compared.
        classes: Whether class names or labels say that the first result scores classes.
    """

    agreement: float | None
    error: float
    layers: dict[str, float]
    added: dict[str, float]
    samples: int
    classes: bool = False

    @property
    def worst_layers(self) -> list[str]:
        """The layers that add error, from the most to the least."""
        return sorted((x for x in self.added if self.added[x] > 0), key=lambda x: -self.added[x])

    @property
    def worst_layer(self) -> str | None:
        """The layer that adds the most error, if any does."""
        return next(iter(self.worst_layers), None)

    @property
    def lost_much(self) -> bool:
        """Whether `quantize` would warn. Near ties change the top class at any error."""
        disagrees = self.agreement is not None and self.agreement < 0.85
        return self.error > 0.3 or (disagrees and self.error > 0.02)

    @property
    def summary(self) -> str:
        """One sentence."""
        off = f"the results are off by {self.error:.1%} of what varies between"
        if self.agreement is None:
            return f"{off} {self.samples:,} samples."
        top = "top class" if self.classes else "largest output"
        return (
            f"the {top} is the same for {self.agreement:.1%} of {self.samples:,} samples, "
            f"and {off} them."
        )

    def table(self) -> str:
        """Each layer's error, and the summary."""
        names = [printable(name) for name in self.layers]
        width = max(map(len, [*names, "layer"]))
        rows = [f"{'layer':<{width}}    error    added"] * bool(names)
        for shown, (name, error) in zip(names, self.layers.items(), strict=True):
            mark = "  <- worst" * (name == self.worst_layer)
            rows.append(f"{shown:<{width}}  {error:7.2%}  {self.added[name]:+7.2%}{mark}")
        return "\n".join([*rows, self.summary.capitalize()])

    def plot(self) -> "Figure":
        """The error along the network, with the worst layers named."""
        from matplotlib.figure import Figure

        figure = Figure(figsize=(9, 4), layout="constrained")
        axes, names = figure.subplots(), list(self.layers)
        places = range(len(names))
        axes.plot(places, [100 * x for x in self.layers.values()], label="error")
        added = [100 * max(0.0, self.added[name]) for name in names]
        axes.bar(places, added, color="tab:orange", label="added here")
        worst = sorted(map(names.index, self.worst_layers[:_LAYERS_NAMED]))
        labels = [printable(names[at]) for at in worst]
        axes.set_xticks(worst, labels, rotation=20, ha="right", fontsize=8, parse_math=False)
        axes.set(
            title=textwrap.fill(self.summary.capitalize(), 80),
            xlabel="layers in running order",
            ylabel="relative error (%)",
        )
        axes.legend()
        return figure

    def __str__(self) -> str:
        return self.table()

    def __repr__(self) -> str:
        return f"Comparison({self.summary} The worst layer is {self.worst_layer!r}.)"
