"""The table from torch's functions and tensor methods to layers, and what its entries share.

torch's own modules are traced down to functions, so that their subclasses, hooks, pruning masks
and parametrisations need no rule. A translation gets the traced node, and then the call's
arguments. It returns a `Call`, a node that is the result as it is, or None to leave the
operation to the next translation of that name.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.fx import Node

from lapis_snn.converters.frontend.layout import Layout

M = TypeVar("M", bound=nn.Module)
F = TypeVar("F", bound=Callable[..., Any])

MIXES_SAMPLES = "it mixes the samples of a batch"
BATCH_FIRST = "the batch must stay the first axis"
WHOLE_NUMBERS = (
    "only embeddings, attention's masks and a masked mean can read whole numbers; "
    "pass other inputs as floats"
)
LEARNED = "is learned or constant, as DETR's queries are, but must follow from the model's input"

# torch's own keyword for each of numpy's, which it accepts as well.
_KEYWORDS = {"axis": "dim", "keepdims": "keepdim", "train": "training"}


class Unconvertible(Exception):
    """Says why an operation has no counterpart in a spiking network."""


class Call(NamedTuple):
    """A layer, what it reads, and a word to name it by in place of the operation's."""

    module: nn.Module
    inputs: Sequence["Call | Node"]
    role: str = ""


Traced = Call | Node

TRANSLATIONS: dict[str, list[Callable[..., Traced | None]]] = {}
REARRANGING: set[str] = set()


def translates(names: str, *, first: bool = False, rearranges: bool = False) -> Callable[[F], F]:
    """Register a translation of the operations ``names``.

    Args:
        first: Ask it before the others, as suits one that matches several operations together.
        rearranges: These operations can put the batch on another axis.
    """

    def register(translation: F) -> F:
        for name in names.split():
            known = TRANSLATIONS.setdefault(name, [])
            known.insert(0 if first else len(known), translation)
        REARRANGING.update(names.split() if rearranges else ())
        return translation

    return register


def translate(node: Node) -> Traced:
    """The layers that a recorded function or method stands for."""
    name = operation_name(node)
    for translation in TRANSLATIONS[name]:
        try:
            call = inspect.signature(translation).bind(node, *node.args, **keywords_of(node))
        except TypeError as error:
            raise Unconvertible(f"this form of {name} is not supported ({error})") from error
        for keyword, value in call.arguments.items():
            expect(
                not isinstance(value, Tensor)
                or call.signature.parameters[keyword].annotation is not Node,
                f"its {keyword} {LEARNED}",
            )
        if (found := translation(*call.args, **call.kwargs)) is not None:
            return found
    raise Unconvertible(f"this use of {name} has no spiking form")


def operation_name(node: Any) -> str:
    """One name for a function, its method, and their in-place and operator forms."""
    if not isinstance(node, Node) or node.op not in ("call_function", "call_method"):
        return ""
    if node.target is getattr:
        return f".{node.args[-1]}"
    name = str(getattr(node.target, "__name__", node.target)).strip("_")
    return name[1:] if name in ("iadd", "isub", "imul", "itruediv") else name


def keywords_of(node: Node) -> dict[str, Any]:
    return {_KEYWORDS.get(key, key): value for key, value in node.kwargs.items()}


def argument(node: Node, position: int, keyword: str, default: Any = None) -> Any:
    """An argument of a recorded call, however it was passed."""
    return (
        node.args[position]
        if position < len(node.args)
        else keywords_of(node).get(keyword, default)
    )


def expect(condition: Any, otherwise: str) -> None:
    if not condition:
        raise Unconvertible(otherwise)


def constant(tensor: Any) -> Tensor:
    expect(isinstance(tensor, Tensor), "its weights depend on the data")
    return tensor


def holding(layer: M, **tensors: Tensor | None) -> M:
    """``layer``, with copies of the model's tensors."""
    for name, tensor in tensors.items():
        if tensor is not None:
            copy = constant(tensor).detach().clone(memory_format=torch.contiguous_format)
            learned = isinstance(getattr(layer, name), nn.Parameter)
            setattr(layer, name, nn.Parameter(copy) if learned else copy)
    return layer


def rank(node: Node) -> int:
    """The number of axes, as the model sees them."""
    expect(isinstance(node, Node), "its weights depend on the data")
    return len(node.meta["shape"])


def layout_of(node: Node) -> Layout:
    expect(node.meta["layout"], MIXES_SAMPLES)
    return node.meta["layout"]


def sample_shape(node: Node) -> tuple[int, ...]:
    """The shape of one sample, as layers see it."""
    rank(node)
    shape, (samples, axis, _) = list(node.meta["shape"]), layout_of(node)
    shape[axis : axis + 1] = [] if shape[axis] == samples else [shape[axis] // samples]
    return tuple(shape)


def layer_axis(node: Node, dim: int) -> int:
    """The axis that layers see for the model's ``dim``, which must not hold the batch."""
    dim, batch_axis = dim % rank(node), layout_of(node).axis
    expect(dim != batch_axis, MIXES_SAMPLES)
    return dim + (dim < batch_axis or len(sample_shape(node)) == rank(node))


def is_batch_first(node: Node) -> bool:
    return layout_of(node).axis == 0 and len(sample_shape(node)) < rank(node)


def expect_broadcast(node: Node, x: Node) -> None:
    """Refuse an operand whose samples do not meet their own in ``node``."""
    alike = rank(x) == rank(node) and len(sample_shape(x)) == len(sample_shape(node))
    expect(alike and layout_of(x) == layout_of(node), MIXES_SAMPLES)


def per_sample(node: Node, values: Any) -> Tensor:
    """A constant that meets ``node``, as it applies to one sample."""
    values, layout = torch.as_tensor(values, dtype=torch.float32), layout_of(node)
    if values.dim() < rank(node) - layout.axis:
        return values
    values = values[(None,) * (rank(node) - values.dim())]
    if values.shape[layout.axis] == 1:
        return values if len(sample_shape(node)) == rank(node) else values.squeeze(layout.axis)
    values = layout.batch_first(values)
    expect((values == values[:1]).all(), "it treats the samples of a batch differently")
    return values[0]
