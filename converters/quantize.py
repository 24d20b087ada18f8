"""The passes of `quantize`, and its checks."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import nn

from lapis_snn.common.batches import (
    Batches,
    cpu_by_default,
    take_samples,
    to_device,
)
from lapis_snn.converters.float_layers import float_layers, shapes_of
from lapis_snn.converters.frontend.prepare import (
    EXPORTED,
    Rules,
    apply_rules,
    check_rules,
    private_copy,
    unwrapped,
)
from lapis_snn.converters.frontend.staircases import has_integer_neurons
from lapis_snn.converters.passes.calibrate import Settings, calibrate
from lapis_snn.converters.passes.dead_zones import DeadZones, check_sparsity
from lapis_snn.converters.passes.fit_attention import KINDS, MOST_COPIES
from lapis_snn.converters.passes.insert_quantizers import Neurons, insert_quantizers
from lapis_snn.converters.passes.report_loss import report_loss
from lapis_snn.converters.passes.resize import find_fixed_axes
from lapis_snn.converters.passes.sample import checked_batches, keep_samples
from lapis_snn.converters.rules.softmax import SoftmaxAttention
from lapis_snn.datasets.model_data import AnyPreprocessing, carry_over, check_preprocessing
from lapis_snn.functional.attention import check_normalize
from lapis_snn.functional.coding import MAX_SIGNED_WINDOW, MAX_WINDOW, Coding, check_window
from lapis_snn.graph.network import check_not_frozen
from lapis_snn.hosts.neurons import check_not_spiking
from lapis_snn.hosts.running import device_of
from lapis_snn.nn.network import QuantizedNetwork
from lapis_snn.nn.synapses import check_weight_bits
from lapis_snn.ops.backends import without_autocast

# Calibration keeps as many samples as give this many values in the widest layer.
_VALUES_KEPT = 52_000_000
_FEWEST_KEPT = 8


def quantize(
    model: nn.Module,
    batches: Batches,
    window: int = 63,
    weight_bits: int = 8,
    *,
    rules: Rules | None = None,
    input_window: int | None = MAX_WINDOW,
    attention: str = "lapis",
    attention_width: int = 4,
    normalize: str = "exact",
    layer_windows: Mapping[str, int] | None = None,
    signed: bool = True,
    sparsity: float | None = None,
    preprocessing: AnyPreprocessing | None = None,
) -> QuantizedNetwork:
    """Post-training quantisation: turn a float network into a QNN, ready to fine-tune and freeze.

    An activation that rounds to at most 256 levels keeps them, whatever ``window`` is.

    The model is left as it is, and is read as in evaluation mode. If it holds anything that
    cannot become spikes, one ``ValueError`` lists it all by path, before any calibration. It logs
    how near the QNN is to the model on the calibration samples, and what would bring it nearer.
    If it is far, that is a warning.

    Args:
        model: Takes float tensors and returns some, each with the batch first.
        batches: An iterable of inputs, or of ``(inputs, labels)``, scaled as the model expects.
            Several inputs come as a dict of keyword arguments. It is read once. All samples have
            one shape, which the QNN then requires.
        window: The number of time steps a layer after conversion, and the largest size of a code.
        weight_bits: 2 to 8. Layers that are quantised already keep theirs.
        rules: For a class of module, a function that takes one and returns its replacement.
        input_window: The window of the input. With None it is ``window``.
        attention: What becomes of softmax attention: ``"lapis"``, or ``"dot"`` to keep the product.
        attention_width: For Lapis, 1 to 8: how many copies each channel of q and k gets. More
            follow the dot product more closely. They cost distances, but no synapses.
        normalize: Of that attention, ``"exact"`` or ``"pow2"``.
        layer_windows: Other windows for some layers, by their names in the QNN.
        signed: Let values that are no ReLU's fire on an ON or an OFF line, so that each channel's
            usual value is silent. An input without negative values stays unsigned, and so does
            a layer whose window is longer than 127.
        sparsity: The share of the float model's multiply-accumulates whose input stays silent,
            at least. Small values are silenced until the calibration samples give it. An input
            with negative values then gets a window of at most 127, so that it can be signed.
        preprocessing: How a file becomes a sample like those of ``batches``. The QNN keeps it for
            the commands, which otherwise give it pixels in 0..1.

    Returns:
        The QNN in evaluation mode, on the model's device.

    >>> model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
    >>> qnn = quantize(model, [torch.randn(32, 4)])
    >>> [type(layer.module).__name__ for layer in qnn.layers]
    ['InputQuantizer', 'QuantizedLinear', 'Quantizer', 'QuantizedLinear']
    """
    if not has_integer_neurons(model):
        check_not_spiking(model, "quantize")
    windows = dict(layer_windows or {})
    input_window = window if input_window is None else input_window
    for each in (window, input_window, *windows.values()):
        check_window(each)
    check_weight_bits(weight_bits)
    check_rules(rules or {})
    check_normalize(normalize)
    check_sparsity(sparsity)
    if attention not in tuple(KINDS):
        raise ValueError(f'attention must be "lapis" or "dot", got {attention!r}')
    if attention_width not in range(1, MOST_COPIES + 1):
        raise ValueError(f"attention_width must be 1 to {MOST_COPIES}, got {attention_width!r}")
    if hasattr(model, "graph_signature"):
        raise ValueError(EXPORTED)
    check_not_frozen(model, "quantize takes a float torch.nn.Module")
    if not isinstance(model, nn.Module):
        raise ValueError(f"model must be a float torch.nn.Module, got {type(model).__name__}")

    def coding_of(name: str, raw_input: str | None) -> Coding:
        steps = int(windows.get(name, window if raw_input is None else input_window))
        has_sign = raw_input is None or bool(
            network.signature.by_layer(samples)[raw_input].min() < 0
        )
        if sparsity and signed and has_sign and raw_input is not None:
            steps = min(steps, MAX_SIGNED_WINDOW)
        return Coding(steps, bool(signed) and has_sign and steps <= MAX_SIGNED_WINDOW)

    model = unwrapped(model)
    device = device_of(model)
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        without_autocast(device),
        cpu_by_default(),
    ):
        model = apply_rules(private_copy(model), rules or {}).to(device)
        each_batch = checked_batches(batches)
        first = next(each_batch)
        example = to_device(take_samples(first, slice(3)), device)
        network = float_layers(model, example).requires_grad_(False)
        shapes = shapes_of(network, example)
        if preprocessing is not None:
            check_preprocessing(preprocessing, shapes[network.layers[0].name])
        widest = max(map(math.prod, shapes.values()))
        most = max(_FEWEST_KEPT, _VALUES_KEPT // widest)
        samples = to_device(keep_samples(itertools.chain([first], each_batch), most), device)
        placement = insert_quantizers(network, shapes, coding_of, weight_bits)
        _check_layer_names(windows, placement.network)

        # Initial weights are thrown away, and should not move the caller's random numbers.
        with torch.random.fork_rng(devices=[]):
            settings = Settings(
                coding_of, int(weight_bits), attention, int(attention_width), normalize
            )
            qnn = calibrate(placement, samples, widest, settings).eval()
        if sparsity:
            DeadZones(qnn, samples).reach(sparsity)
        report_loss(model, network, qnn, samples, widest)
        fixed = find_fixed_axes(model, network, shapes, example)
        qnn.signature = replace(qnn.signature, fixed_axes=fixed)
        carry_over(model, qnn)
        qnn.preprocessing = preprocessing or qnn.preprocessing
        return qnn.requires_grad_()


def _check_layer_names(windows: Mapping[str, int], network: QuantizedNetwork) -> None:
    known = [x.name for x in network.layers if isinstance(x.module, Neurons | SoftmaxAttention)]
    if unknown := [name for name in windows if name not in known]:
        raise ValueError(
            f"layer_windows names {unknown[0]!r}, which is no layer of neurons; "
            f"those are {', '.join(known)}"
        )
