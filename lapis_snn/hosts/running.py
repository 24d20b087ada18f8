"""Running any host's model for a measurement or a trial."""

import copy
import itertools
import statistics
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lapis_snn.common.batches import Batches, Inputs, call_with, inputs_of, map_tensors, tensors_of
from lapis_snn.hosts.neurons import (
    neurons_of,
    reset_neurons,
    restarts_every,
    spikes_of,
    takes_windows,
)

#: ``predict(model, inputs)`` runs a whole window, where ``model(inputs)`` does not.
Predict = Callable[[Any, Tensor], Any]


class Call(NamedTuple):
    """One call of a module: its first input, its first output, and the state beside them."""

    name: str
    module: nn.Module
    input: Any
    output: Any
    state_before: tuple[Any, ...] = ()
    state_after: tuple[Any, ...] = ()


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Evaluation mode without gradients, with the neurons at rest before and after."""
    modes = [(module, module.training) for module in model.modules()]
    try:
        reset_neurons(model.eval())
        with torch.no_grad():
            yield
    finally:
        reset_neurons(model)
        for module, training in modes:
            module.training = training


@contextmanager
def isolated_eval(model: nn.Module) -> Iterator[None]:
    """Let each module work on a copy of its attributes, and then give it back its own.

    Meanwhile the model is in evaluation mode, starts from rest, and has no monitors.
    """
    originals = {module: vars(module) for module in model.modules()}
    try:
        for module, attributes in originals.items():
            object.__setattr__(module, "__dict__", _working_copy(attributes))
        reset_neurons(model)
        yield
    finally:
        for module, attributes in originals.items():
            object.__setattr__(module, "__dict__", attributes)


def _working_copy(attributes: dict[str, Any]) -> dict[str, Any]:
    own = {name: copy.copy(x) if isinstance(x, dict) else x for name, x in attributes.items()}
    # torch's own hooks compute a pruned or normalised weight.
    weight_hooks = OrderedDict(
        (key, hook)
        for key, hook in own["_forward_pre_hooks"].items()
        if type(hook).__module__.startswith("torch.nn.utils")
    )
    own |= {"training": False, "_forward_hooks": OrderedDict(), "_forward_pre_hooks": weight_hooks}
    for name, state in own.get("_memories", {}).items():
        # spikingjelly resets a tensor in place.
        own["_memories"][name] = state.clone() if isinstance(state, Tensor) else copy.copy(state)
    # A model is often built on the CPU, where these kernels cannot run, and moved later.
    return own | {key: "torch" for key in ("backend", "_backend") if own.get(key) == "cupy"}


@contextmanager
def recording(modules: Mapping[str, nn.Module]) -> Iterator[list[Call]]:
    """The calls of ``modules``, in the order in which they end."""
    calls: list[Call] = []
    names = {module: name for name, module in modules.items()}

    def note(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        before = (*args, *kwargs.values())[1:]
        after = tuple(output[1:]) if isinstance(output, tuple | list) else ()
        first = first_input(args, kwargs)
        calls.append(Call(names[module], module, first, spikes_of(output), before, after))

    with ExitStack() as hooks:
        for module in names:
            hooks.enter_context(module.register_forward_hook(note, with_kwargs=True))
        yield calls


def first_input(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return next(iter([*args, *kwargs.values()]), None)


def filled_batches(batches: Batches) -> Iterator[Inputs]:
    """The inputs of each batch that holds a sample; there must be one."""
    filled = (x for x in inputs_of(batches) if tensors_of(x)[0].numel())
    if (first := next(filled, None)) is None:
        raise ValueError("batches holds no sample, so nothing was run; is it a spent iterator?")
    yield first
    yield from filled


def batch_sizes(inputs: Inputs) -> torch.Size:
    """The batch is the first axis, or the second behind the steps."""
    return tensors_of(inputs)[0].shape[:2]


def run_window(model: nn.Module, inputs: Inputs, predict: Predict | None) -> Any:
    """Run one batch from rest."""
    reset_neurons(model)
    moved = map_tensors(lambda x: to_model_device(model, x), inputs)
    return predict(model, moved) if predict else call_with(model, moved)


class Trains(NamedTuple):
    """What a layer of neurons took and gave in one window, each ``[T, B, ...]``."""

    currents: Tensor
    spikes: Tensor


def spike_trains(
    model: nn.Module,
    inputs: Inputs,
    predict: Predict | None,
    within: AbstractContextManager[Any] | None = None,
) -> dict[str, list[Trains]]:
    """Run one batch, and give each layer of neurons that ran; one that ran twice has two."""
    with recording(neurons_of(model)) as calls, within or nullcontext():
        run_window(model, inputs, predict)
    if not calls:
        raise ValueError(
            f"no spiking neuron ran in {type(model).__name__}; pass a network of spikingjelly's "
            "or snntorch's neurons"
        )
    groups: dict[tuple[str, torch.Size], list[Call]] = {}
    for call in calls:
        groups.setdefault((call.name, call.output.shape), []).append(call)
    trains: dict[str, list[Trains]] = {}
    for (name, _), own in groups.items():
        with isolated_eval(own[0].module):
            whole = takes_windows(own[0].module, own[0].input)
        if whole:
            windows = [Trains(call.input, call.output) for call in own]
            if restarts_every(model, name):
                windows = [Trains(*map(torch.cat, zip(*windows, strict=True)))]
        elif len(calls) > len(groups) or predict:
            windows = [
                Trains(torch.stack([x.input for x in run]), torch.stack([x.output for x in run]))
                for run in _by_membrane(own)
            ]
        else:
            raise ValueError(
                f"the neurons {name!r} take one step a call, and the model called them once; pass "
                "your loop over the steps, as in predict=lambda net, x: [net(step) for step in x]"
            )
        trains.setdefault(name, []).extend(windows)
    steps = statistics.mode(len(x.spikes) for windows in trains.values() for x in windows)
    return {name: [_unfolded(x, steps, inputs) for x in own] for name, own in trains.items()}


def _by_membrane(calls: list[Call]) -> list[list[Call]]:
    """One snntorch neuron serves several layers, if each hands it a membrane of its own."""

    def memory(state: tuple[Any, ...]) -> set[int]:
        return {x.untyped_storage().data_ptr() for x in state if isinstance(x, Tensor)}

    runs: list[list[Call]] = []
    for call in calls:
        given = memory(call.state_before)
        if run := next((run for run in runs if given & memory(run[-1].state_after)), None):
            run.append(call)
        else:
            runs.append([call])
    # A loop that changes the membrane between steps leaves no trail to follow.
    return runs if len(runs[0]) > 1 and len(set(map(len, runs))) == 1 else [calls]


def _unfolded(trains: Trains, steps: int, inputs: Inputs) -> Trains:
    """Some layers, as in QKFormer, hand their neurons ``[T * B, ...]``."""
    if len(trains.spikes) not in (steps * size for size in batch_sizes(inputs) if size > 1):
        return trains
    return Trains(*(x.unflatten(0, (steps, -1)) for x in trains))


def device_of(model: nn.Module) -> torch.device:
    tensors = itertools.chain(model.parameters(), model.buffers())
    return next((x.device for x in tensors), torch.device("cpu"))


def to_model_device(model: nn.Module, inputs: Tensor) -> Tensor:
    """``inputs`` on the model's device."""
    weight = next(iter([*model.parameters(), *model.buffers()]), inputs)
    return inputs.to(weight.device)
