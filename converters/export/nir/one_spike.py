"""A circuit of stock neurons in NIR's standard nodes, and the spikes that it takes."""

import math
from types import ModuleType
from typing import Any

import numpy as np
import torch
from scipy.sparse import csr_matrix
from torch import Tensor

from lapis_snn.common.batches import Inputs, refuse_nan, to_device
from lapis_snn.converters.export import matrices
from lapis_snn.converters.export.lines import input_times
from lapis_snn.converters.export.nir.layers import DT, square
from lapis_snn.converters.export.nir.wiring import Wiring
from lapis_snn.converters.export.stock.circuit import Connection, Population
from lapis_snn.converters.export.stock.map_nodes import on_codes, to_stock_circuit
from lapis_snn.graph.runner import FrozenNetwork
from lapis_snn.loihi.convolution import Convolution, Geometry
from lapis_snn.ops.laplex.reference import MAX_ENTRIES

# As a time constant in steps, this leaks less than float32 can show. NIR allows no infinity.
_FOREVER = 2.0**40
# Up to here, the rounding of a timer's voltage stays below half a step.
_MOST_STEPS = 4000
Shape = tuple[int, ...]


def spike_trains(network: FrozenNetwork, x: Inputs) -> dict[str, Tensor]:
    """For each input, by its name, the spikes ``[steps, B, *shape]`` of one whole run."""
    network = on_codes(network)
    times = input_times(network, to_device(x, torch.device("cpu")))
    refuse_nan(x)
    populations = to_stock_circuit(network, lag=0).populations
    steps = torch.arange(max(each.last for each in populations) + 1).view(-1, 1, 1)
    return {
        each.node: (times[each.node] == steps).float().unflatten(2, _input_shape(each))
        for each in populations
        if each.kind == "input"
    }


def one_spike_graph(nir: ModuleType, network: FrozenNetwork) -> Any:
    """The graph of a network that was frozen for Loihi. It takes one sample a run."""
    return _Writer(nir, network).graph()


def _input_shape(population: Population) -> Shape:
    return population.shape if len(population.shape) == 3 else (population.size,)


class _Writer:
    """NIR can flatten an image but not make one, so a population is flat once any source is."""

    def __init__(self, nir: ModuleType, network: FrozenNetwork) -> None:
        self.nir, self.wiring = nir, Wiring(nir)
        self.circuit = to_stock_circuit(on_codes(network), lag=0)
        self.steps = max(each.last for each in self.circuit.populations) + 1
        if self.steps > _MOST_STEPS:
            raise ValueError(
                f"cannot export a run of {self.steps:,} steps: in float32 a clock of NIR's neurons "
                f"counts to {_MOST_STEPS:,}; use shorter windows"
            )
        self.shapes: dict[str, Shape] = {}
        self.flattened: dict[str, str] = {}
        # The node that sends each population's spikes.
        self.senders: list[str] = []

    def graph(self) -> Any:
        populations = self.circuit.populations
        inputs = {
            x.name: self._add("input", self.nir.Input(np.array(_input_shape(x))), _input_shape(x))
            for x in populations
            if x.kind == "input"
        }
        self.pulses = {x.name: self._pulses(x) for x in populations}
        self._add_clock(max(inputs.values(), key=lambda name: len(self.shapes[name])))
        for population in populations:
            self.senders.append(inputs.get(population.name) or self._add_population(population))
        return self.wiring.graph(dt=DT, steps=self.steps)

    def _pulses(self, population: Population) -> dict[int, np.ndarray]:
        """No reset follows a window here, so a last pulse stops each current."""
        if population.closing is None:
            return population.pulses
        return population.pulses | {population.last + 1: population.closing}

    def _add_clock(self, source: str) -> None:
        """Timers fire first in their steps. From then on, each one's latch fires in every step.

        A tick is the difference of two latches, and so comes just once.
        """
        due = {step + late for pulses in self.pulses.values() for step in pulses for late in (0, 1)}
        self.due = sorted(due or {0})
        count, shape = len(self.due), self.shapes[source]
        bias = np.float32(1 / (np.array(self.due) + 0.5))
        if len(shape) == 3:
            nothing = np.zeros((count, shape[0], 1, 1), np.float32)
            drive = self.nir.Conv2d(shape[1:], nothing, shape[1:], (0, 0), (1, 1), 1, bias)
        else:
            drive = self.nir.Affine(np.zeros((count, *shape), np.float32), bias)
        shape = (count, *[1] * (len(shape) - 1))
        drive = self._add("clock.bias", drive, shape, source)
        timers = self._neurons("clock.timers", shape, 1, [drive], voltage=_FOREVER)
        joined = self._mixed("clock.latches", timers, np.eye(count))
        self.latches = self._neurons("clock.latches", shape, 0.5, [joined], _FOREVER, _FOREVER)

    def _add_population(self, population: Population) -> str:
        kernels = self._kernels(population)
        shape = kernels[0].shape if kernels else (population.size,)
        name = population.name
        if kernels:
            pairs = zip(population.connections, kernels, strict=True)
            sums = [self._convolved(name, self.senders[x.source], kernel) for x, kernel in pairs]
        else:
            sums = [self._dense(name, self.senders[x.source], x) for x in population.connections]
        sums.append(self._pulsed(name, shape))
        if population.kind != "readout":
            current = None if population.kind == "pool" else _FOREVER
            # Half a unit suits simulators that fire on a tie, and those that do not.
            return self._neurons(name, shape, population.threshold + 0.5, sums, _FOREVER, current)
        # No importer has a neuron that only integrates, so what would charge it leaves the graph.
        unit = self.circuit.units[population.node].reshape(shape[0], -1)[:, 0]
        scaled = self._mixed(f"{name}.unit", sums[0], np.diag(unit))
        self.wiring.edges += [(part, scaled) for part in sums[1:]]
        return self._add(name, self.nir.Output(np.array(shape)), shape, scaled)

    def _kernels(self, population: Population) -> list[Convolution]:
        """A convolution that nir reads rightly for each of its connections, or else for none."""
        shared = [x.weights for x in population.connections if isinstance(x.weights, Convolution)]
        shape = shared[0].shape if shared else population.shape
        if len(shape) != 3 or sum(shape[1:]) % 2:
            return []
        if population.kind == "readout":
            units = self.circuit.units[population.node].reshape(shape[0], -1)
            if (units != units[:, :1]).any():
                return []
        kernels = []
        for connection in population.connections:
            source, kernel = self.shapes[self.senders[connection.source]], connection.weights
            if isinstance(kernel, csr_matrix):
                kernel = matrices.as_convolution(kernel, source, shape)
            if not kernel or (kernel.input_shape, kernel.shape) != (source, shape):
                return []
            kernels.append(kernel)
        return [] if any(sum(x.weight.shape[2:]) % 2 for x in kernels) else kernels

    def _pulsed(self, name: str, shape: Shape) -> str:
        """The clock's synapses onto a population."""
        pulses = self.pulses[name] or {self.due[0]: np.zeros(math.prod(shape))}
        latches = np.array(self.due) - np.array(list(pulses))[:, None]
        differences = self._mixed(
            f"{name}.ticks", self.latches, 1.0 * (latches == 0) - (latches == 1)
        )
        ticks = self._neurons(f"{name}.ticks", self.shapes[differences], 0.5, [differences], 2)
        weight = np.stack(list(pulses.values()), 1)
        if len(shape) == 1:
            node = self.nir.Linear(np.float32(weight))
            return self._add(f"{name}.pulses", node, shape, self._flat(ticks))
        # Around one pixel with this much padding, each place sees it through a tap of its own.
        taps = torch.from_numpy(weight).view(*shape, -1).movedim(-1, 1).flip(2, 3)
        geometry = Geometry(padding=[side - 1 for side in shape[1:]])
        return self._convolved(
            f"{name}.pulses", ticks, Convolution(taps, geometry, self.shapes[ticks])
        )

    def _convolved(self, name: str, source: str, kernel: Convolution) -> str:
        stride, padding, dilation, groups = kernel.geometry
        # spikingjelly's importer takes no groups, and snntorch's misreads them.
        self._check_size(name, kernel.weight.numel() * groups)
        weight, padding = square(kernel.ungrouped().weight.float(), padding, dilation)
        geometry = (tuple(map(int, x)) for x in (stride, padding, dilation))
        bias = np.zeros(len(weight), np.float32)
        node = self.nir.Conv2d(kernel.input_shape[1:], weight.numpy(), *geometry, 1, bias)
        return self._add(f"{name}.synapses", node, kernel.shape, source)

    def _dense(self, name: str, source: str, connection: Connection) -> str:
        outputs = len(connection.totals()[0])
        self._check_size(name, outputs * math.prod(self.shapes[source]))
        node = self.nir.Linear(connection.matrix.astype(np.float32).toarray())
        return self._add(f"{name}.synapses", node, (outputs,), self._flat(source))

    def _mixed(self, name: str, source: str, matrix: np.ndarray) -> str:
        """``matrix`` along the channels."""
        if len(shape := self.shapes[source]) == 1:
            return self._add(name, self.nir.Linear(np.float32(matrix)), matrix.shape[:1], source)
        weight = torch.from_numpy(matrix)[..., None, None]
        return self._convolved(name, source, Convolution(weight, Geometry(), shape))

    def _flat(self, source: str) -> str:
        if len(shape := self.shapes[source]) > 1 and source not in self.flattened:
            node = self.nir.Flatten({"input": np.array(shape)}, 0, -1)
            self.flattened[source] = self._add("flatten", node, (math.prod(shape),), source)
        return self.flattened.get(source, source)

    def _neurons(
        self,
        name: str,
        shape: Shape,
        threshold: float,
        sums: list[str],
        voltage: float,
        current: float | None = None,
    ) -> str:
        """Neurons that take their input unscaled, with these time constants in steps."""
        ones = np.ones(shape)
        fields = {"r": voltage * ones, "v_leak": 0 * ones, "v_threshold": threshold * ones}
        if current is None:
            node = self.nir.LIF(tau=voltage * DT * ones, **fields)
        else:
            taus = {"tau_mem": voltage * DT * ones, "tau_syn": current * DT * ones}
            node = self.nir.CubaLIF(w_in=current * ones, **taus, **fields)
        return self._add(name, node, shape, *sums)

    def _add(self, name: str, node: Any, shape: Shape, *sources: str) -> str:
        key = self.wiring.add(name, node, *sources)
        self.shapes[key] = tuple(shape)
        return key

    @staticmethod
    def _check_size(name: str, weights: int) -> None:
        if weights > MAX_ENTRIES:
            raise ValueError(
                f"cannot export {name}: NIR would hold its {weights:,} weights one by one, and the "
                f"limit is {MAX_ENTRIES:,}; make it smaller, or export it to Lava"
            )
