"""Layers that move values about, and their scales with them."""

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Node

from lapis_snn import graph
from lapis_snn.converters.frontend.frames import Sliding
from lapis_snn.converters.frontend.layout import origins
from lapis_snn.converters.frontend.translate import (
    MIXES_SAMPLES,
    Call,
    Traced,
    expect,
    holding,
    is_batch_first,
    layer_axis,
    layout_of,
    operation_name,
    per_sample,
    rank,
    sample_shape,
    translates,
)
from lapis_snn.converters.lowering.builder import Builder
from lapis_snn.converters.lowering.membranes import Membrane, Signal, as_membrane
from lapis_snn.converters.lowering.terms import Codes, Held, compact
from lapis_snn.converters.rules.rule import Form, Shape, lowers, on_cpu, shape_after, unchanged
from lapis_snn.nn import wiring
from lapis_snn.nn.drop_path import DropPath


@translates(
    "flatten unflatten view reshape view_as reshape_as squeeze unsqueeze "
    "permute transpose swapaxes swapdims movedim moveaxis t .T .mT "
    "getitem select narrow index_select chunk split tensor_split unbind roll flip "
    "expand expand_as repeat tile repeat_interleave unfold "
    "pixel_shuffle pixel_unshuffle channel_shuffle",
    rearranges=True,
)
def rearrange(node: Node, input: Node, *others: Any, **named: Any) -> Traced:
    """Any operation that only moves values, found by sending each value's place through it."""
    indices = [x for x in node.all_input_nodes if x is not input]
    expect(isinstance(input, Node) and not indices, "its indices depend on the data")
    return gathering(input, sample_shape(input), origins(node))


@translates("getitem", first=True)
def _slice(node: Node, input: Any, index: Any) -> Traced | None:
    """Slices that were not worked out from a size hold at other sizes too."""
    parts = list(index) if isinstance(index, tuple) else [index]
    plain = all(isinstance(x, slice) or x is ... for x in parts)
    if not plain or node.meta["knows_sizes"] or len(node.all_input_nodes) > 1:
        return None
    x = input
    for at, part in enumerate(parts):
        if part not in (..., slice(None)):
            dim = at - len(parts) if ... in parts[:at] else at
            if dim % rank(input) == layout_of(input).axis:
                return None
            ends = (end if end is None else int(end) for end in (part.start, part.stop, part.step))
            x = Call(wiring.Slice(layer_axis(input, dim), *ends), [x])
    return x


@translates("pixel_shuffle", first=True)
def _pixel_shuffle(node: Node, input: Node, upscale_factor: int) -> Traced | None:
    if rank(input) != 4 or layout_of(input).axis:
        return None
    return interleaving(
        input, sample_shape(node)[:-2], [upscale_factor] * 2, input.meta["shape"][2:]
    )


def interleaving(
    x: Traced, channels: Shape, factors: Sequence[int], sides: Sequence[int]
) -> Traced:
    """Layers that make ``[*channels, *(sides * factors)]`` of ``[*channels * factors, *sides]``."""
    if max(factors) == 1:
        return x
    axes, first = len(sides), 1 + len(channels)
    order = [axis for at in range(first, first + axes) for axis in (at + axes, at)]
    x = Call(wiring.Reshape([*channels, *factors, *sides]), [x])
    x = Call(wiring.Permute([*range(first), *order]), [x])
    return Call(wiring.Reshape([*channels, *map(operator.mul, sides, factors)]), [x])


def gathering(x: Traced, shape: Shape, places: Tensor) -> Traced:
    """Layers that pick the values at the flat ``places`` of a sample of ``shape``."""
    numbered, wanted = torch.arange(math.prod(shape)).view(1, *shape), places.flatten()
    steps: list[nn.Module] = []
    if not torch.equal(numbered.flatten(), wanted):
        steps = _axis_by_axis(shape, wanted)
        if not torch.equal(nn.Sequential(*steps)(numbered).flatten(), wanted):
            steps = [wiring.Reshape([numbered.numel()]), _take(1, wanted)]
    if nn.Sequential(*steps)(numbered).shape[1:] != places.shape:
        steps.append(wiring.Reshape(places.shape))
    for step in steps:
        x = Call(step, [x])
    return x


def _axis_by_axis(shape: Shape, wanted: Tensor) -> list[nn.Module]:
    """A guess that serves where each axis is sliced, rolled or repeated on its own, or moved."""
    along = torch.unravel_index(wanted, shape)
    # An axis lies the further out, the longer it takes for its first change.
    pace = [int((x != x[0]).long().argmax()) or None for x in along]
    changing = sorted((axis for axis in range(len(shape)) if pace[axis]), key=lambda a: -pace[a])  # type: ignore[operator]
    indices = [x[:1] for x in along]
    span = len(wanted)
    for axis in changing:
        indices[axis], span = along[axis][: span : pace[axis]], pace[axis]  # type: ignore[assignment]
    steps: list[nn.Module] = [
        _take(axis + 1, taken)
        for axis, taken in enumerate(indices)
        if not torch.equal(taken, torch.arange(shape[axis]))
    ]
    if changing != sorted(changing):
        order = iter(changing)
        axes = [next(order) if pace[axis] else axis for axis in range(len(shape))]
        steps.append(wiring.Permute([0, *(axis + 1 for axis in axes)]))
    return steps


def _take(axis: int, indices: Tensor) -> wiring.Take:
    return holding(wiring.Take(axis, len(indices)), indices=indices)


@translates("cat concat concatenate")
def _concatenate(node: Node, tensors: Sequence[Any], dim: int = 0) -> Traced:
    """A constant, such as a class token, is the bias of membranes that have no other input."""
    axis = layer_axis(node, dim)
    parts = [x for x in tensors if isinstance(x, Node) or x.numel()]
    traced = [x for x in parts if isinstance(x, Node)]
    expect(all(layout_of(x) == layout_of(node) for x in traced), MIXES_SAMPLES)
    gaps = [0]
    for part in parts:
        gaps[-1:] = [gaps[-1], 0] if isinstance(part, Node) else [gaps[-1] + part.shape[dim]]
    # Each gap goes before the next activation, and the last one after.
    around = itertools.zip_longest(gaps[:-1], [0] * (len(traced) - 1) + gaps[-1:])
    padded = [
        Call(wiring.Pad(axis, *sides), [x]) if any(sides) else x
        for x, sides in zip(traced, around, strict=True)
    ]
    joined = Call(wiring.Concat(axis), padded) if len(padded) > 1 else padded[0]
    if len(traced) == len(parts):
        return joined
    like = next(x for x in parts if isinstance(x, Tensor))
    values = [like.new_zeros(x.meta["shape"]) if isinstance(x, Node) else x for x in parts]
    offset = per_sample(node, torch.cat(values, dim))
    return Call(holding(wiring.Offset(offset.shape), offset=offset), [joined])


@translates("dropout dropout1d dropout2d dropout3d")
def _dropout(
    node: Node, input: Node, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Call:
    expect(not (training and p), "it drops in evaluation too; pass training=self.training")
    name = operation_name(node)
    if name == "dropout" or is_batch_first(input):
        return Call(getattr(nn, name.capitalize())(p), [input])
    if layout_of(input).axis or rank(input) not in (3, 4):
        return Call(nn.Dropout(p), [input])
    sliding = Sliding.over(input, rank(input) - 2)
    return sliding.call(sliding.layer("Dropout")(p))


@translates("contiguous clone detach float to type_as")
def _unchanged(node: Node, input: Node, *_: Any, **__: Any) -> Node:
    expect(isinstance(input, Node), "it casts a constant by the data")
    return input


@lowers(
    {nn.Identity: ""}
    | dict.fromkeys((nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, DropPath), "p"),
    gives=unchanged,
)
def _nothing(builder: Builder, name: str, layer: nn.Module, x: Signal) -> Signal:
    return x


def _moved(layer: nn.Module, shape: Shape, *parts: Form) -> Form:
    return form_of_moved(on_cpu(layer, *(part.channels for part in parts)), shape, *parts)


def form_of_moved(channels: Tensor, shape: Shape, *parts: Form) -> Form:
    """The form of ``parts``, once a layer has moved their channels to ``channels``."""
    if parts[0].coded and len({(part.kind, part.coding) for part in parts}) == 1:
        sources = frozenset().union(*(part.sources for part in parts))
        has_zero_point = any(x.has_zero_point for x in parts)
        return Form(parts[0].kind, channels, sources, has_zero_point, parts[0].coding)
    axis, sizes = parts[0].axis, compact(channels).shape
    if len(parts) == 1 and not (axis and axis < len(sizes) and sizes[axis] > 1):
        axis = Form("membrane", channels).axis
    return Form.of("membrane", shape, axis)


@lowers(
    {
        wiring.Reshape: "shape",
        nn.Flatten: "start_dim end_dim",
        wiring.Permute: "axes",
        wiring.Concat: "axis",
        wiring.Take: "axis count",
        wiring.Slice: "axis start stop step",
        wiring.Extend: "axis before after mode",
    },
    gives=_moved,
)
def move(builder: Builder, name: str, layer: nn.Module, *parts: Signal) -> Signal:
    def moved(tensors: Sequence[Tensor]) -> Tensor:
        whole = (x.expand(1, *part.shape) for x, part in zip(tensors, parts, strict=True))
        return compact(layer(*whole)[0])

    shape = shape_after(layer, *parts)
    node_type: type[graph.Node] = graph.Reshape
    fields: dict[str, Any] = {}
    if isinstance(layer, wiring.Permute):
        node_type, fields = graph.Permute, {"axes": list(layer.axes)}
    elif isinstance(layer, wiring.Concat):
        node_type, fields = graph.Concat, {"axis": layer.axis}
    elif isinstance(layer, wiring.Take | wiring.Slice | wiring.Extend):
        places = torch.arange(parts[0].shape[layer.axis - 1]).view(*[1] * layer.axis, -1)
        indices = layer(places).flatten().contiguous()
        node_type, fields = graph.Take, {"axis": layer.axis, "indices": indices}

    def add(sources: list[graph.Node]) -> graph.Node:
        bound = max(source.bound for source in sources)
        return builder.add(node_type, name, sources, sources[0].kind, shape, bound, **fields)

    codes = [part for part in parts if isinstance(part, Codes)]
    if len(codes) == len(parts) and len({(x.node.kind, x.node.coding) for x in codes}) == 1:
        step, zero_point = moved([x.step for x in codes]), moved([x.zero_point for x in codes])
        return Codes(add([part.node for part in codes]), step, zero_point)
    held = [as_membrane(name, part).settle(builder) for part in parts]
    weight, bound = moved([x.weight for x in held]), moved([x.bound for x in held])
    return Membrane.of(name, shape, Held(add([part.node for part in held]), weight, bound))


def broadcast(builder: Builder, name: str, x: Signal, shape: Shape) -> Signal:
    """``x``, repeated along each axis on which it has one place and ``shape`` has more."""
    whole = torch.broadcast_shapes(x.shape, shape)
    if len(whole) > len(x.shape):
        raise ValueError(f"it joins {list(x.shape)} to {list(shape)}, which has more axes")
    for axis, size in enumerate(whole):
        if size > x.shape[axis]:
            x = move(builder, f"{name}.repeated", _take(axis + 1, torch.zeros(size).long()), x)
    return x
