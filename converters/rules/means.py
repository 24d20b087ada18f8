"""Means that are written as a sum and a division: by a size, or by the count of a mask."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from lapis_snn import graph
from lapis_snn.converters.frontend.probe import evaluate, numbers_behind, whole_input_behind
from lapis_snn.converters.frontend.translate import (
    WHOLE_NUMBERS,
    Call,
    expect,
    is_batch_first,
    operation_name,
    rank,
    sample_shape,
    translate,
    translates,
)
from lapis_snn.converters.lowering.builder import Builder
from lapis_snn.converters.lowering.membranes import Membrane, Signal, as_membrane, in_one_unit
from lapis_snn.converters.lowering.terms import BITS_WORTH_KEEPING, Held
from lapis_snn.converters.rules.rule import lowers
from lapis_snn.converters.rules.text import node_of
from lapis_snn.nn import wiring
from lapis_snn.nn.text import MaskedMean

# What may lie between the tokens and their masked mean.
_ON_TOKENS = {
    *("mul", "div", "truediv", "sum", "mean", "masked_fill", "where", "matmul", "bmm", "einsum"),
    *("squeeze", "float", "to", "type_as"),
}


@translates("div truediv", first=True)
def _by_the_size(node: Node, input: Any, other: Any, **_: Any) -> Call | None:
    """``x.sum((2, 3)) / (h * w)``, which is a mean at other input sizes too."""
    if operation_name(input) != "sum" or not node.meta["knows_sizes"] or isinstance(other, Tensor):
        return None
    if other != math.prod(input.all_input_nodes[0].meta["shape"]) // math.prod(node.meta["shape"]):
        return None
    total: Any = translate(input)
    if not isinstance(total.module, wiring.Total):
        return None
    return Call(wiring.Mean(total.module.axes, total.module.keepdim), total.inputs)


@translates("div truediv sum squeeze", first=True)
def _over_real_tokens(node: Node, *_: Any, **__: Any) -> Call | None:
    """The mean of a sentence's own tokens, however it is written."""
    source, masks = node, []
    while operation_name(source) in _ON_TOKENS:
        masks += [x for x in source.all_input_nodes if not x.meta["activation"]]
        activations = [x for x in source.all_input_nodes if x.meta["activation"]]
        if len(activations) != 1:
            break
        [source] = activations
        if masks and (layer := _masked_mean(node, source, masks)):
            mean = Call(layer, [source, whole_input_behind(masks)], "mean")
            kept = sample_shape(node)
            return mean if len(kept) == 1 else Call(wiring.Reshape(kept), [mean])
    expect(all(x.meta["activation"] for x in node.all_input_nodes), WHOLE_NUMBERS)
    return None


def _masked_mean(node: Node, source: Node, masks: list[Node]) -> MaskedMean | None:
    """The layer that makes of random tokens what the operations from ``source`` on do."""
    tokens, shape = whole_input_behind(masks), source.meta["shape"]
    if rank(source) != 3 or not is_batch_first(source) or shape[:2] != tokens.meta["shape"]:
        return None
    if math.prod(node.meta["shape"]) != shape[0] * shape[2]:
        return None
    random, device = torch.Generator().manual_seed(0), source.meta["device"]
    x, hidden = torch.randn(shape, generator=random), torch.rand(shape[:2], generator=random) < 0.4
    hidden[:, 0], hidden[0, 1:], hidden[1] = False, True, False
    for padding in numbers_behind(masks):
        ids = torch.full(shape[:2], int(padding == 0)).masked_fill(hidden, padding)
        found = evaluate(node, {source: x.to(device), tokens: ids.to(device, tokens.meta["dtype"])})
        if found.cpu().flatten(1).allclose(MaskedMean(padding)(x, ids), 0, 1e-4):
            return MaskedMean(padding)
    return None


@lowers({MaskedMean: "padding"})
def _lower(builder: Builder, name: str, layer: MaskedMean, x: Signal, tokens: Signal) -> Membrane:
    held = as_membrane(name, x).settle(builder)
    held = in_one_unit(builder, name, held, (0,), BITS_WORTH_KEEPING)
    parts, shape = graph.MaskedMean.PARTS, x.shape[1:]
    bound = held.bound.amax(0) * parts
    builder.check_exact(bound.max().item() * x.shape[0])
    sources, largest = [held.node, node_of(tokens)], bound.max().item()
    node = builder.add(
        graph.MaskedMean, name, sources, "membrane", shape, largest, padding=layer.padding
    )
    return Membrane.of(name, shape, Held(node, held.weight[0] / parts, bound))
