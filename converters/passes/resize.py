"""A QNN for another size of input, with the same weights and scales."""

import contextlib
import copy
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lapis_snn.common.batches import Inputs, call_with, map_tensors, take_samples, tensors_of
from lapis_snn.converters.axes import per_axis
from lapis_snn.converters.float_layers import departs, shapes_of
from lapis_snn.converters.rules.rule import Shape
from lapis_snn.hosts.running import device_of
from lapis_snn.nn import InputQuantizer, wiring
from lapis_snn.nn.network import Layer, QuantizedNetwork
from lapis_snn.nn.signature import tensors_in


def resized(network: QuantizedNetwork, input_shape: Sequence[int]) -> QuantizedNetwork:
    """The QNN for ``input_shape``, or a ``ValueError`` that names what is fixed to its own."""
    shape = checked_shape(network, input_shape)
    old = shapes_of(network, network.example(1))
    refitted, own = _refitted_layers(network, old, shape), old[network.names[0]]
    if any(shape[axis] != own[axis] for axis in network.signature.fixed_axes):
        raise ValueError(
            f"cannot freeze for inputs shaped {list(shape)}: the model works out a number or a "
            f"branch from its input's size, which the QNN holds for {list(own)} only. "
            "Quantize the model at this size"
        )
    return refitted


def find_fixed_axes(
    model: nn.Module, traced: QuantizedNetwork, shapes: dict[str, Shape], batch: Inputs
) -> list[int]:
    """The axes along which a larger sample makes ``model`` and its refitted trace differ."""
    x, *others = tensors_of(take_samples(batch, slice(1)))
    if others or not x.is_floating_point():
        return []
    fixed = []
    for axis, size in enumerate(x.shape[1:]):
        # Both keep what the size leaves when it is divided by the network's strides, if those are
        # powers of two and either divide it, or are small.
        for larger in (2 * size, size + 32):
            probe = x.index_select(axis + 1, torch.arange(larger, device=x.device) % size)
            inputs = map_tensors(lambda _, probe=probe: probe.clone(), batch)  # type: ignore[misc]
            # A size that either refuses tells nothing.
            with contextlib.suppress(RuntimeError, ValueError, IndexError, AssertionError):
                found = tensors_in(_refitted_layers(traced, shapes, probe.shape[1:])(probe))
                if departs(traced, probe, found, tensors_in(call_with(model, inputs))):
                    fixed.append(axis)
                break
    return fixed


def _refitted_layers(
    network: QuantizedNetwork, old: dict[str, Shape], shape: Shape
) -> QuantizedNetwork:
    """Run an empty sample of the new size through the layers, and refit those that state a size."""
    shape, device = tuple(shape), device_of(network)
    # The model may have worked these out from the size, which holds while strides divide alike.
    derived = any(isinstance(x, wiring.Pad | wiring.Resample) for x in network.steps)
    new: dict[str, Shape] = {}
    layers = []
    for name, module, inputs in network.layers:
        before, after = ([sizes[x] for x in inputs] for sizes in (old, new))
        try:
            if not inputs:
                module, after = copy.deepcopy(module), [shape]
                module.shape = shape  # type: ignore[assignment]
            elif before != after:
                module = _refitted(module, before[0], after[0], derived)
            result: Tensor = module(*(torch.zeros(1, *x, device=device) for x in after))
            if inputs and isinstance(module, wiring.Offset | wiring.Scale | wiring.Add):
                _check_broadcast(before, old[name], after, tuple(result.shape[1:]))
        except (RuntimeError, ValueError, IndexError) as error:
            raise ValueError(
                f"cannot freeze for inputs shaped {list(shape)}: {name} "
                f"({type(module).__name__}) does not take {list(after[0])}: {error}. "
                "Choose another size, or quantize the model at this one"
            ) from error
        new[name] = tuple(result.shape[1:])
        layers.append(Layer(name, module, inputs))
    return QuantizedNetwork(layers, signature=network.signature).eval()


def checked_shape(network: QuantizedNetwork, input_shape: Any) -> Shape:
    entries = [x.module for x in network.layers if not x.inputs]
    if len(network.signature.inputs) > 1 or not isinstance(entries[0], InputQuantizer):
        raise ValueError("input_shape needs a network with one input of floats; quantize it again")
    shape = tuple(input_shape) if isinstance(input_shape, Sequence) else ()
    if len(shape) != len(entries[0].shape) or not all(type(x) is int and x > 0 for x in shape):
        raise ValueError(
            f"input_shape must be the shape of one sample, like {list(entries[0].shape)}; "
            f"got {input_shape!r}"
        )
    return shape


def _refitted(module: Any, old: Shape, new: Shape, derived: bool) -> nn.Module:
    if isinstance(module, wiring.Reshape):
        return wiring.Reshape(_reshaped(old, module.shape, new))
    if isinstance(module, wiring.Take) and old[module.axis - 1] != new[module.axis - 1]:
        raise ValueError(f"it picks fixed places of {list(old)}")
    if getattr(module, "bias_shape", None):
        raise ValueError(f"its bias or mask is for {list(old)}")
    if derived and hasattr(module, "stride"):
        strides = per_axis(module.stride, len(old) - 1)
        if any((a - b) % hop for a, b, hop in zip(old[1:], new[1:], strides, strict=True)):
            raise ValueError(
                f"the network's padding or upsampling holds only for sides that differ from "
                f"{list(old[1:])} by multiples of its stride"
            )
    return module


def _check_broadcast(before: list[Shape], old: Shape, after: list[Shape], new: Shape) -> None:
    """An axis that has shrunk to one place must not be repeated to fit."""
    if any(a == old and b != new for a, b in zip(before, after, strict=True)):
        raise ValueError(f"it joins it to {list(new)}")


def _reshaped(old: Shape, target: Shape, new: Shape) -> Shape:
    """What is to ``new`` as ``target`` is to ``old``: a resized axis may join others, or stay."""
    result, start = list(target), 0
    ends = [math.prod(target[: at + 1]) for at in range(len(target))]
    for axis, (was, now) in enumerate(zip(old, new, strict=True)):
        if was != now:
            start = math.prod(old[:axis])
            holders = [
                at
                for at, end in enumerate(ends)
                if end // target[at] <= start and start * was <= end
            ]
            if len(holders) != 1 or start % (ends[holders[0]] // target[holders[0]]):
                raise ValueError(f"it makes {list(target)} of {list(old)}")
            result[holders[0]] = result[holders[0]] // was * now
    return tuple(result)
