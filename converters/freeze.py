"""From a QNN to its integer network, and on to the spiking network."""

import dataclasses
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from lapis_snn.common.batches import cpu_by_default
from lapis_snn.converters.check_frozen import check_frozen, check_trace
from lapis_snn.converters.frontend.prepare import unwrapped
from lapis_snn.converters.frontend.trace import trace
from lapis_snn.converters.lowering.builder import Builder
from lapis_snn.converters.lowering.membranes import Membrane, Signal, as_membrane
from lapis_snn.converters.passes.rescale_for_loihi import rescaled_for_loihi
from lapis_snn.converters.passes.resize import checked_shape, resized
from lapis_snn.converters.passes.stream_neurons import with_stream_neurons
from lapis_snn.converters.rules import RULES, own_layers
from lapis_snn.datasets.model_data import carry_over
from lapis_snn.graph import IntegerNetwork, Readout, SpikingNetwork
from lapis_snn.graph.network import FrozenNetwork, check_not_frozen
from lapis_snn.hosts.neurons import check_not_spiking
from lapis_snn.nn import InputQuantizer, LaplexLinear
from lapis_snn.nn.network import Layer, Network, QuantizedNetwork, is_listed
from lapis_snn.nn.signature import tensors_in
from lapis_snn.nn.synapses import check_weight_bits
from lapis_snn.nn.text import Tokens
from lapis_snn.uncert.convert_and_save import unpruned_copy


@torch.no_grad()
def freeze(
    qnn: nn.Module,
    *,
    weight_bits: int | None = None,
    input_shape: Sequence[int] | None = None,
    target: str | None = None,
) -> IntegerNetwork:
    """Fold batch norm away, and turn a QNN into integer weights, thresholds and tables.

    The QNN is left as it is, and is read as in evaluation mode. The result is on the CPU.
    If `apply_uncert` is on the QNN, the result prunes alike.

    The result runs beside the QNN on random codes. A layer that is off by more than 2% gets a
    warning, and one that is off by more than 25% is refused. Behind attention, where a rounding
    may tip, there is only a warning, and only above 25%.

    Args:
        qnn: A `lapis_vit`, a result of `quantize`, or a model made of our layers that begins
            with an `InputQuantizer`.
        weight_bits: Round the weights to this many bits, and not to those they trained with.
        input_shape: Take samples of this shape, and not of the one that it was calibrated on.
            A layer whose size is fixed is then refused by name, and so is an axis from whose size
            the model works out a number. If the network pads or upsamples, change the sides by
            multiples of its total stride.
        target: ``"loihi"`` keeps to the numbers of that chip's stock neurons, so that `export_lava`
            needs no others and `export_nir` takes it. Weights and residual streams are rounded
            once more; `compare` says what that costs. Attention and norms are refused.

    >>> from lapis_snn.models import lapis_vit
    >>> qnn = lapis_vit("tiny", image_size=8, channels=1, classes=10)
    >>> freeze(qnn)["head"].weight.dtype
    torch.int8
    """
    check_not_frozen(qnn, "freeze takes a QNN")
    if not isinstance(qnn, nn.Module):
        raise ValueError(f"freeze takes a QNN, got {type(qnn).__name__}; load opens a saved one")
    if target not in (None, "loihi"):
        raise ValueError(f'target must be "loihi" or None, got {target!r}')
    check_not_spiking(qnn, "freeze")
    qnn, prune_alike = unpruned_copy(unwrapped(qnn))
    with cpu_by_default(), torch.autocast("cpu", enabled=False):
        network = _as_layers(qnn.cpu().float().eval())
        if not isinstance(qnn, Network):
            network = _traced_for(qnn, network, input_shape)
            check_trace(qnn, network)
        _check_hooks(network)
        _set_weight_bits(network.layers, weight_bits)
        if input_shape is not None:
            network = resized(network, input_shape)
        if target:
            network = with_stream_neurons(network)
        frozen = lower(network, Builder())
        check_frozen(network, frozen)
        if target:
            frozen = rescaled_for_loihi(frozen)
        carry_over(qnn, frozen)
    if input_shape is not None and frozen.preprocessing is not None:
        frozen.preprocessing = dataclasses.replace(frozen.preprocessing, shape=frozen.input_shape)
    return prune_alike(frozen)


def to_snn(integer_net: FrozenNetwork) -> SpikingNetwork:
    """Make the network of one-spike neurons that equals ``integer_net`` in every value.

    It gets its own copy of the weights, so that `verify` notices a change to either.
    If `apply_uncert` is on ``integer_net``, the result prunes alike.
    """
    # Anything else is refused before it is copied.
    SpikingNetwork.of(integer_net)
    copy, prune_alike = unpruned_copy(integer_net)
    return prune_alike(SpikingNetwork.of(copy))


def as_frozen(model: nn.Module, **options: Any) -> FrozenNetwork:
    """An integer network or an SNN as it is, and a QNN frozen. With ``options``, only a QNN."""
    is_ready = isinstance(model, FrozenNetwork) and not any(options.values())
    return model if is_ready else freeze(model, **options)  # type: ignore[return-value]


def lower(network: QuantizedNetwork, builder: Builder) -> IntegerNetwork:
    """Make each layer's nodes by its rule."""
    outputs = network.signature.outputs
    readers = Counter([*outputs, *(source for inputs in network.inputs for source in inputs)])
    signals: dict[str, Signal] = {}
    readouts: dict[str, str] = {}
    try:
        for name, module, inputs in network.layers:
            rule: Any = RULES[type(module)].lower
            signal = signals[name] = rule(builder, name, module, *(signals[x] for x in inputs))
            # Readers share one set of nodes, and do not each make their own.
            if isinstance(signal, Membrane) and readers[name] > 1:
                signal.settle(builder)
            readers.subtract(inputs)
            # A signal can hold a layer's weights in float64.
            for source in {source for source in inputs if not readers[source]}:
                del signals[source]
        for name in outputs:
            held = as_membrane(name, signals[name]).settle(builder)
            unit, shape = held.weight.tolist(), held.node.shape
            readouts[name] = builder.add(
                Readout, "logits", [held.node], "real", shape, 0, unit=unit
            ).name
    except ValueError as error:
        raise ValueError(f"cannot freeze {name}: {error}") from error
    return IntegerNetwork(builder.nodes.values(), signature=network.signature.renamed({}, readouts))


def _as_layers(qnn: Any) -> QuantizedNetwork:
    entry = next((x for x in qnn.modules() if isinstance(x, InputQuantizer | Tokens)), None)
    if entry is None:
        raise ValueError(
            f"{type(qnn).__name__} has no InputQuantizer, so it is not a QNN; "
            "make one of a float model with quantize(model, batches)"
        )
    misused = ValueError("a QNN's input must go to one InputQuantizer, and nowhere else")
    if not is_listed(qnn):
        traced = trace(qnn, torch.zeros(3, *entry.shape), own_layers())
        raw, *layers = traced.layers
        if [layer for layer in layers if raw.name in layer.inputs] != layers[:1]:
            raise misused
        signature = traced.signature.renamed({raw.name: layers[0].name}, {})
        qnn = QuantizedNetwork([layers[0]._replace(inputs=()), *layers[1:]], signature=signature)
    known = {layer_type for layer_type, rule in RULES.items() if rule.lower}
    if foreign := [layer for layer in qnn.layers if type(layer.module) not in known]:
        listed = ", ".join(f"{name} ({type(module).__name__})" for name, module, _ in foreign)
        raise ValueError(f"cannot freeze {listed}; quantize(model, batches) converts float layers")
    if any(isinstance(x.module, InputQuantizer | Tokens) == bool(x.inputs) for x in qnn.layers):
        raise misused
    return qnn.eval()


def _traced_for(
    model: nn.Module, traced: QuantizedNetwork, input_shape: Sequence[int] | None
) -> QuantizedNetwork:
    """A model with its own forward is traced at the new size, if it runs at that."""
    entry: Any = traced.steps[0]
    if input_shape is not None:
        own, entry.shape = entry.shape, checked_shape(traced, input_shape)
        try:
            return _as_layers(model)
        except (RuntimeError, ValueError, AssertionError):
            # `resized` refits its layers, or names the one of fixed size.
            entry.shape = own
    return traced


def _check_hooks(network: QuantizedNetwork) -> None:
    """Only a layer's weights are frozen, so its hooks must do no more than watch or set those."""
    names = {module: name for name, layer, _ in network.layers for module in layer.modules()}
    hooked = [x for x in network.modules() if x._forward_hooks or x._forward_pre_hooks]
    if not hooked:
        return
    x: Any = network.example(3)
    x = x.get("", x)
    # This pass also brings a pruned layer's weight up to date.
    with_hooks = tensors_in(network(x))
    for module in hooked:
        module._forward_hooks.clear()
        module._forward_pre_hooks.clear()
    pairs = zip(tensors_in(network(x)), with_hooks, strict=False)
    if not with_hooks or not all(
        a.shape == b.shape and a.allclose(b, 0, 0, True) for a, b in pairs
    ):
        listed = ", ".join(dict.fromkeys(names.get(module, "the network") for module in hooked))
        raise ValueError(
            f"a forward hook on {listed} changes the result, and cannot be frozen; "
            "remove it, or do its work in the forward of the module around it"
        )


def _set_weight_bits(layers: list[Layer], bits: int | None) -> None:
    modules: list[Any] = [module for layer in layers for module in layer.module.modules()]
    rounding = [module for module in modules if hasattr(module, "weight_bits")]
    unrounded = [x for x in modules if isinstance(x, LaplexLinear) and x not in rounding]
    if bits is None:
        # LAPLEX layers train unrounded, and are frozen as finely as the rest of their network.
        bits = max((module.weight_bits for module in rounding), default=8)
        rounding = []
    else:
        check_weight_bits(bits)
    for module in rounding + unrounded:
        module.weight_bits = bits
