"""First weights for layers of neurons that fire once."""

import math
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from lapis_snn.common.batches import Batches, Inputs
from lapis_snn.hosts.neurons import (
    fires_once,
    is_neuron,
    is_synapses,
    spikes_of,
)
from lapis_snn.hosts.running import (
    Call,
    Predict,
    filled_batches,
    isolated_eval,
    recording,
    run_window,
    spike_trains,
)

Model = TypeVar("Model", bound=nn.Module)

_NORMS = (nn.modules.batchnorm._BatchNorm, nn.LayerNorm, nn.GroupNorm)
_OCTAVES = 12.0
_HALVINGS = 14
# The share of the window after which the last neurons fire, and of the usual gain that they get.
_ANSWER_AT = 0.85
_ANSWER_GAIN = 0.05


@torch.no_grad()
def init_first_spike(
    model: Model, batches: Batches, *, firing: float = 0.2, predict: Predict | None = None
) -> Model:
    """Set the layers that feed fire-once neurons, so that the signal decides when these fire.

    A bias is a current at every step, and in a long window it spends the one spike before the
    signal comes. So each such layer, first to last, loses its bias, and its weights are scaled
    until a share of its neurons fire. Where a norm feeds the neurons, its gain is scaled.

    Neurons that give the answer must hear the whole signal first. Their layer gets small weights,
    and if it has a bias, one that fires them late in the window; training moves them from there.

    Args:
        model: An untrained network of either host. It changes in place.
        batches: An iterable of inputs, or of ``(inputs, labels)``. The first batch is used.
        firing: The share of each layer's neurons that fire within a sample's window.
        predict: ``predict(model, inputs)`` runs a window, if ``model(inputs)`` does not.

    Returns:
        ``model``.
    """
    if not 0 < firing < 1:
        raise ValueError(f"firing is a share of the neurons, between 0 and 1; got {firing!r}")
    inputs = next(filled_batches(batches))
    before = {weight: weight.clone() for weight in model.parameters()}
    try:
        with isolated_eval(model):
            _use_batch_statistics(model)
            layers, answering = _feeding_layers(model, inputs, predict)
            for name, layer in layers.items():
                neuron, bias = model.get_submodule(name), getattr(layer, "bias", None)
                if bias is not None:
                    bias.zero_()
                currents = spike_trains(model, inputs, predict)[name][0].currents
                layer.weight.mul_(_gain(name, neuron, currents, firing))
                if name == answering and bias is not None:
                    steps = math.ceil(_ANSWER_AT * _window(neuron, currents))
                    steady = torch.ones_like(currents[:steps])
                    bias.fill_(_gain(name, neuron, steady, 0.5))
                    layer.weight.mul_(_ANSWER_GAIN)
    except BaseException:
        for weight, values in before.items():
            weight.copy_(values)
        raise
    return model


def _use_batch_statistics(model: nn.Module) -> None:
    """As in training, but the running ones stay as they are."""
    for norm in model.modules():
        if isinstance(norm, nn.modules.batchnorm._BatchNorm):
            norm.running_mean = norm.running_var = None


def _feeding_layers(
    model: nn.Module, inputs: Inputs, predict: Predict | None
) -> tuple[dict[str, Any], str]:
    """The weights that run just before each layer of fire-once neurons, and what runs last."""
    parts = {
        name: module
        for name, module in model.named_modules()
        if is_neuron(module) or is_synapses(module) or isinstance(module, _NORMS)
    }
    with recording(parts) as calls:
        run_window(model, inputs, predict)
    found: dict[str, nn.Module] = {}
    latest: Call | None = None
    for call in calls:
        if fires_once(call.module) and latest and _can_be_scaled(latest.module):
            found.setdefault(call.name, latest.module)
        latest = None if is_neuron(call.module) else call
    if not found:
        raise ValueError(
            f"in {type(model).__name__}, no layer with weights feeds neurons that fire once; "
            "call replace_neurons first"
        )
    return found, calls[-1].name


def _can_be_scaled(layer: nn.Module) -> bool:
    return isinstance(getattr(layer, "weight", None), nn.Parameter)


def _window(neuron: Any, currents: Tensor) -> int:
    return min(neuron.window or len(currents), len(currents))


def _gain(name: str, neuron: nn.Module, currents: Tensor, firing: float) -> float:
    """The least factor on ``currents`` under which the share ``firing`` fires, by bisection."""

    def share(octaves: float) -> float:
        with isolated_eval(neuron):
            # Each host's way to take a whole window at once.
            vars(neuron).update(_step_mode="m", multi_step=True, _folded_steps=None)
            spikes = spikes_of(neuron(currents * 2**octaves)).count_nonzero()
        return float(spikes) / (
            currents[0].numel() * math.ceil(len(currents) / _window(neuron, currents))
        )

    low, high = -_OCTAVES, _OCTAVES
    if (most := share(high)) == 0:
        raise ValueError(
            f"no weights make the neurons {name!r} fire, since nothing excites them; "
            "pass a batch that holds a signal"
        )
    # Neurons that are only ever inhibited fire under no gain.
    target = min(firing, 0.9 * most)
    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        low, high = (middle, high) if share(middle) < target else (low, middle)
    return 2**high
