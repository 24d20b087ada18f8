"""Making the neurons of an existing model fire once."""

import logging
import math
from collections.abc import Iterator
from functools import partial
from typing import Any

from torch import Tensor, nn

from lapis_snn.hosts.neurons import declares_windows, is_neuron, neurons_of
from lapis_snn.hosts.running import first_input
from lapis_snn.hosts.trials import SAMPLES, STEPS, successful_trials
from lapis_snn.neurons.choosing import Model, Names, choose_neurons
from lapis_snn.neurons.spikingjelly.neuron import TTFSLIFNode

logger = logging.getLogger("lapis_snn")

_NODES = ("LIFNode", "IFNode", "ParametricLIFNode")
_KINDS = (*_NODES, *(f"MultiStep{name}" for name in _NODES))


def replace_neurons(model: Model, names: Names = None, *, window: int | None = None) -> Model:
    """Make LIF, IF and parametric LIF neurons fire once, in place.

    Each becomes a `TTFSLIFNode` with the same settings, step mode, parameters and hooks, so
    checkpoints and optimisers still fit. Those of ``spikingjelly.clock_driven`` are replaced too.
    The logger ``lapis_snn`` warns of neurons of other kinds, which are left.

    Args:
        model: Any module.
        names: Of neurons, or of modules that hold them; ``*`` stands for any text. By default all.
        window: They start from rest every so many steps. By default only a reset does that.

    Returns:
        ``model``.

    Raises:
        ValueError: A name fits no neuron that can be replaced. The model is unchanged.

    >>> from spikingjelly.activation_based import neuron
    >>> replace_neurons(nn.Sequential(neuron.LIFNode(tau=4.0), neuron.IFNode()), "0")[0].tau
    4.0
    """
    chosen = choose_neurons(model, names, "spikingjelly", _KINDS)
    folded = list(_folded(model, chosen))
    for old, new in [(old, _fire_once_form(old, window)) for old in chosen]:
        # The object stays, so that whatever refers to it still does: also reset_net's cache.
        vars(old).clear()
        vars(old).update(vars(new))
        old.__class__ = TTFSLIFNode
    for layer, path, name in folded:
        layer.register_forward_pre_hook(partial(_tell_steps, name), with_kwargs=True)
        logger.warning(
            "%s took steps and batch together for time, and would fire once in a whole batch; "
            "it now takes each sample's window by itself",
            f"{path}.{name}".lstrip("."),
        )
    return model


def _folded(model: nn.Module, neurons: list[nn.Module]) -> Iterator[tuple[nn.Module, str, str]]:
    """The multi-step neurons that get ``[T * B, ...]``, as in QKFormer, each with its layer."""
    windowed = set(filter(declares_windows, neurons))
    for path, layer in model.named_modules():
        own = {name for name, child in layer.named_children() if child in windowed}
        is_innermost = len(neurons_of(layer)) == sum(map(is_neuron, layer.children()))
        if not own or not is_innermost or isinstance(layer, nn.Sequential):
            continue
        _, calls = next(successful_trials(layer), (None, []))
        for call in calls:
            if call.name in own and len(call.input) == STEPS * SAMPLES:
                yield layer, path, call.name


def _tell_steps(name: str, layer: nn.Module, args: Any, kwargs: Any) -> None:
    vars(layer.get_submodule(name))["_folded_steps"] = len(first_input(args, kwargs))


def _fire_once_form(old: Any, window: int | None) -> TTFSLIFNode:
    is_parametric = hasattr(old, "w")
    threshold = old.v_threshold
    new: Any = TTFSLIFNode(
        2.0 if is_parametric else getattr(old, "tau", math.inf),
        getattr(old, "decay_input", False),
        1.0 if isinstance(threshold, Tensor) else threshold,
        old.v_reset,
        old.surrogate_function,
        old.detach_reset,
        "m" if declares_windows(old) else "s",
        # clock_driven's multi-step neurons always keep v_seq.
        store_v_seq=getattr(old, "store_v_seq", hasattr(old, "v_seq")),
        window=window,
    )
    if is_parametric:
        new.w = old.w
    if isinstance(threshold, Tensor):
        new.v_threshold = threshold
    hooks = {name: x for name, x in vars(old).items() if "hook" in name}
    vars(new).update(vars(old) | vars(new) | hooks, training=old.training)
    return new
