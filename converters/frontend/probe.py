"""Learn what several traced operations amount to, by running them on values of our choice."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_aggregate
from torch.utils._pytree import tree_leaves

from lapis_snn.converters.frontend.translate import expect


def evaluate(node: Any, given: Mapping[Node, Tensor]) -> Any:
    """What ``node`` gives, if those before it give ``given``. A constant gives itself."""
    known = dict(given)

    def value(x: Any) -> Any:
        if isinstance(x, Node):
            if x not in known:
                call: Any = map_aggregate((x.args, x.kwargs), value)
                known[x] = tree_leaves(x.meta["run"](*call[0], **call[1]))[x.meta["part"]]
            x = known[x]
        # Some operations work in place.
        return x.clone() if isinstance(x, Tensor) else x

    return value(node)


def whole_input_behind(nodes: Iterable[Node]) -> Node:
    """The one input of whole numbers from which ``nodes`` are computed."""
    found = _ancestors(nodes)
    inputs = [x for x in found if x.op == "placeholder"]
    expect(
        len(inputs) == 1 and not any(x.meta["activation"] for x in found),
        "its mask or its indices must follow from one input, passed as integers or booleans",
    )
    return inputs[0]


def numbers_behind(nodes: Iterable[Node]) -> list[int]:
    """0, 1, and each whole number that is used to compute ``nodes``: one may stand for padding."""
    used = {x for node in _ancestors(nodes) for x in node.args if type(x) is int and x >= 0}
    return sorted({0, 1, *used})


def back_from(node: Node) -> Iterator[Node]:
    """``node``, and all that ran before it, the latest first."""
    while node.op != "root":
        yield node
        node = node.prev


def _ancestors(nodes: Iterable[Node]) -> set[Node]:
    found, waiting = set(), list(nodes)
    while waiting:
        if (node := waiting.pop()) not in found:
            found.add(node)
            waiting += node.all_input_nodes
    return found
