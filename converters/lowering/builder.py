"""The list of nodes, as it grows."""

import math
from collections.abc import Sequence
from typing import Any, TypeVar

from lapis_snn.functional.coding import Coding
from lapis_snn.graph.node import Kind, Node
from lapis_snn.graph.nodes.linear import FLOAT64_IS_EXACT_BELOW
from lapis_snn.nn.network import unused

N = TypeVar("N", bound=Node)


def precision(top: int) -> int:
    """An integer this large, rounded, still places the code ``top`` within 1/128 of a scale."""
    return 64 * (top + 1)


class Builder:
    """The nodes made so far.

    Args:
        exact: Whether sums must keep every bit that could decide a code, whatever their width.
    """

    def __init__(self, exact: bool = False) -> None:
        self.exact = exact
        self.nodes: dict[str, Node] = {}

    @property
    def precision(self) -> int:
        """`precision` of the largest code so far."""
        return precision(max(node.coding.top for node in self.nodes.values()))

    def add(
        self,
        node_type: type[N],
        name: str,
        inputs: Sequence[Node],
        kind: Kind,
        shape: Sequence[int],
        bound: float | None = None,
        *,
        window: int | None = None,
        signed: bool = False,
        **fields: Any,
    ) -> N:
        """Append a node. By default it has its first input's coding, and the top code as bound."""
        coding = Coding(window, signed) if window else inputs[0].coding
        bound = coding.top if bound is None else bound
        self.check_exact(bound)
        names = [source.name for source in inputs]
        name = unused(name, self.nodes)
        node = node_type(
            name,
            names,
            kind,
            shape,
            coding.window,
            math.ceil(bound),
            signed=coding.signed,
            **fields,
        )
        self.nodes[name] = node
        return node

    @staticmethod
    def check_exact(bound: float) -> None:
        if not bound < FLOAT64_IS_EXACT_BELOW:
            raise ValueError(
                f"its sums could reach {bound:.3g}, and are exact only below 2^53; use a shorter "
                "window, or look for a weight, bias or scale far out of scale with the rest"
            )
