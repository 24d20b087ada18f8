"""A circuit of stock neurons as Lava's own processes, and what each asks of the chip."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from scipy.sparse import csr_matrix

from lapis_snn.common.batches import Inputs, refuse_nan, to_device
from lapis_snn.converters.export.lava.circuit import Circuit, Outlet, Output, Stage
from lapis_snn.converters.export.lava.flows import Kernel
from lapis_snn.converters.export.lines import encoders_of, input_times, times_by_line
from lapis_snn.converters.export.stock.circuit import Population, StockCircuit
from lapis_snn.converters.export.stock.map_nodes import on_codes, to_stock_circuit
from lapis_snn.converters.export.stock.simulate import simulate
from lapis_snn.graph.cost import signed_bits
from lapis_snn.graph.runner import FrozenNetwork
from lapis_snn.loihi.convolution import Convolution
from lapis_snn.loihi.cuba import STATE_SCALE
from lapis_snn.loihi.fit import FitReport, LayerFit, Peaks
from lapis_snn.loihi.limits import (
    FULL_DECAY,
    LARGEST_PULSE,
    cores_for,
    weight_bytes,
)

# Lava adds 1 to the decay of a current, and nothing to that of a voltage.
NO_DECAY, WHOLE_DECAY = -1, FULL_DECAY - 1
_REGISTERS = 2
_CLOCK = 0


class StockStages:
    """The stages of a network that was frozen for Loihi.

    Attributes:
        circuit: What the file holds.
        report: With a layer for each stage.
        stage_of: The stage of each population's neurons, by the population's name.
    """

    def __init__(self, network: FrozenNetwork) -> None:
        self._network = network = on_codes(network)
        self.stock: StockCircuit = to_stock_circuit(network, lag=1)
        self.circuit = Circuit(
            encoders_of(network), network.signature, self.stock.period, stock=True
        )
        self._fits: list[LayerFit] = []
        self._clock_synapses = 0
        inputs = [x for x in self.stock.populations if x.kind == "input"]
        self.stage_of = {x.name: -1 - number for number, x in enumerate(inputs)}
        self._add_clock()
        for population in self.stock.populations:
            if population.kind != "input":
                self._add_population(population)
        self.report = FitReport(
            self._fits,
            latency_steps=self.circuit.latency,
            steps_per_sample=self.circuit.period,
            clock_synapses=self._clock_synapses,
            spikes=sum(x.size for x in self.stock.populations if x.kind != "readout"),
        )

    def peaks(self, x: Inputs) -> list[Peaks]:
        """Each stage's peaks on a batch."""
        refuse_nan(x)
        by_piece = []
        for piece in self._network.pieces(to_device(x, torch.device("cpu"))):
            times = input_times(self._network, piece)
            peaks = [Peaks()] * len(self._fits)
            for population, found, _ in simulate(self.stock, times):
                # The inputs have no stage, so the clock's counts their zeros.
                stage = max(_CLOCK, self.stage_of[population.name])
                peaks[stage] = found._replace(zeros=found.zeros + peaks[stage].zeros)
            by_piece.append(peaks)
        return [Peaks.largest(stage) for stage in zip(*by_piece, strict=True)]

    def spikes(self, x: Inputs) -> dict[int, np.ndarray]:
        """For each stage that fires, the spikes that are due: rows of a step and a neuron."""
        codes = {node.name: z for node, z in self._network.trace(x) if node.kind == "spikes"}
        due = {}
        for each in self.stock.populations:
            if each.kind in ("code", "pool"):
                times = times_by_line(self._network[each.node], codes[each.node])[:, each.places]
                samples, neurons = np.indices(times.shape)
                steps = each.start + samples * self.circuit.period + times.numpy()
                rows = np.stack([steps.ravel(), neurons.ravel()], 1)
                due[self.stage_of[each.name]] = rows[rows[:, 0].argsort(kind="stable")]
        return due

    def _add(self, fit: LayerFit, sources: dict[str, list[Outlet]], **parameters: Any) -> int:
        self.circuit.stages.append(Stage(fit.name, fit.kind, sources, parameters))
        self._fits.append(fit)
        return len(self._fits) - 1

    def _add_clock(self) -> None:
        """A bias brings each neuron to its threshold once a period, and first when it is due."""
        period, due = self.circuit.period, np.array(self.stock.ticks or [1]) - self.stock.lag
        voltage = STATE_SCALE * (period - 1 - due)
        fit = LayerFit(
            "clock",
            "LIF",
            stock=True,
            neurons=len(due),
            thresholds=(period - 1, period - 1),
            state_bits=signed_bits(max(STATE_SCALE * period, -voltage.min())),
            cores=cores_for(len(due), _REGISTERS),
        )
        settings = {"du": 0, "dv": 0, "bias_mant": STATE_SCALE, "vth": period - 1}
        self._add(fit, {}, shape=np.array(due.shape), v=voltage, **settings)

    def _add_population(self, population: Population) -> None:
        first = len(self._fits)
        for connection in population.connections:
            source = self.stage_of[self.stock.populations[connection.source].name]
            self._add_synapses(population.name, source, connection.weights)
        own = len(self._fits)
        self._add_synapses(f"{population.name}.clock", _CLOCK, self._pulses(population))
        self._clock_synapses += sum(fit.synapses for fit in self._fits[own:])
        stage = self.stage_of[population.name] = self._add(
            self._fit_of(population, self.circuit.stages[first:]),
            {"a_in": [Outlet(synapses, "a_out") for synapses in range(first, len(self._fits))]},
            shape=np.array([population.size]),
            du=WHOLE_DECAY if population.kind == "pool" else NO_DECAY,
            dv=0,
            vth=population.threshold,
            reset_interval=self.circuit.period,
            # Lava counts its steps from 1, and the reset comes in the step after the last.
            reset_offset=population.last + 2,
        )
        if population.kind == "readout":
            unit = self.stock.units[population.node] / STATE_SCALE
            self.circuit.outputs.append(
                Output(population.node, Outlet(stage, "v"), population.start, unit)
            )

    def _pulses(self, population: Population) -> csr_matrix:
        ticks = self.stock.ticks or [1]
        own = np.array([*population.pulses.values()], np.int64).reshape(-1, population.size)
        columns = np.array([ticks.index(step) for step in population.pulses], np.int64)
        pulses, neurons = own.nonzero()
        places = neurons, columns[pulses]
        return csr_matrix((own[pulses, neurons], places), (population.size, len(ticks)))

    def _add_synapses(self, name: str, source: int, weights: Convolution | csr_matrix) -> None:
        sources = {"s_in": [Outlet(source, "s_out")]}
        if isinstance(weights, Convolution):
            fit = _synapse_fit(name, "Conv", weights.weight.numpy(), weights.fan_ins.numpy())
            self._add(fit, sources, **Kernel(weights, channels_first=True).parameters())
            return
        for digits, exponent in _digits(weights):
            fit = _synapse_fit(name, "Sparse", digits.data << exponent, digits.getnnz(1))
            # Loihi's signed weights are even, so they are stored doubled.
            self._add(fit, sources, weights=2 * digits, weight_exp=exponent - 1)

    def _fit_of(self, population: Population, synapses: list[Stage]) -> LayerFit:
        heaviest = swing = np.zeros(population.size)
        for connection in population.connections:
            total, size = connection.totals()
            heaviest = heaviest + (size + abs(total)) / 2
            swing = (
                swing + (size + abs(total)) / 2 * self.stock.populations[connection.source].window
            )
        pulse = max((abs(x).max() for x in population.pulses.values()), default=0)
        # A code neuron's large pulses come only after its inputs.
        spiking = population.start + (population.kind == "pool")
        early = [abs(x) for step, x in population.pulses.items() if step < spiking]
        arriving = max(pulse, (heaviest + np.max([0 * heaviest, *early], 0)).max())
        problems, notes = [], []
        listed = (x.weights for x in population.connections if isinstance(x.weights, csr_matrix))
        if max([pulse, *(abs(weights).max() for weights in listed)]) > LARGEST_PULSE:
            problems.append(
                f"a weight or a pulse of its clock passes the {LARGEST_PULSE:,} that two synapses "
                'carry; freeze the QNN again with target="loihi", and leave the result as it is'
            )
        if population.kind != "pool" and swing.max() > population.threshold:
            notes.append(
                f"at worst its sums reach {int(swing.max()):,}, and it has room for "
                f"{population.threshold:,}; data shows whether they do"
            )
        lifted = 0 if population.kind == "readout" else 2 * population.threshold
        return LayerFit(
            population.name,
            "LIFReset",
            stock=True,
            neurons=population.size,
            thresholds=(population.threshold, population.threshold),
            input_bits=signed_bits(arriving),
            state_bits=signed_bits(STATE_SCALE * (swing.max() + max(lifted, pulse))),
            problems=problems,
            notes=notes,
            cores=_cores(population, synapses),
        )


def _digits(weights: csr_matrix) -> Iterator[tuple[csr_matrix, int]]:
    """Weights of 8 bits, and their powers of two, that add up to wider ones."""
    low, high = weights.astype(np.int64), weights.astype(np.int64)
    high.data = (high.data + 128) >> 8
    low.data -= high.data << 8
    for digits, exponent in ((low, 0), (high, 8)):
        digits.eliminate_zeros()
        # Even without a pulse, the clock is what joins all parts into the one graph that Lava runs.
        if digits.nnz or not exponent:
            yield digits, exponent


def _synapse_fit(name: str, kind: str, weights: np.ndarray, fan_ins: np.ndarray) -> LayerFit:
    return LayerFit(
        name,
        kind,
        stock=True,
        synapses=int(fan_ins.sum()),
        fan_in=int(fan_ins.max()),
        weights=(int(weights.min()), int(weights.max())) if weights.size else None,
        stored_weights=int(np.count_nonzero(weights)),
    )


def _cores(population: Population, synapses: list[Stage]) -> int:
    """Shared weights are copied to each core, and listed ones are a part of their neuron."""
    listed = sum(
        weight_bytes(weights.shape[0] * weights.shape[1], weights.nnz)
        for stage in synapses
        if (weights := stage.parameters.get("weights")) is not None
    )
    shared = [x.weights for x in population.connections if isinstance(x.weights, Convolution)]
    if not shared:
        return cores_for(population.size, _REGISTERS, listed)
    registers = _REGISTERS + -(-listed // (3 * population.size))
    return cores_for(
        population.size, registers, sum(x.bytes for x in shared), len(shared[0].weight)
    )
