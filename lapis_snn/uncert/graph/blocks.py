"""Finding a transformer's blocks, its class tokens and its head in its wiring."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from typing import NamedTuple

from lapis_snn.graph.node import Node
from lapis_snn.nn import wiring
from lapis_snn.nn.uncert.selection import find_grid
from lapis_snn.uncert.graph.layer_nodes import operation

_SYNAPSES = ("linear", "conv", "affinities", "attention")


@dataclass(frozen=True)
class Block:
    """Attention and what follows it, up to the last residual sum before the next attention.

    Attributes:
        fork: The node that gives the stream which enters it.
        attention: The node that mixes the values.
        path: The nodes through which the stream runs without passing a synapse.
        branches: Its other nodes.
        masked: The one of those that hides padding, if any.
        fixed: How many tokens at each end always stay: class tokens, registers, and what the
            head takes.
        grid: The rows and columns of the other tokens.
    """

    fork: str
    attention: str
    path: list[str]
    branches: list[str]
    masked: Node | None
    fixed: list[int]
    grid: tuple[int, int] = (1, 1)


class OwnHead(NamedTuple):
    """The layer that gives a result, and whether it reads the mean of the tokens."""

    linear: Node
    output: Node
    pools: bool


class Transformer:
    """What a network's wiring shows. Names only label what is found, after a ``prefix``.

    Attributes:
        blocks: Those that can do with fewer tokens, by name.
        skipped: The others, each with its reason.
        names: Of both, in running order.
    """

    def __init__(self, nodes: list[Node], outputs: list[str], prefix: str) -> None:
        self.nodes, self.outputs = {node.name: node for node in nodes}, outputs
        self.readers: dict[str, list[str]] = {name: [] for name in self.nodes}
        for node in nodes:
            for source in token_inputs(node):
                self.readers[source].append(node.name)
        attentions = [node.name for node in nodes if node.role == "attention"]
        found = [self._block_around(name) for name in attentions]
        self.names = [prefix + name for name in self._labels(attentions, found)]
        self.blocks: dict[str, Block] = {}
        self.skipped: dict[str, str] = {}
        stages: dict[int, Block | str] = {}
        for name, block in zip(self.names, found, strict=True):
            if isinstance(block, Block):
                tokens = self.nodes[block.fork].shape[0]
                if tokens not in stages:
                    stages[tokens] = self._with_tokens(block)
                first = stages[tokens]
                if isinstance(first, Block):
                    self.blocks[name] = replace(block, fixed=first.fixed, grid=first.grid)
                    continue
                block = first
            self.skipped[name] = block
        self.head = next(filter(None, map(self._head_before, outputs)), None)

    def inputs_of(self, node: Node) -> list[Node]:
        return [self.nodes[source] for source in token_inputs(node)]

    def is_tokenwise(self, node: Node) -> bool:
        """Whether it says so, and has as many tokens as each of its inputs."""
        ends = [node, *self.inputs_of(node)]
        if any(len(x.shape) < 2 for x in ends):
            return False
        counts = {x.shape[-1 if x.role == "affinities" else 0] for x in ends}
        return len(counts) == 1 and node.is_tokenwise(node.shape)

    def way_to_head(self, block: Block) -> list[tuple[Node, str]] | None:
        """The nodes by which a token would get from a block's input to the head's neurons.

        Each comes with the input through which the token arrives. No branch adds to it on the way,
        and a mean is of so many copies of it.
        """
        branches = {name for each in self.blocks.values() for name in each.branches}
        way, name = [], self.head.linear.inputs[0] if self.head else block.fork
        while name != block.fork:
            node = self.nodes[name]
            sources = [source for source in node.inputs if source not in branches]
            if len(sources) != 1 or node.role in _SYNAPSES:
                return None
            name, shape = sources[0], self.nodes[sources[0]].shape
            if not _only_takes(node, shape):
                on_one = node.shape == shape[-1:] and node.is_tokenwise((2, *node.shape))
                if not (on_one or node.role == "mean" or self.is_tokenwise(node)):
                    return None
                way.append((node, name))
        while way and way[0][0].role == "mean":
            del way[0]
        return way[::-1] if way and way[0][0].fires else None

    def _ancestors(self, last: str, after: str | None = None) -> list[str]:
        """A node and all that it depends on, in order, back to the node ``after``."""
        order, needed = list(self.nodes), {last}
        order = order[order.index(after) + 1 :] if after else order
        for name in reversed(order):
            if name in needed:
                needed.update(token_inputs(self.nodes[name]))
        return [name for name in order if name in needed]

    def _block_around(self, attention: str) -> Block | str:
        """The block, or why there is none."""
        nodes, before = self.nodes, self._ancestors(attention)
        fork = next((x for x in before[-2::-1] if not set(self.readers[x]) <= set(before)), None)
        if fork is None:
            return "no residual connection leads around its attention"
        if len(nodes[fork].shape) != 2:
            return f"its input is shaped {list(nodes[fork].shape)}, and not [tokens, channels]"

        reached, carried, obstacle, last_join = {fork}, {fork}, None, fork
        for name, node in nodes.items():
            if reached.isdisjoint(node.inputs) or (name != attention and node.role == "attention"):
                continue
            if reached.issuperset(token_inputs(node)) and self.is_tokenwise(node):
                reached.add(name)
                if node.role not in _SYNAPSES and not carried.isdisjoint(node.inputs):
                    carried.add(name)
                    last_join = name if is_join(node) else last_join
            else:
                obstacle = obstacle or name
        members = self._ancestors(last_join, after=fork)
        if attention not in members:
            return f"{obstacle or attention} needs each token in its place"

        path = {last_join}
        for name in reversed(members):
            if name in carried and not path.isdisjoint(self.readers[name]):
                path.add(name)
        branches = [name for name in members if name not in path]
        for name in branches:
            on_path = [x for x in self.readers[name] if x not in branches]
            if name in self.outputs or not all(x in path and is_join(nodes[x]) for x in on_path):
                return f"{name} is not only added to the stream"
        masked = next((nodes[name] for name in branches if mask_of(nodes[name])), None)
        return Block(fork, attention, [x for x in members if x in path], branches, masked, [0, 0])

    def _with_tokens(self, block: Block) -> Block | str:
        """The first block of a stage, with its fixed tokens and its grid."""
        free = self._depends_on_input(self.nodes[block.fork])
        tokens, constant = len(free), free.count(False)
        for node in list(self.nodes.values())[list(self.nodes).index(block.fork) + 1 :]:
            if [x.shape[:1] for x in self.inputs_of(node)] == [(tokens,)]:
                places = taken(node, tokens) or []
                for place in places if 2 * len(places) <= tokens else ():
                    free[place] = False
        if True not in free:
            return "none of its tokens can be spared"
        fixed = [free.index(True), free[::-1].index(True)]
        if constant > sum(fixed):
            return "it has class or register tokens in the middle of the others"

        patches, stem = (
            tokens - sum(fixed),
            map(self.nodes.__getitem__, self._ancestors(block.fork)),
        )
        maps = [node.shape[1:] for node in stem if node.role == "conv"]
        grid = next((x for x in maps[::-1] if len(x) == 2 and math.prod(x) == patches), None)
        # Padded tokens are a sentence, whatever its length.
        grid = (1, patches) if block.masked else find_grid(patches, grid)
        return replace(block, fixed=fixed, grid=grid)

    def _depends_on_input(self, node: Node) -> list[bool]:
        """For each token. Class and register tokens do not, before the first attention."""
        inputs, work = self.inputs_of(node), operation(node)
        if node.role == "pad" and work.axis == 1:
            return [False] * work.before + self._depends_on_input(*inputs) + [False] * work.after
        if node.role == "concat" and work.axis == 1:
            return [token for part in inputs for token in self._depends_on_input(part)]
        if inputs and (places := taken(node, inputs[0].shape[0])) is not None:
            free = self._depends_on_input(*inputs)
            return [free[place] for place in places]
        # A position embedding is not tokenwise, but it leaves each token where it is.
        in_place = node.role != "attention" and node.is_tokenwise((1, *node.shape))
        if in_place and [x.shape[0] for x in inputs] == [node.shape[0]]:
            return self._depends_on_input(*inputs)
        return [True] * node.shape[0]

    def _labels(self, attentions: list[str], blocks: list[Block | str]) -> list[str]:
        """The path that a block's synapses share in the model, or else its attention's."""
        own, shared = [], []
        for attention, block in zip(attentions, blocks, strict=True):
            node = self.nodes[attention]
            own.append(node.inputs[0].rpartition(".")[0] if node.fires else attention)
            members = block.branches if isinstance(block, Block) else ()
            paths = [own[-1], *(x for x in members if self.nodes[x].role == "linear")]
            parts = zip(*(path.split(".") for path in paths), strict=False)
            common = next((at for at, x in enumerate(parts) if len(set(x)) > 1), None)
            shared.append(".".join(own[-1].split(".")[:common]))
        counts = Counter(shared)
        return [x if x and counts[x] == 1 else y for x, y in zip(shared, own, strict=True)]

    def _head_before(self, name: str) -> OwnHead | None:
        """A `lapis_vit`'s layer ``head`` may be any module that the user has put there."""
        output = self.nodes[name]
        linear = self.nodes[output.inputs[0]] if output.role == "readout" else output
        if not (linear.role == "linear" or name == "head") or len(linear.shape) != 1:
            return None
        node = self.nodes[linear.inputs[0]]
        while len(node.inputs) == 1 and node.role != "mean":
            node = self.nodes[node.inputs[0]]
        return OwnHead(linear, output, node.role == "mean")


def mask_of(node: Node) -> tuple[str, ...]:
    """An attention's last input, if that tells which keys are padding; else nothing."""
    padding = getattr(operation(node), "padding", None)
    return (
        node.inputs[-1:] if node.role in ("attention", "affinities") and padding is not None else ()
    )


def token_inputs(node: Node) -> tuple[str, ...]:
    return node.inputs[:-1] if mask_of(node) else node.inputs


def is_join(node: Node) -> bool:
    return node.role == "sum" and len(node.inputs) > 1


def taken(node: Node, tokens: int) -> list[int] | None:
    """Which of its input's tokens a node takes, if that is what it does."""
    if node.role != "take" or (take := operation(node)).axis != 1:
        return None
    if isinstance(take, wiring.Slice):
        return list(range(tokens))[take.start : take.stop : take.step]
    return take.indices.tolist()


def _only_takes(node: Node, input_shape: tuple[int, ...]) -> bool:
    """Whether it takes some tokens, or drops the axis of one, or does nothing."""
    if node.role == "reshape":
        return node.shape == input_shape[-1:]
    return node.role == "idle" or (
        len(input_shape) == 2 and taken(node, input_shape[0]) is not None
    )
