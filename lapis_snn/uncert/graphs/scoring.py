"""The steps that read a block's input, and score its tokens."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lapis_snn import graph
from lapis_snn.graph.node import Node
from lapis_snn.nn import LapisAttention
from lapis_snn.nn.synapses import largest_weight, weight_spacing
from lapis_snn.nn.uncert.heads import TokenHead
from lapis_snn.uncert.first_spikes import attention_received
from lapis_snn.uncert.graphs import steps as view
from lapis_snn.uncert.graphs.blocks import Block, Fixed, Transformer
from lapis_snn.uncert.graphs.detour import Detour, Fewer
from lapis_snn.uncert.graphs.nodes import Rescale, Stretch, Weigh
from lapis_snn.uncert.graphs.score_nodes import (
    WHOLE_ATTENTION,
    Attended,
    Score,
    ScoreValues,
    patches_of,
)
from lapis_snn.uncert.graphs.steps import Layered, operation
from lapis_snn.uncert.handle import Settings

_HEAD_BITS = 8
_LARGEST_SCORE = 2**50


@dataclass
class Scoring:
    """Adds to ``detour`` what one block needs to know of its input, each step once.

    Attributes:
        fewer: What earlier blocks have left of the tokens, if not all.
    """

    model: Transformer
    detour: Detour
    block: Block
    fewer: Fewer | None
    _copies: dict[str, str] = field(default_factory=dict)

    @property
    def tokens(self) -> int:
        return self.detour.steps[self.block.fork].shape[0]

    def codes(self) -> str:
        """The codes that the block's keys are made of. In a QNN they are whole floats."""
        values, quantizer = self._neurons()
        if quantizer is None:
            return values
        return self._once("whole_codes", [values], quantizer.codes)

    def show(self, watch: Callable[[Tensor], None]) -> None:
        """Let ``watch`` see those codes on each pass."""
        fixed = self.block.fixed

        def shown(codes: Tensor) -> Tensor:
            watch(patches_of(codes, fixed))
            return codes

        self.detour.add(_Shown, "shown", [self.codes()], layer=shown)

    def scores(self, settings: Settings) -> str:
        name = self.detour.block
        ranking, own, head = settings.ranking_for(name), self.model.head, settings.heads.get(name)
        if ranking.score == "attention":
            return self._attention()
        way = None if head or ranking.score == "difference" else self.model.way_to_head(self.block)
        if way and own and (ranking.needs_head or own.pools):
            source, quantizer = self._along(way), operation(way[-1][0])
            head = operation(self.model.steps[own.linear])
        elif head or not ranking.needs_head:
            source, quantizer = self._neurons()
        else:
            raise ValueError(
                f"no head of this network can read the tokens of {name}; pass "
                'head=fit_heads(model, batches), or score="attention"'
            )
        fields = {"ranking": ranking, "fixed": self.block.fixed, "sides": self.block.grid}
        if isinstance(self.detour.steps[source], Layered):
            node_type: Any = ScoreValues
            fields |= {"quantizer": quantizer, "head": head}
        else:
            node_type = Score
            fields |= self._integer_head(head if ranking.needs_head else None, source)
        inputs = [source, self.fewer and self.fewer.places]
        return self._scores(node_type, inputs, bound=_LARGEST_SCORE, **fields)

    def _scores(self, node_type: type[Node], inputs: list[Any], **fields: Any) -> str:
        patches = self.tokens - sum(self.block.fixed)
        return self.detour.numbers(node_type, "score", inputs, patches, **fields)

    def _neurons(self) -> tuple[str, Any]:
        """The step that gives those codes, and in a QNN its quantiser."""
        attention = self.model.steps[self.block.attention]
        if isinstance(attention, Layered):
            if isinstance(layer := attention.layer, LapisAttention):
                source = self._copy(attention.inputs[-1])
                return self._once("input_codes", [source], layer.input_codes), layer.input_codes
            step = self.model.steps[attention.inputs[1]]
            while not view.is_neurons(step):
                step = self.model.inputs_of(step.name)[0]
            return self._copy(step.name), operation(step)
        step = self.model.inputs_of(attention.inputs[0])[1]
        while not view.does(step, view.LINEAR):
            step = self.model.inputs_of(step.name)[0]
        return self._copy(step.inputs[0]), None

    def _copy(self, name: str) -> str:
        """A step of the block, on all the tokens that arrive."""
        if name not in (*self.block.path, *self.block.branches):
            return name
        if name not in self._copies:
            step = self.model.steps[name]
            inputs = [self._copy(source) for source in step.inputs]
            self._copies[name] = self.detour.copy(step, name, inputs, self.tokens)
        return self._copies[name]

    def _once(self, role: str, inputs: list[str], layer: Callable[..., Tensor]) -> str:
        if role not in self._copies:
            self._copies[role] = self.detour.add(Layered, role, inputs, layer=layer)
        return self._copies[role]

    def _along(self, way: list[tuple[Node, str]]) -> str:
        """The head's neurons on the block's input, which must first come into their unit."""
        detour, source = self.detour, self.block.fork
        sums: list[tuple[graph.Sum, int]] = []
        for step, arriving in way:
            if view.is_join(step):
                if isinstance(step, graph.Sum):
                    sums.append((step, step.inputs.index(arriving)))
                continue
            if any((node.gains[at] != 1).any() for node, at in sums):
                source = detour.add(Rescale, "stream", [source], bound=sums[-1][0].bound, sums=sums)
            sums = []
            if not view.is_mean_of_tokens(step):
                name = detour.name("codes" if step is way[-1][0] else step.name)
                changes = {"shape": (self.tokens, step.shape[-1]), "pooled": False}
                source = detour.put(view.altered(step, name=name, inputs=(source,), **changes))
            if isinstance(step, graph.SumPool) and step.kind == "membrane":
                source = self._as_many(source, step, step.members.shape[1], None)
            elif isinstance(step, graph.Skip) and step.pooled:
                source = self._as_many(source, step, _pooled(self.model.steps[arriving]), step)
        return source

    def _as_many(self, source: str, step: Node, copies: int, skip: Node | None) -> str:
        fields = {"tokens": copies, "kept": 1, "source": skip, "bound": step.bound}
        return self.detour.add(Stretch, "copies", [source], **fields)

    def _integer_head(self, head: Any, source: str) -> dict[str, Any]:
        if head is None:
            return {"head": None, "unit": [], "copies": 1}
        if not isinstance(head, TokenHead):
            assert self.model.head
            unit = operation(self.model.steps[self.model.head.output]).unit
            copies = _pooled(self.model.inputs_of(head.name)[0])
            return {"head": head, "unit": unit * (len(head.weight) // len(unit)), "copies": copies}
        weight, bias = (x.detach().double().cpu() for x in (head.weight, head.bias))
        unit = weight_spacing(weight, _HEAD_BITS).flatten()
        rounded = graph.Linear(
            *("head", [source], "membrane", [len(weight)], self.detour.steps[source].window),
            bound=largest_weight(_HEAD_BITS) * weight.shape[1],
            weight=(weight / unit[:, None]).round().to(torch.int8),
            weight_bits=_HEAD_BITS,
            gain=torch.ones(1, dtype=torch.int64, device="cpu"),
            bias=(bias / unit).round().long(),
            pooled=False,
        )
        return {"head": rounded, "unit": unit.tolist(), "copies": 1}

    def _attention(self) -> str:
        """Only the class token asks, if there is one; q is then made for it alone."""
        attention, fixed = self.model.steps[self.block.attention], self.block.fixed
        asking = 0 if fixed.before else self.tokens - 1 if fixed.after else None
        sizes = self.fewer and self.fewer.sizes
        if isinstance(attention, Layered):
            received = partial(_received, attention.layer, asking, fixed)
            sources = attention.inputs[0], attention.inputs[:2][-1]
            return self._scores(Layered, [*map(self._copy, sources), sizes], layer=received)

        affinities = self.model.inputs_of(attention.name)[0]
        q, k = affinities.inputs
        q = self._copy(q) if asking is None else self._for_one(q, asking)
        shape = (affinities.shape[0], self.detour.steps[q].shape[0], self.tokens)
        changes = {"inputs": (q, self._copy(k)), "shape": shape}
        found = self.detour.put(
            view.altered(affinities, name=self.detour.name("affinity"), **changes)
        )
        if sizes:
            found = self.detour.add(Weigh, "weighed", [found, sizes])
        bound = shape[0] * shape[1] * WHOLE_ATTENTION
        return self._scores(Attended, [found], bound=bound, fixed=fixed)

    def _for_one(self, name: str, place: int) -> str:
        """The neurons ``name`` and their synapses, for a single token."""
        step = self.model.steps[name]
        if view.does(step, view.LINEAR):
            codes = self._copy(step.inputs[0])
            fields = {"axis": 1, "indices": torch.tensor([place], device="cpu")}
            shape = (1, *self.detour.steps[codes].shape[1:])
            inputs = [self.detour.add(graph.Take, "asking", [codes], shape=shape, **fields)]
        else:
            inputs = [self._for_one(source, place) for source in step.inputs]
        return self.detour.copy(step, name, inputs, 1)


def _pooled(counts: Node) -> int:
    """How many neurons' spikes each value of a node holds."""
    return counts.bound // counts.window


class _Shown(Layered, saved=False):
    def on_spikes(self, neurons: Any, times: Tensor) -> Tensor:
        return self.window - self.on_codes(self.window - times)


def _received(
    layer: Any,
    asking: int | None,
    fixed: Fixed,
    queries: Tensor,
    keys: Tensor,
    sizes: Tensor | None = None,
) -> Tensor:
    queries = queries if asking is None else queries[:, asking, None]
    return patches_of(attention_received(layer, queries, keys, sizes), fixed)
