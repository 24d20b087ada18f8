"""The list of nodes, as it grows."""

import math
from collections.abc import Sequence
from typing import Any, TypeVar

from lapis_snn.graph.node import Kind, Node
from lapis_snn.graph.synapses import FLOAT64_IS_EXACT_BELOW
from lapis_snn.nn.network import unused

N = TypeVar("N", bound=Node)


class Builder:
    """The nodes made so far."""

    def __init__(self, window: int) -> None:
        self.window = window
        self.nodes: dict[str, Node] = {}

    @property
    def precision(self) -> int:
        """An integer this large, rounded, still places the largest code within 1/128 of a step."""
        return 64 * (self.window + 1)

    def add(
        self,
        node_type: type[N],
        name: str,
        inputs: Sequence[Node],
        kind: Kind,
        shape: Sequence[int],
        bound: float | None = None,
        **fields: Any,
    ) -> N:
        bound = self.window if bound is None else bound
        self.check_exact(bound)
        names = [source.name for source in inputs]
        name = unused(name, self.nodes)
        node = node_type(name, names, kind, shape, self.window, math.ceil(bound), **fields)
        self.nodes[name] = node
        return node

    @staticmethod
    def check_exact(bound: float) -> None:
        if not bound < FLOAT64_IS_EXACT_BELOW:
            raise ValueError(
                f"its sums could reach {bound:.3g}, and are exact only below 2^53; use a shorter "
                "window, or look for a weight, bias or step far out of scale with the rest"
            )
