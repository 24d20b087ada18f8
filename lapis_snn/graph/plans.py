"""Keeping each node's plan between batches, for as long as the node stays as it is."""

import operator
import weakref
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lapis_snn.graph.fusion import PLANNERS
from lapis_snn.graph.node import Node
from lapis_snn.graph.nodes.linear import Affine
from lapis_snn.ops.charges import Charge, Later, Read, Stored

#: These are read anew for each batch, as synapses' weights are, so their values need no watching.
_READ_ANEW = {"upper", "lower", "mantissas", "octaves", "offsets", "hidden"}
_MOST_PLANS = 8


class Held(NamedTuple):
    """Membranes that wait for their reader, with the data that their charge reads."""

    charge: Charge
    data: Any


class _Plans:
    """A node's plans, and what they were made from."""

    def __init__(self, node: Node) -> None:
        self.by_inputs: dict[Any, Read | None] = {}
        self._attributes, tensors = list(vars(node).values()), _tensors(node)
        # Each view also keeps its memory from going to another tensor.
        self._views = [x.numpy() for x in tensors.values()]
        self._places = [x.data_ptr() for x in tensors.values()]
        self._watched = [
            x.numpy()
            for name, x in tensors.items()
            if name not in _READ_ANEW and not (name == "weight" and isinstance(node, Affine))
        ]
        self._values = [x.tobytes() for x in self._watched]

    def fit(self, node: Node) -> bool:
        """It compares values, because a write through ``.data`` or numpy leaves no other trace."""
        return (
            all(map(operator.is_, vars(node).values(), self._attributes))
            and [x.data_ptr() for x in node._buffers.values() if x is not None] == self._places
            and [x.tobytes() for x in self._watched] == self._values
        )


_plans: "weakref.WeakKeyDictionary[Node, _Plans]" = weakref.WeakKeyDictionary()


def by_kernels(node: Node, spiking: bool, readers: int, inputs: list[Any]) -> Tensor | Held | None:
    """The node's output, if there are kernels for it. It is held back only for its ``readers``."""
    if type(node) not in PLANNERS:
        return None
    plans = _plans.get(node)
    if plans is None or not plans.fit(node):
        plans = _plans[node] = _Plans(node)
    forms = [x.charge if type(x) is Held else (x.shape, x.dtype) for x in inputs]
    key = spiking, readers, torch.get_num_threads(), *forms
    try:
        read = plans.by_inputs[key]
    except KeyError:
        if len(plans.by_inputs) >= _MOST_PLANS:
            plans.by_inputs.clear()
        read = plans.by_inputs[key] = _plan(node, spiking, readers, inputs)
    return read(inputs) if read else None


def as_tensor(x: Any) -> Any:
    return x.charge.tensor().read(x.data) if type(x) is Held else x


def _plan(node: Node, spiking: bool, readers: int, inputs: list[Any]) -> Read | None:
    # A plan that held its node would keep both alive.
    x = PLANNERS[type(node)](weakref.proxy(node), spiking, *map(_input, inputs, range(len(inputs))))
    if not isinstance(x, Charge):
        return x and x.read
    if not readers:
        return x.tensor().read
    if readers == 1 and not isinstance(x.sums, Stored):
        return lambda data: Held(x, data)
    stored = x.stored()
    ready = replace(stored, sums=stored.sums._replace(read=lambda matrix: matrix))
    return lambda data: Held(ready, stored.sums.read(data))


def _input(x: Any, at: int) -> Later | Charge:
    """What stands for a node's input in a plan whose data is the list of its inputs."""
    if type(x) is not Held:
        return Later.of(x, operator.itemgetter(at))
    charge, read = x.charge, x.charge.sums.read
    return replace(charge, sums=charge.sums._replace(read=lambda data: read(data[at].data)))


def _tensors(node: Node) -> dict[str, Tensor]:
    return {name: x for name, x in node._buffers.items() if x is not None}
