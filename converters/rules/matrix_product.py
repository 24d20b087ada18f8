"""Attention without a softmax: in each product, one factor spikes and the other is its weights."""

from typing import Any

from torch import Tensor, nn
from torch.fx import Node

from lapis_snn import graph
from lapis_snn.converters.frontend.translate import (
    REARRANGING,
    Call,
    Traced,
    argument,
    expect,
    expect_broadcast,
    layer_axis,
    operation_name,
    sample_shape,
    translates,
)
from lapis_snn.converters.lowering.builder import Builder
from lapis_snn.converters.lowering.membranes import Membrane, Signal, as_membrane, in_one_unit
from lapis_snn.converters.lowering.terms import Codes, Held, Identity, compact, uniform
from lapis_snn.converters.rules.arithmetic import scaled
from lapis_snn.converters.rules.linear import expect_codes
from lapis_snn.converters.rules.rule import Form, Spikes, lowers, shape_after
from lapis_snn.converters.rules.staircase import find_staircase
from lapis_snn.nn import wiring

_PRODUCTS = ("matmul", "bmm", "einsum")
_PASSING = ("contiguous", "clone", "dropout", "float", "to", "type_as")
# With a sign and a rounding upwards, these fit the 16 bits of a synapse.
_WEIGHT_BITS = 14


class MatMul(nn.Module):
    """``spikes @ weights``, of two activations."""

    def forward(self, spikes: Tensor, weights: Tensor) -> Tensor:
        return spikes @ weights


@translates("matmul bmm")
def _matmul(node: Node, input: Any, *_: Any, **named: Any) -> Traced | None:
    return _product(node, (input, False), (argument(node, 1, "other", named.get("mat2")), False))


@translates("einsum")
def _einsum(node: Node, equation: str, *operands: Any) -> Traced | None:
    operands = tuple(operands[0]) if isinstance(operands[0], list | tuple) else operands
    terms = equation.replace(" ", "").replace("->", ",").split(",")
    if len(terms) != 3 or len({term[:-2] for term in terms}) > 1 or len(terms[2]) < 2:
        return None
    axes, row, column = [term[-2:] for term in terms[:2]], terms[2][-2], terms[2][-1]
    (first, left), (second, right) = sorted(
        zip(axes, operands, strict=True), key=lambda x: row not in x[0]
    )
    inner = first.replace(row, "")
    if len({row, column, inner}) < 3 or sorted(second) != sorted(inner + column):
        return None
    return _product(node, (left, first[0] == inner), (right, second[1] == inner))


def _product(node: Node, left: tuple[Any, bool], right: tuple[Any, bool]) -> Traced | None:
    """Each factor comes with whether it is to be transposed."""
    if not all(isinstance(x, Node) for x, _ in (left, right)):
        return None
    for x, _ in left, right:
        expect_broadcast(node, x)
        expect(len(sample_shape(x)) >= 2, "its factors must be matrices in each sample")
        for dim in (-2, -1):
            layer_axis(x, dim)
    axes = len(sample_shape(node))

    def turned(x: Traced, turn: bool = True) -> Traced:
        return Call(wiring.Permute([*range(axes - 1), axes, axes - 1]), [x], "mT") if turn else x

    (first, a), (second, b) = _unscaled(left[0]), _unscaled(right[0])
    if _ease_of_spiking(first) >= _ease_of_spiking(second):
        product: Traced = Call(MatMul(), [turned(first, left[1]), turned(second, right[1])])
    else:
        product = turned(Call(MatMul(), [turned(second, not right[1]), turned(first, not left[1])]))
    return scaled(node, product, a * b)


def _unscaled(x: Node) -> tuple[Node, float]:
    """A factor without the number that multiplies it, which can as well follow the product."""
    name = operation_name(x)
    other: Any = x.args[-1] if x.args else None
    is_scaled = name in ("mul", "truediv") and isinstance(other, int | float)
    if not is_scaled or find_staircase(x):
        return x, 1.0
    inner, factor = _unscaled(x.all_input_nodes[0])
    return inner, factor * other if name == "mul" else factor / other


def _ease_of_spiking(x: Node) -> int:
    """A factor that is spikes already needs no rounding, and a product's sums would lose most."""
    while operation_name(x) in (*REARRANGING, *_PASSING) and not find_staircase(x):
        x = x.all_input_nodes[0]
    if find_staircase(x) or operation_name(x) in ("relu", "relu6"):
        return 2
    return int(operation_name(x) not in _PRODUCTS)


# The axis of the batch has one place, so the spikes need one scale.
@lowers(
    {MatMul: ""},
    needs=lambda layer: [Spikes(0)],
    gives=lambda layer, shape, *inputs: Form.of("membrane", shape, -1),
)
def _lower(builder: Builder, name: str, layer: MatMul, first: Signal, second: Signal) -> Membrane:
    spikes, shape = expect_codes(first), shape_after(layer, first, second)
    if spikes.node.kind == "counts" or spikes.step.numel() + spikes.zero_point.numel() > 2:
        raise ValueError("its spikes need one scale, and no pooling; put a Quantizer before it")
    weights, zero_point = _as_weights(builder, name, second), int(spikes.zero_point)
    largest = max(abs(zero_point), abs(spikes.node.coding.top - zero_point))
    bound = compact(weights.bound.amax(-2, keepdim=True)) * spikes.shape[-1] * largest
    node = builder.add(
        graph.MatrixProduct,
        name,
        [weights.node, spikes.node],
        "membrane",
        shape,
        bound.max().item(),
        **spikes.node.coding._asdict(),
        zero_point=zero_point,
    )
    return Membrane.of(name, shape, Held(node, weights.weight * spikes.step, bound))


def _as_weights(builder: Builder, name: str, x: Signal) -> Held:
    """Membranes that have one unit in each column. Codes count themselves up, one a step."""
    name = f"{name}.weights"
    if isinstance(x, Codes):
        held = Identity(name, x, x.step).emit(builder, x.step, uniform(0, x.shape))
    else:
        held = as_membrane(name, x).settle(builder)
    held = in_one_unit(builder, name, held, (len(x.shape) - 2,), 2 * _WEIGHT_BITS)
    return held.narrowed(builder, held.reach.amax(-2, keepdim=True), _WEIGHT_BITS)
