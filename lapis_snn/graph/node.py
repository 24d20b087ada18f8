"""What every node of a frozen network has in common, and the list of their types."""

import copy
import inspect
import math
from collections.abc import Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any, ClassVar, Literal, TypeVar

from torch import Tensor, nn

from lapis_snn.functional.coding import Coding

if TYPE_CHECKING:
    from lapis_snn.graph.cost import Activity, Cost

Kind = Literal["spikes", "counts", "membrane", "integers", "real"]
SomeNode = TypeVar("SomeNode", bound="Node")

# Saved files name these classes and their fields, so neither may be renamed.
NODE_TYPES: list[type["Node"]] = []


class Node(nn.Module):
    """One named operation on integers.

    A subclass declares its fields as annotations, and so enters `NODE_TYPES`, unless it is
    defined with ``saved=False``. A field that is added later needs a default, for older files.

    What a node gives depends on its ``kind``, and on the network that runs it:

    ========  ==========================  ===================================================
    kind      integer network             spiking network
    ========  ==========================  ===================================================
    spikes    codes, uint8                their times, uint8; see `Coding`
    counts    pooled sums of codes        spikes pooled in each step, ``[B * window, ...]``
    membrane  int64                       the same, after a window
    integers  affinities and indices      the same
    real      logits                      the same
    ========  ==========================  ===================================================

    Attributes:
        inputs: The names of the nodes that it reads.
        shape: Of one sample's output.
        window: Of the spikes that it gives, or else of those that it reads.
        signed: Whether those spikes have an ON and an OFF line.
        bound: No output is larger than this in size, whatever the network's input.
        grid: For neurons, ``[scale, zero_point]`` as nested lists: a code z stands for
            ``(z - zero_point) * scale`` in the QNN. Only `compare` reads it.
        fires: Whether it is a layer of neurons, and does not just pass others' spikes on.
        delays_spikes: Whether it takes its spikes in a later window than that of their neurons.
        role: Its part in a transformer, if any; see `lapis_snn.nn.tokenwise`.
    """

    fires = delays_spikes = False
    role = ""
    _own_defaults: ClassVar[dict[str, Any]] = {}

    def __init_subclass__(cls, saved: bool = True) -> None:
        # As a class attribute, a default would hide a buffer of its name.
        cls._own_defaults = {
            x: vars(cls)[x] for x in inspect.get_annotations(cls) if x in vars(cls)
        }
        for field in cls._own_defaults:
            delattr(cls, field)
        if saved:
            if any(cls.__name__ == known.__name__ for known in NODE_TYPES):
                raise ValueError(f"there is a node type {cls.__name__} already; rename this one")
            NODE_TYPES.append(cls)

    def __init__(
        self,
        name: str,
        inputs: Sequence[str],
        kind: Kind,
        shape: Sequence[int],
        window: int,
        bound: int,
        grid: list[Any] | None = None,
        signed: bool = False,
        **fields: Any,
    ) -> None:
        super().__init__()
        self.name, self.inputs, self.kind = name, tuple(inputs), kind
        self.shape, self.window, self.bound, self.grid = tuple(shape), window, bound, grid
        self.signed = signed
        for base in type(self).__mro__:
            fields = vars(base).get("_own_defaults", {}) | fields
        if fields.keys() != set(self._fields()):
            raise ValueError(f"{name} needs the fields {self._fields()}, got {list(fields)}")
        for field, value in fields.items():
            if isinstance(value, Tensor):
                self.register_buffer(field, value)
            else:
                setattr(self, field, value)

    @property
    def neurons(self) -> int:
        """How many values it gives for one sample."""
        return math.prod(self.shape)

    @property
    def coding(self) -> Coding:
        """Its ``window`` and ``signed``."""
        return Coding(self.window, self.signed)

    def on_codes(self, *inputs: Any) -> Tensor:
        """The node in the integer network."""
        raise NotImplementedError

    def forward(self, *inputs: Any) -> Tensor:
        return self.on_codes(*inputs)

    def on_spikes(self, neurons: ModuleType, *inputs: Any) -> Tensor:
        """The node in the spiking network; ``neurons`` is a module of `lapis_snn.ops.spiking`."""
        raise NotImplementedError

    def cost(self, *inputs: "Activity") -> "Cost":
        """What the node spends on one sample, given what its inputs do."""
        raise ValueError(f"the cost of {self.name} ({type(self).__name__}) is not known")

    def schedule(self, stages: dict[str, int]) -> int:
        """The stage by whose end the output is complete. Neurons fire one after their inputs.

        A node may put off the stage of an input that must wait for another.
        """
        return max((stages[name] for name in self.inputs), default=-1) + self.fires

    def is_tokenwise(self, shape: Sequence[int]) -> bool:
        """Whether it takes any number of tokens, and treats each alike wherever it lies."""
        return False

    def shape_for(self, tokens: int) -> tuple[int, ...]:
        """The shape, if its block is given only this many tokens."""
        return (tokens, *self.shape[1:])

    def changed(self: SomeNode, **attributes: Any) -> SomeNode:
        """A copy with other attributes, which shares this node's tensors."""
        twin = copy.copy(self)
        vars(twin).update(attributes)
        return twin

    def settings(self) -> dict[str, Any]:
        """The constructor's arguments, but for the tensors."""
        names = ["name", "inputs", "kind", "shape", "window", "bound", *self._fields()]
        names += ["grid"] * (self.grid is not None) + ["signed"] * self.signed
        return {name: getattr(self, name) for name in names if name not in self._buffers}

    @classmethod
    def _fields(cls) -> list[str]:
        subclasses = cls.__mro__[: cls.__mro__.index(Node)]
        return [field for own in subclasses for field in inspect.get_annotations(own)]

    def extra_repr(self) -> str:
        return f"{self.name}: {', '.join(self.inputs)} -> {self.kind} {list(self.shape)}"


class Wire(Node, saved=False):
    """A node that treats codes and spikes alike, because it only moves or adds what it gets."""

    def on_spikes(self, neurons: ModuleType, *inputs: Any) -> Tensor:
        return self.on_codes(*inputs)
