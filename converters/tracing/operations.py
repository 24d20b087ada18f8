"""The layer that each of torch's functions and tensor methods stands for.

torch's own modules are traced down to these too, so that their subclasses, hooks, pruning masks
and parametrisations need no rule. A rule gets the traced node, and then the call's arguments.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.fx import Node

from lapis_snn.converters.axes import per_axis
from lapis_snn.nn import wiring

M = TypeVar("M", bound=nn.Module)
R = TypeVar("R", bound=Callable[..., Any])


class Unconvertible(Exception):
    """Says why an operation has no counterpart in a spiking network."""


class Call(NamedTuple):
    """A layer, and what it reads."""

    module: nn.Module
    inputs: Sequence["Call | Node"]


OPERATIONS: dict[str, Callable[..., Call | Node]] = {}


def translates(names: str) -> Callable[[R], R]:
    def register(rule: R) -> R:
        OPERATIONS.update(dict.fromkeys(names.split(), rule))
        return rule

    return register


@translates("linear")
def _linear(node: Node, input: Node, weight: Tensor, bias: Tensor | None = None) -> Call:
    _expect(_rank(input) >= 2, "it mixes the samples of a batch")
    _expect(_constant(weight).dim() == 2, "its weight is not a matrix")
    layer = nn.Linear(weight.shape[1], len(weight), bias is not None, device="meta")
    return Call(_holding(layer, weight=weight, bias=bias), [input])


@translates("conv1d conv2d")
def _convolution(
    node: Node,
    input: Node,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Call:
    axes = _constant(weight).dim() - 2
    _expect_channels(input, axes)
    conv: Any = (nn.Conv1d, nn.Conv2d)[axes - 1]
    layer = conv(
        weight.shape[1] * groups,
        len(weight),
        tuple(weight.shape[2:]),
        per_axis(stride, axes),
        padding if isinstance(padding, str) else per_axis(padding, axes),
        per_axis(dilation, axes),
        groups,
        bias is not None,
        device="meta",
    )
    return Call(_holding(layer, weight=weight, bias=bias), [input])


@translates("batch_norm")
def _batch_norm(
    node: Node,
    input: Node,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Call:
    _expect(not training, "it uses each batch's own statistics; set track_running_stats=True")
    _expect(_rank(input) <= 4, "it has more than two spatial axes")
    norm = nn.BatchNorm2d if _rank(input) == 4 else nn.BatchNorm1d
    # In evaluation, torch passes 0 for momentum=None.
    layer = norm(_shape(input)[1], eps, momentum or None)
    tensors = {"running_mean": running_mean, "running_var": running_var}
    return Call(_holding(layer, weight=weight, bias=bias, **tensors), [input])


@translates("relu")
def _relu(node: Node, input: Node, inplace: bool = False) -> Call:
    return Call(nn.ReLU(), [input])


@translates("relu6")
def _relu6(node: Node, input: Node, inplace: bool = False) -> Call:
    return _clamp(node, input, 0, 6)


@translates("hardtanh")
def _hardtanh(
    node: Node, input: Node, min_val: float = -1, max_val: float = 1, inplace: bool = False
) -> Call:
    return _clamp(node, input, min_val, max_val)


@translates("clamp clip clamp_min")
def _clamp(node: Node, input: Node, min: float | None = None, max: float | None = None) -> Call:
    ceiling = math.inf if max is None else max
    plain = isinstance(min, int | float) and isinstance(ceiling, int | float)
    _expect(plain and min == 0 and ceiling > 0, "only a range that starts at 0 can be spikes")
    return Call(nn.Hardtanh(0, ceiling), [input])


@translates("max_pool1d max_pool2d")
def _max_pool(
    node: Node,
    input: Node,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Call:
    axes = _pooled_axes(node, input)
    settings = (per_axis(x, axes) for x in (kernel_size, stride or kernel_size, padding, dilation))
    pool: Any = (nn.MaxPool1d, nn.MaxPool2d)[axes - 1]
    return Call(pool(*settings, ceil_mode=ceil_mode), [input])


@translates("adaptive_max_pool1d adaptive_max_pool2d")
def _adaptive_max_pool(
    node: Node, input: Node, output_size: Any, return_indices: bool = False
) -> Call:
    sides = list(zip(_shape(input)[2:], _shape(node)[2:], strict=True))
    _expect(not any(a % b for a, b in sides), "its output size must divide its input's")
    return _max_pool(node, input, [a // b for a, b in sides])


@translates("avg_pool1d avg_pool2d")
def _average_pool(
    node: Node,
    input: Node,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Call:
    _expect(divisor_override is None, "divisor_override is not supported; multiply the mean")
    axes = _pooled_axes(node, input)
    settings = (per_axis(x, axes) for x in (kernel_size, stride or kernel_size, padding))
    pool: Any = (nn.AvgPool1d, nn.AvgPool2d)[axes - 1]
    return Call(pool(*settings, ceil_mode, count_include_pad), [input])


@translates("adaptive_avg_pool1d adaptive_avg_pool2d")
def _adaptive_average_pool(node: Node, input: Node, output_size: Any) -> Call:
    pool: Any = (nn.AdaptiveAvgPool1d, nn.AdaptiveAvgPool2d)[_pooled_axes(node, input) - 1]
    return Call(pool(_shape(node)[2:]), [input])


@translates("mean")
def _mean(node: Node, input: Node, dim: Any = None, keepdim: bool = False) -> Call:
    dims = [dim] if isinstance(dim, int) else dim or [0]
    return Call(wiring.Mean([_sample_axis(input, axis) for axis in dims], keepdim), [input])


@translates("add iadd radd")
def _add(node: Node, input: Any, other: Any, alpha: float = 1) -> Call | Node:
    return _weighted_sum(node, input, 1, other, alpha)


@translates("sub isub subtract")
def _subtract(node: Node, input: Any, other: Any, alpha: float = 1) -> Call | Node:
    return _weighted_sum(node, input, 1, other, -alpha)


@translates("rsub")
def _subtract_from(node: Node, input: Any, other: Any) -> Call | Node:
    return _weighted_sum(node, input, -1, other, 1)


@translates("mul imul rmul multiply")
def _multiply(node: Node, input: Any, other: Any) -> Call | Node:
    traced, factor = (input, other) if isinstance(input, Node) else (other, input)
    _expect(not isinstance(factor, Node), "it multiplies two activations")
    return _scaled(node, traced, factor)


@translates("div truediv itruediv divide true_divide")
def _divide(node: Node, input: Any, other: Any) -> Call | Node:
    _expect(not isinstance(other, Node), "it divides by an activation")
    return _scaled(node, input, 1 / other)


@translates("neg")
def _negate(node: Node, input: Node) -> Call | Node:
    return _scaled(node, input, -1)


@translates("cat concat concatenate")
def _concatenate(node: Node, tensors: Sequence[Any], dim: int = 0) -> Call:
    _expect(all(isinstance(x, Node) for x in tensors), "it joins a constant to an activation")
    return Call(wiring.Concat(_sample_axis(node, dim)), list(tensors))


@translates("flatten unflatten view reshape squeeze unsqueeze")
def _reshape(node: Node, input: Node, *_: Any, **__: Any) -> Call | Node:
    _expect(_shape(node)[:1] == _shape(input)[:1], "the batch must stay the first axis")
    same = _shape(node) == _shape(input)
    return input if same else Call(wiring.Reshape(_shape(node)[1:]), [input])


@translates("permute")
def _permute(node: Node, input: Node, *order: Any, dims: Any = None) -> Call:
    dims = dims or (order if isinstance(order[0], int) else order[0])
    axes = [axis % _rank(input) for axis in dims]
    _expect(axes[0] == 0, "the batch must stay the first axis")
    return Call(wiring.Permute(axes), [input])


@translates("transpose swapaxes swapdims")
def _transpose(node: Node, input: Node, dim0: int, dim1: int) -> Call:
    axes = list(range(_rank(input)))
    axes[dim0], axes[dim1] = axes[dim1], axes[dim0]
    return _permute(node, input, axes)


@translates("dropout dropout1d dropout2d")
def _dropout(
    node: Node, input: Node, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Call:
    _expect(not (training and p), "it drops in evaluation too; pass training=self.training")
    kinds = {"dropout": nn.Dropout, "dropout1d": nn.Dropout1d, "dropout2d": nn.Dropout2d}
    return Call(kinds[operation_name(node)](p), [input])


@translates("contiguous clone detach float to type_as")
def _unchanged(node: Node, input: Node, *_: Any, **__: Any) -> Node:
    return input


@translates("softmax log_softmax")
def _softmax(node: Node, *_: Any, **__: Any) -> Node:
    raise Unconvertible("softmax cannot be spikes; if it comes last, return the logits before it")


def operation_name(node: Node) -> str:
    """One name for a function, its method, and their in-place and operator forms."""
    return str(getattr(node.target, "__name__", node.target)).strip("_")


def _weighted_sum(node: Node, first: Any, a: float, second: Any, b: float) -> Call | Node:
    if not isinstance(first, Node):
        first, a, second, b = second, b, first, a
    traced = _scaled(node, first, a)
    if isinstance(second, Node):
        return Call(wiring.Add(), [traced, _scaled(node, second, b)])
    offset = _per_sample(node, second * b)
    if not isinstance(second, Tensor) and second == 0:
        return traced
    return Call(_holding(wiring.Offset(offset.shape), offset=offset), [traced])


def _scaled(node: Node, traced: Node, factor: Any) -> Call | Node:
    _expect(
        _shape(traced) == _shape(node),
        f"it broadcasts an activation from {list(_shape(traced)[1:])} to {list(_shape(node)[1:])}",
    )
    if not isinstance(factor, Tensor) and factor == 1:
        return traced
    factor = _per_sample(node, factor)
    return Call(_holding(wiring.Scale(factor.shape), factor=factor), [traced])


def _per_sample(node: Node, constant: Any) -> Tensor:
    values = torch.as_tensor(constant, dtype=torch.float32)
    if values.dim() < _rank(node):
        return values
    _expect((values == values[:1]).all(), "it treats the samples of a batch differently")
    return values[0]


def _holding(layer: M, **tensors: Tensor | None) -> M:
    for name, tensor in tensors.items():
        if tensor is not None:
            copy = _constant(tensor).detach().clone()
            learned = isinstance(getattr(layer, name), nn.Parameter)
            setattr(layer, name, nn.Parameter(copy) if learned else copy)
    return layer


def _constant(tensor: Any) -> Tensor:
    _expect(isinstance(tensor, Tensor), "its weights depend on the data")
    return tensor


def _pooled_axes(node: Node, input: Node) -> int:
    axes = 1 if operation_name(node).endswith("1d") else 2
    _expect_channels(input, axes)
    return axes


def _expect_channels(input: Node, axes: int) -> None:
    _expect(_rank(input) == axes + 2, "its input needs a channel axis; add one with unsqueeze(1)")


def _sample_axis(node: Node, axis: int) -> int:
    _expect(axis % _rank(node) != 0, "it mixes the samples of a batch")
    return axis % _rank(node)


def _expect(condition: Any, otherwise: str) -> None:
    if not condition:
        raise Unconvertible(otherwise)


def _shape(node: Node) -> tuple[int, ...]:
    _expect(isinstance(node, Node), "its weights depend on the data")
    return node.meta["shape"]


def _rank(node: Node) -> int:
    return len(_shape(node))
