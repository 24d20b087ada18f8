"""Finding a transformer's blocks, its class tokens and its head in its wiring."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import nn

from lapis_snn import graph
from lapis_snn.graph.node import Node
from lapis_snn.nn.uncert.selection import find_grid
from lapis_snn.uncert.graphs import steps as view
from lapis_snn.uncert.graphs.steps import Listed, ancestors, does


class Fixed(NamedTuple):
    """How many tokens at each end always stay: class tokens, registers, and what the head takes."""

    before: int
    after: int


_NONE_FIXED = Fixed(0, 0)


@dataclass(frozen=True)
class Block:
    """Attention and what follows it, up to the last residual sum before the next attention.

    Attributes:
        fork: The step that gives the stream which enters it.
        attention: The step that mixes the values.
        path: The steps through which the stream runs without passing a synapse.
        branches: Its other steps.
        grid: The rows and columns of the tokens that are not ``fixed``.
    """

    fork: str
    attention: str
    path: tuple[str, ...]
    branches: tuple[str, ...]
    fixed: Fixed = _NONE_FIXED
    grid: tuple[int, int] = (1, 1)


class OwnHead(NamedTuple):
    """The linear map that gives a result, and whether it reads the mean of the tokens."""

    linear: str
    output: str
    pools: bool


class Transformer:
    """What a network's wiring shows. Names only label what is found.

    Attributes:
        blocks: Those that can do with fewer tokens, by name.
        skipped: The others, each with its reason.
        names: Of both, in running order.
    """

    def __init__(self, network: Listed) -> None:
        self.steps = view.steps_of(network)
        self.outputs = network.signature.outputs
        self.readers: dict[str, list[str]] = {name: [] for name in self.steps}
        for step in self.steps.values():
            for source in step.inputs:
                self.readers[source].append(step.name)
        attentions = [name for name, step in self.steps.items() if does(step, view.ATTENTION)]
        found = [self._block_around(name) for name in attentions]
        self.names = self._labels(attentions, found)
        self.blocks: dict[str, Block] = {}
        self.skipped: dict[str, str] = {}
        stages: dict[int, Block | str] = {}
        for name, block in zip(self.names, found, strict=True):
            if isinstance(block, Block):
                tokens = self.steps[block.fork].shape[0]
                if tokens not in stages:
                    stages[tokens] = self._with_tokens(block)
                first = stages[tokens]
                if isinstance(first, Block):
                    self.blocks[name] = replace(block, fixed=first.fixed, grid=first.grid)
                    continue
                block = first
            self.skipped[name] = block
        self.head = next(filter(None, map(self._head_before, self.outputs)), None)

    def inputs_of(self, name: str) -> list[Node]:
        return [self.steps[source] for source in self.steps[name].inputs]

    def is_tokenwise(self, name: str) -> bool:
        return view.is_tokenwise(self.steps[name], self.inputs_of(name))

    def way_to_head(self, block: Block) -> list[tuple[Node, str]] | None:
        """The steps by which a token would get from a block's input to the head's neurons.

        Each comes with the input through which the token arrives. No branch adds to it on the way,
        and a mean is of so many copies of it.
        """
        branches = {name for each in self.blocks.values() for name in each.branches}
        way, name = [], self.steps[self.head.linear].inputs[0] if self.head else block.fork
        while name != block.fork:
            step = self.steps[name]
            sources = [source for source in step.inputs if source not in branches]
            if len(sources) != 1 or does(step, view.SYNAPSES):
                return None
            if not self._only_picks(step):
                on_one = len(step.shape) == 1 and does(step, view.ON_ONE_TOKEN)
                if not (on_one or view.is_mean_of_tokens(step) or self.is_tokenwise(name)):
                    return None
                way.append((step, sources[0]))
            name = sources[0]
        while way and view.is_mean_of_tokens(way[0][0]):
            del way[0]
        return way[::-1] if way and view.is_neurons(way[0][0]) else None

    def _only_picks(self, step: Node) -> bool:
        """Whether it takes one token, or drops the axis of one, or does nothing."""
        shape = self.inputs_of(step.name)[0].shape
        if does(step, view.RESHAPES):
            return step.shape == shape[-1:]
        return does(step, view.IDLE) or (
            len(shape) == 2 and view.picked(step, shape[0]) is not None
        )

    def _block_around(self, attention: str) -> Block | str:
        """The block, or why there is none."""
        before = ancestors(self.steps, [attention])
        fork = next((x for x in before[-2::-1] if not set(self.readers[x]) <= set(before)), None)
        if fork is None:
            return "no residual connection leads around its attention"
        if len(self.steps[fork].shape) != 2:
            return f"its input is shaped {list(self.steps[fork].shape)}, and not [tokens, channels]"

        reached, carried, obstacle = {fork}, {fork}, None
        for name, step in self.steps.items():
            if reached.isdisjoint(step.inputs) or (
                name != attention and does(step, view.ATTENTION)
            ):
                continue
            if reached.issuperset(step.inputs) and self.is_tokenwise(name):
                reached.add(name)
                if not does(step, view.SYNAPSES) and not carried.isdisjoint(step.inputs):
                    carried.add(name)
            else:
                obstacle = obstacle or name
        joins = [x for x in self.steps if x in carried - {fork} and view.is_join(self.steps[x])]
        members = ancestors(self.steps, joins[-1:], after=fork)
        if attention not in members:
            return f"{obstacle or attention} needs each token in its place"

        path = set(joins[-1:])
        for name in reversed(members):
            if name in carried and any(
                x in path and not does(self.steps[x], view.SYNAPSES) for x in self.readers[name]
            ):
                path.add(name)
        branches = tuple(name for name in members if name not in path)
        for name in branches:
            on_path = [self.steps[x] for x in self.readers[name] if x not in branches]
            if name in self.outputs or not all(x.name in path and view.is_join(x) for x in on_path):
                return f"{name} is not only added to the stream"
        return Block(fork, attention, tuple(name for name in members if name in path), branches)

    def _with_tokens(self, block: Block) -> Block | str:
        """The first block of a stage, with its fixed tokens and its grid."""
        free = view.depends_on_input(self.steps, block.fork).tolist()
        tokens, constant = len(free), free.count(False)
        for name in list(self.steps)[list(self.steps).index(block.fork) + 1 :]:
            if [x.shape[:1] for x in self.inputs_of(name)] == [(tokens,)]:
                places = view.picked(self.steps[name], tokens) or []
                for place in places if 2 * len(places) <= tokens else ():
                    free[place] = False
        if True not in free:
            return "none of its tokens can be spared"
        fixed = Fixed(free.index(True), free[::-1].index(True))
        if constant > sum(fixed):
            return "it has class or register tokens in the middle of the others"

        patches, stem = tokens - sum(fixed), ancestors(self.steps, [block.fork])
        maps = [
            self.steps[x].shape[1:] for x in stem if does(self.steps[x], (graph.Conv, nn.Conv2d))
        ]
        grid = next((x for x in maps[::-1] if len(x) == 2 and math.prod(x) == patches), None)
        return replace(block, fixed=fixed, grid=find_grid(patches, grid))

    def _labels(self, attentions: list[str], blocks: list[Block | str]) -> list[str]:
        """The path that a block's synapses share in the model, or else its attention's."""
        own, shared = [], []
        for attention, block in zip(attentions, blocks, strict=True):
            step = self.steps[attention]
            own.append(step.inputs[0].rpartition(".")[0] if step.fires else attention)
            members = block.branches if isinstance(block, Block) else ()
            paths = [own[-1], *(x for x in members if does(self.steps[x], view.LINEAR))]
            parts = zip(*(path.split(".") for path in paths), strict=False)
            common = next((at for at, x in enumerate(parts) if len(set(x)) > 1), None)
            shared.append(".".join(own[-1].split(".")[:common]))
        counts = Counter(shared)
        return [x if x and counts[x] == 1 else y for x, y in zip(shared, own, strict=True)]

    def _head_before(self, output: str) -> OwnHead | None:
        linear = self.steps[output]
        if does(linear, graph.Readout):
            (linear,) = self.inputs_of(output)
        if not does(linear, view.LINEAR) or len(linear.shape) != 1:
            return None
        (step,) = self.inputs_of(linear.name)
        while len(step.inputs) == 1 and not view.is_mean_of_tokens(step):
            (step,) = self.inputs_of(step.name)
        return OwnHead(linear.name, output, view.is_mean_of_tokens(step))
