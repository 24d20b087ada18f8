"""A circuit of stock neurons in Loihi's arithmetic, a population at a time and without Lava."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from lapis_snn.converters.export.stock.circuit import Population, StockCircuit
from lapis_snn.loihi.cuba import STATE_SCALE
from lapis_snn.loihi.fit import Peaks
from lapis_snn.loihi.limits import FULL_DECAY

# By step, the spikes ``[B, neurons]``; steps without any are left out.
Train = dict[int, Tensor]


class Outcome(NamedTuple):
    """What a population did, with its last ``voltage`` ``[B, neurons]`` in units of a weight."""

    population: Population
    peaks: Peaks
    voltage: Tensor


def simulate(
    circuit: StockCircuit, times: Mapping[str, Tensor], current_decay: int = 0
) -> Iterator[Outcome]:
    """Run samples side by side. No state is clipped or wrapped, so that its width shows.

    Args:
        times: For each input, by its name, the step ``[B, neurons]`` of each spike.
        current_decay: The share of a current that is lost in a step, in 4096ths.
    """
    samples = len(next(iter(times.values())))
    trains: list[Train] = []
    for population in circuit.populations:
        if population.kind == "input":
            own = times[population.name]
            trains.append({step: own == step for step in range(population.window + 1)})
            peaks, voltage = Peaks(), torch.zeros(samples, 0)
        else:
            decay = FULL_DECAY if population.kind == "pool" else current_decay
            train, peaks, voltage = _run(circuit, population, trains, samples, decay)
            trains.append(train)
        zeros = int(trains[-1].get(population.last, torch.zeros(())).sum())
        yield Outcome(population, peaks._replace(zeros=zeros), voltage / STATE_SCALE)


def _run(
    circuit: StockCircuit, population: Population, trains: list[Train], samples: int, decay: int
) -> tuple[Train, Peaks, Tensor]:
    # Floats hold the chip's 24 bits exactly.
    current, voltage, fired = torch.zeros(3, samples, population.size)
    train: Train = {}
    largest_input = largest = 0.0
    for step in range(min([circuit.first(population), *population.pulses]), population.last + 1):
        arriving = torch.zeros_like(current)
        if step in population.pulses:
            arriving += torch.from_numpy(population.pulses[step])
        for connection in population.connections:
            if (spikes := trains[connection.source].get(step - circuit.lag)) is not None:
                arriving += connection(spikes.float())
        if decay:
            current -= current.sign() * (current.abs() * (decay / FULL_DECAY)).ceil_()
        voltage += current.add_(arriving, alpha=STATE_SCALE)
        largest_input = max(largest_input, _largest(arriving))
        largest = max(largest, _largest(current), _largest(voltage))
        if population.kind == "readout":
            continue
        if (spikes := voltage > STATE_SCALE * population.threshold).any():
            train[step] = spikes
            voltage.masked_fill_(spikes, 0)
            # A spike before the window counts twice, so that it never passes for the right one.
            fired.add_(spikes, alpha=1 + (step < population.start))
    misfires = 0 if population.kind == "readout" else int((fired != 1).sum())
    return train, Peaks(largest_input, largest, misfires), voltage


def _largest(values: Tensor) -> float:
    low, high = values.aminmax()
    return max(-low.item(), high.item())
