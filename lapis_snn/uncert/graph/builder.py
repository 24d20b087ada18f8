"""The list of nodes that the token pass makes, as it grows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from lapis_snn.graph import Gather, Node
from lapis_snn.nn.network import unused
from lapis_snn.uncert.graph.blocks import mask_of


@dataclass(frozen=True, eq=False)
class ReducedTokens:
    """``count`` tokens that stand for ``whole``, and the nodes that say how.

    Attributes:
        fixed: How many at each end always stay.
        places: Where each first lay.
        sizes: If they are merged, how many each holds.
        owners: If they are merged, which of them holds each of the first tokens.
    """

    count: int
    whole: int
    fixed: list[int]
    places: str
    sizes: str | None = None
    owners: str | None = None


class Builder:
    """Nodes by name. A new one is named ``BLOCK.uncert.LABEL``, and is made only once."""

    def __init__(self) -> None:
        self.nodes: dict[str, Node] = {}
        self.block = ""
        self._made: dict[tuple[str, tuple[str, ...]], str] = {}

    def put(self, node: Node) -> str:
        self.nodes[node.name] = node
        return node.name

    def copy(self, node: Node, label: str, inputs: Sequence[str], **changes: Any) -> str:
        """A node once more, on other inputs."""
        if (key := (label, tuple(inputs))) not in self._made:
            name = unused(f"{self.block}.uncert.{label.removeprefix(f'{self.block}.')}", self.nodes)
            self._made[key] = self.put(node.changed(name=name, inputs=tuple(inputs), **changes))
        return self._made[key]

    def add(self, kind_of_node: type[Node], label: str, *inputs: str | None, **fields: Any) -> str:
        """A new node, which is like its first input in all that is not given. None is no input."""
        sources = [name for name in inputs if name]
        first = self.nodes[sources[0]]
        alike = {key: getattr(first, key) for key in ("kind", "shape", "window", "bound", "signed")}
        return self.copy(kind_of_node(label, sources, **alike | fields), label, sources)

    def gather(self, label: str, source: str, places: str | None) -> str:
        """The tokens of ``source`` at ``places``; without any, all of them."""
        if places is None:
            return source
        shape = (*self.nodes[places].shape, *self.nodes[source].shape[1:])
        return self.add(Gather, label, source, places, shape=shape)

    def mask_for(self, node: Node, fewer: ReducedTokens | None) -> list[str]:
        """The input that tells ``node`` which of these tokens are padding, if it has one."""
        return [
            self.gather("mask", name, fewer.places if fewer else None) for name in mask_of(node)
        ]
