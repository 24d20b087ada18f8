"""Finding the blocks, the head and the layout of an unknown transformer, by running it once."""

from collections import Counter
from collections.abc import Iterator
from itertools import groupby

import torch
from torch import Tensor, nn

from lapis_snn.hosts.neurons import input_width, is_neuron, is_synapses, neurons_of, takes_windows
from lapis_snn.hosts.running import Call, isolated_eval, recording, to_model_device
from lapis_snn.hosts.trials import noise, successful_trials
from lapis_snn.nn.layouts import LAYOUTS
from lapis_snn.nn.uncert.heads import Head, read_head
from lapis_snn.uncert.hosts.find_blocks import Family

_LISTS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
_NO_PART_OF_A_HEAD = ("Pool", "Flatten", "Identity", "Dropout")


def observe(model: nn.Module, example: Tensor | None) -> Family | None:
    """None if the model has no neurons, or no input for it is known."""
    calls = _run(model, example) if neurons_of(model) else None
    if calls is None:
        return None
    counts = Counter(call.name for call in calls)
    layouts = {
        call.name: layout
        for call in calls
        if call.name and counts[call.name] == 1 and (layout := _block_layout(call, calls))
    }
    chosen = set(_outermost(model, "", layouts))
    shapes = {call.name: call.input.shape for call in calls if call.name in chosen}
    stages = [list(names) for _, names in groupby(shapes, shapes.get)]
    inputs = {x: (layouts[x], shape[layouts[x].index("C")]) for x, shape in shapes.items()}
    found = Family(model, stages, inputs, [], {call.module for call in calls})
    if stages:
        last = next(at for at, call in enumerate(calls) if call.name == stages[-1][-1])
        found.head_layers = _head_layers(calls[last + 1 :])
        tokens = calls[last].output.new_zeros(2, 1, 3, inputs[calls[last].name][1])
        if found.head_layers and not _can_read(found.head(), tokens):
            found.head_layers = []
    return found


def _run(model: nn.Module, example: Tensor | None) -> list[Call] | None:
    for inputs in _guesses(model) if example is None else [to_model_device(model, example)]:
        try:
            with (
                isolated_eval(model),
                torch.no_grad(),
                recording(dict(model.named_modules())) as calls,
            ):
                model(inputs.clone())
            return calls
        except Exception:  # A user's code may object to a shape in any way.
            if example is not None:
                raise
    return None


def _guesses(model: nn.Module) -> Iterator[Tensor]:
    """Batches of images, frames or tokens that the first synapses could take."""
    synapses = list(filter(is_synapses, model.modules()))
    stem = next((layer for layer in synapses if isinstance(layer, nn.Conv2d)), None)
    samples: list[tuple[int, ...]] = []
    if stem is not None:
        samples += [(stem.in_channels, side, side) for side in (64, 32, 128, 224)]
    if synapses and (width := input_width(synapses[0])):
        samples += [(16, width), (width, 16)]
    for sample in samples:
        # No usual window has three steps, so the batch cannot be mistaken for one.
        for leading in (3,), (3, 2):
            yield noise((*leading, *sample), next(model.parameters()))


def _block_layout(call: Call, calls: list[Call]) -> str | None:
    """A block has synapses and neurons, takes a whole window, and keeps its shape."""
    x, parts = call.input, set(call.module.modules())
    if not (isinstance(x, Tensor) and isinstance(call.output, Tensor)):
        return None
    if x.dim() not in (4, 5) or x.shape != call.output.shape or len(parts) < 4:
        return None
    inner = [other for other in calls if other.module in parts]
    widths = [width for other in inner if (width := input_width(other.module))]
    firing = [other for other in inner if is_neuron(other.module)]
    if len(widths) < 2 or not firing or not _goes_through_first_axis(firing, len(x)):
        return None
    fitting = [y for y in LAYOUTS if len(y) == x.dim() and x.shape[y.index("C")] == widths[0]]
    if len(fitting) > 1:
        fitting = [y.layout for y, _ in successful_trials(call.module) if y.layout in fitting]
    return fitting[0] if fitting else None


def _goes_through_first_axis(firing: list[Call], steps: int) -> bool:
    first = firing[0]
    with isolated_eval(first.module):
        if takes_windows(first.module, first.input):
            return len(first.input) == steps
    return sum(call.module is first.module for call in firing) == steps


def _outermost(module: nn.Module, name: str, candidates: dict[str, str]) -> list[str]:
    """Attention and MLP keep their shape too, and so does a stack of blocks: neither is one."""
    inner = [
        found
        for key, child in module.named_children()
        for found in _outermost(child, f"{name}.{key}".lstrip("."), candidates)
    ]
    if name not in candidates:
        return inner
    paths = [x.removeprefix(f"{name}.") for x in inner]
    are_listed = all(isinstance(module.get_submodule(x.rpartition(".")[0]), _LISTS) for x in paths)
    are_alike = len(paths) > 1 and len({type(module.get_submodule(x)) for x in paths}) == 1
    return inner if inner and (are_listed or are_alike) else [name]


def _head_layers(calls: list[Call]) -> list[str]:
    """The neurons, norms and linear maps that run after the last block, up to the last map."""
    inside_neurons = {
        part for call in calls if is_neuron(call.module) for part in [*call.module.modules()][1:]
    }
    layers = {
        call.name: call.module
        for call in calls
        if call.module not in inside_neurons
        if is_neuron(call.module) or is_synapses(call.module) or not [*call.module.children()]
        if not any(word in type(call.module).__name__ for word in _NO_PART_OF_A_HEAD)
    }
    maps = [at for at, layer in enumerate(layers.values()) if is_synapses(layer)]
    return list(layers)[: maps[-1] + 1] if maps else []


def _can_read(head: Head, tokens: Tensor) -> bool:
    try:
        with torch.no_grad():
            read_head(head, tokens)
    except (RuntimeError, ValueError):
        return False
    return True
