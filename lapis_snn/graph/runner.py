"""The two runners of a list of nodes: on codes, and on spikes."""

import importlib
import itertools
from collections import Counter

from torch import Tensor, nn

from lapis_snn.common.batches import Inputs, refuse_nan
from lapis_snn.graph.network import FrozenNetwork
from lapis_snn.graph.node import Node
from lapis_snn.graph.nodes.fire import Fire, Ladder
from lapis_snn.graph.nodes.linear import Conv, Linear, by_step
from lapis_snn.graph.nodes.membrane import Sum
from lapis_snn.graph.nodes.norm import Norm
from lapis_snn.ops.spiking.reference import accumulate

_FUSED = {(Sum, Norm), *itertools.product((Conv, Linear), (Fire, Ladder))}


class IntegerNetwork(FrozenNetwork):
    """A network of integer weights and thresholds that multiplies codes. `freeze` makes one."""

    def _fused(self) -> dict[str, Node]:
        """And what one layer of neurons alone reads, if a kernel does the work of both."""
        readers = Counter(name for node in self for name in node.inputs)
        reader = {node.inputs[0]: type(node) for node in self if node.inputs}
        return super()._fused() | {
            node.name: node
            for node in self
            if readers[node.name] == len(node.inputs) == 1
            and (type(node), reader.get(node.name)) in _FUSED
        }

    def _compute(self, node: Node, *inputs: Tensor) -> Tensor:
        return node.on_codes(*inputs)


class SpikingNetwork(FrozenNetwork):
    """A network in which each neuron fires at most once. `to_snn` makes one.

    Attributes:
        event_driven: On the CPU, touch a synapse only when its spike comes. False runs the
            definition instead, every synapse at every step, as other devices always do.
    """

    event_driven = True

    def record(self, x: Inputs) -> dict[str, Tensor]:
        """Every spiking layer's spikes ``[window, B, ...]``, by its name.

        A spike is 1, or -1 on the OFF line of a signed layer.
        """
        self.checked_inputs(x)
        refuse_nan(x)
        return {
            node.name: node.coding.trains(times)
            for node, times in self.trace(x)
            if node.kind == "spikes"
        }

    def decoded(self, layer: Node, output: Tensor) -> Tensor:
        if layer.kind == "counts":
            return accumulate(lambda step: by_step(output, layer.window)[step], layer.window)
        return layer.coding.codes(output) if layer.kind == "spikes" else output

    def _compute(self, node: Node, *inputs: Tensor) -> Tensor:
        backend = "cpu" if self.event_driven and inputs[0].device.type == "cpu" else "reference"
        return node.on_spikes(importlib.import_module(f"lapis_snn.ops.spiking.{backend}"), *inputs)


class HostedNetwork(nn.Module):
    """A host's layers that run the nodes of ``snn``, and pass each output through its hooks."""

    snn: SpikingNetwork
