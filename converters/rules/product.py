"""The product of two activations, as in squeeze-and-excitation and gated linear units."""

from typing import Any

from torch import Tensor
from torch.fx import Node

from lapis_snn import graph
from lapis_snn.converters.frontend.translate import (
    Call,
    Traced,
    expect_broadcast,
    layer_axis,
    operation_name,
    rank,
    sample_shape,
    translates,
)
from lapis_snn.converters.lowering.builder import Builder
from lapis_snn.converters.lowering.membranes import Membrane, Signal
from lapis_snn.converters.lowering.terms import Codes, Held, Identity, compact, uniform
from lapis_snn.converters.rules.arithmetic import scaled, weighted_sum
from lapis_snn.converters.rules.linear import expect_codes
from lapis_snn.converters.rules.rule import Spikes, joined, lowers, shape_after
from lapis_snn.nn import wiring
from lapis_snn.nn.pointwise import Pointwise


@translates("mul multiply")
def _product(node: Node, input: Node, other: Node) -> Call:
    if input is other:
        return Call(Pointwise("square"), [input])
    for x in (input, other):
        expect_broadcast(node, x)
    # The product broadcasts by itself, at any size.
    smaller = _before_expanding(other)
    if sample_shape(input) != sample_shape(node):
        smaller = other
    return Call(wiring.Multiply(), [input, smaller])


def _before_expanding(x: Any) -> Node:
    expands = operation_name(x) in ("expand", "expand_as") and rank(x.args[0]) == rank(x)
    return x.args[0] if expands else x


@translates("addcmul")
def _add_product(node: Node, input: Any, tensor1: Any, tensor2: Any, value: float = 1) -> Traced:
    if isinstance(tensor1, Node) and isinstance(tensor2, Node):
        return weighted_sum(node, _product(node, tensor1, tensor2), value, input, 1)
    x, factor = (tensor1, tensor2) if isinstance(tensor1, Node) else (tensor2, tensor1)
    term = scaled(node, x, factor * value) if isinstance(x, Node) else x * factor * value
    return weighted_sum(node, term, 1, input, 1)


@translates("glu")
def _gated(node: Node, input: Node, dim: int = -1) -> Call:
    axis, half = layer_axis(input, dim), node.meta["shape"][dim]
    first, second = (Call(wiring.Slice(axis, at, at + half), [input]) for at in (0, half))
    return Call(wiring.Multiply(), [first, Call(Pointwise("sigmoid"), [second])])


@lowers({wiring.Multiply: ""}, needs=lambda layer: [Spikes(None), Spikes(None)], gives=joined)
def _multiply(builder: Builder, name: str, layer: wiring.Multiply, *parts: Signal) -> Membrane:
    stages: dict[str, int] = {}
    for node in builder.nodes.values():
        stages[node.name] = node.schedule(stages)
    first, second = sorted(map(expect_codes, parts), key=lambda x: stages[x.node.name])
    if "counts" in (first.node.kind, second.node.kind):
        raise ValueError("it multiplies a mean; put a Quantizer before it")
    if stages[first.node.name] == stages[second.node.name]:
        second = _a_window_later(builder, f"{name}.delayed", second)
    shape = shape_after(layer, *parts)
    if _largest(first).max() >= 2**15:
        raise ValueError("a factor is nearly constant, and far from 0; calibrate on more samples")
    bound = compact(_largest(first) * _largest(second))
    node = builder.add(
        graph.Product,
        name,
        [first.node, second.node],
        "membrane",
        shape,
        bound.max().item(),
        **second.node.coding._asdict(),
        weight_zero_point=first.zero_point.long(),
        weight_window=first.node.window,
        weight_signed=first.node.signed,
        zero_point=second.zero_point.long(),
    )
    return Membrane.of(name, shape, Held(node, first.step * second.step, bound))


def _largest(x: Codes) -> Tensor:
    return x.zero_point.abs().maximum((x.node.coding.top - x.zero_point).abs())


def _a_window_later(builder: Builder, name: str, x: Codes) -> Codes:
    """Neurons that repeat each spike in the next window."""
    zero, one = uniform(0, x.shape), uniform(1, x.shape)
    held = Identity(f"{name}.skip", Codes(x.node, one, zero), one).emit(builder, one, zero)
    fields: dict[str, Any] = {"threshold": one.long(), "zero_point": 0}
    node = builder.add(graph.Fire, name, [held.node], "spikes", x.shape, **fields)
    return Codes(node, x.step, x.zero_point)
