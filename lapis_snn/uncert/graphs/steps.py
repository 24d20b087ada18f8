"""One view of a QNN's layers and of a frozen network's nodes, and what each does with tokens."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from lapis_snn import graph
from lapis_snn.graph.node import Node
from lapis_snn.graph.nodes.attention import Affinities, Mixing
from lapis_snn.graph.nodes.linear import Affine
from lapis_snn.graph.nodes.masked import Masked
from lapis_snn.graph.runner import FrozenNetwork
from lapis_snn.hosts.running import evaluating
from lapis_snn.nn import LapisAttention, LaplexLinear, Quantizer, wiring
from lapis_snn.nn.converted_attention import ConvertedAttention
from lapis_snn.nn.network import Layer, QuantizedNetwork
from lapis_snn.nn.norm import Norm
from lapis_snn.nn.pointwise import Pointwise

Listed = QuantizedNetwork | FrozenNetwork
N = TypeVar("N", bound=Node)

ATTENTION = (Mixing, ConvertedAttention, LapisAttention)
LINEAR = (graph.Linear, nn.Linear, LaplexLinear)
SYNAPSES = (Affine, nn.Conv1d, nn.Conv2d, Affinities, *LINEAR, *ATTENTION)
SUMS = (graph.Sum, wiring.Add)
RESHAPES = (graph.Reshape, wiring.Reshape)
PADS = (graph.Pad, graph.PadSpikes, wiring.Pad)
CONCATS = (graph.Concat, wiring.Concat)
IDLE = (nn.Dropout, nn.Identity)
#: What may lie between a pooled or picked token and the head's synapses.
ON_ONE_TOKEN = (graph.Fire, graph.Narrow, graph.Norm, graph.Skip, graph.Sum, Norm, Quantizer)
_PICKS = (graph.Take, wiring.Take, wiring.Slice)
_BY_VALUE = (
    *(graph.Fire, graph.Ladder, graph.Narrow, graph.Product, graph.Rectify, graph.Skip),
    *(Pointwise, Quantizer, nn.Hardtanh, nn.ReLU, wiring.Multiply, wiring.Offset, wiring.Scale),
    *SUMS,
    *IDLE,
)


class Layered(Node, saved=False):
    """A layer of a QNN, or any function, with a node's name, inputs and shape."""

    layer: Callable[..., Tensor]

    def on_codes(self, *inputs: Tensor) -> Tensor:
        return self.layer(*inputs)


def steps_of(network: Listed) -> dict[str, Node]:
    """In running order."""
    if isinstance(network, FrozenNetwork):
        return {node.name: node for node in network}
    with evaluating(network):
        shapes = {y.name: x.shape[1:] for y, x in network.trace(network.example(0))}
    return {
        name: Layered(name, inputs, "real", shapes[name], 0, 0, layer=layer)
        for name, layer, inputs in network.layers
    }


def as_layer(step: Node) -> Layer:
    plain = isinstance(step, Layered) and isinstance(step.layer, nn.Module)
    return Layer(step.name, operation(step) if plain else step, step.inputs)


def operation(step: Node) -> Any:
    """The layer or the node that does a step's work."""
    return step.layer if isinstance(step, Layered) else step


def does(step: Node, kinds: type | tuple[type, ...]) -> bool:
    return isinstance(operation(step), kinds)


def is_join(step: Node) -> bool:
    return does(step, SUMS) and len(step.inputs) > 1


def is_neurons(step: Node) -> bool:
    return step.fires or does(step, Quantizer)


def picked(step: Node, tokens: int) -> list[int] | None:
    """Which of its input's tokens a step takes, if that is what it does."""
    if not does(step, _PICKS) or (pick := operation(step)).axis != 1:
        return None
    if isinstance(pick, wiring.Slice):
        return list(range(tokens))[pick.start : pick.stop : pick.step]
    return pick.indices.tolist()


def is_mean_of_tokens(step: Node) -> bool:
    pool = operation(step)
    if isinstance(pool, graph.SumPool):
        return pool.axis == 1 and len(pool.members) == 1 and bool((pool.members == 1).all())
    return type(pool) is wiring.Mean and pool.axes in ((1,), (-2,))


def is_tokenwise(step: Node, inputs: Sequence[Node]) -> bool:
    """Whether it works on any number of tokens, and treats each alike, whatever its place."""
    tokens = {
        x.shape[-1] if does(x, Affinities) else x.shape[0] for x in (step, *inputs) if x.shape
    }
    if len(tokens) != 1 or any(len(x.shape) < 2 for x in (step, *inputs)):
        return False
    work = operation(step)
    if isinstance(work, ConvertedAttention):
        return len(step.shape) == 2 and work.bias_shape is None and work.padding is None
    if isinstance(work, (Affinities, *ATTENTION, nn.Linear, LaplexLinear, *RESHAPES)):
        return not isinstance(work, Masked)
    if isinstance(work, (*_PICKS, *CONCATS)):
        return operation(step).axis != 1
    if isinstance(work, graph.Permute | wiring.Permute):
        return work.axes[1] == 1
    if isinstance(work, graph.Readout):
        return len(work.unit) == 1
    if isinstance(work, graph.Norm | Norm):
        axes = work.axes if isinstance(work, graph.Norm) else len(work.shape)
        return axes < len(step.shape) and _has_no_places(step)
    return isinstance(work, (graph.Linear, *_BY_VALUE)) and _has_no_places(step)


def _has_no_places(step: Node) -> bool:
    """Whether its constants, which broadcast to a sample, are the same for every token."""
    work = operation(step)
    constants = dict(work.named_buffers()) | dict(work.named_parameters())
    if isinstance(work, graph.Linear):
        del constants["weight"]
    elif isinstance(work, graph.Sum):
        constants["gains"] = work.gains[0]
    return all(x.dim() < len(step.shape) or len(x) == 1 for x in constants.values())


def narrowed(step: N, tokens: int, inputs: Sequence[str], name: str | None = None) -> N:
    """A tokenwise step, for that many tokens."""
    shape = step.shape_for(tokens)
    twin = altered(step, name=name or step.name, inputs=tuple(inputs), shape=shape)
    if does(step, wiring.Reshape):
        return with_layer(twin, wiring.Reshape(shape))
    return twin


def with_layer(step: N, layer: Callable[..., Tensor]) -> N:
    """Another layer in the place of a QNN's."""
    own: Any = type(step)
    return own(step.name, step.inputs, step.kind, step.shape, 0, 0, layer=layer)


def altered(step: N, **attributes: Any) -> N:
    """A shallow copy shares the table of tensors, and so follows what happens to the network."""
    twin = copy.copy(step)
    vars(twin).update(attributes)
    return twin


def ancestors(steps: dict[str, Node], names: Sequence[str], after: str | None = None) -> list[str]:
    """These steps and all that they depend on, in order, back to the step ``after``."""
    needed = set(names)
    for name, step in reversed(steps.items()):
        if name == after:
            break
        if name in needed:
            needed.update(step.inputs)
    order = list(steps)
    return [x for x in order[order.index(after) + 1 if after else 0 :] if x in needed]


def depends_on_input(steps: dict[str, Node], name: str) -> Tensor:
    """For each token of a step. Class and register tokens do not, before the first attention."""
    step = steps[name]
    inputs, work = [steps[source] for source in step.inputs], operation(step)
    if isinstance(work, PADS) and work.axis == 1:
        return nn.functional.pad(depends_on_input(steps, step.inputs[0]), [work.before, work.after])
    if isinstance(work, CONCATS) and work.axis == 1:
        return torch.cat([depends_on_input(steps, source) for source in step.inputs])
    if inputs and (places := picked(step, inputs[0].shape[0])) is not None:
        return depends_on_input(steps, step.inputs[0])[places]
    by_token = isinstance(work, (*_BY_VALUE, *LINEAR, graph.Norm, Norm))
    if by_token and [x.shape[0] for x in inputs] == [step.shape[0]]:
        return depends_on_input(steps, step.inputs[0])
    return torch.ones(step.shape[0], dtype=torch.bool, device="cpu")
