"""How each node of a network that was frozen for Loihi joins a circuit of stock neurons."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from scipy import sparse
from scipy.sparse import csr_matrix

from lapis_snn import graph
from lapis_snn.common.copies import copy_of
from lapis_snn.converters.export import matrices
from lapis_snn.converters.export.lava.map_nodes import check_nodes
from lapis_snn.converters.export.lines import by_line, levels_by_step, wiring_of
from lapis_snn.converters.export.matrices import flat
from lapis_snn.converters.export.stock.circuit import Connection, Population, StockCircuit
from lapis_snn.graph.runner import FrozenNetwork
from lapis_snn.loihi.convolution import Convolution
from lapis_snn.loihi.fit import refuse
from lapis_snn.loihi.limits import LARGEST_THRESHOLD, STOCK_THRESHOLD
from lapis_snn.loihi.one_spike import at_rest
from lapis_snn.nn.network import unused
from lapis_snn.nn.synapses import largest_weight
from lapis_snn.ops.laplex.reference import MAX_ENTRIES

# A node's output, less what it gives at rest, is the sum of these, each times its source's codes.
Flow = list[Connection]


def on_codes(network: FrozenNetwork) -> graph.IntegerNetwork:
    """The same nodes as an integer network on the CPU; they are copied only to get there."""
    return graph.IntegerNetwork.of(
        network if network.device.type == "cpu" else copy_of(network).cpu()
    )


def to_stock_circuit(network: FrozenNetwork, lag: int) -> StockCircuit:
    """Map a network on the CPU, whose synapses answer ``lag`` steps late."""
    check_nodes(network, lambda node: type(node) in _RULES)
    mapper = _Mapper(network, lag)
    flows: dict[str, Flow] = {}
    for node in network:
        flows[node.name] = _RULES[type(node)](mapper, node, *(flows[x] for x in node.inputs))
    return mapper.circuit


class _Mapper:
    def __init__(self, network: FrozenNetwork, lag: int) -> None:
        self.network, self.rest, self.circuit = network, at_rest(network), StockCircuit(lag)

    def encode(self, node: graph.Encode) -> Flow:
        shape = _with_lines(node)
        population = Population(node.name, "input", node.name, shape, node.window)
        return [Connection(self._add(population), wiring_of(node))]

    def linear(self, node: graph.Linear, x: Flow) -> Flow:
        _check_size(node.name, node.neurons * node.weight.shape[1])
        weight = node.weight * node.gain.view(-1, 1)
        shape = self.network[node.inputs[0]].shape
        return _through(x, matrices.along_axis(weight, len(shape) - 1, shape))

    def convolution(self, node: graph.Conv, x: Flow) -> Flow:
        weight = node.weight * node.gain.view(-1, *[1] * (node.weight.dim() - 1))
        shared = matrices.convolution_of(node, weight, self.network[node.inputs[0]].shape)
        return [self._convolved(node.name, part, shared) for part in x]

    def skip(self, node: graph.Skip, x: Flow) -> Flow:
        return _through(x, matrices.diagonal(flat(node.weight, node)))

    def total(self, node: graph.Sum, *parts: Flow) -> Flow:
        gains = (matrices.diagonal(flat(gain, node)) for gain in node.gains)
        return [x for part, gain in zip(parts, gains, strict=True) for x in _through(part, gain)]

    def move(self, node: graph.Node, *parts: Flow) -> Flow:
        moves = matrices.moves(node, [self.network[name].shape for name in node.inputs])
        return [x for part, move in zip(parts, moves, strict=True) for x in _through(part, move)]

    def sum_pool(self, node: graph.SumPool, x: Flow) -> Flow:
        shape = self.network[node.inputs[0]].shape
        return _through(x, matrices.along_axis(node.members, node.axis - 1, shape))

    def max_pool(self, node: graph.MaxPool, x: Flow) -> Flow:
        """Each source gets neurons of its own, so that no spike waits for another branch."""
        shape, lines = self.network[node.inputs[0]].shape, node.coding.lines
        reached = np.array([part.matrix.getnnz(1).reshape(shape[0], -1) > 0 for part in x])
        padded = not reached.any(0).all()
        fires = node.signed or self.rest[node.inputs[0]].any()
        if (reached.any(2).sum(0) > 1).any() or (padded and fires):
            way_out = "pool before you join or pad, or freeze it without a target"
            refuse([f"{node.name}: its windows mix several layers' spikes, or padding; {way_out}"])
        flow = []
        for part, channels in zip(x, reached, strict=True):
            own = np.flatnonzero(np.tile(channels.any(1), lines))
            chosen = Connection(part.source, by_line(part.matrix, node.signed)[_places(own, shape)])
            pool = matrices.pool_of(node, (len(own), *shape[1:]))
            population = self._pool(node, self._convolved(node.name, chosen, pool), own)
            flow.append(Connection(self._add(population), wiring_of(node)[:, population.places]))
        return flow

    def _pool(self, node: graph.MaxPool, synapses: Connection, channels: np.ndarray) -> Population:
        """A pulse brings a neuron to its threshold. After its spike, too few inputs are left.

        The largest value has the earliest spike among ON lines, and the latest among OFF lines.
        """
        members, places = synapses.totals()[0], _places(channels, node.shape)
        if not members.all():
            refuse([f"{node.name}: some of its windows hold padding alone; pad less"])
        start = self.circuit.populations[synapses.source].start + self.circuit.lag
        shape, threshold = (len(channels), *node.shape[1:]), int(members.max())
        population = Population(
            node.name, "pool", node.name, shape, node.window, start, threshold, [synapses]
        )
        population.add_pulse(start, threshold - (members - 1) * (places >= node.neurons))
        return replace(population, places=places)

    def fire(self, node: graph.Fire | graph.Ladder, x: Flow) -> Flow:
        x = list(map(_and_opposite, x)) if node.signed else x
        population = self._charging(
            node, "code", _with_lines(node), node.window, STOCK_THRESHOLD, x
        )
        lifts = _lifts(levels_by_step(node, self.rest[node.inputs[0]][0], STOCK_THRESHOLD // 2))
        population.closing = _drive(population, population.start - 1, lifts)
        return [Connection(self._add(population), wiring_of(node))]

    def readout(self, node: graph.Readout, x: Flow) -> Flow:
        population = self._charging(node, "readout", node.shape, 0, LARGEST_THRESHOLD, x)
        _drive(population, population.start, iter([flat(self.rest[node.inputs[0]][0], node)]))
        self._add(population)
        self.circuit.units[node.name] = np.broadcast_to(np.array(node.unit, float), node.shape)
        return []

    def _charging(
        self, node: graph.Node, kind: Any, shape: Any, window: int, threshold: int, x: Flow
    ) -> Population:
        """Neurons that hold their sums: as each source's window ends, a pulse stops its current."""
        ends = [self.circuit.populations[part.source].last + self.circuit.lag for part in x]
        start = max(ends) + 1
        population = Population(node.name, kind, node.name, shape, window, start, threshold, x)
        for part, end in zip(x, ends, strict=True):
            population.add_pulse(end, -part.totals()[0])
        return population

    def _convolved(self, name: str, part: Connection, shared: Convolution) -> Connection:
        """With shared weights wherever Lava's ``Conv`` can hold them."""
        source, wiring = self.circuit.populations[part.source].shape, part.matrix
        source = (*source, 1) if len(source) == 2 else source
        whole: Convolution | None = shared
        if not matrices.is_identity(wiring):
            tiles = matrices.as_convolution(wiring, source, shared.input_shape)
            whole = tiles and shared.after(tiles)
        if whole and whole.fits_lava and whole.weight.abs().max() <= largest_weight(8):
            return Connection(part.source, whole)
        _check_size(name, math.prod(shared.shape) * shared.weight[0].numel())
        return part.through(matrices.unrolled(shared))

    def _add(self, population: Population) -> int:
        populations = self.circuit.populations
        population.name = unused(population.name, [x.name for x in populations])
        populations.append(population)
        return len(populations) - 1


def _lifts(levels: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
    """What the clock must have added to each voltage, from the step before the window on.

    A sum passes the threshold just when it has reached the step's level. In the last step all
    fire that have not, while those that have, and so began again at 0, just stay below it.
    """
    first = next(levels)
    # One pulse cannot lift a neuron whose first level is below 0, so it gets two.
    yield np.maximum(0, -first)
    yield STOCK_THRESHOLD + 1 - first
    for level in levels:
        yield STOCK_THRESHOLD + 1 - level
    yield 2 * STOCK_THRESHOLD + 1 - first


def _drive(population: Population, step: int, lifts: Iterator[np.ndarray]) -> np.ndarray:
    """Add the pulses, which are the lifts' second differences, and give the next one."""
    voltage = current = np.zeros(population.size, np.int64)
    for at, lift in enumerate(lifts, step):
        population.add_pulse(at, lift - voltage - current)
        voltage, current = lift, lift - voltage
    return -current


def _and_opposite(part: Connection) -> Connection:
    """For ON neurons, and behind them for OFF neurons, whose weights are opposite."""
    weights = part.weights
    if not isinstance(weights, Convolution):
        return Connection(part.source, sparse.vstack([weights, -weights], "csr"))
    whole = weights.ungrouped()
    return Connection(part.source, replace(whole, weight=torch.cat([whole.weight, -whole.weight])))


def _through(flow: Flow, matrix: csr_matrix) -> Flow:
    return [part.through(matrix) for part in flow]


def _with_lines(node: graph.Node) -> tuple[int, ...]:
    first, *others = node.shape or [1]
    return node.coding.lines * first, *others


def _places(channels: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    area = math.prod(shape[1:])
    return (channels[:, None] * area + np.arange(area)).ravel()


def _check_size(name: str, synapses: int) -> None:
    if synapses > MAX_ENTRIES:
        refuse(
            [
                f"{name}: its {synapses:,} synapses cannot share their weights on stock neurons, "
                f"and at most {MAX_ENTRIES:,} are listed one by one; make it smaller"
            ]
        )


_RULES: dict[type[graph.Node], Callable[..., Flow]] = {
    **dict.fromkeys((graph.Fire, graph.Ladder), _Mapper.fire),
    **dict.fromkeys((graph.Concat, graph.Permute, graph.Reshape, graph.Take), _Mapper.move),
    **dict.fromkeys((graph.Pad, graph.PadSpikes), _Mapper.move),
    graph.Conv: _Mapper.convolution,
    graph.Encode: _Mapper.encode,
    graph.Linear: _Mapper.linear,
    graph.MaxPool: _Mapper.max_pool,
    graph.Readout: _Mapper.readout,
    graph.Skip: _Mapper.skip,
    graph.Sum: _Mapper.total,
    graph.SumPool: _Mapper.sum_pool,
}
