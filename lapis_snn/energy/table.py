"""A report as text."""

import textwrap

from lapis_snn.common.text import printable
from lapis_snn.energy.papers import CONVENTION, Papers, count_sops
from lapis_snn.energy.tally import SCOPE, Findings, Tally
from lapis_snn.measure.table import aligned

_UNITS = ("pJ", "nJ", "uJ", "mJ", "J")
_TRAFFIC = {"weights": "memory: weights", "state": "memory: state"}


def tabulate(report: Findings, layers: bool) -> str:
    total = report.total
    tables = [_for_a_paper(report.papers), _against_dense("fuller model", total)]
    if layers:
        if report.attention:
            tables.append(_against_dense("attention path (dense: dot product)", report.attention))
        tables += [_by_kind(total), _by_layer(report)]
    firing = f"{total.spikes_per_neuron:.3f} spikes a neuron" if total.neurons else "No neurons"
    source = f"counted on {report.samples:,} samples" if report.samples else "assumed"
    footer = (
        f"{firing}, {source}. "
        f"Latency {report.latency_steps:,} steps, in windows of {report.window}.\n"
        f"{textwrap.fill(SCOPE, 100)} Prices: {printable(report.prices.name)}."
    )
    return "\n\n".join([*tables, footer])


def in_units(picojoules: float) -> str:
    """Three digits, in the unit that suits them.

    >>> in_units(1234.5), in_units(999.9), in_units(0)
    ('1.23 nJ', '1 nJ', '0 pJ')
    """
    rounded = float(f"{picojoules:.3g}")
    size, unit = unit_for(rounded)
    return f"{rounded / size:g} {unit}"


def unit_for(picojoules: float) -> tuple[int, str]:
    """The largest unit that ``picojoules`` fills, and its size."""
    thousands = sum(picojoules >= 1000**power for power in range(1, len(_UNITS)))
    return 1000**thousands, _UNITS[thousands]


def _for_a_paper(papers: Papers) -> str:
    counts = map(_short, (papers.parameters, papers.steps, papers.sops, papers.macs))
    header = "parameters", "time steps", "SOPs", "MACs", "energy"
    return f"{aligned(header, [(*counts, in_units(papers.picojoules))])}\n{CONVENTION}"


def _short(count: float) -> str:
    """Three digits and a prefix, from 10,000 on.

    >>> _short(1234), _short(86_567_656), _short(999_600_000)
    ('1,234', '86.6 M', '1 G')
    """
    if count < 10_000:
        return f"{count:,.0f}"
    rounded = float(f"{count:.3g}")
    size, _ = unit_for(rounded)
    return f"{rounded / size:g} {'kMGT'[len(str(size)) // 3 - 1]}"


def _by_layer(report: Findings) -> str:
    rows = [
        (
            name,
            f"{layer.spikes_per_neuron:.3f}" if layer.neurons else "",
            f"{sops:,.0f}" if (sops := count_sops(layer.operations)) else "",
            f"{sum(layer.operations.values()):,.0f}",
            in_units(layer.picojoules),
            in_units(layer.full_picojoules),
            f"{layer.dense_macs:,}" if layer.dense_macs else "",
        )
        for name, layer in report.layers.items()
    ]
    header = "layer", "spikes a neuron", "SOPs", "operations", "arithmetic", "full energy"
    return aligned((*header, "dense MACs"), rows)


def _by_kind(total: Tally) -> str:
    kinds = sorted(total.picojoules_by_kind.items(), key=lambda item: -item[1])
    rows = [
        (
            _TRAFFIC.get(kind, kind),
            f"{total.operations[kind]:,.0f}" if kind in total.operations else "",
            in_units(cost),
            f"{cost / total.full_picojoules:.1%}",
        )
        for kind, cost in (*kinds, *total.traffic_picojoules.items())
    ]
    return aligned(("kind", "operations", "energy", "share"), rows)


def _against_dense(title: str, tally: Tally) -> str:
    columns = {
        "arithmetic": (tally.picojoules, tally.dense_picojoules),
        "full energy": (tally.full_picojoules, tally.dense_full_picojoules),
        "sorted": (tally.sorted_picojoules, tally.dense_sorted_picojoules),
    }
    rows = []
    for rival in ("", *tally.dense_picojoules):
        row = [f"dense {rival.replace('_', ' ')}" if rival else "SNN"]
        for own, dense in columns.values():
            row += [in_units(dense.get(rival, own)), f"{dense.get(rival, own) / own:.2f}"]
        rows.append(row)
    return aligned([title, *(x for name in columns for x in (name, "/ SNN's"))], rows)
