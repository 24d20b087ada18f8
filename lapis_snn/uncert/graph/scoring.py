"""The nodes that read a block's input, and score its tokens."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lapis_snn import graph
from lapis_snn.functional.coding import Coding
from lapis_snn.graph.node import Node
from lapis_snn.hosts.running import isolated_eval
from lapis_snn.nn import Quantizer
from lapis_snn.nn.synapses import weight_spacing
from lapis_snn.nn.uncert.first_spikes import FirstSpikes
from lapis_snn.nn.uncert.heads import TokenHead
from lapis_snn.nn.uncert.scores import make_score
from lapis_snn.uncert.graph.blocks import Block, Transformer, is_join, token_inputs
from lapis_snn.uncert.graph.builder import Builder, ReducedTokens
from lapis_snn.uncert.graph.layer_nodes import LayerNode, operation
from lapis_snn.uncert.handle import Settings

_HEAD_BITS = 8
_LARGEST_SCORE = 2**50


@dataclass
class Scoring:
    """Adds to ``builder`` what one block needs to know of its input. A subclass serves a form.

    Attributes:
        fewer: What earlier blocks have left of the tokens, if not all.
    """

    model: Transformer
    builder: Builder
    block: Block
    fewer: ReducedTokens | None = None

    @property
    def tokens(self) -> int:
        return self.builder.nodes[self.block.fork].shape[0]

    def keys(self) -> tuple[str, Any]:
        """The node of which the block makes its keys, and in a QNN the quantiser that codes it."""
        raise NotImplementedError

    def key_codes(self) -> str:
        """Those codes, for all the tokens that arrive."""
        source, quantizer = self.keys()
        return self._coded("key_codes", self._copy(source), quantizer)

    def scores(self, settings: Settings) -> str:
        fields, own = settings.score_in(self.builder.block), self.model.head
        reads, head = make_score(**fields).reads, settings.heads.get(self.builder.block)
        fitted, quantizer = isinstance(head, TokenHead), None
        way = (
            None if fitted or reads in ("keys", "attention") else self.model.way_to_head(self.block)
        )
        if isinstance(head, nn.Sequential) and isinstance(quantizer := head[0], Quantizer):
            codes, head = self._coded("codes", self.block.fork, quantizer), head[1:]
        elif way and own and (reads == "logits" or own.pools):
            codes, quantizer = self._along(way), operation(way[-1][0])
            head = operation(own.linear) if head is None else head
        elif fitted or reads != "logits":
            codes, quantizer = self.key_codes(), self.keys()[1]
        else:
            raise ValueError(
                f"no head of this network can read the tokens of {self.builder.block}; pass "
                'head=fit_heads(model, batches), or score="attention"'
            )
        fields |= {"fixed": self.block.fixed, "sides": self.block.grid, "kind": "integers"}
        fields |= {"shape": [self.tokens - sum(self.block.fixed)], "bound": _LARGEST_SCORE}
        affinities = self._affinities() if reads == "attention" else None
        inputs = codes, affinities, self.fewer and self.fewer.places
        return self._score(inputs, head if reads == "logits" else None, quantizer, fields)

    def _score(self, inputs: tuple[Any, ...], head: Any, quantizer: Any, fields: Any) -> str:
        raise NotImplementedError

    def _affinities(self) -> str:
        """The block's own, for all the tokens that arrive. Only a class token asks, if any."""
        raise NotImplementedError

    @property
    def _asking(self) -> int | None:
        before, after = self.block.fixed
        return 0 if before else self.tokens - 1 if after else None

    def _coded(self, label: str, source: str, quantizer: Any) -> str:
        if quantizer is None:
            return source
        return self.builder.add(LayerNode, label, source, layer=partial(_codes, quantizer))

    def _copy(self, name: str) -> str:
        """A node of the block, on all the tokens that arrive."""
        if name not in (*self.block.path, *self.block.branches):
            return name
        node = self.model.nodes[name]
        inputs = [self._copy(source) for source in node.inputs]
        return self.builder.copy(node, name, inputs, shape=node.shape_for(self.tokens))

    def _along(self, way: list[tuple[Node, str]]) -> str:
        """The head's neurons on the block's input, which must first come into their unit."""
        builder, source, gain, bound = self.builder, self.block.fork, None, 0
        for node, arriving in way:
            if is_join(node):
                if isinstance(node, graph.Sum):
                    gain = node.gains[node.inputs.index(arriving)] * (1 if gain is None else gain)
                    bound = node.bound
                continue
            if gain is not None and (gain != 1).any():
                fields = {"gains": gain[None], "bias": 0 * gain, "bound": bound}
                source = builder.add(graph.Sum, "stream", source, **fields)
            gain, label = None, "codes" if node is way[-1][0] else node.name
            if label == "codes" and isinstance(node, LayerNode):
                source = self._coded(label, source, node.layer)
            elif node.role != "mean":
                shape = (self.tokens, node.shape[-1])
                source = builder.copy(node, label, [source], shape=shape, pooled=False)
            if isinstance(node, graph.SumPool) and node.kind == "membrane":
                source = self._as_many(source, node, node.members.shape[1], 0)
            elif isinstance(node, graph.Skip) and node.pooled:
                source = self._as_many(source, node, _pooled(self.model.nodes[arriving]), node.bias)
        return source

    def _as_many(self, source: str, node: Node, copies: int, bias: Tensor | int) -> str:
        fields = {"tokens": copies, "kept": 1, "bias": bias, "bound": node.bound}
        return self.builder.add(graph.Stretch, "copies", source, **fields)


class FrozenScoring(Scoring):
    def keys(self) -> tuple[str, None]:
        node = self.model.inputs_of(self._own_affinities)[1]
        while node.role != "linear":
            node = self.model.inputs_of(node)[0]
        return node.inputs[0], None

    def _score(self, inputs: tuple[Any, ...], head: Any, quantizer: Any, fields: Any) -> str:
        if isinstance(head, TokenHead):
            weight, bias = (x.detach().double().cpu() for x in (head.weight, head.bias))
            unit = weight_spacing(weight, _HEAD_BITS).flatten()
            fields |= {"weight": (weight / unit[:, None]).round().to(torch.int8)}
            fields |= {"scale": unit.tolist(), "bias": (unit * (bias / unit).round()).tolist()}
        elif head is not None:
            output: Any = self.model.head and self.model.head.output
            unit = torch.tensor(output.unit, dtype=torch.float64, device="cpu").expand(head.shape)
            scale = unit * head.gain.cpu() * _pooled(self.model.inputs_of(head)[0])
            bias = unit * head.bias.cpu()
            fields |= {"weight": head.weight, "scale": scale.tolist(), "bias": bias.tolist()}
        return self.builder.add(graph.Score, "score", *inputs, **fields)

    @property
    def _own_affinities(self) -> Node:
        return self.model.inputs_of(self.model.nodes[self.block.attention])[0]

    def _affinities(self) -> str:
        builder, node = self.builder, self._own_affinities
        q, k = token_inputs(node)
        q = self._copy(q) if self._asking is None else self._for_one(q, self._asking)
        inputs = [q, self._copy(k), *builder.mask_for(node, self.fewer)]
        shape = (node.shape[0], builder.nodes[q].shape[0], self.tokens)
        found = builder.copy(node, "affinity", inputs, shape=shape)
        sizes = self.fewer and self.fewer.sizes
        return builder.add(graph.Weigh, "weighed", found, sizes) if sizes else found

    def _for_one(self, name: str, place: int) -> str:
        """The neurons ``name`` and their synapses, for a single token."""
        builder, node = self.builder, self.model.nodes[name]
        if node.role == "linear":
            codes = self._copy(node.inputs[0])
            fields = {"axis": 1, "indices": torch.tensor([place], device="cpu")}
            shape = builder.nodes[codes].shape_for(1)
            inputs = [builder.add(graph.Take, "asking", codes, shape=shape, **fields)]
        else:
            inputs = [self._for_one(source, place) for source in node.inputs]
        return builder.copy(node, name, inputs, shape=node.shape_for(1))


class QnnScoring(Scoring):
    def keys(self) -> tuple[str, Quantizer]:
        node = self.model.nodes[self.block.attention]
        if quantizer := getattr(operation(node), "input_codes", None):
            return node.inputs[-1], quantizer
        node = self.model.inputs_of(node)[1]
        while not node.fires:
            node = self.model.inputs_of(node)[0]
        return node.inputs[0], operation(node)

    def _score(self, inputs: tuple[Any, ...], head: Any, quantizer: Any, fields: Any) -> str:
        fields |= {"head": head, "quantizer": quantizer}
        return self.builder.add(_QnnScore, "score", *inputs, **fields)

    def _affinities(self) -> str:
        builder, node = self.builder, self.model.nodes[self.block.attention]
        inputs = [self._copy(node.inputs[0]), self._copy(node.inputs[:2][-1])]
        weights = partial(_weights, operation(node), self._asking)
        mask, sizes = builder.mask_for(node, self.fewer), self.fewer and self.fewer.sizes
        found = builder.add(LayerNode, "affinity", *inputs, *mask, layer=weights)
        return builder.add(graph.Weigh, "weighed", found, sizes) if sizes else found


class _QnnScore(graph.Score, saved=False):
    """In floats, with any ``head``, which reads what the codes of ``quantizer`` stand for."""

    head: Any
    quantizer: Quantizer

    @property
    def coding(self) -> Coding:
        """The quantiser's of now, since `distill` may shorten its window."""
        return self.quantizer.coding

    def on_codes(self, codes: Tensor, *others: Tensor) -> Tensor:
        worth = {"scale": self.quantizer.grid[0], "centre": self.quantizer.centre}
        worth = {} if isinstance(self.head, TokenHead) else worth
        return self.ranked(FirstSpikes, codes, *others, head=self.head, **worth)


def _codes(quantizer: Quantizer, x: Tensor) -> Tensor:
    """Looked up on each call, since `faults.inject` replaces the method for a while."""
    return quantizer.codes(x)


def _pooled(counts: Node) -> int:
    """How many neurons' spikes each value of a node holds."""
    return counts.bound // counts.coding.top


@torch.no_grad()
def _weights(attention: Any, asking: int | None, queries: Tensor, *keys: Tensor) -> Tensor:
    # Without its hooks, and without moving the statistics of a batch norm.
    with isolated_eval(attention):
        return attention.weights(queries if asking is None else queries[:, asking, None], *keys)
