"""A list of nodes, and what follows from the list alone: its inputs, its outputs and its timing."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from lapis_snn.common.batches import Inputs, split_samples
from lapis_snn.graph.node import Node
from lapis_snn.graph.nodes.text import Tokens
from lapis_snn.nn.quantizers import check_batch
from lapis_snn.nn.signature import Signature

# A batch runs in pieces whose widest layer holds about this many values.
_VALUES_AT_ONCE = 2**22


class NodeList(nn.Module):
    """Named nodes in running order.

    Attributes:
        nodes: The nodes; ``network[name]`` finds one.
        class_names: The name of each logit, if known.
        signature: Which nodes read the inputs and give the results. By default the first reads
            one tensor, and the last gives one.
        preprocessing: How a photograph or a recording becomes an input, if known.
        trained_on: Digests of the training samples, if known.
        detour: While `apply_uncert` is on the network, the nodes that run in place of ``nodes``.
    """

    detour: list[Node] | None = None
    preprocessing: Any = None
    trained_on: Any = None

    def __init__(
        self,
        nodes: Iterable[Node],
        class_names: list[str] | None = None,
        signature: Signature | None = None,
    ) -> None:
        super().__init__()
        self.nodes = nn.ModuleList(nodes)
        self.class_names = class_names
        seen: set[str] = set()
        for node in self:
            if node.name in seen or not seen.issuperset(node.inputs):
                raise ValueError(f"node {node.name} is named twice, or comes before its inputs")
            seen.add(node.name)
        self.signature = Signature.for_layers(
            {node.name: node.inputs for node in self},
            signature or getattr(nodes, "signature", None),
        )

    def __iter__(self) -> Iterator[Node]:
        return iter(self.detour or self.nodes)  # type: ignore[arg-type]

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        """``.to()`` also moves what only the detour holds."""
        for node in self.detour or ():
            node._apply(fn)
        return super()._apply(fn, recurse)

    def __getitem__(self, name: str) -> Node:
        for node in self:
            if node.name == name:
                return node
        raise KeyError(f"there is no node {name!r}; print the network to see the names")

    @property
    def window(self) -> int:
        """The steps in the window of most layers, the input aside."""
        hidden = Counter(node.window for node in self if node.fires and node.inputs)
        return hidden.most_common(1)[0][0] if hidden else self.input_window

    @property
    def input_window(self) -> int:
        """The steps in the window of the (first) input."""
        return next(iter(self)).window

    @property
    def input_shape(self) -> tuple[int, ...]:
        """The shape of one sample of the (first) input."""
        return next(iter(self)).shape

    @property
    def device(self) -> torch.device:
        """Where the weights are."""
        return next((x.device for x in self.buffers()), torch.device("cpu"))

    def schedule(self) -> dict[str, int]:
        """For each node the stage, counted from 0, by whose end its output is complete."""
        stages: dict[str, int] = {}
        for node in self:
            stages[node.name] = node.schedule(stages)
        return stages

    def stage_steps(self) -> list[int]:
        """How many steps each stage takes: the longest window of the layers that fire in it."""
        stages = self.schedule()
        steps = [0] * (max(stages.values()) + 1)
        for node in self:
            if node.fires:
                steps[stages[node.name]] = max(steps[stages[node.name]], node.window)
        return steps

    def checked_inputs(self, x: Inputs) -> dict[str, Tensor]:
        """The batch that each input node reads, by the node's name."""
        inputs = self.signature.by_layer(x)
        for name, batch in inputs.items():
            if isinstance(node := self[name], Tokens):
                inputs[name] = node.on_codes(batch)
            else:
                check_batch(batch, node.shape)
        return inputs

    def pieces(self, x: Inputs) -> list[Any]:
        """Split a batch so that tracing each piece takes bounded memory."""
        self.checked_inputs(x)
        widest = max(node.neurons * (node.window if node.kind == "counts" else 1) for node in self)
        return split_samples(x, max(1, _VALUES_AT_ONCE // widest))
