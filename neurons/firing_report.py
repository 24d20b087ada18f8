"""Which layers of a host's network are silent, or fire before any signal could count."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor, nn

from lapis_snn.common.batches import Batches
from lapis_snn.functional import first_spike_time
from lapis_snn.hosts.neurons import declares_windows, fires_once, restarts_every
from lapis_snn.hosts.running import Predict, Trains, evaluating, filled_batches, spike_trains
from lapis_snn.hosts.spike_levels import find_levels
from lapis_snn.measure.table import aligned

_SILENT_BELOW = 0.001
_EARLY_ABOVE = 0.9


@dataclass(frozen=True)
class LayerFiring:
    """One layer's neurons in a sample's window, on average.

    Attributes:
        spikes: How many the layer sends, in all of a sample's windows.
        firing: The share of its neurons that fire at all.
        at_first_step: The share of those that fire at the first step.
        latency: The mean step of their first spike, from 0; None if none fires.
    """

    spikes: float
    firing: float
    at_first_step: float
    latency: float | None


@dataclass(frozen=True, repr=False)
class FiringReport:
    """What `firing_report` found. Print it for a table.

    Attributes:
        layers: Each layer of neurons, by name, in running order.
    """

    layers: dict[str, LayerFiring]

    @property
    def silent(self) -> list[str]:
        """The layers in which under 0.1% of the neurons fire."""
        return [name for name, x in self.layers.items() if x.firing < _SILENT_BELOW]

    @property
    def early(self) -> list[str]:
        """The layers in which over 90% of the first spikes come at the first step."""
        return [name for name, x in self.layers.items() if x.at_first_step > _EARLY_ABOVE]

    def __repr__(self) -> str:
        notes = dict.fromkeys(self.early, "fires at once") | dict.fromkeys(self.silent, "silent")
        rows = [
            (
                name,
                f"{x.spikes:,.1f}",
                f"{x.firing:.1%}",
                f"{x.at_first_step:.1%}",
                "" if x.latency is None else f"{x.latency:.1f}",
                notes.get(name, ""),
            )
            for name, x in self.layers.items()
        ]
        return aligned(("layer", "spikes", "firing", "at step 0", "latency", "fault"), rows)


def firing_report(
    model: nn.Module, batches: Batches, *, predict: Predict | None = None
) -> FiringReport:
    """Tell how much and how early each layer of neurons fires.

    The model runs in evaluation mode, and its neurons are reset before each batch.

    Args:
        model: A network of either host, with neurons of any kind.
        batches: An iterable of inputs, or of ``(inputs, labels)``.
        predict: ``predict(model, inputs)`` runs a window, if ``model(inputs)`` does not.
    """
    totals: dict[str, Counter[str]] = {}
    with evaluating(model):
        for inputs in filled_batches(batches):
            for name, windows in spike_trains(model, inputs, predict).items():
                total = totals.setdefault(name, Counter())
                total["samples"] += windows[0].spikes.shape[1]
                neuron = model.get_submodule(name)
                for currents, spikes in _each_window(windows, restarts_every(model, name)):
                    latencies = first_spike_time(spikes != 0).long()
                    fired = latencies[latencies < len(spikes)]
                    total.update(
                        spikes=_count_spikes(neuron, currents, spikes),
                        neurons=latencies.numel(),
                        fired=len(fired),
                        first=int((fired == 0).sum()),
                        latency=int(fired.sum()),
                    )
    return FiringReport({name: _means(total) for name, total in totals.items()})


def _each_window(runs: list[Trains], window: int | None) -> Iterator[tuple[Tensor, Tensor]]:
    """A neuron that starts new windows by itself has several in one run."""
    for currents, spikes in runs:
        steps = window or len(spikes)
        yield from zip(currents.split(steps), spikes.split(steps), strict=True)


def _count_spikes(neuron: nn.Module, currents: Tensor, outputs: Tensor) -> int:
    """An integer neuron's output of k is k spikes."""
    like = currents if declares_windows(neuron) else currents[0]
    if not fires_once(neuron) and (levels := find_levels(neuron, like)):
        return int(levels.spikes(outputs).long().sum())
    return int(outputs.count_nonzero())


def _means(total: Counter[str]) -> LayerFiring:
    fired = total["fired"]
    return LayerFiring(
        spikes=total["spikes"] / total["samples"],
        firing=fired / total["neurons"],
        at_first_step=total["first"] / max(1, fired),
        latency=total["latency"] / fired if fired else None,
    )
