"""A converted SNN made of a host's layers and neurons, which advances step by step."""

import copy
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from lapis_snn.common.batches import Inputs, refuse_nan
from lapis_snn.graph import Conv, Encode, Linear, Node, SpikingNetwork
from lapis_snn.graph.nodes.linear import FLOAT64_IS_EXACT_BELOW, by_step
from lapis_snn.graph.runner import HostedNetwork
from lapis_snn.graph.sliding import pad
from lapis_snn.nn.signature import tensors_in
from lapis_snn.ops.backends import without_autocast
from lapis_snn.ops.spiking import reference
from lapis_snn.ops.spiking.stand_in import StandIn

# Membranes are whole numbers, so this serves hosts that fire on > and on >= alike.
THRESHOLD = 0.5


@dataclass
class Progress:
    """How far one input has come.

    Attributes:
        x: The batch that each input node reads.
        values: The outputs of finished nodes, in the forms that `SpikingNetwork` uses.
        currents: The input ``[window, ...]`` of each neuron layer whose window is open.
        spikes: What each of those layers has sent so far.
    """

    x: dict[str, Tensor]
    step: int = 0
    values: dict[str, Tensor] = field(default_factory=dict)
    currents: dict[str, Tensor] = field(default_factory=dict)
    spikes: dict[str, list[Tensor]] = field(default_factory=dict)


class HostNetwork(HostedNetwork):
    """Each neuron layer fires in the window after its inputs', so depth becomes time.

    A signed layer has two of the host's neurons for each value, on an axis before the batch: ON
    and OFF. Its synapses get the ON spikes less the OFF spikes.

    Attributes:
        steps: How many steps one input takes.
        layer_names: For each of the SNN's nodes that became a host's layer, that layer's name.
    """

    progress: Progress | None
    # The host's way to run one of its modules through ``[T, ...]``.
    _through: Callable[[nn.Module, Tensor], Tensor]

    def _build(self, snn: SpikingNetwork, layers: ModuleType) -> None:
        snn = SpikingNetwork.of(snn)
        if too_wide := [node.name for node in snn if node.bound >= FLOAT64_IS_EXACT_BELOW // 2]:
            raise ValueError(
                f"the sums of {too_wide[0]} would not be exact in a host's float64; "
                "use a shorter window or fewer weight bits"
            )
        self.snn = copy.deepcopy(snn)
        self.layer_names: dict[str, str] = {}
        self._schedule, self._stage_steps = snn.schedule(), snn.stage_steps()
        for node in snn:
            if node.fires:
                self._add_layer(node, self._make_neuron())
            elif isinstance(node, Linear | Conv):
                self._add_layer(node, _synapses(node, layers))
        self.steps = sum(self._stage_steps)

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

    def _advance(self, x: Inputs, count: int) -> dict[str, Tensor]:
        """Run ``count`` steps of one stage. Each result is zero until the very last step."""
        progress = self._progress_of(x)
        stage, start = 0, progress.step
        while start >= self._stage_steps[stage]:
            stage, start = stage + 1, start - self._stage_steps[stage]
        if start == 0:
            progress.currents = {
                node.name: self._currents(node, progress)
                for node in self._nodes_of(stage)
                if node.fires
            }
            progress.spikes = {name: [] for name in progress.currents}
        for name, currents in progress.currents.items():
            # A layer whose window is shorter than its stage waits for the rest.
            if start < len(currents):
                spikes = self._through(self._layer(name), currents[start : start + count])
                progress.spikes[name].append(spikes)
        progress.step += count
        if start + count == self._stage_steps[stage]:
            for node in self._nodes_of(stage):
                progress.values[node.name] = self.snn.through_hooks(
                    node, self._output(node, progress)
                )

        batch, results = next(iter(progress.x.values())), {}
        for name in self.snn.signature.outputs:
            shape = (count, len(batch), *self.snn[name].shape)
            results[name] = batch.new_zeros(shape, dtype=torch.float32)
            if progress.step == self.steps:
                results[name][-1] = progress.values[name]
        return results

    def _step(self, x: Inputs | None = None, *others: Tensor, **named: Tensor) -> Any:
        """Run one step, and pack its results as the SNN does."""
        batch = self.snn.signature.gather(x, others, named)
        result = self._packed(self._advance(batch, 1), batch)
        return tree_map_only(Tensor, lambda steps: steps[0], result)

    def _packed(self, results: dict[str, Tensor], x: Inputs) -> Any:
        """The SNN's result for the latest steps, which a last softmax must leave at zero too."""
        result = self.snn.signature.result(results, x)
        ended = self.progress is not None and self.progress.step == self.steps
        for steps in tensors_in(result):
            steps[: len(steps) - ended] = 0
        return result

    def _progress_of(self, x: Inputs) -> Progress:
        batches = self.snn.checked_inputs(x)
        refuse_nan(batches)
        if self.progress is None:
            self.progress = Progress({name: x.detach().clone() for name, x in batches.items()})
            # Tokens and their embeddings are there before the first step.
            for node in self._nodes_of(-1):
                value = self._output(node, self.progress) if node.inputs else batches[node.name]
                self.progress.values[node.name] = value
        same = all(torch.equal(batches[name], first) for name, first in self.progress.x.items())
        if self.progress.step == self.steps or not same:
            raise ValueError(
                f"this network takes the same input for net.steps = {self.steps} steps, and is at "
                f"step {self.progress.step}; reset it before the next input"
            )
        return self.progress

    def _nodes_of(self, stage: int) -> Iterator[Node]:
        return (node for node in self.snn if self._schedule[node.name] == stage)

    def _layer(self, name: str) -> nn.Module:
        return getattr(self, self.layer_names[name])

    def _currents(self, node: Node, progress: Progress) -> Tensor:
        """A code neuron's level falls by its threshold each step; here its membrane rises."""
        charging = _Charging()
        if isinstance(node, Encode):
            codes = node.on_codes(progress.x[node.name]).long()
            numbers = charging.fire(codes, codes.new_ones(()), *node.coding)
        else:
            numbers = node.on_spikes(charging, *(progress.values[name] for name in node.inputs))
        margins = charging.margins.flatten(2)[:, :, numbers]
        if charging.dead_zone:
            for step, of_step in enumerate(margins):
                then = torch.full_like(numbers, step, dtype=torch.uint8)
                resting = reference.stop_early(then, node.window, *charging.dead_zone) != step
                of_step.masked_fill_(resting, -1)
        margins = margins if node.signed else margins[:, 0]
        # The host's membrane is the margin plus one, which passes THRESHOLD once that is 0.
        return margins.diff(dim=0, prepend=torch.full_like(margins[:1], -1)).double()

    def _output(self, node: Node, progress: Progress) -> Tensor:
        if node.fires:
            spikes = torch.cat(progress.spikes[node.name])
            trains = spikes[:, 0] - spikes[:, 1] if node.signed else spikes
            return node.coding.times_of_trains(trains)
        inputs = [progress.values[name] for name in node.inputs]
        if not isinstance(node, Linear | Conv):
            with without_autocast(inputs[0].device):
                return node.on_spikes(reference, *inputs)
        synapses = self._layer(node.name)
        if synapses.weight.dtype != torch.float64:
            raise ValueError(
                f"sums are exact only in float64, got {synapses.weight.dtype}; call net.double()"
            )
        arrivals = self._through(synapses, _spike_trains(node, *inputs)).round()
        sums = reference.accumulate(lambda step: arrivals[step], node.window)
        return sums * node.gain + node.bias


class _Charging(StandIn):
    """The reference's operations, but neurons only note how near they are to firing.

    Attributes:
        margins: ``[window, lines, ...]``: by how much each membrane is past each step's level.
        dead_zone: The last two arguments of ``stop_early``, if the node has one.
    """

    def __init__(self) -> None:
        super().__init__()
        self.dead_zone: tuple[Any, ...] = ()

    def fire(
        self,
        membrane: Tensor,
        threshold: Tensor,
        window: int,
        signed: bool = False,
        head_start: Tensor | int = 0,
    ) -> Tensor:
        return self._note(reference.on_levels(membrane + head_start, threshold), window, signed)

    def fire_on_ladders(
        self, membrane: Tensor, upper: Tensor, lower: Tensor, signed: bool
    ) -> Tensor:
        beyond = functools.partial(reference.beyond_rung, membrane, upper, lower)
        return self._note(beyond, upper.shape[-1] // (1 + signed), signed)

    def stop_early(self, numbers: Tensor, window: int, *dead_zone: Any) -> Tensor:
        self.dead_zone = dead_zone
        return numbers

    def _note(self, beyond: Callable[[int], Tensor], window: int, signed: bool) -> Tensor:
        each_step = (reference.margins(beyond, step, window, signed) for step in range(window))
        self.margins = torch.stack([torch.stack(lines) for lines in each_step])
        # In place of spike times, each neuron's number shows where the node puts its spike.
        one = self.margins[0, 0]
        return torch.arange(one.numel(), device=one.device).view(one.shape)


def _synapses(node: Linear | Conv, layers: ModuleType) -> nn.Module:
    outputs, inputs, *size = node.weight.shape
    # Random initial weights would be thrown away, and would move the user's generator.
    with torch.device("meta"):
        if isinstance(node, Linear):
            layer = layers.Linear(inputs, outputs, bias=False)
        else:
            layer = getattr(layers, f"Conv{len(size)}d")(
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
        fill = node.padding_codes if node.pooled else node.coding.times(node.padding_codes)
        spikes = pad(spikes, node.padding, fill)
    if node.pooled:
        return by_step(spikes, node.window).double()
    return node.coding.trains(spikes).double()
