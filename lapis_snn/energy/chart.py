"""A report as bar charts."""

import textwrap

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from lapis_snn.common.text import printable
from lapis_snn.energy.table import in_units, unit_for
from lapis_snn.energy.tally import SCOPE, Findings, Tally

_MOST_LAYERS = 30
_INCHES_A_BAR = 0.22


def draw(report: Findings) -> Figure:
    layers = _costliest(report.layers)
    heights = [len(report.total.dense_picojoules) + 2, len(layers) + 1]
    figure = Figure(figsize=(9, 2 + _INCHES_A_BAR * sum(heights)), layout="constrained")
    above, below = figure.subplots(2, height_ratios=heights)
    _draw_totals(above, report.total)
    _draw_layers(below, layers, list(report.total.picojoules_by_kind))
    note = f"{textwrap.fill(SCOPE, 100)} Prices: {printable(report.prices.name)}."
    figure.supxlabel(note, fontsize="small", parse_math=False)
    return figure


def _costliest(layers: dict[str, Tally]) -> list[tuple[str, Tally]]:
    """The layers that fit the chart, in running order, and one bar for all the others."""
    shown = set(sorted(layers, key=lambda name: -layers[name].picojoules)[:_MOST_LAYERS])
    bars = [(printable(name), layer) for name, layer in layers.items() if name in shown]
    if others := [layer for name, layer in layers.items() if name not in shown]:
        bars.append((f"{len(others)} others", Tally.sum(others)))
    return bars


def _draw_totals(axes: Axes, total: Tally) -> None:
    names = ["SNN", *(f"dense {name}".replace("_", " ") for name in total.dense_picojoules)]
    arithmetic = np.array([total.picojoules, *total.dense_picojoules.values()])
    full = np.array([total.full_picojoules, *total.dense_full_picojoules.values()])
    size, unit = unit_for(full.max())
    axes.barh(names, arithmetic / size, color="0.15", label="arithmetic")
    traffic = (full - arithmetic) / size
    bars = axes.barh(names, traffic, left=arithmetic / size, color="0.7", label="memory, routing")
    axes.bar_label(bars, list(map(in_units, full)), padding=3)
    in_order = np.array([total.sorted_picojoules, *total.dense_sorted_picojoules.values()])
    axes.scatter(in_order / size, names, marker="|", color="tab:red", label="all, if sorted")
    axes.set(title="The SNN, and the same network run dense", xlabel=unit)
    axes.set_xlim(0, 1.12 * full.max() / size)
    axes.invert_yaxis()
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)


def _draw_layers(axes: Axes, layers: list[tuple[str, Tally]], kinds: list[str]) -> None:
    size, unit = unit_for(max(layer.picojoules for _, layer in layers))
    places, left = range(len(layers)), np.zeros(len(layers))
    for kind in kinds:
        lengths = np.array([layer.picojoules_by_kind.get(kind, 0) / size for _, layer in layers])
        axes.barh(places, lengths, left=left, label=kind)
        left = left + lengths
    axes.set_yticks(places, [name for name, _ in layers], fontsize="small", parse_math=False)
    axes.set(title="The arithmetic of the SNN's layers", xlabel=unit, xlim=(0, 1.02 * left.max()))
    axes.set_ylim(len(layers) - 0.4, -0.6)
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
