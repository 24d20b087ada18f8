"""A converted SNN made of a host's layers and neurons, which advances step by step."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import ModuleType

import torch
from torch import Tensor, nn

from lapis_snn.functional import decode_ttfs, encode_ttfs
from lapis_snn.graph import Conv, Encode, Linear, Node, SpikingNetwork
from lapis_snn.graph.synapses import FLOAT64_IS_EXACT_BELOW, by_step, pad
from lapis_snn.nn.quantizers import check_batch
from lapis_snn.ops.spiking import reference

# Membranes are whole numbers, so this serves hosts that fire on > and on >= alike.
THRESHOLD = 0.5


@dataclass
class Progress:
    """How far one input has come.

    Attributes:
        values: The outputs of finished nodes, in the forms that `SpikingNetwork` uses.
        currents: The input ``[window, ...]`` of each neuron layer whose window is open.
        spikes: What each of those layers has sent so far.
    """

    x: Tensor
    step: int = 0
    values: dict[str, Tensor] = field(default_factory=dict)
    currents: dict[str, Tensor] = field(default_factory=dict)
    spikes: dict[str, list[Tensor]] = field(default_factory=dict)


class HostNetwork(nn.Module):
    """Each neuron layer fires in the window after its inputs', so depth becomes time.

    Attributes:
        steps: How many steps one input takes.
        layer_names: For each of the SNN's nodes that became a host's layer, that layer's name.
    """

    progress: Progress | None
    # The host's way to run one of its modules through ``[T, ...]``.
    _through: Callable[[nn.Module, Tensor], Tensor]

    def _build(self, snn: SpikingNetwork, layers: ModuleType) -> None:
        if not isinstance(snn, SpikingNetwork):
            raise ValueError(
                f"expected a spiking network, got {type(snn).__name__}; "
                "for a QNN, pass to_snn(freeze(qnn))"
            )
        if too_wide := [node.name for node in snn if node.bound >= FLOAT64_IS_EXACT_BELOW // 2]:
            raise ValueError(
                f"the sums of {too_wide[0]} would not be exact in a host's float64; "
                "use a shorter window or fewer weight bits"
            )
        self.snn = copy.deepcopy(snn)
        self.layer_names: dict[str, str] = {}
        self._schedule = snn.schedule()
        for node in snn:
            if node.fires:
                self._add_layer(node, self._make_neuron())
            elif isinstance(node, Linear | Conv):
                self._add_layer(node, _synapses(node, layers))
        self.steps = snn.window * (max(self._schedule.values()) + 1)

    def _make_neuron(self) -> nn.Module:
        """The host's fire-once neuron, with no leak and with ``THRESHOLD``."""
        raise NotImplementedError

    def _add_layer(self, node: Node, layer: nn.Module) -> None:
        # snntorch's reset only looks at direct children, and their names cannot hold dots.
        name = node.name.replace(".", "_")
        while hasattr(self, name) or name == "steps":
            name += "_"
        self.add_module(name, layer)
        self.layer_names[node.name] = name

    def _advance(self, x: Tensor, count: int) -> Tensor:
        """Run ``count`` steps of one window. The output is zero until the very last step."""
        progress = self._progress_of(x)
        window = self.snn.window
        current_window, start = divmod(progress.step, window)
        if start == 0:
            progress.currents = {
                node.name: self._currents(node, progress)
                for node in self._nodes_of(current_window)
                if node.fires
            }
            progress.spikes = {name: [] for name in progress.currents}
        for name, currents in progress.currents.items():
            spikes = self._through(self._layer(name), currents[start : start + count])
            progress.spikes[name].append(spikes)
        progress.step += count
        if progress.step % window == 0:
            for node in self._nodes_of(current_window):
                progress.values[node.name] = self._output(node, progress)

        *_, readout = self.snn
        output = torch.zeros(count, len(x), *readout.shape, dtype=torch.float32, device=x.device)
        if progress.step == self.steps:
            output[-1] = progress.values[readout.name]
        return output

    def _progress_of(self, x: Tensor) -> Progress:
        check_batch(x, self.snn.input_shape)
        if x.isnan().any():
            raise ValueError("the input holds NaN, for which there is no spike; remove it first")
        if self.progress is None:
            self.progress = Progress(x.detach().clone())
        if self.progress.step == self.steps or not torch.equal(x, self.progress.x):
            raise ValueError(
                f"this network takes the same input for net.steps = {self.steps} steps, and is at "
                f"step {self.progress.step}; reset it before the next input"
            )
        return self.progress

    def _nodes_of(self, window: int) -> Iterator[Node]:
        return (node for node in self.snn if self._schedule[node.name] == window)

    def _layer(self, name: str) -> nn.Module:
        return getattr(self, self.layer_names[name])

    def _currents(self, node: Node, progress: Progress) -> Tensor:
        """A code neuron's level falls by its threshold each step; here its membrane rises."""
        if isinstance(node, Encode):
            membrane = node.on_codes(progress.x).long()
            threshold = torch.ones_like(membrane)
        else:
            inputs = [progress.values[name] for name in node.inputs]
            membrane, threshold = _Charging().run(node, inputs)
        currents = threshold.double().repeat(node.window, *[1] * threshold.dim())
        currents[0] = membrane - node.window * threshold + 1
        return currents

    def _output(self, node: Node, progress: Progress) -> Tensor:
        if node.fires:
            codes = decode_ttfs(torch.cat(progress.spikes[node.name]))
            return (node.window - codes).to(torch.uint8)
        inputs = [progress.values[name] for name in node.inputs]
        if not isinstance(node, Linear | Conv):
            with torch.autocast(progress.x.device.type, enabled=False):
                return node.on_spikes(reference, *inputs)
        synapses = self._layer(node.name)
        if synapses.weight.dtype != torch.float64:
            raise ValueError(
                f"sums are exact only in float64, got {synapses.weight.dtype}; call net.double()"
            )
        arrivals = self._through(synapses, _spike_trains(node, *inputs)).round()
        sums = reference.accumulate(lambda step: arrivals[step], node.window)
        return sums * node.gain + node.bias


class _Charging(ModuleType):
    """The reference's operations, but ``fire`` only notes what the neurons have received."""

    def __init__(self) -> None:
        super().__init__("charging")

    def __getattr__(self, name: str) -> object:
        return getattr(reference, name)

    def fire(self, membrane: Tensor, threshold: Tensor, window: int) -> Tensor:
        self.membrane, self.threshold = torch.broadcast_tensors(membrane, threshold)
        # In place of spike times, each neuron's number shows where the node puts its spike.
        return torch.arange(membrane.numel(), device=membrane.device).view(membrane.shape)

    def run(self, node: Node, inputs: list[Tensor]) -> tuple[Tensor, Tensor]:
        """The membranes and thresholds of ``node``, arranged as its spikes are."""
        numbers = node.on_spikes(self, *inputs)
        return self.membrane.flatten()[numbers], self.threshold.flatten()[numbers]


def _synapses(node: Linear | Conv, layers: ModuleType) -> nn.Module:
    outputs, inputs, *size = node.weight.shape
    # Random initial weights would be thrown away, and would move the user's generator.
    with torch.device("meta"):
        if isinstance(node, Linear):
            layer = layers.Linear(inputs, outputs, bias=False)
        else:
            layer = (layers.Conv1d if len(size) == 1 else layers.Conv2d)(
                inputs * node.groups,
                outputs,
                tuple(size),
                stride=tuple(node.stride),
                dilation=tuple(node.dilation),
                groups=node.groups,
                bias=False,
            )
    layer.weight = nn.Parameter(node.weight.double(), requires_grad=False)
    return layer


def _spike_trains(node: Linear | Conv, spikes: Tensor) -> Tensor:
    """What reaches the synapses in each step, a convolution's padding included."""
    if isinstance(node, Conv):
        fill = node.padding_codes if node.pooled else node.window - node.padding_codes
        spikes = pad(spikes, node.padding, fill)
    if node.pooled:
        return by_step(spikes, node.window).double()
    return encode_ttfs(node.window - spikes, node.window).double()
