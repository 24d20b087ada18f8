"""The two runners of a list of nodes: on codes, and on spikes."""

import importlib
import math
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn

from lapis_snn.functional import encode_ttfs
from lapis_snn.graph.attention import Attend
from lapis_snn.graph.node import Node
from lapis_snn.nn.quantizers import check_batch

# A batch runs in pieces whose widest layer holds about this many values.
_VALUES_AT_ONCE = 2**21


class FrozenNetwork(nn.Module):
    """Named nodes in running order. The first reads the input, and the last gives the logits.

    Attributes:
        nodes: The nodes; ``network[name]`` finds one.
        class_names: The name of each logit, if known.
        detour: While `apply_uncert` is on the network, the nodes that run in place of ``nodes``.
    """

    detour: list[Node] | None = None

    def __init__(self, nodes: Iterable[Node], class_names: list[str] | None = None) -> None:
        super().__init__()
        self.nodes = nn.ModuleList(nodes)
        self.class_names = class_names
        seen: set[str] = set()
        for node in self:
            if node.name in seen or not seen.issuperset(node.inputs):
                raise ValueError(f"node {node.name} is named twice, or comes before its inputs")
            seen.add(node.name)

    def __iter__(self) -> Iterator[Node]:
        return iter(self.detour or self.nodes)  # type: ignore[arg-type]

    def __getitem__(self, name: str) -> Node:
        for node in self:
            if node.name == name:
                return node
        raise KeyError(f"there is no node {name!r}; print the network to see the names")

    @property
    def window(self) -> int:
        """Steps in a window."""
        return next(iter(self)).window

    @property
    def input_shape(self) -> tuple[int, ...]:
        """The shape of one sample."""
        return next(iter(self)).shape

    @property
    def device(self) -> torch.device:
        """Where the weights are."""
        return next(self.buffers()).device

    def forward(self, x: Tensor) -> Tensor:
        """The logits in the float model's units. A sample that holds a NaN gets NaN."""
        logits = []
        for piece in self.pieces(x):
            for _, value in self.trace(piece):  # noqa: B007
                pass
            value[piece.flatten(1).isnan().any(1)] = torch.nan
            logits.append(value)
        return torch.cat(logits)

    def schedule(self) -> dict[str, int]:
        """For each node the window, counted from 0, by whose end its output is complete.

        Neurons fire in the window after their inputs. v waits one more, for the affinities.
        """
        windows: dict[str, int] = {}
        for node in self:
            ready = max((windows[name] for name in node.inputs), default=-1)
            if isinstance(node, Attend):
                ready = max(ready, windows[node.inputs[0]] + 1)
                windows[node.inputs[1]] = ready
            windows[node.name] = ready + node.fires
        return windows

    def pieces(self, x: Tensor) -> tuple[Tensor, ...]:
        """Split a batch so that tracing each piece takes bounded memory."""
        check_batch(x, self.input_shape)
        widest = max(
            math.prod(node.shape) * (self.window if node.kind == "counts" else 1) for node in self
        )
        return x.detach().split(max(1, _VALUES_AT_ONCE // widest))

    def trace(self, x: Tensor) -> Iterator[tuple[Node, Tensor]]:
        """Run the nodes in order, and yield each with its output (see `Node` for the forms)."""
        check_batch(x, self.input_shape)
        last_reader = {name: node for node in self for name in node.inputs}
        values: dict[str, Tensor] = {}
        for node in self:
            inputs = [values[name] for name in node.inputs] or [x.detach()]
            # For each node anew: held across the yield, it would also change the caller's code.
            with torch.autocast(x.device.type, enabled=False):
                values[node.name] = self._run(node, inputs)
            yield node, values[node.name]
            for name in {name for name in node.inputs if last_reader[name] is node}:
                del values[name]

    def _run(self, node: Node, inputs: list[Tensor]) -> Tensor:
        raise NotImplementedError


class IntegerNetwork(FrozenNetwork):
    """A network of integer weights and thresholds that multiplies codes. `freeze` makes one."""

    def _run(self, node: Node, inputs: list[Tensor]) -> Tensor:
        return node.on_codes(*inputs)


class SpikingNetwork(FrozenNetwork):
    """A network in which each neuron fires at most once. `to_snn` makes one.

    Attributes:
        event_driven: On the CPU, touch a synapse only when its spike comes. False runs the
            definition instead, every synapse at every step, as other devices always do.
    """

    event_driven = True

    def record(self, x: Tensor) -> dict[str, Tensor]:
        """Every spiking layer's spikes ``[window, B, ...]``, as zeros and ones, by its name."""
        check_batch(x, self.input_shape)
        if x.isnan().any():
            raise ValueError("the input holds NaN, for which there is no spike; remove it first")
        return {
            node.name: encode_ttfs(self.window - times, self.window)
            for node, times in self.trace(x)
            if node.kind == "spikes"
        }

    def _run(self, node: Node, inputs: list[Tensor]) -> Tensor:
        backend = "cpu" if self.event_driven and inputs[0].device.type == "cpu" else "reference"
        return node.on_spikes(importlib.import_module(f"lapis_snn.ops.spiking.{backend}"), *inputs)
