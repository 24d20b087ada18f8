"""A model's own rounding, however it is written, becomes neurons with the same levels."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.fx import Node

from lapis_snn.converters.frontend.probe import back_from, evaluate
from lapis_snn.converters.frontend.staircases import Stairs, read_stairs
from lapis_snn.converters.frontend.translate import (
    Call,
    Traced,
    Unconvertible,
    operation_name,
    per_sample,
    sample_shape,
    translates,
)
from lapis_snn.converters.lowering.builder import Builder
from lapis_snn.converters.lowering.membranes import Pending, Signal, as_membrane
from lapis_snn.converters.lowering.terms import Codes, Synapses, compact, uniform
from lapis_snn.converters.rules.arithmetic import offset_by
from lapis_snn.converters.rules.exact import climb
from lapis_snn.converters.rules.fire import fire, onto_grid
from lapis_snn.converters.rules.rule import lowers
from lapis_snn.nn import InputQuantizer
from lapis_snn.nn.staircase import Staircase

# The recorder lists a module that is a staircase as the one operation "staircase".
_ROUNDING = (
    "staircase round floor ceil trunc fix floordiv floor_divide sign heaviside bucketize "
    "fake_quantize_per_tensor_affine fake_quantize_per_channel_affine "
    "fake_quantize_learnable_per_tensor_affine fake_quantize_learnable_per_channel_affine "
    "fused_moving_avg_obs_fake_quant"
)
# These round too, but have other uses, and other translations or refusals.
_STEPPING = {*_ROUNDING.split(), "ge", "gt", "le", "lt", "int", "long", "mod", "remainder", "frac"}
_AROUND = (
    "add radd sub rsub subtract mul rmul multiply div truediv divide true_divide neg "
    "clamp clip clamp_min clamp_max relu relu6 hardtanh min max minimum maximum where .data type "
    "contiguous clone detach float to type_as"
)
_BY_VALUE = {*_STEPPING, *_AROUND.split(), "abs", "sigmoid", "tanh", "masked_fill"}
# How many operations before its last a staircase may begin.
_FARTHEST = 128


@translates(f"{_AROUND} {_ROUNDING}", first=True)
def _staircase(node: Node, *_: object, **__: object) -> Traced | None:
    if found := find_staircase(node):
        return _as_layers(node, *found)
    if operation_name(node) in _ROUNDING.split():
        raise Unconvertible(
            "it rounds, but not to at most 256 rising, evenly spaced values; clamp it at both ends"
        )
    return None


def find_staircase(node: Node) -> tuple[Node, Stairs, Node | None] | None:
    """The staircase that ends in ``node``, with its input, and the module that rounds if any."""
    if "stairs" not in node.meta:
        node.meta["stairs"] = None
        # The farthest input is best: a ReLU or a clamp before the rounding needs no neurons then.
        for source, module in reversed(list(_possible_inputs(node))):
            function = partial(_between, source, node)
            if stairs := read_stairs(function, node.meta["shape"], node.meta["device"]):
                node.meta["stairs"] = source, stairs, module
                break
    return node.meta["stairs"]


def _between(source: Node, node: Node, x: Tensor) -> Tensor:
    return evaluate(node, {source: x})


def _possible_inputs(node: Node) -> Iterator[tuple[Node, Node | None]]:
    """Undo the latest operation, and give each tensor on which all that are undone depend alone."""
    sources, undone, rounds = {node}, set[Node](), False
    for last in itertools.islice(back_from(node), _FARTHEST):
        if last not in sources:
            continue
        name = operation_name(last)
        is_shared = last is not node and not undone.issuperset(last.users)
        if name not in _BY_VALUE or (is_shared and not rounds) or (rounds and name == "staircase"):
            return
        if last.meta["shape"] != node.meta["shape"] or not last.meta["activation"]:
            return
        rounds |= name in _STEPPING or last.kwargs.get("rounding_mode") is not None
        undone.add(last)
        sources = sources - {last} | set(last.all_input_nodes)
        if (
            rounds
            and len(sources) == 1
            and (source := next(iter(sources))).meta["dtype"] == torch.float32
        ):
            yield source, next((x for x in undone if operation_name(x) == "staircase"), None)


def _as_layers(node: Node, source: Node, stairs: Stairs, module: Node | None) -> Traced:
    node.meta["named_after"] = module and module.meta["place"].path
    parts = [per_sample(node, x) for x in (stairs.lowest, stairs.height, *stairs.levels)]
    joined = compact(torch.stack(torch.broadcast_tensors(*map(torch.atleast_1d, parts)), -1))
    while joined.dim() > 2 and len(joined) == 1:
        joined = joined[0]
    lowest, scale, levels = joined[..., 0], joined[..., 1], joined[..., 2:]
    top, zero_points = levels.shape[-1], (-lowest / scale).round()
    # What no zero point can give, as for the values -1 and 1.
    rest = lowest + zero_points * scale
    rest = rest * (rest.abs() > scale / 1000)

    role = "" if module else "codes"
    signed = bool((2 * zero_points == top).all())
    window = top // 2 if signed else top
    halfway = (torch.arange(1, top + 1) - zero_points[..., None] - 0.5) * scale[..., None]
    is_input = source.op == "placeholder" and len(source.users) == 1
    if is_input and levels.allclose(halfway, 0, scale.min().item() / 1000):
        coder = InputQuantizer(sample_shape(node), window, channels=scale.shape, signed=signed)
        coder.set_grid(scale, zero_points)
        call = Call(coder, [source], role)
    else:
        layer = Staircase(window, channels=scale.shape, signed=signed)
        layer.gains.copy_(scale)
        layer.levels.copy_(levels)
        layer.set_zero_points(zero_points)
        call = Call(layer, [source], role)
    return offset_by(call, rest) if rest.any() else call


@lowers({Staircase: "window channels signed spared_tokens"})
def _lower(builder: Builder, name: str, layer: Staircase, x: Signal) -> Codes:
    """Evenly spaced thresholds need only plain neurons, unless membranes land right on them."""
    if isinstance(x, Pending):
        return x.fire(name, layer)
    membrane = as_membrane(name, x)
    spacing = uniform(1, x.shape) * layer.spacing
    first, *others = membrane.terms
    meets_ties = not (others or isinstance(first, Synapses)) and _divides(first.weight, spacing)
    if meets_ties or not layer.is_even:
        return climb(builder, name, layer, membrane)
    gain, offset = onto_grid(layer, x.shape)
    scaled = membrane.scaled(builder, gain)
    return fire(builder, name, layer, replace(scaled, bias=scaled.bias + offset))


def _divides(unit: Tensor, spacing: Tensor) -> bool:
    """Whether a few units make a spacing, as when codes are pooled or multiplied."""
    units = spacing / unit.abs()
    return bool(((units < 2**12) & units.isclose(units.round(), 1e-6, 0)).all())
