"""How large the synaptic input and the state of a circuit's stages become on real data."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lapis_snn.common.batches import Inputs, refuse_nan, to_device
from lapis_snn.converters.export.lava.builder import Builder
from lapis_snn.converters.export.lava.circuit import Outlet, Stage
from lapis_snn.converters.export.lines import times_by_line
from lapis_snn.graph import Attend, IntegerNetwork
from lapis_snn.graph.nodes.tokens import TOKEN_NODES
from lapis_snn.graph.runner import FrozenNetwork
from lapis_snn.loihi.fit import Peaks
from lapis_snn.nn.converted_attention import split_heads


class _Train(NamedTuple):
    """A window of messages, each ``[neurons, B]`` and made only when it is asked for."""

    window: int
    at: Callable[[int], np.ndarray]

    def through(self, function: Callable[[np.ndarray], np.ndarray]) -> "_Train":
        return _Train(self.window, lambda step: function(self.at(step)))


def peaks_of_circuit(network: FrozenNetwork, builder: Builder, x: Inputs) -> list[Peaks]:
    """Each stage's peaks. The integer network gives the spikes, and the stages their sums."""
    on_codes = IntegerNetwork(network)
    pieces = on_codes.pieces(to_device(x, network.device))
    refuse_nan(x)
    by_piece = [_Pass(on_codes, builder, piece).peaks for piece in pieces]
    return [Peaks.largest(stage) for stage in zip(*by_piece, strict=True)]


class _Pass:
    """One piece of a batch, a window at a time; delays change no value."""

    def __init__(self, network: IntegerNetwork, builder: Builder, x: Inputs) -> None:
        self._network, self._builder = network, builder
        self._values = {
            node.name: value.cpu()
            for node, value in network.trace(x)
            if node.kind in ("spikes", "integers") or type(node) in TOKEN_NODES
        }
        self._membranes: dict[int, np.ndarray] = {}
        self.peaks = [Peaks()] * len(builder.fits)
        for index, stage in enumerate(builder.circuit.stages):
            if stage.kind == "CodeNeurons":
                self._charge(index, stage)
            elif stage.kind == "AttendingNeurons":
                self.peaks[index] = Peaks(state=self._attend(network[stage.name]))
            elif not stage.sources and stage.name in self._values:
                self._membranes[index] = self._values[stage.name].flatten(1).T.numpy()

    def _sent(self, outlet: Outlet) -> Any:
        """A `_Train` of spikes or of synaptic input, or membranes."""
        circuit, (index, port) = self._builder.circuit, outlet
        if port == "m_out":
            return self._membranes[index]
        if port == "s_out":
            name = circuit.encoders[-1 - index]["name"] if index < 0 else circuit.stages[index].name
            times = times_by_line(node := self._network[name], self._values[name]).T.numpy()
            return _Train(node.window, lambda step: (times == step).astype(np.float32))
        stage = circuit.stages[index]
        [[source]] = stage.sources.values()
        sent = self._sent(source)
        if kernel := self._builder.kernels.get(index):
            return sent.through(lambda x: kernel(torch.tensor(x.T, dtype=torch.float32)).T.numpy())
        weights = stage.parameters["weights"] * 2.0 ** stage.parameters.get("weight_exp", 0)
        if isinstance(sent, _Train):
            return sent.through(weights.dot)
        self.peaks[index] = Peaks(state=_largest(membranes := weights @ sent))
        return membranes

    def _charge(self, index: int, stage: Stage) -> None:
        given = {key: np.reshape(x, (-1, 1)) for key, x in stage.parameters.items()}
        current = voltage = np.zeros(())
        largest_input = largest = 0.0
        for synapses in stage.sources.get("a_in", ()):
            train = self._sent(synapses)
            for arriving in map(train.at, range(train.window)):
                current = current + arriving.astype(float)
                voltage = voltage + current
                largest_input = max(largest_input, _largest(arriving))
                largest = max(largest, _largest(current), _largest(voltage))
            self.peaks[synapses.stage] = Peaks(input=largest_input)
        total = (
            given["gain"] * voltage + given["bias"] + sum(map(self._sent, stage.sources["m_in"]))
        )
        membrane = np.floor(total / 2.0 ** given["shifts"] + 0.5)
        self._membranes[index] = membrane = membrane.clip(min=0) if given["rectify"] else membrane
        held, level = membrane + given.get("head_start", 0), given.get("threshold", 0)
        if stage.parameters.get("signed"):
            held = np.abs(held - level * given["window"]) + level
        sizes = map(_largest, (total, held, level * given["window"]))
        self.peaks[index] = Peaks(state=max(largest, *sizes))

    def _attend(self, node: Any) -> float:
        assert isinstance(node, Attend)
        affinities, v = (self._values[name] for name in node.inputs)
        threshold: Tensor = node.threshold(affinities)
        sums = affinities.double() @ split_heads(v, affinities.shape[1]).double()
        return max((sums + threshold // 2).max().item(), threshold.max().item() * node.window)


def _largest(values: Any) -> float:
    return float(np.abs(values).max())
