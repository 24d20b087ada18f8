"""A network of integer nodes: its inputs, its timing, and how a batch goes through it."""

import importlib
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from lapis_snn.common.batches import (
    Batches,
    Inputs,
    nan_samples,
    refuse_nan,
    split_samples,
    to_device,
)
from lapis_snn.datasets.model_data import carry_over
from lapis_snn.graph.node import Node
from lapis_snn.graph.nodes.attention import Affinities, Mixing
from lapis_snn.graph.nodes.masked import Masked
from lapis_snn.graph.nodes.text import Tokens
from lapis_snn.hosts.running import filled_batches
from lapis_snn.nn.network import Network
from lapis_snn.nn.quantizers import check_batch
from lapis_snn.nn.signature import Signature
from lapis_snn.ops.backends import without_autocast

Form = TypeVar("Form", bound="FrozenNetwork")

# A batch runs in pieces whose widest layer holds about this many values.
_VALUES_AT_ONCE = 5 * 2**20
_PAIRS_AT_ONCE = 2**20
_FEWEST_QUERIES = 32


class FrozenNetwork(Network[Node]):
    """Named nodes in running order; ``network[name]`` finds one. `Node` says what each gives."""

    _spiking = False

    def __init__(
        self,
        nodes: Iterable[Node],
        class_names: list[str] | None = None,
        signature: Signature | None = None,
    ) -> None:
        super().__init__()
        self.nodes = nn.ModuleList(nodes)
        self.eval()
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

    @classmethod
    def of(cls: type[Form], network: object) -> Form:
        """An integer network or an SNN in this form. The two share their nodes and hooks."""
        if not isinstance(network, FrozenNetwork):
            raise ValueError(
                f"expected a converted network, got {type(network).__name__}; "
                "for a QNN, pass to_snn(freeze(qnn))"
            )
        carry_over(network, view := cls(network))
        view._layer_hooks = network._layer_hooks
        return view

    @property
    def own_layers(self) -> list[Node]:
        return list(self.nodes)  # type: ignore[arg-type]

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
            if node.fires or node.delays_spikes:
                steps[stages[node.name]] = max(steps[stages[node.name]], node.window)
        return steps

    def checked_inputs(self, x: Inputs) -> dict[str, Tensor]:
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

    def checked_pieces(self, batches: Batches) -> Iterator[Any]:
        """The `pieces` of each batch on the network's device. There must be one, and no NaN."""
        for batch in filled_batches(batches):
            refuse_nan(batch)
            yield from (to_device(piece, self.device) for piece in self.pieces(batch))

    def count_logits(self) -> int:
        nothing = {
            keyword: torch.zeros(0, *self[name].shape if name else (), device=self.device)
            for keyword, name in self.signature.inputs.items()
        }
        values = self.checked_inputs(nothing)
        for node in self:
            # On codes, which needs no kernel to be compiled.
            values[node.name] = node.on_codes(*(values[x] for x in node.inputs or [node.name]))
            if values[node.name].shape[1:] != node.shape:
                raise ValueError(f"the node {node.name} does not give the shape that it states")
        return (1, *self[self.signature.outputs[0]].shape)[-1]

    def forward(self, x: Inputs | None = None, *others: Tensor, **named: Tensor) -> Any:
        """The logits in the float model's units. A sample that holds a NaN gets NaN."""
        results: dict[str, list[Tensor]] = {name: [] for name in self.signature.outputs}
        batch = self.signature.gather(x, others, named)
        for piece in self.pieces(batch):
            spoiled = nan_samples(piece)
            for node, value in self._walk(piece, self._runner(piece, traced=False)):
                if node.name in results:
                    value[spoiled] = torch.nan
                    results[node.name].append(value)
        joined = {name: torch.cat(parts) for name, parts in results.items()}
        return self.signature.result(joined, batch)

    def trace(self, x: Inputs) -> Iterator[tuple[Node, Tensor]]:
        """Run the nodes in order, and yield each with its output."""
        yield from self._walk(x, self._runner(x, traced=True))

    def _runner(self, x: Inputs, traced: bool) -> Callable[[Node, list[Any]], Any]:
        """What runs each node for this batch. Unless ``traced``, it holds back what it can."""
        layers, first = self.layers, next(iter(self.checked_inputs(x).values()))
        plans: Any = None
        if self._uses_kernels(first, len(first) * max(node.neurons for node in layers)):
            plans = importlib.import_module("lapis_snn.graph.plans")
        long_attention = set() if traced else self._long_attention()
        is_watched = traced or bool(self._layer_hooks)
        readers = Counter(name for node in layers for name in node.inputs)

        def run(node: Node, inputs: list[Any]) -> Any:
            if not node.inputs:
                return self._run(node, [inputs[0].detach()], None)
            if node.name in long_attention:
                return node, *inputs
            if node.inputs[0] in long_attention:
                (affinities, q, k), v = inputs
                return self._attend(node, affinities, q, k, v, plans)
            return self._run(node, inputs, plans, 0 if is_watched else readers[node.name])

        return run

    def _run(self, node: Node, inputs: list[Any], plans: Any, readers: int = 0) -> Any:
        """By its plan if it has one, which may hold the output back for its ``readers``."""
        if plans:
            if (value := plans.by_kernels(node, self._spiking, readers, inputs)) is not None:
                return value
            inputs = list(map(plans.as_tensor, inputs))
        # For each node anew: held across a yield, it would also change the caller's code.
        with without_autocast(inputs[0].device):
            return self._compute(node, *inputs)

    def _long_attention(self) -> set[str]:
        """The affinities that hold many pairs, and that only their own mixing reads."""
        read_otherwise = {
            name for node in self if not isinstance(node, Mixing) for name in node.inputs
        }
        return {
            node.name
            for node in self
            # A bias or a mask is stated for all the queries at once.
            if isinstance(node, Affinities)
            and not isinstance(node, Masked)
            and node.neurons > _PAIRS_AT_ONCE
            and node.name not in read_otherwise
        }

    def _attend(
        self, mixing: Node, affinities: Node, q: Tensor, k: Tensor, v: Tensor, plans: Any
    ) -> Tensor:
        """A few queries at a time, so that memory is linear in the tokens."""
        queries = max(
            _FEWEST_QUERIES, _PAIRS_AT_ONCE // max(1, len(k) * affinities.shape[0] * k.shape[1])
        )
        parts = (self._run(affinities, [some, k], plans) for some in q.split(queries, 1))
        # The tokens without a dead zone are all among the first queries.
        each = itertools.chain([mixing], itertools.repeat(mixing.changed(spared_tokens=0)))
        return torch.cat(
            [self._run(x, [y, v], plans) for y, x in zip(parts, each, strict=False)], 1
        )

    def _uses_kernels(self, batch: Tensor, values: int) -> bool:
        """Whether the nodes run by their plans, if the widest layer holds so many values."""
        raise NotImplementedError

    def _compute(self, node: Node, *inputs: Tensor) -> Tensor:
        """One node's output, on codes or on spikes."""
        raise NotImplementedError


def check_not_frozen(model: object, rule: str) -> None:
    if isinstance(model, FrozenNetwork):
        raise ValueError(f"this network is frozen already; {rule}")
