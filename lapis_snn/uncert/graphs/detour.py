"""The list of steps that runs in the place of a network's own, as it grows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from lapis_snn.graph.node import Node
from lapis_snn.nn.network import unused
from lapis_snn.uncert.graphs.blocks import Fixed
from lapis_snn.uncert.graphs.nodes import Gather, Merge
from lapis_snn.uncert.graphs.steps import narrowed


@dataclass(frozen=True, eq=False)
class Fewer:
    """``count`` tokens that stand for ``whole``, and the steps that say how.

    Attributes:
        places: Where each first lay.
        sizes: If they are merged, how many each holds.
        owners: If they are merged, which of them holds each of the first tokens.
    """

    count: int
    whole: int
    fixed: Fixed
    places: str
    sizes: str | None = None
    owners: str | None = None


class Detour:
    """Steps by their names. Those that are not the network's own are named ``BLOCK.uncert.*``."""

    def __init__(self) -> None:
        self.steps: dict[str, Node] = {}
        self.block = ""

    def put(self, step: Node) -> str:
        self.steps[step.name] = step
        return step.name

    def name(self, role: str) -> str:
        return unused(f"{self.block}.uncert.{role.removeprefix(f'{self.block}.')}", self.steps)

    def add(
        self, node_type: type[Node], role: str, inputs: Sequence[str | None], **fields: Any
    ) -> str:
        """A new step. It is like its first input, in all that is not given."""
        sources = [name for name in inputs if name]
        first = self.steps[sources[0]]
        alike = {key: getattr(first, key) for key in ("kind", "shape", "window", "bound")}
        return self.put(node_type(self.name(role), sources, **(alike | fields)))

    def numbers(
        self,
        node_type: type[Node],
        role: str,
        inputs: Sequence[str | None],
        count: int,
        **fields: Any,
    ) -> str:
        """A new step that gives a whole number for each of ``count`` tokens."""
        return self.add(node_type, role, inputs, kind="integers", shape=[count], **fields)

    def copy(self, step: Node, role: str, inputs: Sequence[str], tokens: int) -> str:
        """One of the network's tokenwise steps once more, on other inputs."""
        return self.put(narrowed(step, tokens, inputs, self.name(role)))

    def gather(self, role: str, source: str, places: str) -> str:
        shape = (*self.steps[places].shape, *self.steps[source].shape[1:])
        return self.add(Gather, role, [source, places], shape=shape)

    def merge(self, source: str, groups: str, sizes: str | None, count: int) -> str:
        shape = (count, *self.steps[source].shape[1:])
        return self.add(Merge, "merged", [source, groups, sizes], shape=shape)
