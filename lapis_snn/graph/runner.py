"""The two runners of a list of nodes: on codes, and on spikes."""

import importlib

from torch import Tensor, nn

from lapis_snn.common.batches import Inputs, refuse_nan
from lapis_snn.graph.network import FrozenNetwork
from lapis_snn.graph.node import Node
from lapis_snn.graph.nodes.linear import by_step
from lapis_snn.ops.integer import worth_a_launch
from lapis_snn.ops.spiking.reference import accumulate


class IntegerNetwork(FrozenNetwork):
    """A network of integer weights and thresholds that multiplies codes. `freeze` makes one."""

    def _uses_kernels(self, batch: Tensor, values: int) -> bool:
        return worth_a_launch(batch, values)

    def _compute(self, node: Node, *inputs: Tensor) -> Tensor:
        return node.on_codes(*inputs)


class SpikingNetwork(FrozenNetwork):
    """A network in which each neuron fires at most once. `to_snn` makes one.

    Attributes:
        event_driven: On the CPU, touch a synapse only when its spike comes. False runs the
            definition instead, every synapse at every step, as other devices always do.
    """

    event_driven = True
    _spiking = True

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

    def _uses_kernels(self, batch: Tensor, values: int) -> bool:
        return self.event_driven and batch.is_cpu and values > 0

    def _compute(self, node: Node, *inputs: Tensor) -> Tensor:
        backend = "cpu" if self.event_driven and inputs[0].device.type == "cpu" else "reference"
        return node.on_spikes(importlib.import_module(f"lapis_snn.ops.spiking.{backend}"), *inputs)


class HostedNetwork(nn.Module):
    """A host's layers that run the nodes of ``snn``, and pass each output through its hooks."""

    snn: SpikingNetwork
