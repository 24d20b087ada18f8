"""The pass that sends fewer tokens through some of a network's blocks."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lapis_snn import graph
from lapis_snn.graph.node import Node
from lapis_snn.nn.uncert.selection import kept_count
from lapis_snn.uncert.graph.blocks import Block, Transformer, mask_of, taken, token_inputs
from lapis_snn.uncert.graph.builder import Builder, ReducedTokens
from lapis_snn.uncert.graph.layer_nodes import LayerNode, operation
from lapis_snn.uncert.graph.scoring import Scoring
from lapis_snn.uncert.handle import Settings

#: Turns the name of a node into that of one which gives its tokens in another number.
Rewire = Callable[[str], str]


class Reduction(Builder):
    """Makes the new nodes in one walk over a transformer's.

    Attributes:
        places: For each block, the node that says which tokens go through it; None for all.
    """

    def __init__(
        self, model: Transformer, blocks: Iterable[str], settings: Settings, scoring: type[Scoring]
    ) -> None:
        super().__init__()
        self.places: dict[str, str | None] = {}
        self._model, self._settings = model, settings
        self._fewer: dict[str, ReducedTokens] = {}
        self._rewires: dict[str, Rewire] = {}
        self._unstretched: dict[str, ReducedTokens] = {}
        firsts = {model.blocks[name].branches[0]: name for name in blocks}
        for node in model.nodes.values():
            if node.name in firsts:
                self.block = firsts[node.name]
                block = model.blocks[self.block]
                self._enter(scoring(model, self, block, self._fewer.get(block.fork)))
            rewire = self._rewires.get(node.name, lambda source: source)
            self._follow(node, [rewire(source) for source in token_inputs(node)])

    def _enter(self, scoring: Scoring) -> None:
        """Choose a block's tokens, and have its nodes read those."""
        block, before, tokens, fixed = (
            scoring.block,
            scoring.fewer,
            scoring.tokens,
            scoring.block.fixed,
        )
        count = sum(fixed) + kept_count(self._settings.keep_in(self.block), tokens - sum(fixed))
        self.places[self.block] = before.places if before else None
        if count == tokens:
            return

        whole, real = before.whole if before else tokens, None
        if block.masked:
            mask, padding = self.mask_for(block.masked, before), operation(block.masked).padding
            real = self.add(graph.Unpadded, "unpadded", *mask, bound=1, padding=padding)
        choice = {"kind": "integers", "bound": whole, "fixed": fixed}
        scores = scoring.scores(self._settings)
        kept = self.add(graph.Select, "select", scores, real, shape=[count], **choice)
        self.places[self.block] = places = (
            self.gather("places", before.places, kept) if before else kept
        )
        fewer = ReducedTokens(count, whole, fixed, places)
        if self._settings.mode == "prune":
            shrink = partial(self.gather, "kept", places=kept)
            grow = partial(self._resized, graph.Scatter, "placed", tokens, [kept])
        else:
            codes, earlier = scoring.key_codes(), before.sizes if before else real
            groups = self.add(graph.Group, "groups", codes, kept, shape=[tokens], **choice)
            sizes = self.add(graph.Sizes, "sizes", groups, earlier, shape=[count])
            owners = self.gather("owners", groups, before.owners if before else None)
            fewer = replace(fewer, sizes=sizes, owners=owners)
            shrink = partial(self._resized, graph.Merge, "merged", count, [groups, earlier])
            grow = partial(self.gather, "shared", places=groups)
        self._rewire(block, fewer, shrink, grow)

    def _rewire(self, block: Block, fewer: ReducedTokens, shrink: Rewire, grow: Rewire) -> None:
        """With ``restore``, the stream keeps every token, and only the branches get fewer."""
        entries = (block.fork, *block.path) if self._settings.restore else (block.fork,)

        def into_block(source: str) -> str:
            if source in entries:
                self._fewer[source := shrink(source)] = fewer
            return source

        def into_stream(source: str) -> str:
            return grow(source) if source in block.branches else source

        on_path = into_stream if self._settings.restore else into_block
        self._rewires |= dict.fromkeys(block.branches, into_block)
        self._rewires |= dict.fromkeys(block.path, on_path)

    def _resized(
        self, kind: type[Node], label: str, tokens: int, how: list[Any], source: str
    ) -> str:
        return self.add(kind, label, source, *how, shape=self.nodes[source].shape_for(tokens))

    def _follow(self, node: Node, inputs: list[str]) -> None:
        """Put in one of the network's own nodes, fitted to the tokens that its inputs have."""
        states = {self._fewer.get(source) for source in inputs}
        fewer = next(filter(None, states), None)
        # A result gets its merged tokens back in their places.
        needs_all = fewer and fewer.owners and node.name in self._model.outputs
        if any(source in self._unstretched for source in inputs):
            self._after_pool(node, self._unstretched[inputs[0]])
        elif fewer is None:
            self.put(node.changed(inputs=(*inputs, *mask_of(node))))
        elif len(states) == 1 and self._model.is_tokenwise(node) and not needs_all:
            self._with_fewer(node, inputs, fewer)
        elif (places := _among_fewer(node, fewer)) is not None:
            self._take(node, inputs, fewer, places)
        elif fewer.owners:
            owners = (self._fewer[x].owners if x in self._fewer else None for x in inputs)
            spread = map(partial(self.gather, "spread"), inputs, owners)
            self.put(node.changed(inputs=(*spread, *mask_of(node))))
        elif node.role == "mean":
            self._pool(node, inputs, fewer)
        else:
            raise self._needs_places(node)

    def _with_fewer(self, node: Node, inputs: list[str], fewer: ReducedTokens) -> None:
        inputs = [*inputs, *self.mask_for(node, fewer)]
        if fewer.sizes and node.role == "attention":
            if isinstance(node, LayerNode):
                node = node.changed(layer=partial(_with_sizes, node.layer))
                inputs.append(fewer.sizes)
            else:
                inputs[0] = self.add(graph.Weigh, "weighed", inputs[0], fewer.sizes)
        self.put(node.changed(inputs=tuple(inputs), shape=node.shape_for(fewer.count)))
        self._fewer[node.name] = fewer

    def _take(self, node: Node, inputs: list[str], fewer: ReducedTokens, places: list[int]) -> None:
        common = _common(node.changed(shape=node.shape_for(len(places))), inputs)
        self.put(graph.Take(**common, axis=1, indices=torch.tensor(places, device="cpu")))
        if len(places) < node.shape[0]:
            self._fewer[node.name] = replace(fewer, count=len(places), whole=node.shape[0])

    def _pool(self, node: Node, inputs: list[str], fewer: ReducedTokens) -> None:
        """A frozen mean is a sum, whose divisor went into a later unit."""
        if not isinstance(node, graph.SumPool):
            self.put(node.changed(inputs=tuple(inputs)))
            return
        fields: Any = node.settings() | {
            "inputs": inputs,
            "members": node.members[:, : fewer.count],
        }
        if node.kind == "counts":
            self._unstretched[self.put(graph.SumPool(**fields))] = fewer
        else:
            self._stretch(graph.SumPool(**fields), fewer, 0)

    def _after_pool(self, node: Node, fewer: ReducedTokens) -> None:
        """Counts of spikes stay whole, so they are stretched once they have charged a membrane."""
        if isinstance(node, graph.Linear | graph.Skip):
            self._stretch(node, fewer, node.bias)
        elif node.role == "reshape":
            self._unstretched[self.put(node)] = fewer
        else:
            raise self._needs_places(node)

    def _stretch(self, node: Node, fewer: ReducedTokens, bias: Tensor | int) -> None:
        common = _common(node, [self.copy(node, node.name, node.inputs)])
        self.put(graph.Stretch(**common, tokens=fewer.whole, kept=fewer.count, bias=bias))

    def _needs_places(self, node: Node) -> ValueError:
        return ValueError(
            f"restore=False drops tokens at {self.block}, but {node.name} needs each in its "
            'place; leave restore=True, or pass mode="merge"'
        )


def _among_fewer(node: Node, fewer: ReducedTokens) -> list[int] | None:
    """Where the tokens now lie that a node takes, if they are fixed ones or all the others."""
    places = taken(node, fewer.whole)
    if places is None:
        return None
    first, end, gone = fewer.fixed[0], fewer.whole - fewer.fixed[1], fewer.whole - fewer.count
    if not any(first <= place < end for place in places):
        return [place if place < first else place - gone for place in places]
    in_a_row = places == list(range(places[0], places[-1] + 1))
    if in_a_row and places[0] <= first and places[-1] >= end - 1 and not fewer.owners:
        return places[:-gone]
    return None


def _common(node: Node, inputs: list[str]) -> dict[str, Any]:
    """What a node of another type needs to take its place."""
    names = ("name", "kind", "shape", "window", "bound", "grid", "signed")
    return {name: getattr(node, name) for name in names} | {"inputs": inputs}


def _with_sizes(attention: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    return attention(*inputs[:-1], sizes=inputs[-1])
