"""Reading a staircase off any function of one tensor, by running it on values of our choice."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lapis_snn.common.copies import copy_of
from lapis_snn.functional.coding import MAX_WINDOW
from lapis_snn.hosts.neurons import is_neuron, neurons_of, reset_neurons
from lapis_snn.hosts.running import device_of
from lapis_snn.hosts.spike_levels import find_levels, may_be_staircase

Function = Callable[[Tensor], Tensor]

NEVER = torch.finfo(torch.float32).max
_BISECTIONS = 64
_OCTAVES = range(-8, 17)


class Stairs(NamedTuple):
    """``lowest + height * (the number of levels that x reaches)``, in each place of x.

    Attributes:
        levels: ``[codes, ...]``. They rise, and are `NEVER` beyond a channel's highest value.
    """

    levels: Tensor
    lowest: Tensor
    height: Tensor


def least_inputs(reaches: Function, far: Tensor) -> Tensor:
    """In float64, the least value in ``-far..far`` for which ``reaches`` holds, in each place."""
    low, high = -far.double(), far.double()
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        reached = reaches(middle)
        low, high = low.where(reached, middle), middle.where(reached, high)
    return high


def has_integer_neurons(model: object) -> bool:
    """Whether some neurons give whole numbers above 1. Run for one step, they are staircases."""
    neurons = neurons_of(model).values() if isinstance(model, nn.Module) else ()
    found = (find_levels(x, torch.zeros(1, 2, 512, device=device_of(x))) for x in neurons)
    return any(levels and levels.most != 1 for levels in found)


def held_still(model: nn.Module) -> nn.Module:
    """The model, or a copy whose neurons rest and whose fake quantisers do not follow the data."""
    if not any(is_neuron(x) or hasattr(x, "disable_observer") for x in model.modules()):
        return model
    model = copy_of(model)
    module: Any
    for module in model.modules():
        if is_neuron(module):
            reset_neurons(module)
        elif hasattr(module, "disable_observer"):
            module.disable_observer()
    return model


def as_staircase(module: nn.Module, forward: Function, x: Tensor) -> Function | None:
    """``forward`` from rest, if for inputs like ``x`` the module is a staircase and no more."""

    def staircase(x: Tensor) -> Tensor:
        if is_neuron(module):
            reset_neurons(module)
        return forward(x)

    is_candidate = x.dtype == torch.float32 and (is_neuron(module) or may_be_staircase(module))
    return staircase if is_candidate and read_stairs(staircase, x.shape, x.device) else None


def read_stairs(function: Function, shape: tuple[int, ...], device: torch.device) -> Stairs | None:
    """What ``function`` does to each value of a tensor, if it rises in at most 255 equal steps."""

    def run(x: Tensor) -> Tensor:
        return function(x.to(device, torch.float32, copy=True)).float().cpu()

    # A function that is no staircase may object to these inputs in any way.
    with suppress(Exception), torch.random.fork_rng(devices=[]):
        stairs = _read(*_on_few_values(run, shape))
        if stairs is not None and _describes(stairs, run, shape):
            return stairs
    return None


def _on_few_values(run: Function, shape: tuple[int, ...]) -> tuple[Function, tuple[int, ...]]:
    """``run`` for a stack of inputs with one value a channel, and the shape of such an input."""
    ones = (1,) * len(shape)
    with_channels = [(*ones[:at], shape[at], *ones[at + 1 :]) for at in range(len(shape))]
    few = shape
    for tried in ones, *with_channels:
        with suppress(Exception):
            few = tuple(run(torch.zeros(tried)).shape)
            break
    # The first axis may be time, so the stack goes along the last that is free.
    free = [axis for axis, size in enumerate(few) if size == 1 and (axis or len(few) < 3)]

    def stacked(xs: Tensor) -> Tensor:
        if not free:
            return torch.stack([run(x) for x in xs])
        axis = free[-1] + 1
        return run(xs.transpose(0, axis)[0].contiguous())[None].transpose(0, axis)

    return stacked, few


def _read(run: Function, shape: tuple[int, ...]) -> Stairs | None:
    def column(values: Tensor) -> Tensor:
        return values.view(-1, *[1] * len(shape)).expand(-1, *shape)

    # A straight-through trick rounds large inputs coarsely, so go no farther out than needed.
    sizes = 2.0 ** torch.tensor(_OCTAVES)
    below, above = run(column(-sizes)), run(column(sizes))
    near = (above[-1] - below[-1]) / 100
    is_level = ((above - above[-1]).abs() <= near) & ((below - below[-1]).abs() <= near)
    at = int(is_level.flatten(1).all(1).long().argmax()) + 2
    if at >= len(sizes) or (near < 0).any() or not near.any():
        return None
    lowest, span, far = below[at], above[at] - below[at], column(sizes[at])

    first = least_inputs(lambda x: run(x) - lowest > span / (4 * MAX_WINDOW), far)
    steps = (span / (run(first)[0] - lowest)).nan_to_num(0).round()
    if not 0 < steps.max() <= MAX_WINDOW:
        return None
    height = (span / steps).where(steps > 0, (span / steps)[steps > 0].max())
    codes = column(torch.arange(1, int(steps.max()) + 1))
    levels = least_inputs(lambda x: (run(x) - lowest) / height > codes - 0.5, far.expand_as(codes))
    return Stairs(levels.float().where(codes <= steps, NEVER), lowest, height)


def _describes(stairs: Stairs, run: Function, shape: tuple[int, ...]) -> bool:
    """Try a whole tensor, which shows a function that mixes values, or remembers a step."""
    levels, lowest, height = stairs
    finite = levels.where(levels < NEVER, levels[0].where(levels[0] < NEVER, 0))
    first, width = finite[0], (finite.amax(0) - finite[0]).maximum(height)
    random = torch.Generator().manual_seed(0)
    for _ in range(1 + 1024 // torch.Size(shape).numel()):
        x = first + width * (3 * torch.rand(shape, generator=random) - 1)
        found, expected = run(x), lowest + height * sum(x >= level for level in levels)
        if found.shape != shape or not ((found - expected).abs() <= height / 50).all():
            return False
    return True
