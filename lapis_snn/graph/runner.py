"""The two runners of a list of nodes: on codes, and on spikes."""

import importlib
import itertools
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from lapis_snn.common.batches import Inputs, nan_samples, refuse_nan
from lapis_snn.functional import encode_ttfs
from lapis_snn.graph.network import NodeList
from lapis_snn.graph.node import Node
from lapis_snn.graph.nodes.attention import Affinities, Mixing
from lapis_snn.graph.nodes.fire import Fire, Ladder
from lapis_snn.graph.nodes.linear import Conv, Linear
from lapis_snn.graph.nodes.masked import Masked
from lapis_snn.graph.nodes.membrane import Sum
from lapis_snn.graph.nodes.norm import Norm
from lapis_snn.ops.backends import without_autocast

_PAIRS_AT_ONCE = 2**20
_FEWEST_QUERIES = 32
_FUSED = {(Sum, Norm), *itertools.product((Conv, Linear), (Fire, Ladder))}


class FrozenNetwork(NodeList):
    """A list of nodes that can run."""

    def forward(self, x: Inputs | None = None, *others: Tensor, **named: Tensor) -> Any:
        """The logits in the float model's units. A sample that holds a NaN gets NaN."""
        results: dict[str, list[Tensor]] = {name: [] for name in self.signature.outputs}
        deferred = self._deferred()
        for piece in self.pieces(self.signature.gather(x, others, named)):
            spoiled = nan_samples(piece)
            for node, value in self._walk(piece, deferred):
                if node.name in results:
                    value[spoiled] = torch.nan
                    results[node.name].append(value)
        return self.signature.result({name: torch.cat(parts) for name, parts in results.items()})

    def trace(self, x: Inputs) -> Iterator[tuple[Node, Tensor]]:
        """Run the nodes in order, and yield each with its output (see `Node` for the forms)."""
        return self._walk(x, {})

    def _walk(self, x: Inputs, deferred: dict[str, Node]) -> Iterator[tuple[Node, Tensor]]:
        """What the nodes ``deferred`` give is never whole: their reader makes it as it goes."""
        batches = self.checked_inputs(x)
        reads = {
            node: [
                source
                for name in node.inputs
                for source in (deferred[name].inputs if name in deferred else [name])
            ]
            for node in self
            if node.name not in deferred
        }
        last_reader = {name: node for node, names in reads.items() for name in names}
        values: dict[str, Tensor] = {}
        for node, names in reads.items():
            inputs = [values[name] for name in names] or [batches[node.name].detach()]
            # For each node anew: held across the yield, it would also change the caller's code.
            with without_autocast(inputs[0].device):
                source = deferred.get(node.inputs[0]) if node.inputs else None
                if isinstance(source, Affinities):
                    values[node.name] = self._attend(source, node, *inputs)
                else:
                    values[node.name] = self._run(node, inputs, source)
            yield node, values[node.name]
            for name in {name for name in names if last_reader[name] is node}:
                del values[name]

    def _deferred(self) -> dict[str, Node]:
        """The affinities that hold many pairs, and that only their own mixing reads."""
        read_otherwise = {
            name for node in self if not isinstance(node, Mixing) for name in node.inputs
        }
        return {
            node.name: node
            for node in self
            # A bias or a mask is stated for all the queries at once.
            if isinstance(node, Affinities)
            and not isinstance(node, Masked)
            and node.neurons > _PAIRS_AT_ONCE
            and node.name not in read_otherwise
        }

    def _attend(self, affinities: Node, mixing: Node, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """A few queries at a time, so that memory is linear in the tokens."""
        queries = max(
            _FEWEST_QUERIES, _PAIRS_AT_ONCE // max(1, len(k) * affinities.shape[0] * k.shape[1])
        )
        parts = (self._run(affinities, [some, k]) for some in q.split(queries, 1))
        return torch.cat([self._run(mixing, [part, v]) for part in parts], 1)

    def _run(self, node: Node, inputs: list[Tensor], source: Any = None) -> Tensor:
        """With a deferred ``source``, the inputs are those of that node."""
        raise NotImplementedError


class IntegerNetwork(FrozenNetwork):
    """A network of integer weights and thresholds that multiplies codes. `freeze` makes one."""

    def _deferred(self) -> dict[str, Node]:
        """And what one layer of neurons alone reads, if a kernel does the work of both."""
        readers = Counter(name for node in self for name in node.inputs)
        reader = {node.inputs[0]: type(node) for node in self if node.inputs}
        return super()._deferred() | {
            node.name: node
            for node in self
            if readers[node.name] == len(node.inputs) == 1
            and (type(node), reader.get(node.name)) in _FUSED
        }

    def _run(self, node: Node, inputs: list[Tensor], source: Any = None) -> Tensor:
        return source.into(node, *inputs) if source else node.on_codes(*inputs)


class SpikingNetwork(FrozenNetwork):
    """A network in which each neuron fires at most once. `to_snn` makes one.

    Attributes:
        event_driven: On the CPU, touch a synapse only when its spike comes. False runs the
            definition instead, every synapse at every step, as other devices always do.
    """

    event_driven = True

    def record(self, x: Inputs) -> dict[str, Tensor]:
        """Every spiking layer's spikes ``[window, B, ...]``, as zeros and ones, by its name."""
        self.checked_inputs(x)
        refuse_nan(x)
        return {
            node.name: encode_ttfs(node.window - times, node.window)
            for node, times in self.trace(x)
            if node.kind == "spikes"
        }

    def _run(self, node: Node, inputs: list[Tensor], source: Any = None) -> Tensor:
        backend = "cpu" if self.event_driven and inputs[0].device.type == "cpu" else "reference"
        return node.on_spikes(importlib.import_module(f"lapis_snn.ops.spiking.{backend}"), *inputs)
