"""Finding softmax attention, in the ways in which it is written."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx import Node

from lapis_snn.converters.frontend.probe import evaluate
from lapis_snn.converters.frontend.translate import (
    LEARNED,
    MIXES_SAMPLES,
    Call,
    Traced,
    Unconvertible,
    argument,
    constant,
    expect,
    layer_axis,
    layout_of,
    operation_name,
    rank,
    sample_shape,
    translates,
)
from lapis_snn.converters.rules.linear import linear_call
from lapis_snn.converters.rules.masks import as_added, read_masking
from lapis_snn.converters.rules.shape import gathering
from lapis_snn.nn.converted_attention import join_heads, split_heads
from lapis_snn.nn.masking import Masking

_NOT_SCORES = "what its softmax takes is not a product of q and k, with a scale, a bias and a mask"
_HARMLESS = ("contiguous", "clone", "float", "to", "type_as", "dropout")
# What may lie between the product of q and k, and the softmax.
_ON_SCORES = {
    *("add", "radd", "sub", "mul", "rmul", "div", "truediv", "masked_fill", "where"),
    *("view", "reshape", "flatten", "unflatten", "amax", "max", "detach", *_HARMLESS),
}


class SoftmaxAttention(nn.Module):
    """Float attention on ``[B, N, C]`` or ``[B, groups, N, C]``, until calibration replaces it.

    Attributes:
        query: The linear map that gives q, once `match_attention` has found it; ``key`` gives k.
    """

    def __init__(self, heads: int, scale: float, masking: Masking) -> None:
        super().__init__()
        self.heads, self.scale, self.masking = heads, scale, masking
        self.query: nn.Module = nn.Identity()
        self.key: nn.Module = nn.Identity()

    def forward(
        self, queries: Tensor, keys: Tensor, v: Tensor, tokens: Tensor | None = None
    ) -> Tensor:
        parts = self.query(queries), self.key(keys), v
        q, k, values = (split_heads(x.flatten(0, -3), self.heads) for x in parts)
        mixed = nn.functional.scaled_dot_product_attention(
            q, k, values, self.masking(v, tokens), scale=self.scale
        )
        return join_heads(mixed).unflatten(0, v.shape[:-2])


class _Operand(NamedTuple):
    """A tensor ``[..., tokens, channels]``, or with these two the other way round."""

    node: Node
    transposed: bool = False


@translates("scaled_dot_product_attention")
def _fused(
    node: Node,
    query: Node,
    key: Node,
    value: Node,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Traced:
    expect(not dropout_p, "it drops in evaluation too; pass dropout_p=0 then")
    scale = 1 / math.sqrt(sample_shape(query)[-1]) if scale is None else scale
    pairs = query.meta["shape"][-2], key.meta["shape"][-2]
    if attn_mask is None:
        attn_mask = torch.ones(pairs, dtype=torch.bool)
        attn_mask = attn_mask.tril() if is_causal else attn_mask

    def added(given: dict[Node, Tensor]) -> Tensor:
        mask = as_added(evaluate(attn_mask, given), true_attends=True)
        return _by_group(node, mask.expand(*node.meta["shape"][:-2], *pairs))

    operands = _Operand(query), _Operand(key), _Operand(value)
    return _attention(node, *operands, scale, *read_masking(added, [attn_mask]))


@translates("matmul bmm einsum", first=True)
def _written_out(node: Node, *_: Any, **__: Any) -> Traced | None:
    """``softmax(scale * q @ k.T) @ v``."""
    mixing = _product(node)
    if mixing is None:
        is_constant = len(node.all_input_nodes) == 1 and _feeds_softmax(node)
        expect(not is_constant, f"a factor of its attention's scores {LEARNED}")
        return None
    weights, v = _behind_harmless(mixing[0]), mixing[1]
    if operation_name(weights) != "softmax":
        return None
    expect(
        argument(weights, 1, "dim") in (-1, rank(weights) - 1), "its softmax is not over the keys"
    )
    logits = weights.all_input_nodes[0]
    scores, masks = _behind_logits(logits)
    shape, device = scores.meta["shape"], scores.meta["device"]

    def logits_for(products: Tensor, given: dict[Node, Tensor]) -> Tensor:
        return evaluate(logits, given | {scores: products.to(device)}).cpu().reshape(shape)

    def added(given: dict[Node, Tensor]) -> Tensor:
        return _by_group(scores, logits_for(torch.zeros(shape), given)).reshape(
            layout_of(node).samples, *_groups_and_heads(node), *shape[-2:]
        )

    masking, tokens = read_masking(added, masks)
    real = {
        x: torch.full(x.meta["shape"], int(masking.padding == 0)).to(device, x.meta["dtype"])
        for x in tokens
    }
    scale = _scale_of(lambda products: logits_for(products, real), shape)
    q, (k, transposed) = _product(scores)  # type: ignore[misc]
    return _attention(node, _Operand(q), _Operand(k, not transposed), v, scale, masking, tokens)


@translates("multi_head_attention_forward")
def _torch_module(
    node: Node,
    query: Node,
    key: Node,
    value: Node,
    embed_dim_to_check: int,
    num_heads: int,
    in_proj_weight: Tensor | None,
    in_proj_bias: Tensor | None,
    bias_k: Tensor | None,
    bias_v: Tensor | None,
    add_zero_attn: bool,
    dropout_p: float,
    out_proj_weight: Tensor,
    out_proj_bias: Tensor | None,
    **options: Any,
) -> Call:
    expect(node.meta["part"] == 0, "its attention weights are used, and only its output converts")
    expect(bias_k is None and not add_zero_attn, "add_bias_kv and add_zero_attn are not supported")
    for x in (query, key, value):
        is_seq_first = rank(x) == 3 and layout_of(x).axis == 1 and len(sample_shape(x)) == 2
        expect(is_seq_first, f"{MIXES_SAMPLES}; is batch_first set as its input needs?")
    separate = [options.get(f"{part}_proj_weight") for part in "qkv"]
    weights = separate if in_proj_weight is None else constant(in_proj_weight).chunk(3)
    biases = [None] * 3 if in_proj_bias is None else constant(in_proj_bias).chunk(3)
    roles = ("q_proj", "k_proj", "v_proj")
    projected = list(map(linear_call, (query, key, value), weights, biases, roles))  # type: ignore[arg-type]
    padding_mask, mask = (options.get(name) for name in ("key_padding_mask", "attn_mask"))
    pairs = query.meta["shape"][0], key.meta["shape"][0]

    def added(given: dict[Node, Tensor]) -> Tensor:
        total = torch.zeros(layout_of(query).samples, num_heads, *pairs)
        if padding_mask is not None:
            total += as_added(evaluate(padding_mask, given), true_attends=False)[:, None, None]
        if mask is not None:
            total.flatten(0, 1).add_(as_added(evaluate(mask, given), true_attends=False))
        return total[:, None]

    masking, tokens = read_masking(added, [padding_mask, mask])
    layer = SoftmaxAttention(num_heads, 1 / math.sqrt(embed_dim_to_check // num_heads), masking)
    mixed = Call(layer, [*projected, *tokens], "mix")
    return linear_call(mixed, out_proj_weight, out_proj_bias, "out_proj")


@translates("softmax log_softmax")
def _alone(node: Node, *_: Any, **__: Any) -> Node:
    raise Unconvertible("softmax converts only as part of attention, or as a model's last step")


def _attention(
    node: Node,
    q: _Operand,
    k: _Operand,
    v: _Operand,
    scale: float,
    masking: Masking,
    masks: list[Node],
) -> Traced:
    """Give the layer tokens whose heads lie side by side, and its result the model's shape."""
    shape, (groups, heads) = sample_shape(node), _groups_and_heads(node)

    def tokens(x: _Operand) -> Traced:
        for dim in (-2, -1):
            layer_axis(x.node, dim)
        own = sample_shape(x.node)
        count = math.prod(own[:-2])
        expect(count % groups == groups * heads % count == 0, "its heads do not fit together")
        places = torch.arange(math.prod(own)).view(groups, -1, *own[-2:])
        # Several heads may share one k and v.
        places = places.repeat_interleave(heads // places.shape[1], 1)
        return gathering(x.node, own, join_heads(places.mT if x.transposed else places).squeeze(0))

    layer = SoftmaxAttention(heads, scale, masking)
    mixed = Call(layer, [*(tokens(x) for x in (q, k, v)), *masks], "mix")
    joined = torch.arange(math.prod(shape)).view(groups, shape[-2], -1)
    return gathering(mixed, joined.squeeze(0).shape, split_heads(joined, heads).reshape(shape))


def _groups_and_heads(node: Node) -> tuple[int, int]:
    """Of a tensor ``[..., heads, tokens, channels]``."""
    *groups, heads = (1, *sample_shape(node)[:-2])
    return math.prod(groups), heads


def _by_group(node: Node, pairs: Tensor) -> Tensor:
    """``[samples, groups, heads, N, M]``, of a tensor that has the leading axes of ``node``."""
    pairs = layout_of(node).batch_first(pairs)
    return pairs.reshape(len(pairs), *_groups_and_heads(node), *pairs.shape[-2:])


def _product(node: Any) -> tuple[Node, _Operand] | None:
    """a and b, if ``node`` is ``a @ b`` of two activations."""
    name = operation_name(node)
    if name not in ("matmul", "bmm", "einsum"):
        return None
    if name != "einsum":
        operands, transposed = [node.args[0], argument(node, 1, "other")], False
    else:
        equation, *operands = node.args
        operands = list(operands[0]) if isinstance(operands[0], list | tuple) else operands
        terms = equation.replace(" ", "").replace("->", ",").split(",")
        if len(terms) != 3 or len({term[:-2] for term in terms}) > 1:
            return None
        (row, inner), second, result = (term[-2:].rjust(2) for term in terms)
        if result[0] != row or sorted(second) != sorted(inner + result[1]):
            return None
        transposed = second[1] == inner
    if not all(isinstance(x, Node) for x in operands):
        return None
    return operands[0], _Operand(operands[1], transposed)


def _feeds_softmax(node: Node) -> bool:
    return any(
        (operation_name(x) == "softmax" and any(map(_product, x.users)))
        or (operation_name(x) in _ON_SCORES and _feeds_softmax(x))
        for x in node.users
    )


def _behind_logits(logits: Node) -> tuple[Node, list[Node]]:
    """The product of q and k from which ``logits`` are made, and the traced masks that join it."""
    products, masks, waiting = set(), [], [logits]
    while waiting:
        x = waiting.pop()
        if not x.meta["activation"]:
            masks.append(x)
        elif _product(x):
            products.add(x)
        else:
            expect(operation_name(x) in _ON_SCORES, _NOT_SCORES)
            waiting += x.all_input_nodes
    expect(len(products) == 1, _NOT_SCORES)
    scores = products.pop()
    expect(math.prod(scores.meta["shape"]) == math.prod(logits.meta["shape"]), _NOT_SCORES)
    return scores, masks


def _scale_of(logits_for: Callable[[Tensor], Tensor], shape: tuple[int, ...]) -> float:
    """The number by which the products are multiplied. What a whole row shares does not count."""
    products = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    bias = logits_for(torch.zeros(shape))
    shown = (bias - bias.amax(-1, keepdim=True) > -30) & (bias > -1e3)

    def centred(x: Tensor) -> Tensor:
        x = x.double().where(shown, 0)
        return (x - x.sum(-1, keepdim=True) / shown.sum(-1, keepdim=True)).where(shown, 0)

    moved, products = centred(logits_for(products) - bias), centred(products)
    scale = ((moved * products).sum() / products.square().sum()).nan_to_num(1).item()
    expect(
        moved.allclose(scale * products, 0, 1e-3), "its scores are scaled by more than one number"
    )
    return scale


def _behind_harmless(x: Any) -> Any:
    while operation_name(x) in _HARMLESS or _keeps_its_rows(x):
        if operation_name(x) == "dropout":
            drops = argument(x, 1, "p", 0.5) and argument(x, 2, "training", True)
            expect(not drops, "it drops in evaluation too; pass training=self.training")
        x = x.args[0]
    return x


def _keeps_its_rows(x: Any) -> bool:
    """Whether it only parts the batch from the heads, or folds them together."""
    return (
        operation_name(x) in ("view", "reshape")
        and x.meta["shape"][-2:] == x.args[0].meta["shape"][-2:]
    )
