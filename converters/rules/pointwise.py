"""GELU and its kin become neurons with ladders of thresholds."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Node

from lapis_snn import graph
from lapis_snn.converters.frontend.probe import back_from, evaluate
from lapis_snn.converters.frontend.translate import (
    Call,
    Traced,
    constant,
    expect,
    operation_name,
    rank,
    translates,
)
from lapis_snn.converters.lowering.builder import Builder, precision
from lapis_snn.converters.lowering.membranes import Pending, Signal, as_membrane
from lapis_snn.converters.lowering.terms import Codes
from lapis_snn.converters.rules.arithmetic import scaled
from lapis_snn.converters.rules.fire import codes_of, firing_of, grid_of, levels_of
from lapis_snn.converters.rules.rule import lowers, pending
from lapis_snn.nn import Quantizer, wiring
from lapis_snn.nn.pointwise import Pointwise

_OFTEN_WRITTEN_OUT = ("gelu", "gelu_tanh", "hardsigmoid", "hardswish", "mish")
_ELEMENTWISE = {
    *("add", "radd", "sub", "rsub", "mul", "rmul", "div", "truediv", "pow"),
    *("erf", "tanh", "softplus", "relu6", "hardtanh", "hardsigmoid", "clamp"),
}
# How many operations before its last a written-out function may begin.
_FARTHEST = 24
# From here on, a softplus jumps by less than a fifth of a percent.
_SMOOTH_THRESHOLD = 5


@translates("abs hardsigmoid hardswish mish selu sigmoid silu softsign square tanh")
def _plain(node: Node, input: Node, inplace: bool = False) -> Call:
    return Call(Pointwise(operation_name(node)), [input])


@translates("gelu")
def _gelu(node: Node, input: Node, approximate: str = "none") -> Call:
    return Call(Pointwise("gelu" if approximate == "none" else "gelu_tanh"), [input])


@translates("elu celu")
def _exponential(node: Node, input: Node, alpha: float = 1.0, inplace: bool = False) -> Call:
    return Call(Pointwise(operation_name(node), [alpha]), [input])


@translates("leaky_relu")
def _leaky(node: Node, input: Node, negative_slope: float = 0.01, inplace: bool = False) -> Call:
    return Call(Pointwise("leaky_relu", [negative_slope]), [input])


@translates("softplus")
def _softplus(node: Node, input: Node, beta: float = 1.0, threshold: float = 20.0) -> Call:
    expect(beta > 0, "its beta must be positive")
    expect(
        threshold >= _SMOOTH_THRESHOLD,
        f"softplus jumps down at its threshold of {threshold}, which no neuron can follow; "
        f"it must be at least {_SMOOTH_THRESHOLD}",
    )
    return Call(Pointwise("softplus", [beta, threshold]), [input])


@translates("pow")
def _power(node: Node, input: Any, exponent: Any) -> Call | None:
    is_square = isinstance(exponent, int | float) and exponent == 2
    return Call(Pointwise("square"), [input]) if is_square else None


@translates("prelu")
def _prelu(node: Node, input: Node, weight: Tensor) -> Traced:
    if constant(weight).numel() == 1:
        return _leaky(node, input, weight.item())
    slopes = weight.view(-1, *[1] * (rank(input) - 2))
    rising = scaled(node, Call(nn.ReLU(), [input]), 1 - slopes)
    return Call(wiring.Add(), [scaled(node, input, slopes), rising])


@translates("mul rmul div truediv", first=True)
def _written_out(node: Node, *_: Any, **__: Any) -> Call | None:
    """Arithmetic on one tensor that amounts to a known function, as Hugging Face's GELUs do."""
    probe = torch.linspace(-9, 9, 145, device="cpu")
    # Undo the latest operation, until all that are undone depend on one tensor.
    sources = {node}
    for last in itertools.islice(back_from(node), _FARTHEST):
        if last not in sources:
            continue
        if operation_name(last) not in _ELEMENTWISE or not _takes_only_numbers(last):
            return None
        sources = sources - {last} | set(last.all_input_nodes)
        if len(sources) == 1:
            found = evaluate(node, dict.fromkeys(sources, probe))
            for function in _OFTEN_WRITTEN_OUT:
                if found.allclose(Pointwise(function)(probe), 0, 1e-5):
                    return Call(Pointwise(function), list(sources))
    return None


def _takes_only_numbers(node: Node) -> bool:
    return not any(isinstance(x, Tensor) and x.dim() for x in (*node.args, *node.kwargs.values()))


@translates("mul", first=True)
def _written_out_swish(node: Node, input: Any, other: Any) -> Call | None:
    """``x * sigmoid(slope * x)``, as SiLU and CLIP's GELU are often written."""
    for x, gate in ((input, other), (other, input)):
        if operation_name(gate) == "sigmoid":
            inner, slope = gate.args[0], 1.0
            if inner is not x and operation_name(inner) in ("mul", "rmul"):
                inner, slope = sorted(inner.args, key=lambda part: not isinstance(part, Node))
            if inner is x and isinstance(slope, int | float) and slope > 0:
                return Call(Pointwise("swish", [slope]), [x])
    return None


@lowers({Pointwise: "function arguments"}, gives=pending)
def _pointwise(builder: Builder, name: str, layer: Pointwise, x: Signal) -> Pending:
    def fire(neurons: str, quantizer: Quantizer) -> Codes:
        scale, _ = grid_of(quantizer, x.shape)
        # No function here is much steeper than 1, so a unit this fine places every rung.
        coarsest = scale / precision(quantizer.coding.top)
        held = as_membrane(name, x).settle(builder, coarsest)
        levels = levels_of(quantizer, x.shape)
        upper, lower = _ladders(layer, levels, held.weight[..., None], held.node.bound)
        fields: Any = firing_of(quantizer, x.shape) | {"upper": upper, "lower": lower}
        node = builder.add(graph.Ladder, neurons, [held.node], "spikes", x.shape, **fields)
        return codes_of(node, quantizer)

    return Pending(name, x.shape, fire)


def _ladders(
    function: Pointwise, levels: Tensor, unit: Tensor, bound: int
) -> tuple[Tensor, Tensor]:
    """The membranes in ``-bound..bound`` from which on, and up to which, each level is reached."""
    levels, unit = torch.broadcast_tensors(levels, unit)
    least = function.turn()
    falls = least is not None
    turn = ((-math.inf if least is None else least) / unit).round().clamp(-bound, bound)

    upper = _first(lambda v: function(v * unit) >= levels, turn, bound)
    # Below its turn, the function never rises above its value at the far end.
    reached = (function(-bound * unit) >= levels) | (
        function(-16 * torch.ones_like(unit)) >= levels
    )
    rungs = int((reached & falls).flatten(0, -2).any(0).sum()) if falls else 0
    unit, levels, turn = (x[..., :rungs] for x in (unit, levels, turn))
    lower = -_first(lambda v: function(-v * unit) >= levels, -turn, bound)
    narrow = torch.int32 if bound < 2**31 - 1 else torch.int64
    return upper.to(narrow), lower.to(narrow)


def _first(holds: Callable[[Tensor], Tensor], start: Tensor, bound: int) -> Tensor:
    """The least whole number from ``start`` on for which ``holds``; ``bound + 1`` if none does."""
    low, high = start, torch.full_like(start, bound + 1)
    for _ in range((2 * bound + 1).bit_length()):
        middle = ((low + high) / 2).floor()
        true = holds(middle) | (low == high)
        low, high = low.where(true, middle + 1), middle.where(true, high)
    return high
