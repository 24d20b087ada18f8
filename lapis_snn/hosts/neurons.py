"""Recognising any host's neurons, and users' own, by what they have. No host is imported."""

import re
from typing import Any

import torch
from torch import Tensor, nn

_THRESHOLDS = ("v_threshold", "threshold", "thresh", "v_th", "vth")
_HOSTS_NEURONS = re.compile(r"spikingjelly\.\w+\.neuron|snntorch\._neurons")
_NEURON_NAME = re.compile(r"LIF|IFNode")
# What turns a membrane into spikes, in spikingjelly and in snntorch.
_SURROGATES = ("surrogate_function", "spike_grad")
# These neurons of snntorch take a whole window, and have no attribute that says so.
_WINDOWED = ("LeakyParallel", "StateLeaky", "AssociativeLeaky")
_FIRING_ONCE = ("TTFSLIFNode", "TTFSLeaky")


def has_state(module: object) -> bool:
    """Whether it remembers from step to step, in spikingjelly's way or in snntorch's."""
    return hasattr(module, "reset_mem") or callable(getattr(module, "reset", None))


def is_neuron(module: nn.Module) -> bool:
    if has_state(module) and any(hasattr(module, name) for name in _THRESHOLDS):
        return True
    is_a_hosts = any(_HOSTS_NEURONS.match(kind.__module__) for kind in type(module).__mro__)
    if is_a_hosts and any(hasattr(module, name) for name in (*_THRESHOLDS, *_SURROGATES)):
        return True
    inner = list(module.modules())[1:]
    is_a_layer = any(is_synapses(part) or is_neuron(part) for part in inner)
    return bool(_NEURON_NAME.search(type(module).__name__)) and not is_a_layer


def fires_once(module: nn.Module) -> bool:
    return any(kind.__name__ in _FIRING_ONCE for kind in type(module).__mro__)


def restarts_every(model: nn.Module, name: str) -> int | None:
    """After how many steps the neurons ``name`` start anew, by themselves or by their attention."""
    neuron: Any = model.get_submodule(name)
    attention = getattr(model.get_submodule(name.rpartition(".")[0]), "lapis", None)
    return (neuron.window if fires_once(neuron) else None) or getattr(attention, "window", None)


def surrogate_of(neuron: nn.Module) -> Any:
    """The function that turns its membrane into spikes, if it is a host's neuron."""
    return next((getattr(neuron, name) for name in _SURROGATES if hasattr(neuron, name)), None)


def is_synapses(module: nn.Module) -> bool:
    return input_width(module) is not None


def input_width(module: nn.Module) -> int | None:
    """The channels that a linear map or a convolution takes."""
    if isinstance(module, nn.Linear) or hasattr(module, "to_dense"):
        return module.in_features  # type: ignore[return-value]
    return module.in_channels if isinstance(module, nn.modules.conv._ConvNd) else None


def neurons_of(model: nn.Module) -> dict[str, nn.Module]:
    return {name: module for name, module in model.named_modules() if is_neuron(module)}


def reset_neurons(model: nn.Module) -> None:
    for module in filter(has_state, model.modules()):
        reset: Any = getattr(module, "reset_mem", None) or module.reset
        reset()


def spikes_of(output: Any) -> Any:
    """A neuron gives its spikes alone, or followed by its state; and so may a block."""
    return output[0] if isinstance(output, tuple | list) and output else output


def declares_windows(module: nn.Module) -> bool | None:
    """Whether ``module`` says that its first axis is time; None if it does not say."""
    if hasattr(module, "step_mode") or hasattr(module, "multi_step"):
        return getattr(module, "step_mode", "") == "m" or bool(getattr(module, "multi_step", False))
    # spikingjelly.clock_driven has a class for each step mode.
    if any(kind.__name__.startswith(("MultiStep", *_WINDOWED)) for kind in type(module).__mro__):
        return True
    return False if type(module).__module__.startswith(("spikingjelly.", "snntorch.")) else None


def takes_windows(neuron: nn.Module, like: Tensor) -> bool:
    """Whether ``neuron`` reads the first axis of an input such as ``like`` as time.

    One that does not say is tried, and left at rest: equal rows give equal spikes, unless each
    row inherits a membrane from the one before.
    """
    if (declared := declares_windows(neuron)) is not None:
        return declared
    for current in 0.3, 0.6, 0.9, 1.2, 1.5, 1.8, 3.0:
        reset_neurons(neuron)
        spikes = spikes_of(
            neuron.forward(like.new_full((max(8, len(like)), *like.shape[1:]), current))
        )
        reset_neurons(neuron)
        if not torch.equal(spikes, spikes[:1].expand_as(spikes)):
            return True
    return False


def check_not_spiking(model: object, action: str) -> None:
    """Conversion starts from a float network, so its advice would lead this one in a circle."""
    parts = model.modules() if isinstance(model, nn.Module) else ()
    if any(has_state(part) and is_neuron(part) for part in parts):
        raise ValueError(
            f"cannot {action} this {type(model).__name__}: it is a directly trained SNN. "
            "energy.estimate counts it, export_nir writes a chain of ordinary LIF or IF neurons, "
            "and torch.save keeps its state_dict. Conversion starts from a network without "
            "neurons, and Lava takes the result, or slayer blocks"
        )
